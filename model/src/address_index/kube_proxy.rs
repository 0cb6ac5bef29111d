//! How kube-proxy picks among a Service's endpoints, so that a sidecar can pick as it would.

use std::net::{IpAddr, SocketAddr};

use crate::kubernetes::{Endpoint, EndpointSlice, Named, Protocol, Service, ServiceType};

/// The pod that calls, as far as that decides which endpoints it gets.
#[derive(Clone, Copy, Default)]
pub struct Caller<'a> {
    pub node: &'a str,
    pub zone: Option<&'a str>,
    /// Whether it has dialled an [`ExternalAddress`], to which `internalTrafficPolicy` does not apply.
    pub dials_external_address: bool,
}

/// The endpoints that get one caller's connections to one port of a Service.
#[derive(Debug, Default, PartialEq)]
pub struct Choice {
    pub chosen: Vec<SocketAddr>,
    /// The endpoints that are not for this caller's node or zone, whether they are ready or not. This is `None` where
    /// the caller's place does not matter.
    pub ruled_out: Option<Vec<IpAddr>>,
    /// Whether no endpoint is ready, so that those are chosen which are terminating but still serve.
    pub are_terminating: bool,
}

#[derive(Clone, Copy)]
struct Candidate<'a> {
    address: SocketAddr,
    endpoint: &'a Endpoint,
}

impl Candidate<'_> {
    /// Under `publishNotReadyAddresses` Kubernetes marks every endpoint as ready.
    fn is_ready(&self) -> bool {
        self.endpoint.conditions.ready != Some(false)
    }

    fn serves_while_terminating(&self) -> bool {
        let conditions = &self.endpoint.conditions;
        conditions.serving != Some(false) && conditions.terminating == Some(true)
    }
}

/// Which endpoints are for a caller.
#[derive(Clone, Copy)]
enum Topology<'a> {
    All,
    OnNode(&'a str),
    HintedForNode(&'a str),
    HintedForZone(&'a str),
}

impl<'a> Topology<'a> {
    /// Hints count only if every ready endpoint has them, and one of those names the caller's place.
    fn of(service: &Service, candidates: &[Candidate<'_>], caller: Caller<'a>) -> Self {
        if is_node_local(service) && !caller.dials_external_address {
            return Self::OnNode(caller.node);
        }
        let ready = || candidates.iter().filter(|candidate| candidate.is_ready()).map(|candidate| candidate.endpoint);

        let by_node = Self::HintedForNode(caller.node);
        if ready().all(|endpoint| !endpoint.hints.for_nodes.is_empty()) && ready().any(|one| by_node.allows(one)) {
            return by_node;
        }
        let Some(zone) = caller.zone else { return Self::All };
        let by_zone = Self::HintedForZone(zone);
        if ready().all(|endpoint| !endpoint.hints.for_zones.is_empty()) && ready().any(|one| by_zone.allows(one)) {
            return by_zone;
        }
        Self::All
    }

    fn allows(self, endpoint: &Endpoint) -> bool {
        let names = |hints: &[Named], place: &str| hints.iter().any(|hint| hint.name == place);
        match self {
            Self::All => true,
            Self::OnNode(node) => !node.is_empty() && endpoint.node_name == node,
            Self::HintedForNode(node) => names(&endpoint.hints.for_nodes, node),
            Self::HintedForZone(zone) => names(&endpoint.hints.for_zones, zone),
        }
    }
}

fn is_node_local(service: &Service) -> bool {
    service.spec.internal_traffic_policy == "Local"
}

/// Whether callers on different nodes may get different endpoints.
pub fn depends_on_node(service: &Service, slices: &[&EndpointSlice]) -> bool {
    let has_hints = |endpoint: &Endpoint| !endpoint.hints.for_zones.is_empty() || !endpoint.hints.for_nodes.is_empty();
    is_node_local(service) || slices.iter().any(|slice| slice.endpoints.iter().any(has_hints))
}

/// `called` is one of the Service's cluster IPs, with one of its ports.
pub fn choose(service: &Service, slices: &[&EndpointSlice], called: SocketAddr, caller: Caller<'_>) -> Choice {
    let candidates = candidates(service, slices, called);
    let topology = Topology::of(service, &candidates, caller);
    let (allowed, ruled_out): (Vec<Candidate<'_>>, Vec<Candidate<'_>>) =
        candidates.iter().partition(|candidate| topology.allows(candidate.endpoint));

    let mut choice = Choice::default();
    if !matches!(topology, Topology::All) {
        choice.ruled_out = Some(ruled_out.iter().map(|candidate| candidate.address.ip()).collect());
    }
    choice.chosen = allowed.iter().filter(|candidate| candidate.is_ready()).map(|ready| ready.address).collect();
    if choice.chosen.is_empty() {
        let terminating = allowed.iter().filter(|candidate| candidate.serves_while_terminating());
        choice.chosen = terminating.map(|candidate| candidate.address).collect();
        choice.are_terminating = !choice.chosen.is_empty();
    }
    // An endpoint that moves between two slices is in both for a moment.
    choice.chosen.sort_unstable();
    choice.chosen.dedup();
    choice
}

/// A slice's ports go by the names of its Service's, and its addresses must be in the family that was called.
fn candidates<'a>(service: &Service, slices: &[&'a EndpointSlice], called: SocketAddr) -> Vec<Candidate<'a>> {
    let mut candidates = Vec::new();
    let Some(service_port) = service.tcp_ports().find(|port| port.port == called.port()) else { return candidates };
    for slice in slices {
        let target = slice.ports.iter().find(|port| port.name == service_port.name && port.protocol == Protocol::Tcp);
        let Some(target) = target else { continue };
        for endpoint in &slice.endpoints {
            if let Some(address) = endpoint.address()
                && address.is_ipv4() == called.is_ipv4()
                && target.port != 0
            {
                candidates.push(Candidate { address: SocketAddr::new(address, target.port), endpoint });
            }
        }
    }
    candidates
}

/// An address beside the cluster IP, at which kube-proxy takes a pod's connection for a Service.
#[derive(Clone, Debug, PartialEq)]
pub struct ExternalAddress {
    /// This is `None` for a node port, which is on every address of every node.
    pub address: Option<IpAddr>,
    pub port: u16,
    pub cluster_ip: SocketAddr,
}

/// A Service's node ports, its `externalIPs`, and the addresses of its load balancer.
pub fn external_addresses(service: &Service) -> Vec<ExternalAddress> {
    let mut addresses: Vec<IpAddr> = service.spec.external_ips.iter().filter_map(|text| text.parse().ok()).collect();
    // A load balancer that admits only some callers, or that must see the connection itself, is left to kube-proxy.
    if service.spec.kind == ServiceType::LoadBalancer && service.spec.load_balancer_source_ranges.is_empty() {
        let direct = service.status.load_balancer.ingress.iter().filter(|ingress| ingress.ip_mode != "Proxy");
        addresses.extend(direct.filter_map(|ingress| ingress.ip.parse::<IpAddr>().ok()));
    }

    let mut external = Vec::new();
    for own_address in service.cluster_ips() {
        for port in service.tcp_ports() {
            let cluster_ip = SocketAddr::new(own_address, port.port);
            if port.node_port != 0 {
                external.push(ExternalAddress { address: None, port: port.node_port, cluster_ip });
            }
            for address in addresses.iter().filter(|address| address.is_ipv4() == own_address.is_ipv4()) {
                external.push(ExternalAddress { address: Some(*address), port: port.port, cluster_ip });
            }
        }
    }
    external
}
