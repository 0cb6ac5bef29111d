//! The answers that are neither a listing nor Consul's own JSON.

use std::net::IpAddr;

use moorline_model::{
    consul::{
        catalog::{Locality, Status},
        peering::PeerMeta,
    },
    registration::port_map::{DialPort, PortMap, ProxyPorts},
};
use serde::{Deserialize, Serialize};

/// The proxies that take calls for one target.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Instances {
    /// The identity that each must prove. An empty datacenter is our own.
    pub service: String,
    pub datacenter: String,
    pub endpoints: Vec<Endpoint>,
    /// Only a peer's service has this, and is called by it in place of the identity above.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub peer_meta: Option<Box<PeerMeta>>,
}

impl Instances {
    pub fn has_healthy_endpoint(&self) -> bool {
        self.endpoints.iter().any(|endpoint| matches!(endpoint.status, Some(Status::Passing | Status::Warning)))
    }
}

/// One instance of a service, as a caller needs it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Endpoint {
    pub host: Host,
    pub proxy_ports: ProxyPorts,
    /// This is `None` for an instance that is not ready. A critical one is on a node that has gone silent.
    pub status: Option<Status>,
    /// Its share of the calls, beside the other instances' weights.
    pub weight: u32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub virtual_ip: Option<IpAddr>,
    /// Only this cluster's pods have one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port_map: Option<PortMap>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locality: Option<Box<Locality>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl Host {
    pub fn parse(text: &str) -> Self {
        match text.parse() {
            Ok(address) => Self::Address(address),
            Err(_) => Self::Name(text.into()),
        }
    }
}

impl std::fmt::Display for Host {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(address) => address.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

/// One instance of a service, with all that an A, AAAA or SRV record says of it.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub host: Host,
    pub port: u16,
    pub status: Status,
    pub weight: u32,
    pub tags: Vec<String>,
    pub node: String,
    pub datacenter: String,
}

/// The endpoints that kube-proxy would pick among, for one caller and one port of a Service.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SliceEndpoints {
    pub endpoints: Vec<SliceEndpoint>,
    /// The meshed pods that are not for this caller's node or zone, by their first addresses, which are those in Consul.
    /// This is `None` where the caller's place does not matter.
    pub ruled_out: Option<Vec<IpAddr>>,
    /// Whether no endpoint is ready, so that these are the ones that are terminating but still serve.
    pub are_terminating: bool,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct SliceEndpoint {
    pub host: Host,
    pub port: DialPort,
    /// This is `None` for an endpoint outside the mesh.
    pub pod: Option<MeshedPod>,
}

/// What the pod at an endpoint's address is. None of it comes from the slice, which a tenant can write.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct MeshedPod {
    /// The identity that it must prove.
    pub service: String,
    pub first_address: IpAddr,
}
