//! Keeps Consul's config entries equal to the custom resources, unless consul-k8s's controller does.

mod consul_k8s;
pub(crate) mod definitions;
mod job;
mod known;
mod owned_list;
mod reconciler;
mod schedule;
mod status;
mod watches;
mod writes;

use std::{sync::Arc, time::Duration};

use anyhow::Context;
use moorline_cluster::Name;
use moorline_consul::config_entries::ConfigEntries;
use moorline_model::{
    config::Config,
    consul::{catalog::ClusterId, servers::Feature},
    resources::{self, entry::Writer},
};
use tokio::time::sleep;

use self::{
    consul_k8s::TheirController, definitions::Definitions, known::Known, owned_list::OwnedList, reconciler::Reconciler,
    writes::Writes,
};
use crate::metrics::{Metrics, ResourceCounts};

/// Helm changes the definitions before it starts consul-k8s's controller, which gets this long to show itself.
const BEFORE_STARTING_AFRESH: Duration = Duration::from_secs(3);
/// This only looks at what the client has learnt of the servers.
const SERVERS_PERIOD: Duration = Duration::from_secs(10);

pub(crate) struct CustomResources {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub consul_for_watches: moorline_consul::Client,
    pub cluster: ClusterId,
    pub config: Config,
    pub installation: Name,
    pub metrics: Metrics,
}

impl CustomResources {
    /// Never returns.
    pub async fn run(self) {
        let usual_namespaces = [self.installation.namespace.clone(), self.config.consul.namespace.clone()];
        let mut theirs = TheirController::watch(&self.kubernetes, usual_namespaces);
        let mut last_failure = String::new();
        loop {
            if let Some(sign) = theirs.sign().await {
                let finding = resources::consul_k8s::is_running(&sign);
                tracing::warn!(code = finding.code.as_str(), "{}", finding.one_line());
                theirs.until_stopped().await;
            }
            let ended = tokio::select! {
                () = theirs.until_running() => Ok(()),
                ended = self.serve() => ended,
            };
            self.metrics.show_resources(&ResourceCounts::default());
            let failure = ended.err().map(|error| moorline_process::describe(&*error)).unwrap_or_default();
            if !failure.is_empty() && failure != last_failure {
                tracing::warn!(error = failure, "cannot serve the custom resources; retrying");
            }
            last_failure = failure;
            sleep(BEFORE_STARTING_AFRESH).await;
        }
    }

    /// Returns when a definition or Consul's version has changed. All is then read afresh, so that no resource of an
    /// earlier definition can be taken for one that a user has deleted.
    async fn serve(&self) -> anyhow::Result<()> {
        let definitions = Definitions::take_over(&self.kubernetes).await?;
        let owned = OwnedList::read(&self.kubernetes, &self.installation).await?;
        let servers = self.consul.servers().await?;
        let datacenter = servers.datacenter.clone().context("Consul does not tell its datacenter")?;
        tracing::info!("serving the custom resources");

        let entries = ConfigEntries {
            consul: self.consul.clone(),
            datacenter: self.config.custom_resources.primary_datacenter.clone(),
            has_intention_entries: servers.have(Feature::IntentionEntries),
        };
        let for_watches = ConfigEntries { consul: self.consul_for_watches.clone(), ..entries.clone() };
        let (inputs, _watches) = watches::start(&self.kubernetes, &for_watches);
        let writes = Writes {
            entries,
            writer: Writer { cluster: self.cluster.clone(), datacenter },
            servers: Arc::clone(&servers),
        };
        let reconciler = Reconciler {
            kubernetes: &self.kubernetes,
            config: &self.config,
            definitions: &definitions,
            metrics: &self.metrics,
            known: Known::default(),
            schedule: Default::default(),
            owned,
            writes,
        };
        let until_upgraded = async {
            while !self.consul.servers().await.is_ok_and(|now| now.versions != servers.versions) {
                sleep(SERVERS_PERIOD).await;
            }
        };
        tokio::select! {
            () = definitions.until_changed() => Ok(()),
            () = until_upgraded => Ok(()),
            ended = reconciler.run(inputs) => ended,
        }
    }
}
