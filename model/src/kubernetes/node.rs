//! A Kubernetes node, trimmed to the fields that the rules read.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use super::{Condition, Meta};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
    pub addresses: Vec<NodeAddress>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeAddress {
    #[serde(rename = "type")]
    pub kind: String,
    pub address: String,
}

impl Node {
    /// Whether no rule can tell the two apart.
    pub fn is_like(&self, other: &Self) -> bool {
        self.is_ready() == other.is_ready()
            && self.metadata.labels == other.metadata.labels
            && self.spec == other.spec
            && self.status.addresses == other.status.addresses
    }

    pub fn zone(&self) -> Option<&str> {
        self.metadata.label("topology.kubernetes.io/zone")
    }

    pub fn has_address(&self, address: IpAddr) -> bool {
        self.status.addresses.iter().any(|own| own.address.parse() == Ok(address))
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.kind == "Ready" && condition.is_true())
    }
}
