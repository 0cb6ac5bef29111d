//! A pod, trimmed to the fields that the rules read.

use std::{collections::BTreeMap, net::IpAddr};

use serde::Deserialize;

use super::{ContainerDetails, Meta, PodDetails, Shared};
use crate::contract::{injected_pod, keys};

/// A field that is added here, at any depth, also needs its number in `cluster/src/protobuf.rs`. One that the controller
/// does not need belongs into the details.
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
    #[serde(skip)]
    pub(super) details: Option<Box<PodDetails>>,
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
    #[serde(skip)]
    pub(super) details: Option<Box<ContainerDetails>>,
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

    pub fn is_true(&self) -> bool {
        self.status == "True"
    }
}

/// An object of which only its presence matters.
#[derive(Clone, Debug, Deserialize, PartialEq)]
pub struct Present {}

impl Container {
    /// Whether injection has added this container.
    pub fn is_ours(&self) -> bool {
        injected_pod::RESERVED_NAMES.contains(&self.name.as_str())
            || self.name.starts_with(injected_pod::DATAPLANE_CONTAINER)
    }
}

/// A container, and where it stands in its pod's manifest.
pub struct PlacedContainer<'a> {
    /// A JSON pointer, such as `/spec/initContainers/1`.
    pub pointer: String,
    pub container: &'a Container,
}

impl Pod {
    /// The name of the pod's ServiceAccount.
    pub fn account(&self) -> &str {
        if !self.spec.service_account_name.is_empty() {
            &self.spec.service_account_name
        } else if !self.spec.service_account.is_empty() {
            &self.spec.service_account
        } else {
            "default"
        }
    }

    /// The user id of one of its containers, unless that is left to the image.
    pub fn user_of(&self, container: &Container) -> Option<i64> {
        container.security_context.run_as_user.or(self.spec.security_context.run_as_user)
    }

    /// The containers, and then the init containers.
    pub fn all_containers(&self) -> impl Iterator<Item = &Container> {
        self.spec.containers.iter().chain(&self.spec.init_containers)
    }

