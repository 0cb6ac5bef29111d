//! The discovery stream's Prometheus metrics.

use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

#[derive(Clone, Default)]
pub struct Metrics {
    pub(crate) streams: Gauge,
    pub(crate) sidecars: Gauge,
    pub(crate) sidecars_served: Gauge,
    pub(crate) subscriptions: Gauge,
    pub(crate) consul_queries: Gauge,
    pub(crate) updates: Counter,
    refusals: Family<[(&'static str, &'static str); 1], Counter>,
}

#[derive(Clone, Copy)]
pub(crate) enum Refusal {
    Handshake,
    NotReady,
    Limit,
    UnknownKey,
}

impl Refusal {
    const ALL: [Self; 4] = [Self::Handshake, Self::NotReady, Self::Limit, Self::UnknownKey];

    fn label(self) -> [(&'static str, &'static str); 1] {
        let reason = match self {
            Self::Handshake => "handshake",
            Self::NotReady => "not-ready",
            Self::Limit => "limit",
            Self::UnknownKey => "unknown-key",
        };
        [("reason", reason)]
    }
}

impl Metrics {
    pub fn register(registry: &mut Registry) -> Self {
        let metrics = Self::default();
        let registry = registry.sub_registry_with_prefix("discovery");
        registry.register("streams", "Streams that this replica serves", metrics.streams.clone());
        registry.register("sidecars", "The cluster's sidecars that should have a stream", metrics.sidecars.clone());
        registry.register("sidecars_served", "Those that have it from this replica", metrics.sidecars_served.clone());
        registry.register("subscriptions", "Subscriptions of all streams", metrics.subscriptions.clone());
        registry.register(
            "consul_queries",
            "Different answers kept current from Consul",
            metrics.consul_queries.clone(),
        );
        registry.register("updates", "Answers sent to sidecars", metrics.updates.clone());
        registry.register("refusals", "Connections, streams and subscriptions refused", metrics.refusals.clone());
        for refusal in Refusal::ALL {
            // A series that starts at its first refusal has no rate.
            metrics.refusals.get_or_create(&refusal.label()).inc_by(0);
        }
        metrics
    }

    pub(crate) fn refused(&self, refusal: Refusal) {
        self.refusals.get_or_create(&refusal.label()).inc();
    }
}
