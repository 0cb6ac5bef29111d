//! Without a stream, reads the answers from Consul, and those about addresses from the address book if there is one.
//!
//! It holds a bounded number of blocking queries, and polls beyond them. At first it only polls, so that a short outage
//! of the replicas leaves no queries in Consul.

use std::{net::IpAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use moorline_consul::{
    Client, Error, Position,
    catalog::{self, Health},
};
use moorline_model::{
    address_index::{self, Listing, Page, Part, Ranges},
    consul::catalog::ClusterId,
};
use moorline_stream::{
    key::{ClusterKey, Key},
    query::{Query, Reader},
    wire,
};
use tokio::{
    sync::{Semaphore, watch},
    task::JoinSet,
    time::{Instant, sleep},
};
use tokio_util::sync::CancellationToken;

use super::subscriptions::{Subscriptions, Unserved};

/// With the reads below, these are a third of the 200 connections that Consul allows one client.
const WATCHES: usize = 60;
/// A read that a call waits for does not queue behind the polls.
const FIRST_READS: usize = 4;
const POLLS: usize = 2;
/// This is short, so that the queries are soon over once the stream is back.
const WAIT: Duration = Duration::from_secs(15);
const IDLE_TIME: Duration = Duration::from_secs(2);
const POLLS_ONLY_FOR: Duration = Duration::from_secs(10);
/// Each answer is polled at most this often, and each connection pauses after a poll, which makes 100 polls a second.
const POLL_PERIOD: Duration = Duration::from_secs(1);
const POLL_PAUSE: Duration = Duration::from_millis(20);
/// A watch pauses this long between answers, as it may also wake for changes that do not concern it.
const PACE: Duration = Duration::from_millis(100);

pub(super) struct Fallback {
    reader: Arc<Reader>,
    subscriptions: Arc<Subscriptions>,
    watches: Semaphore,
    first_reads: Semaphore,
    polls: Semaphore,
    has_address_book: watch::Sender<bool>,
}

/// Where one subscription's answer comes from.
enum Source {
    Consul(Query),
    AddressBook { key: ClusterKey, part: Part, cluster: ClusterId, position: Option<Position> },
}

impl Fallback {
    pub fn new(
        consul: &Client,
        cluster: Option<ClusterId>,
        own_datacenter: &str,
        subscriptions: Arc<Subscriptions>,
    ) -> anyhow::Result<Arc<Self>> {
        // These connections are its own, so that no number of destinations can keep a new deny from arriving.
        let consul = consul.with_own_connections(WATCHES + FIRST_READS + POLLS, IDLE_TIME)?;
        Ok(Arc::new(Self {
            reader: Arc::new(Reader {
                consul,
                cluster,
                own_datacenter: own_datacenter.into(),
                services_with_defaults: None,
            }),
            subscriptions,
            watches: Semaphore::new(WATCHES),
            first_reads: Semaphore::new(FIRST_READS),
            polls: Semaphore::new(POLLS),
            has_address_book: watch::Sender::new(false),
        }))
    }

    pub async fn run(self: Arc<Self>) {
        let mut work = self.subscriptions.work();
        let mut followers = JoinSet::new();
        loop {
            while let Some(unserved) = self.subscriptions.next_for_fallback() {
                if let Some(source) = self.source_of(&unserved) {
                    followers.spawn(self.clone().follow(unserved, source));
                }
            }
            tokio::select! {
                _ = work.changed() => {}
                Some(_) = followers.join_next() => {}
            }
        }
    }

    /// Gives `None` for what only a replica knows. The last answer to that stands.
    fn source_of(&self, unserved: &Unserved) -> Option<Source> {
        let (key, part) = match &*unserved.key {
            Key::Consul(key) => {
                let query = Query::new(self.reader.clone(), key.clone());
                return Some(Source::Consul(if unserved.has_answer { query.after_another_reader() } else { query }));
            }
            Key::Cluster(key @ ClusterKey::Ranges) => (key, Part::Ranges),
            Key::Cluster(key @ ClusterKey::Address(address)) => (key, Part::Page(address_index::page_of(*address))),
            Key::Cluster(ClusterKey::Endpoints(_) | ClusterKey::ExternalAddress(_) | ClusterKey::Audit(_)) => {
                return None;
            }
        };
        Some(Source::AddressBook { key: key.clone(), part, cluster: self.reader.cluster.clone()?, position: None })
    }

    /// A read is never cut short. Consul would go on holding a blocking query, so it must go on counting as one here.
    async fn follow(self: Arc<Self>, Unserved { id, key, has_answer, stop }: Unserved, mut source: Source) {
        let began = Instant::now();
        let mut retry = self.reader.consul.retry();
        let mut is_awaited = !has_answer;
        let mut pause = if is_awaited { Duration::ZERO } else { POLL_PERIOD.mul_f64(fastrand::f64()) };
        loop {
            // Beside a stream it only polls, or every outage of Consul would end in a flood of blocking queries.
            let may_watch =
                source.can_block() && self.subscriptions.is_falling_back() && began.elapsed() > POLLS_ONLY_FOR;
            let until_due = async {
                sleep(pause).await;
                self.await_address_book_for(&source).await;
                retry.ready().await;
            };
            if stop.run_until_cancelled(until_due).await.is_none() {
                return;
            }

            let outcome = if may_watch && let Ok(_watch) = self.watches.try_acquire() {
                pause = PACE;
                Box::pin(self.read(&mut source, Some(WAIT))).await
            } else {
                pause = POLL_PERIOD;
                Box::pin(self.poll(&mut source, is_awaited, &stop)).await
            };
            is_awaited = false;
            match outcome {
                _ if stop.is_cancelled() => return,
                Ok(answer) => {
                    retry.note_success();
                    if let Some(answer) = answer {
                        self.subscriptions.put(id, &answer);
                    }
                }
                Err(error) => {
                    if !retry.is_failing() {
                        tracing::warn!(%error, "cannot read {} from Consul; retrying", describe(&key));
                    }
                    retry.note_failure(&error);
                }
            }
        }
    }

    async fn await_address_book_for(&self, source: &Source) {
        if let Source::AddressBook { part: Part::Page(_), .. } = source {
            let _ = self.has_address_book.subscribe().wait_for(|exists| *exists).await;
        }
    }

    async fn poll(
        &self,
        source: &mut Source,
        is_awaited: bool,
        stop: &CancellationToken,
    ) -> Result<Option<Bytes>, Error> {
        let line = if is_awaited { &self.first_reads } else { &self.polls };
        let Some(_turn) = stop.run_until_cancelled(line.acquire()).await else { return Ok(None) };
        let outcome = self.read(source, None).await;
        if !is_awaited {
            sleep(POLL_PAUSE).await;
        }
        outcome
    }

    /// Gives the answer, if there is a new one.
    async fn read(&self, source: &mut Source, wait: Option<Duration>) -> Result<Option<Bytes>, Error> {
        let (key, part, cluster, position) = match source {
            // Without a replica, nothing says that a pod has gone.
            Source::Consul(query) => return query.read(wait, &|_| true).await,
            Source::AddressBook { key, part, cluster, position } => (key, *part, cluster, position),
        };
        let consul = &self.reader.consul;
        let request = Health::of_address_index(part, cluster).stale();
        let reply = match (position.take(), wait) {
            (Some(since), Some(wait)) => consul.send_when_changed(&request, since, wait).await?,
            _ => consul.send(&request).await?,
        };
        *position = reply.position();

        let ClusterKey::Address(address) = key else {
            let ranges: Option<Ranges> = catalog::address_index_part(&reply)?;
            self.has_address_book.send_replace(ranges.is_some());
            return Ok(ranges.map(|ranges| self.ranges_answer(ranges)));
        };
        if let Some(page) = catalog::address_index_part::<Page>(&reply)? {
            return Ok(self.listing_answer(*address, page.get(address)));
        }
        // A missing page says that nothing is at this address only if the rest of the book is there.
        let ranges = consul.send(&Health::of_address_index(Part::Ranges, cluster).stale()).await?;
        if catalog::address_index_part::<Ranges>(&ranges)?.is_none() {
            return Ok(None);
        }
        Ok(self.listing_answer(*address, None))
    }

    fn ranges_answer(&self, mut in_the_book: Ranges) -> Bytes {
        if let Some(earlier) = self.subscriptions.known::<Ranges>(&Key::Cluster(ClusterKey::Ranges)) {
            in_the_book.keep_external_addresses_of(&earlier);
        }
        wire::to_json(&in_the_book)
    }

    /// Gives `None` where the stream's last answer is to stand.
    fn listing_answer(&self, address: IpAddr, in_the_book: Option<&Listing>) -> Option<Bytes> {
        let key = Key::Cluster(ClusterKey::Address(address));
        if let Some(Some(earlier)) = self.subscriptions.known::<Option<Listing>>(&key).as_deref()
            && earlier.says_more_than(in_the_book)
        {
            return None;
        }
        Some(wire::to_json(&in_the_book))
    }
}

impl Source {
    fn can_block(&self) -> bool {
        match self {
            Self::Consul(query) => query.can_block(),
            Self::AddressBook { position, .. } => position.is_some(),
        }
    }
}

fn describe(key: &Key) -> String {
    match key {
        Key::Consul(key) => key.describe(),
        Key::Cluster(_) => "the address book".into(),
    }
}
