//! Which sidecars lack their discovery stream, and whether the address book is still needed.

use std::collections::BTreeSet;

use crate::{
    config::{AddressBook, Config},
    contract::injected_pod::DISCOVERY_PORT,
    finding::{Code, Finding},
    kubernetes::Pod,
};

/// More pods than this are counted, and not named.
const MAX_NAMED: usize = 5;

/// `pods` must be all of the cluster's, and `served` the UIDs of those to which any replica serves a stream.
pub fn findings(pods: &[Pod], served: &BTreeSet<String>, has_address_book: bool, config: &Config) -> Vec<Finding> {
    let is_cut_off = |pod: &&Pod| pod.should_have_a_stream() && !served.contains(&pod.metadata.uid);
    let cut_off: Vec<&Pod> = pods.iter().filter(is_cut_off).collect();
    let is_older = |pod: &&Pod| pod.has_moorline_sidecar() && !pod.knows_the_stream() && !pod.has_ended();
    let older: Vec<&Pod> = pods.iter().filter(is_older).collect();

    let mut findings = Vec::new();
    if !cut_off.is_empty() {
        findings.push(cannot_reach_the_stream(&cut_off, has_address_book));
    }
    if !older.is_empty() {
        findings.push(older_than_the_stream(&older));
    }
    if findings.is_empty() && has_address_book && config.connect_inject.address_book == AddressBook::Auto {
        findings.push(address_book_unused());
    }
    findings
}

/// Names the first few pods, and counts the others.
pub fn listed(pods: &[&Pod]) -> String {
    let names: Vec<String> = pods.iter().take(MAX_NAMED).map(|pod| pod.metadata.path()).collect();
    match pods.len() - names.len() {
        0 => names.join(", "),
        more => format!("{}, and {more} more", names.join(", ")),
    }
}

fn cannot_reach_the_stream(pods: &[&Pod], has_address_book: bool) -> Finding {
    let mut message =
        format!("these pods' sidecars have no discovery stream, and read Consul themselves: {}", listed(pods));
    if !has_address_book && pods.iter().any(|pod| pod.is_redirected()) {
        message.push_str("\nthere is no address book, so their first calls to pods and Services are refused");
    }
    let fix = format!(
        "moorline explain POD gives the cause; if it is a NetworkPolicy, add to its spec.egress:\n  \
         - to:\n      - namespaceSelector: {{}}\n        podSelector:\n          \
         matchLabels: {{app.kubernetes.io/name: moorline}}\n    ports:\n      - port: {DISCOVERY_PORT}\n\
         a policy on Moorline's own pods must allow that port in its spec.ingress"
    );
    Finding::new(Code::NoStream, message, fix)
}

fn older_than_the_stream(pods: &[&Pod]) -> Finding {
    let message = format!(
        "these pods' sidecars are older than the discovery stream, and read Consul themselves: {}",
        listed(pods)
    );
    let fix =
        "recreate them, as with kubectl rollout restart; run moorline inject again for a manifest that it has made";
    Finding::new(Code::NoStream, message, fix)
}

fn address_book_unused() -> Finding {
    let message = "every sidecar has its discovery stream, so none reads the address book in Consul's catalog";
    let fix = "remove it with the chart value connectInject.addressBook=false, or keep it as a reserve with true";
    Finding::new(Code::AddressBookUnused, message, fix)
}
