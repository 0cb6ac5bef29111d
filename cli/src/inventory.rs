//! The objects that `check` and `graph` look at. Of two with one name the later counts, as with `kubectl apply`.

mod selectors;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use moorline_cluster::ServiceIndex;
use moorline_model::{
    checks::{
        accept,
        assess::{self, Assessment},
        graph::Member,
        layer_seven::Demand,
        network_policy::NetworkPolicy,
    },
    config::Config,
    contract::keys,
    finding::Finding,
    identity,
    kubernetes::{
        Backend, Meta, Monitor, MonitorKind, Service,
        workload::{self, Kind, Workload},
    },
    resources::{self, Resource},
};

use self::selectors::SelectorGroups;
use crate::{
    input::{Lines, Object, Source},
    output,
};

/// What tells one object from every other.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    kind: String,
    namespace: String,
    name: String,
}

impl Key {
    pub fn new(kind: &str, namespace: &str, name: &str) -> Self {
        Self { kind: kind.into(), namespace: namespace.into(), name: name.into() }
    }
}

/// Where an object is written.
#[derive(Clone)]
pub struct Origin<'a> {
    pub source: &'a Source,
    lines: Arc<Lines>,
    /// The JSON pointer to the object within its document.
    at: String,
}

/// One line of a file.
#[derive(Clone, Copy)]
pub struct SourceLine<'a> {
    pub source: &'a Source,
    pub number: usize,
}

impl<'a> Origin<'a> {
    fn of(object: &Object<'a>) -> Self {
        Self { source: object.source, lines: object.lines.clone(), at: object.at.clone() }
    }

    /// The line of the object's field at `pointer`.
    pub fn line(&self, pointer: &str) -> SourceLine<'a> {
        SourceLine { source: self.source, number: self.lines.of(&format!("{}{pointer}", self.at)) }
    }
}

pub struct FoundWorkload<'a> {
    pub workload: Workload,
    /// This is `None` for a workload from the cluster.
    pub origin: Option<Origin<'a>>,
}

pub struct FoundResource {
    pub resource: Resource,
    pub is_from_file: bool,
    /// Whether the files have a different one of its name before it.
    pub is_written_twice: bool,
    /// Its place in the order of the input.
    position: usize,
}

/// An Argo Rollout that takes its pod template from another workload.
struct WorkloadRef {
    /// The Rollout's index among the workloads.
    rollout: usize,
    target: Key,
}

/// What the rules say of one workload by itself.
pub struct Assessed<'a> {
    pub assessment: Assessment,
    /// The Services that select any of its pods, sorted by name.
    pub selecting: Vec<&'a Service>,
    /// Its place in the graph of dependencies.
    pub member: Member<'a>,
}

#[derive(Default)]
pub struct Inventory<'a> {
    /// These are in the order of the input.
    pub workloads: Vec<FoundWorkload<'a>>,
    positions: HashMap<Key, usize>,
    references: Vec<WorkloadRef>,
    pub services: ServiceIndex,
    selectors: SelectorGroups,
    /// The cluster's Services that the files change.
    pub replaced: ServiceIndex,
    pub namespaces: HashMap<String, Meta>,
    pub policies: HashMap<Key, NetworkPolicy>,
    pub demands: HashMap<Key, Vec<Demand>>,
    resources: HashMap<Key, FoundResource>,
    /// These are by the path of their Service.
    pub backends: HashMap<String, Vec<Backend>>,
    pub monitors: BTreeMap<Key, Monitor>,
    pub origins: HashMap<Key, Origin<'a>>,
    /// The objects that accept warnings, other than workloads.
    accepting: HashMap<Key, Meta>,
}

impl<'a> Inventory<'a> {
    pub fn add(&mut self, object: &Object<'a>, namespace: &str, is_from_file: bool) -> anyhow::Result<()> {
        let origin = is_from_file.then(|| Origin::of(object));
        if let Some(workload) = object.workload(namespace)? {
            self.add_workload(object, workload, origin);
            return Ok(());
        }
        let mut meta: Meta = object.read("/metadata")?;
        if meta.namespace.is_empty() && object.kind != "Namespace" {
            meta.namespace = namespace.into();
        }
        let key = Key::new(&object.kind, &meta.namespace, &meta.name);
        match meta.annotation(keys::ACCEPT) {
            Some(_) => self.accepting.insert(key.clone(), meta.clone()),
            None => self.accepting.remove(&key),
        };
        match (workload::group(&object.api_version), object.kind.as_str()) {
            ("", "Namespace") => {
                self.namespaces.insert(meta.name.clone(), meta);
            }
            ("", "Service") => {
                let service = Service { metadata: meta, spec: object.read("/spec")?, ..Service::default() };
                if let Some(old) = self.services.insert(service) {
                    self.replaced.insert(old);
                }
            }
            ("networking.k8s.io", "NetworkPolicy") => {
                self.policies.insert(key.clone(), NetworkPolicy { metadata: meta, spec: object.read("/spec")? });
            }
            (resources::GROUP, kind) => {
                let Some(known) = object.resource_kind()? else { return Ok(()) };
                self.demands.insert(key.clone(), Demand::all_of_resource(kind, &meta, &object.value));
                let next = self.resources.len();
                let position = self.resources.get(&key).map_or(next, |earlier| earlier.position);
                let resource = Resource::read(known, meta, &object.value);
                let is_written_twice = self.resources.get(&key).is_some_and(|earlier| {
                    earlier.is_from_file
                        && (&earlier.resource.spec, earlier.resource.key()) != (&resource.spec, resource.key())
                });
                self.resources
                    .insert(key.clone(), FoundResource { resource, position, is_from_file, is_written_twice });
            }
            ("monitoring.coreos.com", kind) => {
                // Its definition is another project's, so one that cannot be read is no error here.
                if let (Some(kind), Ok(spec)) = (MonitorKind::of(kind), object.read("/spec")) {
                    self.monitors.insert(key.clone(), Monitor { kind, metadata: meta, spec });
                }
            }
            (group, kind) if Backend::GROUPS.contains(&group) => {
                for backend in Backend::all_of(kind, &meta, &object.value) {
                    self.backends.entry(backend.service.clone()).or_default().push(backend);
                }
            }
            _ => return Ok(()),
        }
        if let Some(origin) = origin {
            self.origins.insert(key, origin);
        }
        Ok(())
    }

