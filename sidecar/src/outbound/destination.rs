//! The first stage of a call: what has the app called?

use std::net::{IpAddr, SocketAddr};

use anyhow::{Context, bail};
use moorline_model::{
    address_index::{Listing, ServiceListing},
    consul::{
        peering::ImportedService,
        upstream::{DestinationType, GatewayMode, Upstream},
    },
    registration::port_map::DialPort,
    routing::protocol::Protocol,
};
use moorline_stream::key::EndpointsKey;

use crate::{discovery::address_index::Found, metrics::NO_SERVICE};

#[derive(Debug, PartialEq)]
pub enum Destination {
    OutsideMesh(SocketAddr),
    Pod(PodDestination),
    Service(ServiceDestination),
}

/// One meshed pod, called by its own address.
#[derive(Debug, PartialEq)]
pub struct PodDestination {
    /// The identity that the pod must prove.
    pub service: String,
    pub address: IpAddr,
    pub port: DialPort,
}

/// Any of several instances may take a call to one of these.
#[derive(Debug, PartialEq)]
pub enum ServiceDestination {
    /// A whole Consul service, with its traffic rules. An empty datacenter is our own.
    Consul {
        name: String,
        datacenter: String,
        ports: PortChoice,
        mesh_gateway: Option<GatewayMode>,
    },
    /// A Consul service, called by the virtual IP that Consul gave it.
    VirtualIp {
        name: String,
        address: IpAddr,
    },
    /// A port of a Kubernetes Service that stands for no single Consul service. `names` are those of its pods.
    Kubernetes {
        names: Vec<String>,
        port: ServicePort,
    },
    PreparedQuery {
        name: String,
    },
    /// A service that a cluster peer has exported. Its chain is the peer's business.
    Imported {
        name: String,
        peer: String,
        mesh_gateway: Option<GatewayMode>,
    },
    /// An address outside the mesh, which terminating gateways know by this SNI. No chain applies.
    BehindGateway {
        name: String,
        sni: String,
        protocol: Protocol,
    },
}

/// Which port of an instance a call is meant for.
#[derive(Clone, Debug, PartialEq)]
pub enum PortChoice {
    /// The port with which the instance is registered in Consul.
    Registered,
    /// The pod's port behind a port of a Kubernetes Service.
    BehindService(ServicePort),
}

#[derive(Clone, Debug, PartialEq)]
pub struct ServicePort {
    /// The Service's `namespace/name`.
    pub service_path: String,
    pub port: u16,
    /// The Consul service that this port stands for as a whole, if there is one.
    pub stands_for: Option<String>,
    /// The Service's `publishNotReadyAddresses`.
    pub includes_unready: bool,
    /// The Service's `sessionAffinity`.
    pub affinity_seconds: Option<u32>,
    /// How to ask for the endpoints in its slices. This is `None` if the Service is known from the address book.
    pub slices: Option<EndpointsKey>,
}

impl Destination {
    /// The name for logs and metrics.
    pub fn name(&self) -> &str {
        match self {
            Self::OutsideMesh(_) => NO_SERVICE,
            Self::Pod(pod) => &pod.service,
            Self::Service(service) => service.name(),
        }
    }
}

impl ServiceDestination {
    pub fn name(&self) -> &str {
        match self {
            Self::Kubernetes { names, .. } => names.first().map_or(NO_SERVICE, String::as_str),
            Self::Consul { name, .. }
            | Self::VirtualIp { name, .. }
            | Self::PreparedQuery { name }
            | Self::Imported { name, .. }
            | Self::BehindGateway { name, .. } => name,
        }
    }

    /// This is empty for a service of our own cluster.
    pub fn peer(&self) -> &str {
        match self {
            Self::Imported { peer, .. } => peer,
            _ => "",
        }
    }

    /// The mode that the pod has listed with this upstream.
    pub fn mesh_gateway(&self) -> Option<GatewayMode> {
        match self {
            Self::Consul { mesh_gateway, .. } | Self::Imported { mesh_gateway, .. } => *mesh_gateway,
            _ => None,
        }
    }

    /// The others lead to a set of instances as it is, and are carried as TCP.
    pub fn has_traffic_rules(&self) -> bool {
        !matches!(self, Self::Kubernetes { .. } | Self::PreparedQuery { .. })
    }

    pub fn port_choice(&self) -> PortChoice {
        match self {
            Self::Consul { ports, .. } => ports.clone(),
            Self::Kubernetes { port, .. } => PortChoice::BehindService(port.clone()),
            Self::VirtualIp { .. }
            | Self::PreparedQuery { .. }
            | Self::Imported { .. }
            | Self::BehindGateway { .. } => PortChoice::Registered,
        }
    }
}

