//! katalog-sync's annotations, by which a pod is registered without a proxy.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    port,
    settings::{self, Reader, Rollout},
};
use crate::config::Config;
use crate::{
    consul::catalog::Status,
    contract::{keys, service_name::ServiceName},
    text::value,
};

/// What a pod asks for that is registered without a proxy.
#[derive(Clone, Debug, PartialEq)]
pub struct CatalogOnly {
    pub(crate) services: Vec<CatalogOnlyService>,
    /// The readiness of these containers does not count.
    pub(crate) excluded: BTreeSet<String>,
    pub rollout: Rollout,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CatalogOnlyService {
    pub(crate) name: ServiceName,
    pub(crate) port: u16,
    pub(crate) tags: Vec<String>,
    pub(crate) meta: BTreeMap<String, String>,
    /// The pod's author has fixed the check at this status.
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

fn tags(text: &str) -> Result<Vec<String>, String> {
    Ok(value::list(text).map(String::from).collect())
}

impl Reader<'_> {
    /// Gives `None` for a pod that lists no names.
    pub(crate) fn catalog_only(&mut self, config: &Config) -> Option<CatalogOnly> {
        let names = self.annotation(keys::katalog::NAMES, settings::distinct_names)?;
        if names.is_empty() {
            return None;
        }
        let services = names.into_iter().map(|name| self.catalog_only_service(name)).collect();

        let mut excluded = BTreeSet::new();
        for key in [keys::katalog::EXCLUDE, keys::katalog::SIDECAR] {
            let listed = self.pod.metadata.annotation(key).unwrap_or_default();
            excluded.extend(value::list(listed).map(String::from));
        }
        Some(CatalogOnly { services, excluded, rollout: self.rollout(config) })
    }

    fn catalog_only_service(&mut self, name: ServiceName) -> CatalogOnlyService {
        let pod = self.pod;
        // katalog-sync reads every number as decimal, so a leading zero must not make it octal.
        let decimal_port = |text: &str| port::parse(text.trim().trim_start_matches('0'), pod);
        let first_port = pod.ports().next().map_or(0, |port| port.container_port);
        CatalogOnlyService {
            port: self.for_name(keys::katalog::PORT, &name, decimal_port).unwrap_or(first_port),
            tags: self.for_name(keys::katalog::TAGS, &name, tags).unwrap_or_default(),
            meta: self.for_name(keys::katalog::META, &name, meta_pairs).unwrap_or_default(),
            pinned: self.for_name(keys::katalog::HEALTH, &name, status),
            name,
        }
    }

    /// Reads `KEY-NAME`, or else `KEY`, which holds for all of the pod's names.
    fn for_name<T>(&mut self, key: &str, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let value = self.annotation(&format!("{key}-{name}"), &parse).or_else(|| self.annotation(key, &parse));
        // `KEY` is read once for each name, but a bad value in it is one mistake.
        if let Some((last, earlier)) = self.findings.split_last()
            && earlier.contains(last)
        {
            self.findings.pop();
        }
        value
    }
}
