//! Blocking queries.

use std::time::Duration;

use tokio::time::Instant;

use super::{Block, Client, wait_limit::WaitLimit};
use crate::{
    error::Error,
    message::{
        reply::{Position, Reply},
        request::Request,
    },
    retry::Retry,
};

/// This keeps a query that returns at once, with nothing new, from spinning.
const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// One query, asked again and again. The first answer comes at once, and each later one after a change or the wait.
pub struct Watch {
    client: Client,
    request: Request,
    seen: Option<Position>,
    wanted_wait: Duration,
    wait_limit: WaitLimit,
    not_before: Instant,
    retry: Retry,
    is_failing: bool,
}

impl Client {
    /// One blocking query. It is answered when something has changed `since` an earlier answer, or after `wait`.
    pub async fn send_when_changed(&self, request: &Request, since: Position, wait: Duration) -> Result<Reply, Error> {
        self.send_blocking(request, Some(Block { server: since.server, index: since.index, wait })).await
    }

    pub fn watch(&self, request: Request) -> Watch {
        Watch {
            client: self.clone(),
            request,
            seen: None,
            wanted_wait: Duration::MAX,
            wait_limit: WaitLimit::default(),
            not_before: Instant::now(),
            retry: self.retry(),
            is_failing: false,
        }
    }
}

impl Watch {
    pub fn set_wait(&mut self, wait: Duration) {
        self.wanted_wait = wait;
    }

    /// After an error the next call backs off, then reads afresh.
    pub async fn next(&mut self) -> Result<Reply, Error> {
        let outcome = self.ask().await;
        match &outcome {
            Ok(_) => self.retry.note_success(),
            Err(error) => self.start_afresh(error),
        }
        outcome
    }

    /// The next answer that `read` accepts. An outage is logged once, as a failure to read `what`.
    pub async fn next_good<T>(&mut self, what: &str, read: impl Fn(&Reply) -> Result<T, Error>) -> T {
        loop {
            let outcome = self.ask().await.and_then(|reply| read(&reply));
            let was_failing = std::mem::replace(&mut self.is_failing, outcome.is_err());
            let error = match outcome {
                Ok(value) => {
                    if was_failing {
                        tracing::info!("reading {what} from Consul again");
                    }
                    self.retry.note_success();
                    return value;
                }
                Err(error) => error,
            };
            if was_failing {
                tracing::debug!(%error, "still cannot read {what} from Consul");
            } else {
                tracing::warn!(%error, "cannot read {what} from Consul; retrying");
            }
            // A damaged answer changes only with its index, so the query goes on blocking, and wakes for the repair.
            match error {
                Error::Decode(_) => self.retry.note_success(),
                _ => self.start_afresh(&error),
            }
        }
    }

    async fn ask(&mut self) -> Result<Reply, Error> {
        tokio::time::sleep_until(self.not_before).await;
        self.retry.ready().await;

        let started = Instant::now();
        let wait = self.wanted_wait.min(self.wait_limit.longest_wait());
        let block = self.seen.map(|Position { server, index }| Block { server, index, wait });
        let outcome = self.client.send_blocking(&self.request, block).await;
        match &outcome {
            Ok(reply) => {
                self.wait_limit.note_answer(started.elapsed());
                let now = reply.position();
                if now.is_none() || now == self.seen {
                    self.not_before = started + IDLE_PAUSE;
                }
                // An index that fell is still the server's own latest, so it is safe to block on.
                self.seen = now;
            }
            Err(error) if error.is_cut_connection() => self.wait_limit.note_cut(started.elapsed()),
            Err(_) => {}
        }
        outcome
    }

    fn start_afresh(&mut self, error: &Error) {
        self.seen = None;
        self.retry.note_failure(error);
    }
}
