//! Watches what Consul holds for this cluster, to notice changes behind our back.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use moorline_consul::{
    Client, Reply,
    catalog::{self, Node, NodeServices},
};
use moorline_model::consul::catalog::ClusterId;
use tokio::{
    sync::{Semaphore, mpsc, watch},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::task::AbortOnDropHandle;

use crate::planner::{CheckTally, Input, Observation};

/// Each holds a connection. With more nodes than this, they take turns.
const NODE_WATCHES: usize = 64;
const TURN: Duration = Duration::from_secs(5);
const PACE: Duration = Duration::from_millis(200);
/// The list of checks is read whole, so a long one is read less often: 20,000 every 3 s.
const PACE_PER_CHECK: Duration = Duration::from_micros(150);
const PACE_PER_SERVICE: Duration = Duration::from_micros(500);

/// Whether writes wait for room. Watches then pause, as they would only see those writes, and slow them down.
#[derive(Clone)]
pub(crate) struct WriteBackpressure(pub watch::Receiver<bool>);

impl WriteBackpressure {
    pub async fn over(&self) {
        let _ = self.0.clone().wait_for(|is_on| !is_on).await;
    }
}

pub(crate) struct CatalogWatch {
    backpressure: WriteBackpressure,
    consul: Client,
    cluster: ClusterId,
    inputs: mpsc::Sender<Input>,
    turns: Semaphore,
    is_crowded: AtomicBool,
}

impl CatalogWatch {
    pub async fn run(consul: Client, cluster: ClusterId, inputs: mpsc::Sender<Input>, backpressure: WriteBackpressure) {
        let this = Arc::new(Self {
            backpressure,
            consul,
            cluster,
            inputs,
            turns: Semaphore::new(NODE_WATCHES),
            is_crowded: false.into(),
        });
        tokio::join!(this.checks(), this.clone().nodes());
    }

    async fn tell(&self, observation: Observation) {
        let _ = self.inputs.send(Input::Observed(observation)).await;
    }

    async fn checks(&self) {
        let mut watch = self.consul.watch(catalog::checks_of(&self.cluster));
        loop {
            let read = |reply: &Reply| {
                let mut tally = CheckTally::default();
                reply.whole()?.each(|check| tally.add(check)).map(|()| tally)
            };
            let tally = watch.next_good("health checks", read).await;
            let pause = PACE.max(PACE_PER_CHECK * tally.count);
            self.tell(tally.into()).await;
            sleep(pause).await;
            self.backpressure.over().await;
        }
    }

    async fn nodes(self: Arc<Self>) {
        let mut watch = self.consul.watch(catalog::nodes_of(&self.cluster));
        let mut watchers: HashMap<String, AbortOnDropHandle<()>> = HashMap::new();
        loop {
            let nodes: Vec<Node> = watch.next_good("nodes", |reply| catalog::list(reply.whole()?)).await;
            let names: Vec<String> = nodes.into_iter().map(|node| node.name).collect();
            self.is_crowded.store(names.len() > NODE_WATCHES, Relaxed);
            self.tell(Observation::Nodes(names.clone())).await;
            let mut before = std::mem::take(&mut watchers);
            for name in names {
                let start = || AbortOnDropHandle::new(tokio::spawn(self.clone().services(name.clone())));
                watchers.insert(name.clone(), before.remove(&name).unwrap_or_else(start));
            }
            // A node that has left the list may only have lost its mark.
            for node in before.into_keys() {
                self.tell(Observation::of_services(&node, &NodeServices::default(), &self.cluster)).await;
            }
            sleep(PACE).await;
            self.backpressure.over().await;
        }
    }

    async fn services(self: Arc<Self>, node: String) {
        let mut watch = self.consul.watch(NodeServices::request(&node));
        loop {
            let _turn = self.turns.acquire().await;
            self.backpressure.over().await;
            let (started, is_crowded) = (Instant::now(), self.is_crowded.load(Relaxed));
            watch.set_wait(if is_crowded { TURN } else { 5 * TURN });
            // The other two watches log an outage.
            let mut pace = PACE;
            // On the heap only now, so that the thousands that wait for their turn stay small.
            if let Ok(services) = Box::pin(watch.next()).await.and_then(|reply| NodeServices::read(reply.whole()?)) {
                pace = PACE.max(PACE_PER_SERVICE * services.services.len() as u32);
                self.tell(Observation::of_services(&node, &services, &self.cluster)).await;
            }
            sleep_until(started + if is_crowded { TURN } else { pace }).await;
        }
    }
}
