//! Takes each injected pod from its address to its identity, its entries and its readiness gate.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use moorline_cluster::{Change, ServiceIndex, View};
use moorline_model::{
    address_index::{ConsulK8sProxy, cluster_ip},
    annotations::consul_cni,
    annotations::settings::Modes,
    checks::{
        layer_seven::{self, Demand},
        mismatch,
    },
    config::Config,
    consul::catalog::{ClusterId, Entry, meta},
    contract::{keys, service_name::BLOCKED_SERVICE},
    finding::{Code, Finding, Verdict},
    identity::Identity,
    kubernetes::{Condition, Namespace, Node, Pod, Service},
    registration::{
        mesh::Placement,
        pod_state::{self, DesiredPodState},
    },
};

use super::cluster_ip_names::{ClusterIpName, ClusterIpNames};
use crate::planner::{
    Counts, Effect, Subject,
    catalog::{Owner, Reconciler},
    timers::{AFTER_OUTAGE, Retry, Timers, digest},
};

pub(crate) struct Pods {
    pub config: Config,
    pub cluster: ClusterId,
    pub view: View,
    pub nodes: BTreeMap<String, Node>,
    /// The pods that concern us, by UID.
    pods: BTreeMap<String, Tracked>,
    has_pods: bool,
    has_nodes: bool,
    /// Until this is so, no redirected pod starts, because callers could take its address for one outside the mesh.
    has_address_index: bool,
    /// The fresh reads of Services that are under way or due, by namespace.
    reads: BTreeMap<String, ServicesRead>,
    /// The config entries that need Envoy, by their kind.
    demands: BTreeMap<&'static str, Vec<Demand>>,
    cluster_ip_names: ClusterIpNames,
    dirty: BTreeSet<String>,
    timers: Timers,
}

#[derive(Default)]
struct Tracked {
    pod: Arc<Pod>,
    /// The identity that is recorded in the pod, whether or not our watch shows that yet.
    identity: Option<Identity>,
    /// The gate as we last stored it, until our watch shows that.
    gate: Option<Box<Condition>>,
    /// The namespace's Services as they were read for this pod. They are used once.
    fresh: Option<Arc<ServiceIndex>>,
    /// The write to the pod's status that is under way.
    patching: Option<Box<StatusPatch>>,
    retry: Retry,
    verdict: Option<Verdict>,
    reported: Option<Code>,
    /// The digests of what was reported as needing Envoy.
    reported_demands: Vec<u64>,
    /// The cluster IP and the name as which this pod is counted in `Pods::cluster_ip_names`.
    cluster_ip_name: Option<ClusterIpName>,
    rejection: Option<Box<Rejection>>,
    /// Whether the annotations for the CNI plugin are on their way, or stored.
    is_marked_for_cni_plugin: bool,
}

/// The pods, by UID, that need a namespace's Services read afresh before they get an identity.
#[derive(Default)]
struct ServicesRead {
    /// Their addresses were known when the read under way began, so its answer holds for them.
    served: BTreeSet<String>,
    /// These came later, and need the next read.
    waiting: BTreeSet<String>,
}

impl ServicesRead {
    fn ask_for(&mut self, uid: &str) {
        if !self.served.contains(uid) {
            self.waiting.insert(uid.into());
        }
    }
}

struct StatusPatch {
    identity: Option<Identity>,
    gate: Condition,
}

/// An entry of the pod's that Consul would not take.
struct Rejection {
    id: String,
    finding: Finding,
}

impl Pods {
    pub fn new(config: Config, cluster: ClusterId) -> Self {
        Self {
            config,
            cluster,
            view: View::default(),
            nodes: BTreeMap::new(),
            pods: BTreeMap::new(),
            has_pods: false,
            has_nodes: false,
            has_address_index: false,
            reads: BTreeMap::new(),
            demands: BTreeMap::new(),
            cluster_ip_names: ClusterIpNames::default(),
            dirty: BTreeSet::new(),
            timers: Timers::default(),
        }
    }

    pub fn is_complete(&self) -> bool {
        self.has_pods && self.has_nodes && self.view.is_complete()
    }

