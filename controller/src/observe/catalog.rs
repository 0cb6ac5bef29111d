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

/// Each watch of a node holds one of the 80 connections that the watches have. With more nodes than this, they take turns.
const NODE_WATCHES: usize = 64;
/// A node is watched for this long before the next gets its turn.
const TURN: Duration = Duration::from_secs(5);
/// Where no node waits for a turn, a query blocks for longer, but still under the 30 s at which proxies cut it.
const UNCROWDED_WAIT: Duration = Duration::from_secs(25);
/// A watch pauses at least this long between two answers, so that a burst of writes costs few reads.
const PACE: Duration = Duration::from_millis(200);
/// The list of checks is read whole, so a long one is read less often: 20,000 every 3 s.
const PACE_PER_CHECK: Duration = Duration::from_micros(150);
/// A node's entries are read whole too, and each is several times the size of a check.
const PACE_PER_SERVICE: Duration = Duration::from_micros(500);

/// Whether writes wait for room. Watches then pause, as they would only see those writes, and slow them down.
#[derive(Clone)]
pub(crate) struct WriteBackpressure(pub watch::Receiver<bool>);

impl WriteBackpressure {
    pub async fn until_off(&self) {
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
                reply.whole()?.each(|check| tally.add(check))?;
                Ok(tally)
            };
            let tally = watch.next_good("health checks", read).await;
            let pause = PACE.max(PACE_PER_CHECK * tally.count);
            self.tell(tally.into()).await;
            sleep(pause).await;
            self.backpressure.until_off().await;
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
                let watcher = match before.remove(&name) {
                    Some(running) => running,
                    None => AbortOnDropHandle::new(tokio::spawn(self.clone().services(name.clone()))),
                };
                watchers.insert(name, watcher);
            }
            // A node that has left the list may only have lost its mark.
            for node in before.into_keys() {
                self.tell(Observation::of_services(&node, &NodeServices::default(), &self.cluster)).await;
            }
            sleep(PACE).await;
            self.backpressure.until_off().await;
        }
    }

    async fn services(self: Arc<Self>, node: String) {
        let mut watch = self.consul.watch(NodeServices::request(&node));
        loop {
            let _turn = self.turns.acquire().await;
            self.backpressure.until_off().await;
            let started = Instant::now();
            let is_crowded = self.is_crowded.load(Relaxed);
            watch.set_wait(if is_crowded { TURN } else { UNCROWDED_WAIT });
            // The request goes on the heap only now, so that the thousands of nodes which wait for their turn stay small.
            let reply = Box::pin(watch.next()).await;
            let mut pace = PACE;
            // A failure is passed over, as the other two watches log an outage.
            if let Ok(services) = reply.and_then(|reply| NodeServices::read(reply.whole()?)) {
                pace = PACE.max(PACE_PER_SERVICE * services.services.len() as u32);
                self.tell(Observation::of_services(&node, &services, &self.cluster)).await;
            }
            sleep_until(started + if is_crowded { TURN } else { pace }).await;
        }
    }
}
