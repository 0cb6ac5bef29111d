//! Kubernetes objects, trimmed to the fields that the rules read. They are never written back.

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
use serde::Deserialize;

use crate::{handoff, keys, value};

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Labels,
    pub annotations: Labels,
    pub deletion_timestamp: Option<String>,
}

impl Meta {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// `namespace/name`. At admission a controller's pod has only the stem of its name.
    pub fn path(&self) -> String {
        let name = if self.name.is_empty() { self.generate_name.trim_end_matches('-') } else { &self.name };
        format!("{}/{name}", self.namespace)
    }
}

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
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    pub readiness_gates: Vec<ReadinessGate>,
    pub security_context: SecurityContext,
    pub volumes: Vec<Named>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Named {
    pub name: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub name: String,
    pub ports: Vec<ContainerPort>,
    pub security_context: SecurityContext,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    pub run_as_user: Option<i64>,
    pub run_as_group: Option<i64>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerPort {
    pub name: String,
    pub container_port: u16,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
#[serde(rename_all = "UPPERCASE")]
pub enum Protocol {
    #[default]
    #[serde(alias = "")]
    Tcp,
    Udp,
    Sctp,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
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
    pub conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Address {
    pub ip: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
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

    /// Whether every container has ended for good, which frees the pod's address for another pod.
    pub fn has_ended(&self) -> bool {
        matches!(self.status.phase.as_str(), "Succeeded" | "Failed")
    }

    pub fn is_injected_by_us(&self) -> bool {
        let has = |name| self.spec.init_containers.iter().any(|container| container.name == name);
        has(handoff::INIT_CONTAINER) && has(handoff::SIDECAR_CONTAINER)
    }

    /// Whether it was injected with redirection. consul-k8s's CNI plugin moves the mark on as it works.
    pub fn is_redirected(&self) -> bool {
        matches!(self.metadata.annotation(keys::REDIRECT_STATUS), Some("enabled" | "waiting" | "complete"))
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

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Service {
    pub metadata: Meta,
    pub spec: ServiceSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceSpec {
    #[serde(rename = "type")]
    pub kind: ServiceType,
    #[serde(rename = "clusterIP")]
    pub cluster_ip: String,
    #[serde(rename = "clusterIPs")]
    pub cluster_ips: Vec<String>,
    pub selector: Labels,
    pub ports: Vec<ServicePort>,
    pub publish_not_ready_addresses: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub enum ServiceType {
    #[default]
    #[serde(alias = "")]
    ClusterIP,
    NodePort,
    LoadBalancer,
    ExternalName,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServicePort {
    pub name: String,
    pub port: u16,
    pub protocol: Protocol,
    pub target_port: Option<PortRef>,
}

impl ServicePort {
    pub fn target_on(&self, pod: &Pod) -> Option<u16> {
        match &self.target_port {
            None | Some(PortRef::Number(0)) => Some(self.port),
            Some(target) => pod.resolve(target),
        }
    }
}

impl Service {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The selector, unless this Service can select no pod.
    pub fn selector(&self) -> Option<&Labels> {
        Some(&self.spec.selector).filter(|pairs| !pairs.is_empty() && self.spec.kind != ServiceType::ExternalName)
    }

    pub fn selects(&self, pod: &Meta) -> bool {
        self.metadata.namespace == pod.namespace
            && self.selector().is_some_and(|pairs| pairs.iter().all(|(key, value)| pod.labels.get(key) == Some(value)))
    }

    pub fn is_ignored(&self) -> bool {
        let marks = [self.metadata.label(keys::SERVICE_IGNORE), self.metadata.annotation(keys::SERVICE_IGNORE)];
        marks.into_iter().flatten().any(|mark| value::boolean(mark) == Ok(true))
    }

    pub fn is_headless(&self) -> bool {
        self.spec.cluster_ip == "None" || self.spec.cluster_ips.iter().any(|address| address == "None")
    }

    /// One for each family; none when it is headless.
    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        let all = std::iter::once(&self.spec.cluster_ip).chain(self.spec.cluster_ips.iter().skip(1));
        all.filter_map(|address| address.parse().ok())
    }

    pub fn tcp_ports(&self) -> impl Iterator<Item = &ServicePort> {
        self.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp)
    }

    /// Its ports that lead to the port `target` of `pod`.
    pub fn ports_toward(&self, pod: &Pod, target: u16) -> impl Iterator<Item = u16> {
        self.tcp_ports().filter(move |port| port.target_on(pod) == Some(target)).map(|port| port.port)
    }

    pub fn type_name(&self) -> &'static str {
        match self.spec.kind {
            _ if self.is_headless() => "headless",
            ServiceType::ClusterIP => "ClusterIP",
            ServiceType::NodePort => "NodePort",
            ServiceType::LoadBalancer => "LoadBalancer",
            ServiceType::ExternalName => "ExternalName",
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Namespace {
    pub metadata: Meta,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Node {
    pub metadata: Meta,
    pub spec: NodeSpec,
    pub status: NodeStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeSpec {
    #[serde(rename = "podCIDRs")]
    pub pod_cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct NodeStatus {
    pub conditions: Vec<Condition>,
}

impl Node {
    /// Whether no rule can tell the two apart.
    pub fn is_like(&self, other: &Self) -> bool {
        self.is_ready() == other.is_ready() && self.metadata.labels == other.metadata.labels && self.spec == other.spec
    }

    pub fn is_ready(&self) -> bool {
        self.status.conditions.iter().any(|condition| condition.kind == "Ready" && condition.holds())
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ServiceCidr {
    pub metadata: Meta,
    pub spec: ServiceCidrSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<IpNet>,
}
