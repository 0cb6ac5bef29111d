//! How long to wait before trying something again.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// Growing delays with jitter, without end.
#[derive(Debug)]
pub struct Backoff {
    builder: ExponentialBuilder,
    delays: ExponentialBackoff,
}

impl Backoff {
    /// Jitter can double a delay, so none exceeds twice `longest`.
    pub fn up_to(longest: Duration) -> Self {
        let builder = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_max_delay(longest);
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
