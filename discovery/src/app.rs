//! Starts the parts of the stream's server, on a thread of their own.

use std::{
    collections::BTreeSet,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use anyhow::{Context, bail};
use moorline_model::{
    config::Config, consul::catalog::ClusterId, contract::service_name::DISCOVERY_SERVICE, identity::Identity,
};
use moorline_stream::query::{Reader, ServicesWithDefaults};
use tokio::{
    net::TcpListener,
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::sleep,
};
use tokio_util::sync::CancellationToken;

use crate::{
    cluster::{Cluster, Input, watches},
    consul::{Consul, tables::Table},
    hub::Hub,
    listener::Listener,
    metrics::Metrics,
    session::{Caller, Sessions},
    status::Status,
};

/// Up to this many inputs that arrive together are worked out together.
const BATCH: usize = 256;
/// Counting goes through every stream, so it is done this often, and not for each change.
const COUNTING_PERIOD: Duration = Duration::from_secs(1);

pub struct Discovery {
    pub config: Config,
    pub cluster: ClusterId,
    /// This must have connections of its own, as those belong to the thread that has opened them.
    pub consul: moorline_consul::Client,
    pub listener: std::net::TcpListener,
    pub metrics: Metrics,
    pub status: Arc<Status>,
}

impl Discovery {
    /// Returns once `stopping` is cancelled and the last stream has ended.
    ///
    /// All the work is done on one further thread, so that no number of sidecars can delay a review or the Lease.
    pub async fn run(self, stopping: CancellationToken) -> anyhow::Result<()> {
        let (sender, outcome) = oneshot::channel();
        let work = move || drop(sender.send(moorline_process::block_on(self.serve(stopping))));
        std::thread::Builder::new().name("discovery".into()).spawn(work)?;
        outcome.await.context("the discovery stream's thread has failed")?
    }

    async fn serve(self, stopping: CancellationToken) -> anyhow::Result<()> {
        // An installation that injects no pods spends nothing on the stream, unless a sidecar from earlier days calls.
        if !self.config.connect_inject.enabled {
            self.status.note_listed();
            let listener = TcpListener::from_std(self.listener.try_clone()?)?;
            if stopping.run_until_cancelled(listener.accept()).await.is_none() {
                return Ok(());
            }
        }

        // None of these tasks ever ends by itself.
        let mut tasks = JoinSet::new();
        let (sender, mut inputs) = mpsc::channel(BATCH);
        let kubernetes = kube::Client::try_default().await.context("cannot find the API server")?;
        watches::watch_kubernetes(&kubernetes, &self.config, &sender, &mut tasks);
        tasks.spawn(watches::watch_foreign_entries(self.consul.clone(), sender.clone()));

        // A replica turns ready without Consul, so Kubernetes is read while the certificate is still awaited.
        let cluster = Arc::new(RwLock::new(Cluster::new(self.config.clone())));
        let leaf_source = self.config.consul.leaf_source_of_replicas();
        let identity = tokio::select! {
            identity = moorline_identity::follow(&self.consul, DISCOVERY_SERVICE, leaf_source, &mut tasks) => identity?,
            () = take_inputs(&mut inputs, &cluster, &self.status, &self.metrics, None) => bail!("the watches have ended"),
            () = refuse_all(&self.listener) => bail!("cannot accept sidecars' connections"),
            () = stopping.cancelled() => return Ok(()),
        };

        let own_datacenter = identity.borrow().id.datacenter.clone();
        let reader = Reader {
            consul: self.consul.clone(),
            cluster: Some(self.cluster),
            own_datacenter,
            services_with_defaults: Some(ServicesWithDefaults::default()),
        };
        let pods = cluster.clone();
        let pod_exists = move |uid: &str| pods.read().unwrap_or_else(PoisonError::into_inner).pod(uid).is_some();
        let consul = Arc::new(Consul::new(reader, Box::new(pod_exists)));
        tasks.spawn(watches::watch_imported_services(self.consul.clone(), sender.clone()));
        tasks.spawn(watches::watch_routed_services(self.consul, consul.tables.watch(Table::ConfigEntries), sender));

        let hub = Hub::new(cluster.clone(), consul.clone());
        let sessions = Sessions::new(hub.clone(), self.metrics.clone());
        let listener = Listener { sessions: sessions.clone(), identity, stopping };
        tokio::select! {
            () = listener.serve(TcpListener::from_std(self.listener)?) => Ok(()),
            () = take_inputs(&mut inputs, &cluster, &self.status, &self.metrics, Some(&hub)) => bail!("the watches have ended"),
            () = keep_counting(&sessions, &hub, &consul, &self.status) => bail!("the counting has ended"),
            ended = tasks.join_next() => bail!("a task ended that must keep running: {ended:?}"),
        }
    }
}

/// Closes each connection at once, so that its sidecar tries another replica instead of waiting for this one.
async fn refuse_all(listener: &std::net::TcpListener) {
    let Ok(listener) = listener.try_clone().and_then(TcpListener::from_std) else { return };
    loop {
        if listener.accept().await.is_err() {
            sleep(COUNTING_PERIOD).await;
        }
    }
}

async fn take_inputs(
    inputs: &mut mpsc::Receiver<Input>,
    cluster: &RwLock<Cluster>,
    status: &Status,
    metrics: &Metrics,
    hub: Option<&Hub>,
) {
    let mut batch = Vec::new();
    while inputs.recv_many(&mut batch, BATCH).await > 0 {
        let changes = {
            let mut cluster = cluster.write().unwrap_or_else(PoisonError::into_inner);
            for input in batch.drain(..) {
                cluster.take(input);
            }
            if cluster.has_listed_kubernetes() {
                status.note_listed();
            }
            // This is set also while the replica has no certificate, so that an alert sees that it serves nobody.
            metrics.sidecars.set(cluster.sidecars().len() as i64);
            cluster.update()
        };
        if let Some(hub) = hub {
            hub.cluster_changed(changes);
        }
    }
}

async fn keep_counting(sessions: &Sessions, hub: &Hub, consul: &Consul, status: &Status) {
    let metrics = &sessions.metrics;
    loop {
        metrics.subscriptions.set(hub.subscription_count() as i64);
        metrics.consul_queries.set(consul.query_count() as i64);
        {
            let cluster = hub.cluster();
            let callers = sessions.callers();
            let truthful = callers.values().filter(|caller| is_of_its_pod(caller, &cluster));
            let served: BTreeSet<String> = truthful.map(|caller| caller.pod_uid.clone()).collect();
            metrics.streams.set(callers.len() as i64);
            metrics.sidecars_served.set(served.iter().filter(|uid| cluster.sidecars().contains(*uid)).count() as i64);
            status.set_pods_served(served);
        }
        sleep(COUNTING_PERIOD).await;
    }
}

/// Whether the pod that a sidecar claims to be in has the identity of that sidecar's certificate.
fn is_of_its_pod(caller: &Caller, cluster: &Cluster) -> bool {
    let identity = cluster.pod(&caller.pod_uid).and_then(Identity::recorded);
    identity.is_some_and(|identity| identity.services.iter().any(|own| *own.name == *caller.service))
}
