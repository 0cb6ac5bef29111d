//! All that this sidecar has asked about, with the last answer to each. An answer stays until a newer one comes, or until
//! its room is needed.

use std::{
    any::Any,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use moorline_identity::TrustBundle;
use moorline_model::routing::{
    chain::TrafficRules,
    terminating_gateway::{Destinations, LinkedServices},
};
use moorline_stream::{
    key::{ClusterKey, ConsulKey, Key},
    wire::{self, Subscription},
};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::{
    values,
    watched::{Value, Watched},
};
use crate::metrics::METRICS;

/// The answers may take this much as JSON. Read into values they take up to about three times that, which with the
/// sidecar's connections stays within its default limit of 128 MiB.
const MAX_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, PartialEq)]
pub enum Keep {
    /// Past the limits, what was used longest ago is forgotten.
    WhileUsed,
    /// This is for what guards the sidecar, and for the upstreams that its pod lists.
    Always,
}

pub(super) struct Subscriptions {
    own_datacenter: String,
    state: Mutex<State>,
    /// This tells the stream and the fallback that they may have new work.
    work: watch::Sender<()>,
}

#[derive(Default)]
struct State {
    /// Ids rise, and none is used twice.
    entries: BTreeMap<u64, Entry>,
    ids: HashMap<Arc<Key>, u64>,
    /// This counts every use, and so also gives each new entry its id.
    clock: u64,
    bytes: usize,
    /// The present stream has been sent the entries up to this id.
    sent_up_to: u64,
    /// The ids that the present stream has yet to be told to end.
    forgotten: Vec<u64>,
    is_falling_back: bool,
    /// The ids that the fallback has yet to take up.
    for_fallback: BTreeSet<u64>,
}

struct Entry {
    key: Arc<Key>,
    value: watch::Sender<Option<Value>>,
    bytes: usize,
    keep: Keep,
    last_used: u64,
    /// Dropping this ends the fallback's reads for the entry.
    fallback: Option<DropGuard>,
}

/// A subscription that the fallback is to keep current, until `stop` is cancelled.
pub(super) struct Unserved {
    pub id: u64,
    pub key: Arc<Key>,
    pub has_answer: bool,
    pub stop: CancellationToken,
}

