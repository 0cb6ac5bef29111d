//! The second stage of a call: which targets should get it?

use std::{net::IpAddr, sync::Arc};

use anyhow::{Context, ensure};
use moorline_model::consul::peering;
use moorline_model::routing::{chain::TrafficRules, discovery_target::DiscoveryTarget};
use moorline_stream::{answer::Endpoint, key::EndpointsKey};
use tokio::time::Instant;

use super::destination::ServiceDestination;
use crate::discovery::{Discovery, Keep, watched::LOOKUP};

#[derive(Debug, PartialEq)]
pub enum Route {
    /// A target gets the call only if those before it cannot take it.
    Failover(Vec<DiscoveryTarget>),
    /// The endpoints in a Kubernetes Service's slices share its calls.
    Slices(EndpointsKey),
    /// The address book has no slices. There the Service's pods share its calls, whatever their names in Consul.
    AllOf { targets: Vec<DiscoveryTarget>, service_path: String },
    /// Consul chooses the instances itself.
    PreparedQuery(String),
}

/// What routing needs to know of the mesh.
pub trait Mesh {
    /// The service's traffic rules, or `None` if Consul has not given them in time.
    async fn traffic_rules(&self, service: &str, datacenter: &str) -> Option<Arc<TrafficRules>>;

    async fn has_virtual_ip(&self, service: &str, address: IpAddr) -> bool;
}

impl Mesh for Discovery {
    async fn traffic_rules(&self, service: &str, datacenter: &str) -> Option<Arc<TrafficRules>> {
        self.traffic_rules(service, datacenter, Keep::WhileUsed).known_by(Instant::now() + LOOKUP).await
    }

    async fn has_virtual_ip(&self, service: &str, address: IpAddr) -> bool {
        let deadline = Instant::now() + LOOKUP;
        let rules = self.traffic_rules(service, "", Keep::WhileUsed).known_by(deadline).await;
        if rules.is_some_and(|rules| rules.virtual_ips.contains(&address)) {
            return true;
        }
        let bears_it = |endpoints: &[Endpoint]| endpoints.iter().any(|endpoint| endpoint.virtual_ip == Some(address));
        let mut instances = self.instances(&DiscoveryTarget::whole(service));
        let instances = instances.until(deadline, |instances| bears_it(&instances.listed.endpoints)).await;
        instances.is_some_and(|instances| bears_it(&instances.listed.endpoints))
    }
}

/// `roll` is a random number from 0 up to 1, which picks among the splits of a splitter.
pub async fn choose(destination: &ServiceDestination, mesh: &impl Mesh, roll: f64) -> anyhow::Result<Route> {
    match destination {
        ServiceDestination::Consul { .. }
        | ServiceDestination::VirtualIp { .. }
        | ServiceDestination::Imported { .. }
        | ServiceDestination::BehindGateway { .. } => {
            Ok(Route::Failover(traffic_rules(destination, mesh).await?.default_targets(roll).to_vec()))
        }
        ServiceDestination::Kubernetes { names, port } => {
            if let Some(key) = &port.slices {
                return Ok(Route::Slices(key.clone()));
            }
            let targets = names.iter().map(|name| DiscoveryTarget::whole(name)).collect();
            Ok(Route::AllOf { targets, service_path: port.service_path.clone() })
        }
        ServiceDestination::PreparedQuery { name } => Ok(Route::PreparedQuery(name.clone())),
    }
}

pub async fn traffic_rules(destination: &ServiceDestination, mesh: &impl Mesh) -> anyhow::Result<Arc<TrafficRules>> {
    if let ServiceDestination::VirtualIp { name, address } = destination {
        // Consul hands a freed address to another service, which the address index may not know yet.
        ensure!(mesh.has_virtual_ip(name, *address).await, "it is no longer this service's virtual IP");
    }
    let datacenter = match destination {
        ServiceDestination::Consul { datacenter, .. } => datacenter,
        ServiceDestination::Imported { name, peer, .. } => {
            let target = DiscoveryTarget::in_peer(name, peer);
            return Ok(Arc::new(TrafficRules::all_to(&peering::qualified_name(name, peer), target)));
        }
        ServiceDestination::BehindGateway { name, sni, .. } => {
            let target = DiscoveryTarget { sni: sni.clone(), ..DiscoveryTarget::whole(name) };
            return Ok(Arc::new(TrafficRules::all_to(name, target)));
        }
        _ => "",
    };
    mesh.traffic_rules(destination.name(), datacenter).await.context("Consul has not given its traffic rules yet")
}

#[cfg(test)]
mod tests {
    use moorline_model::routing::route::{self, Branch};

    use super::*;
    use crate::outbound::destination::PortChoice;

    const VIRTUAL_IP: [u8; 4] = [240, 0, 0, 1];

    /// Knows only `api`, of whose calls a tenth go to `canary`. The rest fail over from `stable` to `spare`.
    struct SplitApi;

    impl Mesh for SplitApi {
        async fn traffic_rules(&self, service: &str, _: &str) -> Option<Arc<TrafficRules>> {
            let branches = vec![
                Branch { share: 0.1, targets: targets(&["canary"]), ..Branch::default() },
                Branch { share: 0.9, targets: targets(&["stable", "spare"]), ..Branch::default() },
            ];
            let routes = vec![route::Route { branches, ..route::Route::default() }];
            (service == "api").then(|| Arc::new(TrafficRules { routes, ..TrafficRules::default() }))
        }

        async fn has_virtual_ip(&self, _: &str, address: IpAddr) -> bool {
            address == IpAddr::from(VIRTUAL_IP)
        }
    }

    fn targets(names: &[&str]) -> Vec<DiscoveryTarget> {
        names.iter().map(|name| DiscoveryTarget::whole(name)).collect()
    }

    fn consul_service(name: &str) -> ServiceDestination {
        ServiceDestination::Consul {
            name: name.into(),
            datacenter: String::new(),
            ports: PortChoice::Registered,
            mesh_gateway: None,
        }
    }

    #[tokio::test]
    async fn the_roll_picks_a_split_with_its_failover_targets_in_order() {
        let api = consul_service("api");
        assert_eq!(choose(&api, &SplitApi, 0.05).await.unwrap(), Route::Failover(targets(&["canary"])));
        assert_eq!(choose(&api, &SplitApi, 0.15).await.unwrap(), Route::Failover(targets(&["stable", "spare"])));
    }

    #[tokio::test]
    async fn a_service_whose_rules_are_unknown_is_not_routed_by_guess() {
        let error = choose(&consul_service("other"), &SplitApi, 0.0).await.unwrap_err();
        assert_eq!(error.to_string(), "Consul has not given its traffic rules yet");
    }

    #[tokio::test]
    async fn a_virtual_ip_is_routed_only_while_its_service_still_has_it() {
        let at = |address: [u8; 4]| ServiceDestination::VirtualIp { name: "api".into(), address: address.into() };
        assert_eq!(choose(&at(VIRTUAL_IP), &SplitApi, 0.0).await.unwrap(), Route::Failover(targets(&["canary"])));

        let error = choose(&at([240, 0, 0, 2]), &SplitApi, 0.0).await.unwrap_err();
        assert_eq!(error.to_string(), "it is no longer this service's virtual IP");
    }
}
