//! How long to wait before trying something again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Most failures are a lost connection, and a new one works at once. So the first wait is too short to be noticed.
const FIRST_DELAY: Duration = Duration::from_millis(50);

/// Growing delays with jitter, without end.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Jitter can double a delay, so none exceeds twice `longest`.
    pub fn up_to(longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(FIRST_DELAY).with_max_delay(longest);
        let builder = builder.with_jitter().without_max_times();
        Self { builder, delays: builder.build() }
    }

    pub fn delay(&mut self) -> Duration {
        self.delays.next().unwrap_or_default()
    }

    pub async fn wait(&mut self) {
        tokio::time::sleep(self.delay()).await;
    }

    pub fn reset(&mut self) {
        self.delays = self.builder.build();
    }
}

impl Default for Backoff {
    /// The delays stay short enough that the catalog is right again within 5 s of an outage's end.
    fn default() -> Self {
        Self::up_to(Duration::from_millis(800))
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_outage_costs_about_one_try_a_second() {
        let mut backoff = Backoff::default();
        let started = Instant::now();
        let mut tries = 0;
        while started.elapsed() < Duration::from_secs(600) {
            let before = Instant::now();
            backoff.wait().await;
            assert!(before.elapsed() <= Duration::from_millis(1601));
            tries += 1;
        }
        // Jitter spreads each delay evenly between 0.8 s and 1.6 s, which makes 500 tries.
        assert!((450..=550).contains(&tries), "{tries} tries");
    }

    #[test]
    fn after_a_reset_the_next_delay_is_short_again() {
        let mut backoff = Backoff::default();
        for _ in 0..10 {
            backoff.delay();
        }
        backoff.reset();
        assert!(backoff.delay() <= 2 * FIRST_DELAY);
    }
}