/// The destination of a call to the local port of an upstream that the pod lists.
pub fn of_upstream(upstream: &Upstream) -> anyhow::Result<ServiceDestination> {
    if let Some(feature) = upstream.feature_of_envoy() {
        bail!("[needs-dataplane] it needs {feature}");
    }
    let name = upstream.destination_name.clone();
    Ok(match upstream.destination_type {
        DestinationType::PreparedQuery => ServiceDestination::PreparedQuery { name },
        DestinationType::Service if !upstream.destination_peer.is_empty() => ServiceDestination::Imported {
            name,
            peer: upstream.destination_peer.clone(),
            mesh_gateway: upstream.mesh_gateway.mode(),
        },
        DestinationType::Service => ServiceDestination::Consul {
            name,
            datacenter: upstream.datacenter.clone(),
            ports: PortChoice::Registered,
            mesh_gateway: upstream.mesh_gateway.mode(),
        },
    })
}

/// The destination of a redirected call, by a pod on `node`.
pub fn of_address(found: Found, node: &str) -> anyhow::Result<Destination> {
    let Found { address: dialled, listing, is_external_address } = found;
    let address = dialled.ip();
    match listing {
        Listing::OutsideMesh => Ok(Destination::OutsideMesh(dialled)),
        Listing::Virtual(name) => Ok(Destination::Service(ServiceDestination::VirtualIp { name, address })),
        Listing::Imported(imported) => {
            let ImportedService { service: name, peer } = *imported;
            Ok(Destination::Service(ServiceDestination::Imported { name, peer, mesh_gateway: None }))
        }
        Listing::Service(service) => {
            let node = if service.depends_on_node { node } else { "" };
            let key =
                EndpointsKey { cluster_ip: dialled, node: node.into(), dials_external_address: is_external_address };
            Ok(Destination::Service(of_service_port(*service, key)))
        }
        Listing::Pod { .. } | Listing::Closed => {
            let found = listing.pod_dial_port(dialled.port());
            let (service, port) = found.context("this pod's proxy carries only its registered port")?;
            Ok(Destination::Pod(PodDestination { service: service.into(), address, port }))
        }
    }
}

fn of_service_port(service: ServiceListing, key: EndpointsKey) -> ServiceDestination {
    let port = key.cluster_ip.port();
    let stands_for = match service.main {
        Some(main) if main.ports.contains(&port) => Some(main.name),
        _ => None,
    };
    let port = ServicePort {
        service_path: service.path,
        port,
        stands_for: stands_for.clone(),
        includes_unready: service.includes_unready,
        affinity_seconds: service.affinity_seconds,
        slices: service.has_slices.then_some(key),
    };
    match stands_for {
        Some(name) => ServiceDestination::Consul {
            name,
            datacenter: String::new(),
            ports: PortChoice::BehindService(port),
            mesh_gateway: None,
        },
        None => ServiceDestination::Kubernetes { names: service.names.into_iter().collect(), port },
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn called(address: &str, listing: Value) -> anyhow::Result<Destination> {
        let listing = serde_json::from_value(listing)?;
        of_address(Found { address: address.parse()?, listing, is_external_address: false }, "node")
    }

    #[test]
    fn only_a_services_main_port_follows_the_traffic_rules_of_its_consul_service() {
        let listing =
            json!({"service": {"path": "shop/api", "names": ["api"], "main": {"name": "api", "ports": [80]}}});

        let main = called("10.96.0.5:80", listing.clone()).unwrap();
        assert!(matches!(main, Destination::Service(ServiceDestination::Consul { name, .. }) if name == "api"));

        let other = called("10.96.0.5:9090", listing).unwrap();
        assert!(
            matches!(other, Destination::Service(ServiceDestination::Kubernetes { names, .. }) if names == ["api"])
        );
    }

    #[test]
    fn a_pod_is_called_through_its_proxy_and_refused_on_a_port_that_the_proxy_would_misdeliver() {
        let listing = json!({"pod": {"names": [["api", {"public": 20000, "registered": 8080}]], "others": {}}});

        let expected =
            PodDestination { service: "api".into(), address: [10, 4, 0, 7].into(), port: DialPort::Mesh(20000) };
        assert_eq!(called("10.4.0.7:8080", listing.clone()).unwrap(), Destination::Pod(expected));

        let refusal = called("10.4.0.7:9090", listing).unwrap_err();
        assert_eq!(refusal.to_string(), "this pod's proxy carries only its registered port");
    }

    #[test]
    fn an_upstream_with_a_named_port_is_refused() {
        let upstream =
            Upstream { destination_name: "api".into(), destination_port: "admin".into(), ..Upstream::default() };
        assert_eq!(
            of_upstream(&upstream).unwrap_err().to_string(),
            "[needs-dataplane] it needs a named destination port"
        );
    }
}
