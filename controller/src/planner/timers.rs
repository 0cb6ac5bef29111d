//! When to look at something again.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

/// Short enough that the catalog is right again within 5 s of an outage's end.
pub(super) const AFTER_OUTAGE: Duration = Duration::from_millis(1500);
pub(super) const AFTER_REJECTION: Duration = Duration::from_secs(15);

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Instant, String)>);

impl Timers {
    pub fn set(&mut self, key: &str, at: Instant) {
        self.0.insert((at, key.into()));
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    pub fn due(&mut self, now: Instant) -> impl Iterator<Item = String> {
        std::iter::from_fn(move || {
            self.next().filter(|at| *at <= now).and_then(|_| self.0.pop_first()).map(|(_, key)| key)
        })
    }
}

/// The back-off of one object.
#[derive(Clone, Copy, Default)]
pub(super) struct Retry {
    failures: u32,
    until: Option<Instant>,
}

impl Retry {
    /// Gives the time of the next try. The jitter comes from `key`, so that a history can be replayed.
    pub fn failed(&mut self, key: &str, longest: Duration, now: Instant) -> Instant {
        let ceiling = longest.min(Duration::from_millis(20 << self.failures.min(12)));
        self.failures = self.failures.saturating_add(1);
        let share = 0.5 + (digest(&(key, self.failures)) % 500) as f64 / 1000.0;
        *self.until.insert(now + ceiling.mul_f64(share))
    }

    pub fn is_waiting(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

/// Only ever compared within one process.
pub(super) fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}
