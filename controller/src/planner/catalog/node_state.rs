//! One Consul node: what is wanted there, what it is known to hold, and the writes between the two.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use moorline_model::consul::catalog::Entry;

use super::{Owner, node::EntryDigest};
use crate::planner::{
    Effect, NodeContents, Write, WriteOutcome,
    timers::{AFTER_OUTAGE, AFTER_REJECTION, Retry, Timers},
};

/// A watch has this long to catch up with our own writes, before what it saw counts as someone else's doing.
const CATCH_UP: Duration = Duration::from_millis(300);
/// This stands for the node itself among the ids of its services, none of which is empty.
const WHOLE_NODE: &str = "";

pub(super) struct Wanted {
    pub owner: Owner,
    pub service: Box<str>,
    pub entry_digest: EntryDigest,
    /// This is `None` where the owner makes the entry again when it is to be written. A pod's entries take far more memory
    /// than the pod.
    pub entry: Option<Arc<Entry>>,
}

/// What the writes under way leave room for, and where an entry that is not kept comes from.
pub(super) struct Supply<'a> {
    pub room: usize,
    pub remake: &'a dyn Fn(&Owner) -> Vec<Entry>,
}

#[derive(Default)]
pub(super) struct NodeState {
    pub wanted: BTreeMap<Arc<str>, Box<Wanted>>,
    /// What the last read has shown, with our writes since. This is `None` when the node needs a read.
    pub known: Option<NodeContents>,
    pub seen_services: Option<u64>,
    pub seen_checks: Option<u64>,
    pub pending: Option<PendingWrites>,
    is_freshly_read: bool,
    is_reading: bool,
    writing: BTreeSet<String>,
    outage: Retry,
    rejected: BTreeMap<String, Retry>,
    compare_at: Option<Instant>,
}

#[derive(Clone, Copy)]
pub(super) struct PendingWrites {
    pub count: usize,
    /// Since when the node has had any.
    pub since: Instant,
}

/// A write, before its entry is made.
#[derive(Clone, Copy, PartialEq)]
enum Due<'a> {
    Register(&'a str),
    Deregister(&'a str),
    RemoveNode,
}

impl<'a> Due<'a> {
    fn id(self) -> &'a str {
        match self {
            Self::Register(id) | Self::Deregister(id) => id,
            Self::RemoveNode => WHOLE_NODE,
        }
    }
}

fn id_of(write: &Write) -> &str {
    match write {
        Write::Register(entry) => &entry.instance.id,
        Write::Deregister { id } => id,
        Write::RemoveNode => WHOLE_NODE,
    }
}

impl NodeState {
    /// Says whether the entry differs from the one that was wanted before.
    pub fn want(&mut self, id: Arc<str>, wanted: Wanted) -> bool {
        let is_news = self.wanted.get(&id).is_none_or(|old| old.entry_digest != wanted.entry_digest);
        if is_news {
            self.rejected.remove(&*id);
        }
        self.wanted.insert(id, wanted.into());
        is_news
    }

    /// Whether it is known to hold that entry, with no write under way that could change that.
    pub fn holds(&self, id: &str) -> bool {
        let (Some(known), Some(wanted)) = (&self.known, self.wanted.get(id)) else { return false };
        known.holds(id, wanted.entry_digest) && !self.writing.contains(id)
    }

    /// Notes that a watch has seen the node. If it was known to be absent, it needs a read.
    pub fn note_exists(&mut self) {
        if self.writing.is_empty() {
            self.known.take_if(|known| known.record.is_none());
        }
    }

    pub fn can_be_forgotten(&self) -> bool {
        let is_absent = self.known.as_ref().is_some_and(|known| known.record.is_none());
        is_absent && self.wanted.is_empty() && self.is_idle() && self.compare_at.is_none()
    }

    pub fn note_read(&mut self, name: &str, contents: Option<NodeContents>, timers: &mut Timers, now: Instant) {
        self.is_reading = false;
        self.is_freshly_read = true;
        self.known = contents;
        if let Some(known) = &mut self.known {
            known.instances = known.instances.iter().map(|(id, held)| (shared(&self.wanted, id), *held)).collect();
        } else {
            timers.set(name, self.outage.failed(name, AFTER_OUTAGE, now));
        }
    }

