//! Puts the model's rules to an inventory, and finds the lines of what they say.

use std::collections::{BTreeSet, HashMap, HashSet};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    checks::{
        assess::Assessment,
        cross_workload,
        graph::Graph,
        keys,
        layer_seven::{self, Demand},
        network_policy::{self, NetworkPolicy},
    },
    config::Config,
    finding::{Finding, Place, Verdict},
    kubernetes::{Service, ServiceSpec, workload::Workload},
};

use crate::{
    input::Source,
    inventory::{Inventory, Origin, key},
};

/// With more idle Services than this in a namespace, a workload is compared only with the one of its own name.
const MAX_NEAR_MISS_CANDIDATES: usize = 100;
const MAX_SPOTS: usize = 8;

pub struct Located<'a> {
    pub finding: Finding,
    /// Files and lines, the main one first.
    pub spots: Vec<(&'a Source, usize)>,
}

pub struct Judged<'a> {
    pub workload: &'a Workload,
    pub assessment: Assessment,
    pub findings: Vec<Located<'a>>,
}

pub struct Results<'a> {
    pub workloads: Vec<Judged<'a>>,
    /// About the cluster, Namespaces, and Services that select none of the workloads.
    pub loose: Vec<Located<'a>>,
}

impl<'a> Results<'a> {
    pub fn findings(&self) -> impl Iterator<Item = &Located<'a>> {
        self.workloads.iter().flat_map(|judged| &judged.findings).chain(&self.loose)
    }
}

/// With `files_only`, the cluster's own workloads are reported only where the files bear on them.
pub fn all<'a>(inventory: &'a Inventory<'a>, config: &Config, files_only: bool) -> Results<'a> {
    let mut busy = HashSet::new();
    let (mut first_pass, mut members) = (Vec::new(), Vec::new());
    for ((workload, origin), (mut assessment, selecting, member)) in
        inventory.workloads.iter().zip(inventory.assess(config))
    {
        members.push(member);
        assessment.findings.extend(selecting.iter().flat_map(|service| keys::on_service(service, config)));
        busy.extend(selecting.iter().map(|service| service.metadata.path()));
        let is_touched = || {
            selecting.iter().any(|service| inventory.is_from_file(service))
                || workload.pods().any(|pod| !inventory.replaced.selecting(&pod.metadata).is_empty())
        };
        first_pass.push((workload, origin, !files_only || origin.is_some() || is_touched(), assessment));
    }

    let graph = Graph::new(members, inventory.services.iter(), config);
    for (index, (.., assessment)) in first_pass.iter_mut().enumerate() {
        assessment.findings.extend(graph.findings(index));
    }

    let mut idle: Vec<&Service> =
        inventory.services.iter().filter(|service| !busy.contains(&service.metadata.path())).collect();
    idle.sort_by_key(|service| (&service.metadata.namespace, service.name()));
    let surroundings = Surroundings::new(
        inventory,
        &idle,
        first_pass.iter().map(|(workload, .., assessment)| (*workload, assessment)),
    );
    let reported = first_pass.into_iter().filter(|(_, _, is_reported, _)| *is_reported);
    let workloads = reported.map(|(workload, origin, _, mut assessment)| {
        let mut findings = std::mem::take(&mut assessment.findings);
        findings.extend(surroundings.findings(workload, &assessment, config));
        let owner = origin.as_ref().map(|origin| (workload, origin));
        Judged {
            workload,
            assessment,
            findings: findings.into_iter().map(|finding| inventory.locate(finding, owner)).collect(),
        }
    });
    let loose = idle
        .iter()
        .filter(|service| !files_only || inventory.is_from_file(service))
        .flat_map(|service| keys::on_service(service, config));
    let mut namespaces: Vec<_> = inventory.namespaces.values().collect();
    namespaces.retain(|meta| !files_only || inventory.origins.contains_key(&key("Namespace", "", &meta.name)));
    namespaces.sort_by_key(|meta| &meta.name);
    let loose = loose.chain(namespaces.into_iter().flat_map(|meta| keys::on_namespace(meta, config)));
    Results { workloads: workloads.collect(), loose: loose.map(|finding| inventory.locate(finding, None)).collect() }
}

/// What lies around the workloads, indexed so that each finds its own share at once.
#[derive(Default)]
struct Surroundings<'a> {
    /// By namespace, sorted by name.
    idle_services: HashMap<&'a str, Vec<&'a Service>>,
    namespaces_by_name: HashMap<String, BTreeSet<&'a str>>,
    demands: Vec<&'a Demand>,
    /// The policies with `matchLabels`, each standing in the index as a Service with that selector.
    labelled_policies: ServiceIndex,
    other_policies: HashMap<&'a str, Vec<&'a NetworkPolicy>>,
    policies: HashMap<String, &'a NetworkPolicy>,
}

