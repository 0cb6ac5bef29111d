//! Consul's discovery chain, read into the routes that a sidecar follows.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use http::request::Parts;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    discovery_target::DiscoveryTarget,
    duration,
    header_changes::HeaderRules,
    load_balancer::LoadBalancer,
    protocol::Protocol,
    route::{Branch, Route, Timeouts},
};
use crate::{
    consul::{peering, upstream::MeshGateway},
    text::json::or_default,
};

/// Consul compiles at most a router, a splitter and a resolver in a row, so only a malformed chain gets this deep.
const MAX_DEPTH: usize = 8;
/// A chain has this where no resolver sets one.
const DEFAULT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Chain {
    /// The datacenter that the chain was compiled for.
    pub datacenter: String,
    protocol: String,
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
    load_balancer: Value,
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
    #[serde(deserialize_with = "duration::positive")]
    connect_timeout: Option<Duration>,
    #[serde(flatten)]
    timeouts: Timeouts,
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
    service_subset: String,
    datacenter: String,
    peer: String,
    mesh_gateway: MeshGateway,
    subset: Subset,
    #[serde(rename = "SNI")]
    sni: String,
    external: bool,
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

/// Where a chain sends calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrafficRules {
    pub protocol: Protocol,
    /// The first that matches takes a request. The last matches all.
    pub routes: Vec<Route>,
    /// What the sidecar cannot do, and what becomes of it.
    pub unmet: BTreeSet<String>,
    /// The addresses that Consul has allocated to the service. It has them even while it has no instance.
    pub virtual_ips: Vec<IpAddr>,
}

impl TrafficRules {
    /// The rules for what has no chain: every call goes to `target`.
    pub fn all_to(name: &str, target: DiscoveryTarget) -> Self {
        let branch = Branch { name: name.into(), share: 1.0, targets: vec![target], ..Branch::default() };
        Self { routes: vec![Route { branches: vec![branch], ..Route::default() }], ..Self::default() }
    }

    pub fn route(&self, request: &Parts) -> Option<&Route> {
        self.routes.iter().find(|route| route.conditions.holds(request))
    }

    /// The targets for a connection that is not read as HTTP, which only the default route can take. `roll` is a random
    /// number from 0 up to 1.
    pub fn default_targets(&self, roll: f64) -> &[DiscoveryTarget] {
        match self.routes.last().and_then(|route| route.branch(roll)) {
            Some(branch) => &branch.targets,
            None => &[],
        }
    }

    /// Whether two requests of one connection may have to go different ways.
    pub fn tell_requests_apart(&self) -> bool {
        self.branches().nth(1).is_some()
    }

    pub fn branches(&self) -> impl Iterator<Item = &Branch> {
        self.routes.iter().flat_map(|route| &route.branches)
    }

    pub fn targets(&self) -> impl Iterator<Item = &DiscoveryTarget> {
        self.branches().flat_map(|branch| &branch.targets)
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
        let mut reader = Reader { chain: self, own_datacenter, unmet: BTreeSet::new() };
        TrafficRules {
            protocol: Protocol::parse(&self.protocol).unwrap_or_default(),
            routes: reader.routes(),
            unmet: reader.unmet,
            virtual_ips: self.virtual_ips(),
        }
    }
}

struct Reader<'a> {
    chain: &'a Chain,
    own_datacenter: &'a str,
    unmet: BTreeSet<String>,
}

impl Reader<'_> {
    fn routes(&mut self) -> Vec<Route> {
        let start_node = &self.chain.start_node;
        let Some(start) = self.chain.nodes.get(start_node) else { return Vec::new() };
        if start.routes.is_empty() {
            // A resolver's timeout counts only where no router or splitter stands before it.
            let timeouts = start.resolver.as_ref().map(|resolver| resolver.timeouts).unwrap_or_default();
            return vec![Route { timeouts, branches: self.branches(start_node, MAX_DEPTH), ..Route::default() }];
        }

        let mut routes = Vec::new();
        for edge in &start.routes {
            match Route::parse(&edge.definition, &mut self.unmet) {
                Ok(route) => routes.push(Route { branches: self.branches(&edge.next_node, MAX_DEPTH), ..route }),
                Err(cause) => {
                    self.unmet.insert(format!("a route that takes no request, as {cause}"));
                }
            }
            // Consul ends every router with a route that matches all, but the user's own may come before it.
            if routes.last().is_some_and(|route| route.conditions.holds_always()) {
                break;
            }
        }
        routes
    }

    fn branches(&mut self, node: &str, depth: usize) -> Vec<Branch> {
        let Some(node) = self.chain.nodes.get(node).filter(|_| depth > 0) else { return Vec::new() };
        let load_balancer: LoadBalancer = or_default(&node.load_balancer).unwrap_or_else(|_| {
            self.unmet.insert("a load balancer that is not known, so its instances take turns".into());
            LoadBalancer::default()
        });
        if let Some(resolver) = &node.resolver {
            return vec![Branch { load_balancer, ..self.resolve(resolver) }];
        }

        let mut branches = Vec::new();
        for split in node.splits.iter().filter(|split| split.weight > 0.0) {
            for mut branch in self.branches(&split.next_node, depth - 1) {
                branch.share *= split.weight / 100.0;
                branch.headers = HeaderRules::parse(&split.definition, &mut self.unmet);
                // All the legs of a splitter hash the same fields.
                if !load_balancer.hash_policies.is_empty() {
                    branch.load_balancer.hash_policies = load_balancer.hash_policies.clone();
                }
                branches.push(branch);
            }
        }
        branches
    }

    fn resolve(&self, resolver: &Resolver) -> Branch {
        let mut branch = Branch { share: 1.0, ..Branch::default() };
        for id in std::iter::once(&resolver.target).chain(&resolver.failover.targets) {
            let Some(compiled) = self.chain.targets.get(id) else { continue };
            if branch.name.is_empty() {
                branch.name = compiled.name();
            }
            let is_ours = compiled.datacenter == self.own_datacenter || !compiled.peer.is_empty();
            let instances = Target {
                service: compiled.service.clone(),
                datacenter: if is_ours { String::new() } else { compiled.datacenter.clone() },
                subset: compiled.subset.clone(),
            };
            branch.targets.push(DiscoveryTarget {
                instances,
                peer: compiled.peer.clone(),
                sni: compiled.sni.clone(),
                mesh_gateway: compiled.mesh_gateway.mode(),
                is_external: compiled.external,
                connect_timeout: resolver.connect_timeout.filter(|timeout| *timeout != DEFAULT_CONNECT_TIMEOUT),
            });
        }
        branch
    }
}

impl CompiledTarget {
    fn name(&self) -> String {
        if !self.peer.is_empty() {
            return peering::qualified_name(&self.service, &self.peer);
        }
        if self.service_subset.is_empty() {
            return self.service.clone();
        }
        format!("{}.{}", self.service_subset, self.service)
    }
}
