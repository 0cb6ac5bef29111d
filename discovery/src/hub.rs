//! Keeps one answer for each key, and hands each change to all of that key's subscribers.

pub(crate) mod outbox;

use std::{
    collections::{HashMap, HashSet},
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError, RwLock},
};

use bytes::Bytes;
use moorline_stream::{
    key::{ClusterKey, ConsulKey, Key},
    wire,
};
use outbox::Outbox;

use crate::{
    cluster::{Changes, Cluster},
    consul::{Consul, Following, News, Share},
};

/// What the sidecars of one service may hold. A key counts if nobody else had asked for it.
#[derive(Clone, Copy)]
struct Limits {
    keys: usize,
    subscriptions: usize,
}

/// These bound one service's load on Consul. Past them, its sidecars read Consul themselves.
const OF_CONSUL: Limits = Limits { keys: 2 * wire::MAX_SUBSCRIPTIONS, subscriptions: 500_000 };
/// These only bound memory. They are wider, as nothing but a replica can answer for an address.
const OF_THE_CLUSTER: Limits = Limits { keys: 16 * wire::MAX_SUBSCRIPTIONS, subscriptions: 1_000_000 };

pub(crate) struct Hub {
    cluster: Arc<RwLock<Cluster>>,
    consul: Arc<Consul>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    topics: HashMap<Arc<Key>, Topic>,
    /// The keys that each kind of change concerns.
    by_cause: HashMap<Cause, HashSet<Arc<Key>>>,
    /// What the sidecars of each service hold.
    usage: HashMap<Arc<str>, Usage>,
}

