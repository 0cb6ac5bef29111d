//! How soon a failed request is sent again. Each request backs off by itself, and all of a client's requests share one
//! budget, so that its load on a failing Consul does not grow with what it watches.

use std::{
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use moorline_process::Backoff;
use tokio::{
    sync::Notify,
    time::{Instant, timeout},
};

use crate::error::Error;

/// This is enough for each watch of an ordinary sidecar to get over a single lost connection at once.
const BURST: f64 = 16.0;
/// This is the rate while nothing succeeds. The end of an outage is then noticed within a quarter of a second.
const RETRIES_PER_SECOND: f64 = 4.0;
/// This is more than one, so that after an outage each retry that succeeds lets out a growing number of others.
const RETRIES_PER_SUCCESS: f64 = 2.0;
/// A refusal lasts until a person changes something, so it is asked about much less often than an outage.
const AFTER_REFUSAL: Duration = Duration::from_secs(15);

pub(crate) struct Budget {
    /// Tokio's mutex is fair, so retries leave in the order in which they came.
    queue: tokio::sync::Mutex<()>,
    balance: Mutex<Balance>,
    has_grown: Notify,
}

struct Balance {
    retries: f64,
    as_of: Instant,
}

impl Default for Budget {
    fn default() -> Self {
        let balance = Mutex::new(Balance { retries: BURST, as_of: Instant::now() });
        Self { queue: tokio::sync::Mutex::default(), balance, has_grown: Notify::new() }
    }
}

impl Budget {
    /// The balance, with what time has added to it.
    fn balance(&self) -> MutexGuard<'_, Balance> {
        let mut balance = self.balance.lock().unwrap_or_else(PoisonError::into_inner);
        let now = Instant::now();
        let earned = (now - balance.as_of).as_secs_f64() * RETRIES_PER_SECOND;
        *balance = Balance { retries: BURST.min(balance.retries + earned), as_of: now };
        balance
    }

    pub fn note_success(&self) {
        self.balance().retries += RETRIES_PER_SUCCESS;
        self.has_grown.notify_one();
    }

    /// Waits until one more retry is allowed.
    pub async fn spend(&self) {
        let _turn = self.queue.lock().await;
        loop {
            let shortfall = {
                let mut balance = self.balance();
                if balance.retries >= 1.0 {
                    balance.retries -= 1.0;
                    return;
                }
                1.0 - balance.retries
            };
            let until_earned = Duration::from_secs_f64(shortfall / RETRIES_PER_SECOND).max(Duration::from_millis(1));
            let _ = timeout(until_earned, self.has_grown.notified()).await;
        }
    }
}

/// The retries of one request, or of one piece of work that makes several.
pub struct Retry {
    budget: Arc<Budget>,
    after_outage: Backoff,
    after_refusal: Backoff,
    /// This is `None` unless the last try has failed.
    not_before: Option<Instant>,
}

impl Retry {
    pub(crate) fn within(budget: Arc<Budget>) -> Self {
        Self {
            budget,
            after_outage: Backoff::default(),
            after_refusal: Backoff::up_to(AFTER_REFUSAL),
            not_before: None,
        }
    }

    pub fn note_failure(&mut self, error: &Error) {
        let backoff = if error.is_transient() { &mut self.after_outage } else { &mut self.after_refusal };
        self.not_before = Some(Instant::now() + backoff.delay());
    }

    pub fn note_success(&mut self) {
        self.after_outage.reset();
        self.after_refusal.reset();
        self.not_before = None;
    }

    pub fn is_failing(&self) -> bool {
        self.not_before.is_some()
    }

    /// Returns when the next try may start, which is at once unless the last one failed.
    pub async fn ready(&self) {
        if let Some(not_before) = self.not_before {
            tokio::time::sleep_until(not_before).await;
            self.budget.spend().await;
        }
    }

    /// Notes the failure, and waits until the next try may start.
    pub async fn after(&mut self, error: &Error) {
        self.note_failure(error);
        self.ready().await;
    }
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use http::StatusCode;
    use tokio::{task::JoinSet, time::sleep};

    use super::*;

    fn answer(status: StatusCode) -> Error {
        Error::Status { status, body: String::new() }
    }

    /// How many retries `requests` requests make in that time, if each always fails with `status`.
    async fn retries_of(requests: usize, status: StatusCode, time: Duration) -> usize {
        let budget = Arc::new(Budget::default());
        let count = Arc::new(AtomicUsize::new(0));
        let mut tasks = JoinSet::new();
        for _ in 0..requests {
            let mut retry = Retry::within(budget.clone());
            let count = count.clone();
            tasks.spawn(async move {
                loop {
                    retry.after(&answer(status)).await;
                    count.fetch_add(1, Relaxed);
                }
            });
        }
        sleep(time).await;
        count.load(Relaxed)
    }

    #[tokio::test(start_paused = true)]
    async fn many_failing_requests_retry_no_more_often_than_a_few() {
        for requests in [8, 200] {
            let retries = retries_of(requests, StatusCode::SERVICE_UNAVAILABLE, Duration::from_secs(100)).await;
            assert!((400..=416).contains(&retries), "{requests} requests made {retries} retries");
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_refusal_is_retried_far_less_often_than_an_outage() {
        let ten_minutes = Duration::from_secs(600);
        assert!(retries_of(1, StatusCode::SERVICE_UNAVAILABLE, ten_minutes).await >= 375);
        assert!((20..=50).contains(&retries_of(1, StatusCode::FORBIDDEN, ten_minutes).await));
    }

    #[tokio::test(start_paused = true)]
    async fn all_that_waited_go_within_a_second_of_the_first_success() {
        let budget = Arc::new(Budget::default());
        for _ in 0..BURST as usize {
            budget.spend().await;
        }
        let started = Instant::now();
        let mut tasks = JoinSet::new();
        for _ in 0..200 {
            let budget = budget.clone();
            tasks.spawn(async move {
                budget.spend().await;
                sleep(Duration::from_millis(20)).await;
                budget.note_success();
            });
        }
        tasks.join_all().await;
        assert!(started.elapsed() < Duration::from_secs(1), "{:?}", started.elapsed());
    }
}
