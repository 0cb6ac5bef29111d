//! NetworkPolicies that shut out the mesh.

use std::collections::BTreeSet;

use serde::{Deserialize, de::IgnoredAny};
use serde_json::{Value, json};

use super::assess::Assessment;
use crate::{
    annotations::prometheus,
    config::{Config, LeafSource},
    contract::{
        injected_pod::{DISCOVERY_PORT, PUBLIC_PORT},
        keys,
    },
    finding::{Code, Finding, Place},
    kubernetes::{Meta, NamedPorts, Pod, PortRef, Protocol, selector::Selector},
    text::value,
};

/// A rule for DNS, for the discovery stream, or for one of Consul's usual ports, is not there for calls to other pods.
const INFRASTRUCTURE: [u16; 10] = [53, DISCOVERY_PORT, 8300, 8301, 8302, 8500, 8501, 8502, 8503, 8600];
/// Nor is a rule for these ports toward anywhere, which is for the internet or the API server.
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
    /// These stay as they are written, as a fix repeats them.
    from: Vec<Value>,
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

#[derive(Clone, Copy)]
enum Direction {
    Ingress,
    Egress,
}

impl Direction {
    fn policy_type(self) -> &'static str {
        match self {
            Self::Ingress => "Ingress",
            Self::Egress => "Egress",
        }
    }

    /// The field of a rule that has its peers.
    fn peers_field(self) -> &'static str {
        match self {
            Self::Ingress => "from",
            Self::Egress => "to",
        }
    }
}

impl PortRange {
    fn covers_tcp(&self, port: u16) -> bool {
        let is_in_range = match self.port {
            None => true,
            Some(PortRef::Number(first)) => (first..=self.end_port.unwrap_or(first)).contains(&port),
            Some(PortRef::Name(_)) => false,
        };
        self.protocol == Protocol::Tcp && is_in_range
    }
}

impl Rule {
    fn opens(&self, port: u16) -> bool {
        self.ports.is_empty() || self.ports.iter().any(|range| range.covers_tcp(port))
    }

    /// Whether this ingress rule lists one of `ports`, by its number or by its name.
    fn lists(&self, ports: &BTreeSet<u16>, named_ports: &NamedPorts<'_>) -> bool {
        self.ports.iter().any(|range| match &range.port {
            Some(PortRef::Name(name)) => named_ports.get(name).is_some_and(|port| ports.contains(&port)),
            _ => ports.iter().any(|&port| range.covers_tcp(port)),
        })
    }

    /// Whether this ingress rule may be meant for the callers of `other` too. Selectors are not compared, so one that has
    /// ports, and was therefore written for the mesh, is trusted.
    fn may_stand_in_for(&self, other: &Rule) -> bool {
        let is_wide = |peer: &Value| *peer == json!({"podSelector": {}}) || *peer == json!({"namespaceSelector": {}});
        let has_the_same_peers = !other.from.is_empty() && other.from.iter().all(|peer| self.from.contains(peer));
        !self.ports.is_empty() || self.from.is_empty() || self.from.iter().any(is_wide) || has_the_same_peers
    }

    /// Whether this egress rule is there to let the pod call other pods.
    fn is_for_calls(&self, consul_ports: &BTreeSet<u16>) -> bool {
        let leads_anywhere = self.to.is_empty();
        let leads_to_pods = leads_anywhere || self.to.iter().any(|peer| peer.ip_block.is_none());
        let is_for_an_app = |range: &PortRange| match range.port {
            Some(PortRef::Number(port)) => {
                let is_for_the_internet = leads_anywhere && HTTPS.contains(&port);
                !consul_ports.contains(&port) && !INFRASTRUCTURE.contains(&port) && !is_for_the_internet
            }
            _ => true,
        };
        leads_to_pods && self.ports.iter().any(|range| range.protocol == Protocol::Tcp && is_for_an_app(range))
    }

    fn leaves_namespace(&self) -> bool {
        self.to.is_empty() || self.to.iter().any(|peer| peer.namespace_selector.is_some() || peer.ip_block.is_some())
    }
}

impl Spec {
    fn restricts(&self, direction: Direction) -> bool {
        if !self.policy_types.is_empty() {
            return self.policy_types.iter().any(|listed| listed == direction.policy_type());
        }
        // These are the API server's defaults for `policyTypes`.
        match direction {
            Direction::Ingress => true,
            Direction::Egress => !self.egress.is_empty(),
        }
    }

    fn rules(&self, direction: Direction) -> &[Rule] {
        match direction {
            Direction::Ingress => &self.ingress,
            Direction::Egress => &self.egress,
        }
    }
}

/// The policies that restrict one pod in one direction.
struct Restriction<'a> {
    direction: Direction,
    policies: Vec<&'a NetworkPolicy>,
}

impl<'a> Restriction<'a> {
    fn of(pod: &Pod, direction: Direction, candidates: &[&'a NetworkPolicy]) -> Self {
        let applies = |policy: &&NetworkPolicy| {
            policy.metadata.namespace == pod.metadata.namespace
                && policy.spec.pod_selector.matches(&pod.metadata.labels)
                && policy.spec.restricts(direction)
        };
        Self { direction, policies: candidates.iter().copied().filter(applies).collect() }
    }

    fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.policies.iter().flat_map(|policy| policy.spec.rules(self.direction))
    }

