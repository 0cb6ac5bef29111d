//! The fields of a pod that matter only before it is injected. The controller keeps every pod of the cluster in memory,
//! and does without them.

use std::{collections::BTreeMap, sync::LazyLock};

use serde::Deserialize;
use serde_json::Value;

use super::{Container, Labels, Named, Pod, PortRef, Protocol, selector::Requirement};
use crate::text::{json::strings, quantity::Quantity};

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct PodDetails {
    os: Named,
    node_selector: Labels,
    affinity: Affinity,
    pub dns_config: DnsConfig,
    pub runtime_class_name: String,
    pub termination_grace_period_seconds: Option<i64>,
    /// These are for the pod as a whole.
    pub resources: Requirements,
    /// These two move into the pod's containers once they are read.
    containers: Vec<ContainerDetails>,
    init_containers: Vec<ContainerDetails>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct DnsConfig {
    #[serde(deserialize_with = "strings")]
    pub searches: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct Affinity {
    node_affinity: NodeAffinity,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct NodeAffinity {
    #[serde(rename = "requiredDuringSchedulingIgnoredDuringExecution")]
    required: NodeSelector,
}

/// A node must match one of the terms.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelector {
    node_selector_terms: Vec<NodeSelectorTerm>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
struct NodeSelectorTerm {
    match_expressions: Vec<Requirement>,
}

/// The labels that name a node's operating system.
const OS_LABELS: [&str; 2] = ["kubernetes.io/os", "beta.kubernetes.io/os"];

impl NodeSelectorTerm {
    fn requires_windows(&self) -> bool {
        let is_windows = |one: &Requirement| one.operator == "In" && one.values == ["windows"];
        self.match_expressions.iter().any(|one| OS_LABELS.contains(&one.key.as_str()) && is_windows(one))
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerDetails {
    pub image: String,
    #[serde(deserialize_with = "strings")]
    pub command: Vec<String>,
    #[serde(deserialize_with = "strings")]
    pub args: Vec<String>,
    restart_policy: String,
    pub ports: Vec<PortDetails>,
    pub resources: Requirements,
    lifecycle: Hooks,
    liveness_probe: Handler,
    readiness_probe: Handler,
    startup_probe: Handler,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
pub struct PortDetails {
    pub container_port: u16,
    pub host_port: u16,
    pub protocol: Protocol,
}

/// A quantity may be written as a string or as a number.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
pub struct Requirements {
    requests: BTreeMap<String, Value>,
    limits: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
struct Hooks {
    post_start: Handler,
    pre_stop: Option<Handler>,
}

/// What a probe or a lifecycle hook runs, or calls over the network.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default, rename_all = "camelCase")]
struct Handler {
    http_get: Option<HandlerTarget>,
    tcp_socket: Option<HandlerTarget>,
    grpc: Option<HandlerTarget>,
    exec: Exec,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
struct Exec {
    #[serde(deserialize_with = "strings")]
    command: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq, Hash)]
#[serde(default)]
struct HandlerTarget {
    host: String,
    port: Option<PortRef>,
}

/// A call that the kubelet makes to a port of a container.
pub struct KubeletCall {
    /// The container's field that asks for it, such as `readinessProbe` or `lifecycle/preStop`.
    pub field: &'static str,
    pub port: u16,
    pub is_http: bool,
}

impl Requirements {
    pub fn is_empty(&self) -> bool {
        self.requests.is_empty() && self.limits.is_empty()
    }

    /// Whether they suit the QoS class Guaranteed. A request that is left out equals its limit.
    pub fn are_guaranteed(&self) -> bool {
        let amount = |of: &BTreeMap<String, Value>, resource| Quantity::deserialize(of.get(resource)?).ok();
        ["cpu", "memory"].into_iter().all(|resource| match amount(&self.limits, resource) {
            Some(limit) if !limit.is_zero() => {
                amount(&self.requests, resource).is_none_or(|request| request.equals(&limit))
            }
            _ => false,
        })
    }
}

impl Container {
    /// They are empty for a pod from a watch.
    pub fn details(&self) -> &ContainerDetails {
        static EMPTY: LazyLock<ContainerDetails> = LazyLock::new(ContainerDetails::default);
        self.details.as_deref().unwrap_or(&EMPTY)
    }

    /// Whether this init container runs on beside the app.
    pub fn is_native_sidecar(&self) -> bool {
        self.details().restart_policy == "Always"
    }

    pub fn probe_calls(&self) -> Vec<KubeletCall> {
        let details = self.details();
        self.calls_of([
            ("livenessProbe", &details.liveness_probe),
            ("readinessProbe", &details.readiness_probe),
            ("startupProbe", &details.startup_probe),
        ])
    }

    /// Its command and its arguments, as one text.
    pub fn command_line(&self) -> String {
        let details = self.details();
        [details.command.join(" "), details.args.join(" ")].join(" ")
    }

    /// The commands of its `postStart` hook and of the probes that it waits for, each as one text.
    pub fn start_checks(&self) -> [String; 3] {
        let details = self.details();
        let handlers = [&details.lifecycle.post_start, &details.startup_probe, &details.readiness_probe];
        handlers.map(|handler| handler.exec.command.join(" "))
    }

    pub fn has_pre_stop_hook(&self) -> bool {
        self.details().lifecycle.pre_stop.is_some()
    }

    /// The kubelet carries out no other network hook than `httpGet`.
    pub fn hook_calls(&self) -> Vec<KubeletCall> {
        let hooks = &self.details().lifecycle;
        let mut calls = self.calls_of([("lifecycle/postStart", &hooks.post_start)]);
        if let Some(pre_stop) = &hooks.pre_stop {
            calls.extend(self.calls_of([("lifecycle/preStop", pre_stop)]));
        }
        calls.retain(|call| call.is_http);
        calls
    }

    fn calls_of<const N: usize>(&self, handlers: [(&'static str, &Handler); N]) -> Vec<KubeletCall> {
        let mut calls = Vec::new();
        for (field, Handler { http_get, tcp_socket, grpc, .. }) in handlers {
            // A handler with a host of its own does not come to the pod at all.
            if let Some(target) = http_get.as_ref().or(tcp_socket.as_ref()).or(grpc.as_ref())
                && target.host.is_empty()
                && let Some(port) = target.port.as_ref().and_then(|port| self.own_port(port))
            {
                calls.push(KubeletCall { field, port, is_http: http_get.is_some() });
            }
        }
        calls
    }

    /// The kubelet looks a port's name up only in the container itself.
    pub(crate) fn own_port(&self, port: &PortRef) -> Option<u16> {
        match port {
            PortRef::Number(number) => Some(*number),
            PortRef::Name(name) => Some(self.ports.iter().find(|port| port.name == *name)?.container_port),
        }
    }
}

impl Pod {
    /// `details` must come from the same manifest as the pod.
    pub(super) fn add_details(&mut self, mut details: PodDetails) {
        for (container, own) in self.spec.containers.iter_mut().zip(std::mem::take(&mut details.containers)) {
            container.details = Some(own.into());
        }
        for (container, own) in self.spec.init_containers.iter_mut().zip(std::mem::take(&mut details.init_containers)) {
            container.details = Some(own.into());
        }
        self.spec.details = Some(details.into());
    }

    /// They are empty for a pod from a watch.
    pub fn details(&self) -> &PodDetails {
        static EMPTY: LazyLock<PodDetails> = LazyLock::new(PodDetails::default);
        self.spec.details.as_deref().unwrap_or(&EMPTY)
    }

    pub fn is_for_windows(&self) -> bool {
        let details = self.details();
        let selects_windows = |label| details.node_selector.get(label).is_some_and(|os| os == "windows");
        let terms = &details.affinity.node_affinity.required.node_selector_terms;
        let has_affinity_for_windows = !terms.is_empty() && terms.iter().all(NodeSelectorTerm::requires_windows);
        details.os.name == "windows" || OS_LABELS.into_iter().any(selects_windows) || has_affinity_for_windows
    }
}
