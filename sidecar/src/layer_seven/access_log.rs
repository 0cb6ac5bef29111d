//! Gathers what the access log says of one request or connection, and writes its line.

pub mod writer;

use std::{
    net::IpAddr,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use http::{HeaderMap, request::Parts};
use moorline_model::routing::access_log::{AccessLog, Entry};

use super::refusal::Reason;
use crate::{
    metrics::{Peer, RequestOutcome},
    net::{
        relay::{self, Carried, Remote},
        socket::Socket,
    },
};

/// Consul gives the app this name in Envoy.
const LOCAL_APP: &str = "local_app";

/// A request has one of these only while the log is on.
pub struct Logged {
    log: Arc<AccessLog>,
    downstream_address: IpAddr,
    pub request: Arc<Parts>,
    pub response_headers: HeaderMap,
    pub refusal: Option<&'static str>,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub upstream_host: String,
    pub downstream_uri: String,
}

impl Logged {
    pub(super) fn new(log: Arc<AccessLog>, downstream_address: IpAddr, request: &Parts) -> Self {
        Self {
            log,
            downstream_address,
            request: Arc::new(request.clone()),
            response_headers: HeaderMap::new(),
            refusal: None,
            bytes_received: 0,
            bytes_sent: 0,
            upstream_host: String::new(),
            downstream_uri: String::new(),
        }
    }

    pub(super) fn write(&self, outcome: &RequestOutcome, is_inbound: bool, duration: Duration) {
        let entry = Entry {
            start: SystemTime::now() - duration,
            duration,
            request: Some(&self.request),
            response: outcome.status.map(|status| (status, &self.response_headers)),
            grpc_status: outcome.grpc_status,
            refusal: self.refusal,
            bytes_received: self.bytes_received,
            bytes_sent: self.bytes_sent,
            upstream_host: &self.upstream_host,
            upstream_cluster: if is_inbound { LOCAL_APP } else { &outcome.target },
            downstream_address: self.downstream_address,
            downstream_uri: &self.downstream_uri,
        };
        writer::write(&self.log, &entry);
    }
}

/// Carries the bytes of a connection, and then writes its line. `app` and `remote` are as for [`relay::both_ways`].
pub async fn carry_and_log(app: &mut Socket, remote: &mut Socket, peer: Peer<'_>, log: &AccessLog) -> Carried {
    let (start, began) = (SystemTime::now(), Instant::now());
    let (caller, server) = if let Peer::Caller(_) = peer { (&*remote, &*app) } else { (&*app, &*remote) };
    let downstream_uri = uri_of(caller);
    let (Ok(downstream), Ok(upstream)) = (caller.socket().peer_addr(), server.socket().peer_addr()) else {
        return relay::both_ways(app, remote, peer).await;
    };

    let carried = relay::both_ways(app, remote, peer).await;
    let Carried { from_app, to_app, .. } = carried;
    let (bytes_received, bytes_sent, upstream_cluster) = match peer {
        Peer::Caller(_) => (to_app, from_app, LOCAL_APP),
        Peer::Upstream(name) => (from_app, to_app, name),
    };
    let entry = Entry {
        duration: began.elapsed(),
        bytes_received,
        bytes_sent,
        upstream_host: &upstream.to_string(),
        upstream_cluster,
        downstream_uri: &downstream_uri,
        ..Entry::of_connection(downstream.ip().to_canonical(), start)
    };
    writer::write(log, &entry);
    carried
}

/// Writes the line of a connection that has led nowhere, if the log is on.
pub fn note_refused(log: Option<Arc<AccessLog>>, caller: &Socket, peer: Peer<'_>, reason: &Reason) {
    let Some(log) = log else { return };
    let Ok(from) = caller.socket().peer_addr() else { return };
    let entry = Entry {
        refusal: Some(reason.name()),
        upstream_cluster: if let Peer::Upstream(name) = peer { name } else { LOCAL_APP },
        downstream_uri: &uri_of(caller),
        ..Entry::of_connection(from.ip().to_canonical(), SystemTime::now())
    };
    writer::write(&log, &entry);
}

fn uri_of(caller: &Socket) -> String {
    caller.tls().and_then(|tls| moorline_identity::other_ends_uri(tls).ok()).unwrap_or_default()
}
