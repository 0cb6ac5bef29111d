//! A kubelet probe as the webhook describes it to the sidecar, and the ports to which probes move.

use serde::{Deserialize, Serialize};

/// consul-k8s's ports. Each container adds its index.
pub(crate) const KINDS: [(&str, u16); 3] =
    [("livenessProbe", 20300), ("readinessProbe", 20400), ("startupProbe", 20500)];

pub(crate) const MAX_CONTAINERS: u16 = 100;

/// The sidecar reads a list of these from its environment, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Probe {
    pub listener: u16,
    pub port: u16,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    Http { tls: bool, path: String, headers: Vec<Header> },
    Tcp,
    Grpc { service: String },
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Header {
    pub name: String,
    pub value: String,
}
