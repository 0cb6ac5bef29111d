//! Notices that something in Consul has changed, by the indexes of its tables.
//!
//! Each index comes with the reply to a request that lists next to nothing. Those cannot block, because newer servers
//! hold a query until its own result changes.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use moorline_consul::{Client, Error, Request};
use moorline_stream::{key::ConsulKey, query};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

/// Each table's index is read this often.
const PERIOD: Duration = Duration::from_millis(500);
/// A table that has not been readable for this long is lost. That leaves sidecars time to have a change within 5 s.
const LOST_AFTER: Duration = Duration::from_millis(1500);
/// A table is also lost when a request for its index has had no answer for this long.
const SILENCE: Duration = Duration::from_secs(3);
/// A new datacenter is noticed within this time.
const DATACENTERS_PERIOD: Duration = Duration::from_secs(2);
/// No node has this meta, so a list that asks for it is empty.
const NO_NODES: &str = "moorline-none:none";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Table {
    ConfigEntries,
    /// The nodes, services and checks of a datacenter. An empty name is the local one.
    Catalog(String),
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) struct Version {
    /// This rises whenever the table may have changed.
    pub changes: u64,
    /// While a table cannot be read, none of the queries that depend on it is tried.
    pub is_readable: bool,
    /// Whether that has lasted, so that the answers which depend on it are no longer current.
    pub is_lost: bool,
}

impl Table {
    pub fn of(key: &ConsulKey, own_datacenter: &str) -> Self {
        let datacenter = match key {
            ConsulKey::Chain { .. }
            | ConsulKey::ConfigEntry { .. }
            | ConsulKey::LinkedServices
            | ConsulKey::Destinations
            | ConsulKey::Exports
            | ConsulKey::Intentions(_) => return Self::ConfigEntries,
            ConsulKey::Instances(target) => target.datacenter.as_str(),
            ConsulKey::Records { datacenter, .. } | ConsulKey::MeshGateways { datacenter } => datacenter,
            ConsulKey::PreparedQuery(_) | ConsulKey::ImportedInstances { .. } | ConsulKey::Peerings => "",
        };
        Self::Catalog(if datacenter == own_datacenter { String::new() } else { datacenter.into() })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self, Self::Catalog(datacenter) if !datacenter.is_empty())
    }

    fn requests(&self) -> Vec<Request> {
        match self {
            Self::ConfigEntries => vec![query::request_for_the_index_of_config_entries()],
            Self::Catalog(datacenter) => {
                let lists = [Request::get("catalog/services"), Request::get("health/state/warning")];
                lists.map(|list| list.query("node-meta", NO_NODES).query("dc", datacenter)).into()
            }
        }
    }

    fn describe(&self) -> String {
        match self {
            Self::ConfigEntries => "config entries".into(),
            Self::Catalog(datacenter) if datacenter.is_empty() => "the catalog".into(),
            Self::Catalog(datacenter) => format!("the catalog of {datacenter}"),
        }
    }
}

pub(crate) struct Tables {
    consul: Client,
    watched: Mutex<HashMap<Table, watch::Sender<Version>>>,
    datacenters: tokio::sync::Mutex<Option<Datacenters>>,
}

struct Datacenters {
    names: Vec<String>,
    read_at: Instant,
}

impl Tables {
    pub fn new(consul: Client) -> Arc<Self> {
        Arc::new(Self { consul, watched: Mutex::default(), datacenters: tokio::sync::Mutex::default() })
    }

    /// A table is watched for as long as someone holds its receiver.
    pub fn watch(self: &Arc<Self>, table: Table) -> watch::Receiver<Version> {
        let mut watched = self.watched.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sender) = watched.get(&table) {
            return sender.subscribe();
        }
        let (sender, version) = watch::channel(Version::default());
        watched.insert(table.clone(), sender.clone());
        tokio::spawn(self.clone().follow(table, sender));
        version
    }

    fn forget_if_unused(&self, table: &Table, sender: &watch::Sender<Version>) -> bool {
        let mut watched = self.watched.lock().unwrap_or_else(PoisonError::into_inner);
        let is_unused = sender.receiver_count() == 0;
        if is_unused {
            watched.remove(table);
        }
        is_unused
    }

    async fn follow(self: Arc<Self>, table: Table, sender: watch::Sender<Version>) {
        let mut last_indexes = Vec::new();
        let mut has_just_changed = false;
        let mut is_failing = false;
        let mut last_success = Instant::now();
        while !self.forget_if_unused(&table, &sender) {
            // A sidecar can name any datacenter, and one that does not exist must cost nothing.
            if !self.exists(&table).await {
                sleep(DATACENTERS_PERIOD).await;
                continue;
            }
            let mut reading = Box::pin(self.read_indexes(&table));
            // A request that gets no answer at all fails only after its own, longer timeout.
            let outcome = match timeout(SILENCE, &mut reading).await {
                Ok(outcome) => outcome,
                Err(_) => {
                    sender.send_modify(|version| *version = Version { is_readable: false, is_lost: true, ..*version });
                    last_indexes.clear();
                    reading.await
                }
            };
            let mut version = *sender.borrow();
            match outcome {
                Ok(indexes) => {
                    let has_changed = indexes != last_indexes || indexes.contains(&None);
                    // A change counts twice, as a server that lags may answer the reads which follow the first.
                    if has_changed || has_just_changed {
                        version.changes += 1;
                    }
                    version.is_readable = true;
                    version.is_lost = false;
                    last_success = Instant::now();
                    has_just_changed = has_changed;
                    last_indexes = indexes;
                    is_failing = false;
                }
                Err(error) => {
                    if !is_failing {
                        tracing::warn!(%error, "cannot read {} for sidecars; they try Consul themselves", table.describe());
                    }
                    version.is_readable = false;
                    version.is_lost = last_success.elapsed() >= LOST_AFTER;
                    last_indexes.clear();
                    is_failing = true;
                }
            }
            sender.send_if_modified(|known| std::mem::replace(known, version) != version);
            sleep(PERIOD).await;
        }
    }

    async fn read_indexes(&self, table: &Table) -> Result<Vec<Option<u64>>, Error> {
        let mut indexes = Vec::new();
        for request in table.requests() {
            let reply = self.consul.send(&request.stale()).await?;
            indexes.push(reply.position().map(|position| position.index));
        }
        Ok(indexes)
    }

    async fn exists(&self, table: &Table) -> bool {
        let Table::Catalog(datacenter) = table else { return true };
        if datacenter.is_empty() {
            return true;
        }
        // The lock is held across the request, so that many callers make one.
        let mut known = self.datacenters.lock().await;
        if known.as_ref().is_none_or(|known| known.read_at.elapsed() >= DATACENTERS_PERIOD) {
            let request = Request::get("catalog/datacenters");
            let names = match Box::pin(self.consul.send(&request)).await.and_then(|reply| reply.json()) {
                Ok(names) => names,
                Err(_) => known.take().map(|known| known.names).unwrap_or_default(),
            };
            *known = Some(Datacenters { names, read_at: Instant::now() });
        }
        known.as_ref().is_some_and(|known| known.names.contains(datacenter))
    }
}
