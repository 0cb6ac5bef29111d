//! Lists Kubernetes Services in Consul. All the Services under one name are planned together, so that no pod is listed
//! twice.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use moorline_cluster::{Change, Name, ServiceIndex};
use moorline_model::{
    consul::catalog::Entry,
    kubernetes::{EndpointSlice, Service, ServiceType},
    registration::sync::{self, Synced},
};

use crate::planner::{
    Effect, Subject, Surroundings,
    catalog::{Owner, Reconciler},
};

#[derive(Default)]
pub(crate) struct Exports {
    /// The EndpointSlices, by their Service and then by UID.
    slices: HashMap<Name, BTreeMap<String, EndpointSlice>>,
    /// The Service of each slice, by the slice's UID.
    service_of_slice: HashMap<String, Name>,
    has_slices: bool,
    /// The Services that are exported, or have a problem that was reported.
    synced: HashMap<Name, Synced>,
    /// The exported Services, by their Consul name in lower case.
    by_name: HashMap<String, BTreeSet<Name>>,
    dirty_services: BTreeSet<Name>,
    dirty_names: BTreeSet<String>,
}

impl Exports {
    pub fn slice_changed(&mut self, change: Change<EndpointSlice>) {
        match change {
            Change::Put(slice) => {
                let uid = slice.metadata.uid.clone();
                self.forget(&uid);
                let Some(service) = slice.service() else { return };
                let service = Name::new(&slice.metadata.namespace, service);
                self.service_of_slice.insert(uid.clone(), service.clone());
                self.dirty_services.insert(service.clone());
                self.slices.entry(service).or_default().insert(uid, slice);
            }
            Change::Gone(slice) => self.forget(&slice.metadata.uid),
            Change::Listed(uids) => {
                self.has_slices = true;
                let gone: Vec<String> =
                    self.service_of_slice.keys().filter(|uid| !uids.contains(*uid)).cloned().collect();
                for uid in gone {
                    self.forget(&uid);
                }
            }
        }
    }

    fn forget(&mut self, uid: &str) {
        let Some(service) = self.service_of_slice.remove(uid) else { return };
        if let Some(slices) = self.slices.get_mut(&service) {
            slices.remove(uid);
            if slices.is_empty() {
                self.slices.remove(&service);
            }
        }
        self.dirty_services.insert(service);
    }

    pub fn services_changed<'a>(&mut self, touched: impl IntoIterator<Item = &'a Service>) {
        self.dirty_services.extend(touched.into_iter().map(|service| Name::of(&service.metadata)));
    }

    pub fn nodes_changed(&mut self, services: &ServiceIndex) {
        if !self.by_name.is_empty() {
            self.services_changed(services.iter().filter(|service| service.spec.kind == ServiceType::NodePort));
        }
    }

    pub fn plan(&mut self, surroundings: Surroundings<'_>, catalog: &mut Reconciler, effects: &mut Vec<Effect>) {
        let Surroundings { config, cluster, .. } = surroundings;
        let changed_by_pods = catalog.take_changed_pod_names();
        let waits_for_slices = config.sync_catalog.exports() && !self.has_slices;
        catalog.pause_node(&sync::node_name(config, cluster), waits_for_slices);
        if waits_for_slices {
            return;
        }

        for name in std::mem::take(&mut self.dirty_services) {
            self.reread(name, surroundings, effects);
        }
        for name in changed_by_pods {
            if self.by_name.contains_key(&name) {
                self.dirty_names.insert(name);
            }
        }
        for consul_name in std::mem::take(&mut self.dirty_names) {
            let entries = self.entries_under(&consul_name, surroundings, catalog);
            catalog.want(&Owner::Export(consul_name.into()), entries);
        }
    }

    fn entries_under(&self, consul_name: &str, surroundings: Surroundings<'_>, catalog: &Reconciler) -> Vec<Entry> {
        let Surroundings { config, cluster, view, nodes } = surroundings;
        let mut entries = Vec::new();
        let mut listed_keys = HashSet::new();
        for name in self.by_name.get(consul_name).into_iter().flatten() {
            let Some(service) = view.services.get(&name.namespace, &name.name) else { continue };
            let Some(Synced { export: Some(export), .. }) = self.synced.get(name) else { continue };
            let slices = self.slices.get(name).into_iter().flat_map(BTreeMap::values).collect();
            for listed in export.instances(service, slices, nodes, &config.sync_catalog) {
                let has_its_own_entry = listed.pod_uid().is_some_and(|uid| catalog.lists_pod(uid, consul_name));
                if !has_its_own_entry && listed_keys.insert(listed.key()) {
                    entries.push(export.entry(service, &listed, config, cluster));
                }
            }
        }
        entries
    }

    /// Reads a Service's annotations again, and reports what is newly wrong with them.
    fn reread(&mut self, name: Name, Surroundings { config, view, .. }: Surroundings<'_>, effects: &mut Vec<Effect>) {
        let before = self.synced.remove(&name).unwrap_or_default();
        if let Some(export) = before.export {
            let consul_name = export.name.to_ascii_lowercase();
            if let Some(services) = self.by_name.get_mut(&consul_name) {
                services.remove(&name);
                if services.is_empty() {
                    self.by_name.remove(&consul_name);
                }
            }
            self.dirty_names.insert(consul_name);
        }

        let Some(service) = view.services.get(&name.namespace, &name.name) else { return };
        let synced = sync::read(service, config);
        if let Some(export) = &synced.export {
            let consul_name = export.name.to_ascii_lowercase();
            self.by_name.entry(consul_name.clone()).or_default().insert(name.clone());
            self.dirty_names.insert(consul_name);
        }
        for finding in &synced.findings {
            if !before.findings.contains(finding) {
                effects.push(Effect::Report {
                    subject: Subject::of("Service", &service.metadata),
                    finding: finding.clone(),
                });
            }
        }
        if synced.export.is_some() || !synced.findings.is_empty() {
            self.synced.insert(name, synced);
        }
    }
}
