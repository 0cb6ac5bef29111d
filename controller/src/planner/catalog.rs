//! The one reconciler: sources say which entries they want, and only the difference is written.

pub(super) mod node;
mod node_state;

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use moorline_model::{address_index, consul::catalog::Entry};
use node::EntryDigest;
use node_state::{NodeState, Supply, Wanted};

use super::{Counts, Effect, NodeContents, Observation, Write, WriteOutcome, timers::Timers};

/// This many keep the executor busy, and are few enough that their entries take little memory.
const MAX_WRITES_UNDER_WAY: usize = 128;

/// Who wants an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    /// A pod is known by its UID.
    MeshedPod(Arc<str>),
    CatalogOnlyPod(Arc<str>),
    /// The synced Services of one Consul name, which is in lower case.
    Export(Arc<str>),
    AddressIndex(address_index::Part),
}

impl Owner {
    fn is_pod(&self) -> bool {
        matches!(self, Self::MeshedPod(_) | Self::CatalogOnlyPod(_))
    }
}

/// Where an entry is in the catalog.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Location {
    node: Arc<str>,
    id: Arc<str>,
}

/// How much of a wanted entry stays in memory until it is written.
#[derive(Clone, Copy)]
enum Keep {
    Entries,
    OnlyDigests,
}

#[derive(Default)]
pub(crate) struct Reconciler {
    nodes: BTreeMap<String, NodeState>,
    owners: BTreeMap<Owner, Box<[Location]>>,
    /// Nodes that stay when they are empty, because their Kubernetes node exists.
    kept: BTreeSet<String>,
    /// Nodes that are left alone, because their source has not seen all that it needs.
    paused: BTreeSet<String>,
    /// The names, in lower case, that a pod has taken or given up.
    changed_pod_names: BTreeSet<String>,
    dirty: BTreeSet<String>,
    /// The nodes whose writes wait for room, in the order of their turns.
    queue: VecDeque<String>,
    /// The same nodes, for looking one up.
    queued: BTreeSet<String>,
    writes_under_way: usize,
    timers: Timers,
}

impl Reconciler {
    /// Replaces all that `owner` wants.
    pub fn want(&mut self, owner: &Owner, entries: Vec<Entry>) {
        self.replace(owner, entries, Keep::Entries);
    }

    /// Replaces all that `owner` wants, and keeps only digests. [`Self::plan`] has an entry made again to write it.
    pub fn want_remade(&mut self, owner: &Owner, entries: Vec<Entry>) {
        self.replace(owner, entries, Keep::OnlyDigests);
    }

    fn replace(&mut self, owner: &Owner, entries: Vec<Entry>, keep: Keep) {
        let mut locations: Vec<Location> = Vec::with_capacity(entries.len());
        for entry in entries {
            // An owner's entries are mostly on one node, and then share one copy of its name.
            let node = match locations.last() {
                Some(previous) if *previous.node == *entry.node => previous.node.clone(),
                _ => entry.node.as_str().into(),
            };
            let id = self.add_wanted(owner, entry, keep);
            locations.push(Location { node, id });
        }
        locations.sort_unstable();

        for former in self.owners.remove(owner).unwrap_or_default() {
            if locations.binary_search(&former).is_err() {
                self.remove_wanted(owner, &former);
            }
        }
        if !locations.is_empty() {
            self.owners.insert(owner.clone(), locations.into());
        }
    }

    /// Gives the entry's id, as the copy that its node holds.
    fn add_wanted(&mut self, owner: &Owner, entry: Entry, keep: Keep) -> Arc<str> {
        let node = entry.node.clone();
        let state = self.nodes.entry(node.clone()).or_default();
        let id = match state.wanted.get_key_value(entry.instance.id.as_str()) {
            Some((known_id, _)) => known_id.clone(),
            None => {
                if owner.is_pod() {
                    self.changed_pod_names.insert(entry.instance.service.to_ascii_lowercase());
                }
                entry.instance.id.as_str().into()
            }
        };
        let wanted = Wanted {
            owner: owner.clone(),
            service: entry.instance.service.as_str().into(),
            entry_digest: EntryDigest::of(&entry),
            entry: match keep {
                Keep::Entries => Some(Arc::new(entry)),
                Keep::OnlyDigests => None,
            },
        };
        let has_changed = state.want(id.clone(), wanted);
        if has_changed {
            self.dirty.insert(node);
        }
        id
    }

    fn remove_wanted(&mut self, owner: &Owner, location: &Location) {
        if let Some(state) = self.nodes.get_mut(&*location.node)
            && let Some(removed) = state.wanted.remove(&location.id)
            && owner.is_pod()
        {
            self.changed_pod_names.insert(removed.service.to_ascii_lowercase());
        }
        self.dirty.insert(location.node.to_string());
    }

