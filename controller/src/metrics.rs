//! The controller's Prometheus metrics.

use std::time::Instant;

use moorline_model::finding::Verdict;
use prometheus_client::{
    metrics::{family::Family, gauge::Gauge},
    registry::Registry,
};

use crate::planner::Counts;

#[derive(Clone, Default)]
pub struct Metrics {
    leader: Gauge,
    pods: Family<[(&'static str, &'static str); 1], Gauge>,
    failing_successors: Gauge,
    pending_writes: Gauge,
    oldest_pending: Gauge,
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        registry.register("leader", "1 on the replica that writes to Consul", metrics.leader.clone());
        registry.register("pods", "Pods in the mesh, by verdict", metrics.pods.clone());
        registry.register(
            "pods_with_failing_successors",
            "Running pods whose replacements would not start",
            metrics.failing_successors.clone(),
        );
        registry.register("pending_writes", "Writes that Consul's catalog still needs", metrics.pending_writes.clone());
        registry.register(
            "pending_write_age_seconds",
            "How long a node has had pending writes, at most",
            metrics.oldest_pending.clone(),
        );
        metrics.show(None);
        metrics
    }

    /// `counts` is `None` on a replica that does not lead.
    pub(crate) fn show(&self, counts: Option<Counts>) {
        self.leader.set(counts.is_some().into());
        let counts = counts.unwrap_or_default();
        for verdict in Verdict::ALL {
            let count = counts.verdicts.get(&verdict).copied().unwrap_or(0);
            self.pods.get_or_create(&[("verdict", verdict.as_str())]).set(count as i64);
        }
        self.failing_successors.set(counts.failing_successors as i64);
        self.pending_writes.set(counts.pending_writes as i64);
        let pending_for = counts.oldest_pending.as_ref().map(Instant::elapsed).unwrap_or_default();
        self.oldest_pending.set(pending_for.as_secs() as i64);
    }
}
