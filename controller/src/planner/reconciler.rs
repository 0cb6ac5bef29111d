//! The one reconciler: sources say which entries they want, and only the difference is written.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use moorline_model::{book, catalog::Entry};

use super::{
    Census, NodeContents, Sighting, Task, Write, WriteOutcome,
    node::Print,
    timers::{AFTER_OUTAGE, AFTER_REJECTION, Retry, Timers},
};

/// Time for a watch to catch up with our own writes, before what it saw counts as someone else's doing.
const CATCH_UP: Duration = Duration::from_millis(300);
/// Stands for the node itself among the ids of its services, none of which is empty.
const WHOLE_NODE: &str = "";

/// Who wants an entry.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Owner {
    /// By UID.
    MeshedPod(String),
    PlainPod(String),
    /// By Consul name, in lower case.
    Export(String),
    Book(book::Part),
}

#[derive(Default)]
pub(super) struct Reconciler {
    nodes: BTreeMap<String, NodeState>,
    /// The node and the id of each entry that a source wants.
    owners: BTreeMap<Owner, Vec<(String, String)>>,
    /// Nodes that stay when they are empty, because their Kubernetes node exists.
    kept: BTreeSet<String>,
    /// Nodes that are left alone, because their source has not seen all that it needs.
    held: BTreeSet<String>,
    /// The names, in lower case, that a pod has taken or given up.
    changed_pod_names: BTreeSet<String>,
    dirty: BTreeSet<String>,
    timers: Timers,
}

struct Wanted {
    owner: Owner,
    entry: Arc<Entry>,
    print: Print,
}

#[derive(Default)]
struct NodeState {
    wanted: BTreeMap<String, Wanted>,
    /// From a read and our writes since. `None` until the next read.
    known: Option<NodeContents>,
    is_freshly_read: bool,
    is_reading: bool,
    writing: BTreeSet<String>,
    outage: Retry,
    rejected: BTreeMap<String, Retry>,
    seen_services: Option<u64>,
    seen_checks: Option<u64>,
    compare_at: Option<Instant>,
    /// How many writes are due, and since when there have been any.
    pending: Option<(usize, Instant)>,
}

impl Reconciler {
    /// Replaces all that `owner` wants.
    pub fn want(&mut self, owner: &Owner, entries: Vec<Entry>) {
        let mut places: Vec<_> = entries.iter().map(|entry| (entry.node.clone(), entry.instance.id.clone())).collect();
        places.sort_unstable();
        let is_pod = matches!(owner, Owner::MeshedPod(_) | Owner::PlainPod(_));
        let mut note =
            |entry: &Entry| self.changed_pod_names.extend(is_pod.then(|| entry.instance.service.to_ascii_lowercase()));
        for (node, id) in
            self.owners.remove(owner).into_iter().flatten().filter(|place| places.binary_search(place).is_err())
        {
            self.nodes.get_mut(&node).and_then(|state| state.wanted.remove(&id)).inspect(|old| note(&old.entry));
            self.dirty.insert(node);
        }
        for entry in entries {
            let (state, id) = (self.nodes.entry(entry.node.clone()).or_default(), entry.instance.id.clone());
            if !state.wanted.contains_key(&id) {
                note(&entry);
            }
            if state.wanted.get(&id).is_none_or(|old| *old.entry != entry) {
                self.dirty.insert(entry.node.clone());
                state.rejected.remove(&id);
                state.wanted.insert(id, Wanted { owner: owner.clone(), print: Print::of(&entry), entry: entry.into() });
            }
        }
        if !places.is_empty() {
            self.owners.insert(owner.clone(), places);
        }
    }

    pub fn take_changed_pod_names(&mut self) -> BTreeSet<String> {
        std::mem::take(&mut self.changed_pod_names)
    }

    /// Whether the pod wants an entry of its own under `name`.
    pub fn lists_pod(&self, uid: &str, name: &str) -> bool {
        let owners = [Owner::MeshedPod(uid.into()), Owner::PlainPod(uid.into())];
        let mut wanted = owners
            .iter()
            .filter_map(|owner| self.owners.get(owner))
            .flatten()
            .filter_map(|(node, id)| self.nodes.get(node)?.wanted.get(id));
        wanted.any(|wanted| wanted.entry.instance.service.eq_ignore_ascii_case(name))
    }

