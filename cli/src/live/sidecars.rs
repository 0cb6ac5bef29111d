//! Asks pods' sidecars what they have seen, and what they would do. Each question is a port-forward, so Kubernetes' RBAC
//! decides who may ask.

use std::time::Duration;

use futures::{StreamExt, stream};
use http::StatusCode;
use moorline_model::{
    annotations::settings,
    config::Config,
    contract::{
        trace::{self, InboundAnswer, InboundQuestion, OutboundAnswer, OutboundQuestion},
        traffic::{self, Traffic},
    },
    kubernetes::Pod,
    text::quoting::quoted,
};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Serialize, de::DeserializeOwned};

use super::{Cluster, TIMEOUT, tunnel};

/// This many port-forwards are open at once, which stays well below the usual limit of 256 open files.
const CONCURRENCY: usize = 100;
/// The counts are in the sidecar's memory, so a pod that takes longer is on a node that is away.
const COUNTS_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum NotAsked {
    #[error("it has no sidecar")]
    NoSidecar,
    #[error("its sidecar is Envoy")]
    Envoy,
    #[error("its sidecar is too old to be asked; recreate the pod")]
    Older,
    #[error("{0:#}")]
    Failed(anyhow::Error),
}

async fn ask<T: DeserializeOwned>(
    cluster: &Cluster,
    pod: &Pod,
    config: &Config,
    path: &str,
    patience: Duration,
) -> Result<T, NotAsked> {
    if !pod.has_moorline_sidecar() {
        return Err(if pod.is_meshed() { NotAsked::Envoy } else { NotAsked::NoSidecar });
    }
    if !pod.knows_the_stream() {
        return Err(NotAsked::Older);
    }
    let port = settings::read(pod, None, config).settings.lifecycle.port;
    match tunnel::ask_pod(cluster, pod, port, path, patience).await.map_err(NotAsked::Failed)? {
        (StatusCode::OK, json) => serde_json::from_str(&json).map_err(|error| NotAsked::Failed(error.into())),
        (StatusCode::NOT_FOUND, _) => Err(NotAsked::Older),
        (status, text) => Err(NotAsked::Failed(anyhow::anyhow!("its sidecar answers {status}: {}", quoted(&text)))),
    }
}

fn with_question(path: &str, question: &impl Serialize) -> String {
    let json = serde_json::to_string(question).unwrap_or_default();
    format!("{path}?{}", utf8_percent_encode(&json, NON_ALPHANUMERIC))
}

pub async fn outbound(
    cluster: &Cluster,
    pod: &Pod,
    config: &Config,
    question: &OutboundQuestion,
) -> Result<OutboundAnswer, NotAsked> {
    ask(cluster, pod, config, &with_question(trace::OUTBOUND_PATH, question), TIMEOUT).await
}

pub async fn inbound(
    cluster: &Cluster,
    pod: &Pod,
    config: &Config,
    question: &InboundQuestion,
) -> Result<InboundAnswer, NotAsked> {
    ask(cluster, pod, config, &with_question(trace::INBOUND_PATH, question), COUNTS_TIMEOUT).await
}

pub async fn traffic(cluster: &Cluster, pod: &Pod, config: &Config) -> Result<Traffic, NotAsked> {
    ask(cluster, pod, config, traffic::PATH, COUNTS_TIMEOUT).await
}

/// The answers are sorted by their pods' namespaces and names.
pub async fn traffic_of_all<'a>(
    cluster: &Cluster,
    pods: impl IntoIterator<Item = &'a Pod>,
    config: &Config,
) -> Vec<(&'a Pod, Result<Traffic, NotAsked>)> {
    let asks = stream::iter(pods).map(async |pod| (pod, traffic(cluster, pod, config).await));
    let mut answers: Vec<_> = asks.buffer_unordered(CONCURRENCY).collect().await;
    answers.sort_by_key(|(pod, _)| (&pod.metadata.namespace, &pod.metadata.name));
    answers
}
