//! Pods that are registered without a proxy, by katalog-sync's annotations.

use super::mesh::{self, Placement};
use crate::{
    annotations::{
        catalog_only::{CatalogOnly, CatalogOnlyService},
        dependencies,
    },
    config::Config,
    consul::catalog::{Entry, Instance, meta},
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
    /// Each name, or why the pod may not have it.
    pub fn names<'a>(&'a self, pod: &'a Pod, config: &'a Config) -> impl Iterator<Item = Result<&'a str, Finding>> {
        self.services.iter().map(move |CatalogOnlyService { name, .. }| {
            let allowed = ownership::check_request(
                name,
                keys::katalog::NAMES,
                &pod.metadata.namespace,
                Some(pod.account()),
                &config.consul,
            );
            allowed.map(|()| &**name).map_err(|finding| finding.at([Place::annotation(keys::katalog::NAMES)]))
        })
    }

    /// Why the pod should get no traffic, if so.
    pub fn fault(&self, pod: &Pod, placement: Placement<'_>) -> Option<String> {
        let statuses = &pod.status.container_statuses;
        let counted_are_ready = !self.excluded.is_empty()
            && !statuses.is_empty()
            && statuses.iter().all(|status| status.ready || self.excluded.contains(&status.name));
        mesh::unhealthy(pod, pod.holds("ContainersReady") || counted_are_ready, placement.node)
    }

    /// For those of its names that `is_wanted`. They lack the mesh's `pod-uid`, by which connect-init would count them.
    pub fn entries(&self, pod: &Pod, placement: Placement<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<Entry> {
        let (own, fault) = (&pod.metadata, self.fault(pod, placement));
        let built_in = [
            ("external-source", "kubernetes".into()),
            ("external-k8s-link", own.path()),
            ("external-k8s-namespace", own.namespace.clone()),
            ("external-k8s-pod", own.name.clone()),
        ];
        let built_in =
            built_in.into_iter().chain(dependencies::published(pod).map(|listed| (meta::DEPENDS_ON, listed)));
        let built_in: Vec<(String, String)> =
            built_in.map(|(key, text)| (key.into(), text)).chain(placement.cluster.mark()).collect();
        let entry = |service: &CatalogOnlyService| {
            let mut meta = service.meta.clone();
            meta.remove(meta::POD_UID);
            meta.extend(built_in.clone());
            let instance = Instance {
                id: format!("katalog-sync_{}_{}_{}_{}", service.name, own.namespace, own.name, own.uid),
                service: service.name.to_string(),
                address: pod.status.pod_ip.clone(),
                port: service.port,
                tags: service.tags.clone(),
                meta,
                ..Instance::default()
            };
            let mut entry = mesh::entry(pod, placement.cluster, instance, fault.clone());
            if let Some(status) =
                service.pinned.filter(|_| pod.status.phase == "Running" && own.deletion_timestamp.is_none())
            {
                (entry.check.status, entry.check.output) = (status, format!("set by {}", keys::katalog::HEALTH));
            }
            entry
        };
        self.services.iter().filter(|service| is_wanted(&service.name)).map(entry).collect()
    }
}

/// What katalog-sync needed, and Moorline does not.
pub fn leftovers(pod: &Pod) -> Vec<Finding> {
    let leftover = |key: &'static str| {
        let text = pod.metadata.annotation(key)?;
        let (message, fix) = match key {
            keys::katalog::SIDECAR => (
                format!(
                    "container {} is katalog-sync's sidecar, which never turns ready without its daemon",
                    quoted(text)
                ),
                format!("remove that container and {key}: the readiness gate and the shutdown delay do its work"),
            ),
            _ => (
                format!("{key} has no effect: changes are written as they happen, and nothing expires"),
                "remove it".into(),
            ),
        };
        Some(Finding::new(Code::KatalogLeftover, message, fix).at([Place::annotation(key)]))
    };
    [keys::katalog::SIDECAR, keys::katalog::INTERVAL, keys::katalog::TTL].into_iter().filter_map(leftover).collect()
}
