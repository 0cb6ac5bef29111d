//! What the leading replica runs: watches into the planner, and its effects out.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use futures::StreamExt;
use moorline_cluster::{Change, Object, changes, is_served};
use moorline_model::{checks::layer_seven, config::Config, consul::catalog::ClusterId, kubernetes::ServiceCidr};
use tokio::{
    sync::{mpsc, watch},
    task::JoinSet,
    time::{MissedTickBehavior, interval, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    election::Lease,
    execute::Executor,
    metrics::Metrics,
    observe::{
        catalog::{CatalogWatch, WriteBackpressure},
        foreign_entries,
    },
    planner::{Input, Planner},
    upkeep::{imports::Importer, tokens::TokenCleaner, virtual_ips::VirtualIps},
};

/// Inputs that arrive together are planned for together.
const BATCH: usize = 256;
const METRICS_PERIOD: Duration = Duration::from_secs(1);

pub struct Controller {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub config: Config,
    pub cluster: ClusterId,
    /// Where the Services that stand for Consul's go.
    pub namespace: String,
    pub metrics: Metrics,
}

impl Controller {
    /// Leads whenever it holds `lease`, until `leaving` is cancelled. Each term starts from nothing.
    pub async fn run(self, mut lease: Lease, leaving: CancellationToken) {
        let terms = async {
            loop {
                let since = lease.acquire().await;
                tracing::info!(cluster = %self.cluster, "leading");
                tokio::select! {
                    biased;
                    () = lease.hold(since) => tracing::warn!("no longer leading: the Lease could not be renewed"),
                    () = self.lead() => {}
                }
                self.metrics.show(None);
            }
        };
        leaving.run_until_cancelled(terms).await;
        self.metrics.show(None);
        lease.release().await;
    }

    async fn lead(&self) {
        let (sender, mut inputs) = mpsc::channel(BATCH);
        let (running, running_seen) = watch::channel(HashSet::new());
        let (is_saturated, backpressure) = watch::channel(false);
        // Dropping this ends every watch and every write under way.
        let mut work = JoinSet::new();
        work.spawn(self.forward(Input::Pod, &sender));
        work.spawn(self.forward(Input::Service, &sender));
        work.spawn(self.forward(Input::Node, &sender));
        work.spawn(self.forward(Input::Namespace, &sender));
        work.spawn(self.forward_service_ranges(&sender));
        work.spawn(foreign_entries::run(self.consul.clone(), sender.clone(), WriteBackpressure(backpressure.clone())));
        for kind in layer_seven::KINDS {
            work.spawn(foreign_entries::demands(self.consul.clone(), kind, sender.clone()));
        }
        work.spawn(CatalogWatch::run(
            self.consul.clone(),
            self.cluster.clone(),
            sender.clone(),
            WriteBackpressure(backpressure),
        ));
        let (kubernetes, consul, cluster) = (self.kubernetes.clone(), self.consul.clone(), self.cluster.clone());
        let executor = Arc::new(Executor::new(kubernetes.clone(), consul.clone(), cluster.clone()));
        let (virtual_ip_changes, changes_to_make) = mpsc::unbounded_channel();
        work.spawn(VirtualIps::new(consul.clone()).run(changes_to_make));
        if self.config.sync_catalog.exports() {
            work.spawn(self.forward(Input::Slice, &sender));
        }
        if self.config.sync_catalog.imports() {
            let (kubernetes, consul, cluster) = (kubernetes.clone(), consul.clone(), cluster.clone());
            work.spawn(
                Importer {
                    kubernetes,
                    consul,
                    cluster,
                    config: self.config.clone(),
                    namespace: self.namespace.clone(),
                }
                .run(),
            );
        }
        let acls = &self.config.consul.acls;
        if acls.enabled {
            work.spawn(
                TokenCleaner { kubernetes, consul, cluster, auth_method: acls.auth_method.clone() }.run(running_seen),
            );
        }

        let mut planner = Planner::new(self.config.clone(), self.cluster.clone());
        let (mut counts, mut batch, mut has_lost_pods) = (interval(METRICS_PERIOD), Vec::new(), false);
        counts.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let deadline = planner.next_deadline();
            tokio::select! {
                _ = inputs.recv_many(&mut batch, BATCH) => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
                Some(ended) = work.join_next() => {
                    if let Err(error) = ended {
                        return tracing::error!(%error, "a task failed; starting afresh");
                    }
                }
                _ = counts.tick() => {
                    self.metrics.show(Some(planner.counts()));
                    if acls.enabled && planner.is_complete() && std::mem::take(&mut has_lost_pods) {
                        running.send_replace(planner.running_pods().map(String::from).collect());
                    }
                }
            }
            for input in batch.drain(..) {
                has_lost_pods |=
                    matches!(&input, Input::Pod(change) if !matches!(&**change, Change::Put(pod) if !pod.has_ended()));
                planner.take(input, Instant::now());
            }
            for effect in planner.plan(Instant::now()) {
                let (executor, sender) = (executor.clone(), sender.clone());
                work.spawn(async move {
                    if let Some(result) = executor.run(effect).await {
                        let _ = sender.send(result).await;
                    }
                });
            }
            for change in planner.take_virtual_ip_changes() {
                let _ = virtual_ip_changes.send(change);
            }
            is_saturated.send_if_modified(|was| std::mem::replace(was, planner.is_saturated()) != *was);
        }
    }

    /// Kubernetes has these from 1.33 on.
    fn forward_service_ranges(&self, sender: &mpsc::Sender<Input>) -> impl Future<Output = ()> + use<> {
        let (forward, client, sender) =
            (self.forward(Input::ServiceRange, sender), self.kubernetes.clone(), sender.clone());
        async move {
            if is_served::<ServiceCidr>(&client).await {
                forward.await;
            }
            let _ = sender.send(Input::ServiceRange(Change::Listed(HashSet::new()).into())).await;
        }
    }

    fn forward<T: Object>(
        &self,
        wrap: fn(Box<Change<T>>) -> Input,
        sender: &mpsc::Sender<Input>,
    ) -> impl Future<Output = ()> + use<T> {
        let (mut changes, sender) = (changes::<T>(&self.kubernetes).boxed(), sender.clone());
        async move {
            while let Some(change) = changes.next().await {
                let _ = sender.send(wrap(change.into())).await;
            }
        }
    }
}
