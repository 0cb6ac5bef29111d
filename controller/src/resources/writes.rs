//! Makes one entry in Consul what its resource wants, or removes it.

use std::sync::Arc;

use moorline_consul::{
    Error,
    config_entries::{ConfigEntries, Stored},
};
use moorline_model::{
    consul::servers::{Feature, Servers},
    finding::Finding,
    resources::{
        Kind, Resource,
        entry::{self, Entry, Writer},
        old_intentions::{self, Intention, Toward},
        status::Outcome,
    },
};
use serde_json::Value;

pub(super) struct Writes {
    pub entries: ConfigEntries,
    pub writer: Writer,
    pub servers: Arc<Servers>,
}

pub(super) enum NotWritten {
    /// The entry has changed since it was read.
    Overtaken,
    Failed(Error),
    /// Consul was not asked, for this reason.
    Unsuited(Outcome),
}

impl From<Error> for NotWritten {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl Writes {
    pub fn has_meta(&self, kind: Kind) -> bool {
        self.entries.uses_old_intentions(kind) || self.servers.have(Feature::EntryMeta)
    }

    fn toward<'a>(&'a self, stored: Option<&'a Stored>, resource: Option<&'a Resource>) -> Toward<'a> {
        let intentions: &[Intention] = match stored {
            Some(Stored::OldIntentions(intentions)) => intentions,
            _ => &[],
        };
        Toward { intentions, resource, writer: &self.writer }
    }

    /// What is stored, as the entry that `resource` is compared with.
    pub fn as_entry(&self, stored: Option<&Stored>, resource: Option<&Resource>) -> Option<Entry> {
        match stored? {
            Stored::Entry(entry) => Some(entry.clone()),
            Stored::OldIntentions(_) => self.toward(stored, resource).as_entry(),
        }
    }

    pub fn others_beside(&self, stored: Option<&Stored>, resource: &Resource) -> Option<Finding> {
        self.toward(stored, Some(resource)).others_beside()
    }

    /// `stored` is what Consul had when it was just read.
    pub async fn write(&self, resource: &Resource, stored: Option<&Stored>) -> Result<(), NotWritten> {
        let Resource { kind, entry_name, spec, .. } = resource;
        if self.entries.uses_old_intentions(*kind) {
            let toward = self.toward(stored, Some(resource));
            let beyond = old_intentions::beyond_the_old_api(resource, &self.servers.describe());
            if let Some(outcome) = beyond.or(toward.in_the_way()) {
                return Err(NotWritten::Unsuited(outcome));
            }
            return self.change_old_intentions(toward).await;
        }
        self.put(*kind, entry_name, spec, stored).await
    }

    pub async fn delete(&self, stored: &Stored) -> Result<(), NotWritten> {
        match stored {
            Stored::Entry(entry) => checked(self.entries.delete(entry).await),
            Stored::OldIntentions(_) => self.change_old_intentions(self.toward(Some(stored), None)).await,
        }
    }

    pub async fn put(&self, kind: Kind, name: &str, spec: &Value, stored: Option<&Stored>) -> Result<(), NotWritten> {
        let index = self.as_entry(stored, None).map_or(0, |entry| entry.index);
        let meta = self.has_meta(kind).then(|| self.writer.meta());
        checked(self.entries.write(&entry::body(kind, name, spec, meta), index).await)
    }

    async fn change_old_intentions(&self, toward: Toward<'_>) -> Result<(), NotWritten> {
        for change in toward.changes() {
            self.entries.change_old_intention(&change).await?;
        }
        Ok(())
    }
}

/// Reads the answer to a check-and-set.
fn checked(answer: Result<bool, Error>) -> Result<(), NotWritten> {
    if answer? { Ok(()) } else { Err(NotWritten::Overtaken) }
}
