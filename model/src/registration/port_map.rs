//! How a caller gets to a port of a meshed pod. Connect carries no port, so the port that is dialled has to say it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    consul::catalog::{ClusterId, Instance, meta},
    contract::{keys, redirect::Span},
    kubernetes::{Pod, Service},
    text::{json::is_default, value},
};

/// The port map stands under this key in a proxy's `Config`, which unlike meta has room for any number of Services.
const CONFIG_KEY: &str = "moorline_reach";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DialPort {
    /// The proxy's own port, with mTLS.
    Mesh(u16),
    /// The app's port, with mTLS, which the pod's rules bring to its sidecar.
    Redirected(u16),
    /// The pod has excluded this port from the mesh.
    Plaintext(u16),
}

impl DialPort {
    pub fn number(self) -> u16 {
        let (Self::Mesh(port) | Self::Redirected(port) | Self::Plaintext(port)) = self;
        port
    }
}

/// What a pod's sidecar does with the ports that are not registered.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct OtherPorts {
    /// Whether it recovers the port from the redirect.
    #[serde(rename = "carried", skip_serializing_if = "is_default")]
    pub accepts_redirected: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub open: Vec<Span>,
}

impl OtherPorts {
    pub fn of(pod: &Pod) -> Self {
        let listed = pod.metadata.annotation(keys::OPEN_PORTS).unwrap_or_default();
        Self {
            accepts_redirected: pod.has_moorline_sidecar() && pod.is_redirected(),
            open: value::list(listed).filter_map(Span::parse).collect(),
        }
    }

    /// Gives `None` for a port whose connections would reach another port of the app.
    pub fn dial_port(&self, proxy_ports: ProxyPorts, port: u16) -> Option<DialPort> {
        if port == proxy_ports.registered {
            Some(DialPort::Mesh(proxy_ports.public))
        } else if port == proxy_ports.public || self.open.iter().any(|span| span.contains(port)) {
            Some(DialPort::Plaintext(port))
        } else {
            self.accepts_redirected.then_some(DialPort::Redirected(port))
        }
    }
}

/// A proxy's port, and the app's port behind it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ProxyPorts {
    pub public: u16,
    pub registered: u16,
}

impl ProxyPorts {
    pub fn of(proxy: &Instance) -> Self {
        Self { public: proxy.port, registered: proxy.proxy.local_service_port }
    }
}

/// What our proxy entries tell callers.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PortMap {
    #[serde(skip_serializing_if = "is_default")]
    others: OtherPorts,
    /// For each `namespace/Service` that selects the pod, the pod's port behind each of its ports.
    #[serde(skip_serializing_if = "is_default")]
    services: BTreeMap<String, BTreeMap<u16, u16>>,
}

impl PortMap {
    pub fn of(pod: &Pod, selecting: &[&Service]) -> Self {
        let named_ports = pod.named_ports();
        let mut services = BTreeMap::new();
        for service in selecting.iter().filter(|service| !service.is_headless()) {
            let mut targets = BTreeMap::new();
            for port in service.tcp_ports() {
                if let Some(target) = port.target(&named_ports) {
                    targets.insert(port.port, target);
                }
            }
            services.insert(service.metadata.path(), targets);
        }
        Self { others: OtherPorts::of(pod), services }
    }

    pub fn to_config(&self) -> (String, Value) {
        (CONFIG_KEY.into(), serde_json::to_string(self).unwrap_or_default().into())
    }

    /// Gives `None` for a proxy that `cluster` did not register.
    pub fn read(proxy: &Instance, cluster: &ClusterId) -> Option<Self> {
        if !cluster.owns(&proxy.meta) || proxy.meta(meta::POD_UID).is_none() {
            return None;
        }
        serde_json::from_str(proxy.proxy.config.get(CONFIG_KEY)?.as_str()?).ok()
    }

    pub fn has_service(&self, path: &str) -> bool {
        self.services.contains_key(path)
    }

    /// How to reach the pod for a connection to a port of the Service at `path`.
    pub fn dial_port(&self, proxy_ports: ProxyPorts, path: &str, port: u16) -> Option<DialPort> {
        let target = *self.services.get(path)?.get(&port)?;
        self.others.dial_port(proxy_ports, target)
    }
}
