//! What a sidecar can subscribe to.

use std::net::{IpAddr, SocketAddr};

use moorline_model::{
    consul::catalog::MESH_GATEWAY_KIND,
    routing::{chain::Target, discovery_target::DiscoveryTarget},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Key {
    Cluster(ClusterKey),
    Consul(ConsulKey),
}

/// A replica answers these from its caches of Kubernetes.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClusterKey {
    /// The answer is the cluster's `Ranges`.
    Ranges,
    /// The answer is a `Listing`, or null where no pod or Service has this address.
    Address(IpAddr),
    /// The answer is [`crate::answer::SliceEndpoints`].
    Endpoints(EndpointsKey),
    /// The answer is the cluster IP and port for which this node port or external address stands, or null.
    ExternalAddress(SocketAddr),
    /// The answer says whether the pod with this UID is in audit mode.
    Audit(String),
}

/// A port of a Service, as one caller sees it.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct EndpointsKey {
    pub cluster_ip: SocketAddr,
    /// The caller's node. It is left empty where it does not matter, so that all callers share one answer.
    #[serde(default)]
    pub node: String,
    #[serde(default)]
    pub dials_external_address: bool,
}

/// A replica answers these from Consul. An empty datacenter is the local one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ConsulKey {
    /// The answer is the whole compiled discovery chain, as Consul gives it.
    Chain {
        service: String,
        datacenter: String,
    },
    /// The answer is [`crate::answer::Instances`], and so is that for a prepared query.
    Instances(Target),
    PreparedQuery(String),
    /// The answer is [`crate::answer::Instances`] with no identity, as a gateway passes TLS on.
    MeshGateways {
        datacenter: String,
    },
    /// The answer is a list of [`crate::answer::Record`]s.
    Records {
        service: String,
        datacenter: String,
    },
    /// The answer is the whole entry as Consul gives it, or `{}` if there is none.
    ConfigEntry {
        kind: EntryKind,
        name: String,
    },
    /// The answer is the model's `LinkedServices`.
    LinkedServices,
    /// The answer is the model's `Destinations`.
    Destinations,
    /// The answer is the list of the intentions toward this service, as Consul gives it. They only tell a caller where to
    /// send its calls. A sidecar reads those that guard it from Consul itself.
    Intentions(String),
    /// The answer is [`crate::answer::Instances`].
    ImportedInstances {
        service: String,
        peer: String,
    },
    /// The answer is a list of the model's `Peering`s.
    Peerings,
    /// The answer is the model's `Exports`.
    Exports,
}

/// These are the only kinds that can be asked for, and a service's own token may read any entry of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum EntryKind {
    Mesh,
    ProxyDefaults,
    ServiceDefaults,
}

impl EntryKind {
    pub fn in_consul(self) -> &'static str {
        match self {
            Self::Mesh => "mesh",
            Self::ProxyDefaults => "proxy-defaults",
            Self::ServiceDefaults => "service-defaults",
        }
    }
}

impl ConsulKey {
    pub fn instances_of(target: &DiscoveryTarget) -> Self {
        if target.peer.is_empty() {
            return Self::Instances(target.instances.clone());
        }
        Self::ImportedInstances { service: target.instances.service.clone(), peer: target.peer.clone() }
    }

    /// The name of the service, query, entry or kind that is asked about.
    pub fn name(&self) -> &str {
        match self {
            Self::Chain { service, .. } | Self::Records { service, .. } | Self::ImportedInstances { service, .. } => {
                service
            }
            Self::Peerings => "peerings",
            Self::Exports => "exported-services",
            Self::Instances(target) => &target.service,
            Self::MeshGateways { .. } => MESH_GATEWAY_KIND,
            Self::PreparedQuery(name) | Self::ConfigEntry { name, .. } | Self::Intentions(name) => name,
            Self::LinkedServices => "terminating-gateway",
            Self::Destinations => EntryKind::ServiceDefaults.in_consul(),
        }
    }

    /// Names the answer in a log.
    pub fn describe(&self) -> String {
        match self {
            Self::Chain { service, .. } => format!("the traffic rules of {service}"),
            Self::Instances(target) => format!("the instances of {}", target.service),
            Self::PreparedQuery(name) => format!("the prepared query {name}"),
            Self::MeshGateways { datacenter } if datacenter.is_empty() => "the mesh gateways".into(),
            Self::MeshGateways { datacenter } => format!("the mesh gateways of {datacenter}"),
            Self::Records { service, .. } => format!("the addresses of {service}"),
            Self::ConfigEntry { kind, name } => format!("the {} entry {name}", kind.in_consul()),
            Self::LinkedServices => "the services behind terminating gateways".into(),
            Self::Destinations => "the destinations".into(),
            Self::ImportedInstances { service, peer } => format!("the instances of {service} in the peer {peer}"),
            Self::Peerings => "the roots of the cluster peers".into(),
            Self::Exports => "the services that are exported to cluster peers".into(),
            Self::Intentions(name) => format!("the intentions toward {name}"),
        }
    }

    /// Whether the answer is made of config entries, or is `{}` for lack of them.
    pub fn is_of_config_entries(&self) -> bool {
        matches!(self, Self::ConfigEntry { .. } | Self::LinkedServices | Self::Destinations | Self::Exports)
    }
}
