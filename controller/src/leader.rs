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
use moorline_cluster::{Change, Name, Object, changes, is_served};
use moorline_model::{checks::layer_seven, config::Config, consul::catalog::ClusterId, kubernetes::ServiceCidr};
use tokio::{
    runtime::Handle,
    sync::{mpsc, watch},
    task::{JoinSet, spawn_blocking},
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
    resources::CustomResources,
    upkeep::{imports::Importer, tokens::TokenCleaner, virtual_ips::VirtualIps, waiting_pods},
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
    /// The installation's name and namespace. The Services that stand for Consul's go there.
    pub name: String,
    pub namespace: String,
    pub metrics: Metrics,
}

/// What the planner tells the loops that run beside it.
struct Upkeep {
    virtual_ip_changes: mpsc::UnboundedSender<VirtualIpChange>,
    /// The UIDs of the pods whose tokens are still in use.
    running_pods: watch::Sender<HashSet<String>>,
}

/// The watches and the writes of one term.
struct Tasks {
    running: JoinSet<()>,
    term: CancellationToken,
}

impl Tasks {
    /// The task stops with the term, even while the planner is busy and cannot stop it.
    fn spawn(&mut self, task: impl Future<Output = ()> + Send + 'static) {
        let term = self.term.clone();
        self.running.spawn(async move {
            tokio::select! {
                biased;
                () = term.cancelled() => {}
                () = task => {}
            }
        });
    }
}

impl Controller {
    /// Leads whenever it holds `lease`, until `leaving` is cancelled. Each term starts from nothing.
    pub async fn run(self, mut lease: Lease, leaving: CancellationToken) {
        let this = Arc::new(self);
        while let Some(since) = leaving.run_until_cancelled(lease.acquire()).await {
            tracing::info!(cluster = %this.cluster, "leading");
            this.clone().serve_term(&mut lease, since, leaving.child_token()).await;
            this.metrics.show(None);
        }
        lease.release().await;
    }

    /// A large plan can take seconds. So the planner has a thread of its own, where it delays neither the Lease nor a
    /// review.
    async fn serve_term(self: Arc<Self>, lease: &mut Lease, since: tokio::time::Instant, term: CancellationToken) {
        let has_address_book = lease.has_address_book.clone();
        let planners_term = term.clone();
        let planner = spawn_blocking(move || {
            let _ends_the_term = planners_term.drop_guard_ref();
            let lead = self.lead(&has_address_book, planners_term.clone());
            Handle::current().block_on(planners_term.run_until_cancelled(lead));
        });

        // The guard also stops the planner if this task is dropped.
        let ends_the_term = term.drop_guard_ref();
        if term.run_until_cancelled(lease.hold(since)).await.is_some() {
            tracing::warn!("no longer leading: the Lease could not be renewed");
        }
        drop(ends_the_term);
        if let Err(error) = planner.await {
            tracing::error!(%error, "the planner failed; starting afresh");
        }
    }

    /// One term. It returns only if one of its tasks has panicked.
    async fn lead(&self, has_address_book: &AtomicBool, term: CancellationToken) {
        let (sender, mut inputs) = mpsc::channel(BATCH);
        let (writes_are_waiting, backpressure) = watch::channel(false);
        let mut tasks = Tasks { running: JoinSet::new(), term };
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
                Some(ended) = tasks.running.join_next() => {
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

    fn watch_kubernetes(&self, sender: &mpsc::Sender<Input>, tasks: &mut Tasks) {
        tasks.spawn(self.forward(Input::Pod, sender));
        tasks.spawn(self.forward(Input::Service, sender));
        tasks.spawn(self.forward(Input::Node, sender));
        tasks.spawn(self.forward(Input::Namespace, sender));
        tasks.spawn(self.forward_service_ranges(sender));
        if self.config.sync_catalog.exports() {
            tasks.spawn(self.forward(Input::Slice, sender));
        }
    }

    fn watch_consul(&self, sender: &mpsc::Sender<Input>, backpressure: WriteBackpressure, tasks: &mut Tasks) {
        let consul = &self.consul_for_watches;
        let cluster = &self.cluster;
        tasks.spawn(foreign_entries::run(self.consul.clone(), cluster.clone(), sender.clone(), backpressure.clone()));
        for kind in layer_seven::KINDS {
            tasks.spawn(foreign_entries::demands(consul.clone(), kind, sender.clone()));
        }
        tasks.spawn(CatalogWatch::run(consul.clone(), cluster.clone(), sender.clone(), backpressure));
    }

    fn start_upkeep(&self, tasks: &mut Tasks) -> Upkeep {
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

        if self.config.connect_inject.cni.is_moorline() {
            tasks.spawn(waiting_pods::report(self.kubernetes.clone()));
        }

        if self.config.custom_resources.enabled {
            let resources = CustomResources {
                kubernetes: self.kubernetes.clone(),
                consul: self.consul.clone(),
                consul_for_watches: self.consul_for_watches.clone(),
                cluster: self.cluster.clone(),
                config: self.config.clone(),
                installation: Name::new(&self.namespace, &self.name),
                metrics: self.metrics.clone(),
            };
            tasks.spawn(resources.run());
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
