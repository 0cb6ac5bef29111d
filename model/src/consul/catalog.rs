//! Entries of Consul's catalog, in the shape of its API. Unset fields are never written, because Consul refuses
//! the fields that it does not know, even empty ones.

use std::{collections::BTreeMap, fmt};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::Value;

use super::{
    expose::Expose,
    peering::Connect,
    servers::{Feature, Servers},
    upstream::Upstream,
};
use crate::text::{
    json::{is_default, or_default},
    quoting::truncate,
};

/// These three are Consul's own limits.
pub const MAX_META_PAIRS: usize = 64;
pub const MAX_META_KEY: usize = 128;
pub const MAX_META_VALUE: usize = 512;
pub const PROXY_KIND: &str = "connect-proxy";
pub const MESH_GATEWAY_KIND: &str = "mesh-gateway";

/// The keys of an entry's meta.
pub mod meta {
    pub const POD_NAME: &str = "pod-name";
    pub const POD_UID: &str = "pod-uid";
    pub const SERVICE: &str = "k8s-service-name";
    pub const NAMESPACE: &str = "k8s-namespace";
    pub const MANAGED_BY: &str = "managed-by";
    pub const SYNTHETIC: &str = "synthetic-node";
    pub const CLUSTER: &str = "moorline-cluster";
    /// How many services the pod has, where that is more than one.
    pub const SERVICE_COUNT: &str = "moorline-services";
    pub const DEPENDS_ON: &str = "moorline-depends-on";
    pub const VERDICT: &str = "verdict";
    pub const SERVICES: &str = "services";
    /// The stem of the numbered keys that together hold a finding's JSON.
    pub const FINDING: &str = "finding-";
    /// The stem of the numbered keys that together hold a part of the address index.
    pub const ADDRESS_INDEX: &str = "book-";
}

/// Keys of tagged addresses.
pub mod tagged {
    /// The cluster IP, by which transparent Envoys know a service.
    pub const CLUSTER_IP: &str = "virtual";
    /// The address that Consul itself allocates to a service, and writes here.
    pub const VIRTUAL_IP: &str = "consul-virtual";
    /// The address for callers in other datacenters.
    pub const WAN: &str = "wan";
}

/// The JSON of `value`, cut into numbered meta pairs.
pub(crate) fn spread(stem: &str, value: &impl Serialize) -> Vec<(String, String)> {
    let json = serde_json::to_string(value).unwrap_or_default();
    let mut rest = json.as_str();
    let mut pairs = Vec::new();
    while !rest.is_empty() {
        let chunk = truncate(rest, MAX_META_VALUE);
        pairs.push((format!("{stem}{}", pairs.len()), chunk.into()));
        rest = &rest[chunk.len()..];
    }
    pairs
}

/// The name of the synthetic Consul node that stands for a Kubernetes node.
pub fn node_name(kubernetes_node: &str, cluster: &str) -> String {
    format!("{kubernetes_node}-moorline-{cluster}")
}

/// Tells this cluster's nodes, entries and tokens from those of any other on the same Consul.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClusterId(String);

impl ClusterId {
    pub fn parse(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        if (1..=40).contains(&text.len()) && text.chars().all(allowed) {
            return Ok(Self(text.into()));
        }
        Err(format!("{text:?} is no cluster id: expected 1 to 40 of a-z, 0-9 and '-'"))
    }

    /// The default id, from the UID of the namespace `kube-system`.
    pub fn from_uid(uid: &str) -> Result<Self, String> {
        // Twelve hex digits are 48 bits, which is plenty to tell the clusters of one Consul apart, and keeps node names short.
        let digits: String = uid.chars().filter(char::is_ascii_hexdigit).take(12).collect();
        Self::parse(&digits)
    }

    /// The synthetic Consul node for a Kubernetes node.
    pub fn node_name(&self, kubernetes_node: &str) -> String {
        node_name(kubernetes_node, &self.0)
    }

    /// The meta that marks a node or an entry as ours.
    pub fn mark(&self) -> BTreeMap<String, String> {
        let pairs = [(meta::MANAGED_BY, "moorline"), (meta::SYNTHETIC, "true"), (meta::CLUSTER, &self.0)];
        pairs.into_iter().map(|(key, value)| (key.into(), value.into())).collect()
    }

    pub fn owns(&self, meta: &BTreeMap<String, String>) -> bool {
        meta.get(meta::CLUSTER) == Some(&self.0)
    }
}

