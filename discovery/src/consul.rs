//! Decides when each answer is read from Consul again.
//!
//! Consul allows a client 200 connections, so a replica cannot hold a blocking query for each service. Nor does any of
//! Consul's lists show a change to an instance that has no check. So [`tables`] notices that something has changed, and
//! the answers that depend on that table are then read again, a few at a time. A service of this cluster is also read as
//! soon as one of its pods changes.

pub(crate) mod tables;

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures::FutureExt;
use moorline_consul::Error;
use moorline_stream::{
    key::ConsulKey,
    query::{PodExists, Query, Reader},
};
use tables::{Table, Tables, Version};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, watch},
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

/// Reads that a call waits for, or that follow a pod's change, have connections of their own. So do reads of other
/// datacenters, which may be slow.
const URGENT_READS: usize = 8;
const ROUTINE_READS: usize = 12;
const REMOTE_READS: usize = 12;
/// What only one service's sidecars have asked for gets this many of each of those at once, so that it cannot starve
/// what others have asked for.
const SHARE_OF_URGENT_READS: usize = 4;
const SHARE_OF_OTHER_READS: usize = 8;

/// While a table keeps changing, each answer rests this long for every query of the replica, within the bounds below.
/// That makes 400 reads a second, until the upper bound asks for more.
const REST_PER_QUERY: Duration = Duration::from_micros(2500);
const SHORTEST_REST: Duration = Duration::from_millis(500);
/// With the time to notice a change and to read it, this keeps every answer within 5 s of Consul.
const LONGEST_REST: Duration = Duration::from_millis(2500);
/// A prepared query can depend on any datacenter, and what peers send is in none of the tables. So those are read this
/// often whatever has changed.
const POLL_PERIOD: Duration = Duration::from_secs(2);
/// Every answer is read again within this time, in case a lagging server gave it.
const RECHECK: Duration = Duration::from_secs(120);
/// The leader writes a pod's change to Consul a moment after we see it. So its service is read at once, and then again
/// and again for this long.
const KEEP_READING_AFTER_A_POD: Duration = Duration::from_millis(1250);
/// The pauses between those reads grow from the first of these to the second. A longer one would let a late write miss
/// the second within which callers are to have it.
const FIRST_PAUSE_AFTER_A_POD: Duration = Duration::from_millis(150);
const LONGEST_PAUSE_AFTER_A_POD: Duration = Duration::from_millis(250);
/// Every pod's change concerns every prepared query, so those pause longer.
const PAUSE_OF_A_PREPARED_QUERY: Duration = Duration::from_millis(400);

pub(crate) struct Consul {
    reader: Arc<Reader>,
    pub tables: Arc<Tables>,
    pod_exists: Box<PodExists<'static>>,
    urgent: Arc<Semaphore>,
    routine: Arc<Semaphore>,
    remote: Arc<Semaphore>,
    queries: AtomicUsize,
}

/// What a query tells its subscribers.
pub(crate) enum News {
    Answer(Bytes),
    /// This replica cannot read Consul, so the last answer may be out of date.
    CutOff,
    /// It can again, and the last answer still holds.
    Unchanged,
}

/// One service's share of the reads.
pub(crate) struct Share {
    urgent: Arc<Semaphore>,
    other: Arc<Semaphore>,
}

impl Default for Share {
    fn default() -> Self {
        Self {
            urgent: Semaphore::new(SHARE_OF_URGENT_READS).into(),
            other: Semaphore::new(SHARE_OF_OTHER_READS).into(),
        }
    }
}

/// What a query's subscribers need of it.
#[derive(Clone)]
struct Interest {
    /// This is `None` once the sidecars of several services have subscribed.
    share: Option<Arc<Share>>,
    /// Whether a call waits for the first answer.
    is_awaited: bool,
    pod_changed_at: Option<Instant>,
}

/// Keeps one query going until it is dropped.
pub(crate) struct Following {
    interest: watch::Sender<Interest>,
    _stop: tokio_util::sync::DropGuard,
}

impl Following {
    pub fn note_pod_change(&self) {
        self.interest.send_modify(|interest| interest.pod_changed_at = Some(Instant::now()));
    }

    pub fn note_subscriber(&self, share: &Arc<Share>, is_awaited: bool) {
        self.interest.send_if_modified(|interest| {
            let is_shared_now = interest.share.take_if(|first| !Arc::ptr_eq(first, share)).is_some();
            let is_awaited_now = is_awaited && !interest.is_awaited;
            interest.is_awaited |= is_awaited;
            is_shared_now || is_awaited_now
        });
    }
}

