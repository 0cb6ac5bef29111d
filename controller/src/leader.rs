//! What the leading replica runs. It feeds the planner what the watches see, and has its effects carried out.

use std::{
    collections::HashSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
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
    planner::{Input, Planner, VirtualIpChange},
    upkeep::{imports::Importer, tokens::TokenCleaner, virtual_ips::VirtualIps},
};

/// Up to this many inputs that arrive together are planned for together.
const BATCH: usize = 256;
/// Counting goes through every pod, so it is done this often, and not for each input.
const METRICS_PERIOD: Duration = Duration::from_secs(1);

pub struct Controller {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    /// This has connections of its own, so that the blocking queries which a lost term leaves cannot hold up a write.
    pub consul_for_watches: moorline_consul::Client,
    pub config: Config,
    pub cluster: ClusterId,
    /// Where the Services that stand for Consul's go.
    pub namespace: String,
    pub metrics: Metrics,
}

/// What the planner tells the loops that run beside it.
struct Upkeep {
    virtual_ip_changes: mpsc::UnboundedSender<VirtualIpChange>,
    /// The UIDs of the pods whose tokens are still in use.
    running_pods: watch::Sender<HashSet<String>>,
}

impl Controller {
    /// Leads whenever it holds `lease`, until `leaving` is cancelled. Each term starts from nothing.
    pub async fn run(self, mut lease: Lease, leaving: CancellationToken) {
        let has_address_book = lease.has_address_book.clone();
        let terms = async {
            loop {
                let since = lease.acquire().await;
                tracing::info!(cluster = %self.cluster, "leading");
                tokio::select! {
                    biased;
                    () = lease.hold(since) => tracing::warn!("no longer leading: the Lease could not be renewed"),
                    () = self.lead(&has_address_book) => {}
                }
                self.metrics.show(None);
            }
        };
        leaving.run_until_cancelled(terms).await;
        self.metrics.show(None);
        lease.release().await;
    }

    /// One term. It returns only if one of its tasks has panicked.
    async fn lead(&self, has_address_book: &AtomicBool) {
        let (sender, mut inputs) = mpsc::channel(BATCH);
        let (writes_are_waiting, backpressure) = watch::channel(false);
        // Dropping this set ends every watch, and every write under way.
        let mut tasks = JoinSet::new();
        self.watch_kubernetes(&sender, &mut tasks);
        self.watch_consul(&sender, WriteBackpressure(backpressure), &mut tasks);
        let upkeep = self.start_upkeep(&mut tasks);

        let executor = Arc::new(Executor::new(self.kubernetes.clone(), self.consul.clone(), self.cluster.clone()));
        let mut planner = Planner::new(self.config.clone(), self.cluster.clone());
        if has_address_book.load(Relaxed) {
            planner.take(Input::AddressBookFound, Instant::now());
        }
        let mut metrics_timer = interval(METRICS_PERIOD);
        metrics_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut batch = Vec::new();
        let mut tokens_may_be_left = false;
        loop {
            let deadline = planner.next_deadline();
            tokio::select! {
                _ = inputs.recv_many(&mut batch, BATCH) => {}
                () = sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {}
                Some(ended) = tasks.join_next() => {
                    if let Err(error) = ended {
                        tracing::error!(%error, "a task failed; starting afresh");
                        return;
                    }
                }
                _ = metrics_timer.tick() => {
                    self.metrics.show(Some(planner.counts()));
                    if self.config.consul.acls.enabled && planner.is_complete() && tokens_may_be_left {
                        tokens_may_be_left = false;
                        upkeep.running_pods.send_replace(planner.running_pods().map(String::from).collect());
                    }
                }
            }

            for input in batch.drain(..) {
                tokens_may_be_left |= may_end_a_pod(&input);
                planner.take(input, Instant::now());
            }
            for effect in planner.plan(Instant::now()) {
                let executor = executor.clone();
                let sender = sender.clone();
                tasks.spawn(async move {
                    if let Some(result) = executor.run(effect).await {
                        let _ = sender.send(result).await;
                    }
                });
            }
            has_address_book.store(planner.keeps_an_address_book(), Relaxed);
            for change in planner.take_virtual_ip_changes() {
                let _ = upkeep.virtual_ip_changes.send(change);
            }
            let is_saturated = planner.is_saturated();
            if *writes_are_waiting.borrow() != is_saturated {
                writes_are_waiting.send_replace(is_saturated);
            }
        }
    }

    fn watch_kubernetes(&self, sender: &mpsc::Sender<Input>, tasks: &mut JoinSet<()>) {
        tasks.spawn(self.forward(Input::Pod, sender));
        tasks.spawn(self.forward(Input::Service, sender));
        tasks.spawn(self.forward(Input::Node, sender));
        tasks.spawn(self.forward(Input::Namespace, sender));
        tasks.spawn(self.forward_service_ranges(sender));
        if self.config.sync_catalog.exports() {
            tasks.spawn(self.forward(Input::Slice, sender));
        }
    }

    fn watch_consul(&self, sender: &mpsc::Sender<Input>, backpressure: WriteBackpressure, tasks: &mut JoinSet<()>) {
        let consul = &self.consul_for_watches;
        let cluster = &self.cluster;
        tasks.spawn(foreign_entries::run(self.consul.clone(), cluster.clone(), sender.clone(), backpressure.clone()));
        for kind in layer_seven::KINDS {
            tasks.spawn(foreign_entries::demands(consul.clone(), kind, sender.clone()));
        }
        tasks.spawn(CatalogWatch::run(consul.clone(), cluster.clone(), sender.clone(), backpressure));
    }

    fn start_upkeep(&self, tasks: &mut JoinSet<()>) -> Upkeep {
        let (virtual_ip_changes, changes_to_make) = mpsc::unbounded_channel();
        tasks.spawn(VirtualIps::new(self.consul.clone()).run(changes_to_make));

        if self.config.sync_catalog.imports() {
            let importer = Importer {
                kubernetes: self.kubernetes.clone(),
                consul: self.consul.clone(),
                cluster: self.cluster.clone(),
                config: self.config.clone(),
                namespace: self.namespace.clone(),
            };
            tasks.spawn(importer.run());
        }

        let (running_pods, running_pods_to_spare) = watch::channel(HashSet::new());
        if self.config.consul.acls.enabled {
            let cleaner = TokenCleaner {
                kubernetes: self.kubernetes.clone(),
                consul: self.consul.clone(),
                cluster: self.cluster.clone(),
                auth_method: self.config.consul.acls.auth_method.clone(),
            };
            tasks.spawn(cleaner.run(running_pods_to_spare));
        }
        Upkeep { virtual_ip_changes, running_pods }
    }

    /// Kubernetes has ServiceCIDRs from 1.33 on. Before that, the planner is told that there are none.
    fn forward_service_ranges(&self, sender: &mpsc::Sender<Input>) -> impl Future<Output = ()> + use<> {
        let forward = self.forward(Input::ServiceRange, sender);
        let client = self.kubernetes.clone();
        let sender = sender.clone();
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
        let mut changes = changes::<T>(&self.kubernetes).boxed();
        let sender = sender.clone();
        async move {
            while let Some(change) = changes.next().await {
                let _ = sender.send(wrap(change.into())).await;
            }
        }
    }
}

fn may_end_a_pod(input: &Input) -> bool {
    let Input::Pod(change) = input else { return false };
    match &**change {
        Change::Put(pod) => pod.has_ended(),
        Change::Gone(_) | Change::Listed(_) => true,
    }
}