    /// Plans again for a pod whose entries may now be in Consul. That matters only to a closed gate, or after a rejection.
    pub fn revisit(&mut self, uid: &str) {
        let Some(tracked) = self.pods.get(uid) else { return };
        if !tracked.pod.has_true_condition(keys::REGISTERED) || tracked.rejection.is_some() {
            self.dirty.insert(uid.into());
        }
    }

    pub fn entry_rejected(&mut self, entry: &Entry, answer: &str) {
        let Some(uid) = entry.instance.meta(meta::POD_UID) else { return };
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        if tracked.rejection.is_none() && entry.instance.service != BLOCKED_SERVICE {
            let finding = mismatch::registration_rejected(answer);
            tracked.rejection = Some(Rejection { id: entry.instance.id.clone(), finding }.into());
            self.dirty.insert(uid.into());
        }
    }

    /// Forgets a rejection once Consul has taken that entry, or the pod no longer wants it.
    fn review_rejection(&mut self, uid: &str, catalog: &Reconciler) {
        let Some(tracked) = self.pods.get(uid) else { return };
        let Some(rejection) = &tracked.rejection else { return };
        let entries = self.desired_state(tracked, &self.view.services).entries;
        let still_stands = entries.iter().any(|entry| entry.instance.id == rejection.id && !catalog.holds(entry));
        if !still_stands && let Some(tracked) = self.pods.get_mut(uid) {
            tracked.rejection = None;
        }
    }

    /// Makes the entries of a pod with an identity again, as its last plan wanted them.
    pub fn entries_of(&self, owner: &Owner) -> Vec<Entry> {
        let Owner::MeshedPod(uid) = owner else { return Vec::new() };
        let Some(tracked) = self.pods.get(&**uid) else { return Vec::new() };
        let mut entries = self.desired_state(tracked, &self.view.services).entries;
        self.remove_shared_tagged_address(tracked, &mut entries);
        entries
    }

