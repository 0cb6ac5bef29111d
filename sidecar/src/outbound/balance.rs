//! The third stage of a call: which instances may take it, and in which order are they tried?

use std::sync::{Arc, atomic::Ordering::Relaxed};

use moorline_model::{consul::catalog::Status, registration::port_map::DialPort, routing::chain::Target};

use super::destination::PortChoice;
use crate::discovery::{Endpoint, Host, Instances};

/// The instances that Consul lists for one target.
#[derive(Clone)]
pub struct Pool<'a> {
    pub target: &'a Target,
    pub instances: Arc<Instances>,
}

/// One instance, with all that is needed to dial it.
pub struct Candidate<'a> {
    /// The identity that the instance must prove. An empty datacenter is our own.
    pub service: &'a str,
    pub datacenter: &'a str,
    pub host: &'a Host,
    pub port: DialPort,
}

pub struct BestInstances<'a> {
    /// The status that all candidates have, or `None` if no instance may take the call.
    pub status: Option<Status>,
    pub candidates: Vec<Candidate<'a>>,
}

impl PortChoice {
    /// `None` if this instance may not take the call.
    fn dial_port(&self, target: &Target, endpoint: &Endpoint) -> Option<DialPort> {
        let registered = DialPort::Mesh(endpoint.proxy_ports.public);
        let Self::BehindService(service) = self else {
            return Some(registered);
        };
        // The Service's selector decides only among this cluster's pods, and only if no traffic rule has chosen others.
        if let Some(name) = &service.stands_for
            && (endpoint.port_map.is_none() || !target.is_whole(name))
        {
            return Some(registered);
        }
        endpoint.port_map.as_ref()?.dial_port(endpoint.proxy_ports, &service.service_path, service.port)
    }

    /// `None` if this instance is not ready for the call.
    fn status_of(&self, endpoint: &Endpoint) -> Option<Status> {
        match self {
            Self::BehindService(service) if service.includes_unready => endpoint.status.or(Some(Status::Passing)),
            _ => endpoint.status,
        }
    }
}

/// The healthiest instances that may take a call, starting with the one whose turn it is.
pub fn best_instances<'a>(pools: &'a [Pool<'_>], ports: &PortChoice) -> BestInstances<'a> {
    let mut best = BestInstances { status: None, candidates: Vec::new() };
    for Pool { target, instances } in pools {
        for endpoint in &instances.endpoints {
            let Some(status) = ports.status_of(endpoint) else { continue };
            let Some(port) = ports.dial_port(target, endpoint) else { continue };

            let is_healthier = best.status.is_none_or(|so_far| status < so_far);
            if is_healthier {
                best.status = Some(status);
                best.candidates.clear();
            }
            if best.status == Some(status) {
                let service = &instances.service;
                let datacenter = &instances.datacenter;
                best.candidates.push(Candidate { service, datacenter, host: &endpoint.host, port });
            }
        }
    }

    if let Some(first_pool) = pools.first() {
        let turn = first_pool.instances.turn.fetch_add(1, Relaxed);
        let count = best.candidates.len().max(1);
        best.candidates.rotate_left(turn % count);
    }
    best
}

#[cfg(test)]
mod tests {
    use moorline_model::registration::port_map::ProxyPorts;
    use serde_json::json;

    use super::*;
    use crate::outbound::destination::ServicePort;

    fn endpoint(host: &str, status: Option<Status>) -> Endpoint {
        let proxy_ports = ProxyPorts { public: 20000, registered: 8080 };
        Endpoint { host: Host::Name(host.into()), proxy_ports, status, virtual_ip: None, port_map: None }
    }

    /// A passing pod of this cluster, which the Service at `service_path` selects.
    fn pod_behind(host: &str, service_path: &str) -> Endpoint {
        let port_map = serde_json::from_value(json!({"services": {service_path: {"80": 8080}}})).unwrap();
        Endpoint { port_map: Some(port_map), ..endpoint(host, Some(Status::Passing)) }
    }

    fn pool(target: &Target, endpoints: Vec<Endpoint>) -> [Pool<'_>; 1] {
        let instances = Instances { service: "api".into(), datacenter: String::new(), endpoints, turn: 0.into() };
        [Pool { target, instances: instances.into() }]
    }

    fn hosts(pools: &[Pool<'_>], ports: &PortChoice) -> Vec<String> {
        best_instances(pools, ports).candidates.iter().map(|candidate| candidate.host.to_string()).collect()
    }

    fn port_80_of_api() -> ServicePort {
        ServicePort {
            service_path: "shop/api".into(),
            port: 80,
            stands_for: Some("api".into()),
            includes_unready: false,
        }
    }

    #[test]
    fn the_healthiest_instances_take_turns() {
        let api = Target::whole("api");
        let passing = Some(Status::Passing);
        let warning = Some(Status::Warning);
        let pools = pool(
            &api,
            vec![endpoint("w", warning), endpoint("a", passing), endpoint("x", None), endpoint("b", passing)],
        );

        assert_eq!(hosts(&pools, &PortChoice::Registered), ["a", "b"]);
        assert_eq!(hosts(&pools, &PortChoice::Registered), ["b", "a"]);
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

        assert_eq!(hosts(&pool(&Target::whole("api"), endpoints()), &ports), ["selected", "vm"]);
        assert_eq!(hosts(&pool(&Target::whole("api-v2"), endpoints()), &ports), ["selected", "other", "vm"]);
    }

    #[test]
    fn an_unready_pod_is_called_only_through_a_service_that_publishes_unready_addresses() {
        let api = Target::whole("api");
        let pools = pool(&api, vec![Endpoint { status: None, ..pod_behind("starting", "shop/api") }]);

        assert!(hosts(&pools, &PortChoice::BehindService(port_80_of_api())).is_empty());
        let publishing = ServicePort { includes_unready: true, ..port_80_of_api() };
        assert_eq!(hosts(&pools, &PortChoice::BehindService(publishing)), ["starting"]);
    }
}