impl Subscriptions {
    pub fn new(own_datacenter: String) -> Self {
        Self { own_datacenter, state: Mutex::default(), work: watch::Sender::new(()) }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn work(&self) -> watch::Receiver<()> {
        self.work.subscribe()
    }

    /// `T` must be the type that [`values::parse`] gives for `key`.
    pub fn get<T>(&self, key: Key, keep: Keep) -> Watched<T> {
        let mut state = self.state();
        state.clock += 1;
        let now = state.clock;
        if let Some(&id) = state.ids.get(&key)
            && let Some(entry) = state.entries.get_mut(&id)
        {
            entry.last_used = now;
            if keep == Keep::Always {
                entry.keep = keep;
            }
            return Watched::new(entry.value.subscribe());
        }

        let key = Arc::new(key);
        let (sender, value) = watch::channel(None);
        state.ids.insert(key.clone(), now);
        state.entries.insert(now, Entry { key, value: sender, bytes: 0, keep, last_used: now, fallback: None });
        if state.is_falling_back {
            state.for_fallback.insert(now);
        }
        state.make_room(now);
        self.work.send_replace(());
        Watched::new(value)
    }

    /// The answer to a key, if there is one. This does not count as a use.
    pub fn known<T: Any + Send + Sync>(&self, key: &Key) -> Option<Arc<T>> {
        let state = self.state();
        let entry = state.entries.get(state.ids.get(key)?)?;
        Watched::new(entry.value.subscribe()).now()
    }

    /// Gives a key the answer that an earlier run of the sidecar had.
    pub fn restore(&self, key: &Key, answer: &[u8]) {
        let id = self.state().ids.get(key).copied();
        if let Some(id) = id {
            self.put(id, answer);
        }
    }

    pub fn put(&self, id: u64, answer: &[u8]) {
        let mut state = self.state();
        let Some(entry) = state.entries.get_mut(&id) else { return };
        let value = match values::parse(&entry.key, answer, &self.own_datacenter) {
            Ok(value) => value,
            Err(error) => {
                tracing::error!(%error, key = ?entry.key, "cannot understand an answer; keeping the last one");
                return;
            }
        };
        let (key, keep) = (entry.key.clone(), entry.keep);
        let former = entry.value.send_replace(Some(value.clone()));
        let former_bytes = std::mem::replace(&mut entry.bytes, answer.len());
        state.bytes = state.bytes - former_bytes + answer.len();
        if state.bytes > MAX_BYTES {
            state.make_room(id);
            self.work.send_replace(());
        }
        drop(state);

        if let (Key::Consul(chain), Some(rules)) = (&*key, value.downcast_ref::<TrafficRules>())
            && former.as_ref().and_then(|former| former.downcast_ref()) != Some(rules)
        {
            self.take_up_rules(chain.name(), rules, keep);
        }
        // No call waits for the destinations, so they are asked for as soon as there can be any.
        if value.downcast_ref::<LinkedServices>().is_some_and(|linked| !linked.names.is_empty()) {
            self.get::<Destinations>(Key::Consul(ConsulKey::Destinations), Keep::Always);
        }
    }

    fn take_up_rules(&self, service: &str, rules: &TrafficRules, keep: Keep) {
        for unmet in &rules.unmet {
            tracing::error!(upstream = service, "[needs-dataplane] its traffic rules have {unmet}");
        }
        // Every target is asked for now, so that a failover also works while Consul or every replica is away.
        for target in rules.targets() {
            self.get::<values::Instances>(Key::Consul(ConsulKey::instances_of(target)), keep);
            if !target.peer.is_empty() {
                self.get::<Vec<TrustBundle>>(Key::Consul(ConsulKey::Peerings), Keep::Always);
            }
        }
    }

    /// The fallback goes on with each subscription until the stream has answered that one.
    pub fn put_from_stream(&self, id: u64, answer: &[u8]) {
        let mut state = self.state();
        state.for_fallback.remove(&id);
        if let Some(entry) = state.entries.get_mut(&id) {
            entry.fallback = None;
        }
        drop(state);
        self.put(id, answer);
    }

    /// Makes [`Self::next_for_stream`] start again with the first subscription.
    pub fn rewind(&self) {
        let mut state = self.state();
        state.sent_up_to = 0;
        state.forgotten.clear();
    }

    /// Subscriptions that have ended come first, so that the stream never has more than the limit.
    pub fn next_for_stream(&self) -> Option<Subscription> {
        let mut state = self.state();
        if let Some(id) = state.forgotten.pop() {
            return Some(Subscription { id, ..Subscription::default() });
        }
        let (&id, entry) = state.entries.range(state.sent_up_to + 1..).next()?;
        let subscription = Subscription { id, key: wire::to_json(&entry.key), is_resumed: entry.has_answer() };
        state.sent_up_to = id;
        Some(subscription)
    }

    /// Whether the newest subscription is still without an answer, so that a call may be waiting for it.
    pub fn newest_is_unanswered(&self) -> bool {
        self.state().entries.last_key_value().is_some_and(|(_, entry)| !entry.has_answer())
    }

    /// This rises with each new subscription.
    pub fn newest_id(&self) -> u64 {
        self.state().entries.last_key_value().map_or(0, |(id, _)| *id)
    }

    /// While this is on, the fallback gets every subscription.
    pub fn set_falling_back(&self, is_falling_back: bool) {
        let state = &mut *self.state();
        if is_falling_back && !state.is_falling_back {
            state.for_fallback.extend(state.entries.keys());
            self.work.send_replace(());
        }
        state.is_falling_back = is_falling_back;
    }

    pub fn is_falling_back(&self) -> bool {
        self.state().is_falling_back
    }

    /// The replica does not keep this subscription current. `last_answer` is empty unless it has had one.
    pub fn note_refusal(&self, id: u64, last_answer: &[u8]) {
        let mut state = self.state();
        let Some(entry) = state.entries.get(&id) else { return };
        // A replica that does not know audit mode, as after a rollback, does not allow it.
        if matches!(*entry.key, Key::Cluster(ClusterKey::Audit(_))) {
            drop(state);
            return self.put(id, &wire::to_json(&false));
        }
        let is_awaited_by_a_call = entry.keep == Keep::WhileUsed && !entry.has_answer();
        if is_awaited_by_a_call && matches!(*entry.key, Key::Cluster(_)) {
            // Consul does not know this, so the next call is to ask the replica again.
            state.forget(id);
        } else {
            state.for_fallback.insert(id);
        }
        self.work.send_replace(());
        drop(state);

        // An old answer is better than none for a call, but not for what guards the sidecar.
        if is_awaited_by_a_call && !last_answer.is_empty() {
            self.put(id, last_answer);
        }
    }

    pub fn next_for_fallback(&self) -> Option<Unserved> {
        let mut state = self.state();
        loop {
            let id = state.for_fallback.pop_first()?;
            if let Some(entry) = state.entries.get_mut(&id)
                && entry.fallback.is_none()
            {
                let stop = CancellationToken::new();
                entry.fallback = Some(stop.clone().drop_guard());
                return Some(Unserved { id, key: entry.key.clone(), has_answer: entry.has_answer(), stop });
            }
        }
    }
}

impl Entry {
    fn has_answer(&self) -> bool {
        self.value.borrow().is_some()
    }
}

impl State {
    /// Forgets what was used longest ago until the limits hold, but never the entry `spared`.
    fn make_room(&mut self, spared: u64) {
        while self.entries.len() > wire::MAX_SUBSCRIPTIONS || self.bytes > MAX_BYTES {
            let may_go = self.entries.iter().filter(|(id, entry)| **id != spared && entry.keep == Keep::WhileUsed);
            let Some((&id, _)) = may_go.min_by_key(|(_, entry)| entry.last_used) else { break };
            self.forget(id);
        }
        METRICS.subscriptions.set(self.entries.len() as i64);
    }

