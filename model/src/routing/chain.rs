//! Consul's discovery chain, followed as far as layer 4 can.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{consul::upstream::MeshGateway, text::json::or_default};

/// Consul compiles at most a router, a splitter and a resolver in a row, so only a malformed chain gets this deep.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Chain {
    /// The datacenter that the chain was compiled for.
    pub datacenter: String,
    start_node: String,
    #[serde(deserialize_with = "or_default")]
    nodes: BTreeMap<String, Node>,
    #[serde(deserialize_with = "or_default")]
    targets: BTreeMap<String, CompiledTarget>,
    /// Servers list these two from 1.16 on. Consul allocates the first, and controllers assign cluster IPs as the second.
    #[serde(rename = "AutoVirtualIPs", deserialize_with = "or_default")]
    allocated_addresses: Vec<String>,
    #[serde(rename = "ManualVirtualIPs", deserialize_with = "or_default")]
    assigned_addresses: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Node {
    #[serde(deserialize_with = "or_default")]
    routes: Vec<Edge>,
    #[serde(deserialize_with = "or_default")]
    splits: Vec<Edge>,
    resolver: Option<Resolver>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Edge {
    definition: Value,
    weight: f64,
    next_node: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Resolver {
    target: String,
    #[serde(deserialize_with = "or_default")]
    failover: Failover,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Failover {
    #[serde(deserialize_with = "or_default")]
    targets: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct CompiledTarget {
    service: String,
    datacenter: String,
    peer: String,
    mesh_gateway: MeshGateway,
    subset: Subset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Subset {
    pub filter: String,
    pub only_passing: bool,
}

/// A set of instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Target {
    pub service: String,
    /// This is empty for our own datacenter.
    pub datacenter: String,
    pub subset: Subset,
}

impl Target {
    pub fn whole(service: &str) -> Self {
        Self { service: service.into(), ..Self::default() }
    }

    /// Whether no rule has narrowed `service`, or sent its traffic elsewhere.
    pub fn is_whole(&self, service: &str) -> bool {
        self.service == service && self.datacenter.is_empty() && self.subset.filter.is_empty()
    }
}

/// Where a chain sends connections.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficRules {
    pub branches: Vec<Branch>,
    /// What only Envoy can do, and what becomes of it.
    pub unmet: BTreeSet<&'static str>,
    /// The addresses that Consul has allocated to the service. It has them even while it has no instance.
    pub virtual_ips: Vec<IpAddr>,
}

/// One leg of a splitter, or the whole of a chain without one.
#[derive(Clone, Debug, PartialEq)]
pub struct Branch {
    /// Its share of the connections, from 0 to 1.
    pub share: f64,
    /// Its targets, in the order of failover.
    pub targets: Vec<Target>,
}

impl TrafficRules {
    /// The targets of the branch on which `roll` falls, which is a random number from 0 up to 1.
    pub fn branch(&self, roll: f64) -> &[Target] {
        let total: f64 = self.branches.iter().map(|branch| branch.share).sum();
        let mut left = roll * total;
        for branch in &self.branches {
            left -= branch.share;
            if left < 0.0 {
                return &branch.targets;
            }
        }
        // Rounding can leave a little over.
        self.branches.last().map_or(&[], |branch| &branch.targets)
    }

    pub fn targets(&self) -> impl Iterator<Item = &Target> {
        self.branches.iter().flat_map(|branch| &branch.targets)
    }
}

impl Chain {
    pub fn virtual_ips(&self) -> Vec<IpAddr> {
        self.allocated_addresses.iter().filter_map(|text| text.parse().ok()).collect()
    }

    /// The cluster IPs that stand for the service. They may be any cluster's.
    pub fn cluster_ips(&self) -> Vec<IpAddr> {
        self.assigned_addresses.iter().filter_map(|text| text.parse().ok()).collect()
    }

    pub fn traffic_rules(&self, own_datacenter: &str) -> TrafficRules {
        let mut rules = TrafficRules { virtual_ips: self.virtual_ips(), ..TrafficRules::default() };
        self.follow(&self.start_node, 1.0, MAX_DEPTH, own_datacenter, &mut rules);
        rules
    }

    fn follow(&self, node: &str, share: f64, depth: usize, own_datacenter: &str, rules: &mut TrafficRules) {
        let Some(node) = self.nodes.get(node) else { return };
        if depth == 0 || share <= 0.0 {
            return;
        }
        // Consul ends every router with a route that matches all.
        if let Some(route) = node.routes.iter().find(|route| route.matches_all()).or(node.routes.last()) {
            rules.unmet.insert("a router, of whose routes only the default is followed");
            self.follow(&route.next_node, share, depth - 1, own_datacenter, rules);
        }
        for split in &node.splits {
            self.follow(&split.next_node, share * split.weight / 100.0, depth - 1, own_datacenter, rules);
        }
        if let Some(resolver) = &node.resolver {
            self.resolve(resolver, share, own_datacenter, rules);
        }
    }

    fn resolve(&self, resolver: &Resolver, share: f64, own_datacenter: &str, rules: &mut TrafficRules) {
        let mut targets = Vec::new();
        for id in std::iter::once(&resolver.target).chain(&resolver.failover.targets) {
            let Some(compiled) = self.targets.get(id) else { continue };
            let datacenter = if compiled.datacenter == own_datacenter { "" } else { &compiled.datacenter };
            if !compiled.peer.is_empty() {
                rules.unmet.insert("a cluster peer, which gets no connections");
            } else if !datacenter.is_empty() && compiled.mesh_gateway.is_used() {
                rules.unmet.insert("a mesh gateway, whose datacenter gets no connections");
            } else {
                targets.push(Target {
                    service: compiled.service.clone(),
                    datacenter: datacenter.into(),
                    subset: compiled.subset.clone(),
                });
            }
        }
        rules.branches.push(Branch { share, targets });
    }
}

impl Edge {
    fn matches_all(&self) -> bool {
        let conditions = &self.definition["Match"]["HTTP"];
        conditions.is_null() || *conditions == json!({}) || *conditions == json!({"PathPrefix": "/"})
    }
}
