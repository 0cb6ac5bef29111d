//! Sidecars that have a certificate and a stream, and carry no calls. Each subscribes to what a real one does under
//! transparent proxy, and comes back after the same pauses.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use moorline_identity::TlsIdentity;
use moorline_model::routing::chain::Target;
use moorline_process::Backoff;
use moorline_stream::{
    client::{self, Open},
    key::{ClusterKey, ConsulKey, EntryKind, Key},
    wire::{self, Subscription},
};
use moorline_tests::*;
use tokio::{runtime::Runtime, sync::watch, time::sleep};

use super::changes::Changes;
use crate::{pods::service_name, stage::Keys};

/// Each sidecar follows this many services.
pub const FOLLOWED: usize = 10;
/// These are the real sidecar's: the time over which it comes back, and its longest pause between tries.
const SPREAD: Duration = Duration::from_secs(2);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
/// The first streams are opened at this pace, as pods do not all start in the same second.
const BETWEEN_STARTS: Duration = Duration::from_micros(1000);

/// For each service, what the cluster and Consul have given it.
pub struct Workloads(Vec<Workload>);

struct Workload {
    name: String,
    keys: Keys,
    cluster_ip: IpAddr,
    pod_uids: Vec<String>,
}

impl Workloads {
    pub fn read(namespace: &Namespace, consul: &Consul, count: usize) -> Self {
        let columns = "--no-headers -o custom-columns=APP:metadata.labels.app,UID:metadata.uid";
        let mut pod_uids: HashMap<String, Vec<String>> = HashMap::new();
        for line in namespace.cluster.shell(&format!("kubectl -n {} get pods {columns}", namespace.name)).lines() {
            let (app, uid) = line.split_once(' ').unwrap();
            pod_uids.entry(app.into()).or_default().push(uid.trim().into());
        }
        let workload = |name: String| Workload {
            keys: Keys::of(consul, &name),
            cluster_ip: text(&namespace.get(&format!("services/{name}"))["spec"]["clusterIP"]).parse().unwrap(),
            pod_uids: pod_uids[&name].clone(),
            name,
        };
        Self((0..count).map(service_name).map(workload).collect())
    }
}

pub struct Fleet {
    workloads: Workloads,
    shared: Arc<Shared>,
    size: usize,
    runtime: Runtime,
}

struct Shared {
    replica: String,
    changes: Arc<Changes>,
    /// How many sidecars have a stream, and an answer on it for each of their keys.
    served: AtomicUsize,
    ended_streams: AtomicUsize,
}

impl Fleet {
    pub fn new(workloads: Workloads, replica: String, changes: Arc<Changes>) -> Self {
        let shared = Shared { replica, changes, served: AtomicUsize::new(0), ended_streams: AtomicUsize::new(0) };
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        Self { workloads, shared: shared.into(), size: 0, runtime }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn ended_streams(&self) -> usize {
        self.shared.ended_streams.load(Relaxed)
    }

    pub fn await_served(&self) {
        soon("every sidecar has all its answers", || self.shared.served.load(Relaxed) == self.size);
    }

    pub fn grow_to(&mut self, size: usize) {
        for index in self.size..size {
            self.runtime.spawn(self.sidecar(index).run());
            std::thread::sleep(BETWEEN_STARTS);
        }
        self.size = size;
        self.await_served();
    }

    /// The pods of one service call the same services, and every service has as many callers as any other.
    fn sidecar(&self, index: usize) -> Simulated {
        let Workloads(workloads) = &self.workloads;
        let own = &workloads[index % workloads.len()];
        let pod_uid = own.pod_uids[index / workloads.len()].clone();
        let followed: Vec<usize> = (1..=FOLLOWED).map(|step| (index + step * 97) % workloads.len()).collect();

        let callees = followed.iter().map(|service| &workloads[*service]);
        let mut keys: Vec<Key> =
            callees.clone().map(|callee| Key::Consul(ConsulKey::Instances(Target::whole(&callee.name)))).collect();
        for callee in callees {
            keys.push(Key::Cluster(ClusterKey::Address(callee.cluster_ip)));
            keys.push(Key::Consul(ConsulKey::Chain { service: callee.name.clone(), datacenter: String::new() }));
        }
        keys.extend([ClusterKey::Ranges, ClusterKey::Audit(pod_uid.clone())].map(Key::Cluster));
        keys.extend([ConsulKey::Exports, ConsulKey::LinkedServices, ConsulKey::Destinations].map(Key::Consul));
        for (kind, name) in
            [(EntryKind::Mesh, "mesh"), (EntryKind::ProxyDefaults, "global"), (EntryKind::ServiceDefaults, &own.name)]
        {
            keys.push(Key::Consul(ConsulKey::ConfigEntry { kind, name: name.into() }));
        }
        Simulated {
            shared: self.shared.clone(),
            identity: watch::Sender::new(own.keys.identity().into()),
            pod_uid,
            followed,
            keys,
        }
    }
}

struct Simulated {
    shared: Arc<Shared>,
    identity: watch::Sender<Arc<TlsIdentity>>,
    pod_uid: String,
    followed: Vec<usize>,
    /// Each key's id is its place here. The first ones are for the instances of `followed`.
    keys: Vec<Key>,
}

impl Simulated {
    async fn run(self) {
        let identity = self.identity.subscribe();
        let mut backoff = Backoff::up_to(LONGEST_PAUSE);
        let mut is_resumed = false;
        loop {
            let Ok(stream) = client::open(&self.shared.replica, &identity, &self.pod_uid).await else {
                backoff.wait().await;
                continue;
            };
            self.follow(stream, is_resumed).await;
            self.shared.ended_streams.fetch_add(1, Relaxed);
            is_resumed = true;
            backoff.reset();
            sleep(SPREAD.mul_f64(fastrand::f64())).await;
        }
    }

    /// Returns when the stream has ended.
    async fn follow(&self, Open { requests, mut updates }: Open, is_resumed: bool) {
        for (id, key) in self.keys.iter().enumerate() {
            let _ = requests.send(Subscription { id: id as u64, key: wire::to_json(key), is_resumed }).await;
        }
        let mut is_answered = vec![false; self.keys.len()];
        let mut is_served = false;
        let mut last_seen = [None; FOLLOWED];
        while let Ok(Some(update)) = updates.next().await {
            // A refusal sends a real sidecar to Consul, and is no answer.
            if !update.refusal.is_empty() {
                continue;
            }
            let id = update.id as usize;
            if let Some(service) = self.followed.get(id) {
                self.shared.changes.note_answer(*service, &update.answer, &mut last_seen[id]);
            }
            is_answered[id] = true;
            if !is_served && !is_answered.contains(&false) {
                is_served = true;
                self.shared.served.fetch_add(1, Relaxed);
            }
        }
        if is_served {
            self.shared.served.fetch_sub(1, Relaxed);
        }
    }
}
