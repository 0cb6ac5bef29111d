//! When to look at something again.

use std::{
    collections::BTreeSet,
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

/// The longest wait after an outage is short enough that the catalog is right again within 5 s of its end.
pub(super) const AFTER_OUTAGE: Duration = Duration::from_millis(1500);
/// A rejection lasts until a person changes something, so its longest wait is ten times that.
pub(super) const AFTER_REJECTION: Duration = Duration::from_secs(15);
/// The first retry mostly follows a lost race, which is over at once.
const FIRST_WAIT: Duration = Duration::from_millis(20);

#[derive(Default)]
pub(super) struct Timers(BTreeSet<(Instant, String)>);

impl Timers {
    pub fn set(&mut self, key: &str, at: Instant) {
        self.0.insert((at, key.into()));
    }

    pub fn next(&self) -> Option<Instant> {
        self.0.first().map(|(at, _)| *at)
    }

    /// Takes out the keys whose time has come.
    pub fn due(&mut self, now: Instant) -> Vec<String> {
        let mut keys = Vec::new();
        while self.next().is_some_and(|at| at <= now)
            && let Some((_, key)) = self.0.pop_first()
        {
            keys.push(key);
        }
        keys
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
        let ceiling = longest.min(FIRST_WAIT.saturating_mul(2_u32.saturating_pow(self.failures)));
        self.failures = self.failures.saturating_add(1);
        // The wait is from a half to the whole of the ceiling.
        let share = 0.5 + (digest(&(key, self.failures)) % 500) as f64 / 1000.0;
        let next_try = now + ceiling.mul_f64(share);
        self.until = Some(next_try);
        next_try
    }

    pub fn is_waiting(&self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }
}

/// A digest differs between releases of Rust, so it is only ever compared within one process.
pub(super) fn digest(value: &impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How often one object is tried in ten minutes, if it always fails.
    fn tries_in_ten_minutes(longest: Duration) -> usize {
        let start = Instant::now();
        let mut retry = Retry::default();
        let mut now = start;
        let mut tries = 0;
        while now < start + Duration::from_secs(600) {
            now = retry.failed("node", longest, now);
            tries += 1;
        }
        tries
    }

    #[test]
    fn in_an_outage_a_node_is_tried_about_once_a_second() {
        assert!((400..=810).contains(&tries_in_ten_minutes(AFTER_OUTAGE)));
    }

    #[test]
    fn a_rejected_entry_is_tried_about_five_times_a_minute() {
        assert!((40..=90).contains(&tries_in_ten_minutes(AFTER_REJECTION)));
    }
}
