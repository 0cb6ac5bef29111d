//! Registers the pods that have katalog-sync's annotations, and opens their gate.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use moorline_cluster::Change;
use moorline_model::{
    config::Config,
    consul::catalog::Entry,
    contract::keys::katalog,
    finding::Finding,
    identity::Identity,
    injection::non_mesh::NonMeshFeatures,
    kubernetes::Pod,
    registration::{catalog_only, mesh::Placement},
};

use crate::planner::{
    Effect, Subject, Surroundings,
    catalog::{Owner, Reconciler},
    timers::{AFTER_OUTAGE, Retry, Timers},
};

#[derive(Default)]
pub(crate) struct CatalogOnlyPods {
    /// The pods, by UID.
    pods: BTreeMap<String, Tracked>,
    dirty: BTreeSet<String>,
    timers: Timers,
}

#[derive(Default)]
struct Tracked {
    pod: Arc<Pod>,
    /// Whether we have opened the gate, or are about to, whatever our watch shows.
    is_opening: bool,
    retry: Retry,
    reported: Vec<Finding>,
}

impl CatalogOnlyPods {
    pub fn pod_changed(&mut self, change: &Change<Arc<Pod>>, config: &Config) {
        let is_catalog_only = |pod: &Pod| {
            pod.metadata.annotation(katalog::NAMES).is_some() && NonMeshFeatures::are_asked_for(pod, config)
        };
        match change {
            Change::Put(pod) if !pod.has_ended() && is_catalog_only(pod) => {
                self.pods.entry(pod.metadata.uid.clone()).or_default().pod = pod.clone();
                self.dirty.insert(pod.metadata.uid.clone());
            }
            Change::Put(pod) | Change::Gone(pod) => {
                if self.pods.remove(&pod.metadata.uid).is_some() {
                    self.dirty.insert(pod.metadata.uid.clone());
                }
            }
            Change::Listed(uids) => {
                for (gone, _) in self.pods.extract_if(.., |uid, _| !uids.contains(uid)) {
                    self.dirty.insert(gone);
                }
            }
        }
    }

    pub fn revisit_where(&mut self, is_affected: impl Fn(&Pod) -> bool) {
        let affected = self.pods.iter().filter(|(_, tracked)| is_affected(&tracked.pod));
        self.dirty.extend(affected.map(|(uid, _)| uid.clone()));
    }

    pub fn revisit(&mut self, uid: String) {
        self.dirty.insert(uid);
    }

    pub fn gate_opened(&mut self, uid: &str, stored: bool, now: Instant) {
        if !stored && let Some(tracked) = self.pods.get_mut(uid) {
            tracked.is_opening = false;
            self.timers.set(uid, tracked.retry.failed(uid, AFTER_OUTAGE, now));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn plan(
        &mut self,
        surroundings: Surroundings<'_>,
        catalog: &mut Reconciler,
        now: Instant,
        effects: &mut Vec<Effect>,
    ) {
        self.dirty.extend(self.timers.due(now));
        for uid in std::mem::take(&mut self.dirty) {
            let owner = Owner::CatalogOnlyPod(uid.as_str().into());
            let Some(tracked) = self.pods.get_mut(&uid).filter(|tracked| tracked.pod.address().is_some()) else {
                catalog.want(&owner, Vec::new());
                continue;
            };
            let Desired { entries, findings, may_open_gate } = Desired::of(&tracked.pod, surroundings);
            catalog.want(&owner, entries);
            tracked.report(findings, effects);
            if may_open_gate && catalog.is_settled(&owner) {
                tracked.open_gate(now, effects);
            }
        }
    }
}

/// What the controller should make true for one pod.
struct Desired {
    entries: Vec<Entry>,
    findings: Vec<Finding>,
    /// Whether the gate may open once Consul has the entries.
    may_open_gate: bool,
}

impl Desired {
    fn of(pod: &Pod, Surroundings { config, cluster, view, nodes }: Surroundings<'_>) -> Self {
        let non_mesh = NonMeshFeatures::read(pod, view.namespaces.get(&pod.metadata.namespace), config);
        let mut findings = non_mesh.findings;
        let Some(asked) = non_mesh.catalog_only else {
            return Self { entries: Vec::new(), findings, may_open_gate: false };
        };

        // A name that the pod has in the mesh is registered there already.
        let in_mesh = Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default();
        let allowed = asked.allowed_names(pod, config);
        let is_wanted =
            |name: &str| allowed.contains(&name) && !in_mesh.iter().any(|own| own.eq_ignore_ascii_case(name));
        let placement = Placement { cluster, node: nodes.get(&pod.spec.node_name) };
        let entries = asked.entries(pod, placement, is_wanted);

        let refused = asked.refused_names(pod, config);
        let may_open_gate = refused.is_empty() && asked.fault(pod, placement).is_none();
        findings.extend(refused);
        Self { entries, findings, may_open_gate }
    }
}

impl Tracked {
    /// Each finding makes one Event for as long as it stands.
    fn report(&mut self, findings: Vec<Finding>, effects: &mut Vec<Effect>) {
        for finding in &findings {
            if !self.reported.contains(finding) {
                effects
                    .push(Effect::Report { subject: Subject::of("Pod", &self.pod.metadata), finding: finding.clone() });
            }
        }
        self.reported = findings;
    }

    fn open_gate(&mut self, now: Instant, effects: &mut Vec<Effect>) {
        let is_closed = self.pod.has_gate(katalog::GATE) && !self.pod.has_true_condition(katalog::GATE);
        if is_closed && !self.is_opening && !self.retry.is_waiting(now) {
            self.is_opening = true;
            effects.push(Effect::OpenGate {
                pod: Subject::of("Pod", &self.pod.metadata),
                gate: catalog_only::open_gate(),
            });
        }
    }
}
