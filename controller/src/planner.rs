//! The controller's decisions: observations and results in, effects out.

mod catalog;
mod sources;
mod timers;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

pub use catalog::node::{CheckTally, NodeContents, Observation};
use catalog::{Owner, Reconciler};
use moorline_cluster::{Change, View};
use moorline_model::{
    address_index::ForeignEntries,
    checks::layer_seven::Demand,
    config::Config,
    consul::catalog::{ClusterId, Entry, NewerFields},
    finding::{Finding, Verdict},
    kubernetes::{Condition, EndpointSlice, Meta, Namespace, Node, Pod, PodParts, Service, ServiceCidr},
};
pub use sources::assignments::VirtualIpChange;
use sources::{address_index::AddressIndex, catalog_only::CatalogOnlyPods, exports::Exports, pods::Pods};

/// What the sources of entries read of the cluster, beside their own objects.
#[derive(Clone, Copy)]
struct Surroundings<'a> {
    config: &'a Config,
    cluster: &'a ClusterId,
    view: &'a View,
    nodes: &'a BTreeMap<String, Node>,
}

/// The pod or the Service that an effect is about.
#[derive(Clone, Debug, PartialEq)]
pub struct Subject {
    pub kind: &'static str,
    pub namespace: String,
    pub name: String,
    pub uid: String,
}

impl Subject {
    pub(crate) fn of(kind: &'static str, meta: &Meta) -> Self {
        Self { kind, namespace: meta.namespace.clone(), name: meta.name.clone(), uid: meta.uid.clone() }
    }
}

/// I/O that the planner asks for.
#[derive(Clone, Debug)]
pub enum Effect {
    /// Reads a namespace's Services from the API server, past every cache.
    ListServices {
        namespace: String,
    },
    /// Writes conditions into a pod's status. With a `version`, the write fails if the pod has changed since.
    SetConditions {
        pod: Subject,
        version: Option<String>,
        conditions: Vec<Condition>,
    },
    /// Opens the readiness gate of a pod that is registered without a proxy.
    OpenGate {
        pod: Subject,
        gate: Condition,
    },
    /// Gives a pod the annotations with which consul-k8s's CNI plugin lets it be.
    MarkForCniPlugin {
        pod: Subject,
    },
    /// Records an Event. It gives no result, and is not tried again.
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

/// What a watch has seen, or how an effect has gone. A read that has failed gives `None`, and a write to a pod that has
/// failed or was overtaken is not `stored`.
#[derive(Clone, Debug)]
pub enum Input {
    Pod(Box<Change<Pod>>),
    Service(Box<Change<Service>>),
    Node(Box<Change<Node>>),
    Namespace(Box<Change<Namespace>>),
    ServiceRange(Box<Change<ServiceCidr>>),
    Slice(Box<Change<EndpointSlice>>),
    Observed(Observation),
    ForeignEntries(ForeignEntries),
    /// Consul holds an address book of this cluster's, or has held one.
    AddressBookFound,
    Demands {
        kind: &'static str,
        demands: Vec<Demand>,
    },
    ServicesListed {
        namespace: String,
        services: Option<Vec<Service>>,
    },
    ConditionsSet {
        uid: String,
        stored: bool,
    },
    GateOpened {
        uid: String,
        stored: bool,
    },
    MarkedForCniPlugin {
        uid: String,
        stored: bool,
    },
    NodeRead {
        node: String,
        contents: Option<NodeContents>,
    },
    Written {
        node: String,
        write: Write,
        outcome: WriteOutcome,
    },
}

#[derive(Debug, Default)]
pub struct Counts {
    pub verdicts: BTreeMap<Verdict, usize>,
    pub failing_successors: usize,
    pub pending_writes: usize,
    pub oldest_pending: Option<Instant>,
}

pub struct Planner {
    pod_parts: PodParts,
    pods: Pods,
    catalog_only: CatalogOnlyPods,
    exports: Exports,
    address_index: AddressIndex,
    catalog: Reconciler,
}

impl Planner {
    pub fn new(config: Config, cluster: ClusterId) -> Self {
        Self {
            address_index: AddressIndex::default(),
            pod_parts: PodParts::default(),
            pods: Pods::new(config, cluster),
            catalog_only: CatalogOnlyPods::default(),
            exports: Exports::default(),
            catalog: Reconciler::default(),
        }
    }