impl<'a> Surroundings<'a> {
    fn new<'b>(
        inventory: &'a Inventory<'a>,
        idle: &[&'a Service],
        judged: impl Iterator<Item = (&'a Workload, &'b Assessment)>,
    ) -> Self {
        let mut this = Self::default();
        for service in idle.iter().filter(|service| !service.is_ignored()) {
            this.idle_services.entry(&service.metadata.namespace).or_default().push(service);
        }
        for (workload, assessment) in judged {
            for name in &assessment.identity {
                this.namespaces_by_name
                    .entry(name.to_ascii_lowercase())
                    .or_default()
                    .insert(&workload.metadata.namespace);
            }
        }
        this.demands = inventory.demands.values().collect();
        for policy in inventory.policies.values() {
            let selector = policy.spec.pod_selector.match_labels.clone();
            if selector.is_empty() {
                this.other_policies.entry(&policy.metadata.namespace).or_default().push(policy);
            } else {
                this.labelled_policies.insert(Service {
                    metadata: policy.metadata.clone(),
                    spec: ServiceSpec { selector, ..ServiceSpec::default() },
                    ..Service::default()
                });
                this.policies.insert(policy.metadata.path(), policy);
            }
        }
        this
    }

    fn findings(&self, workload: &Workload, assessment: &Assessment, config: &Config) -> Vec<Finding> {
        if assessment.verdict == Verdict::NotInjected {
            return Vec::new();
        }
        let (pod, namespace) = (&workload.template, workload.metadata.namespace.as_str());
        let mut idle = self.idle_services.get(namespace).map(Vec::as_slice).unwrap_or_default();
        if idle.len() > MAX_NEAR_MISS_CANDIDATES {
            idle =
                idle.binary_search_by_key(&workload.name(), |service| service.name()).map_or(&[], |at| &idle[at..=at]);
        }
        let lacks_a_service = assessment.verdict == Verdict::NoService;
        let mut findings: Vec<Finding> = idle
            .iter()
            .filter_map(|service| cross_workload::near_miss(workload, service, lacks_a_service))
            .take(3)
            .collect();

        for name in &assessment.identity {
            let users = self.namespaces_by_name.get(&name.to_ascii_lowercase()).into_iter().flatten();
            let others: Vec<&str> = users.copied().filter(|other| *other != namespace).take(5).collect();
            findings.extend((!others.is_empty()).then(|| cross_workload::shared_name(workload, name, &others)));
        }
        if !assessment.has_envoy {
            findings.extend(layer_seven::on_pod(pod, &assessment.identity, self.demands.iter().copied()));
        }

        let labelled = self
            .labelled_policies
            .selecting(&pod.metadata)
            .into_iter()
            .filter_map(|stand_in| self.policies.get(&stand_in.metadata.path()));
        let mut policies: Vec<&NetworkPolicy> =
            labelled.chain(self.other_policies.get(namespace).into_iter().flatten()).copied().collect();
        policies.sort_by_key(|policy| &policy.metadata.name);
        findings.extend(network_policy::shut_out(pod, assessment, &policies, config));
        findings
    }
}

impl<'a> Inventory<'a> {
    fn is_from_file(&self, service: &Service) -> bool {
        self.origins.contains_key(&key("Service", &service.metadata.namespace, service.name()))
    }

    fn locate(&self, finding: Finding, owner: Option<(&Workload, &Origin<'a>)>) -> Located<'a> {
        let in_owner = |pointer: &str| owner.map(|(_, origin)| (origin.source, origin.line(pointer)));
        let spot = |place: &Place| match place {
            Place::Pod(pointer) => in_owner(&format!("{}{pointer}", owner?.0.kind.template())),
            Place::Workload(pointer) => in_owner(pointer),
            Place::Object { kind, namespace, name, pointer } => {
                self.origins.get(&key(kind, namespace, name)).map(|origin| (origin.source, origin.line(pointer)))
            }
        };
        let mut spots: Vec<_> = finding.places.iter().filter_map(spot).take(MAX_SPOTS).collect();
        // An error is the workload's, even where its cause lies in other objects.
        if spots.is_empty() || finding.is_error() && matches!(finding.places[0], Place::Object { .. }) {
            spots.splice(..0, in_owner("/metadata/name"));
        }
        Located { finding, spots }
    }
}
