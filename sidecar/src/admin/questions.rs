//! Answers `moorline explain` and `moorline graph`. The lifecycle port listens only on loopback, so from outside the pod
//! these answers take the right to forward its ports.

use std::sync::Arc;

use http::{StatusCode, Uri};
use moorline_model::{
    contract::{
        trace::{self, InboundQuestion},
        traffic::{self, Ends, Traffic},
    },
    routing::intentions::{Denial, Source},
};
use percent_encoding::percent_decode_str;
use serde::de::DeserializeOwned;

use super::server::{self, Answer};
use crate::{inbound::Inbound, metrics::traffic::TRAFFIC, outbound::trace::Caller};

/// One of the pod's services, once its listeners are up.
pub struct Proxy {
    pub inbound: Arc<Inbound>,
    pub caller: Caller,
}

/// `proxies` is empty while the sidecar starts.
pub async fn answer(uri: &Uri, proxies: &[Proxy]) -> Answer {
    if ![traffic::PATH, trace::OUTBOUND_PATH, trace::INBOUND_PATH].contains(&uri.path()) {
        return Ok(server::NOT_FOUND);
    }
    let Some(first) = proxies.first() else {
        return Ok((StatusCode::SERVICE_UNAVAILABLE, "it has not started".into()));
    };
    Ok(match json_answer(uri, first, proxies).await {
        Ok(json) => (StatusCode::OK, json),
        Err(error) => (StatusCode::BAD_REQUEST, format!("{error:#}")),
    })
}

/// The first service of a multi-port pod has all of its upstreams.
async fn json_answer(uri: &Uri, first: &Proxy, proxies: &[Proxy]) -> anyhow::Result<String> {
    Ok(match uri.path() {
        trace::OUTBOUND_PATH => serde_json::to_string(&first.caller.trace(&question(uri)?).await)?,
        trace::INBOUND_PATH => {
            let question: InboundQuestion = question(uri)?;
            let called = proxies.iter().find(|proxy| proxy.inbound.has_port(question.dialled.port()));
            serde_json::to_string(&called.unwrap_or(first).inbound.trace(&question)?)?
        }
        _ => serde_json::to_string(&traffic(first, proxies))?,
    })
}

fn question<T: DeserializeOwned>(uri: &Uri) -> anyhow::Result<T> {
    Ok(serde_json::from_str(&percent_decode_str(uri.query().unwrap_or_default()).decode_utf8()?)?)
}

fn traffic(first: &Proxy, proxies: &[Proxy]) -> Traffic {
    let mut traffic = Traffic { is_audited: first.inbound.policy.borrow().is_audited, ..TRAFFIC.report() };
    for calls in &mut traffic.calls {
        if let Some(failure) = &mut calls.last_failure
            && let Ends::FromService { caller, peer, service } = &calls.ends
            && let Some(proxy) = proxies.iter().find(|proxy| proxy.inbound.service() == service)
        {
            let is_by_the_intentions = Denial::is_reason(&failure.cause);
            let is_allowed = peer.is_empty() && proxy.inbound.policy.borrow().admit(&Source::local(caller)).is_ok();
            failure.is_allowed_now = is_by_the_intentions && is_allowed;
        }
    }
    traffic
}
