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
    resources: Family<[(&'static str, &'static str); 1], Gauge>,
    undeleted_entries: Gauge,
}

/// How the custom resources stand.
#[derive(Default)]
pub(crate) struct ResourceCounts {
    pub synced: usize,
    pub not_synced: usize,
    pub undeleted_entries: usize,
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
        registry.register("custom_resources", "Custom resources, by their Synced condition", metrics.resources.clone());
        registry.register(
            "undeleted_config_entries",
            "Config entries that Consul will not delete, though their resources are gone",
            metrics.undeleted_entries.clone(),
        );
        metrics.show(None);
        metrics
    }

    pub(crate) fn show_resources(&self, counts: &ResourceCounts) {
        self.resources.get_or_create(&[("synced", "true")]).set(counts.synced as i64);
        self.resources.get_or_create(&[("synced", "false")]).set(counts.not_synced as i64);
        self.undeleted_entries.set(counts.undeleted_entries as i64);
    }

    /// `counts` is `None` on a replica that does not lead.
    pub(crate) fn show(&self, counts: Option<Counts>) {
        self.leader.set(counts.is_some().into());
        if counts.is_none() {
            self.show_resources(&ResourceCounts::default());
        }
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