    pub fn keep_node(&mut self, node: String, is_kept: bool) {
        if is_kept {
            self.kept.insert(node);
        } else {
            self.kept.remove(&node);
            self.dirty.insert(node);
        }
    }

    pub fn hold_node(&mut self, node: &str, is_held: bool) {
        if is_held {
            self.held.insert(node.into());
        } else {
            self.dirty.extend(self.held.take(node));
        }
    }

    /// Whether Consul is known to hold all that `owner` wants, with no write under way that could change that.
    pub fn is_settled(&self, owner: &Owner) -> bool {
        let is_held = |(node, id): &(String, String)| {
            let state = self.nodes.get(node).filter(|state| !state.writing.contains(id))?;
            let wanted = state.wanted.get(id)?;
            Some(state.known.as_ref()?.holds(&wanted.entry, wanted.print))
        };
        self.owners.get(owner).into_iter().flatten().all(|place| is_held(place) == Some(true))
    }

    pub fn saw(&mut self, sighting: Sighting, now: Instant) {
        match sighting {
            Sighting::Nodes(names) => {
                for name in names {
                    let state = self.nodes.entry(name.clone()).or_default();
                    if state.known.as_ref().is_some_and(|known| known.record.is_none()) && state.writing.is_empty() {
                        state.known = None;
                    }
                    self.dirty.extend(state.known.is_none().then_some(name));
                }
            }
            Sighting::Services { node, digest } => {
                let Some(state) = self.nodes.get_mut(&node) else { return };
                state.seen_services = Some(digest);
                state.doubt(&node, &mut self.timers, now);
            }
            Sighting::Checks(digests) => {
                for name in digests.keys() {
                    self.nodes.entry(name.clone()).or_default();
                }
                for (name, state) in &mut self.nodes {
                    state.seen_checks = Some(digests.get(name).copied().unwrap_or(0));
                    state.doubt(name, &mut self.timers, now);
                }
            }
        }
    }

    /// Gives the owners that may now be settled.
    pub fn node_read(&mut self, node: &str, contents: Option<NodeContents>, now: Instant) -> Vec<Owner> {
        let Some(state) = self.nodes.get_mut(node) else { return Vec::new() };
        self.dirty.insert(node.into());
        (state.is_reading, state.is_freshly_read, state.known) = (false, true, contents);
        if state.known.is_none() {
            self.timers.set(node, state.outage.failed(node, AFTER_OUTAGE, now));
            return Vec::new();
        }
        state.wanted.values().map(|wanted| wanted.owner.clone()).collect()
    }

    /// Gives the owners that may now be settled.
    pub fn written(&mut self, node: &str, write: &Write, outcome: &WriteOutcome, now: Instant) -> Vec<Owner> {
        let Some(state) = self.nodes.get_mut(node) else { return Vec::new() };
        let id = subject(write);
        self.dirty.insert(node.into());
        state.writing.remove(id);
        match outcome {
            WriteOutcome::Done { plain } => {
                state.rejected.remove(id);
                state.outage = Retry::default();
                match (write, &mut state.known) {
                    (Write::Register(entry), Some(known)) => known.registered(entry, *plain),
                    (Write::Deregister { id }, Some(known)) => known.deregistered(id),
                    (Write::RemoveNode, Some(known)) => *known = NodeContents::default(),
                    (_, None) => {}
                }
            }
            WriteOutcome::Rejected => {
                self.timers.set(node, state.rejected.entry(id.into()).or_default().failed(id, AFTER_REJECTION, now));
            }
            WriteOutcome::Unknown => {
                state.known = None;
                self.timers.set(node, state.outage.failed(node, AFTER_OUTAGE, now));
            }
        }
        state.wanted.get(id).map(|wanted| wanted.owner.clone()).into_iter().collect()
    }

    pub fn plan(&mut self, now: Instant, tasks: &mut Vec<Task>) {
        self.dirty.extend(self.timers.due(now));
        for node in std::mem::take(&mut self.dirty) {
            let Some(state) = self.nodes.get_mut(&node).filter(|_| !self.held.contains(&node)) else { continue };
            state.compare(now);
            state.plan(&node, self.kept.contains(&node), now, tasks);
            let is_absent = state.known.as_ref().is_some_and(|known| known.record.is_none());
            if is_absent && state.wanted.is_empty() && state.is_idle() && state.compare_at.is_none() {
                self.nodes.remove(&node);
            }
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.timers.next()
    }

    pub fn count(&self, census: &mut Census) {
        let pending = || self.nodes.values().filter_map(|state| state.pending);
        census.pending_writes = pending().map(|(count, _)| count).sum();
        census.oldest_pending = pending().map(|(_, since)| since).min();
    }
}

fn subject(write: &Write) -> &str {
    match write {
        Write::Register(entry) => &entry.instance.id,
        Write::Deregister { id } => id,
        Write::RemoveNode => WHOLE_NODE,
    }
}

impl NodeState {
    fn is_idle(&self) -> bool {
        !self.is_reading && self.writing.is_empty()
    }

