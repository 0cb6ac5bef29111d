//! Lists Kubernetes Services in Consul. All the Services under one name are planned together, so that no pod is listed
//! twice.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use moorline_cluster::{Change, ServiceIndex};
use moorline_model::{
    config::Config,
    consul::catalog::ClusterId,
    finding::Finding,
    kubernetes::{EndpointSlice, Node, Service, ServiceType},
    registration::sync::{self, Export},
};

use crate::planner::{
    Effect, Name, Subject,
    catalog::{Owner, Reconciler},
};

#[derive(Default)]
pub(crate) struct Exports {
    /// By their Service, then by UID.
    slices: HashMap<Name, BTreeMap<String, EndpointSlice>>,
    /// The Service of each slice.
    filed: HashMap<String, Name>,
    has_slices: bool,
    read: HashMap<Name, (Option<Export>, Vec<Finding>)>,
    /// By Consul name, in lower case.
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
                let Some(service) = slice.service().map(|name| (slice.metadata.namespace.clone(), name.to_owned()))
                else {
                    return;
                };
                self.filed.insert(uid.clone(), service.clone());
                self.dirty_services.insert(service.clone());
                self.slices.entry(service).or_default().insert(uid, slice);
            }
            Change::Gone(slice) => self.forget(&slice.metadata.uid),
            Change::Listed(uids) => {
                self.has_slices = true;
                let gone: Vec<String> = self.filed.keys().filter(|uid| !uids.contains(*uid)).cloned().collect();
                gone.iter().for_each(|uid| self.forget(uid));
            }
        }
    }

    fn forget(&mut self, uid: &str) {
        let Some(service) = self.filed.remove(uid) else { return };
        if self.slices.get_mut(&service).is_some_and(|slices| slices.remove(uid).is_some() && slices.is_empty()) {
            self.slices.remove(&service);
        }
        self.dirty_services.insert(service);
    }

    pub fn services_changed<'a>(&mut self, touched: impl IntoIterator<Item = &'a Service>) {
        self.dirty_services.extend(touched.into_iter().map(crate::planner::name_of));
    }

    pub fn nodes_changed(&mut self, services: &ServiceIndex) {
        if !self.by_name.is_empty() {
            self.services_changed(services.iter().filter(|service| service.spec.kind == ServiceType::NodePort));
        }
    }

    pub fn plan(
        &mut self,
        (config, cluster): (&Config, &ClusterId),
        services: &ServiceIndex,
        nodes: &BTreeMap<String, Node>,
        catalog: &mut Reconciler,
    ) -> Vec<Effect> {
        let pods_names = catalog.take_changed_pod_names();
        let is_waiting = config.sync_catalog.exports() && !self.has_slices;
        catalog.hold_node(&sync::node_name(config, cluster), is_waiting);
        if is_waiting {
            return Vec::new();
        }
        let effects = std::mem::take(&mut self.dirty_services)
            .into_iter()
            .flat_map(|name| self.reread(name, services, config))
            .collect();
        self.dirty_names.extend(pods_names.into_iter().filter(|name| self.by_name.contains_key(name)));
        for consul_name in std::mem::take(&mut self.dirty_names) {
            let (mut entries, mut seen) = (Vec::new(), HashSet::new());
            for name in self.by_name.get(&consul_name).into_iter().flatten() {
                let (Some(service), Some((Some(export), _))) = (services.get(&name.0, &name.1), self.read.get(name))
                else {
                    continue;
                };
                let slices = self.slices.get(name).into_iter().flat_map(BTreeMap::values).collect();
                for listed in export.instances(service, slices, nodes, &config.sync_catalog) {
                    if !listed.pod_uid().is_some_and(|uid| catalog.lists_pod(uid, &consul_name))
                        && seen.insert(listed.key())
                    {
                        entries.push(export.entry(service, &listed, config, cluster));
                    }
                }
            }
            catalog.want(&Owner::Export(consul_name.into()), entries);
        }
        effects
    }

    /// Gives the Events for what is newly wrong with the Service.
    fn reread(&mut self, name: Name, services: &ServiceIndex, config: &Config) -> Vec<Effect> {
        let (old, reported) = self.read.remove(&name).unwrap_or_default();
        if let Some(consul_name) = old.map(|old| old.name.to_ascii_lowercase()) {
            if self.by_name.get_mut(&consul_name).is_some_and(|names| names.remove(&name) && names.is_empty()) {
                self.by_name.remove(&consul_name);
            }
            self.dirty_names.insert(consul_name);
        }
        let Some(service) = services.get(&name.0, &name.1) else { return Vec::new() };
        let sync::Synced { export, problems: findings } = sync::read(service, config);
        if let Some(consul_name) = export.as_ref().map(|export| export.name.to_ascii_lowercase()) {
            self.by_name.entry(consul_name.clone()).or_default().insert(name.clone());
            self.dirty_names.insert(consul_name);
        }
        let news = findings.iter().filter(|finding| !reported.contains(finding)).cloned();
        let effects = news
            .map(|finding| Effect::Report { subject: Subject::of("Service", &service.metadata), finding })
            .collect();
        if export.is_some() || !findings.is_empty() {
            self.read.insert(name, (export, findings));
        }
        effects
    }
}
