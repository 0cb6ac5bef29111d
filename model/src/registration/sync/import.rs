//! Consul's own services, as `ExternalName` Services.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{
    config::Config,
    consul::catalog::ClusterId,
    contract::{keys, service_name::ServiceName},
    kubernetes::Service,
};

#[derive(Debug, PartialEq)]
pub enum Step<'a> {
    Create(Value),
    Retarget(&'a Service, String),
    Delete(&'a Service),
}

fn is_label(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// The target of each Service to keep, by its name. `foreign` are the services that this cluster has not registered,
/// with their tags. One with the sync tag came from some Kubernetes, and stays out so that no loop can form.
pub fn wanted<'a>(foreign: impl Iterator<Item = (&'a str, &'a [String])>, config: &Config) -> BTreeMap<String, String> {
    let sync = &config.sync_catalog;
    let own = foreign.filter(|(name, tags)| !tags.contains(&sync.k8s_tag) && ServiceName::claim(name).is_ok());
    let pairs =
        own.map(|(name, _)| (format!("{}{name}", sync.k8s_prefix), format!("{name}.service.{}", config.consul.domain)));
    pairs
        .map(|(name, target)| (name.to_ascii_lowercase(), target.to_ascii_lowercase()))
        .filter(|(name, _)| is_label(name))
        .collect()
}

/// `existing` are the Services of the namespace, by name. Only those with our mark are ever changed.
pub fn steps<'a>(
    wanted: &BTreeMap<String, String>,
    existing: &'a BTreeMap<String, Service>,
    cluster: &ClusterId,
) -> Vec<Step<'a>> {
    let cluster = cluster.to_string();
    let create = wanted.iter().filter(|(name, _)| !existing.contains_key(*name)).map(|(name, target)| {
        let annotations = json!({keys::SYNC: "false", keys::CLUSTER: cluster});
        Step::Create(json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": name, "labels": {"consul": "true"}, "annotations": annotations},
            "spec": {"type": "ExternalName", "externalName": target},
        }))
    });
    let is_ours = |service: &&Service| {
        service.metadata.annotation(keys::CLUSTER) == Some(&cluster) && !service.spec.external_name.is_empty()
    };
    let change = existing.values().filter(is_ours).filter_map(|service| match wanted.get(service.name()) {
        Some(target) => (*target != service.spec.external_name).then(|| Step::Retarget(service, target.clone())),
        None => Some(Step::Delete(service)),
    });
    create.chain(change).collect()
}
