//! The controller's decisions: observations and results in, tasks out.

mod catalog;
mod sources;
mod timers;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

pub use catalog::node::{CheckTally, NodeContents, Sighting};
use catalog::{Owner, Reconciler};
use moorline_cluster::Change;
use moorline_model::{
    checks::layer_seven::Demand,
    config::Config,
    consul::catalog::{ClusterId, Entry, NewerFields},
    finding::{Finding, Verdict},
    kubernetes::{Condition, EndpointSlice, Meta, Namespace, Node, Pod, PodParts, Service, ServiceCidr},
};
use sources::{address_index::Book, catalog_only::PlainPods, exports::Exports, pods::Pods};
pub use sources::{address_index::Survey, assignments::VirtualIpChange};

/// A namespace and a name.
type Name = (String, String);

fn name_of(service: &Service) -> Name {
    (service.metadata.namespace.clone(), service.name().into())
}

/// An object of the core group.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Subject {
    fn of(kind: &'static str, meta: &Meta) -> Self {
        Self { kind, namespace: meta.namespace.clone(), name: meta.name.clone(), uid: meta.uid.clone() }
    }
}

#[derive(Clone, Debug)]
pub enum Task {
    /// A consistent read.
    ListServices {
        namespace: String,
    },
    /// With a version, only onto that version of the pod.
    SetConditions {
        pod: Subject,
        version: Option<String>,
        conditions: Vec<Condition>,
    },
    /// That of a plain pod.
    OpenGate {
        pod: Subject,
        gate: Condition,
    },
    /// Gives a pod the annotations with which consul-k8s's CNI plugin lets it be.
    MarkForCniPlugin {
        pod: Subject,
    },
    /// An Event. Best effort, with no result.
    Report {
        subject: Subject,
        finding: Finding,
    },
    ReadNode {
        node: String,
    },
    Write {
        node: String,
        write: Write,
    },
}

#[derive(Clone, Debug)]
pub enum Write {
    Register(Arc<Entry>),
    Deregister { id: String },
    RemoveNode,
}

#[derive(Clone, Debug)]
pub enum WriteOutcome {
    /// A registration, with those of the newer fields that Consul took.
    Registered(NewerFields),
    Removed,
    /// Consul refused this very write, in these words.
    Rejected(String),
    /// It may or may not have happened.
    Unknown,
}

/// `None` and `false` are failures.
#[derive(Clone, Debug)]
pub enum Input {
    Pod(Box<Change<Pod>>),
    Service(Box<Change<Service>>),
    Node(Box<Change<Node>>),
    Namespace(Box<Change<Namespace>>),
    ServiceRange(Box<Change<ServiceCidr>>),
    Slice(Box<Change<EndpointSlice>>),
    Saw(Sighting),
    Surveyed(Survey),
    Demands { kind: &'static str, demands: Vec<Demand> },
    ServicesListed { namespace: String, services: Option<Vec<Service>> },
    ConditionsSet { uid: String, stored: bool },
    GateOpened { uid: String, stored: bool },
    MarkedForCniPlugin { uid: String, stored: bool },
    NodeRead { node: String, contents: Option<NodeContents> },
    Written { node: String, write: Write, outcome: WriteOutcome },
}

#[derive(Debug, Default)]
pub struct Census {
    pub verdicts: BTreeMap<Verdict, usize>,
    pub failing_successors: usize,
    pub pending_writes: usize,
    pub oldest_pending: Option<Instant>,
}

pub struct Planner {
    pod_parts: PodParts,
    pods: Pods,
    plain: PlainPods,
    exports: Exports,
    book: Book,
    catalog: Reconciler,
}

impl Planner {
    pub fn new(config: Config, cluster: ClusterId) -> Self {
        Self {
            book: Book::new(&config, cluster.clone()),
            pod_parts: PodParts::default(),
            pods: Pods::new(config, cluster),
            plain: PlainPods::default(),
            exports: Exports::default(),
            catalog: Reconciler::default(),
        }
    }