    pub fn take_changed_pod_names(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed_pod_names)
    }

    /// Whether the pod wants an entry of its own under `name`.
    pub fn lists_pod(&self, uid: &str, name: &str) -> bool {
        let has_the_name = |location: &Location| {
            let wanted = self.nodes.get(&*location.node).and_then(|state| state.wanted.get(&location.id));
            wanted.is_some_and(|wanted| wanted.service.eq_ignore_ascii_case(name))
        };
        self.locations_of(&Owner::MeshedPod(uid.into())).iter().any(has_the_name)
            || self.locations_of(&Owner::CatalogOnlyPod(uid.into())).iter().any(has_the_name)
    }

    fn locations_of(&self, owner: &Owner) -> &[Location] {
        self.owners.get(owner).map_or(&[], |locations| locations)
    }

    pub fn keep_node(&mut self, node: String, is_kept: bool) {
        if is_kept {
            self.kept.insert(node);
        } else {
            self.kept.remove(&node);
            self.dirty.insert(node);
        }
    }

    pub fn pause_node(&mut self, node: &str, is_paused: bool) {
        if is_paused {
            self.paused.insert(node.into());
        } else if self.paused.remove(node) {
            self.dirty.insert(node.into());
        }
    }

    /// Whether Consul is known to hold all that `owner` wants.
    pub fn is_settled(&self, owner: &Owner) -> bool {
        let is_held =
            |location: &Location| self.nodes.get(&*location.node).is_some_and(|state| state.holds(&location.id));
        self.locations_of(owner).iter().all(is_held)
    }

    pub fn holds(&self, entry: &Entry) -> bool {
        self.nodes.get(&entry.node).is_some_and(|state| state.holds(&entry.instance.id))
    }

    pub fn observed(&mut self, observation: Observation, now: Instant) {
        match observation {
            Observation::Nodes(names) => {
                for name in names {
                    let state = self.nodes.entry(name.clone()).or_default();
                    state.note_exists();
                    if state.known.is_none() {
                        self.dirty.insert(name);
                    }
                }
            }
            Observation::Services { node, digest } => {
                let Some(state) = self.nodes.get_mut(&node) else { return };
                state.seen_services = Some(digest);
                state.compare_with_watch(&node, &mut self.timers, now);
            }
            Observation::Checks(digests) => {
                for name in digests.keys() {
                    self.nodes.entry(name.clone()).or_default();
                }
                for (name, state) in &mut self.nodes {
                    state.seen_checks = Some(digests.get(name).copied().unwrap_or(0));
                    state.compare_with_watch(name, &mut self.timers, now);
                }
            }
        }
    }

    /// Gives the owners that may now be settled.
    pub fn node_read(&mut self, node: &str, contents: Option<NodeContents>, now: Instant) -> Vec<Owner> {
        let Some(state) = self.nodes.get_mut(node) else { return Vec::new() };
        self.dirty.insert(node.into());
        state.note_read(node, contents, &mut self.timers, now);
        state.wanted.iter().filter(|(id, _)| state.holds(id)).map(|(_, wanted)| wanted.owner.clone()).collect()
    }

    /// Gives the owner that may now be settled.
    pub fn written(&mut self, node: &str, write: &Write, outcome: &WriteOutcome, now: Instant) -> Option<Owner> {
        self.writes_under_way = self.writes_under_way.saturating_sub(1);
        self.dirty.insert(node.into());
        self.nodes.get_mut(node)?.written(node, write, outcome, &mut self.timers, now)
    }

    pub fn plan(&mut self, now: Instant, remake: &dyn Fn(&Owner) -> Vec<Entry>, effects: &mut Vec<Effect>) {
        let mut supply = Supply { room: MAX_WRITES_UNDER_WAY.saturating_sub(self.writes_under_way), remake };
        let first = effects.len();
        self.dirty.extend(self.timers.due(now));
        // Those that have waited come first, so that one large node cannot keep all the room.
        while supply.room > 0
            && let Some(node) = self.queue.pop_front()
        {
            self.queued.remove(&node);
            self.dirty.remove(&node);
            self.plan_node(node, now, &mut supply, effects);
        }
        for node in std::mem::take(&mut self.dirty) {
            if !self.queued.contains(&node) {
                self.plan_node(node, now, &mut supply, effects);
            }
        }
        self.writes_under_way +=
            effects[first..].iter().filter(|effect| matches!(effect, Effect::Write { .. })).count();
    }

    fn plan_node(&mut self, node: String, now: Instant, supply: &mut Supply<'_>, effects: &mut Vec<Effect>) {
        if self.paused.contains(&node) {
            return;
        }
        let Some(state) = self.nodes.get_mut(&node) else { return };
        let waits_for_room = state.plan(&node, self.kept.contains(&node), now, supply, effects);
        if waits_for_room {
            self.queued.insert(node.clone());
            self.queue.push_back(node);
        } else if state.can_be_forgotten() {
            self.nodes.remove(&node);
        }
    }

    pub fn is_saturated(&self) -> bool {
        !self.queue.is_empty()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn count(&self, counts: &mut Counts) {
        let pending = || self.nodes.values().filter_map(|state| state.pending);
        counts.pending_writes = pending().map(|pending| pending.count).sum();
        counts.oldest_pending = pending().map(|pending| pending.since).min();
    }
}
