//! How long a blocking query may be silent. Some servers, and most load balancers, cut a request after 30 s or more.

use std::time::Duration;

use tokio::time::Instant;

/// This is Consul's own default.
const LONG_WAIT: Duration = Duration::from_secs(300);
/// With Consul's jitter, this is still under 30 s.
const SHORT_WAIT: Duration = Duration::from_secs(25);
/// One cut may be a server's restart.
const CUTS_THAT_SHORTEN: u32 = 2;
/// Whatever cut the queries may be gone by then. If it is not, the trial costs two more cuts.
const SHORTENED_FOR: Duration = Duration::from_secs(30 * 60);

#[derive(Default)]
pub(crate) struct WaitLimit {
    cuts_in_a_row: u32,
    short_until: Option<Instant>,
}

impl WaitLimit {
    pub fn longest_wait(&self) -> Duration {
        match self.short_until {
            Some(until) if Instant::now() < until => SHORT_WAIT,
            _ => LONG_WAIT,
        }
    }

    pub fn note_cut(&mut self, after: Duration) {
        // A shorter wait would not have saved a query that was cut sooner.
        if after <= SHORT_WAIT {
            return;
        }
        self.cuts_in_a_row += 1;
        if self.cuts_in_a_row >= CUTS_THAT_SHORTEN {
            self.cuts_in_a_row = 0;
            self.short_until = Some(Instant::now() + SHORTENED_FOR);
        }
    }

    pub fn note_answer(&mut self, after: Duration) {
        // Only a query that lasted the whole wait shows that nothing cuts it.
        if after >= LONG_WAIT {
            self.cuts_in_a_row = 0;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A_MINUTE: Duration = Duration::from_secs(60);

    #[tokio::test(start_paused = true)]
    async fn restarts_of_consul_leave_the_wait_long() {
        let mut limit = WaitLimit::default();
        for _ in 0..3 {
            limit.note_cut(A_MINUTE);
            limit.note_cut(Duration::ZERO);
            assert_eq!(limit.longest_wait(), LONG_WAIT);
            limit.note_answer(LONG_WAIT);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn repeated_cuts_shorten_the_wait_until_the_long_one_is_tried_again() {
        let mut limit = WaitLimit::default();
        for _ in 0..2 {
            limit.note_cut(A_MINUTE);
            limit.note_answer(Duration::from_millis(1));
        }
        assert_eq!(limit.longest_wait(), SHORT_WAIT);

        tokio::time::advance(SHORTENED_FOR).await;
        assert_eq!(limit.longest_wait(), LONG_WAIT);
    }
}
