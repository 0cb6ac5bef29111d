//! Whether NetworkPolicies let one pod connect to a port of another.

use ipnet::IpNet;
use serde::Deserialize;
use serde_json::Value;

use super::{Direction, NetworkPolicy, Restriction, Rule};
use crate::{
    finding::{Code, Finding},
    kubernetes::{Meta, Pod, PortRef, Protocol, selector::Selector},
    text::quoting::quoted,
};

/// One end of a connection.
#[derive(Clone, Copy)]
pub struct End<'a> {
    pub pod: &'a Pod,
    /// Where this is not known, a selector on the namespace's labels counts as matching.
    pub namespace: Option<&'a Meta>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Peer {
    pod_selector: Option<Selector>,
    namespace_selector: Option<Selector>,
    ip_block: Option<IpBlock>,
}

#[derive(Deserialize)]
struct IpBlock {
    cidr: IpNet,
    #[serde(default)]
    except: Vec<IpNet>,
}

impl Peer {
    /// `own_namespace` is that of the policy.
    fn has(&self, End { pod, namespace }: End<'_>, own_namespace: &str) -> bool {
        if let Some(IpBlock { cidr, except }) = &self.ip_block {
            return pod.addresses().any(|one| cidr.contains(&one) && !except.iter().any(|hole| hole.contains(&one)));
        }
        let has_its_namespace = match &self.namespace_selector {
            Some(selector) => !selector.rules_out_namespace(&pod.metadata.namespace, namespace),
            None => pod.metadata.namespace == own_namespace,
        };
        has_its_namespace && self.pod_selector.as_ref().is_none_or(|selector| selector.matches(&pod.metadata.labels))
    }
}

impl Rule {
    /// A port's name is that of the callee's container, in either direction.
    fn opens_on(&self, callee: &Pod, port: u16) -> bool {
        let mut tcp_ranges = self.ports.iter().filter(|range| range.protocol == Protocol::Tcp);
        self.opens(port)
            || tcp_ranges
                .any(|range| matches!(&range.port, Some(PortRef::Name(name)) if callee.port_named(name) == Some(port)))
    }

    fn has_peer(&self, direction: Direction, other: End<'_>, own_namespace: &str) -> bool {
        let peers = match direction {
            Direction::Ingress => &self.from,
            Direction::Egress => &self.to,
        };
        let has_it = |peer: &Value| Peer::deserialize(peer).is_ok_and(|peer| peer.has(other, own_namespace));
        peers.is_empty() || peers.iter().any(has_it)
    }
}

/// The finding about the first side whose policies shut the connection out.
pub fn denial(caller: End<'_>, callee: End<'_>, port: u16, policies: &[NetworkPolicy]) -> Option<Finding> {
    let policies: Vec<&NetworkPolicy> = policies.iter().collect();
    for (direction, own, other) in [(Direction::Egress, caller, callee), (Direction::Ingress, callee, caller)] {
        let restriction = Restriction::of(own.pod, direction, &policies);
        let Some(first) = restriction.policies.first() else { continue };
        let own_namespace = &own.pod.metadata.namespace;
        if restriction
            .rules()
            .any(|rule| rule.opens_on(callee.pod, port) && rule.has_peer(direction, other, own_namespace))
        {
            continue;
        }
        let message = format!(
            "NetworkPolicy {} does not let {} connect to {} on TCP port {port}, and no other does",
            first.metadata.path(),
            caller.pod.metadata.path(),
            callee.pod.metadata.path()
        );
        return Some(Finding::new(Code::NetworkPolicyDenies, message, rule_for(direction, other.pod, port)));
    }
    None
}

/// A rule for the pods of the same workload as `other`.
fn rule_for(direction: Direction, other: &Pod, port: u16) -> String {
    let mut fix = format!(
        "add to its spec.{}:\n  - {}:\n      - namespaceSelector: {{matchLabels: {{kubernetes.io/metadata.name: {}}}}}",
        direction.rules_field(),
        direction.peers_field(),
        quoted(&other.metadata.namespace)
    );
    let label = ["app.kubernetes.io/name", "app"].into_iter().find_map(|key| Some((key, other.metadata.label(key)?)));
    if let Some((key, value)) = label {
        fix += &format!("\n        podSelector: {{matchLabels: {{{key}: {}}}}}", quoted(value));
    }
    fix += &format!("\n    ports: [{{port: {port}}}]");
    if label.is_none() {
        fix += "\nthat holds for every pod of that namespace; narrow it with a podSelector";
    }
    fix
}
