//! What the proxy counts, by peer.

use std::sync::LazyLock;

use moorline_model::contract::service_name::ServiceName;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge},
    registry::Registry,
};

type Labels = Vec<(&'static str, String)>;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

/// What logs and metrics name a peer that is outside the mesh, or whose service is not known.
pub const NO_SERVICE: &str = "";

#[derive(Default)]
pub struct Metrics {
    connections: Family<Labels, Counter>,
    open: Family<Labels, Gauge>,
    sent: Family<Labels, Counter>,
    received: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
    expiry: Family<Labels, Gauge>,
    pub has_stream: Gauge,
    pub subscriptions: Gauge,
    pub forgotten: Counter,
}

/// The other end of a connection.
#[derive(Clone, Copy)]
pub enum Peer<'a> {
    Caller(&'a str),
    Upstream(&'a str),
}

impl<'a> Peer<'a> {
    /// A caller that has not proved who it is.
    pub const STRANGER: Self = Self::Caller("");

    pub fn name(self) -> &'a str {
        let (Self::Caller(name) | Self::Upstream(name)) = self;
        name
    }

    fn labels(self) -> Labels {
        let (direction, name) = match self {
            Self::Caller(name) => ("inbound", name),
            Self::Upstream(name) => ("outbound", name),
        };
        // A certificate can hold any text, and a label's value is written as it is.
        let name = ServiceName::parse(name).map(|name| name.to_string()).unwrap_or_default();
        vec![("direction", direction.into()), ("peer", name)]
    }
}

#[derive(Clone, Copy)]
pub enum Failure {
    Denied,
    Handshake,
    Limit,
    Unreachable,
}

/// Counts one connection as open until it is dropped.
pub struct Meter {
    open: Gauge,
    pub sent: Counter,
    pub received: Counter,
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.open.dec();
    }
}

impl Metrics {
    pub fn opened(&self, peer: Peer<'_>) -> Meter {
        let labels = peer.labels();
        self.connections.get_or_create(&labels).inc();
        let open = self.open.get_or_create_owned(&labels);
        open.inc();
        Meter {
            open,
            sent: self.sent.get_or_create_owned(&labels),
            received: self.received.get_or_create_owned(&labels),
        }
    }

    pub fn failed(&self, peer: Peer<'_>, failure: Failure) {
        let reason = match failure {
            Failure::Denied => "denied",
            Failure::Handshake => "handshake",
            Failure::Limit => "limit",
            Failure::Unreachable => "unreachable",
        };
        let mut labels = peer.labels();
        labels.push(("reason", reason.into()));
        self.failures.get_or_create(&labels).inc();
    }

    pub fn certificate_expires(&self, service: &str, at: std::time::SystemTime) {
        let seconds = at.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_secs();
        self.expiry.get_or_create(&vec![("service", service.into())]).set(seconds as i64);
    }

    pub fn render(&self) -> String {
        let mut registry = Registry::with_prefix("moorline_sidecar");
        registry.register("connections", "Connections carried", self.connections.clone());
        registry.register("open_connections", "Connections open now", self.open.clone());
        registry.register("sent_bytes", "The app's bytes to its peers", self.sent.clone());
        registry.register("received_bytes", "Its peers' bytes to the app", self.received.clone());
        registry.register(
            "connection_failures",
            "Connections that were refused, cut or not made",
            self.failures.clone(),
        );
        registry.register("certificate_expiry_timestamp_seconds", "When the certificate expires", self.expiry.clone());
        registry.register("discovery_stream_up", "1 while it has its discovery stream", self.has_stream.clone());
        registry.register("discovery_subscriptions", "Answers that it keeps current", self.subscriptions.clone());
        registry.register("discovery_forgotten", "Answers dropped to make room", self.forgotten.clone());
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