impl Consul {
    pub fn new(reader: Reader, pod_exists: Box<PodExists<'static>>) -> Self {
        Self {
            tables: Tables::new(reader.consul.clone()),
            reader: reader.into(),
            pod_exists,
            urgent: Semaphore::new(URGENT_READS).into(),
            routine: Semaphore::new(ROUTINE_READS).into(),
            remote: Semaphore::new(REMOTE_READS).into(),
            queries: AtomicUsize::new(0),
        }
    }

    pub fn query_count(&self) -> usize {
        self.queries.load(Relaxed)
    }

    /// Calls `publish` with the answer to `key`, and with all news of it.
    pub fn follow(
        self: &Arc<Self>,
        key: ConsulKey,
        share: &Arc<Share>,
        is_awaited: bool,
        publish: impl Fn(News) + Send + Sync + 'static,
    ) -> Following {
        let (sender, interest) =
            watch::channel(Interest { share: Some(share.clone()), is_awaited, pod_changed_at: None });
        let stop = CancellationToken::new();
        let table = Table::of(&key, &self.reader.own_datacenter);
        let follower = Follower {
            consul: self.clone(),
            query: Query::new(self.reader.clone(), key.clone()),
            is_remote: table.is_remote(),
            table: self.tables.watch(table),
            key,
            interest,
            last_read: None,
            failing_for: None,
            is_cut_off: false,
        };
        tokio::spawn(follower.run(stop.clone(), publish));
        Following { interest: sender, _stop: stop.drop_guard() }
    }

    fn rest(&self) -> Duration {
        (REST_PER_QUERY * self.query_count() as u32).clamp(SHORTEST_REST, LONGEST_REST)
    }
}

struct Follower {
    consul: Arc<Consul>,
    key: ConsulKey,
    query: Query,
    table: watch::Receiver<Version>,
    is_remote: bool,
    interest: watch::Receiver<Interest>,
    last_read: Option<LastRead>,
    /// The pause before the next try, after a read that has failed.
    failing_for: Option<Duration>,
    /// Whether the last news was [`News::CutOff`].
    is_cut_off: bool,
}

#[derive(Clone, Copy)]
struct LastRead {
    began: Instant,
    table: Version,
    recheck_at: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Priority {
    Urgent,
    Routine,
}

/// The leave to read, for as long as it is held.
struct Turn {
    _of_share: Option<OwnedSemaphorePermit>,
    _of_all: Option<OwnedSemaphorePermit>,
}

impl Follower {
    async fn run(mut self, stop: CancellationToken, publish: impl Fn(News) + Send + Sync) {
        let consul = self.consul.clone();
        consul.queries.fetch_add(1, Relaxed);
        // A read is never cut short, as that would close its connection.
        while let Some(_turn) = stop.run_until_cancelled(self.await_turn(&publish)).await {
            let began = Instant::now();
            let recheck_at = began + RECHECK.mul_f64(0.5 + fastrand::f64() / 2.0);
            self.last_read = Some(LastRead { began, table: *self.table.borrow(), recheck_at });
            // The read is on the heap, so that the thousands of queries which only wait stay small.
            match Box::pin(self.query.read(None, &consul.pod_exists)).await {
                Ok(_) if stop.is_cancelled() => break,
                Ok(answer) => {
                    self.failing_for = None;
                    let was_cut_off = std::mem::take(&mut self.is_cut_off);
                    match answer {
                        Some(answer) => publish(News::Answer(answer)),
                        None if was_cut_off => publish(News::Unchanged),
                        None => {}
                    }
                }
                Err(error) => self.note_failure(&error),
            }
        }
        consul.queries.fetch_sub(1, Relaxed);
    }

    fn note_failure(&mut self, error: &Error) {
        // An outage is logged once for its table, and not for each of thousands of queries.
        if self.failing_for.is_none() && !error.is_transient() {
            tracing::warn!(%error, "cannot read {} from Consul; retrying", self.key.describe());
        }
        let longest = if error.is_transient() { LONGEST_REST } else { RECHECK };
        let pause = self.failing_for.map_or(FIRST_PAUSE_AFTER_A_POD, |last| 2 * last);
        self.failing_for = Some(pause.min(longest));
    }