    /// The same as [`Self::all_containers`], each with its place.
    pub fn placed_containers(&self) -> Vec<PlacedContainer<'_>> {
        let mut placed = Vec::new();
        for (index, container) in self.spec.containers.iter().enumerate() {
            placed.push(PlacedContainer { pointer: format!("/spec/containers/{index}"), container });
        }
        for (index, container) in self.spec.init_containers.iter().enumerate() {
            placed.push(PlacedContainer { pointer: format!("/spec/initContainers/{index}"), container });
        }
        placed
    }

    pub fn has_init_container(&self, name: &str) -> bool {
        self.spec.init_containers.iter().any(|container| container.name == name)
    }

    pub fn address(&self) -> Option<IpAddr> {
        self.status.pod_ip.parse().ok()
    }

    /// The pod has one address in each family. `podIPs` repeats `podIP` as its first item.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> {
        let further = self.status.pod_ips.iter().skip(1).filter_map(|other| other.ip.parse().ok());
        self.address().into_iter().chain(further)
    }

    pub fn condition(&self, kind: &str) -> Option<&Condition> {
        self.status.conditions.iter().find(|condition| condition.kind == kind)
    }

    pub fn has_true_condition(&self, kind: &str) -> bool {
        self.condition(kind).is_some_and(Condition::is_true)
    }

    pub fn has_gate(&self, kind: &str) -> bool {
        self.spec.readiness_gates.iter().any(|gate| gate.condition_type == kind)
    }

    /// Whether every readiness gate that someone else sets is open.
    pub fn others_gates_are_open(&self) -> bool {
        self.spec.readiness_gates.iter().all(|gate| {
            let kind = gate.condition_type.as_str();
            let is_ours = kind == keys::REGISTERED || kind == keys::katalog::GATE;
            is_ours || self.has_true_condition(kind)
        })
    }

    /// Whether every container has ended for good, which frees the pod's address for another pod.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn is_injected_by_us(&self) -> bool {
        // consul-k8s's init container has the same name as ours, so it alone proves nothing.
        let is_marked_as_ours = self.metadata.label(keys::MANAGED_BY) == Some("moorline");
        self.has_init_container(injected_pod::INIT_CONTAINER) && (self.has_moorline_sidecar() || is_marked_as_ours)
    }

    pub fn has_moorline_sidecar(&self) -> bool {
        self.has_init_container(injected_pod::SIDECAR_CONTAINER)
    }

    /// Whether it is in the mesh, by our injection or by consul-k8s's.
    pub fn is_meshed(&self) -> bool {
        self.has_init_container(injected_pod::INIT_CONTAINER)
            || self.metadata.label(keys::STATUS) == Some(injected_pod::INJECTED)
    }

    /// Our sidecar starts once the pod has its identity, and so before the app's own init containers, which can call the mesh.
    pub fn may_have_a_running_sidecar(&self) -> bool {
        let has_got_that_far = self.has_true_condition("Initialized") || self.has_true_condition(keys::IDENTITY);
        self.is_meshed() && has_got_that_far && !self.has_ended()
    }

    /// Whether its sidecar knows where to ask for a discovery stream. Those of the first release do not.
    pub fn knows_the_stream(&self) -> bool {
        self.has_moorline_sidecar() && self.metadata.annotation(keys::DISCOVERY).is_some()
    }

    /// Whether its sidecar can look an address up only in the address book.
    pub fn needs_the_address_book(&self) -> bool {
        self.has_moorline_sidecar() && self.is_redirected() && !self.knows_the_stream()
    }

    /// Whether its sidecar has started and is not stopping, and so should have a discovery stream.
    pub fn should_have_a_stream(&self) -> bool {
        let is_running = self.has_true_condition("Initialized") && !self.has_ended();
        self.knows_the_stream() && is_running && self.metadata.deletion_timestamp.is_none()
    }

    /// Whether it was injected with redirection. consul-k8s's CNI plugin moves the mark on as it works.
    pub fn is_redirected(&self) -> bool {
        matches!(self.metadata.annotation(keys::REDIRECT_STATUS), Some("enabled" | "waiting" | "complete"))
    }

    /// Drops the fields that the controller never reads, because it keeps every pod of the cluster in memory.
    pub(super) fn slim(&mut self) {
        self.slim_conditions();
        if self.metadata.annotation(keys::katalog::NAMES).is_none() {
            self.status.container_statuses = Vec::new();
        }
        if self.status.pod_ips.len() < 2 {
            self.status.pod_ips = Vec::new();
        }
        self.spec.volumes = Vec::new();
        self.spec.service_account = String::new();
        self.spec.dns_policy = String::new();

        self.spec.readiness_gates.shrink_to_fit();
        for containers in [&mut self.spec.containers, &mut self.spec.init_containers] {
            containers.shrink_to_fit();
            for container in containers.iter_mut() {
                container.ports.shrink_to_fit();
            }
        }
    }

    fn slim_conditions(&mut self) {
        let gates = &self.spec.readiness_gates;
        self.status.conditions.retain_mut(|condition| {
            if condition.kind.starts_with(keys::OWN_PREFIX) {
                return true;
            }
            condition.reason = String::new();
            condition.message = String::new();
            let is_gate = gates.iter().any(|gate| gate.condition_type == condition.kind);
            is_gate || matches!(condition.kind.as_str(), "ContainersReady" | "Initialized")
        });
        self.status.conditions.shrink_to_fit();
    }

    /// Whether the pod leaves its DNS settings to the kubelet.
    pub fn has_usual_dns(&self) -> bool {
        matches!(self.spec.dns_policy.as_str(), "" | "ClusterFirst") && self.spec.dns_config.is_none()
    }

    pub fn ports(&self) -> impl Iterator<Item = &ContainerPort> {
        self.all_containers().flat_map(|container| &container.ports)
    }

    pub fn port_named(&self, name: &str) -> Option<u16> {
        if name.is_empty() {
            return None;
        }
        let port = self.ports().find(|port| port.name == name)?;
        Some(port.container_port)
    }

    /// This is for many look-ups, as [`Self::port_named`] goes through all ports for each.
    pub fn named_ports(&self) -> NamedPorts<'_> {
        let mut numbers = BTreeMap::new();
        for port in self.ports().filter(|port| !port.name.is_empty()) {
            numbers.entry(port.name.as_str()).or_insert(port.container_port);
        }
        NamedPorts(numbers)
    }
}

/// A pod's ports by their names. Of two with one name the first counts.
pub struct NamedPorts<'a>(BTreeMap<&'a str, u16>);

impl NamedPorts<'_> {
    pub fn get(&self, name: &str) -> Option<u16> {
        self.0.get(name).copied()
    }
}

/// A port as a Service or a probe gives it, by number or by a container port's name.
#[derive(Clone, Debug, Deserialize, PartialEq, Eq, Hash)]
#[serde(untagged, expecting = "expected a port number from 0 to 65535, or a port's name")]
pub enum PortRef {
    Number(u16),
    Name(String),
}
