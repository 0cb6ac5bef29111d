//! Reads and writes the config entries of custom resources, and on old servers the intentions that stand for one.

use std::collections::BTreeMap;

use http::Method;
use moorline_model::resources::{
    EntryKey, Kind,
    entry::Entry,
    old_intentions::{Change, Intention},
};
use serde_json::Value;

use crate::{
    client::{Client, watch::Watch},
    connect,
    error::Error,
    message::{reply::Reply, request::Request},
};

/// What Consul has under one key.
#[derive(Clone, Debug, PartialEq)]
pub enum Stored {
    Entry(Entry),
    /// This is never empty.
    OldIntentions(Vec<Intention>),
}

#[derive(Clone)]
pub struct ConfigEntries {
    pub consul: Client,
    /// Consul sends every write to the primary datacenter, so check-and-set needs that one's indexes. Empty is our own.
    pub datacenter: String,
    pub has_intention_entries: bool,
}

impl ConfigEntries {
    pub fn uses_old_intentions(&self, kind: Kind) -> bool {
        kind == Kind::ServiceIntentions && !self.has_intention_entries
    }

    async fn send(&self, request: Request) -> Result<Reply, Error> {
        self.consul.send(&request.query("dc", &self.datacenter)).await
    }

    /// [`Self::listed`] reads its answers.
    pub fn watch(&self, kind: Kind) -> Watch {
        let request = if self.uses_old_intentions(kind) {
            Request::get("connect/intentions")
        } else {
            connect::config_entries(kind.in_consul())
        };
        self.consul.watch(request.query("dc", &self.datacenter))
    }

    pub fn listed(&self, kind: Kind, reply: &Reply) -> Result<BTreeMap<EntryKey, Stored>, Error> {
        let mut listed = BTreeMap::new();
        if self.uses_old_intentions(kind) {
            let mut by_destination = BTreeMap::<EntryKey, Vec<Intention>>::new();
            for intention in reply.whole()?.json::<Option<Vec<Intention>>>()?.unwrap_or_default() {
                by_destination.entry(EntryKey::new(kind, &intention.destination_name)).or_default().push(intention);
            }
            for (key, intentions) in by_destination {
                listed.extend(in_order(intentions).map(|stored| (key, stored)));
            }
        } else {
            reply.whole()?.each(|stored: Value| {
                let entry = Entry::read(kind, &stored);
                listed.insert(entry.key(), Stored::Entry(entry));
            })?;
        }
        Ok(listed)
    }

    pub async fn read(&self, key: &EntryKey) -> Result<Option<Stored>, Error> {
        if self.uses_old_intentions(key.kind) {
            let reply = self.send(connect::matching(key.name())).await?;
            let by_name: BTreeMap<String, Option<Vec<Intention>>> = reply.whole()?.json()?;
            let mut intentions: Vec<Intention> = by_name.into_values().flatten().flatten().collect();
            // The match also has those toward `*`.
            intentions.retain(|intention| EntryKey::new(key.kind, &intention.destination_name) == *key);
            return Ok(in_order(intentions));
        }
        match self.send(connect::config_entry(key.kind.in_consul(), key.name())).await {
            Ok(reply) => Ok(Some(Stored::Entry(Entry::read(key.kind, &reply.json()?)))),
            Err(error) if error.is_absent_config_entry() => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Gives `false` if the entry is no longer at `index`. An absent one is at 0.
    pub async fn write(&self, body: &Value, index: u64) -> Result<bool, Error> {
        self.send(Request::put("config", body).query("cas", index.to_string())).await?.json()
    }

    /// Gives `false` if the entry has changed since it was read. Servers before 1.11 delete it all the same.
    pub async fn delete(&self, entry: &Entry) -> Result<bool, Error> {
        let request = Request::new(Method::DELETE, "config").segment(entry.kind.in_consul()).segment(&entry.name);
        let reply = self.send(request.query("cas", entry.index.to_string())).await?;
        Ok(reply.json::<Value>()? != false)
    }

    pub async fn change_old_intention(&self, change: &Change) -> Result<(), Error> {
        const PATH: &str = "connect/intentions";
        let request = match change {
            Change::Create(body) => Request::post(PATH, body),
            Change::Update { id, body } => Request::put(PATH, body).segment(id),
            Change::Delete { id } => Request::new(Method::DELETE, PATH).segment(id),
        };
        self.send(request).await.map(drop)
    }
}

/// With one order, what a list and a read give can be compared.
fn in_order(mut intentions: Vec<Intention>) -> Option<Stored> {
    intentions.sort_by(|left, right| left.id.cmp(&right.id));
    if intentions.is_empty() { None } else { Some(Stored::OldIntentions(intentions)) }
}