/// One key with its subscribers.
struct Topic {
    /// This is `None` until it is known.
    answer: Option<Bytes>,
    is_cut_off: bool,
    subscribers: HashMap<SubscriberId, Arc<Outbox>>,
    /// The service whose sidecar asked first.
    asked_by: Arc<str>,
    /// Only a key that is read from Consul has this.
    following: Option<Following>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SubscriberId {
    stream: u64,
    subscription: u64,
}

#[derive(Default)]
struct Usage {
    of_consul: Held,
    of_the_cluster: Held,
    share: Arc<Share>,
}

#[derive(Default, PartialEq)]
struct Held {
    keys: usize,
    subscriptions: usize,
}

impl Usage {
    fn of(&mut self, key: &Key) -> &mut Held {
        match key {
            Key::Consul(_) => &mut self.of_consul,
            Key::Cluster(_) => &mut self.of_the_cluster,
        }
    }
}

/// What changes an answer, as far as the caches of Kubernetes can tell.
#[derive(PartialEq, Eq, Hash)]
enum Cause {
    Address(IpAddr),
    Ranges,
    Nodes,
    Namespaces,
    /// The pod with this UID.
    Pod(String),
    /// A pod of the Consul service with this name, which is in lower case.
    PodOf(String),
    /// A prepared query does not say which service it is for.
    AnyPod,
}

fn causes_of(key: &Key) -> Vec<Cause> {
    match key {
        Key::Cluster(ClusterKey::Ranges | ClusterKey::ExternalAddress(_)) => vec![Cause::Ranges],
        Key::Cluster(ClusterKey::Address(address)) => vec![Cause::Address(*address)],
        Key::Cluster(ClusterKey::Endpoints(key)) if key.node.is_empty() => vec![Cause::Address(key.cluster_ip.ip())],
        Key::Cluster(ClusterKey::Endpoints(key)) => vec![Cause::Address(key.cluster_ip.ip()), Cause::Nodes],
        Key::Cluster(ClusterKey::Audit(uid)) => vec![Cause::Pod(uid.clone()), Cause::Namespaces],
        Key::Consul(key @ (ConsulKey::Instances(_) | ConsulKey::Records { .. })) => {
            vec![Cause::PodOf(key.name().to_ascii_lowercase())]
        }
        Key::Consul(ConsulKey::PreparedQuery(_)) => vec![Cause::AnyPod],
        Key::Consul(_) => Vec::new(),
    }
}

/// One sidecar's stream.
pub(crate) struct Subscriber {
    pub stream: u64,
    /// The service in its certificate.
    pub service: Arc<str>,
    pub outbox: Arc<Outbox>,
}

/// The sidecars of a service hold as much as they may.
pub(crate) struct OverLimit;

impl Hub {
    pub fn new(cluster: Arc<RwLock<Cluster>>, consul: Arc<Consul>) -> Arc<Self> {
        Arc::new(Self { cluster, consul, state: Mutex::default() })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn cluster(&self) -> std::sync::RwLockReadGuard<'_, Cluster> {
        self.cluster.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn subscription_count(&self) -> usize {
        self.state()
            .usage
            .values()
            .map(|usage| usage.of_consul.subscriptions + usage.of_the_cluster.subscriptions)
            .sum()
    }

    /// Gives the copy of the key that all its subscribers share. `is_awaited` says that a call waits for the answer.
    pub fn subscribe(
        self: &Arc<Self>,
        subscriber: &Subscriber,
        id: u64,
        key: Key,
        is_awaited: bool,
    ) -> Result<Arc<Key>, OverLimit> {
        let State { topics, by_cause, usage } = &mut *self.state();
        let usage = usage.entry(subscriber.service.clone()).or_default();
        let limits = if matches!(key, Key::Consul(_)) { OF_CONSUL } else { OF_THE_CLUSTER };
        if usage.of(&key).subscriptions >= limits.subscriptions {
            return Err(OverLimit);
        }
        let key = match topics.get_key_value(&key) {
            Some((shared, _)) => shared.clone(),
            None if usage.of(&key).keys >= limits.keys => return Err(OverLimit),
            None => Arc::new(key),
        };
        usage.of(&key).subscriptions += 1;

        let topic = topics.entry(key.clone()).or_insert_with(|| {
            usage.of(&key).keys += 1;
            for cause in causes_of(&key) {
                by_cause.entry(cause).or_default().insert(key.clone());
            }
            self.open_topic(&key, subscriber, &usage.share, is_awaited)
        });
        if let Some(following) = &topic.following {
            following.note_subscriber(&usage.share, is_awaited);
        }
        topic.tell(&subscriber.outbox, id);
        topic
            .subscribers
            .insert(SubscriberId { stream: subscriber.stream, subscription: id }, subscriber.outbox.clone());
        Ok(key)
    }

    fn open_topic(self: &Arc<Self>, key: &Arc<Key>, first: &Subscriber, share: &Arc<Share>, is_awaited: bool) -> Topic {
        let mut topic = Topic {
            answer: None,
            is_cut_off: false,
            subscribers: HashMap::new(),
            asked_by: first.service.clone(),
            following: None,
        };
        match &**key {
            Key::Cluster(key) => topic.answer = Some(self.cluster().answer(key)),
            Key::Consul(consul_key) => {
                let hub = self.clone();
                let key = key.clone();
                let publish = move |news| {
                    if let Some(topic) = hub.state().topics.get_mut(&key) {
                        topic.publish(news);
                    }
                };
                topic.following = Some(self.consul.follow(consul_key.clone(), share, is_awaited, publish));
            }
        }
        topic
    }

    pub fn unsubscribe(&self, subscriber: &Subscriber, id: u64, key: &Key) {
        let mut state = self.state();
        let Some(topic) = state.topics.get_mut(key) else { return };
        topic.subscribers.remove(&SubscriberId { stream: subscriber.stream, subscription: id });
        if topic.subscribers.is_empty() {
            state.close_topic(key);
        }
        state.release(&subscriber.service, |usage| usage.of(key).subscriptions -= 1);
    }

    /// Answers anew what the cluster's changes concern.
    pub fn cluster_changed(&self, changes: Changes) {
        let mut causes: Vec<Cause> = changes.addresses.into_iter().map(Cause::Address).collect();
        causes.extend(changes.consul_services.iter().map(|name| Cause::PodOf(name.to_ascii_lowercase())));
        causes.extend(changes.ranges.then_some(Cause::Ranges));
        causes.extend((!changes.consul_services.is_empty()).then_some(Cause::AnyPod));
        causes.extend(changes.nodes.then_some(Cause::Nodes));
        causes.extend(changes.namespaces.then_some(Cause::Namespaces));
        causes.extend(changes.pods.into_iter().map(Cause::Pod));

        let State { topics, by_cause, .. } = &mut *self.state();
        let cluster = self.cluster();
        for key in causes.iter().filter_map(|cause| by_cause.get(cause)).flatten() {
            let Some(topic) = topics.get_mut(key) else { continue };
            if let Key::Cluster(key) = &**key {
                topic.publish(News::Answer(cluster.answer(key)));
            } else if let Some(following) = &topic.following {
                following.note_pod_change();
            }
        }
    }
}

impl State {
    fn close_topic(&mut self, key: &Key) {
        let Some(topic) = self.topics.remove(key) else { return };
        for cause in causes_of(key) {
            let Some(keys) = self.by_cause.get_mut(&cause) else { continue };
            keys.remove(key);
            if keys.is_empty() {
                self.by_cause.remove(&cause);
            }
        }
        self.release(&topic.asked_by, |usage| usage.of(key).keys -= 1);
    }

    fn release(&mut self, service: &str, count_down: impl FnOnce(&mut Usage)) {
        let Some(usage) = self.usage.get_mut(service) else { return };
        count_down(usage);
        if usage.of_consul == Held::default() && usage.of_the_cluster == Held::default() {
            self.usage.remove(service);
        }
    }
}

impl Topic {
    fn publish(&mut self, news: News) {
        let was_cut_off = self.is_cut_off;
        self.is_cut_off = matches!(news, News::CutOff);
        if let News::Answer(answer) = news {
            if !was_cut_off && self.answer.as_ref() == Some(&answer) {
                return;
            }
            self.answer = Some(answer);
        }
        for (id, outbox) in &self.subscribers {
            self.tell(outbox, id.subscription);
        }
    }

    fn tell(&self, outbox: &Outbox, id: u64) {
        if self.is_cut_off {
            outbox.put_cut_off(id, self.answer.as_ref());
        } else if let Some(answer) = &self.answer {
            outbox.put_answer(id, answer);
        }
    }
}
