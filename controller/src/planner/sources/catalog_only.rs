//! Registers the pods that have katalog-sync's annotations, and opens their gate.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Instant,
};

use moorline_cluster::{Change, View};
use moorline_model::{
    config::Config,
    consul::catalog::ClusterId,
    contract::keys::katalog,
    finding::Finding,
    identity::Identity,
    injection::non_mesh::NonMeshFeatures,
    kubernetes::{Node, Pod},
    registration::{catalog_only, mesh::Placement},
};

use crate::planner::{
    Effect, Subject,
    catalog::{Owner, Reconciler},
    timers::{AFTER_OUTAGE, Retry, Timers},
};

#[derive(Default)]
pub(crate) struct CatalogOnlyPods {
    /// By UID.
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
        match change {
            Change::Put(pod)
                if !pod.has_ended()
                    && pod.metadata.annotation(katalog::NAMES).is_some()
                    && NonMeshFeatures::are_asked_for(pod, config) =>
            {
                self.pods.entry(pod.metadata.uid.clone()).or_default().pod = pod.clone();
                self.dirty.insert(pod.metadata.uid.clone());
            }
            Change::Put(pod) | Change::Gone(pod) => {
                self.dirty.extend(self.pods.remove_entry(&pod.metadata.uid).map(|(uid, _)| uid))
            }
            Change::Listed(uids) => {
                self.dirty.extend(self.pods.extract_if(.., |uid, _| !uids.contains(uid)).map(|(uid, _)| uid))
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
        if let Some(tracked) = self.pods.get_mut(uid).filter(|_| !stored) {
            tracked.is_opening = false;
            self.timers.set(uid, tracked.retry.failed(uid, AFTER_OUTAGE, now));
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn plan(
        &mut self,
        (config, cluster): (&Config, &ClusterId),
        view: &View,
        nodes: &BTreeMap<String, Node>,
        catalog: &mut Reconciler,
        now: Instant,
    ) -> Vec<Effect> {
        let mut effects = Vec::new();
        self.dirty.extend(self.timers.due(now));
        for uid in std::mem::take(&mut self.dirty) {
            let owner = Owner::CatalogOnlyPod(uid.as_str().into());
            let Some(tracked) = self.pods.get_mut(&uid).filter(|tracked| tracked.pod.address().is_some()) else {
                catalog.want(&owner, Vec::new());
                continue;
            };
            let pod = &*tracked.pod;
            let placement = Placement { cluster, node: nodes.get(&pod.spec.node_name) };
            let NonMeshFeatures { catalog_only, problems: mut findings, .. } =
                NonMeshFeatures::read(pod, view.namespaces.get(&pod.metadata.namespace), config);
            let (mut entries, mut may_open) = (Vec::new(), false);
            if let Some(catalog_only) = catalog_only {
                let allowed = catalog_only.allowed_names(pod, config);
                let refused = catalog_only.refused_names(pod, config);
                let meshed = Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default();
                let is_wanted =
                    |name: &str| allowed.contains(&name) && !meshed.iter().any(|own| own.eq_ignore_ascii_case(name));
                entries = catalog_only.entries(pod, placement, is_wanted);
                may_open = refused.is_empty() && catalog_only.fault(pod, placement).is_none();
                findings.extend(refused);
            }
            catalog.want(&owner, entries);

            let news = findings.iter().filter(|finding| !tracked.reported.contains(finding));
            effects.extend(news.map(|finding| Effect::Report {
                subject: Subject::of("Pod", &pod.metadata),
                finding: finding.clone(),
            }));
            tracked.reported = findings;
            let is_closed = pod.has_gate(katalog::GATE) && !pod.holds(katalog::GATE) && !tracked.is_opening;
            if may_open && is_closed && !tracked.retry.is_waiting(now) && catalog.is_settled(&owner) {
                tracked.is_opening = true;
                effects
                    .push(Effect::OpenGate { pod: Subject::of("Pod", &pod.metadata), gate: catalog_only::open_gate() });
            }
        }
        effects
    }
}
