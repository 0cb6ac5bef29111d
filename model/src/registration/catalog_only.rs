//! Pods that are registered without a proxy, by katalog-sync's annotations.

use super::mesh::{self, Placement};
use crate::{
    annotations::{
        catalog_only::{CatalogOnly, CatalogOnlyService},
        dependencies,
    },
    config::Config,
    consul::catalog::{ClusterId, Entry, Instance, meta},
    contract::keys,
    finding::{Code, Finding, Place},
    identity::ownership,
    kubernetes::{Condition, Pod},
    text::quoting::quoted,
};

pub fn open_gate() -> Condition {
    Condition::new(keys::katalog::GATE, true, "Done", "Consul has listed this pod".into())
}

impl CatalogOnly {
    /// The names that the pod asks for and may have.
    pub fn allowed_names(&self, pod: &Pod, config: &Config) -> Vec<&str> {
        let names = self.services.iter().map(|service| &*service.name);
        names.filter(|name| check_name(name, pod, config).is_ok()).collect()
    }

    /// A finding for each name that the pod asks for and may not have.
    pub fn refused_names(&self, pod: &Pod, config: &Config) -> Vec<Finding> {
        self.services.iter().filter_map(|service| check_name(&service.name, pod, config).err()).collect()
    }

    /// Why the pod should get no traffic, if so.
    pub fn fault(&self, pod: &Pod, placement: Placement<'_>) -> Option<String> {
        let is_ready = pod.has_true_condition("ContainersReady") || self.only_excluded_containers_are_unready(pod);
        mesh::unhealthy(pod, is_ready, placement.node)
    }

    fn only_excluded_containers_are_unready(&self, pod: &Pod) -> bool {
        let statuses = &pod.status.container_statuses;
        if self.excluded.is_empty() || statuses.is_empty() {
            return false;
        }
        statuses.iter().all(|status| status.ready || self.excluded.contains(&status.name))
    }

    /// The entries for those of the pod's names that `is_wanted`.
    pub fn entries(&self, pod: &Pod, placement: Placement<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<Entry> {
        let fault = self.fault(pod, placement);
        let is_running = pod.status.phase == "Running" && pod.metadata.deletion_timestamp.is_none();
        let mut entries = Vec::new();
        for service in self.services.iter().filter(|service| is_wanted(&service.name)) {
            let instance = instance(service, pod, placement.cluster);
            let mut entry = mesh::entry(pod, placement.cluster, instance, fault.clone());
            if is_running && let Some(status) = service.pinned {
                entry.check.status = status;
                entry.check.output = format!("set by {}", keys::katalog::HEALTH);
            }
            entries.push(entry);
        }
        entries
    }
}

fn check_name(name: &str, pod: &Pod, config: &Config) -> Result<(), Finding> {
    let key = keys::katalog::NAMES;
    ownership::check_request(name, key, &pod.metadata.namespace, Some(pod.account()), &config.consul)
        .map_err(|finding| finding.at([Place::annotation(key)]))
}

fn instance(service: &CatalogOnlyService, pod: &Pod, cluster: &ClusterId) -> Instance {
    let own = &pod.metadata;
    let mut meta = service.meta.clone();
    // connect-init would count an entry with this key among the pod's services in the mesh.
    meta.remove(meta::POD_UID);
    meta.insert("external-source".into(), "kubernetes".into());
    meta.insert("external-k8s-link".into(), own.path());
    meta.insert("external-k8s-namespace".into(), own.namespace.clone());
    meta.insert("external-k8s-pod".into(), own.name.clone());
    if let Some(listed) = dependencies::published(pod) {
        meta.insert(meta::DEPENDS_ON.into(), listed);
    }
    meta.extend(cluster.mark());
    Instance {
        id: format!("katalog-sync_{}_{}_{}_{}", service.name, own.namespace, own.name, own.uid),
        service: service.name.to_string(),
        address: pod.status.pod_ip.clone(),
        port: service.port,
        tags: service.tags.clone(),
        meta,
        ..Instance::default()
    }
}

/// Warns of the annotations that katalog-sync needed, and Moorline does not.
pub fn leftovers(pod: &Pod) -> Vec<Finding> {
    let leftover = |key, message, fix| Finding::new(Code::KatalogLeftover, message, fix).at([Place::annotation(key)]);
    let mut findings = Vec::new();
    let key = keys::katalog::SIDECAR;
    if let Some(container) = pod.metadata.annotation(key) {
        let message = format!(
            "container {} is katalog-sync's sidecar, which never turns ready without its daemon",
            quoted(container)
        );
        let fix = format!("remove that container and {key}: the readiness gate and the shutdown delay do its work");
        findings.push(leftover(key, message, fix));
    }
    for key in [keys::katalog::INTERVAL, keys::katalog::TTL] {
        if pod.metadata.annotation(key).is_some() {
            let message = format!("{key} has no effect: changes are written as they happen, and nothing expires");
            findings.push(leftover(key, message, "remove it".into()));
        }
    }
    findings
}
