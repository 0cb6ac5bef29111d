//! The third stage of a call: which instances may take it, and in which order are they tried?

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use moorline_identity::TrustBundle;
use moorline_model::{
    consul::{
        catalog::{Distance, Locality, Status},
        upstream::GatewayMode,
    },
    registration::port_map::DialPort,
    routing::discovery_target::DiscoveryTarget,
};
use moorline_stream::answer::{Endpoint, Host, SliceEndpoints};

use super::{
    destination::{PortChoice, ServicePort},
    pool::Pool,
};
use crate::{discovery::values::Endpoints, metrics::NO_SERVICE};

/// One instance, with all that is needed to dial it.
pub struct Candidate<'a> {
    /// The identity that the instance must prove. An empty datacenter is our own.
    pub service: &'a str,
    pub datacenter: &'a str,
    /// If this is empty, the service's own name is sent.
    pub sni: &'a str,
    /// A cluster peer's server must prove this in place of the identity above.
    pub peer_server: Option<PeerServer<'a>>,
    pub host: &'a Host,
    pub port: DialPort,
    pub weight: u32,
    pub distance: Distance,
    /// Where this is set, it holds for the connection and its handshake together.
    pub connect_timeout: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct PeerServer<'a> {
    pub trust_bundle: &'a TrustBundle,
    /// Any one of these will do.
    pub spiffe_ids: &'a [String],
}

impl<'a> Candidate<'a> {
    /// An instance in our own datacenter, of which nothing else is known.
    pub fn at(service: &'a str, host: &'a Host, port: DialPort) -> Self {
        Self {
            service,
            datacenter: "",
            sni: "",
            peer_server: None,
            host,
            port,
            weight: 1,
            distance: Distance::default(),
            connect_timeout: None,
        }
    }

    /// Its host and port, as they stand in a URL.
    pub fn address(&self) -> String {
        match self.host {
            Host::Address(address) => SocketAddr::new(*address, self.port.number()).to_string(),
            Host::Name(name) => format!("{name}:{}", self.port.number()),
        }
    }
}

pub struct BestInstances<'a> {
    /// Whether the candidates are on nodes that have gone silent, because no other instance may take the call.
    pub are_last_resort: bool,
    pub candidates: Vec<Candidate<'a>>,
}

/// What decides which instances may take one call.
pub struct Call {
    pub ports: PortChoice,
    /// The endpoints that kube-proxy has for this pod. They are read only if they depend on its node.
    pub for_this_node: Option<Arc<Endpoints>>,
    /// These two are the caller's own choices, if it has made them.
    pub mesh_gateway: Option<GatewayMode>,
    pub connect_timeout: Option<Duration>,
    /// This is `None` for a caller that does not prefer its own zone.
    pub own_locality: Option<Arc<Locality>>,
}

impl Call {
    pub fn to(ports: PortChoice) -> Self {
        Self { ports, for_this_node: None, mesh_gateway: None, connect_timeout: None, own_locality: None }
    }

    pub fn service_port(&self) -> Option<&ServicePort> {
        match &self.ports {
            PortChoice::BehindService(port) => Some(port),
            PortChoice::Registered => None,
        }
    }

    /// `None` if this instance may not take the call.
    fn dial_port(&self, target: &DiscoveryTarget, endpoint: &Endpoint) -> Option<DialPort> {
        let registered = DialPort::Mesh(endpoint.proxy_ports.public);
        let Some(service) = self.service_port() else {
            return Some(registered);
        };
        // The Service's own rules decide only among this cluster's pods, and only if no traffic rule has chosen others.
        if service.stands_for.as_ref().is_some_and(|name| !target.is_whole(name)) {
            return Some(registered);
        }
        if self.for_this_node.as_ref().is_some_and(|endpoints| rules_out(&endpoints.listed, endpoint)) {
            return None;
        }
        match &endpoint.port_map {
            Some(port_map) => port_map.dial_port(endpoint.proxy_ports, &service.service_path, service.port),
            None => service.stands_for.is_some().then_some(registered),
        }
    }

    fn distance_to(&self, endpoint: &Endpoint) -> Distance {
        match (&self.own_locality, &endpoint.locality) {
            (Some(own), Some(other)) => own.distance_to(other),
            _ => Distance::Elsewhere,
        }
    }

    /// `None` if this instance is not ready for the call.
    fn status_of(&self, endpoint: &Endpoint) -> Option<Status> {
        let includes_unready = self.service_port().is_some_and(|service| service.includes_unready);
        if endpoint.status.is_none() && includes_unready && endpoint.weight > 0 {
            return Some(Status::Passing);
        }
        endpoint.status
    }
}

/// Whether kube-proxy would keep this pod's calls from an instance, because of where the two run.
fn rules_out(slices: &SliceEndpoints, instance: &Endpoint) -> bool {
    let (Some(ruled_out), Host::Address(address)) = (&slices.ruled_out, &instance.host) else { return false };
    // An instance without a port map may be on a VM, or one of consul-k8s's pods in this cluster.
    if instance.port_map.is_none() {
        return ruled_out.contains(address);
    }
    let mut chosen_pods = slices.endpoints.iter().filter_map(|endpoint| endpoint.pod.as_ref());
    !chosen_pods.any(|pod| pod.first_address == *address)
}