    fn agrees_with_watches(&self) -> bool {
        self.known.as_ref().is_some_and(|known| {
            self.seen_services.is_none_or(|seen| seen == known.services_digest())
                && self.seen_checks.is_none_or(|seen| seen == known.checks_digest())
        })
    }

    fn doubt(&mut self, name: &str, timers: &mut Timers, now: Instant) {
        if self.is_idle() && self.agrees_with_watches() {
            (self.seen_services, self.seen_checks, self.compare_at) = (None, None, None);
        } else if self.compare_at.is_none() {
            timers.set(name, *self.compare_at.insert(now + CATCH_UP));
        }
    }

    /// A difference that has outlasted the catch-up time calls for a read.
    fn compare(&mut self, now: Instant) {
        if self.compare_at.is_some_and(|at| at <= now) && self.is_idle() {
            if !self.agrees_with_watches() {
                self.known = None;
            }
            (self.seen_services, self.seen_checks, self.compare_at) = (None, None, None);
        }
    }

    fn plan(&mut self, name: &str, is_kept: bool, now: Instant, tasks: &mut Vec<Task>) {
        let is_freshly_read = std::mem::take(&mut self.is_freshly_read);
        let writes = self.known.as_ref().map(|known| self.difference(known, is_kept));
        let due = writes.as_ref().map_or_else(|| self.pending.map_or(1, |(count, _)| count), Vec::len);
        self.pending = (due > 0).then(|| (due, self.pending.map_or(now, |(_, since)| since)));
        // Holding new writes back lets a busy node fall idle for its comparison.
        let awaits_comparison = self.compare_at.is_some_and(|at| at <= now);
        if self.is_reading || self.writing.contains(WHOLE_NODE) || self.outage.is_waiting(now) || awaits_comparison {
            return;
        }
        let is_waiting = |id: &str| self.rejected.get(id).is_some_and(|retry| retry.is_waiting(now));
        // Removing a node takes all on it along, so it must just have been seen empty.
        let is_unsafe = |writes: &Vec<Write>| {
            matches!(writes[..], [Write::RemoveNode]) && !is_freshly_read && !is_waiting(WHOLE_NODE)
        };
        let Some(writes) = writes.filter(|writes| !is_unsafe(writes)) else {
            if self.writing.is_empty() {
                self.is_reading = true;
                tasks.push(Task::ReadNode { node: name.into() });
            }
            return;
        };
        let due: BTreeSet<String> = writes.iter().map(|write| subject(write).into()).collect();
        for write in writes {
            if !is_waiting(subject(&write)) && self.writing.insert(subject(&write).into()) {
                tasks.push(Task::Write { node: name.into(), write });
            }
        }
        self.rejected.retain(|id, _| due.contains(id));
    }

    fn difference(&self, known: &NodeContents, is_kept: bool) -> Vec<Write> {
        let register = |wanted: &Wanted| Write::Register(wanted.entry.clone());
        let missing = self.wanted.values().filter(|wanted| !known.holds(&wanted.entry, wanted.print));
        let stale = known.instances.iter().filter(|(id, held)| held.is_ours && !self.wanted.contains_key(*id));
        let mut writes: Vec<Write> =
            missing.map(register).chain(stale.map(|(id, _)| Write::Deregister { id: id.clone() })).collect();
        let Some(record) = known.record.as_ref().filter(|_| writes.is_empty()) else { return writes };
        if !record.is_ours || self.wanted.values().all(|wanted| wanted.entry.node_address != record.address) {
            // Any registration rewrites the node.
            writes.extend(self.wanted.values().next().map(register));
        }
        if record.is_ours && !is_kept && self.wanted.is_empty() && known.instances.is_empty() {
            writes.push(Write::RemoveNode);
        }
        writes
    }
}