    fn add_workload(&mut self, object: &Object<'a>, workload: Workload, origin: Option<Origin<'a>>) {
        let namespace = &workload.metadata.namespace;
        let next = self.workloads.len();
        let position = match workload.metadata.name.as_str() {
            // Each object with a generated name is a new one.
            "" => next,
            name => *self.positions.entry(Key::new(&object.kind, namespace, name)).or_insert(next),
        };
        let reference = &object.value["spec"]["workloadRef"];
        if workload.kind == Kind::Rollout
            && let Some(kind) = reference["kind"].as_str()
            && let Some(name) = reference["name"].as_str()
        {
            self.references.push(WorkloadRef { rollout: position, target: Key::new(kind, namespace, name) });
        }
        let found = FoundWorkload { workload, origin };
        if position == next {
            self.workloads.push(found);
        } else {
            self.workloads[position] = found;
        }
    }

    /// Assesses all workloads, in their order. A second thread takes the later half.
    pub fn assess_all(&self, config: &Config) -> Vec<Assessed<'_>> {
        let (earlier, later) = self.workloads.split_at(self.workloads.len() / 2);
        std::thread::scope(|scope| {
            let of_later = scope.spawn(|| self.assess_each(later, config));
            let mut assessed = self.assess_each(earlier, config);
            assessed.extend(of_later.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
            assessed
        })
    }

    fn assess_each<'b>(&'b self, workloads: &'b [FoundWorkload<'_>], config: &Config) -> Vec<Assessed<'b>> {
        workloads.iter().map(|found| self.assess(&found.workload, config)).collect()
    }

    pub fn assess<'b>(&'b self, workload: &'b Workload, config: &Config) -> Assessed<'b> {
        let namespace = self.namespaces.get(&workload.metadata.namespace);
        let named = identity::services_named_by(&workload.template);
        let mut selecting: Vec<&Service> = Vec::new();
        let select_and_note = |pod: &Meta| {
            let of_pod = self.selecting(pod, &named);
            selecting.extend(&of_pod);
            of_pod
        };
        let assessment = assess::workload(workload, namespace, select_and_note, config);
        selecting.sort_by_key(|service| service.name());
        selecting.dedup_by_key(|service| service.name());
        let member = Member::new(workload, &assessment.identity, &selecting, config);
        Assessed { assessment, selecting, member }
    }

    /// The Services by which a pod is judged, sorted by name. `named` are those that the pod itself names.
    fn selecting(&self, pod: &Meta, named: &[String]) -> Vec<&Service> {
        let mut by_name = BTreeMap::new();
        for name in self.selectors.selecting(pod, &self.services).iter().chain(named) {
            if let Some(service) = self.services.get(&pod.namespace, name)
                && service.selects(pod)
            {
                by_name.insert(service.name(), service);
            }
        }
        by_name.into_values().collect()
    }

    /// The names of all Services that select one of the workload's pods and are not ignored, however many they are.
    pub fn all_counting_services(&self, workload: &Workload) -> BTreeSet<&str> {
        let selecting = workload.pods().flat_map(|pod| self.services.selecting(&pod.metadata));
        selecting.filter(|service| !service.is_ignored()).map(Service::name).collect()
    }

    /// Call this once every object has been added.
    pub fn finish(&mut self) {
        self.resolve_references();
        self.selectors = SelectorGroups::of(&self.services);
    }

    /// Gives each Rollout with a `workloadRef` its template. The workload that has it may come later in the input.
    fn resolve_references(&mut self) {
        for WorkloadRef { rollout, target } in std::mem::take(&mut self.references) {
            if let Some(&position) = self.positions.get(&target) {
                self.workloads[rollout].workload.template = self.workloads[position].workload.template.clone();
            } else {
                let Key { kind, namespace, name } = target;
                output::note(&format!(
                    "note: a Rollout takes its pods from {kind} {namespace}/{name}, which is not in the input"
                ));
            }
        }
    }

    /// The custom resources, in the order of the input.
    pub fn resources(&self) -> Vec<&FoundResource> {
        let mut resources: Vec<&FoundResource> = self.resources.values().collect();
        resources.sort_by_key(|found| found.position);
        resources
    }

    /// `workload` is the one that the finding is about, if any.
    pub fn accepts(&self, finding: &Finding, workload: Option<&Workload>) -> bool {
        accept::is_accepted(finding, workload, |kind, namespace, name| {
            self.accepting.get(&Key::new(kind, namespace, name))
        })
    }

    pub fn is_from_file(&self, kind: &str, meta: &Meta) -> bool {
        self.origins.contains_key(&Key::new(kind, &meta.namespace, &meta.name))
    }
}
