//! The list of the entries that this installation has made its own, which it keeps in a ConfigMap.
//!
//! It does the work of a finalizer, which would outlive an uninstall or a rollback and then block its namespace. An entry
//! is listed before it is written, and is removed from Consul only while it is listed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::{
    kind::{EntryKey, Kind},
    resource::{self, Resource},
};
use crate::config::Config;

/// A ConfigMap holds 1 MiB.
pub const MAX_BYTES: usize = 1_000_000;
/// This much of a definition's UID tells it from an earlier one.
const UID_PREFIX: usize = 8;

pub fn config_map_name(installation: &str) -> String {
    format!("{installation}-config-entries")
}

/// The resource for which an entry was written.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(from = "StoredOwner", into = "StoredOwner")]
pub struct Owner {
    pub namespace: String,
    pub name: String,
    /// The start of the UID of the resource's definition.
    definition: String,
    /// This is `false` until Consul has had the entry from it. Until then an entry of that name may be someone else's.
    pub has_written: bool,
}

/// A JSON list takes half the room of an object.
type StoredOwner = (String, String, String, bool);

impl From<StoredOwner> for Owner {
    fn from((namespace, name, definition, has_written): StoredOwner) -> Self {
        Self { namespace, name, definition, has_written }
    }
}

impl From<Owner> for StoredOwner {
    fn from(Owner { namespace, name, definition, has_written }: Owner) -> Self {
        (namespace, name, definition, has_written)
    }
}

impl Owner {
    pub fn new(resource: &Resource, definition_uid: &str, has_written: bool) -> Self {
        Self {
            namespace: resource.metadata.namespace.clone(),
            name: resource.metadata.name.clone(),
            definition: definition_uid.chars().take(UID_PREFIX).collect(),
            has_written,
        }
    }

    pub fn is(&self, resource: &Resource) -> bool {
        self.namespace == resource.metadata.namespace && self.name == resource.metadata.name
    }

    /// A resource of an earlier definition has gone with that, and nobody has asked to remove its entry.
    pub fn is_of_definition(&self, uid: &str) -> bool {
        uid.starts_with(&self.definition)
    }

    /// The chart's values may have changed since the entry was written.
    pub fn may_write(&self, key: &EntryKey, config: &Config) -> bool {
        resource::writers_of(key, config).is_none_or(|writers| writers.contains(&self.namespace))
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OwnedEntries(pub BTreeMap<EntryKey, Owner>);

impl OwnedEntries {
    /// `data` is the ConfigMap's. It has one key for each kind, with the owners by their entries' names as JSON.
    pub fn read(data: &BTreeMap<String, String>) -> Result<Self, String> {
        let mut owned = BTreeMap::new();
        for kind in Kind::ALL {
            let Some(json) = data.get(kind.in_consul()) else { continue };
            let owners: BTreeMap<String, Owner> =
                serde_json::from_str(json).map_err(|error| format!("its key {}: {error}", kind.in_consul()))?;
            for (name, owner) in owners {
                owned.insert(EntryKey::new(kind, &name), owner);
            }
        }
        Ok(Self(owned))
    }

    pub fn to_data(&self) -> BTreeMap<String, String> {
        let mut by_kind = BTreeMap::<&str, BTreeMap<&str, &Owner>>::new();
        for (key, owner) in &self.0 {
            by_kind.entry(key.kind.in_consul()).or_default().insert(key.name(), owner);
        }
        let as_json = |(kind, owners): (&str, _)| (kind.into(), serde_json::json!(owners).to_string());
        by_kind.into_iter().map(as_json).collect()
    }
}
