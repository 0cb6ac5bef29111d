//! The part of `check --live` that is about the sidecars' discovery streams.

use std::collections::BTreeSet;

use anyhow::Context;
use moorline_model::{checks::discovery, config::Config, finding::Finding};

use crate::{
    live::{Cluster, tunnel},
    output,
};

pub async fn findings(cluster: &Cluster, config: &Config) -> Vec<Finding> {
    match look(cluster, config).await {
        Ok(findings) => findings,
        Err(error) => {
            output::note(&format!("note: the sidecars' discovery streams are not checked, as {error:#}"));
            Vec::new()
        }
    }
}

/// This covers every namespace, because one sidecar anywhere may still need the address book.
async fn look(cluster: &Cluster, config: &Config) -> anyhow::Result<Vec<Finding>> {
    let Some(service) = cluster.installed_service().await? else { return Ok(Vec::new()) };
    let pods = cluster.injected_pods().await?;

    let mut served = BTreeSet::new();
    for replica in cluster.replicas(&service).await? {
        let port = replica.port_named("status").context("a replica has no status port")?;
        let uids = tunnel::get_from_pod(cluster, &replica, port, "/streams").await?;
        served.extend(uids.lines().map(String::from));
    }

    let cluster_id = moorline_server::installation::cluster_id(&cluster.client, config).await?;
    let consul = tunnel::reach_consul(cluster, Some(config)).await?;
    Ok(discovery::findings(&pods, &served, consul.has_address_book(&cluster_id).await?, config))
}
