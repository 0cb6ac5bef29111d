//! The routes that the kubelet, Prometheus and our commands call: `/healthz`, `/readyz`, `/metrics` and `/streams`.

use std::sync::Arc;

use axum::{
    Router,
    extract::State,
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use moorline_certs::Serving;
use moorline_cluster::Cache;
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use tokio_util::sync::CancellationToken;

struct Status {
    registry: Registry,
    certificate_expiry: Gauge,
    certificate: Arc<Serving>,
    cache: Cache,
    discovery: Arc<moorline_discovery::Status>,
    stopping: CancellationToken,
}

pub fn routes(
    mut registry: Registry,
    cache: Cache,
    certificate: Arc<Serving>,
    discovery: Arc<moorline_discovery::Status>,
    stopping: CancellationToken,
) -> Router {
    let certificate_expiry = Gauge::default();
    registry.register(
        "webhook_certificate_expiry_timestamp_seconds",
        "When the serving certificate expires",
        certificate_expiry.clone(),
    );
    Router::new()
        .route("/healthz", get("alive"))
        .route("/readyz", get(readiness))
        .route("/metrics", get(metrics))
        .route("/streams", get(streams))
        .with_state(Arc::new(Status { registry, certificate_expiry, certificate, cache, discovery, stopping }))
}

/// Admission needs neither Consul nor the Lease, so readiness depends on neither.
async fn readiness(State(status): State<Arc<Status>>) -> (StatusCode, &'static str) {
    if status.stopping.is_cancelled() {
        (StatusCode::SERVICE_UNAVAILABLE, "stopping")
    } else if status.certificate.expires().is_none() {
        (StatusCode::SERVICE_UNAVAILABLE, "no certificate yet")
    } else if !status.cache.is_complete() {
        (StatusCode::SERVICE_UNAVAILABLE, "Services and namespaces are not listed yet")
    } else if !status.discovery.has_listed() {
        // In a large cluster this list takes a while, and a rollout must not stop the old replicas before it is done.
        (StatusCode::SERVICE_UNAVAILABLE, "pods, nodes and EndpointSlices are not listed yet")
    } else {
        (StatusCode::OK, "ready")
    }
}

/// The UIDs of the pods that have their discovery stream from this replica, one on each line.
async fn streams(State(status): State<Arc<Status>>) -> String {
    status.discovery.pods_served().iter().map(|uid| format!("{uid}\n")).collect()
}

async fn metrics(State(status): State<Arc<Status>>) -> impl IntoResponse {
    status.certificate_expiry.set(status.certificate.expires().unwrap_or(0));
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &status.registry);
    ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
}
