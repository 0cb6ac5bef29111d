//! What `check` and `graph` look at: files, a cluster, or both.

use std::path::PathBuf;

use anyhow::ensure;
use moorline_model::config::Config;

use crate::{
    input,
    inventory::Inventory,
    live::{Cluster, ClusterArgs, Listed},
    values,
};

/// Values do not tell where they are installed, and the manual has the chart in this namespace.
const USUAL_RELEASE_NAMESPACE: &str = "moorline";

#[derive(clap::Args)]
pub struct Scope {
    /// Manifests; - is standard input
    #[arg(value_name = "FILE|DIR|-", required_unless_present = "live")]
    pub paths: Vec<PathBuf>,
    /// Read the running cluster, with any files applied to it
    #[arg(long)]
    live: bool,
    /// The chart's values, to judge as the installed webhook would [with --live: those installed]
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    #[command(flatten)]
    target: ClusterArgs,
}

impl Scope {
    /// The cluster and the chart's values, for a command that reads no workloads.
    pub async fn cluster_alone(&self) -> anyhow::Result<(Cluster, Config)> {
        let cluster = Cluster::connect(&self.target).await?;
        let mut config = if self.values.is_empty() {
            cluster.installed_config_or_default().await
        } else {
            values::load(&self.values)?
        };
        config.installed_in(USUAL_RELEASE_NAMESPACE);
        Ok((cluster, config))
    }

    /// Reads all that is in scope, and gives it to `look`, with the cluster if there is one.
    pub async fn look<T>(
        &self,
        look: impl AsyncFnOnce(&Inventory<'_>, &Config, Option<&Cluster>) -> T,
    ) -> anyhow::Result<T> {
        let mut config = values::load(&self.values)?;
        let sources = input::gather(&self.paths)?;
        let no_file = input::Source::decode("the cluster".into(), b"")?;
        let mut inventory = Inventory::default();

        // The cluster's objects come first, so that those of the files replace them.
        let cluster = if self.live { Some(Cluster::connect(&self.target).await?) } else { None };
        if let Some(cluster) = &cluster {
            if self.values.is_empty() {
                config = cluster.installed_config_or_default().await;
            }
            for Listed { api, value } in cluster.inventory(self.target.namespace.as_deref()).await? {
                let object = input::Object {
                    source: &no_file,
                    lines: Default::default(),
                    at: String::new(),
                    api_version: api.api_version.into(),
                    kind: api.kind.into(),
                    value,
                };
                inventory.add(&object, "", false)?;
            }
        }

        config.installed_in(USUAL_RELEASE_NAMESPACE);

        let namespace = match &cluster {
            Some(cluster) => &cluster.namespace,
            None => self.target.namespace.as_deref().unwrap_or("default"),
        };
        let mut objects = 0;
        input::for_each_object(&sources, |object| {
            objects += 1;
            inventory.add(&object, namespace, true)
        })?;
        ensure!(objects > 0 || self.paths.is_empty(), input::EMPTY);
        inventory.finish();
        let outcome = look(&inventory, &config, cluster.as_ref()).await;
        // The command is about to end, and freeing a large inventory piece by piece would take a tenth of its time.
        std::mem::forget(inventory);
        Ok(outcome)
    }
}
