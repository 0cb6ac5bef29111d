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
    consul::{Consul, Following, Share},
};

/// The sidecars of one service can have a replica keep this many answers that nobody had asked for before, and hold this
/// many subscriptions. The first bounds their load on Consul, and the second their memory.
const MAX_KEYS_OF_A_SERVICE: usize = 2 * wire::MAX_SUBSCRIPTIONS;
const MAX_SUBSCRIPTIONS_OF_A_SERVICE: usize = 500_000;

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
    keys: usize,
    subscriptions: usize,
    share: Arc<Share>,
}

/// What changes an answer, as far as the caches of Kubernetes can tell.
#[derive(PartialEq, Eq, Hash)]
enum Cause {
    Address(IpAddr),
    Ranges,
    Nodes,
    /// A pod of the Consul service with this name, which is in lower case.
    PodOf(String),
}

fn causes_of(key: &Key) -> Vec<Cause> {
    match key {
        Key::Cluster(ClusterKey::Ranges | ClusterKey::ExternalAddress(_)) => vec![Cause::Ranges],
        Key::Cluster(ClusterKey::Address(address)) => vec![Cause::Address(*address)],
        Key::Cluster(ClusterKey::Endpoints(key)) if key.node.is_empty() => vec![Cause::Address(key.cluster_ip.ip())],
        Key::Cluster(ClusterKey::Endpoints(key)) => vec![Cause::Address(key.cluster_ip.ip()), Cause::Nodes],
        Key::Consul(key @ (ConsulKey::Instances(_) | ConsulKey::Records { .. })) => {
            vec![Cause::PodOf(key.name().to_ascii_lowercase())]
        }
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
        self.state().usage.values().map(|usage| usage.subscriptions).sum()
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
        if usage.subscriptions >= MAX_SUBSCRIPTIONS_OF_A_SERVICE {
            return Err(OverLimit);
        }
        let key = match topics.get_key_value(&key) {
            Some((shared, _)) => shared.clone(),
            None if usage.keys >= MAX_KEYS_OF_A_SERVICE => return Err(OverLimit),
            None => Arc::new(key),
        };
        usage.subscriptions += 1;

        let topic = topics.entry(key.clone()).or_insert_with(|| {
            usage.keys += 1;
            for cause in causes_of(&key) {
                by_cause.entry(cause).or_default().insert(key.clone());
            }
            self.open_topic(&key, subscriber, &usage.share, is_awaited)
        });
        if let Some(following) = &topic.following {
            following.note_subscriber(&usage.share, is_awaited);
        }
        if let Some(answer) = &topic.answer {
            subscriber.outbox.put_answer(id, answer);
        }
        topic
            .subscribers
            .insert(SubscriberId { stream: subscriber.stream, subscription: id }, subscriber.outbox.clone());
        Ok(key)
    }

    fn open_topic(self: &Arc<Self>, key: &Arc<Key>, first: &Subscriber, share: &Arc<Share>, is_awaited: bool) -> Topic {
        let mut topic =
            Topic { answer: None, subscribers: HashMap::new(), asked_by: first.service.clone(), following: None };
        match &**key {
            Key::Cluster(key) => topic.answer = Some(self.cluster().answer(key)),
            Key::Consul(consul_key) => {
                let hub = self.clone();
                let key = key.clone();
                let publish = move |answer| {
                    if let Some(topic) = hub.state().topics.get_mut(&key) {
                        topic.publish(answer);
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
        state.release(&subscriber.service, |usage| usage.subscriptions -= 1);
    }

    /// Answers anew what the cluster's changes concern.
    pub fn cluster_changed(&self, changes: Changes) {
        let mut causes: Vec<Cause> = changes.addresses.into_iter().map(Cause::Address).collect();
        causes.extend(changes.consul_services.iter().map(|name| Cause::PodOf(name.to_ascii_lowercase())));
        causes.extend(changes.ranges.then_some(Cause::Ranges));
        causes.extend(changes.nodes.then_some(Cause::Nodes));

        let State { topics, by_cause, .. } = &mut *self.state();
        let cluster = self.cluster();
        for key in causes.iter().filter_map(|cause| by_cause.get(cause)).flatten() {
            let Some(topic) = topics.get_mut(key) else { continue };
            if let Key::Cluster(key) = &**key {
                topic.publish(cluster.answer(key));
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
        self.release(&topic.asked_by, |usage| usage.keys -= 1);
    }

    fn release(&mut self, service: &str, count_down: impl FnOnce(&mut Usage)) {
        let Some(usage) = self.usage.get_mut(service) else { return };
        count_down(usage);
        if usage.keys == 0 && usage.subscriptions == 0 {
            self.usage.remove(service);
        }
    }
}

impl Topic {
    fn publish(&mut self, answer: Bytes) {
        if self.answer.as_ref() == Some(&answer) {
            return;
        }
        for (id, outbox) in &self.subscribers {
            outbox.put_answer(id.subscription, &answer);
        }
        self.answer = Some(answer);
    }
}
