//! What the proxy counts, by peer: for Prometheus here, and for the command line in [`traffic`].

pub mod traffic;

use std::{
    sync::{Arc, LazyLock, Mutex, PoisonError},
    time::Duration,
};

use http::StatusCode;
use moorline_model::contract::service_name::ServiceName;
use prometheus_client::{
    metrics::{counter::Counter, family::Family, gauge::Gauge, histogram::Histogram},
    registry::Registry,
};

type Labels = Vec<(&'static str, String)>;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(Metrics::default);

/// What logs and metrics name a peer that is outside the mesh, or whose service is not known.
pub const NO_SERVICE: &str = "";

/// In seconds. Buckets are few, because each peer has them all.
const DURATION_BUCKETS: [f64; 13] = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 60.0];
/// A peer can send any number, but only these have a meaning.
const LAST_HTTP_STATUS: u16 = 599;
const LAST_GRPC_STATUS: u8 = 16;

#[derive(Default)]
pub struct Metrics {
    connections: Family<Labels, Counter>,
    open: Family<Labels, Gauge>,
    sent: Family<Labels, Counter>,
    received: Family<Labels, Counter>,
    failures: Family<Labels, Counter>,
    audited: Family<Labels, Counter>,
    requests: Family<Labels, Counter>,
    durations: Durations,
    expiry: Family<Labels, Gauge>,
    pub has_stream: Gauge,
    pub subscriptions: Gauge,
    pub forgotten: Counter,
}

struct Durations(Family<Labels, Histogram>);

impl Default for Durations {
    fn default() -> Self {
        Self(Family::new_with_constructor(|| Histogram::new(DURATION_BUCKETS)))
    }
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

    pub fn direction(self) -> &'static str {
        match self {
            Self::Caller(_) => "inbound",
            Self::Upstream(_) => "outbound",
        }
    }

    fn labels(self) -> Labels {
        // A certificate can hold any text, and a label's value is written as it is.
        let name = ServiceName::parse(self.name()).map(|name| name.to_string()).unwrap_or_default();
        vec![("direction", self.direction().into()), ("peer", name)]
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

/// Counts the requests of one connection.
pub struct RequestMeter {
    is_inbound: bool,
    peer: Arc<str>,
    /// Most requests end as the one before did, and then need no labels to be built and looked up.
    latest: Mutex<Option<Series>>,
}

/// Where the requests with one outcome are counted.
struct Series {
    outcome: RequestOutcome,
    requests: Counter,
    durations: Histogram,
}

#[derive(Default, PartialEq)]
pub struct RequestOutcome {
    /// Where the traffic rules have sent it. This is empty for a caller's request.
    pub target: String,
    /// This is `None` if the caller has left before the answer.
    pub status: Option<StatusCode>,
    pub grpc_status: Option<u8>,
}

impl RequestOutcome {
    pub fn is_server_error(&self) -> bool {
        /// These are UNKNOWN, DEADLINE_EXCEEDED, UNIMPLEMENTED, INTERNAL, UNAVAILABLE and DATA_LOSS.
        const GRPC_SERVER_ERRORS: [u8; 6] = [2, 4, 12, 13, 14, 15];
        self.status.is_some_and(|status| status.is_server_error())
            || self.grpc_status.is_some_and(|status| GRPC_SERVER_ERRORS.contains(&status))
    }
}

impl RequestMeter {
    pub fn peer(&self) -> Peer<'_> {
        if self.is_inbound { Peer::Caller(&self.peer) } else { Peer::Upstream(&self.peer) }
    }

    pub fn count(&self, outcome: RequestOutcome, duration: Duration) {
        let mut latest = self.latest.lock().unwrap_or_else(PoisonError::into_inner);
        latest.take_if(|series| series.outcome != outcome);
        let series = latest.get_or_insert_with(|| self.series_of(outcome));
        series.requests.inc();
        series.durations.observe(duration.as_secs_f64());
    }

    fn series_of(&self, outcome: RequestOutcome) -> Series {
        let mut target = outcome.target.clone();
        target.retain(|letter| letter.is_ascii_alphanumeric() || "-._".contains(letter));
        let mut labels = self.peer().labels();
        labels.push(("target", target));
        let durations = METRICS.durations.0.get_or_create_owned(&labels);

        let code = match outcome.status {
            Some(status) if status.as_u16() <= LAST_HTTP_STATUS => status.as_str().into(),
            Some(_) => "other".into(),
            None => "0".into(),
        };
        let grpc_status = match outcome.grpc_status {
            Some(known @ ..=LAST_GRPC_STATUS) => known.to_string(),
            Some(_) => "other".into(),
            None => String::new(),
        };
        labels.extend([("code", code), ("grpc_status", grpc_status)]);
        Series { outcome, requests: METRICS.requests.get_or_create_owned(&labels), durations }
    }
}

impl Metrics {
    pub fn request_meter(&self, peer: Peer<'_>) -> RequestMeter {
        RequestMeter { is_inbound: matches!(peer, Peer::Caller(_)), peer: peer.name().into(), latest: Mutex::default() }
    }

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

    pub fn audited(&self, peer: Peer<'_>) {
        self.audited.get_or_create(&peer.labels()).inc();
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
        registry.register("audited_calls", "Calls that only audit mode has let in", self.audited.clone());
        registry.register("requests", "HTTP and gRPC requests that have ended", self.requests.clone());
        registry.register("request_duration_seconds", "From a request's head to its end", self.durations.0.clone());
        registry.register("certificate_expiry_timestamp_seconds", "When the certificate expires", self.expiry.clone());
        registry.register("discovery_stream_up", "1 while it has its discovery stream", self.has_stream.clone());
        registry.register("discovery_subscriptions", "Answers that it keeps current", self.subscriptions.clone());
        registry.register("discovery_forgotten", "Answers dropped to make room", self.forgotten.clone());
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }
}
