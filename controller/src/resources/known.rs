//! The resources and the entries, as the watches and our own reads have last shown them.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use moorline_cluster::Change;
use moorline_consul::config_entries::Stored;
use moorline_model::resources::{EntryKey, Kind, Resource, owned::Owner};

/// A resource's kind, namespace and name.
type Id = (Kind, String, String);

fn id_of(resource: &Resource) -> Id {
    (resource.kind, resource.metadata.namespace.clone(), resource.metadata.name.clone())
}

#[derive(Default)]
pub(super) struct Known {
    resources: HashMap<Id, Resource>,
    by_entry: HashMap<EntryKey, BTreeSet<Id>>,
    listed_in_kubernetes: HashSet<Kind>,
    stored: BTreeMap<EntryKey, Stored>,
    listed_in_consul: HashSet<Kind>,
    asked_of_consul: HashSet<Kind>,
    /// What Consul had right after our last write of each entry.
    written: HashMap<EntryKey, Stored>,
}

impl Known {
    /// Until then an absent resource means nothing.
    pub fn is_complete(&self) -> bool {
        self.listed_in_kubernetes.len() == Kind::ALL.len() && self.asked_of_consul.len() == Kind::ALL.len()
    }

    pub fn has_entries_of(&self, kind: Kind) -> bool {
        self.listed_in_consul.contains(&kind)
    }

    pub fn all_resources(&self) -> impl Iterator<Item = &Resource> {
        self.resources.values()
    }

    pub fn resources_for(&self, key: &EntryKey) -> Vec<&Resource> {
        self.by_entry.get(key).into_iter().flatten().map(|id| &self.resources[id]).collect()
    }

    pub fn resource_of(&self, kind: Kind, owner: &Owner) -> Option<&Resource> {
        self.resources.get(&(kind, owner.namespace.clone(), owner.name.clone()))
    }

    pub fn stored(&self, key: &EntryKey) -> Option<&Stored> {
        self.stored.get(key)
    }

    pub fn is_as_written(&self, key: &EntryKey) -> bool {
        self.written.get(key).is_some_and(|written| Some(written) == self.stored(key))
    }

    /// Gives the keys that the change concerns.
    pub fn change_resource(&mut self, kind: Kind, change: Change<Resource>) -> Vec<EntryKey> {
        match change {
            Change::Put(resource) => {
                let id = id_of(&resource);
                // The watch tells of our own write of a status too.
                if self.resources.get(&id) == Some(&resource) {
                    return Vec::new();
                }
                let mut keys = Vec::from_iter(self.remove(&id));
                keys.push(resource.key());
                self.by_entry.entry(resource.key()).or_default().insert(id.clone());
                self.resources.insert(id, resource);
                keys
            }
            Change::Gone(resource) => Vec::from_iter(self.remove(&id_of(&resource))),
            Change::Listed(uids) => {
                self.listed_in_kubernetes.insert(kind);
                let is_gone = |resource: &&Resource| resource.kind == kind && !uids.contains(&resource.metadata.uid);
                let gone: Vec<Id> = self.all_resources().filter(is_gone).map(id_of).collect();
                gone.iter().filter_map(|id| self.remove(id)).collect()
            }
        }
    }

    fn remove(&mut self, id: &Id) -> Option<EntryKey> {
        let key = self.resources.remove(id)?.key();
        let ids = self.by_entry.get_mut(&key)?;
        ids.remove(id);
        if ids.is_empty() {
            self.by_entry.remove(&key);
        }
        Some(key)
    }

    /// Gives the keys whose entries are other than they were known.
    pub fn replace_entries(&mut self, kind: Kind, mut listed: BTreeMap<EntryKey, Stored>) -> Vec<EntryKey> {
        self.asked_of_consul.insert(kind);
        self.listed_in_consul.insert(kind);
        let before: BTreeMap<EntryKey, Stored> = self.stored.extract_if(.., |key, _| key.kind == kind).collect();
        let keys: BTreeSet<&EntryKey> = before.keys().chain(listed.keys()).collect();
        let changed = keys.into_iter().filter(|key| before.get(key) != listed.get(key)).cloned().collect();
        self.stored.append(&mut listed);
        changed
    }

    pub fn note_no_entries(&mut self, kind: Kind) {
        self.asked_of_consul.insert(kind);
    }

    pub fn note_read(&mut self, key: &EntryKey, stored: Option<Stored>) {
        match stored {
            Some(stored) => {
                self.stored.insert(key.clone(), stored);
            }
            None => {
                self.stored.remove(key);
                self.written.remove(key);
            }
        }
    }

    pub fn note_written(&mut self, key: &EntryKey, stored: Stored) {
        self.written.insert(key.clone(), stored.clone());
        self.stored.insert(key.clone(), stored);
    }
}
