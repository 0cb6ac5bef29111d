//! Services, their EndpointSlices and their address ranges, trimmed to the fields that the rules read.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::Deserialize;

use super::{COMPLETION_INDEX, Labels, Meta, Named, NamedPorts, POD_INDEX, POD_NAME, Pod, PortRef, Protocol};
use crate::{contract::keys, text::value};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Service {
    pub metadata: Meta,
    pub spec: ServiceSpec,
    pub status: ServiceStatus,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ServiceStatus {
    pub load_balancer: LoadBalancer,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct LoadBalancer {
    pub ingress: Vec<Ingress>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Ingress {
    pub ip: String,
    pub hostname: String,
    #[serde(rename = "ipMode")]
    pub ip_mode: String,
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
    #[serde(rename = "externalIPs")]
    pub external_ips: Vec<String>,
    pub external_name: String,
    pub ip_families: Vec<String>,
    pub session_affinity: String,
    pub session_affinity_config: SessionAffinityConfig,
    pub internal_traffic_policy: String,
    pub load_balancer_source_ranges: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct SessionAffinityConfig {
    #[serde(rename = "clientIP")]
    pub client_ip: ClientIpConfig,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct ClientIpConfig {
    pub timeout_seconds: Option<u32>,
}

/// This is Kubernetes' default for `sessionAffinityConfig`.
const AFFINITY_SECONDS: u32 = 3 * 60 * 60;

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
    pub node_port: u16,
}

impl ServicePort {
    /// The port to which this port leads, on a pod that has `named_ports`.
    pub fn target(&self, named_ports: &NamedPorts<'_>) -> Option<u16> {
        match &self.target_port {
            None | Some(PortRef::Number(0)) => Some(self.port),
            Some(PortRef::Number(number)) => Some(*number),
            Some(PortRef::Name(name)) => named_ports.get(name),
        }
    }
}

impl Service {
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The selector, unless this Service can select no pod.
    pub fn selector(&self) -> Option<&Labels> {
        let can_select = !self.spec.selector.is_empty() && self.spec.kind != ServiceType::ExternalName;
        can_select.then_some(&self.spec.selector)
    }

    pub fn selects(&self, pod: &Meta) -> bool {
        let Some(selector) = self.selector() else { return false };
        self.metadata.namespace == pod.namespace
            && selector.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
    }

    /// Whether it selects one pod of a StatefulSet or of an indexed Job, by a label that Kubernetes gives that pod.
    pub fn is_for_one_pod(&self) -> bool {
        [POD_NAME, POD_INDEX, COMPLETION_INDEX].iter().any(|key| self.spec.selector.contains_key(*key))
    }

    pub fn is_ignored(&self) -> bool {
        let is_true = |text: Option<&str>| text.is_some_and(|text| value::boolean(text) == Ok(true));
        is_true(self.metadata.label(keys::SERVICE_IGNORE)) || is_true(self.metadata.annotation(keys::SERVICE_IGNORE))
    }

    pub fn is_headless(&self) -> bool {
        self.spec.cluster_ip == "None" || self.spec.cluster_ips.iter().any(|address| address == "None")
    }

    /// A Service has one cluster IP in each of its families, and none when it is headless.
    pub fn cluster_ips(&self) -> impl Iterator<Item = IpAddr> {
        let all = std::iter::once(&self.spec.cluster_ip).chain(self.spec.cluster_ips.iter().skip(1));
        all.filter_map(|address| address.parse().ok())
    }

    /// For how long after its last connection a caller is sent to the same endpoint, if the Service asks for that.
    pub fn affinity_seconds(&self) -> Option<u32> {
        if self.spec.session_affinity != "ClientIP" {
            return None;
        }
        Some(self.spec.session_affinity_config.client_ip.timeout_seconds.unwrap_or(AFFINITY_SECONDS))
    }

    pub fn tcp_ports(&self) -> impl Iterator<Item = &ServicePort> {
        self.spec.ports.iter().filter(|port| port.protocol == Protocol::Tcp)
    }

    pub fn only_tcp_port(&self) -> Option<u16> {
        match self.tcp_ports().collect::<Vec<_>>()[..] {
            [only] => Some(only.port),
            _ => None,
        }
    }

    /// Its ports that lead to the port `target` of `pod`.
    pub fn ports_toward(&self, pod: &Pod, target: u16) -> impl Iterator<Item = u16> {
        let named_ports = pod.named_ports();
        self.tcp_ports().filter(move |port| port.target(&named_ports) == Some(target)).map(|port| port.port)
    }

    /// The ports of a pod to which its TCP ports lead.
    pub fn targets(&self, named_ports: &NamedPorts<'_>) -> impl Iterator<Item = u16> {
        self.tcp_ports().filter_map(|port| port.target(named_ports))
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
pub struct ServiceCidr {
    pub metadata: Meta,
    pub spec: ServiceCidrSpec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct ServiceCidrSpec {
    pub cidrs: Vec<IpNet>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct EndpointSlice {
    pub metadata: Meta,
    pub address_type: String,
    #[serde(deserialize_with = "crate::text::json::or_default")]
    pub ports: Vec<ServicePort>,
    #[serde(deserialize_with = "crate::text::json::or_default")]
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Endpoint {
    pub addresses: Vec<String>,
    pub conditions: EndpointConditions,
    pub node_name: String,
    pub zone: String,
    pub target_ref: Reference,
    pub hints: Hints,
}

/// The callers that should prefer an endpoint. Kubernetes writes these for a Service's `trafficDistribution`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Hints {
    pub for_zones: Vec<Named>,
    pub for_nodes: Vec<Named>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct EndpointConditions {
    pub ready: Option<bool>,
    pub serving: Option<bool>,
    pub terminating: Option<bool>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Reference {
    pub kind: String,
    pub name: String,
    pub uid: String,
}

impl EndpointSlice {
    pub fn service(&self) -> Option<&str> {
        self.metadata.label("kubernetes.io/service-name")
    }

    /// Whether Kubernetes has made it from its Service's selector.
    pub fn follows_a_selector(&self) -> bool {
        self.metadata.label("endpointslice.kubernetes.io/managed-by") == Some("endpointslice-controller.k8s.io")
    }
}

impl Endpoint {
    /// kube-proxy uses only the first of an endpoint's addresses.
    pub fn address(&self) -> Option<IpAddr> {
        self.addresses.first()?.parse().ok()
    }

    /// `ready` alone is always true under `publishNotReadyAddresses`. Unset counts as ready, as in Kubernetes.
    pub fn is_ready(&self) -> bool {
        let EndpointConditions { ready, serving, terminating } = self.conditions;
        serving.or(ready) != Some(false) && terminating != Some(true)
    }
}
