//! NetworkPolicies that shut out the mesh.

use std::collections::BTreeSet;

use serde::{Deserialize, de::IgnoredAny};

use super::assess::Assessment;
use crate::{
    config::{Config, LeafSource},
    contract::{injected_pod::PUBLIC_PORT, keys},
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod, PortRef, Protocol, selector::Selector},
    text::value,
};

/// DNS, and Consul's usual ports.
const INFRASTRUCTURE: [u16; 9] = [53, 8300, 8301, 8302, 8500, 8501, 8502, 8503, 8600];
/// Toward anywhere, these are for the internet or the API server.
const HTTPS: [u16; 2] = [443, 6443];

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NetworkPolicy {
    pub metadata: Meta,
    pub spec: Spec,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Spec {
    pub pod_selector: Selector,
    policy_types: Vec<String>,
    ingress: Vec<Rule>,
    egress: Vec<Rule>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Rule {
    ports: Vec<PortRange>,
    to: Vec<Peer>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Peer {
    namespace_selector: Option<IgnoredAny>,
    ip_block: Option<IgnoredAny>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PortRange {
    protocol: Protocol,
    port: Option<PortRef>,
    end_port: Option<u16>,
}

impl Rule {
    fn opens(&self, port: u16) -> bool {
        let covers = |range: &PortRange| match range.port {
            None => true,
            Some(PortRef::Number(first)) => (first..=range.end_port.unwrap_or(first)).contains(&port),
            Some(PortRef::Name(_)) => false,
        };
        self.ports.is_empty() || self.ports.iter().any(|range| range.protocol == Protocol::Tcp && covers(range))
    }

    /// Whether it is there to let the pod call other pods, on a TCP port that is not among `own`.
    fn is_for_calls(&self, own: &BTreeSet<u16>) -> bool {
        let is_no_call =
            |port| own.contains(&port) || INFRASTRUCTURE.contains(&port) || self.to.is_empty() && HTTPS.contains(&port);
        let is_other = |range: &PortRange| {
            range.protocol == Protocol::Tcp && !matches!(range.port, Some(PortRef::Number(port)) if is_no_call(port))
        };
        self.ports.iter().any(is_other) && (self.to.is_empty() || self.to.iter().any(|peer| peer.ip_block.is_none()))
    }

    fn leaves_namespace(&self) -> bool {
        self.to.is_empty() || self.to.iter().any(|peer| peer.namespace_selector.is_some() || peer.ip_block.is_some())
    }
}

impl Spec {
    /// The rules for a direction, if the policy restricts it.
    fn rules(&self, direction: &str) -> Option<&[Rule]> {
        let (rules, by_default) =
            if direction == "Ingress" { (&self.ingress, true) } else { (&self.egress, !self.egress.is_empty()) };
        let applies = if self.policy_types.is_empty() {
            by_default
        } else {
            self.policy_types.iter().any(|kind| kind == direction)
        };
        applies.then_some(rules)
    }
}

fn consul_ports(config: &Config, has_envoy: bool) -> BTreeSet<u16> {
    let port = |url: &str| {
        let written = url.trim_end_matches('/').rsplit_once(':').and_then(|(_, port)| port.parse().ok());
        written.unwrap_or(if url.starts_with("https") { 443 } else { 80 })
    };
    let grpc = (has_envoy || config.consul.leaf_source != LeafSource::Http).then_some(config.consul.grpc_port);
    value::list(&config.consul.address).map(port).chain(grpc).collect()
}

/// Policies add up, so a port is shut only when none of those that select the pod opens it.
pub fn shut_out(pod: &Pod, assessment: &Assessment, candidates: &[&NetworkPolicy], config: &Config) -> Vec<Finding> {
    if candidates.is_empty() {
        return Vec::new();
    }
    let selects = |policy: &&&NetworkPolicy| {
        policy.metadata.namespace == pod.metadata.namespace && policy.spec.pod_selector.matches(&pod.metadata.labels)
    };
    let restricting = |direction: &'static str| {
        candidates.iter().filter(selects).filter_map(move |policy| Some((policy, policy.spec.rules(direction)?)))
    };
    let rules = |direction| restricting(direction).flat_map(|(_, rules)| rules);
    let check = |direction, ports: &BTreeSet<u16>, is_remote: bool, what: &str| {
        let (policy, _) = restricting(direction).next()?;
        let is_open = |port| rules(direction).any(|rule| rule.opens(port) && (!is_remote || rule.leaves_namespace()));
        let shut: Vec<u16> = ports.iter().copied().filter(|port| !is_open(*port)).collect();
        let message = format!("NetworkPolicy {} shuts out {what}, TCP port {}", policy.metadata.name, shut.first()?);
        let rule: String = shut.iter().map(|port| format!("\n      - port: {port}")).collect();
        let field = direction.to_ascii_lowercase();
        let place = Place::object("NetworkPolicy", &policy.metadata, &format!("/spec/{field}"));
        Some(
            Finding::new(Code::NetworkPolicy, message, format!("add to its spec.{field}:\n  - ports:{rule}"))
                .at([place]),
        )
    };
    let serves = pod.ports().next().is_some() || pod.metadata.annotation(keys::PORT).is_some();
    let own_ports = (PUBLIC_PORT..).take(if serves { assessment.identity.len().max(1) } else { 0 }).collect();
    let consul_ports = consul_ports(config, assessment.has_envoy);
    let calls = pod.metadata.annotation(keys::UPSTREAMS).is_some()
        || assessment.is_redirected && rules("Egress").any(|rule| rule.is_for_calls(&consul_ports));
    let consul_is_remote = pod.metadata.namespace != config.consul.namespace;
    let findings = [
        check("Ingress", &own_ports, false, "the sidecar's callers"),
        check("Egress", &consul_ports, consul_is_remote, "the way to Consul"),
        check(
            "Egress",
            &calls.then_some(PUBLIC_PORT).into_iter().collect(),
            false,
            "the way to the upstreams' sidecars",
        ),
    ];
    findings.into_iter().flatten().collect()
}