/// The instances that may take a call, starting with the one that should.
pub fn best_instances<'a>(pools: &'a [Pool<'_>], call: &Call) -> BestInstances<'a> {
    let mut healthy = Vec::new();
    let mut on_silent_nodes = Vec::new();
    for pool in pools {
        let (target, instances) = (pool.target, &pool.instances.listed);
        if pool.mesh_gateways.is_some() && !instances.has_healthy_endpoint() {
            continue;
        }
        for endpoint in &pool.dialled().listed.endpoints {
            let Some(status) = call.status_of(endpoint) else { continue };
            let Some(port) = call.dial_port(target, endpoint) else { continue };
            let candidate = Candidate {
                service: &instances.service,
                datacenter: &instances.datacenter,
                sni: pool.sni(),
                peer_server: pool.peer_server(),
                host: &endpoint.host,
                port,
                weight: endpoint.weight,
                distance: call.distance_to(endpoint),
                connect_timeout: call.connect_timeout.or(target.connect_timeout),
            };
            match status {
                Status::Passing | Status::Warning => healthy.push(candidate),
                Status::Critical => on_silent_nodes.push(candidate),
            }
        }
    }

    let are_last_resort = healthy.is_empty() && !on_silent_nodes.is_empty();
    let mut candidates = if are_last_resort { on_silent_nodes } else { healthy };
    if let Some(first_pool) = pools.first() {
        put_in_order(nearest(&mut candidates), &first_pool.dialled().turn);
    }
    BestInstances { are_last_resort, candidates }
}

/// The endpoints of a Service's slices that may take a call, starting with the one whose turn it is.
pub fn slice_endpoints(endpoints: &Endpoints, may_call_outside: bool) -> Vec<Candidate<'_>> {
    let mut candidates = Vec::new();
    for endpoint in &endpoints.listed.endpoints {
        let service = match &endpoint.pod {
            Some(pod) => &pod.service,
            None if may_call_outside => NO_SERVICE,
            None => continue,
        };
        candidates.push(Candidate::at(service, &endpoint.host, endpoint.port));
    }
    put_in_order(&mut candidates, &endpoints.turn);
    candidates
}

/// Sorts the candidates by their distance, and gives those that are the nearest.
pub fn nearest<'a, 'b>(candidates: &'a mut [Candidate<'b>]) -> &'a mut [Candidate<'b>] {
    if !candidates.is_sorted_by_key(|candidate| candidate.distance) {
        candidates.sort_by_key(|candidate| candidate.distance);
    }
    let count = candidates.partition_point(|candidate| candidate.distance == candidates[0].distance);
    &mut candidates[..count]
}

