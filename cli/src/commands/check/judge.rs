//! Puts the model's rules to an inventory, and finds the lines of what they say.

use std::collections::{BTreeSet, HashMap, HashSet};

use moorline_model::{
    checks::{
        assess::Assessment,
        cross_workload,
        graph::Graph,
        keys,
        layer_seven::{self, Demand},
        network_policy::{self, NetworkPolicy},
        resources::Resources,
    },
    config::Config,
    finding::{Finding, Place, Verdict},
    kubernetes::{Meta, Service, workload::Workload},
};

use super::{by_selector::BySelector, callers::Callers};
use crate::inventory::{Assessed, FoundWorkload, Inventory, Key, SourceLine};

/// With more idle Services than this in a namespace, a workload is compared only with the one of its own name.
const MAX_NEAR_MISS_CANDIDATES: usize = 100;
/// The mistakes in a Service's own keys are reported for this many of the workloads that it selects.
const MAX_REPEATS: usize = 3;
/// These three keep one finding, or one kind of finding, from filling the screen.
const MAX_LINES: usize = 8;
const MAX_NEAR_MISSES: usize = 3;
const MAX_OTHER_NAMESPACES: usize = 5;

/// A finding, and the lines of the files that it is about.
pub struct Located<'a> {
    pub finding: Finding,
    /// The main line comes first.
    pub lines: Vec<SourceLine<'a>>,
}

pub struct Judged<'a> {
    pub workload: &'a Workload,
    pub assessment: Assessment,
    pub findings: Vec<Located<'a>>,
}

pub struct Results<'a> {
    pub workloads: Vec<Judged<'a>>,
    /// The findings about the cluster, about Namespaces and custom resources, and about Services that select none of the workloads.
    pub others: Vec<Located<'a>>,
}

impl<'a> Results<'a> {
    pub fn findings(&self) -> impl Iterator<Item = &Located<'a>> {
        self.workloads.iter().flat_map(|judged| &judged.findings).chain(&self.others)
    }
}

/// A workload, with what the rules say of it so far.
struct Draft<'a> {
    found: &'a FoundWorkload<'a>,
    assessment: Assessment,
    selecting: Vec<&'a Service>,
}

/// With `files_only`, the cluster's own objects are reported only where the files bear on them.
pub fn all<'a>(inventory: &'a Inventory<'a>, config: &Config, files_only: bool) -> Results<'a> {
    let drafts = assess_all(inventory, config);
    let idle_services = idle_services(inventory, &drafts);
    let neighbours = Neighbours::new(inventory, &idle_services, &drafts);
    let found_resources = inventory.resources();
    let resources = Resources::new(found_resources.iter().map(|found| &found.resource), config);

    let mut workloads = Vec::new();
    let mut times_reported: HashMap<(&str, &str), usize> = HashMap::new();
    for Draft { found, mut assessment, selecting } in drafts {
        if files_only && !files_bear_on(inventory, found, &selecting) {
            continue;
        }
        let mut findings = std::mem::take(&mut assessment.findings);
        for service in selecting {
            let times = times_reported.entry(namespace_and_name(service)).or_default();
            if *times < MAX_REPEATS {
                *times += 1;
                findings.extend(keys::on_service(service, config));
            }
        }
        findings.extend(neighbours.findings(&found.workload, &assessment, config));
        findings.extend(resources.denied_upstreams(&found.workload.template, &assessment.identity));
        findings.retain(|finding| !inventory.accepts(finding, Some(&found.workload)));
        let findings = findings.into_iter().map(|finding| locate(finding, Some(found), inventory)).collect();
        workloads.push(Judged { workload: &found.workload, assessment, findings });
    }

    let mut others = Vec::new();
    for service in idle_services {
        if !files_only || inventory.is_from_file("Service", &service.metadata) {
            others.extend(keys::on_service(service, config));
        }
    }
    let mut namespaces: Vec<_> = inventory.namespaces.values().collect();
    namespaces.sort_by_key(|namespace| &namespace.name);
    for namespace in namespaces {
        if !files_only || inventory.origins.contains_key(&Key::new("Namespace", "", &namespace.name)) {
            others.extend(keys::on_namespace(namespace, config));
        }
    }
    for found in found_resources {
        if found.is_written_twice {
            others.push(found.resource.written_twice());
        }
        if found.is_from_file {
            others.extend(resources.on_manifest(&found.resource));
        } else if !files_only {
            others.extend(resources.on_applied(&found.resource));
        }
    }
    others.retain(|finding| !inventory.accepts(finding, None));
    Results { workloads, others: others.into_iter().map(|finding| locate(finding, None, inventory)).collect() }
}

/// Judges each workload by itself, by its callers, and by its dependencies.
fn assess_all<'a>(inventory: &'a Inventory<'a>, config: &Config) -> Vec<Draft<'a>> {
    let callers = Callers::new(inventory);
    let mut drafts = Vec::new();
    let mut members = Vec::new();
    for (found, assessed) in inventory.workloads.iter().zip(inventory.assess_all(config)) {
        let Assessed { mut assessment, selecting, member } = assessed;
        if assessment.is_redirected {
            assessment.findings.extend(callers.findings(&found.workload.template, &selecting, config));
        }
        drafts.push(Draft { found, assessment, selecting });
        members.push(member);
    }
    let graph = Graph::new(members, inventory.services.iter(), config);
    for (index, draft) in drafts.iter_mut().enumerate() {
        draft.assessment.findings.extend(graph.findings(index));
    }
    drafts
}

