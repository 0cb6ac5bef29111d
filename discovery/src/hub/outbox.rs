//! The updates that one sidecar has yet to be sent.
//!
//! A newer answer replaces an older one that still waits. So a sidecar that reads slowly costs at most one shared answer
//! for each of its subscriptions, and nobody waits for it.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use bytes::Bytes;
use moorline_stream::wire::{self, Update};
use tokio::sync::Notify;

/// The message's other fields need a few bytes too. A longer one would end the sidecar's whole stream.
const MAX_ANSWER: usize = wire::MAX_UPDATE - 64;

#[derive(Default)]
pub(crate) struct Outbox {
    waiting: Mutex<Waiting>,
    has_updates: Notify,
}

#[derive(Default)]
struct Waiting {
    by_id: BTreeMap<u64, Update>,
    /// Subscriptions take turns, so that one which keeps changing holds back no other.
    next_id: u64,
}

impl Outbox {
    fn waiting(&self) -> MutexGuard<'_, Waiting> {
        self.waiting.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn put_answer(&self, id: u64, answer: &Bytes) {
        if answer.len() > MAX_ANSWER {
            self.put_refusal(id, "the answer is too long");
        } else {
            self.put(Update { id, answer: answer.clone(), refusal: String::new() });
        }
    }

    /// Sends the sidecar to Consul, with the last answer that this replica had.
    pub fn put_cut_off(&self, id: u64, last_answer: Option<&Bytes>) {
        let answer = last_answer.filter(|answer| answer.len() <= MAX_ANSWER).cloned().unwrap_or_default();
        self.put(Update { id, answer, refusal: "this replica cannot read Consul".into() });
    }

    pub fn put_refusal(&self, id: u64, refusal: &str) {
        self.put(Update { id, answer: Bytes::new(), refusal: refusal.into() });
    }

    fn put(&self, update: Update) {
        self.waiting().by_id.insert(update.id, update);
        self.has_updates.notify_one();
    }

    pub fn withdraw(&self, id: u64) {
        self.waiting().by_id.remove(&id);
    }

    pub async fn next(&self) -> Update {
        loop {
            if let Some(update) = self.take() {
                return update;
            }
            self.has_updates.notified().await;
        }
    }

    fn take(&self) -> Option<Update> {
        let waiting = &mut *self.waiting();
        let (&id, _) = waiting.by_id.range(waiting.next_id..).next().or(waiting.by_id.first_key_value())?;
        waiting.next_id = id.wrapping_add(1);
        let update = waiting.by_id.remove(&id);
        if waiting.by_id.is_empty() {
            // An emptied map would keep its last node, which is about 1 KiB for each sidecar.
            waiting.by_id = BTreeMap::new();
        }
        update
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_that_lags_gets_only_the_latest_answer_of_each_subscription_in_turn() {
        let outbox = Outbox::default();
        let put = |id, answer: &'static str| outbox.put_answer(id, &Bytes::from(answer));
        let take = || outbox.take().map(|update| update.answer);
        put(1, "first");
        put(2, "other");
        put(1, "second");
        assert_eq!(take().unwrap(), "second");

        put(1, "third");
        assert_eq!([take(), take(), take()], [Some("other".into()), Some("third".into()), None]);
    }
}
