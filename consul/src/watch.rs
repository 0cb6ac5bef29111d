//! Blocking queries.

use std::time::Duration;

use moorline_process::Backoff;
use tokio::time::Instant;

use crate::{Client, Error, Reply, Request, client::Block};

const LONG_WAIT: Duration = Duration::from_secs(300);
/// Some servers, and most load balancers, cut a request after 30 s or more of silence.
const SHORT_WAIT: Duration = Duration::from_secs(25);
/// Keeps a query that returns at once, with nothing new, from spinning.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// One query, asked again and again. The first answer comes at once, and each later one after a change or the wait.
pub struct Watch {
    client: Client,
    request: Request,
    seen: Option<(usize, u64)>,
    wait: Duration,
    not_before: Instant,
    backoff: Backoff,
    is_failing: bool,
}

impl Client {
    pub fn watch(&self, request: Request) -> Watch {
        let (client, not_before) = (self.clone(), Instant::now());
        Watch {
            client,
            request,
            seen: None,
            wait: LONG_WAIT,
            not_before,
            backoff: Backoff::default(),
            is_failing: false,
        }
    }
}

impl Watch {
    pub fn set_wait(&mut self, wait: Duration) {
        self.wait = wait;
    }

    /// After an error the next call backs off, then reads afresh.
    pub async fn next(&mut self) -> Result<Reply, Error> {
        tokio::time::sleep_until(self.not_before).await;
        let started = Instant::now();
        let block = self.seen.map(|(server, index)| Block { server, index, wait: self.wait });
        let outcome = self.client.send_blocking(&self.request, block).await;
        match &outcome {
            Ok(reply) => {
                let now = reply.index().map(|index| (reply.server, index.max(1)));
                if now.is_none() || now == self.seen {
                    self.not_before = started + IDLE_PAUSE;
                }
                // An index that fell is still the server's own latest, so it is safe to block on.
                self.seen = now;
                self.backoff.reset();
            }
            Err(error) => {
                if matches!(error, Error::Transport { .. }) && started.elapsed() > SHORT_WAIT {
                    self.wait = self.wait.min(SHORT_WAIT);
                }
                self.restart();
            }
        }
        outcome
    }

    fn restart(&mut self) {
        self.seen = None;
        self.not_before = Instant::now() + self.backoff.delay();
    }

    /// The next answer that `read` accepts. An outage is logged once, as a failure to read `what`.
    pub async fn next_good<T>(&mut self, what: &str, read: impl Fn(&Reply) -> Result<T, Error>) -> T {
        loop {
            let outcome = match self.next().await {
                Ok(reply) => read(&reply).inspect_err(|_| self.not_before = Instant::now() + IDLE_PAUSE),
                Err(error) => Err(error),
            };
            let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
            match outcome {
                Ok(value) if was_failing => {
                    tracing::info!("reading {what} from Consul again");
                    return value;
                }
                Ok(value) => return value,
                Err(error) if was_failing => tracing::debug!(%error, "still cannot read {what} from Consul"),
                Err(error) => tracing::warn!(%error, "cannot read {what} from Consul; retrying"),
            }
            self.seen = None;
        }
    }
}
