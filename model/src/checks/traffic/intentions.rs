//! ServiceIntentions that allow the calls that were seen, and change nothing else.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Value, json};

use super::Report;
use crate::{
    contract::{
        keys,
        service_name::ServiceName,
        traffic::{Counts, Ends},
    },
    resources::{API_VERSION, Kind, Resource, entry::Entry},
    routing::intentions::{Policy, Source},
    text::json::items,
};

/// A pod that has run for less than a day has not seen a nightly job call it.
pub const YOUNG_SECONDS: u64 = 24 * 60 * 60;
/// kubectl writes this annotation itself.
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

/// A service that has been called.
#[derive(Debug, Default)]
pub struct Destination {
    /// That of one of its pods.
    pub namespace: String,
    /// The callers that were let in, each by its name and its cluster peer.
    callers: BTreeMap<(String, String), Calls>,
}

/// One caller's calls to all the pods of a destination.
#[derive(Debug, Default)]
struct Calls {
    counts: Counts,
    /// Whether a pod has refused the last call that it got.
    is_refused_now: bool,
}

impl Destination {
    /// `name` is that of a caller in the graph.
    pub fn has_let_in(&self, name: &str) -> bool {
        self.callers.keys().any(|(caller, peer)| Source::in_cluster(caller, peer).name() == name)
    }
}

/// What a destination has today.
pub struct Existing<'a> {
    pub resource: Option<&'a Resource>,
    pub entry: Option<&'a Entry>,
    /// This also has the intentions toward `*`.
    pub policy: &'a Policy,
}