    /// Returns when a read is due and has a connection. News that comes meanwhile can make it due sooner.
    async fn await_turn(&mut self, publish: &impl Fn(News)) -> Turn {
        loop {
            let interest = self.interest.borrow_and_update().clone();
            let table = *self.table.borrow_and_update();
            // Another datacenter is as far from the sidecars as from this replica.
            if table.is_lost && !self.is_remote && !self.is_cut_off {
                self.is_cut_off = true;
                publish(News::CutOff);
            }
            let (due, priority) = self.next_read(&interest, table);
            let lines = self.lines(&interest, priority);

            // Once a change is known, a further one alters nothing, and must not cost the query its place in line.
            let awaits_a_change = self.last_read.is_some_and(|last| last.table.changes == table.changes);
            let is_news = |now: &Version| {
                now.is_readable != table.is_readable
                    || now.is_lost != table.is_lost
                    || (awaits_a_change && *now != table)
            };
            tokio::select! {
                turn = lines.take_turn_at(due), if table.is_readable => return turn,
                Ok(()) = self.interest.changed() => {}
                true = self.table.wait_for(is_news).map(|news| news.is_ok()) => {}
                else => std::future::pending().await,
            }
        }
    }

    fn next_read(&self, interest: &Interest, table: Version) -> (Instant, Priority) {
        let Some(last) = self.last_read else {
            return (Instant::now(), if interest.is_awaited { Priority::Urgent } else { Priority::Routine });
        };
        let is_prepared_query = matches!(self.key, ConsulKey::PreparedQuery(_));
        if let Some(changed_at) = interest.pod_changed_at
            && let Some(pause) = pause_after_a_pod(last.began.saturating_duration_since(changed_at), is_prepared_query)
        {
            return (last.began + pause, Priority::Urgent);
        }

        let is_of_peers = matches!(self.key, ConsulKey::ImportedInstances { .. } | ConsulKey::Peerings);
        let mut due = last.recheck_at;
        if table.changes != last.table.changes || self.query.is_holding_back() {
            due = last.began + self.consul.rest();
        } else if (is_prepared_query || is_of_peers) && self.failing_for.is_none() {
            due = last.began + POLL_PERIOD;
        }
        if let Some(pause) = self.failing_for {
            due = due.min(last.began + pause);
        }
        (due, Priority::Routine)
    }

    fn lines(&self, interest: &Interest, priority: Priority) -> Lines {
        let consul = &self.consul;
        let is_urgent = priority == Priority::Urgent;
        let of_all = match priority {
            _ if self.is_remote => &consul.remote,
            Priority::Urgent => &consul.urgent,
            Priority::Routine => &consul.routine,
        };
        let of_share = interest.share.as_ref().map(|share| if is_urgent { &share.urgent } else { &share.other });
        Lines { of_share: of_share.cloned(), of_all: of_all.clone() }
    }
}

/// The pause after a read that began this long after a pod's change. Gives `None` once it is time to stop reading.
fn pause_after_a_pod(since_the_change: Duration, is_prepared_query: bool) -> Option<Duration> {
    if since_the_change > KEEP_READING_AFTER_A_POD {
        None
    } else if is_prepared_query {
        Some(PAUSE_OF_A_PREPARED_QUERY)
    } else {
        Some(since_the_change.clamp(FIRST_PAUSE_AFTER_A_POD, LONGEST_PAUSE_AFTER_A_POD))
    }
}

/// The lines in which a read waits, one after the other. Tokio's semaphores are fair.
struct Lines {
    of_share: Option<Arc<Semaphore>>,
    of_all: Arc<Semaphore>,
}

impl Lines {
    async fn take_turn_at(self, due: Instant) -> Turn {
        if due > Instant::now() {
            sleep_until(due).await;
        }
        let of_share = match self.of_share {
            Some(line) => line.acquire_owned().await.ok(),
            None => None,
        };
        Turn { _of_share: of_share, _of_all: self.of_all.acquire_owned().await.ok() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn milliseconds_of_reads(is_prepared_query: bool) -> Vec<u128> {
        let mut began = Duration::ZERO;
        let mut reads = vec![0];
        while let Some(pause) = pause_after_a_pod(began, is_prepared_query) {
            began += pause;
            reads.push(began.as_millis());
        }
        reads
    }

    #[test]
    fn a_pods_change_is_looked_for_often_until_after_its_second_is_over() {
        assert_eq!(milliseconds_of_reads(false), [0, 150, 300, 550, 800, 1050, 1300]);
        assert_eq!(milliseconds_of_reads(true), [0, 400, 800, 1200, 1600]);
    }
}
