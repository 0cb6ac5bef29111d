//! The part of `check --live` that is about a consul-k8s in the same cluster.

use std::collections::BTreeSet;

use moorline_consul::{
    Client,
    catalog::{self, Names, NodeServices},
};

use moorline_model::{
    checks::preflight::{self, Component},
    config::Config,
    consul::catalog::meta,
    contract::keys,
    finding::Finding,
    kubernetes::{
        selector::Selector,
        workload::{Api, Kind, Workload},
    },
    registration::sync,
};

use super::hand_over::{self, Seen};
use crate::{
    inventory::Inventory,
    live::{Cluster, tunnel},
    output,
};

pub async fn findings(cluster: &Cluster, inventory: &Inventory<'_>, config: &Config) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Err(error) = look(cluster, inventory, config, &mut findings).await {
        output::note(&format!("note: the check for consul-k8s is incomplete, as {error:#}"));
    }
    findings
}

async fn look(
    cluster: &Cluster,
    inventory: &Inventory<'_>,
    config: &Config,
    findings: &mut Vec<Finding>,
) -> anyhow::Result<()> {
    let webhooks = cluster.list(Api::MUTATING_WEBHOOKS, None, "").await?;
    let selectors: Vec<Selector> = webhooks.iter().flat_map(preflight::their_selectors).collect();
    let deployments = cluster.list(Kind::Deployment.api(), None, "").await?;
    let component = |subcommand| deployments.iter().find_map(|deployment| Component::read(deployment, subcommand));
    let injector = component("inject-connect");
    let catalog_sync = component("sync-catalog");

    if let Some(injector) = &injector {
        findings.extend(preflight::settings_differ(injector, config));
    }
    let seen = Seen { injector: injector.as_ref(), selectors: &selectors, deployments: &deployments };
    match hand_over::next_step(cluster, seen, config).await {
        Ok(next_step) => findings.extend(next_step),
        Err(error) => {
            output::note(&format!("note: the next step of a move from consul-k8s is not known, as {error:#}"))
        }
    }
    let injector = injector.unwrap_or_default();
    findings.extend(preflight::injector_overlap(&selectors, &injector, inventory.namespaces.values(), config));
    if let Some(catalog_sync) = &catalog_sync {
        findings.extend(preflight::sync_overlap(catalog_sync, config));
    }
    if selectors.is_empty() && catalog_sync.is_none() {
        return Ok(());
    }

    let consul = tunnel::reach_consul(cluster, Some(config)).await?;
    let theirs = names_of_consul_k8s(&consul, catalog_sync.as_ref(), inventory).await?;
    let all: Names = consul.send(&catalog::names()).await?.json()?;
    let all = all.keys().map(|name| name.to_ascii_lowercase()).collect();
    findings.extend(preflight::catalog_change(&theirs, &names_after_the_move(inventory, config), &all));
    Ok(())
}

/// The names that consul-k8s has registered for the namespaces of the inventory, in lower case.
async fn names_of_consul_k8s(
    consul: &Client,
    catalog_sync: Option<&Component>,
    inventory: &Inventory<'_>,
) -> anyhow::Result<BTreeSet<String>> {
    let mut nodes: Vec<String> = consul.others_synthetic_nodes().await?.into_iter().map(|node| node.name).collect();
    if let Some(catalog_sync) = catalog_sync {
        nodes.push(catalog_sync.sync_node().into());
    }
    let mut names = BTreeSet::new();
    for node in &nodes {
        let reply = consul.send(&NodeServices::request(node)).await?;
        for instance in NodeServices::read(reply.whole()?)?.services {
            let namespace = instance.meta(meta::NAMESPACE).or(instance.meta("external-k8s-ns"));
            // A move leaves the gateways with consul-k8s.
            let is_a_gateway = instance.kind.ends_with("-gateway");
            if !is_a_gateway && namespace.is_some_and(|namespace| inventory.namespaces.contains_key(namespace)) {
                let name =
                    if instance.is_proxy() { &instance.proxy.destination_service_name } else { &instance.service };
                names.insert(name.to_ascii_lowercase());
            }
        }
    }
    Ok(names)
}

fn names_after_the_move(inventory: &Inventory<'_>, config: &Config) -> BTreeSet<String> {
    let mut config = config.clone();
    config.connect_inject.namespace_selector = Selector::default();
    let mut names: BTreeSet<String> =
        inventory.services.iter().filter_map(|service| sync::exported_name(service, &config)).collect();
    for found in &inventory.workloads {
        let workload = as_recreated(&found.workload);
        names.extend(inventory.assess(&workload, &config).member.names);
    }
    names
}

/// A bare pod that consul-k8s has injected is judged as it would be once recreated.
fn as_recreated(workload: &Workload) -> Workload {
    let mut workload = workload.clone();
    let pod = &mut workload.template;
    if !pod.is_injected_by_us() && pod.metadata.annotations.remove(keys::STATUS).is_some() {
        pod.spec.containers.retain(|container| !container.is_ours());
        pod.spec.init_containers.retain(|container| !container.is_ours());
        pod.spec.volumes.clear();
    }
    workload
}
