//! The part of `check --live` that is about Cilium.

use moorline_model::{checks::cilium, finding::Finding, kubernetes::workload::Api};

use crate::{
    live::{Cluster, parse},
    output,
};

pub async fn finding(cluster: &Cluster) -> Option<Finding> {
    look(cluster).await.unwrap_or_else(|error| {
        output::note(&format!("note: Cilium's settings are not checked, as {error:#}"));
        None
    })
}

async fn look(cluster: &Cluster) -> anyhow::Result<Option<Finding>> {
    for namespace in cilium::NAMESPACES {
        if let Some(config_map) = cluster.get(Api::CONFIG_MAPS, Some(namespace), cilium::CONFIG_MAP).await? {
            return Ok(cilium::socket_load_balancing(&parse(&config_map["data"])?));
        }
    }
    Ok(None)
}