/// Only a callee is believed, as a caller could otherwise talk its way into any service.
pub fn destinations(reports: &[Report<'_>]) -> BTreeMap<String, Destination> {
    let mut destinations = BTreeMap::<String, Destination>::new();
    for report in reports {
        for calls in &report.traffic.calls {
            if let Ends::FromService { caller, peer, service } = &calls.ends
                && report.is_service(service)
                && ServiceName::parse(caller).is_ok()
            {
                let destination = destinations.entry(service.clone()).or_default();
                destination.namespace.clone_from(&report.pod.metadata.namespace);
                let all = destination.callers.entry((caller.clone(), peer.clone())).or_default();
                all.counts += calls.total;
                all.is_refused_now |=
                    calls.last_failure.as_ref().is_some_and(|last| last.is_denial && !last.has_passed_since);
            }
        }
    }
    for destination in destinations.values_mut() {
        destination.callers.retain(|_, calls| calls.counts.has_let_any_in());
    }
    destinations.retain(|_, destination| !destination.callers.is_empty());
    destinations
}

fn is_same_source(left: &Value, right: &Value) -> bool {
    ["name", "peer", "samenessGroup"].iter().all(|field| left[field] == right[field])
}

/// The API server sorts a source's fields, which would bury its name.
fn with_name_first(source: &Value) -> Value {
    let mut ordered = json!({"name": source["name"]});
    for (field, value) in source.as_object().into_iter().flatten() {
        ordered[field] = value.clone();
    }
    ordered
}

/// Writes the resources, and notes what their reader must know.
pub struct Proposal {
    pub resources: Vec<Value>,
    pub warnings: Vec<String>,
    /// The `namespace/name` of each ServiceIntentions that exists or has been written.
    taken_names: BTreeSet<String>,
}

impl Proposal {
    pub fn beside(existing: &[Resource]) -> Self {
        let taken_names = existing.iter().map(|resource| resource.metadata.path()).collect();
        Self { resources: Vec::new(), warnings: Vec::new(), taken_names }
    }

    pub fn add(&mut self, name: &str, destination: &Destination, existing: &Existing<'_>) {
        if let Some(resource) = existing.resource.filter(|resource| !resource.is_valid()) {
            return self.warnings.push(format!(
                "{name} is left out, as {} has a mistake; see moorline check --live",
                resource.describe()
            ));
        }
        if let Some(field) = existing.entry.and_then(|entry| entry.other_field.as_ref()) {
            return self
                .warnings
                .push(format!("{name} is left out, as its entry in Consul has {field}, which no resource can keep"));
        }

        let mut sources: Vec<Value> = Vec::new();
        let mut jwt = &Value::Null;
        for spec in
            existing.resource.map(|resource| &resource.spec).into_iter().chain(existing.entry.map(|entry| &entry.spec))
        {
            for source in items(&spec["sources"]) {
                if !sources.iter().any(|earlier| is_same_source(earlier, source)) {
                    sources.push(with_name_first(source));
                }
            }
            if jwt.is_null() {
                jwt = &spec["jwt"];
            }
        }
        let kept = sources.len();
        for ((caller, peer), calls) in &destination.callers {
            let added =
                self.source_for(name, Source::in_cluster(caller, peer), calls, &sources[..kept], existing.policy);
            sources.extend(added);
        }
        if sources.is_empty() {
            return;
        }
        if !jwt.is_null() && sources.len() > kept {
            self.warnings
                .push(format!("{name} has a JWT rule, which from now on also holds for the callers that are added"));
        }

        let mut spec = json!({"destination": {"name": name}, "sources": sources});
        if !jwt.is_null() {
            spec["jwt"] = jwt.clone();
        }
        let metadata = self.metadata(name, destination, existing);
        let kind = Kind::ServiceIntentions.name();
        self.resources.push(json!({"apiVersion": API_VERSION, "kind": kind, "metadata": metadata, "spec": spec}));
    }

    /// Gives `None` for a caller that has a rule already, as an allow would take that rule's place.
    fn source_for(
        &mut self,
        name: &str,
        caller: Source,
        calls: &Calls,
        kept: &[Value],
        policy: &Policy,
    ) -> Option<Value> {
        let mut source = json!({"name": caller.service()});
        if !caller.peer().is_empty() {
            source["peer"] = caller.peer().into();
        }
        let own_rule = kept.iter().find(|other| is_same_source(other, &source));
        if own_rule.is_none() && policy.is_safe_to_allow(&caller) {
            if calls.is_refused_now && policy.admit(&caller).is_err() {
                let caller = caller.name();
                self.warnings.push(format!(
                    "{caller} was let in to {name} earlier, and has been refused since; if that is intended, remove its allow here"
                ));
            }
            source["action"] = "allow".into();
            return Some(source);
        }
        let is_denied = own_rule.map_or(!policy.may_admit(&caller), |rule| rule["action"] == "deny");
        let has_permissions = own_rule.is_none_or(|rule| !rule["permissions"].is_null());
        let caller = caller.name();
        if is_denied {
            self.warnings.push(format!("{caller} has called {name} before an intention denied it; that deny is kept"));
        } else if has_permissions && calls.counts.audited > 0 {
            self.warnings.push(format!(
                "{caller} has made requests to {name} that its permissions do not allow; add those by hand"
            ));
        } else if has_permissions {
            self.warnings.push(format!(
                "{caller} keeps its permissions for {name}; default deny refuses the requests that match none"
            ));
        }
        None
    }

    fn metadata(&mut self, name: &str, destination: &Destination, existing: &Existing<'_>) -> Value {
        let mut annotations = BTreeMap::new();
        let mut metadata = match existing.resource {
            Some(resource) => {
                let meta = &resource.metadata;
                annotations.clone_from(&meta.annotations);
                annotations.remove(LAST_APPLIED);
                let mut metadata = json!({"name": meta.name, "namespace": meta.namespace});
                if !meta.labels.is_empty() {
                    metadata["labels"] = json!(*meta.labels);
                }
                metadata
            }
            None => json!({"name": self.free_name(&destination.namespace, name), "namespace": destination.namespace}),
        };
        let is_written_by_hand = existing.entry.is_some_and(Entry::has_no_writer);
        if is_written_by_hand {
            self.warnings.push(format!(
                "{name} has intentions that were written by hand; its resource takes them over without their meta, and deleting it deletes them too"
            ));
            annotations.insert(keys::ADD_TO_ENTRY.to_owned(), "true".into());
        }
        if !annotations.is_empty() {
            metadata["annotations"] = json!(annotations);
        }
        metadata
    }

    /// A name for a new resource. Kubernetes allows fewer characters than Consul, and another resource may have it.
    fn free_name(&mut self, namespace: &str, service: &str) -> String {
        const LONGEST_STEM: usize = 240;
        let stem: String =
            service.chars().take(LONGEST_STEM).map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).collect();
        let stem = stem.trim_end_matches('-').to_ascii_lowercase();
        let mut name = stem.clone();
        let mut number = 1;
        while !self.taken_names.insert(format!("{namespace}/{name}")) {
            number += 1;
            name = format!("{stem}-{number}");
        }
        name
    }
}
