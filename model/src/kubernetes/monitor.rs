//! The Prometheus Operator's ServiceMonitor and PodMonitor, which say what Prometheus scrapes.

use serde::Deserialize;

use super::{Meta, NamedPorts, PortRef, Service, selector::Selector};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MonitorKind {
    /// It selects Services, and its `port` is the name of a Service's port.
    ServiceMonitor,
    /// It selects pods, and its `port` is the name of a container's port.
    PodMonitor,
}

#[derive(Clone, Debug)]
pub struct Monitor {
    pub kind: MonitorKind,
    pub metadata: Meta,
    pub spec: MonitorSpec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MonitorSpec {
    pub selector: Selector,
    namespace_selector: NamespaceSelector,
    #[serde(alias = "podMetricsEndpoints")]
    pub endpoints: Vec<MonitorEndpoint>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct NamespaceSelector {
    any: bool,
    match_names: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MonitorEndpoint {
    pub path: String,
    pub scheme: String,
    port: String,
    port_number: Option<u16>,
    target_port: Option<PortRef>,
}

impl MonitorKind {
    pub fn of(kind: &str) -> Option<Self> {
        [Self::ServiceMonitor, Self::PodMonitor].into_iter().find(|known| known.name() == kind)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::ServiceMonitor => "ServiceMonitor",
            Self::PodMonitor => "PodMonitor",
        }
    }
}

impl Monitor {
    /// The namespaces in which it looks, or `None` if it looks in all.
    pub fn namespaces(&self) -> Option<&[String]> {
        let NamespaceSelector { any, match_names } = &self.spec.namespace_selector;
        if *any {
            None
        } else if match_names.is_empty() {
            Some(std::slice::from_ref(&self.metadata.namespace))
        } else {
            Some(match_names)
        }
    }

    /// Whether it selects `object`, which is a Service or a pod in one of its namespaces.
    pub fn selects(&self, object: &Meta) -> bool {
        self.spec.selector.matches(&object.labels)
    }
}

impl MonitorEndpoint {
    /// The port that is scraped on a pod with `named_ports`. `service` is the one through which the pod was found.
    pub fn port_on(&self, named_ports: &NamedPorts<'_>, service: Option<&Service>) -> Option<u16> {
        let name = &self.port;
        if !name.is_empty() {
            return match service {
                Some(service) => service.tcp_ports().find(|port| port.name == *name)?.target(named_ports),
                None => named_ports.get(name),
            };
        }
        match &self.target_port {
            Some(PortRef::Number(number)) => Some(*number),
            Some(PortRef::Name(name)) => named_ports.get(name),
            None => self.port_number,
        }
    }
}
