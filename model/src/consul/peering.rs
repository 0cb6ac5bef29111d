//! Cluster peers, in the shape of Consul's API.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::text::json::{items, or_default};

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
    services: Vec<ExportedService>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ExportedService {
    /// `*` stands for every service.
    name: String,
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
    /// `routing` are all routers, splitters and resolvers. A peer's calls arrive wherever those send an exported service's.
    pub fn of(entries: &[ExportedServicesEntry], routing: &[Value]) -> Self {
        let mut leads_to: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for entry in routing {
            add_named_services(entry, leads_to.entry(entry["Name"].as_str().unwrap_or_default()).or_default());
        }

        let mut exports = Self::default();
        for exported in entries.iter().flat_map(|entry| &entry.services) {
            for Consumer { peer } in &exported.consumers {
                let mut reached = vec![exported.name.as_str()];
                while let Some(service) = reached.pop() {
                    let is_new = exports.peers.entry(service.into()).or_default().insert(peer.clone());
                    if is_new {
                        reached.extend(leads_to.get(service).into_iter().flatten());
                    }
                }
            }
        }
        exports
    }

    pub fn is_empty(&self) -> bool {
        self.peers.is_empty()
    }

    pub fn peers_of(&self, service: &str) -> BTreeSet<&str> {
        let entries = [self.peers.get(service), self.peers.get("*")];
        entries.into_iter().flatten().flatten().map(String::as_str).collect()
    }
}

/// Routes, splits, redirects and failovers all name their service in the field `Service`. A peer's service is not ours.
fn add_named_services<'a>(value: &'a Value, found: &mut Vec<&'a str>) {
    for item in items(value) {
        add_named_services(item, found);
    }
    for (field, inner) in value.as_object().into_iter().flatten() {
        match (field.as_str(), inner.as_str()) {
            ("Meta" | "RequestHeaders" | "ResponseHeaders", _) => {}
            ("Service", Some(service)) if service != "*" && value["Peer"].as_str().is_none_or(str::is_empty) => {
                found.push(service)
            }
            _ => add_named_services(inner, found),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn an_export_holds_for_all_that_its_traffic_rules_lead_to_in_our_own_cluster() {
        let entry = json!({"Services": [{"Name": "vault", "Consumers": [{"Peer": "shop"}]}]});
        let headers = json!({"Set": {"Service": "payroll"}});
        let routing = [
            json!({"Name": "vault", "Routes": [{"Destination": {"Service": "split", "RequestHeaders": headers}}]}),
            json!({"Name": "split", "Splits": [{"Service": "canary"}, {"Service": "vault"}]}),
            json!({"Name": "canary", "Failover": {"*": {"Targets": [{"Service": "spare"}, {"Service": "abroad", "Peer": "bank"}]}}}),
            json!({"Name": "other", "Redirect": {"Service": "payroll"}}),
        ];
        let exports = Exports::of(&[serde_json::from_value(entry).unwrap()], &routing);

        for reached in ["vault", "canary", "spare"] {
            assert_eq!(exports.peers_of(reached), ["shop"].into(), "{reached}");
        }
        assert!(["abroad", "payroll", "other"].iter().all(|service| exports.peers_of(service).is_empty()));
    }
}