    /// Gives the owner of what was written.
    pub fn written(
        &mut self,
        name: &str,
        write: &Write,
        outcome: &WriteOutcome,
        timers: &mut Timers,
        now: Instant,
    ) -> Option<Owner> {
        let id = id_of(write);
        self.writing.remove(id);
        match outcome {
            WriteOutcome::Registered(fields) => {
                self.note_success(id);
                if let (Write::Register(entry), Some(known)) = (write, &mut self.known) {
                    known.registered(shared(&self.wanted, id), entry, *fields);
                }
            }
            WriteOutcome::Removed => {
                self.note_success(id);
                match (write, &mut self.known) {
                    (Write::RemoveNode, Some(known)) => *known = NodeContents::default(),
                    (_, Some(known)) => known.deregistered(id),
                    (_, None) => {}
                }
            }
            WriteOutcome::Rejected(_) => {
                let retry = self.rejected.entry(id.into()).or_default();
                timers.set(name, retry.failed(id, AFTER_REJECTION, now));
            }
            WriteOutcome::Unknown => {
                self.known = None;
                timers.set(name, self.outage.failed(name, AFTER_OUTAGE, now));
            }
        }
        self.wanted.get(id).map(|wanted| wanted.owner.clone())
    }

    fn note_success(&mut self, id: &str) {
        self.rejected.remove(id);
        self.outage = Retry::default();
    }

    fn is_idle(&self) -> bool {
        !self.is_reading && self.writing.is_empty()
    }

    fn agrees_with_watches(&self) -> bool {
        self.known.as_ref().is_some_and(|known| {
            self.seen_services.is_none_or(|seen| seen == known.services_digest())
                && self.seen_checks.is_none_or(|seen| seen == known.checks_digest())
        })
    }

    /// Holds what a watch has just seen against what is known. If they differ, they are compared again a moment later.
    pub fn compare_with_watch(&mut self, name: &str, timers: &mut Timers, now: Instant) {
        if self.is_idle() && self.agrees_with_watches() {
            self.end_comparison();
        } else if self.compare_at.is_none() {
            self.compare_at = Some(now + CATCH_UP);
            timers.set(name, now + CATCH_UP);
        }
    }

    fn end_comparison(&mut self) {
        self.seen_services = None;
        self.seen_checks = None;
        self.compare_at = None;
    }

    /// A difference that has outlasted the catch-up time calls for a read.
    fn compare(&mut self, now: Instant) {
        if self.compare_at.is_some_and(|at| at <= now) && self.is_idle() {
            if !self.agrees_with_watches() {
                self.known = None;
            }
            self.end_comparison();
        }
    }