    pub fn take(&mut self, input: Input, now: Instant) {
        match input {
            Input::Pod(change) => {
                let change = change.map(|pod| self.pod_parts.keep(pod));
                self.address_index.pod_changed(&change);
                self.catalog_only.pod_changed(&change, &self.pods.config);
                self.pods.pod_changed(change);
            }
            Input::Service(change) => {
                let touched = self.pods.service_changed(*change);
                self.address_index.services_changed(&touched);
                self.exports.services_changed(&touched);
            }
            Input::Node(change) => {
                let touched = self.pods.node_changed(*change, &mut self.catalog);
                if !touched.is_empty() && self.is_complete() {
                    self.address_index.nodes_changed();
                    self.catalog_only.revisit_where(|pod| touched.contains(&pod.spec.node_name));
                    self.exports.nodes_changed(&self.pods.view.services);
                }
            }
            Input::Slice(change) => self.exports.slice_changed(*change),
            Input::GateOpened { uid, stored } => self.catalog_only.gate_opened(&uid, stored, now),
            Input::ServiceRange(change) => self.address_index.service_range_changed(*change),
            Input::AddressBookFound => self.address_index.book_found(),
            Input::Demands { kind, demands } => self.pods.demands_changed(kind, demands),
            Input::ForeignEntries(foreign) => {
                self.pods.their_proxies_changed(&foreign.their_proxies);
                self.address_index.foreign_entries_changed(foreign);
            }
            Input::Namespace(change) => {
                if let Change::Put(namespace) = &*change {
                    self.catalog_only.revisit_where(|pod| pod.metadata.namespace == namespace.metadata.name);
                }
                self.pods.namespace_changed(*change);
            }
            Input::ServicesListed { namespace, services } => self.pods.services_listed(&namespace, services, now),
            Input::ConditionsSet { uid, stored } => self.pods.conditions_set(&uid, stored, now),
            Input::MarkedForCniPlugin { uid, stored } => self.pods.marked_for_cni_plugin(&uid, stored, now),
            Input::Observed(observation) => self.catalog.observed(observation, now),
            Input::NodeRead { node, contents } => {
                for owner in self.catalog.node_read(&node, contents, now) {
                    self.revisit(owner);
                }
            }
            Input::Written { node, write, outcome } => {
                if let (Write::Register(entry), WriteOutcome::Rejected(answer)) = (&write, &outcome) {
                    self.pods.entry_rejected(entry, answer);
                }
                if let Some(owner) = self.catalog.written(&node, &write, &outcome, now) {
                    self.revisit(owner);
                }
            }
        }
    }

    /// Plans again for an owner whose entries may now be in Consul, which opens a pod's gate.
    fn revisit(&mut self, owner: Owner) {
        match owner {
            Owner::MeshedPod(uid) => self.pods.revisit(&uid),
            Owner::CatalogOnlyPod(uid) => self.catalog_only.revisit(uid.to_string()),
            Owner::AddressIndex(_) | Owner::Export(_) => {}
        }
    }

    /// What to start now. That is nothing, until every kind of object has been listed whole.
    pub fn plan(&mut self, now: Instant) -> Vec<Effect> {
        let mut effects = Vec::new();
        if !self.is_complete() {
            return effects;
        }
        if self.address_index.is_complete() {
            self.pods.address_index_is_kept();
        }
        // The pods come before the exports, which leave out a pod that has an entry of its own under the same name.
        self.pods.plan(&mut self.catalog, now, &mut effects);
        let Pods { config, cluster, view, nodes, .. } = &self.pods;
        let surroundings = Surroundings { config, cluster, view, nodes };
        self.catalog_only.plan(surroundings, &mut self.catalog, now, &mut effects);
        self.exports.plan(surroundings, &mut self.catalog, &mut effects);
        self.address_index.plan(surroundings, &mut self.catalog);
        self.catalog.plan(now, &|owner| self.pods.entries_of(owner), &mut effects);
        effects
    }

    pub fn keeps_an_address_book(&self) -> bool {
        self.address_index.has_book()
    }

    /// What the plans so far want changed in Consul's table of virtual IPs.
    pub fn take_virtual_ip_changes(&mut self) -> Vec<VirtualIpChange> {
        self.address_index.take_virtual_ip_changes()
    }

    /// When to plan again if no input comes.
    pub fn next_deadline(&self) -> Option<Instant> {
        if !self.is_complete() {
            return None;
        }
        let deadlines = [self.pods.next_deadline(), self.catalog_only.next_deadline(), self.catalog.next_deadline()];
        deadlines.into_iter().flatten().min()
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

    pub fn counts(&self) -> Counts {
        let mut counts = Counts::default();
        self.pods.count(&mut counts);
        self.catalog.count(&mut counts);
        counts
    }
}
