//! Latency and errors of this process's calls to the API server and to Consul.

use std::{sync::LazyLock, time::Duration};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use tokio::time::Instant;

pub const CONSUL: &str = "consul";
pub const KUBERNETES: &str = "kubernetes";
/// A call that does not block on purpose has this long. Consul itself holds one for 7 s while it elects a leader.
pub const TIMEOUT: Duration = Duration::from_secs(10);

type Labels = [(&'static str, &'static str); 1];

static DURATIONS: LazyLock<Family<Labels, Histogram>> =
    LazyLock::new(|| Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))));
static ERRORS: LazyLock<Family<Labels, Counter>> = LazyLock::new(Family::default);

pub fn register(registry: &mut Registry) {
    for target in [CONSUL, KUBERNETES] {
        // A series that starts at its first error has no rate.
        ERRORS.get_or_create(&[("target", target)]).inc_by(0);
    }
    registry.register("request_duration_seconds", "Time of requests that do not block", DURATIONS.clone());
    registry.register("request_errors", "Failed requests and watches", ERRORS.clone());
}

pub fn count_error(target: &'static str) {
    ERRORS.get_or_create(&[("target", target)]).inc();
}

pub fn record(target: &'static str, took: Duration) {
    DURATIONS.get_or_create(&[("target", target)]).observe(took.as_secs_f64());
}

/// Bounds and measures one call to the API server.
pub async fn kubernetes<T, E>(call: impl Future<Output = Result<T, E>>) -> anyhow::Result<T>
where
    E: std::error::Error + Send + Sync + 'static,
{
    let started = Instant::now();
    let outcome = match tokio::time::timeout(TIMEOUT, call).await {
        Ok(outcome) => outcome.map_err(anyhow::Error::from),
        Err(_) => Err(anyhow::anyhow!("the API server gave no answer in {} s", TIMEOUT.as_secs())),
    };
    record(KUBERNETES, started.elapsed());
    outcome.inspect_err(|_| count_error(KUBERNETES))
}