/// Instances of equal weight take turns.
fn put_in_order(candidates: &mut [Candidate<'_>], turn: &AtomicUsize) {
    let Some(first) = candidates.first() else { return };
    if candidates.iter().all(|candidate| candidate.weight == first.weight) {
        candidates.rotate_left(turn.fetch_add(1, Relaxed) % candidates.len());
        return;
    }
    put_random_first(candidates);
}

/// Each is first with a chance in proportion to its weight.
pub fn put_random_first(candidates: &mut [Candidate<'_>]) {
    let total: u64 = candidates.iter().map(|candidate| u64::from(candidate.weight)).sum();
    let mut left = fastrand::u64(..total.max(1));
    for index in 0..candidates.len() {
        match left.checked_sub(candidates[index].weight.into()) {
            Some(rest) => left = rest,
            None => return candidates.rotate_left(index),
        }
    }
}

#[cfg(test)]
mod tests {
    use moorline_model::registration::port_map::ProxyPorts;
    use moorline_stream::answer;
    use serde_json::json;

    use super::*;
    use crate::discovery::values::Instances;

    fn endpoint(host: &str, status: Option<Status>) -> Endpoint {
        let proxy_ports = ProxyPorts { public: 20000, registered: 8080 };
        Endpoint {
            host: Host::parse(host),
            proxy_ports,
            status,
            weight: 1,
            virtual_ip: None,
            port_map: None,
            locality: None,
        }
    }

    /// A passing pod of this cluster, which the Service at `service_path` selects.
    fn pod_behind(host: &str, service_path: &str) -> Endpoint {
        let port_map = serde_json::from_value(json!({"services": {service_path: {"80": 8080}}})).unwrap();
        Endpoint { port_map: Some(port_map), ..endpoint(host, Some(Status::Passing)) }
    }

    fn pool(target: &DiscoveryTarget, endpoints: Vec<Endpoint>) -> [Pool<'_>; 1] {
        let listed = answer::Instances { service: "api".into(), endpoints, ..answer::Instances::default() };
        [Pool::direct(target, Instances { listed, turn: 0.into() }.into())]
    }

    fn hosts(pools: &[Pool<'_>], ports: &PortChoice) -> Vec<String> {
        hosts_for(pools, &Call::to(ports.clone()))
    }

    fn hosts_for(pools: &[Pool<'_>], call: &Call) -> Vec<String> {
        best_instances(pools, call).candidates.iter().map(|candidate| candidate.host.to_string()).collect()
    }

    fn port_80_of_api() -> ServicePort {
        ServicePort {
            service_path: "shop/api".into(),
            port: 80,
            stands_for: Some("api".into()),
            includes_unready: false,
            affinity_seconds: None,
            slices: None,
        }
    }

    #[test]
    fn passing_instances_and_those_with_warnings_take_turns_before_any_on_a_silent_node() {
        let api = DiscoveryTarget::whole("api");
        let endpoints = vec![
            endpoint("silent", Some(Status::Critical)),
            endpoint("a", Some(Status::Passing)),
            endpoint("unready", None),
            endpoint("b", Some(Status::Warning)),
        ];
        let pools = pool(&api, endpoints);

        assert_eq!(hosts(&pools, &PortChoice::Registered), ["a", "b"]);
        assert_eq!(hosts(&pools, &PortChoice::Registered), ["b", "a"]);
    }

    #[test]
    fn the_nearest_instances_take_turns_and_the_others_follow_them() {
        let api = DiscoveryTarget::whole("api");
        let locality = |region: &str, zone: &str| Locality { region: region.into(), zone: zone.into() };
        let placed = |host, region, zone| Endpoint {
            locality: Some(locality(region, zone).into()),
            ..endpoint(host, Some(Status::Passing))
        };
        let endpoints = vec![
            placed("far", "us", "a"),
            placed("one", "eu", "a"),
            placed("next", "eu", "b"),
            placed("two", "eu", "a"),
        ];
        let pools = pool(&api, endpoints);

        let call = Call { own_locality: Some(locality("eu", "a").into()), ..Call::to(PortChoice::Registered) };
        assert_eq!(hosts_for(&pools, &call), ["one", "two", "next", "far"]);
        assert_eq!(hosts_for(&pools, &call), ["two", "one", "next", "far"]);
    }

    #[test]
    fn each_instance_gets_a_share_in_proportion_to_its_weight() {
        let api = DiscoveryTarget::whole("api");
        let weighing = |host, weight| Endpoint { weight, ..endpoint(host, Some(Status::Passing)) };
        let pools = pool(&api, vec![weighing("canary", 1), weighing("stable", 9)]);

        fastrand::seed(1);
        let to_the_canary = (0..10_000).filter(|_| hosts(&pools, &PortChoice::Registered)[0] == "canary").count();
        assert!((900..=1100).contains(&to_the_canary), "{to_the_canary} of 10,000");
    }

    #[test]
    fn a_services_traffic_policy_narrows_this_clusters_pods_but_not_the_vms() {
        let api = DiscoveryTarget::whole("api");
        let [near, far, theirs_far, vm] = ["10.4.0.1", "10.4.1.1", "10.4.1.2", "192.0.2.1"];
        let passing = Some(Status::Passing);
        let instances = vec![
            pod_behind(near, "shop/api"),
            pod_behind(far, "shop/api"),
            endpoint(theirs_far, passing),
            endpoint(vm, passing),
        ];
        let chosen = json!({"host": near, "port": {"mesh": 20000}, "pod": {"service": "api", "first_address": near}});
        let listed = serde_json::from_value(json!({"endpoints": [chosen], "ruled_out": [far, theirs_far]})).unwrap();

        let for_this_node = Some(Arc::new(Endpoints { listed, turn: 0.into() }));
        let call = Call { for_this_node, ..Call::to(PortChoice::BehindService(port_80_of_api())) };
        assert_eq!(hosts_for(&pool(&api, instances), &call), [near, vm]);
    }

    #[test]
    fn a_services_selector_narrows_this_clusters_pods_unless_a_traffic_rule_has_chosen() {
        let endpoints = || {
            vec![
                pod_behind("selected", "shop/api"),
                pod_behind("other", "shop/canary"),
                endpoint("vm", Some(Status::Passing)),
            ]
        };
        let ports = PortChoice::BehindService(port_80_of_api());

        assert_eq!(hosts(&pool(&DiscoveryTarget::whole("api"), endpoints()), &ports), ["selected", "vm"]);
        assert_eq!(hosts(&pool(&DiscoveryTarget::whole("api-v2"), endpoints()), &ports), ["selected", "other", "vm"]);
    }

    #[test]
    fn an_unready_pod_is_called_only_through_a_service_that_publishes_unready_addresses() {
        let api = DiscoveryTarget::whole("api");
        let pools = pool(&api, vec![Endpoint { status: None, ..pod_behind("starting", "shop/api") }]);

        assert!(hosts(&pools, &PortChoice::BehindService(port_80_of_api())).is_empty());
        let publishing = ServicePort { includes_unready: true, ..port_80_of_api() };
        assert_eq!(hosts(&pools, &PortChoice::BehindService(publishing)), ["starting"]);
    }
}
