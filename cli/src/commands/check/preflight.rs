//! The part of `check --live` that is about a consul-k8s in the same cluster.

use std::collections::BTreeSet;

use moorline_consul::catalog::{self, Names, NodeServices};
use moorline_model::registration::sync;
use moorline_model::{
    checks::preflight::{self, Component},
    config::Config,
    consul::catalog::meta,
    contract::keys,
    finding::Finding,
    kubernetes::{
        selector::Selector,
        workload::{Kind, Workload},
    },
};

use crate::{
    inventory::Inventory,
    live::{Cluster, WEBHOOKS, tunnel},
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
    let webhooks = cluster.list(WEBHOOKS, None, "").await?;
    let selectors: Vec<Selector> = webhooks.iter().flat_map(preflight::their_selectors).collect();
    let deployments = cluster.list(Kind::Deployment.api(), None, "").await?;
    let component = |subcommand| deployments.iter().find_map(|deployment| Component::read(deployment, subcommand));
    let (injector, sync) = (component("inject-connect"), component("sync-catalog"));
    findings.extend(injector.as_ref().and_then(|injector| preflight::settings_differ(injector, config)));
    let injector = injector.unwrap_or_default();
    findings.extend(preflight::injector_overlap(&selectors, &injector, inventory.namespaces.values(), config));
    findings.extend(sync.as_ref().and_then(|sync| preflight::sync_overlap(sync, config)));
    if selectors.is_empty() && sync.is_none() {
        return Ok(());
    }

    let consul = tunnel::reach_consul(cluster, Some(config)).await?;
    let synthetic = consul.others_synthetic_nodes().await?;
    let nodes = synthetic.iter().map(|node| node.name.as_str());
    let mut theirs = BTreeSet::new();
    for node in nodes.chain(sync.as_ref().map(Component::sync_node)) {
        for instance in NodeServices::read(consul.send(&NodeServices::request(node)).await?.whole()?)?.services {
            let namespace = instance.meta(meta::NAMESPACE).or(instance.meta("external-k8s-ns"));
            let name = if instance.is_proxy() { &instance.proxy.destination_service_name } else { &instance.service };
            theirs.extend(
                namespace
                    .is_some_and(|namespace| inventory.namespaces.contains_key(namespace))
                    .then(|| name.to_ascii_lowercase()),
            );
        }
    }
    let all =
        consul.send(&catalog::names()).await?.json::<Names>()?.keys().map(|name| name.to_ascii_lowercase()).collect();
    findings.extend(preflight::catalog_change(&theirs, &names_after_the_move(inventory, config), &all));
    Ok(())
}

fn names_after_the_move(inventory: &Inventory<'_>, config: &Config) -> BTreeSet<String> {
    let mut config = config.clone();
    config.connect_inject.namespace_selector = Selector::default();
    let mut names: BTreeSet<String> =
        inventory.services.iter().filter_map(|service| sync::exported_name(service, &config)).collect();
    for (workload, _) in &inventory.workloads {
        // A bare pod of theirs, as it would be once recreated.
        let mut workload: Workload = workload.clone();
        if !workload.template.is_injected_by_us()
            && workload.template.metadata.annotations.remove(keys::STATUS).is_some()
        {
            let spec = &mut workload.template.spec;
            [&mut spec.containers, &mut spec.init_containers]
                .into_iter()
                .for_each(|list| list.retain(|one| !one.is_ours()));
            spec.volumes.clear();
        }
        names.extend(inventory.assess_one(&workload, &config).2.names);
    }
    names
}
