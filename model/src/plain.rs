//! Pods that are registered without a proxy, by katalog-sync's annotations.

use std::collections::BTreeMap;

use crate::{
    catalog::{Entry, Instance, Status, meta},
    config::Config,
    depends,
    finding::{Code, Finding, Place},
    k8s::{Condition, Pod},
    keys::katalog as keys,
    mesh::{self, Site},
    name::{self, ServiceName},
    settings::{self, Reader},
    value::{self, quoted},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Plain {
    services: Vec<PlainService>,
    /// Containers whose readiness does not count.
    excluded: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct PlainService {
    name: ServiceName,
    port: u16,
    tags: Vec<String>,
    meta: BTreeMap<String, String>,
    pinned: Option<Status>,
}

fn meta_pairs(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut meta = BTreeMap::new();
    for pair in value::list(text) {
        let (key, text) = pair.split_once(':').ok_or("a list of KEY:VALUE")?;
        settings::add_meta(&mut meta, key.trim(), text.trim())?;
    }
    Ok(meta)
}

fn status(text: &str) -> Result<Status, String> {
    match text.trim() {
        "passing" => Ok(Status::Passing),
        "warning" => Ok(Status::Warning),
        "critical" => Ok(Status::Critical),
        _ => Err(r#""passing", "warning" or "critical""#.into()),
    }
}

impl Reader<'_> {
    pub(crate) fn plain(&mut self) -> Option<Plain> {
        let pod = self.pod;
        // katalog-sync reads every number as decimal.
        let port = |text: &str| value::port(text.trim().trim_start_matches('0'), pod);
        let names = self.annotation(keys::NAMES, settings::distinct_names).filter(|names| !names.is_empty())?;
        let first_port = pod.ports().next().map_or(0, |port| port.container_port);
        let services = names.into_iter().map(|name| PlainService {
            port: self.for_name(keys::PORT, &name, port).unwrap_or(first_port),
            tags: self
                .for_name(keys::TAGS, &name, |text| Ok(value::list(text).map(String::from).collect()))
                .unwrap_or_default(),
            meta: self.for_name(keys::META, &name, meta_pairs).unwrap_or_default(),
            pinned: self.for_name(keys::HEALTH, &name, status),
            name,
        });
        let services = services.collect();
        let excluded = [keys::EXCLUDE, keys::SIDECAR].into_iter().filter_map(|key| pod.metadata.annotation(key));
        Some(Plain { services, excluded: excluded.flat_map(value::list).map(String::from).collect() })
    }

    /// A bad value for all names is reported once.
    fn for_name<T>(&mut self, key: &str, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.annotation(&format!("{key}-{name}"), &parse).or_else(|| self.annotation(key, &parse));
        if self.problems.split_last().is_some_and(|(last, earlier)| earlier.contains(last)) {
            self.problems.pop();
        }
        value
    }
}

pub fn open_gate() -> Condition {
    Condition::new(keys::GATE, true, "Done", "Consul has listed this pod".into())
}

impl Plain {
    /// Each name, or why the pod may not have it.
    pub fn names<'a>(&'a self, pod: &'a Pod, config: &'a Config) -> impl Iterator<Item = Result<&'a str, Finding>> {
        self.services.iter().map(move |PlainService { name, .. }| {
            let allowed =
                name::check_request(name, keys::NAMES, &pod.metadata.namespace, Some(pod.account()), &config.consul);
            allowed.map(|()| &**name).map_err(|finding| finding.at([Place::annotation(keys::NAMES)]))
        })
    }

    /// Why the pod should get no traffic, if so.
    pub fn fault(&self, pod: &Pod, site: Site<'_>) -> Option<String> {
        let statuses = &pod.status.container_statuses;
        let counted_are_ready = !self.excluded.is_empty()
            && !statuses.is_empty()
            && statuses.iter().all(|status| status.ready || self.excluded.contains(&status.name));
        mesh::unhealthy(pod, pod.holds("ContainersReady") || counted_are_ready, site.node)
    }

    /// For those of its names that `is_wanted`. They lack the mesh's `pod-uid`, by which connect-init would count them.
    pub fn entries(&self, pod: &Pod, site: Site<'_>, is_wanted: impl Fn(&str) -> bool) -> Vec<Entry> {
        let (own, fault) = (&pod.metadata, self.fault(pod, site));
        let built_in = [
            ("external-source", "kubernetes".into()),
            ("external-k8s-link", own.path()),
            ("external-k8s-namespace", own.namespace.clone()),
            ("external-k8s-pod", own.name.clone()),
        ];
        let built_in = built_in.into_iter().chain(depends::published(pod).map(|listed| (meta::DEPENDS_ON, listed)));
        let built_in: Vec<(String, String)> =
            built_in.map(|(key, text)| (key.into(), text)).chain(site.cluster.mark()).collect();
        let entry = |service: &PlainService| {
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
            let mut entry = mesh::entry(pod, site.cluster, instance, fault.clone());
            if let Some(status) =
                service.pinned.filter(|_| pod.status.phase == "Running" && own.deletion_timestamp.is_none())
            {
                (entry.check.status, entry.check.output) = (status, format!("set by {}", keys::HEALTH));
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
            keys::SIDECAR => (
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
    [keys::SIDECAR, keys::INTERVAL, keys::TTL].into_iter().filter_map(leftover).collect()
}
