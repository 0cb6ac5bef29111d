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

/// A Service's name must be a DNS label that starts with a letter.
fn is_service_name(name: &str) -> bool {
    name.len() <= 63
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && !name.ends_with('-')
        && name.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-')
}

/// The target of each Service to keep, by its name. `foreign` are the services that this cluster has not registered,
/// with their tags. One with the sync tag came from some Kubernetes, and stays out so that no loop can form.
pub fn wanted<'a>(foreign: impl Iterator<Item = (&'a str, &'a [String])>, config: &Config) -> BTreeMap<String, String> {
    let sync = &config.sync_catalog;
    let mut targets = BTreeMap::new();
    for (consul_name, tags) in foreign {
        if tags.contains(&sync.k8s_tag) || ServiceName::claim(consul_name).is_err() {
            continue;
        }
        let name = format!("{}{consul_name}", sync.k8s_prefix).to_ascii_lowercase();
        if is_service_name(&name) {
            targets.insert(name, format!("{consul_name}.service.{}", config.consul.domain).to_ascii_lowercase());
        }
    }
    targets
}

/// `existing` are the Services of the namespace, by name. Only those with our mark are ever changed.
pub fn steps<'a>(
    wanted: &BTreeMap<String, String>,
    existing: &'a BTreeMap<String, Service>,
    cluster: &ClusterId,
) -> Vec<Step<'a>> {
    let cluster = cluster.to_string();
    let mut steps = Vec::new();
    for (name, target) in wanted {
        if !existing.contains_key(name) {
            steps.push(Step::Create(manifest(name, target, &cluster)));
        }
    }
    for service in existing.values() {
        let is_ours =
            service.metadata.annotation(keys::CLUSTER) == Some(&cluster) && !service.spec.external_name.is_empty();
        if !is_ours {
            continue;
        }
        match wanted.get(service.name()) {
            Some(target) if *target == service.spec.external_name => {}
            Some(target) => steps.push(Step::Retarget(service, target.clone())),
            None => steps.push(Step::Delete(service)),
        }
    }
    steps
}

fn manifest(name: &str, target: &str, cluster: &str) -> Value {
    let annotations = json!({keys::SYNC: "false", keys::CLUSTER: cluster});
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": {"consul": "true"}, "annotations": annotations},
        "spec": {"type": "ExternalName", "externalName": target},
    })
}
