//! The part of `check --live` that is about audit mode. The sidecars are asked, as only they know whether they are in it.

use moorline_model::{
    annotations::settings,
    checks::audit,
    config::Config,
    contract::keys,
    finding::Finding,
    kubernetes::{Pod, workload::Kind},
};

use crate::{
    inventory::Inventory,
    live::{
        Cluster,
        sidecars::{self, NotAsked},
    },
    output,
};

pub async fn findings(cluster: &Cluster, inventory: &Inventory<'_>, config: &Config) -> Vec<Finding> {
    if !config.connect_inject.allow_audit {
        return Vec::new();
    }
    look(cluster, inventory, config).await.unwrap_or_else(|error| {
        output::note(&format!("note: audit mode is not checked, as {error:#}"));
        Vec::new()
    })
}

async fn look(cluster: &Cluster, inventory: &Inventory<'_>, config: &Config) -> anyhow::Result<Vec<Finding>> {
    // consul-k8s's pods have this label too, and all of those have Envoy.
    let mut pods: Vec<Pod> = cluster.list_as(Kind::Pod.api(), cluster.only_namespace.as_deref(), keys::STATUS).await?;
    pods.retain(|pod| {
        pod.may_have_a_running_sidecar()
            && settings::asks_for_audit(pod, inventory.namespaces.get(&pod.metadata.namespace))
    });

    let mut enforcing = Vec::new();
    let mut silent = Vec::new();
    for (pod, answer) in sidecars::traffic_of_all(cluster, &pods, config).await {
        match answer {
            Ok(traffic) if traffic.is_audited => {}
            Ok(_) | Err(NotAsked::Envoy | NotAsked::Older) => enforcing.push(pod),
            Err(cause) => silent.push((pod, cause)),
        }
    }
    if let Some((pod, cause)) = silent.first() {
        let first = pod.metadata.path();
        output::note(&format!("note: audit mode is not checked on {} pod(s), such as {first}: {cause}", silent.len()));
    }
    Ok(audit::on_running_pods(&enforcing))
}
