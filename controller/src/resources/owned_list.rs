//! Keeps the list of owned entries in its ConfigMap.

use std::collections::BTreeMap;

use anyhow::{Context, anyhow, ensure};
use kube::{
    Api, Client,
    api::{DynamicObject, PostParams},
};
use moorline_cluster::{Name, json_api};
use moorline_model::{
    kubernetes::workload,
    resources::{
        EntryKey,
        owned::{self, OwnedEntries, Owner},
    },
};
use moorline_process::calls;
use serde_json::json;

pub(super) struct OwnedList {
    api: Api<DynamicObject>,
    name: String,
    /// The ConfigMap as it was last read or written. Its version keeps a former leader from writing over this one.
    stored: DynamicObject,
    pub entries: OwnedEntries,
}

/// Why the list was not changed.
pub(super) enum NotStored {
    Full,
    /// The ConfigMap may now be other than we know it.
    Failed(anyhow::Error),
}

impl OwnedList {
    /// The chart makes the ConfigMap, so that it goes with the release. A replica that runs without the chart makes it here.
    pub async fn read(kubernetes: &Client, installation: &Name) -> anyhow::Result<Self> {
        let api = json_api(kubernetes, workload::Api::CONFIG_MAPS, Some(&installation.namespace));
        let name = owned::config_map_name(&installation.name);
        let stored = match calls::kubernetes(api.get_opt(&name)).await? {
            Some(stored) => stored,
            None => {
                let empty = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": name}});
                let created =
                    calls::kubernetes(api.create(&PostParams::default(), &serde_json::from_value(empty)?)).await;
                created.with_context(|| format!("the ConfigMap {name} is missing, and helm upgrade brings it back"))?
            }
        };
        let data: Option<BTreeMap<String, String>> = serde_json::from_value(stored.data["data"].clone())?;
        let entries = OwnedEntries::read(&data.unwrap_or_default())
            .map_err(|cause| anyhow!("the ConfigMap {name} is damaged in {cause}; remove that key"))?;
        ensure!(stored.metadata.deletion_timestamp.is_none(), "the ConfigMap {name} is being deleted");
        Ok(Self { api, name, stored, entries })
    }

    pub fn owner(&self, key: &EntryKey) -> Option<&Owner> {
        self.entries.0.get(key)
    }

    /// Gives each key its owner, or none. It writes only if that changes something.
    pub async fn change(&mut self, mut changes: Vec<(EntryKey, Option<Owner>)>) -> Result<(), NotStored> {
        changes.retain(|(key, owner)| self.owner(key) != owner.as_ref());
        if changes.is_empty() {
            return Ok(());
        }
        let mut entries = self.entries.clone();
        for (key, owner) in changes {
            match owner {
                Some(owner) => entries.0.insert(key, owner),
                None => entries.0.remove(&key),
            };
        }
        let data = entries.to_data();
        if data.values().map(String::len).sum::<usize>() > owned::MAX_BYTES {
            return Err(NotStored::Full);
        }
        let mut changed = self.stored.clone();
        changed.data["data"] = json!(data);
        let written = calls::kubernetes(self.api.replace(&self.name, &PostParams::default(), &changed)).await;
        self.stored =
            written.with_context(|| format!("cannot write the ConfigMap {}", self.name)).map_err(NotStored::Failed)?;
        self.entries = entries;
        Ok(())
    }
}
