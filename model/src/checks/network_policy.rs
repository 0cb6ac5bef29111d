//! NetworkPolicies that shut out the mesh.

pub mod call;

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::assess::Assessment;
use crate::{
    config::{Config, LeafSource},
    contract::{
        injected_pod::{DISCOVERY_PORT, PUBLIC_PORT},
        keys,
        scrape::Scrape,
    },
    finding::{Code, Finding, Place},
    kubernetes::{Meta, NamedPorts, Pod, PortRef, Protocol, selector::Selector},
    text::value,
};

/// A rule for DNS, for the discovery stream, or for one of Consul's usual ports, is not there for calls to other pods.
const INFRASTRUCTURE: [u16; 10] = [53, DISCOVERY_PORT, 8300, 8301, 8302, 8500, 8501, 8502, 8503, 8600];
/// Nor is a rule for these ports toward anywhere, which is for the internet or the API server.
const HTTPS: [u16; 2] = [443, 6443];
/// More policies than this in one workload's findings, or more rules in one fix, would fill the screen.
const MAX_LISTED: usize = 8;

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
    /// The peers stay as they are written, as they are mostly compared.
    to: Vec<Value>,
    from: Vec<Value>,
}

fn is_in_the_namespace(peer: &Value) -> bool {
    peer["namespaceSelector"].is_null() && peer["ipBlock"].is_null()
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

    fn rules_field(self) -> &'static str {
        match self {
            Self::Ingress => "ingress",
            Self::Egress => "egress",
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
            // If a range has any of the ports, it has the lowest one from its start on.
            Some(PortRef::Number(first)) => ports.range(first..).next().is_some_and(|&port| range.covers_tcp(port)),
            None => false,
        })
    }

    /// Whether this egress rule is there to let the pod call other pods.
    fn is_for_calls(&self, consul_ports: &BTreeSet<u16>) -> bool {
        let leads_anywhere = self.to.is_empty();
        let leads_to_pods = leads_anywhere || self.to.iter().any(|peer| peer["ipBlock"].is_null());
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
        self.to.is_empty() || !self.to.iter().all(is_in_the_namespace)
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

/// The callers whom ingress rules admit to the sidecar.
#[derive(Default)]
struct Admitted<'a> {
    everyone: bool,
    whole_namespace: bool,
    peers: HashSet<&'a Value>,
}

impl<'a> Admitted<'a> {
    fn add(&mut self, rule: &'a Rule) {
        // A rule that lists the sidecar's port was written for the mesh, so its author's choice of callers is trusted.
        let is_for_the_mesh = !rule.ports.is_empty();
        self.everyone |=
            is_for_the_mesh || rule.from.is_empty() || rule.from.contains(&json!({"namespaceSelector": {}}));
        self.whole_namespace |= rule.from.contains(&json!({"podSelector": {}}));
        self.peers.extend(&rule.from);
    }

    fn has_the_callers_of(&self, rule: &Rule) -> bool {
        let is_admitted =
            |peer: &Value| self.peers.contains(peer) || (self.whole_namespace && is_in_the_namespace(peer));
        self.everyone || (!rule.from.is_empty() && rule.from.iter().all(is_admitted))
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
        let first_shut = *shut.first()?;

        let mut fix = format!("add to its spec.{}:\n  - ports:", self.direction.rules_field());
        for port in &shut {
            fix += &format!("\n      - port: {port}");
        }
        let peers = self.direction.peers_field();
        fix += &format!(
            "\nthat opens it for every pod that the policy selects, {peers} anywhere; narrow it with \"{peers}\""
        );
        Some(self.finding(policy, what, first_shut, fix))
    }

    /// In the mesh, what came to the app's ports `old` comes to the sidecar's ports `new`. Each policy's fix admits the
    /// callers that it admits today. `effect` says what else that opens.
    fn check_moved(
        &self,
        pod: &Pod,
        old: &BTreeSet<u16>,
        new: &BTreeSet<u16>,
        what: &str,
        effect: &str,
    ) -> Vec<Finding> {
        let Some(&first_new) = new.first() else { return Vec::new() };
        let named_ports = pod.named_ports();
        let mut admitted = Admitted::default();
        for rule in self.rules().filter(|rule| new.iter().all(|&port| rule.opens(port))) {
            admitted.add(rule);
        }

        let mut findings = Vec::new();
        for policy in &self.policies {
            let mut outdated = Vec::new();
            for (index, rule) in policy.spec.ingress.iter().enumerate() {
                if rule.lists(old, &named_ports) && !admitted.has_the_callers_of(rule) {
                    outdated.push(format!("spec.ingress[{index}]"));
                }
            }
            if outdated.is_empty() || findings.len() == MAX_LISTED {
                continue;
            }
            if outdated.len() > MAX_LISTED {
                outdated.truncate(MAX_LISTED);
                outdated.push("the other rules like them".into());
            }
            let mut fix = format!("add to the ports of its {}:", outdated.join(" and "));
            for port in new {
                fix += &format!("\n  - port: {port}");
            }
            findings.push(self.finding(policy, what, first_new, format!("{fix}\n{effect}")));
        }
        findings
    }

    fn finding(&self, policy: &NetworkPolicy, what: &str, port: u16, fix: String) -> Finding {
        let message = format!("NetworkPolicy {} shuts out {what}, TCP port {port}", policy.metadata.name);
        let place =
            Place::object("NetworkPolicy", &policy.metadata, &format!("/spec/{}", self.direction.rules_field()));
        Finding::new(Code::NetworkPolicy, message, fix).at([place])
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

    findings.extend(callers_shut_out(pod, assessment, &ingress));
    findings.extend(metrics_shut_out(pod, assessment, &ingress));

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

fn callers_shut_out(pod: &Pod, assessment: &Assessment, ingress: &Restriction<'_>) -> Vec<Finding> {
    let declares_a_port = pod.ports().next().is_some() || pod.metadata.annotation(keys::PORT).is_some();
    if !declares_a_port && assessment.ports.is_empty() {
        return Vec::new();
    }
    let what = "the sidecar's callers";
    let public_ports = (PUBLIC_PORT..).take(assessment.identity.len().max(1)).collect();
    let effect =
        "those callers can then reach the main port of each meshed pod that it selects, where intentions allow it";
    let mut findings = ingress.check_moved(pod, &assessment.ports, &public_ports, what, effect);
    // Where no rule can be extended, the fix is a new one.
    if findings.is_empty() {
        findings.extend(ingress.check(&public_ports, false, what));
    }
    findings
}

fn metrics_shut_out(pod: &Pod, assessment: &Assessment, ingress: &Restriction<'_>) -> Vec<Finding> {
    let Some(Scrape { own, app: Some(app) }) = &assessment.scrape else { return Vec::new() };
    let effect = "that port serves only metrics";
    ingress.check_moved(pod, &[app.port].into(), &[own.port].into(), "the sidecar's metrics", effect)
}
