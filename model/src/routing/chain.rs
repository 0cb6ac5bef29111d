//! Consul's discovery chain, followed as far as layer 4 can.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{consul::upstream::MeshGateway, text::json::or_default};

/// Consul compiles at most a router, a splitter and a resolver in a row.
const MAX_DEPTH: usize = 8;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Chain {
    /// The one that it was compiled for.
    pub datacenter: String,
    start_node: String,
    #[serde(deserialize_with = "or_default")]
    nodes: BTreeMap<String, Node>,
    #[serde(deserialize_with = "or_default")]
    targets: BTreeMap<String, Compiled>,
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
struct Compiled {
    service: String,
    datacenter: String,
    peer: String,
    mesh_gateway: MeshGateway,
    subset: Subset,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Subset {
    pub filter: String,
    pub only_passing: bool,
}

/// A set of instances.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Target {
    pub service: String,
    /// Empty for our own.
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

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// Each with its share of the connections, and its targets in the order of failover.
    pub branches: Vec<(f64, Vec<Target>)>,
    /// What only Envoy can do, and what becomes of it.
    pub unmet: BTreeSet<&'static str>,
}

impl Plan {
    /// `roll` is from 0 up to 1.
    pub fn branch(&self, roll: f64) -> &[Target] {
        let mut left = roll * self.branches.iter().map(|(share, _)| share).sum::<f64>();
        let is_hit = |(share, _): &&(f64, Vec<Target>)| {
            left -= share;
            left < 0.0
        };
        self.branches.iter().find(is_hit).or(self.branches.last()).map_or(&[], |(_, targets)| targets)
    }
}

impl Chain {
    pub fn plan(&self, own_datacenter: &str) -> Plan {
        let mut plan = Plan::default();
        self.follow(&self.start_node, 1.0, MAX_DEPTH, own_datacenter, &mut plan);
        plan
    }

    fn follow(&self, node: &str, share: f64, depth: usize, own_datacenter: &str, plan: &mut Plan) {
        let Some(node) = self.nodes.get(node).filter(|_| depth > 0 && share > 0.0) else { return };
        // Consul ends every router with a route that matches all.
        if let Some(route) = node.routes.iter().find(|route| route.matches_all()).or(node.routes.last()) {
            plan.unmet.insert("a router, of whose routes only the default is followed");
            self.follow(&route.next_node, share, depth - 1, own_datacenter, plan);
        }
        for split in &node.splits {
            self.follow(&split.next_node, share * split.weight / 100.0, depth - 1, own_datacenter, plan);
        }
        let Some(resolver) = &node.resolver else { return };
        let mut targets = Vec::new();
        for compiled in
            [&resolver.target].into_iter().chain(&resolver.failover.targets).filter_map(|id| self.targets.get(id))
        {
            let datacenter = if compiled.datacenter == own_datacenter { "" } else { &compiled.datacenter };
            if !compiled.peer.is_empty() {
                plan.unmet.insert("a cluster peer, which gets no connections");
            } else if !datacenter.is_empty() && compiled.mesh_gateway.is_used() {
                plan.unmet.insert("a mesh gateway, whose datacenter gets no connections");
            } else {
                let (service, subset) = (compiled.service.clone(), compiled.subset.clone());
                targets.push(Target { service, datacenter: datacenter.into(), subset });
            }
        }
        plan.branches.push((share, targets));
    }
}

impl Edge {
    fn matches_all(&self) -> bool {
        let conditions = &self.definition["Match"]["HTTP"];
        conditions.is_null() || *conditions == json!({}) || *conditions == json!({"PathPrefix": "/"})
    }
}
