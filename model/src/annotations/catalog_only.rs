//! katalog-sync's annotations, by which a pod is registered without a proxy.

use std::collections::BTreeMap;

use super::{
    port,
    settings::{self, Reader},
};
use crate::{
    consul::catalog::Status,
    contract::{keys, service_name::ServiceName},
    text::value,
};

#[derive(Clone, Debug, PartialEq)]
pub struct CatalogOnly {
    pub(crate) services: Vec<CatalogOnlyService>,
    /// Containers whose readiness does not count.
    pub(crate) excluded: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CatalogOnlyService {
    pub(crate) name: ServiceName,
    pub(crate) port: u16,
    pub(crate) tags: Vec<String>,
    pub(crate) meta: BTreeMap<String, String>,
    pub(crate) pinned: Option<Status>,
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
    pub(crate) fn catalog_only(&mut self) -> Option<CatalogOnly> {
        let pod = self.pod;
        // katalog-sync reads every number as decimal.
        let port = |text: &str| port::parse(text.trim().trim_start_matches('0'), pod);
        let names =
            self.annotation(keys::katalog::NAMES, settings::distinct_names).filter(|names| !names.is_empty())?;
        let first_port = pod.ports().next().map_or(0, |port| port.container_port);
        let services = names.into_iter().map(|name| CatalogOnlyService {
            port: self.for_name(keys::katalog::PORT, &name, port).unwrap_or(first_port),
            tags: self
                .for_name(keys::katalog::TAGS, &name, |text| Ok(value::list(text).map(String::from).collect()))
                .unwrap_or_default(),
            meta: self.for_name(keys::katalog::META, &name, meta_pairs).unwrap_or_default(),
            pinned: self.for_name(keys::katalog::HEALTH, &name, status),
            name,
        });
        let services = services.collect();
        let excluded =
            [keys::katalog::EXCLUDE, keys::katalog::SIDECAR].into_iter().filter_map(|key| pod.metadata.annotation(key));
        Some(CatalogOnly { services, excluded: excluded.flat_map(value::list).map(String::from).collect() })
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
