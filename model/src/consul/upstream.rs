//! A proxy's upstreams, in the shape of Consul's API.

use std::net::{Ipv4Addr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::text::json::is_default;

/// An upstream, in the shape of Consul's `Proxy.Upstreams`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Upstream {
    pub destination_type: DestinationType,
    pub destination_name: String,
    #[serde(skip_serializing_if = "is_default")]
    pub destination_peer: String,
    #[serde(skip_serializing_if = "is_default")]
    pub destination_port: String,
    #[serde(skip_serializing_if = "is_default")]
    pub datacenter: String,
    #[serde(skip_serializing_if = "is_default")]
    pub local_bind_address: String,
    pub local_bind_port: u16,
    #[serde(skip_serializing_if = "is_default")]
    pub mesh_gateway: MeshGateway,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DestinationType {
    #[default]
    #[serde(alias = "")]
    Service,
    PreparedQuery,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct MeshGateway {
    pub mode: String,
}

/// How a call gets to another datacenter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GatewayMode {
    /// Consul's `none`: the instances are dialled themselves.
    Direct,
    /// Through our own datacenter's mesh gateways.
    Local,
    /// Through those of the datacenter that is called.
    Remote,
}

impl MeshGateway {
    /// Gives `None` if the mode is left to another setting.
    pub fn mode(&self) -> Option<GatewayMode> {
        match self.mode.as_str() {
            "none" => Some(GatewayMode::Direct),
            "local" => Some(GatewayMode::Local),
            "remote" => Some(GatewayMode::Remote),
            _ => None,
        }
    }
}

impl Upstream {
    pub fn listen_address(&self) -> SocketAddr {
        SocketAddr::new(self.local_bind_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into()), self.local_bind_port)
    }

    /// Whether what the sidecar delivers to the app's `port` would reach this upstream instead, and so be passed
    /// on under this pod's identity.
    pub fn shadows(&self, port: u16) -> bool {
        let address = self.listen_address();
        address.port() == port && (address.ip().is_unspecified() || address.ip().to_canonical() == Ipv4Addr::LOCALHOST)
    }

    /// What this upstream asks for that only Envoy can do.
    pub fn feature_of_envoy(&self) -> Option<&'static str> {
        if self.destination_port.is_empty() { None } else { Some("a named destination port") }
    }
}