    fn forget(&mut self, id: u64) {
        let Some(entry) = self.entries.remove(&id) else { return };
        self.ids.remove(&entry.key);
        self.for_fallback.remove(&id);
        self.bytes -= entry.bytes;
        if id <= self.sent_up_to {
            self.forgotten.push(id);
        }
        METRICS.forgotten.inc();
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use moorline_model::{address_index::Listing, routing::chain::Target};
    use moorline_stream::key::ClusterKey;

    use super::*;

    fn look_up(subscriptions: &Subscriptions, number: usize, keep: Keep) -> Watched<Option<Listing>> {
        subscriptions.get(Key::Cluster(ClusterKey::Address(Ipv4Addr::from_bits(number as u32).into())), keep)
    }

    /// Plays a replica that gives `answer` to all, and gives the ids of the subscriptions that it was told to end.
    fn answer_all(subscriptions: &Subscriptions, answer: &[u8]) -> Vec<u64> {
        let mut ended = Vec::new();
        while let Some(subscription) = subscriptions.next_for_stream() {
            if subscription.key.is_empty() {
                ended.push(subscription.id);
            } else {
                subscriptions.put_from_stream(subscription.id, answer);
            }
        }
        ended
    }

    #[test]
    fn past_the_limit_only_what_was_used_longest_ago_is_forgotten() {
        let subscriptions = Subscriptions::new("dc1".into());
        look_up(&subscriptions, 0, Keep::Always);
        for number in 1..wire::MAX_SUBSCRIPTIONS {
            look_up(&subscriptions, number, Keep::WhileUsed);
        }
        assert!(answer_all(&subscriptions, br#""plain""#).is_empty());

        look_up(&subscriptions, 1, Keep::WhileUsed);
        look_up(&subscriptions, wire::MAX_SUBSCRIPTIONS, Keep::WhileUsed);

        assert_eq!(answer_all(&subscriptions, br#""plain""#).len(), 1);
        let is_known = [0, 1, 3, 2].map(|number| look_up(&subscriptions, number, Keep::WhileUsed).now().is_some());
        assert_eq!(is_known, [true, true, true, false]);
    }

    #[test]
    fn long_answers_make_room_by_their_size() {
        let subscriptions = Subscriptions::new("dc1".into());
        let a_third = format!("null{}", " ".repeat(MAX_BYTES / 3));
        for number in 0..3 {
            look_up(&subscriptions, number, Keep::WhileUsed);
        }
        assert_eq!(answer_all(&subscriptions, a_third.as_bytes()), [1]);
    }

    #[test]
    fn an_answer_outlives_its_stream_and_one_that_cannot_be_read_does_not_replace_it() {
        let subscriptions = Subscriptions::new("dc1".into());
        let watched = look_up(&subscriptions, 1, Keep::WhileUsed);
        answer_all(&subscriptions, br#""plain""#);

        subscriptions.rewind();
        let resumed = subscriptions.next_for_stream().unwrap();
        assert!(resumed.is_resumed);
        subscriptions.put_from_stream(resumed.id, br#""of-a-later-release""#);
        assert_eq!(*watched.now().unwrap(), Some(Listing::OutsideMesh));
    }

    #[test]
    fn a_refused_address_is_asked_for_again_at_its_next_use() {
        let subscriptions = Subscriptions::new("dc1".into());
        look_up(&subscriptions, 1, Keep::WhileUsed);
        subscriptions.note_refusal(subscriptions.next_for_stream().unwrap().id, b"");

        let watched = look_up(&subscriptions, 1, Keep::WhileUsed);
        answer_all(&subscriptions, br#""plain""#);
        assert!(watched.now().is_some());
    }

    #[test]
    fn the_old_answer_in_a_refusal_serves_a_call_but_no_guard() {
        let subscriptions = Subscriptions::new("dc1".into());
        let known_after_refusal = |name: &str, keep| {
            let key = Key::Consul(ConsulKey::Instances(Target::whole(name)));
            let watched = subscriptions.get::<values::Instances>(key, keep);
            subscriptions.note_refusal(subscriptions.next_for_stream().unwrap().id, b"{}");
            assert!(subscriptions.next_for_fallback().is_some());
            watched.now().is_some()
        };
        assert!(known_after_refusal("called", Keep::WhileUsed));
        assert!(!known_after_refusal("listed", Keep::Always));
    }

    #[test]
    fn the_fallback_reads_a_subscription_until_the_stream_has_answered_it() {
        let subscriptions = Subscriptions::new("dc1".into());
        look_up(&subscriptions, 1, Keep::WhileUsed);
        assert!(subscriptions.next_for_fallback().is_none());

        subscriptions.set_falling_back(true);
        let unserved = subscriptions.next_for_fallback().unwrap();
        subscriptions.set_falling_back(false);
        assert!(!unserved.stop.is_cancelled());

        answer_all(&subscriptions, b"null");
        assert!(unserved.stop.is_cancelled());
    }
}
