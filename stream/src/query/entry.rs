//! Reads one config entry, or those of one kind.
//!
//! Consul logs an error for each request for an entry that is not there, and most are not. So an entry is asked for only
//! when the index of all entries has moved, and through a list wherever that is cheap.

use std::{collections::HashSet, time::Duration};

use bytes::Bytes;
use moorline_consul::{Client, Error, Position, Request, catalog, connect};
use serde::Deserialize;
use tokio::sync::Mutex;

use super::{
    Reader,
    reading::{self, ABSENT_ENTRY, Reading},
};
use crate::key::{ConsulKey, EntryKind};

/// There is at most one entry of this kind, and its list has the index of all kinds.
pub fn request_for_the_index() -> Request {
    connect::config_entries(EntryKind::ProxyDefaults.in_consul())
}

/// The services that have a `service-defaults` entry. A replica lists them once for all its queries.
#[derive(Default)]
pub struct ServicesWithDefaults(Mutex<Listed>);

#[derive(Default)]
struct Listed {
    index: Option<u64>,
    /// These are in lower case, as Consul compares them.
    names: HashSet<String>,
}

impl ServicesWithDefaults {
    async fn lack(&self, name: &str, index: u64, consul: &Client) -> Result<bool, Error> {
        #[derive(Deserialize)]
        struct Entry {
            #[serde(rename = "Name")]
            name: String,
        }
        // The lock is held across the request, so that many queries make one.
        let mut listed = self.0.lock().await;
        if listed.index != Some(index) {
            let reply = consul.send(&connect::config_entries(EntryKind::ServiceDefaults.in_consul())).await?;
            let entries: Vec<Entry> = catalog::list(&reply)?;
            *listed = Listed { index: Some(index), names: entries.iter().map(|one| one.name.to_lowercase()).collect() };
        }
        Ok(!listed.names.contains(&name.to_lowercase()))
    }
}

#[derive(Default)]
pub(super) struct EntryQuery {
    given: Option<Bytes>,
    position: Option<Position>,
    /// An old server refuses a kind that it lacks at once, even in a blocking query.
    is_unknown_kind: bool,
    /// A blocking query wakes only for its own kind.
    depends_on_other_kinds: bool,
}

impl EntryQuery {
    pub fn can_block(&self) -> bool {
        self.position.is_some() && !self.is_unknown_kind && !self.depends_on_other_kinds
    }

    /// Any server may say that nothing has changed. The entry itself guards sidecars, so it comes from the leader.
    pub async fn read(
        &mut self,
        key: &ConsulKey,
        reader: &Reader,
        wait: Option<Duration>,
    ) -> Result<Option<Bytes>, Error> {
        let consul = &reader.consul;
        let table = consul.send(&request_for_the_index().stale()).await?.position();
        let unchanged_since = self.position.filter(|last| table.is_some_and(|now| now.index == last.index));
        let outcome = match (unchanged_since, wait) {
            (Some(_), None) => return Ok(None),
            (Some(since), Some(wait)) => consul.send_when_changed(&reading::request(key), since, wait).await,
            (None, _) if is_not_listed(key, reader, table).await? => return Ok(self.give(ABSENT_ENTRY, table)),
            (None, _) => consul.send(&reading::request(key)).await,
        };

        self.is_unknown_kind = outcome.as_ref().is_err_and(Error::is_unknown_kind);
        match outcome {
            Ok(reply) => {
                let reading = Reading::of(key, &reply, reader).await?;
                self.depends_on_other_kinds = reading.depends_on_other_kinds;
                Ok(self.give(reading.answer, table))
            }
            Err(error) if error.is_absent_config_entry() => Ok(self.give(ABSENT_ENTRY, table)),
            Err(error) => Err(error),
        }
    }

    /// Gives `answer` if it is a new one.
    fn give(&mut self, answer: Bytes, position: Option<Position>) -> Option<Bytes> {
        self.position = position;
        if self.given.as_ref() == Some(&answer) {
            return None;
        }
        self.given = Some(answer.clone());
        Some(answer)
    }
}

async fn is_not_listed(key: &ConsulKey, reader: &Reader, table: Option<Position>) -> Result<bool, Error> {
    let ConsulKey::ConfigEntry { kind: EntryKind::ServiceDefaults, name } = key else { return Ok(false) };
    match (&reader.services_with_defaults, table) {
        (Some(services), Some(table)) => services.lack(name, table.index, &reader.consul).await,
        _ => Ok(false),
    }
}