    /// Starts the read or the writes that this node needs. Says whether writes are left for which there was no room.
    pub fn plan(
        &mut self,
        name: &str,
        is_kept: bool,
        now: Instant,
        supply: &mut Supply<'_>,
        effects: &mut Vec<Effect>,
    ) -> bool {
        self.compare(now);
        let is_freshly_read = std::mem::take(&mut self.is_freshly_read);
        let due = self.known.as_ref().map(|known| difference(&self.wanted, known, is_kept));
        self.pending = still_pending(self.pending, due.as_ref().map(Vec::len), now);

        // Holding new writes back lets a busy node fall idle for its comparison.
        let awaits_comparison = self.compare_at.is_some_and(|at| at <= now);
        if self.is_reading || self.writing.contains(WHOLE_NODE) || self.outage.is_waiting(now) || awaits_comparison {
            return false;
        }

        let backs_off = |id: &str| self.rejected.get(id).is_some_and(|retry| retry.is_waiting(now));
        // Removing a node takes all on it along, so it must just have been seen empty.
        let removes_the_node = due.as_deref() == Some(&[Due::RemoveNode]) && !backs_off(WHOLE_NODE);
        let due = match due {
            Some(due) if is_freshly_read || !removes_the_node => due,
            _ => {
                // A read beside a write could not tell whether that write is in it.
                if self.writing.is_empty() {
                    self.is_reading = true;
                    effects.push(Effect::ReadNode { node: name.into() });
                }
                return false;
            }
        };

        let mut ran_out_of_room = false;
        let mut remade_entries = Vec::new();
        for &step in &due {
            if backs_off(step.id()) || self.writing.contains(step.id()) {
                continue;
            }
            // A node's removal does not wait for room, because the read that showed it empty would grow stale.
            if supply.room == 0 && step != Due::RemoveNode {
                ran_out_of_room = true;
                break;
            }
            let write = match step {
                Due::Register(id) => match entry_to_write(&self.wanted, id, &mut remade_entries, supply) {
                    Some(entry) => Write::Register(entry),
                    None => continue,
                },
                Due::Deregister(id) => Write::Deregister { id: id.into() },
                Due::RemoveNode => Write::RemoveNode,
            };
            supply.room = supply.room.saturating_sub(1);
            self.writing.insert(step.id().into());
            effects.push(Effect::Write { node: name.into(), write });
        }
        self.rejected.retain(|id, _| due.iter().any(|step| step.id() == id));
        ran_out_of_room
    }
}

/// The copy of `id` that is already held, if there is one.
fn shared(wanted: &BTreeMap<Arc<str>, Box<Wanted>>, id: &str) -> Arc<str> {
    wanted.get_key_value(id).map_or_else(|| id.into(), |(held, _)| held.clone())
}

/// `due` is `None` for a node that has to be read first. Its last count then stands, or else 1 for the read.
fn still_pending(before: Option<PendingWrites>, due: Option<usize>, now: Instant) -> Option<PendingWrites> {
    match (due, before) {
        (Some(0), _) => None,
        (Some(count), Some(PendingWrites { since, .. })) => Some(PendingWrites { count, since }),
        (Some(count), None) => Some(PendingWrites { count, since: now }),
        (None, Some(before)) => Some(before),
        (None, None) => Some(PendingWrites { count: 1, since: now }),
    }
}

/// An owner makes all its entries at once, so `remade` keeps the others for the next call.
fn entry_to_write(
    wanted: &BTreeMap<Arc<str>, Box<Wanted>>,
    id: &str,
    remade: &mut Vec<Entry>,
    supply: &Supply<'_>,
) -> Option<Arc<Entry>> {
    let wanted = wanted.get(id)?;
    if let Some(kept) = &wanted.entry {
        return Some(kept.clone());
    }
    if remade.iter().all(|entry| entry.instance.id != id) {
        *remade = (supply.remake)(&wanted.owner);
    }
    let position = remade.iter().position(|entry| entry.instance.id == id)?;
    Some(Arc::new(remade.swap_remove(position)))
}

/// The writes that would make the node hold what is wanted. `is_kept` says that it stays also when it is empty.
fn difference<'a>(wanted: &'a BTreeMap<Arc<str>, Box<Wanted>>, known: &'a NodeContents, is_kept: bool) -> Vec<Due<'a>> {
    let mut due = Vec::new();
    for (id, entry) in wanted {
        if !known.holds(id, entry.entry_digest) {
            due.push(Due::Register(id));
        }
    }
    for (id, held) in &known.instances {
        if held.is_ours && !wanted.contains_key(id) {
            due.push(Due::Deregister(id));
        }
    }
    if !due.is_empty() {
        return due;
    }

    // The entries are right, so only the node's own record can still be wrong.
    let Some(record) = &known.record else { return due };
    if let Some(any_id) = wanted.keys().next() {
        let has_a_wanted_address = wanted.values().any(|entry| entry.entry_digest.node_address == record.address);
        // Every registration writes the node too, so any entry will do.
        if !record.is_ours || !has_a_wanted_address {
            due.push(Due::Register(any_id));
        }
    } else if record.is_ours && !is_kept && known.instances.is_empty() {
        due.push(Due::RemoveNode);
    }
    due
}