    /// Counts the cluster IP with which the pod's entries are tagged.
    fn count_cluster_ip_name(&mut self, uid: &str, entries: &[Entry]) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        let wanted = cluster_ip::tagged_on(entries);
        if tracked.cluster_ip_name.as_ref().map(ClusterIpName::as_tagged) == wanted {
            return;
        }
        if let Some(former) = tracked.cluster_ip_name.take() {
            self.cluster_ip_names.remove(&former);
        }
        tracked.cluster_ip_name = wanted.map(|tagged| self.cluster_ip_names.add(tagged));
    }

    fn remove_shared_tagged_address(&self, tracked: &Tracked, entries: &mut [Entry]) {
        if let Some(tagged) = cluster_ip::tagged_on(entries)
            && self.cluster_ip_names.is_shared(tagged, &tracked.pod.metadata.namespace)
        {
            cluster_ip::remove_tagged_address(entries);
        }
    }

    pub fn their_proxies_changed(&mut self, their_proxies: &[ConsulK8sProxy]) {
        self.cluster_ip_names.set_theirs(their_proxies);
    }

    fn forget(&mut self, uid: &str) {
        let Some(tracked) = self.pods.remove(uid) else { return };
        if let Some(counted) = &tracked.cluster_ip_name {
            self.cluster_ip_names.remove(counted);
        }
        self.dirty.insert(uid.into());
    }

    fn desired_state(
        &self,
        Tracked { pod, identity, rejection, .. }: &Tracked,
        services: &ServiceIndex,
    ) -> DesiredPodState {
        let placement = Placement { cluster: &self.cluster, node: self.nodes.get(&pod.spec.node_name) };
        let namespace = self.view.namespaces.get(&pod.metadata.namespace);
        let selecting = services.selecting(&pod.metadata);
        let mut desired_state =
            DesiredPodState::of(pod, identity.as_ref(), namespace, &selecting, placement, &self.config);
        if let Some(rejection) = rejection
            && desired_state.entries.iter().any(|entry| entry.instance.id == rejection.id)
        {
            desired_state.add_rejection(pod, &rejection.finding, &self.cluster);
        }
        desired_state
    }

    fn revisit_where(&mut self, is_affected: impl Fn(&Pod) -> bool) {
        // Before the first plan every pod is dirty anyway.
        if self.dirty.len() < self.pods.len() || self.is_complete() {
            for (uid, tracked) in &self.pods {
                if is_affected(&tracked.pod) {
                    self.dirty.insert(uid.clone());
                }
            }
        }
    }

    pub fn marked_for_cni_plugin(&mut self, uid: &str, stored: bool, now: Instant) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        if !stored {
            tracked.is_marked_for_cni_plugin = false;
            self.timers.set(uid, tracked.retry.failed(uid, AFTER_OUTAGE, now));
        }
    }

    /// The webhook marks a pod when it knows of the plugin. One that is older than the plugin needs the marks too, for
    /// the day when its sandbox is made again.
    fn mark_for_cni_plugin(&mut self, uid: &str, now: Instant, effects: &mut Vec<Effect>) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        let has_plugin = self.view.cni_installers.exist() || consul_cni::has_begun(&tracked.pod);
        let is_due = has_plugin && consul_cni::would_refuse(&tracked.pod);
        if is_due && !tracked.is_marked_for_cni_plugin && !tracked.retry.is_waiting(now) {
            tracked.is_marked_for_cni_plugin = true;
            effects.push(Effect::MarkForCniPlugin { pod: Subject::of("Pod", &tracked.pod.metadata) });
        }
    }

    pub fn pod_changed(&mut self, change: Change<Arc<Pod>>) {
        let had_cni_plugin = self.view.cni_installers.exist();
        self.view.cni_installers.apply(&change);
        if !had_cni_plugin && self.view.cni_installers.exist() {
            self.revisit_where(consul_cni::would_refuse);
        }
        match change {
            Change::Put(pod) if pod_state::concerns_us(&pod, &self.config, &self.cluster) => {
                self.dirty.insert(pod.metadata.uid.clone());
                let tracked = self.pods.entry(pod.metadata.uid.clone()).or_default();
                tracked.identity = Identity::recorded(&pod).or(tracked.identity.take());
                if pod.condition(keys::REGISTERED) == tracked.gate.as_deref() {
                    tracked.gate = None;
                }
                tracked.pod = pod;
            }
            Change::Put(pod) | Change::Gone(pod) => self.forget(&pod.metadata.uid),
            Change::Listed(uids) => {
                self.has_pods = true;
                let gone: Vec<String> = self.pods.keys().filter(|uid| !uids.contains(*uid)).cloned().collect();
                for uid in gone {
                    self.forget(&uid);
                }
            }
        }
    }

    /// Gives the Services that it touched, as they were and as they are.
    pub fn service_changed(&mut self, change: Change<Service>) -> Vec<Service> {
        let touched = self.view.apply_service(change);
        self.revisit_where(|pod| touched.iter().any(|service| service.selects(&pod.metadata)));
        touched
    }

    pub fn address_index_is_kept(&mut self) {
        if !self.has_address_index {
            self.has_address_index = true;
            self.revisit_where(|pod| Identity::recorded(pod).is_none());
        }
    }

    pub fn demands_changed(&mut self, kind: &'static str, demands: Vec<Demand>) {
        self.demands.insert(kind, demands);
        self.revisit_where(Pod::has_moorline_sidecar);
    }

    pub fn namespace_changed(&mut self, change: Change<Namespace>) {
        match &change {
            Change::Put(one) | Change::Gone(one) => {
                self.revisit_where(|pod| pod.metadata.namespace == one.metadata.name)
            }
            Change::Listed(_) => self.revisit_where(|_| true),
        }
        self.view.apply_namespace(change);
    }

    /// Gives the names of the nodes that changed in what the rules read.
    pub fn node_changed(&mut self, change: Change<Node>, catalog: &mut Reconciler) -> Vec<String> {
        let mut touched = Vec::new();
        match change {
            Change::Put(node) => {
                let name = node.metadata.name.clone();
                if !self.nodes.get(&name).is_some_and(|old| old.is_like(&node)) {
                    touched.push(name.clone());
                }
                self.nodes.insert(name, node);
            }
            Change::Gone(node) => {
                if self.nodes.remove(&node.metadata.name).is_some() {
                    touched.push(node.metadata.name);
                }
            }
            Change::Listed(uids) => {
                self.has_nodes = true;
                for (name, _) in self.nodes.extract_if(.., |_, node| !uids.contains(&node.metadata.uid)) {
                    touched.push(name);
                }
            }
        }
        for name in &touched {
            catalog.keep_node(self.cluster.node_name(name), self.nodes.contains_key(name));
            self.revisit_where(|pod| pod.spec.node_name == *name);
        }
        touched
    }

    /// `services` is `None` if the read has failed.
    pub fn services_listed(&mut self, namespace: &str, services: Option<Vec<Service>>, now: Instant) {
        let Some(read) = self.reads.get_mut(namespace) else { return };
        let index = services.map(|services| Arc::new(ServiceIndex::from_iter(services)));
        for uid in std::mem::take(&mut read.served) {
            let Some(tracked) = self.pods.get_mut(&uid) else { continue };
            tracked.fresh.clone_from(&index);
            if index.is_none() {
                self.timers.set(&uid, tracked.retry.failed(&uid, AFTER_OUTAGE, now));
            }
            self.dirty.insert(uid);
        }
    }

    pub fn conditions_set(&mut self, uid: &str, stored: bool, now: Instant) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        match tracked.patching.take() {
            Some(patch) if stored => {
                if tracked.identity.is_none() {
                    tracked.identity = patch.identity;
                }
                tracked.gate = Some(Box::new(patch.gate));
                tracked.retry = Retry::default();
            }
            _ => self.timers.set(uid, tracked.retry.failed(uid, AFTER_OUTAGE, now)),
        }
        self.dirty.insert(uid.into());
    }

    pub fn plan(&mut self, catalog: &mut Reconciler, now: Instant, effects: &mut Vec<Effect>) {
        self.dirty.extend(self.timers.due(now));
        for uid in std::mem::take(&mut self.dirty) {
            self.plan_pod(&uid, catalog, now, effects);
        }
        // A name that has joined or left a cluster IP decides whether every other pod behind it is tagged with it.
        let changed: BTreeSet<_> = self.cluster_ip_names.take_changed().into_iter().collect();
        if !changed.is_empty() {
            let is_affected = |tracked: &Tracked| {
                tracked.cluster_ip_name.as_ref().is_some_and(|counted| changed.contains(&counted.address))
            };
            let affected = self.pods.iter().filter(|(_, tracked)| is_affected(tracked));
            for uid in affected.map(|(uid, _)| uid.clone()).collect::<Vec<_>>() {
                self.plan_pod(&uid, catalog, now, effects);
            }
        }
        self.start_reads(effects);
    }

    /// A namespace has one read under way at a time, which serves all the pods that waited for it.
    fn start_reads(&mut self, effects: &mut Vec<Effect>) {
        for (namespace, read) in &mut self.reads {
            if read.served.is_empty() && !read.waiting.is_empty() {
                read.served = std::mem::take(&mut read.waiting);
                effects.push(Effect::ListServices { namespace: namespace.clone() });
            }
        }
        self.reads.retain(|_, read| !read.served.is_empty());
    }

    fn plan_pod(&mut self, uid: &str, catalog: &mut Reconciler, now: Instant, effects: &mut Vec<Effect>) {
        let owner = Owner::MeshedPod(uid.into());
        self.review_rejection(uid, catalog);
        self.mark_for_cni_plugin(uid, now, effects);
        let Some(tracked) = self.pods.get_mut(uid) else {
            catalog.want(&owner, Vec::new());
            return;
        };

        let has_identity = tracked.identity.is_some();
        let may_patch = tracked.patching.is_none() && !tracked.retry.is_waiting(now);
        // A fresh read serves one choice of an identity, and nothing else.
        let mut fresh_services = tracked.fresh.take();
        if has_identity {
            fresh_services = None;
        } else if !may_patch {
            return;
        }

        let services = fresh_services.as_deref().unwrap_or(&self.view.services);
        let DesiredPodState { verdict, choice, mut entries, finding, gate, checks_pass, modes } =
            self.desired_state(&self.pods[uid], services);
        self.count_cluster_ip_name(uid, &entries);
        self.remove_shared_tagged_address(&self.pods[uid], &mut entries);
        let Some(tracked) = self.pods.get_mut(uid) else { return };

        if choice.is_some() {
            // The entries are wanted only once the pod has recorded its identity, so that a new leader cannot choose another.
            if tracked.pod.is_redirected() && !self.has_address_index {
                return;
            }
            // Services come on another watch than pods, so a second one may exist that the cache lacks.
            if fresh_services.is_none() {
                self.reads.entry(tracked.pod.metadata.namespace.clone()).or_default().ask_for(uid);
                return;
            }
        } else if has_identity {
            catalog.want_remade(&owner, entries);
        } else {
            // The pod may not start, and its one entry tells connect-init why.
            catalog.want(&owner, entries);
            // The fresh read has overruled the cache, which needs a moment to catch up.
            if fresh_services.is_some() {
                self.timers.set(uid, tracked.retry.failed(uid, AFTER_OUTAGE, now));
            }
        }

        tracked.verdict = verdict;
        tracked.report_finding(finding, effects);
        tracked.report_what_needs_envoy(&self.demands, modes, effects);

        let is_passing_in_consul = checks_pass && catalog.is_settled(&owner);
        let gate = if is_passing_in_consul { Some(pod_state::open_gate()) } else { gate };
        if may_patch && let Some(gate) = gate {
            tracked.patch_status(StatusPatch { identity: choice, gate }, effects);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn running(&self) -> impl Iterator<Item = &str> {
        self.pods.keys().map(String::as_str)
    }

    pub fn count(&self, counts: &mut Counts) {
        for tracked in self.pods.values() {
            if let Some(verdict) = tracked.verdict {
                *counts.verdicts.entry(verdict).or_default() += 1;
            }
            counts.failing_successors += usize::from(tracked.reported == Some(Code::SuccessorsWillFail));
        }
    }
}

impl Tracked {
    fn subject(&self) -> Subject {
        Subject::of("Pod", &self.pod.metadata)
    }

    /// A finding makes one Event, and no more for as long as its code stays the same.
    fn report_finding(&mut self, finding: Option<Finding>, effects: &mut Vec<Effect>) {
        let code = finding.as_ref().map(|finding| finding.code);
        if let Some(finding) = finding
            && code != self.reported
        {
            effects.push(Effect::Report { subject: self.subject(), finding });
        }
        self.reported = code;
    }

    fn report_what_needs_envoy(
        &mut self,
        demands: &BTreeMap<&'static str, Vec<Demand>>,
        modes: Modes,
        effects: &mut Vec<Effect>,
    ) {
        let Some(identity) = &self.identity else { return };
        if !self.pod.has_moorline_sidecar() {
            return;
        }
        let mut findings = layer_seven::on_upstreams(&self.pod);
        let sidecar = layer_seven::Sidecar { pod: &self.pod, identity: &identity.names(), modes };
        findings.extend(layer_seven::on_pod(&sidecar, demands.values().flatten()));

        let digests = findings.iter().map(|finding| digest(&finding.message)).collect();
        let reported_before = std::mem::replace(&mut self.reported_demands, digests);
        for finding in findings {
            if !reported_before.contains(&digest(&finding.message)) {
                effects.push(Effect::Report { subject: self.subject(), finding });
            }
        }
    }

    /// Writes the pod's conditions, unless they say that already. A gate that has opened is never written again.
    fn patch_status(&mut self, patch: StatusPatch, effects: &mut Vec<Effect>) {
        let stored_gate = self.gate.as_deref().or(self.pod.condition(keys::REGISTERED));
        // The pod's own word counts too: a write that opened the gate may have landed though it was reported as failed.
        let is_open = self.pod.has_true_condition(keys::REGISTERED) || stored_gate.is_some_and(Condition::is_true);
        let gate_needs_a_write = !is_open && stored_gate != Some(&patch.gate);
        if patch.identity.is_none() && !gate_needs_a_write {
            return;
        }

        let mut conditions = Vec::new();
        if let Some(identity) = &patch.identity {
            conditions.push(identity.to_condition());
        }
        conditions.push(patch.gate.clone());
        // Neither a second identity nor a closed gate may land on a pod that has moved on since we saw it.
        let version = if patch.gate.is_true() { None } else { Some(self.pod.metadata.resource_version.clone()) };
        effects.push(Effect::SetConditions { pod: self.subject(), version, conditions });
        self.patching = Some(Box::new(patch));
    }
}
