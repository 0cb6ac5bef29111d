//! Cluster peers, in the shape of Consul's API.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::text::json::or_default;

/// Names a peer's service in logs and metrics, as an upstream's annotation does.
pub fn qualified_name(service: &str, peer: &str) -> String {
    format!("{service}.svc.{peer}.peer")
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ImportedService {
    pub service: String,
    pub peer: String,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Peering {
    pub name: String,
    #[serde(skip_serializing)]
    state: String,
    /// The peer's roots.
    #[serde(rename = "PeerCAPems", deserialize_with = "or_default")]
    pub ca_pems: Vec<String>,
}

impl Peering {
    /// Whether either side has deleted it.
    pub fn has_ended(&self) -> bool {
        matches!(self.state.as_str(), "DELETING" | "TERMINATED")
    }
}

/// The `Connect` field of an instance.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Connect {
    pub peer_meta: Option<Box<PeerMeta>>,
}

/// How a service that a peer has exported is to be called.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct PeerMeta {
    /// The first is sent.
    #[serde(rename = "SNI", deserialize_with = "or_default")]
    pub snis: Vec<String>,
    /// The server must prove one of these.
    #[serde(rename = "SpiffeID", deserialize_with = "or_default")]
    pub spiffe_ids: Vec<String>,
    #[serde(rename = "Protocol")]
    pub protocol: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExportedServicesEntry {
    #[serde(deserialize_with = "or_default")]
    pub services: Vec<ExportedService>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExportedService {
    /// `*` stands for every service.
    pub name: String,
    #[serde(deserialize_with = "or_default")]
    consumers: Vec<Consumer>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Consumer {
    peer: String,
}

/// For each service, the peers whose calls may arrive at it.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Exports {
    peers: BTreeMap<String, BTreeSet<String>>,
}

impl Exports {
    /// `service` is the exported one itself, or a target of its chain.
    pub fn add(&mut self, service: &str, exported: &ExportedService) {
        let peers = exported.consumers.iter().map(|consumer| consumer.peer.clone());
        self.peers.entry(service.into()).or_default().extend(peers);
    }

    pub fn peers_of(&self, service: &str) -> BTreeSet<&str> {
        let entries = [self.peers.get(service), self.peers.get("*")];
        entries.into_iter().flatten().flatten().map(String::as_str).collect()
    }
}
