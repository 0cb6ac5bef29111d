//! A kubelet probe as the webhook describes it to the sidecar, and the ports to which probes move.

use serde::{Deserialize, Serialize};

/// One of a container's three probes.
#[derive(Clone, Copy)]
pub(crate) struct ProbeKind {
    /// The field of the container that holds it.
    pub field: &'static str,
    /// The port to which the first container's probe moves. Each further container takes the next.
    pub first_port: u16,
}

/// The ports are consul-k8s's, so that users' NetworkPolicies keep working.
pub(crate) const KINDS: [ProbeKind; 3] = [
    ProbeKind { field: "livenessProbe", first_port: 20300 },
    ProbeKind { field: "readinessProbe", first_port: 20400 },
    ProbeKind { field: "startupProbe", first_port: 20500 },
];

/// The ranges of two kinds of probe are this many ports apart.
pub(crate) const MAX_CONTAINERS: u16 = 100;

/// The sidecar reads a list of these from its environment, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    /// The sidecar's port, which the kubelet calls.
    pub listener: u16,
    /// The app's port, which the sidecar calls in turn.
    pub port: u16,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Http(HttpGet),
    Tcp,
    Grpc { service: String },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct HttpGet {
    pub tls: bool,
    pub path: String,
    pub headers: Vec<Header>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub name: String,
    pub value: String,
}