    /// Policies add up, so a port is shut only when none of them opens it. `what` says what the ports are for.
    fn check(&self, ports: &BTreeSet<u16>, must_leave_namespace: bool, what: &str) -> Option<Finding> {
        let policy = self.policies.first()?;
        let is_open =
            |port| self.rules().any(|rule| rule.opens(port) && (!must_leave_namespace || rule.leaves_namespace()));
        let shut: Vec<u16> = ports.iter().copied().filter(|port| !is_open(*port)).collect();
        let peers = self.direction.peers_field();
        let effect =
            format!("that opens it for every pod that the policy selects, {peers} anywhere; narrow it with {peers}");
        self.finding(policy, &shut, &[], what, &effect)
    }

    /// In the mesh, what came to the app's ports `old` comes to the sidecar's ports `new`. The fix admits the same callers.
    fn check_moved(&self, pod: &Pod, old: &BTreeSet<u16>, new: &BTreeSet<u16>, what: &str) -> Option<Finding> {
        let named_ports = pod.named_ports();
        let opening_all: Vec<&Rule> = self.rules().filter(|rule| new.iter().all(|&port| rule.opens(port))).collect();
        let is_outdated = |rule: &&Rule| {
            rule.lists(old, &named_ports) && !opening_all.iter().any(|opening| opening.may_stand_in_for(rule))
        };
        let policy = self.policies.iter().find(|policy| policy.spec.ingress.iter().any(|rule| is_outdated(&rule)))?;
        let outdated: Vec<&Rule> = self.rules().filter(is_outdated).collect();

        let mut peers: Vec<&Value> = Vec::new();
        if outdated.iter().all(|rule| !rule.from.is_empty()) {
            peers.extend(outdated.iter().flat_map(|rule| &rule.from));
        }
        let effect = if new.contains(&PUBLIC_PORT) {
            "meshed callers that this admits can then reach all of the pod's ports, where intentions allow it"
        } else {
            "that port serves only metrics"
        };
        self.finding(policy, &Vec::from_iter(new.iter().copied()), &peers, what, effect)
    }

    /// Gives `None` if no port is `shut`. `effect` says what else the fix opens.
    fn finding(
        &self,
        policy: &NetworkPolicy,
        shut: &[u16],
        peers: &[&Value],
        what: &str,
        effect: &str,
    ) -> Option<Finding> {
        let message = format!("NetworkPolicy {} shuts out {what}, TCP port {}", policy.metadata.name, shut.first()?);
        let field = self.direction.policy_type().to_ascii_lowercase();
        let mut fix = format!("add to its spec.{field}:\n  - ports:");
        for port in shut {
            fix += &format!("\n      - port: {port}");
        }
        if !peers.is_empty() {
            fix += &format!("\n    {}: {}", self.direction.peers_field(), json!(peers));
        }
        fix += &format!("\n{effect}");
        let place = Place::object("NetworkPolicy", &policy.metadata, &format!("/spec/{field}"));
        Some(Finding::new(Code::NetworkPolicy, message, fix).at([place]))
    }
}

fn port_of(url: &str) -> u16 {
    if let Some((_, port)) = url.trim_end_matches('/').rsplit_once(':')
        && let Ok(port) = port.parse()
    {
        return port;
    }
    if url.starts_with("https") { 443 } else { 80 }
}

fn consul_ports(config: &Config, has_envoy: bool) -> BTreeSet<u16> {
    let mut ports: BTreeSet<u16> = value::list(&config.consul.address).map(port_of).collect();
    if has_envoy || config.consul.leaf_source != LeafSource::Http {
        ports.insert(config.consul.grpc_port);
    }
    ports
}

/// Warns where those of `candidates` that select the pod shut a port that the mesh needs.
pub fn shut_out(pod: &Pod, assessment: &Assessment, candidates: &[&NetworkPolicy], config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if candidates.is_empty() {
        return findings;
    }
    let ingress = Restriction::of(pod, Direction::Ingress, candidates);
    let egress = Restriction::of(pod, Direction::Egress, candidates);

    let has_a_port = pod.ports().next().is_some() || pod.metadata.annotation(keys::PORT).is_some();
    if has_a_port || !assessment.ports.is_empty() {
        let what = "the sidecar's callers";
        let public_ports = (PUBLIC_PORT..).take(assessment.identity.len().max(1)).collect();
        let for_the_same_callers = ingress.check_moved(pod, &assessment.ports, &public_ports, what);
        findings.extend(for_the_same_callers.or_else(|| ingress.check(&public_ports, false, what)));
    }
    if let Some(scrape_port) = assessment.scrape_port
        && let Some(stated) = prometheus::location(pod)
    {
        findings.extend(ingress.check_moved(
            pod,
            &[stated.port].into(),
            &[scrape_port].into(),
            "the sidecar's metrics",
        ));
    }

    let consul_ports = consul_ports(config, assessment.has_envoy);
    let consul_is_elsewhere = pod.metadata.namespace != config.consul.namespace;
    findings.extend(egress.check(&consul_ports, consul_is_elsewhere, "the way to Consul"));
    let lists_upstreams = pod.metadata.annotation(keys::UPSTREAMS).is_some();
    let calls_transparently = assessment.is_redirected && egress.rules().any(|rule| rule.is_for_calls(&consul_ports));
    if lists_upstreams || calls_transparently {
        findings.extend(egress.check(&[PUBLIC_PORT].into(), false, "the way to the upstreams' sidecars"));
    }

    // Without the stream, a redirected pod cannot tell what stands behind the addresses that it may call.
    let may_call_pods =
        calls_transparently || (assessment.is_redirected && egress.rules().any(|rule| rule.ports.is_empty()));
    if may_call_pods && !assessment.has_envoy {
        findings.extend(egress.check(&[DISCOVERY_PORT].into(), true, "the way to Moorline's discovery stream"));
    }
    findings
}
