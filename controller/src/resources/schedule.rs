//! Which entries are looked at next.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use moorline_consul::Error;
use moorline_model::resources::EntryKey;
use moorline_process::Backoff;
use tokio::time::Instant;

/// One write of the list of owned entries serves this many, and an edit in Consul waits for no more than these.
const BATCH: usize = 32;
const LONGEST_AFTER_OUTAGE: Duration = Duration::from_secs(2);
/// No watch tells of a change in a token's rights.
const AFTER_DENIAL: Duration = Duration::from_secs(20);
/// Any other refusal ends with a change of another entry, which is seen at once if that is of a kind that we watch.
const AFTER_REFUSAL: Duration = Duration::from_secs(10 * 60);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Failure {
    Outage,
    /// A right is lacking, or a webhook is in the way.
    Denial,
    Refusal,
}

impl Failure {
    pub fn of(error: &Error) -> Self {
        // A token that Consul has lost says nothing about the entry.
        if !matches!(error, Error::Status { .. }) || error.is_transient() || error.is_unknown_token() {
            Self::Outage
        } else if error.is_forbidden() {
            Self::Denial
        } else {
            Self::Refusal
        }
    }
}

struct Retry {
    failure: Failure,
    at: Option<Instant>,
    backoff: Backoff,
}

#[derive(Default)]
pub(super) struct Schedule {
    edited_in_consul: BTreeSet<EntryKey>,
    changed: BTreeSet<EntryKey>,
    retries: HashMap<EntryKey, Retry>,
    /// Whether any entry has changed since the refused ones were last tried.
    consul_has_changed: bool,
}

impl Schedule {
    pub fn add(&mut self, keys: impl IntoIterator<Item = EntryKey>) {
        self.changed.extend(keys);
    }

    /// These go before all others.
    pub fn add_edited_in_consul(&mut self, keys: Vec<EntryKey>) {
        self.consul_has_changed |= !keys.is_empty();
        self.edited_in_consul.extend(keys);
    }

    pub fn note_write(&mut self) {
        self.consul_has_changed = true;
    }

    pub fn note_success(&mut self, key: &EntryKey) {
        self.retries.remove(key);
    }

    pub fn note_failure(&mut self, key: &EntryKey, failure: Failure) {
        let first = || Retry { failure, at: None, backoff: Backoff::up_to(LONGEST_AFTER_OUTAGE) };
        let retry = self.retries.entry(key.clone()).or_insert_with(first);
        let delay = match failure {
            Failure::Outage => retry.backoff.delay(),
            Failure::Denial => AFTER_DENIAL,
            Failure::Refusal => AFTER_REFUSAL,
        };
        retry.failure = failure;
        retry.at = Some(Instant::now() + delay);
    }

    pub fn refused(&self) -> impl Iterator<Item = &EntryKey> {
        self.retries.iter().filter(|(_, retry)| retry.failure != Failure::Outage).map(|(key, _)| key)
    }

    pub fn was_refused(&self, key: &EntryKey) -> bool {
        self.retries.get(key).is_some_and(|retry| retry.failure != Failure::Outage)
    }

    pub fn next_retry(&self) -> Option<Instant> {
        self.retries.values().filter_map(|retry| retry.at).min()
    }

    /// The keys are in the order in which Consul takes their entries. It is empty when nothing is due.
    pub fn next_batch(&mut self) -> BTreeSet<EntryKey> {
        // Retries wait until all else is done, or a folder of resources would try each waiting one after every write.
        if self.changed.is_empty() {
            let consul_has_changed = std::mem::take(&mut self.consul_has_changed);
            for (key, retry) in &mut self.retries {
                let may_pass_now = consul_has_changed && retry.failure == Failure::Refusal;
                if may_pass_now || retry.at.is_some_and(|at| at <= Instant::now()) {
                    retry.at = None;
                    self.changed.insert(key.clone());
                }
            }
        }
        let mut batch = BTreeSet::new();
        while batch.len() < BATCH
            && let Some(key) = self.edited_in_consul.pop_first().or_else(|| self.changed.pop_first())
        {
            self.changed.remove(&key);
            batch.insert(key);
        }
        batch
    }
}