/// The Services by which no workload is judged, sorted by namespace and name.
fn idle_services<'a>(inventory: &'a Inventory<'a>, drafts: &[Draft<'_>]) -> Vec<&'a Service> {
    let selecting = drafts.iter().flat_map(|draft| &draft.selecting);
    let in_use: HashSet<(&str, &str)> = selecting.map(|service| namespace_and_name(service)).collect();
    let mut idle: Vec<&Service> =
        inventory.services.iter().filter(|service| !in_use.contains(&namespace_and_name(service))).collect();
    idle.sort_by_key(|service| namespace_and_name(service));
    idle
}

fn namespace_and_name(service: &Service) -> (&str, &str) {
    (&service.metadata.namespace, service.name())
}

/// Whether the files hold the workload, or a Service that selects it, or one that selected it until now.
fn files_bear_on(inventory: &Inventory<'_>, found: &FoundWorkload<'_>, selecting: &[&Service]) -> bool {
    found.origin.is_some()
        || selecting.iter().any(|service| inventory.is_from_file("Service", &service.metadata))
        || found.workload.pods().any(|pod| !inventory.replaced.selecting(&pod.metadata).is_empty())
}

/// What lies around the workloads, indexed so that each finds its own share at once.
#[derive(Default)]
struct Neighbours<'a> {
    /// For each namespace, its idle Services, sorted by name.
    idle_services: HashMap<&'a str, Vec<&'a Service>>,
    /// For each Consul name, in lower case, the namespaces whose pods hold it.
    namespaces_by_name: HashMap<String, BTreeSet<&'a str>>,
    demands: Vec<&'a Demand>,
    policies: BySelector<'a, NetworkPolicy>,
}

impl<'a> Neighbours<'a> {
    fn new(inventory: &'a Inventory<'a>, idle_services: &[&'a Service], drafts: &[Draft<'a>]) -> Self {
        let mut this = Self { demands: inventory.demands.values().flatten().collect(), ..Self::default() };
        for service in idle_services.iter().filter(|service| !service.is_ignored()) {
            this.idle_services.entry(&service.metadata.namespace).or_default().push(service);
        }
        for draft in drafts {
            let namespace = &draft.found.workload.metadata.namespace;
            for name in &draft.assessment.identity {
                this.namespaces_by_name.entry(name.to_ascii_lowercase()).or_default().insert(namespace);
            }
        }
        for policy in inventory.policies.values() {
            this.policies.insert(&policy.metadata.namespace, &policy.spec.pod_selector, policy);
        }
        this
    }

    fn findings(&self, workload: &Workload, assessment: &Assessment, config: &Config) -> Vec<Finding> {
        if assessment.verdict == Verdict::NotInjected {
            return Vec::new();
        }
        let pod = &workload.template;
        let mut findings = self.near_misses(workload, assessment.verdict == Verdict::NoService);
        findings.extend(assessment.identity.iter().filter_map(|name| self.shared_name(workload, name)));
        if !assessment.has_envoy {
            let sidecar = layer_seven::Sidecar { pod, identity: &assessment.identity, modes: assessment.modes };
            findings.extend(layer_seven::on_pod(&sidecar, self.demands.iter().copied()));
        }
        findings.extend(network_policy::shut_out(
            pod,
            assessment,
            &self.policies_that_may_select(&pod.metadata),
            config,
        ));
        findings
    }

    fn near_misses(&self, workload: &Workload, lacks_a_service: bool) -> Vec<Finding> {
        let Some(idle) = self.idle_services.get(workload.metadata.namespace.as_str()) else { return Vec::new() };
        let mut candidates = idle.as_slice();
        if idle.len() > MAX_NEAR_MISS_CANDIDATES {
            candidates = match idle.binary_search_by_key(&workload.name(), |service| service.name()) {
                Ok(position) => &idle[position..=position],
                Err(_) => &[],
            };
        }
        let findings =
            candidates.iter().filter_map(|service| cross_workload::near_miss(workload, service, lacks_a_service));
        findings.take(MAX_NEAR_MISSES).collect()
    }

    fn shared_name(&self, workload: &Workload, name: &str) -> Option<Finding> {
        let holders = self.namespaces_by_name.get(&name.to_ascii_lowercase())?;
        let others = holders.iter().copied().filter(|other| *other != workload.metadata.namespace);
        let others: Vec<&str> = others.take(MAX_OTHER_NAMESPACES).collect();
        if others.is_empty() { None } else { Some(cross_workload::shared_name(workload, name, &others)) }
    }

    fn policies_that_may_select(&self, pod: &Meta) -> Vec<&'a NetworkPolicy> {
        let mut policies = self.policies.candidates(&pod.namespace, &pod.labels);
        policies.sort_by_key(|policy| &policy.metadata.name);
        policies
    }
}

/// Finds the lines of a finding's places. `owner` is the workload that it is about, if any.
fn locate<'a>(finding: Finding, owner: Option<&FoundWorkload<'a>>, inventory: &Inventory<'a>) -> Located<'a> {
    let in_owner = |pointer: &str| Some(owner?.origin.as_ref()?.line(pointer));
    let line_of = |place: &Place| match place {
        Place::Pod(pointer) => in_owner(&format!("{}{pointer}", owner?.workload.kind.template())),
        Place::Workload(pointer) => in_owner(pointer),
        Place::Object { kind, namespace, name, pointer } => {
            Some(inventory.origins.get(&Key::new(kind, namespace, name))?.line(pointer))
        }
    };
    let mut lines: Vec<SourceLine<'a>> = finding.places.iter().filter_map(line_of).take(MAX_LINES).collect();

    // An error is the workload's, even where its cause lies in other objects.
    let is_caused_elsewhere = finding.is_error() && matches!(finding.places.first(), Some(Place::Object { .. }));
    if (lines.is_empty() || is_caused_elsewhere)
        && let Some(name_line) = in_owner("/metadata/name")
    {
        lines.insert(0, name_line);
    }
    Located { finding, lines }
}