    pub fn take(&mut self, input: Input, now: Instant) {
        match input {
            Input::Pod(change) => {
                let change = change.map(|pod| self.pod_parts.keep(pod));
                self.book.pod_changed(&change);
                self.plain.pod_changed(&change, &self.pods.config);
                self.pods.pod_changed(change);
            }
            Input::Service(change) => {
                let touched = self.pods.service_changed(*change);
                self.book.services_changed(&touched);
                self.exports.services_changed(&touched);
            }
            Input::Node(change) => {
                let touched = self.pods.node_changed(*change, &mut self.catalog);
                if !touched.is_empty() && self.is_complete() {
                    self.book.nodes_changed();
                    self.plain.revisit_where(|pod| touched.contains(&pod.spec.node_name));
                    self.exports.nodes_changed(&self.pods.view.services);
                }
            }
            Input::Slice(change) => self.exports.slice_changed(*change),
            Input::GateOpened { uid, stored } => self.plain.gate_opened(&uid, stored, now),
            Input::ServiceRange(change) => self.book.service_range_changed(*change),
            Input::Demands { kind, demands } => self.pods.demands_changed(kind, demands),
            Input::Surveyed(survey) => {
                self.pods.neighbours_changed(&survey.neighbours);
                self.book.surveyed(survey);
            }
            Input::Namespace(change) => {
                if let Change::Put(namespace) = &*change {
                    self.plain.revisit_where(|pod| pod.metadata.namespace == namespace.metadata.name);
                }
                self.pods.namespace_changed(*change);
            }
            Input::ServicesListed { namespace, services } => self.pods.services_listed(&namespace, services, now),
            Input::ConditionsSet { uid, stored } => self.pods.conditions_set(&uid, stored, now),
            Input::MarkedForCniPlugin { uid, stored } => self.pods.marked_for_cni_plugin(&uid, stored, now),
            Input::Saw(sighting) => self.catalog.saw(sighting, now),
            Input::NodeRead { node, contents } => {
                self.catalog.node_read(&node, contents, now).into_iter().for_each(|owner| self.revisit(owner));
            }
            Input::Written { node, write, outcome } => {
                if let (Write::Register(entry), WriteOutcome::Rejected(answer)) = (&write, &outcome) {
                    self.pods.entry_rejected(entry, answer);
                }
                self.catalog.written(&node, &write, &outcome, now).into_iter().for_each(|owner| self.revisit(owner));
            }
        }
    }

    /// For an owner whose entries may now be in Consul, which opens a pod's gate.
    fn revisit(&mut self, owner: Owner) {
        match owner {
            Owner::MeshedPod(uid) => self.pods.revisit(&uid),
            Owner::PlainPod(uid) => self.plain.revisit(uid.to_string()),
            Owner::Book(_) | Owner::Export(_) => {}
        }
    }

    /// What to start now. Nothing, until every kind of object has been listed whole.
    pub fn plan(&mut self, now: Instant) -> Vec<Task> {
        let mut tasks = Vec::new();
        if self.is_complete() {
            if self.book.is_complete() {
                self.pods.book_is_kept();
            }
            self.pods.plan(&mut self.catalog, now, &mut tasks);
            let Pods { config, cluster, view, nodes, .. } = &self.pods;
            tasks.extend(self.plain.plan((config, cluster), view, nodes, &mut self.catalog, now));
            tasks.extend(self.exports.plan((config, cluster), &view.services, nodes, &mut self.catalog));
            self.book.plan(&view.services, nodes, &mut self.catalog);
            self.catalog.plan(now, &|owner| self.pods.entries_of(owner), &mut tasks);
        }
        tasks
    }

    /// What the plans so far want changed in Consul's table of virtual IPs.
    pub fn take_virtual_ip_changes(&mut self) -> Vec<VirtualIpChange> {
        self.book.take_virtual_ip_changes()
    }

    /// When to plan again if no input comes.
    pub fn next_deadline(&self) -> Option<Instant> {
        [self.pods.next_deadline(), self.plain.next_deadline(), self.catalog.next_deadline()]
            .into_iter()
            .flatten()
            .min()
            .filter(|_| self.is_complete())
    }

    pub fn is_complete(&self) -> bool {
        self.pods.is_complete()
    }

    /// Whether writes wait for room.
    pub fn is_saturated(&self) -> bool {
        self.catalog.is_saturated()
    }

    pub fn running_pods(&self) -> impl Iterator<Item = &str> {
        self.pods.running()
    }

    pub fn census(&self) -> Census {
        let mut census = Census::default();
        self.pods.count(&mut census);
        self.catalog.count(&mut census);
        census
    }
}