impl fmt::Display for ClusterId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// One service instance with its one check, on a node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub node: String,
    pub node_address: String,
    pub instance: Instance,
    pub check: Check,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Instance {
    #[serde(skip_serializing_if = "is_default")]
    pub kind: String,
    #[serde(rename = "ID")]
    pub id: String,
    pub service: String,
    pub address: String,
    pub port: u16,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub tags: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    pub meta: BTreeMap<String, String>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub weights: Weights,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub proxy: Proxy,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub locality: Locality,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub tagged_addresses: BTreeMap<String, TaggedAddress>,
    #[serde(deserialize_with = "or_default", skip_serializing)]
    pub connect: Connect,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TaggedAddress {
    pub address: String,
    pub port: u16,
}

impl Instance {
    pub fn is_proxy(&self) -> bool {
        self.kind == PROXY_KIND
    }

    pub fn meta(&self, key: &str) -> Option<&str> {
        self.meta.get(key).map(String::as_str)
    }

    /// What [`spread`] put into the meta.
    pub(crate) fn gather<T: DeserializeOwned>(&self, stem: &str) -> Option<T> {
        let json: String = (0..).map_while(|index| self.meta(&format!("{stem}{index}"))).collect();
        serde_json::from_str(&json).ok()
    }

    pub fn tagged_address(&self, key: &str) -> Option<std::net::SocketAddr> {
        let tagged = self.tagged_addresses.get(key)?;
        Some(std::net::SocketAddr::new(tagged.address.parse().ok()?, tagged.port))
    }

    /// The virtual IP of `service`, for which this instance takes calls. A terminating gateway has one for each service.
    pub fn virtual_ip_of(&self, service: &str) -> Option<std::net::IpAddr> {
        let of_gateway = || self.tagged_address(&format!("{}:{service}", tagged::VIRTUAL_IP));
        Some(self.tagged_address(tagged::VIRTUAL_IP).or_else(of_gateway)?.ip())
    }

    /// This instance without what Consul adds to it.
    #[must_use]
    pub fn as_written(&self) -> Self {
        let mut written = self.clone();
        written.tagged_addresses.remove(tagged::VIRTUAL_IP);
        written
    }

    /// This instance without the fields that these servers would refuse.
    #[must_use]
    pub fn for_servers(&self, fields: NewerFields) -> Self {
        let mut instance = self.clone();
        if !fields.proxy_mode {
            instance.proxy.mode.clear();
        }
        if !fields.locality {
            instance.locality = Locality::default();
        }
        instance
    }
}

/// Which of the fields that came late to a registration the servers take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NewerFields {
    pub proxy_mode: bool,
    pub locality: bool,
}

impl NewerFields {
    pub const ALL: Self = Self { proxy_mode: true, locality: true };
    pub const NONE: Self = Self { proxy_mode: false, locality: false };

    pub fn of(servers: &Servers) -> Self {
        Self { proxy_mode: servers.have(Feature::ProxyMode), locality: servers.have(Feature::Locality) }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Weights {
    pub passing: u32,
    pub warning: u32,
}

impl Default for Weights {
    fn default() -> Self {
        Self { passing: 1, warning: 1 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Proxy {
    pub destination_service_name: String,
    #[serde(rename = "DestinationServiceID")]
    pub destination_service_id: String,
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_address: String,
    #[serde(skip_serializing_if = "is_default")]
    pub local_service_port: u16,
    #[serde(skip_serializing_if = "is_default")]
    pub mode: String,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub upstreams: Vec<Upstream>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub config: BTreeMap<String, Value>,
    #[serde(deserialize_with = "or_default", skip_serializing_if = "is_default")]
    pub expose: Expose,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Locality {
    pub region: String,
    pub zone: String,
}

/// How far an instance is from its caller. The default is for a caller that does not care.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Distance {
    SameZone,
    SameRegion,
    #[default]
    Elsewhere,
}

impl Locality {
    pub fn distance_to(&self, other: &Self) -> Distance {
        if self.region.is_empty() || self.region != other.region {
            Distance::Elsewhere
        } else if self.zone.is_empty() || self.zone != other.zone {
            Distance::SameRegion
        } else {
            Distance::SameZone
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Check {
    #[serde(rename = "CheckID")]
    pub id: String,
    #[serde(rename = "ServiceID")]
    pub service_id: String,
    pub name: String,
    #[serde(rename = "Type")]
    pub kind: String,
    pub status: Status,
    pub output: String,
}

impl Check {
    /// The check that consul-k8s writes too. `scope` is a namespace, and `fault` says why the instance should get no traffic.
    pub(crate) fn readiness(scope: &str, instance: &Instance, fault: Option<String>) -> Self {
        Self {
            id: format!("{scope}/{}", instance.id),
            service_id: instance.id.clone(),
            name: "Kubernetes Readiness Check".into(),
            kind: "kubernetes-readiness".into(),
            status: if fault.is_some() { Status::Critical } else { Status::Passing },
            output: fault.unwrap_or_else(|| "Kubernetes health checks passing".into()),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Passing,
    Warning,
    #[default]
    #[serde(other)]
    Critical,
}
