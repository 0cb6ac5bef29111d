//! Where a call goes by Kubernetes' objects alone. That is so for a call that no sidecar routes, and it is the best that is
//! known of one whose sidecar cannot be asked.

use std::net::IpAddr;

use super::CalledService;
use crate::{
    contract::{
        injected_pod::PUBLIC_PORT,
        keys,
        trace::{Instance, MAX_INSTANCES},
    },
    identity::Identity,
    kubernetes::Pod,
    registration::port_map::{DialPort, OtherPorts, ProxyPorts},
};

/// Whether a pod whose sidecar cannot be asked refuses a caller without a certificate on `port`.
pub(super) fn needs_mtls(pod: &Pod, port: u16) -> bool {
    let is_open = OtherPorts::of(pod).open.iter().any(|span| span.contains(port));
    pod.is_redirected() && !is_open && pod.metadata.annotation(keys::MUTUAL_TLS) != Some("permissive")
}

/// How `port` of `pod` is dialled, by a sidecar or by the app itself.
pub fn instance(pod: &Pod, port: u16, is_by_a_sidecar: bool) -> Instance {
    let mut dialled = DialPort::Plaintext(port);
    if is_by_a_sidecar && pod.is_meshed() {
        let registered = Identity::recorded(pod).map_or(port, |identity| identity.services[0].port);
        let ports = ProxyPorts { public: PUBLIC_PORT, registered };
        dialled = OtherPorts::of(pod).dial_port(ports, port).unwrap_or(DialPort::Mesh(PUBLIC_PORT));
    }
    let uses_mtls = !matches!(dialled, DialPort::Plaintext(_));
    Instance { host: pod.status.pod_ip.clone(), port: dialled.number(), uses_mtls, attempt: None }
}

impl CalledService {
    /// The pods to which Kubernetes sends its calls.
    pub fn serving_pods(&self) -> Vec<&Pod> {
        let is_ready = |pod: &Pod| pod.has_true_condition("Ready") && pod.metadata.deletion_timestamp.is_none();
        let serves =
            |pod: &&Pod| pod.address().is_some() && (is_ready(pod) || self.service.spec.publish_not_ready_addresses);
        self.pods.iter().filter(serves).collect()
    }

    /// What DNS answers for it, or for the one of its pods that has the name `one_pod`.
    pub fn address(&self, one_pod: Option<&str>) -> Option<IpAddr> {
        if one_pod.is_none() && !self.service.is_headless() {
            return self.service.cluster_ips().next();
        }
        self.serving_pods().into_iter().find(|pod| one_pod.is_none_or(|name| pod.metadata.name == name))?.address()
    }

    /// The port of `pod` at which a call to `port` arrives. A headless Service maps no ports.
    pub fn target(&self, port: u16, pod: &Pod) -> Option<u16> {
        if self.service.is_headless() {
            return Some(port);
        }
        self.service.tcp_ports().find(|known| known.port == port)?.target(&pod.named_ports())
    }

    pub fn instances(&self, port: u16, is_by_a_sidecar: bool) -> Vec<Instance> {
        let mut instances = Vec::new();
        for pod in self.serving_pods().into_iter().take(MAX_INSTANCES) {
            instances.extend(self.target(port, pod).map(|target| instance(pod, target, is_by_a_sidecar)));
        }
        instances
    }
}
