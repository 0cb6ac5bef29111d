//! A pod, trimmed to the fields that the rules read.

use std::net::IpAddr;

use serde::Deserialize;

use super::{Meta, Shared};
use crate::contract::{injected_pod, keys};

/// A field that is added here, at any depth, also needs its number in `cluster/src/protobuf.rs`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Pod {
    pub metadata: Meta,
    pub spec: PodSpec,
    pub status: PodStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub node_name: String,
    pub service_account_name: String,
    /// The old spelling of `serviceAccountName`, which the API server still honours.
    pub service_account: String,
    pub host_network: bool,
    pub dns_policy: String,
    pub dns_config: Option<Present>,
    pub containers: Shared<Vec<Container>>,
    pub init_containers: Shared<Vec<Container>>,
    pub readiness_gates: Shared<Vec<ReadinessGate>>,
    pub security_context: PodSecurityContext,
    pub volumes: Vec<Named>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSecurityContext {
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub ports: Vec<ContainerPort>,
    pub security_context: SecurityContext,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
    pub privileged: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct ReadinessGate {
    pub condition_type: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct PodStatus {
    pub phase: String,
    #[serde(rename = "podIP")]
    pub pod_ip: String,
    #[serde(rename = "podIPs")]
    pub pod_ips: Vec<Address>,
    #[serde(rename = "hostIP")]
    pub host_ip: String,
    pub conditions: Shared<Vec<Condition>>,
    #[serde(rename = "containerStatuses")]
    pub container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ContainerStatus {
    pub name: String,
    pub ready: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Address {
    pub ip: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
}

impl Condition {
    pub fn new(kind: &str, holds: bool, reason: &str, message: String) -> Self {
        let status = if holds { "True" } else { "False" };
        Self { kind: kind.into(), status: status.into(), reason: reason.into(), message }
    }

    pub fn holds(&self) -> bool {
        self.status == "True"
    }
}

/// An object of which only its presence matters.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Present {}

impl Container {
    pub fn is_ours(&self) -> bool {
        injected_pod::RESERVED_NAMES.contains(&self.name.as_str())
            || self.name.starts_with(injected_pod::DATAPLANE_CONTAINER)
    }
}

impl Pod {
    pub fn account(&self) -> &str {
        let spellings = [&self.spec.service_account_name, &self.spec.service_account];
        spellings.into_iter().find(|name| !name.is_empty()).map_or("default", String::as_str)
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    /// One for each family.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        self.address().into_iter().chain(self.status.pod_ips.iter().skip(1).filter_map(|other| other.ip.parse().ok()))
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn holds(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(Condition::holds)
    }

    pub fn has_gate(&self, kind: &str) -> bool {
        self.spec.readiness_gates.iter().any(|gate| gate.condition_type == kind)
    }

    /// The readiness gates that we do not set.
    pub fn others_gates_are_open(&self) -> bool {
        let mut gates = self.spec.readiness_gates.iter().map(|gate| gate.condition_type.as_str());
        gates.all(|gate| [keys::REGISTERED, keys::katalog::GATE].contains(&gate) || self.holds(gate))
    }

    /// Whether every container has ended for good, which frees the pod's address for another pod.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn is_injected_by_us(&self) -> bool {
        let has = |name| self.spec.init_containers.iter().any(|container| container.name == name);
        // consul-k8s's containers can have the same names.
        has(injected_pod::INIT_CONTAINER)
            && (has(injected_pod::SIDECAR_CONTAINER) || self.metadata.label(keys::MANAGED_BY) == Some("moorline"))
    }

    pub fn has_layer_four_sidecar(&self) -> bool {
        self.spec.init_containers.iter().any(|container| container.name == injected_pod::SIDECAR_CONTAINER)
    }

    /// Whether it was injected with redirection. consul-k8s's CNI plugin moves the mark on as it works.
    pub fn is_redirected(&self) -> bool {
        matches!(self.metadata.annotation(keys::REDIRECT_STATUS), Some("enabled" | "waiting" | "complete"))
    }

    /// Drops what only admission reads, and what no rule does, for a cache of every pod.
    pub(super) fn slim(&mut self) {
        let Self { metadata, spec, status } = self;
        let is_gate = |kind: &str| spec.readiness_gates.iter().any(|gate| gate.condition_type == kind);
        status.conditions.retain_mut(|condition| {
            if !condition.kind.starts_with(keys::OWN_PREFIX) {
                (condition.reason, condition.message) = Default::default();
            }
            matches!(condition.kind.as_str(), "ContainersReady" | "Initialized")
                || condition.kind.starts_with(keys::OWN_PREFIX)
                || is_gate(&condition.kind)
        });
        if metadata.annotation(keys::katalog::NAMES).is_none() {
            status.container_statuses = Vec::new();
        }
        if status.pod_ips.len() < 2 {
            status.pod_ips = Vec::new();
        }
        (spec.volumes, spec.service_account, spec.dns_policy) = Default::default();
        status.conditions.shrink_to_fit();
        spec.readiness_gates.shrink_to_fit();
        for containers in [&mut spec.containers, &mut spec.init_containers] {
            containers.shrink_to_fit();
            containers.iter_mut().for_each(|container| container.ports.shrink_to_fit());
        }
    }

    pub fn has_usual_dns(&self) -> bool {
        matches!(self.spec.dns_policy.as_str(), "" | "ClusterFirst") && self.spec.dns_config.is_none()
    }

    pub fn ports(&self) -> impl Iterator<Item = &ContainerPort> {
        self.spec.containers.iter().chain(&self.spec.init_containers).flat_map(|container| &container.ports)
    }

    pub fn port_named(&self, name: &str) -> Option<u16> {
        self.ports().find(|port| !name.is_empty() && port.name == name).map(|port| port.container_port)
    }

    pub fn resolve(&self, port: &PortRef) -> Option<u16> {
        match port {
            PortRef::Number(number) => Some(*number),
            PortRef::Name(name) => self.port_named(name),
        }
    }
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(untagged, expecting = "expected a port number from 0 to 65535, or a port's name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}
