//! What one Consul node holds, reduced to digests.

use std::{collections::BTreeMap, num::NonZeroU32, sync::Arc};

use moorline_consul::catalog::{NodeCheck, NodeServices};
use moorline_model::consul::catalog::{Check, ClusterId, Entry, Instance, NewerFields};

use crate::planner::timers::digest;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeContents {
    /// This is `None` for a node that does not exist.
    pub(super) record: Option<Record>,
    pub(super) instances: BTreeMap<Arc<str>, Held>,
    /// The digest of each check.
    checks: BTreeMap<CheckKey, u64>,
    /// An entry may lack a field that the servers do not take.
    fields: NewerFields,
}

/// The digests of a check's two ids. A service's checks sort together, so that they can be removed with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct CheckKey {
    service: u64,
    check: u64,
}

impl CheckKey {
    fn of(check: &Check) -> Self {
        Self { service: digest(&check.service_id), check: digest(&check.id) }
    }
}

/// The node's own fields in the catalog.
#[derive(Clone, Debug, PartialEq, Hash)]
pub(super) struct Record {
    pub address: u64,
    pub is_ours: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Hash)]
pub(super) struct Held {
    digest: InstanceDigest,
    pub is_ours: bool,
}

/// `Locality` is left out. Consul acknowledges a registration that changes nothing else and then ignores it, so a
/// difference there would be written again for ever.
#[derive(Clone, Copy, Debug, PartialEq, Hash)]
struct InstanceDigest {
    older_fields: u64,
    /// This is kept apart, because it may be missing on an old server.
    proxy_mode: Option<NonZeroU32>,
}

impl InstanceDigest {
    fn of(instance: &Instance) -> Self {
        let mode = &instance.proxy.mode;
        // Setting the lowest bit keeps zero free for a mode that is absent.
        let proxy_mode = if mode.is_empty() { None } else { NonZeroU32::new(digest(mode) as u32 | 1) };
        Self { older_fields: digest(&instance.as_written().for_servers(NewerFields::NONE)), proxy_mode }
    }

    fn for_servers(mut self, fields: NewerFields) -> Self {
        if !fields.proxy_mode {
            self.proxy_mode = None;
        }
        self
    }
}

/// An entry's digests, worked out once.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct EntryDigest {
    instance: InstanceDigest,
    check: u64,
    check_key: CheckKey,
    pub node_address: u64,
}

impl EntryDigest {
    pub fn of(entry: &Entry) -> Self {
        Self {
            instance: InstanceDigest::of(&entry.instance),
            check: digest(&entry.check),
            check_key: CheckKey::of(&entry.check),
            node_address: digest(&entry.node_address),
        }
    }
}

/// What a watch saw. It may lag behind our own writes, so it never causes a write, only a fresh read.
#[derive(Clone, Debug)]
pub enum Observation {
    /// The names of all our nodes.
    Nodes(Vec<String>),
    Services {
        node: String,
        digest: u64,
    },
    /// One digest of all its checks, for every node of ours that has any.
    Checks(BTreeMap<String, u64>),
}

impl Observation {
    pub fn of_services(node: &str, services: &NodeServices, cluster: &ClusterId) -> Self {
        Self::Services {
            node: node.into(),
            digest: NodeContents::new(services, &[], cluster, NewerFields::ALL).services_digest(),
        }
    }
}

/// The checks that a watch has read so far.
#[derive(Default)]
pub struct CheckTally {
    pub count: u32,
    digests: BTreeMap<String, u64>,
}

impl CheckTally {
    pub fn add(&mut self, NodeCheck { node, check }: NodeCheck) {
        self.count += 1;
        *self.digests.entry(node).or_default() ^= digest(&check);
    }
}

impl From<CheckTally> for Observation {
    fn from(tally: CheckTally) -> Self {
        Self::Checks(tally.digests)
    }
}

impl NodeContents {
    pub fn new(services: &NodeServices, checks: &[Check], cluster: &ClusterId, fields: NewerFields) -> Self {
        let record = services
            .node
            .as_ref()
            .map(|node| Record { address: digest(&node.address), is_ours: cluster.owns(&node.meta) });
        let mut instances = BTreeMap::new();
        for instance in &services.services {
            let held = Held { digest: InstanceDigest::of(instance), is_ours: cluster.owns(&instance.meta) };
            instances.insert(instance.id.as_str().into(), held);
        }
        let checks = checks.iter().map(|check| (CheckKey::of(check), digest(check))).collect();
        Self { record, instances, checks, fields }
    }

    pub(super) fn services_digest(&self) -> u64 {
        digest(&(&self.record, &self.instances))
    }

    /// The digests are combined so that their order does not matter, as in [`CheckTally`].
    pub(super) fn checks_digest(&self) -> u64 {
        self.checks.values().fold(0, |all, one| all ^ one)
    }

    pub(super) fn holds(&self, id: &str, entry_digest: EntryDigest) -> bool {
        let wanted = entry_digest.instance.for_servers(self.fields);
        let has_instance = self.instances.get(id).is_some_and(|held| held.digest.for_servers(self.fields) == wanted);
        has_instance && self.checks.get(&entry_digest.check_key) == Some(&entry_digest.check)
    }

    pub(super) fn registered(&mut self, id: Arc<str>, entry: &Entry, fields: NewerFields) {
        let entry_digest = EntryDigest::of(entry);
        self.fields = fields;
        self.record = Some(Record { address: entry_digest.node_address, is_ours: true });
        self.instances.insert(id, Held { digest: entry_digest.instance.for_servers(fields), is_ours: true });
        self.checks.insert(entry_digest.check_key, entry_digest.check);
    }

    pub(super) fn deregistered(&mut self, id: &str) {
        self.instances.remove(id);
        self.remove_checks_of(id);
    }

    /// Consul removes a service's checks with it.
    fn remove_checks_of(&mut self, service_id: &str) {
        let service = digest(&service_id);
        let of_service = CheckKey { service, check: 0 }..=CheckKey { service, check: u64::MAX };
        let keys: Vec<CheckKey> = self.checks.range(of_service).map(|(key, _)| *key).collect();
        for key in keys {
            self.checks.remove(&key);
        }
    }
}

#[cfg(test)]
mod tests {
    use moorline_model::consul::catalog::Locality;

    use super::*;

    #[test]
    fn a_mode_that_differs_calls_for_a_write_and_a_locality_does_not() {
        let held = Instance::default();
        let mut placed = held.clone();
        placed.locality = Locality { region: "eu".into(), zone: "eu-1".into() };
        assert_eq!(InstanceDigest::of(&placed), InstanceDigest::of(&held));

        placed.proxy.mode = "transparent".into();
        assert_ne!(InstanceDigest::of(&placed), InstanceDigest::of(&held));
    }
}
