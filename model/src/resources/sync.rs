//! What to do about one config entry, given the resources that stand for it and what Consul has.

use super::{
    entry::{Entry, Mark, Writer},
    kind::EntryKey,
    owned::Owner,
    resource::{MIGRATE, Resource},
    status::{Outcome, reason},
};
use crate::{
    config::Config,
    finding::{Code, Finding},
    text::quoting::{quoted, shell_word},
};

/// Of the resources that may write one entry, the one that is applied. `owner` is the entry's, if it is listed.
///
/// One that has the entry keeps it, even while it has a mistake. Otherwise the oldest valid one gets it, and among
/// manifests, which have no age, the first.
pub fn holder<'a>(allowed: impl Iterator<Item = &'a Resource>, owner: Option<&Owner>) -> Option<&'a Resource> {
    let has_it = |resource: &Resource| match owner {
        Some(owner) => owner.is(resource),
        None => resource.has_owned_its_entry() || resource.has_their_finalizer(),
    };
    let candidates = allowed.filter(|resource| resource.is_valid() || has_it(resource));
    candidates.min_by_key(|resource| (!has_it(resource), resource.created.is_empty(), &resource.created))
}

/// Who wants one entry.
pub struct Claims<'a> {
    pub key: &'a EntryKey,
    /// The resources that stand for it.
    pub resources: Vec<&'a Resource>,
    /// Its owner in the list of owned entries.
    pub owner: Option<&'a Owner>,
    /// The UID of the kind's definition.
    pub definition: &'a str,
    pub config: &'a Config,
}

/// All that bears on one entry.
pub struct Situation<'a> {
    pub claims: Claims<'a>,
    /// The entry's owner, if that resource still exists. It may stand for another entry by now.
    pub moved_owner: Option<&'a Resource>,
    pub entry: Option<&'a Entry>,
    /// Whether the entry is as Consul has stored it after our own last write.
    pub is_as_written: bool,
    /// Whether Consul keeps meta with this entry, as old servers do not.
    pub has_meta: bool,
    pub writer: &'a Writer,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Nothing,
    /// The entry is its holder's, and stays as it is.
    Keep,
    /// Makes the entry what its holder wants.
    Write,
    /// The entry is to be deleted once its former resource has been applied under its new name.
    Wait,
    /// Removes the entry from Consul, and then from the list of owned entries.
    Delete,
    /// Removes the entry from that list alone.
    Disown,
}

#[derive(Debug, PartialEq)]
pub struct Decision<'a> {
    pub action: Action,
    /// Whether Consul has the entry from its holder, be it by us or by consul-k8s.
    pub holder_has_written: bool,
    /// Whether the entry is that of a deleted resource. It must then go if Consul refuses its new holder's.
    pub is_left_over: bool,
    /// The outcomes that do not depend on a write.
    pub outcomes: Vec<(&'a Resource, Outcome)>,
}

impl<'a> Claims<'a> {
    pub fn holder(&self) -> Option<&'a Resource> {
        let allowed = self.resources.iter().copied().filter(|resource| resource.trespass(self.config).is_none());
        holder(allowed, self.present_owner())
    }

    /// The owner, unless it has gone with an earlier definition.
    fn present_owner(&self) -> Option<&'a Owner> {
        self.owner.filter(|owner| owner.is_of_definition(self.definition))
    }
}

impl<'a> Situation<'a> {
    pub fn decide(&self) -> Decision<'a> {
        let holder = self.claims.holder();
        let without_a_holder = self.without_a_holder();
        let is_left_over = without_a_holder == Action::Delete && self.moved_owner.is_none();
        let mut decision =
            Decision { action: without_a_holder, holder_has_written: false, is_left_over, outcomes: Vec::new() };
        for &resource in &self.claims.resources {
            let outcome = if holder.is_some_and(|holder| std::ptr::eq(holder, resource)) {
                let (action, outcome) = self.for_holder(resource);
                let is_handed_over = resource.has_their_finalizer()
                    && self.entry.is_some_and(|entry| self.writer.mark_in(&entry.meta) == Mark::ConsulK8s);
                decision.action = action;
                decision.holder_has_written = action == Action::Keep || is_handed_over;
                outcome
            } else {
                let cause = resource.trespass(self.claims.config).or(resource.mistakes().next());
                cause.or(holder.map(|holder| resource.duplicate_of(holder))).map(Outcome::stopped_by)
            };
            if let Some(outcome) = outcome
                && !resource.is_being_deleted()
            {
                decision.outcomes.push((resource, outcome));
            }
        }
        decision
    }

    /// Whether `entry` may be written over or deleted. `holder` is the resource that wants it, if any does.
    fn is_ours(&self, entry: &Entry, holder: Option<&Resource>) -> bool {
        let is_listed_as_written = self.claims.present_owner().is_some_and(|owner| owner.has_written);
        match self.writer.mark_in(&entry.meta) {
            Mark::Ours => true,
            Mark::Others(_) => false,
            // That meta does not tell one cluster from another, so a resource has to claim the entry.
            Mark::ConsulK8s => holder.is_some() || is_listed_as_written,
            // An edit behind our back usually drops the meta too.
            Mark::None if is_listed_as_written || self.is_as_written => true,
            Mark::None if self.has_meta => false,
            // An old server keeps no meta. What tells there is an earlier definition's owner, the status after a new
            // install, or a write that was under way when a leader stopped.
            Mark::None => holder.is_some_and(|holder| {
                let is_as_listed = |owner: &Owner| owner.has_written || entry.difference_from(holder).is_none();
                self.claims.owner.is_some_and(is_as_listed) || holder.has_owned_its_entry()
            }),
        }
    }

    fn for_holder(&self, holder: &Resource) -> (Action, Option<Outcome>) {
        let is_ours = self.entry.is_some_and(|entry| self.is_ours(entry, Some(holder)));
        // The entry stays as it was, and still goes when its resource does.
        if !holder.is_valid() || holder.is_being_deleted() {
            let has_written_it = holder.has_owned_its_entry()
                || holder.has_their_finalizer()
                || self.claims.present_owner().is_some_and(|owner| owner.has_written);
            let action = if is_ours && has_written_it { Action::Keep } else { Action::Nothing };
            return (action, holder.mistakes().next().map(Outcome::stopped_by));
        }
        let Some(entry) = self.entry else { return (Action::Write, None) };

        let mut difference = entry.difference_from(holder);
        // A newer Consul may add a field of its own to what we write.
        if difference.is_none() && !self.is_as_written {
            difference.clone_from(&entry.other_field);
        }
        let mark = self.writer.mark_in(&entry.meta);
        if is_ours {
            let lacks_its_mark = self.has_meta && mark == Mark::None;
            if difference.is_some() || lacks_its_mark {
                return (Action::Write, None);
            }
            return (Action::Keep, Some(Outcome::synced(holder.gateway_pods_are_not_run())));
        }

        if mark == Mark::None && holder.asks_to_add() && entry.is_part_of(holder) {
            return (Action::Write, None);
        }

        // Two clusters that both ask to migrate an entry must not take it from each other for ever.
        let has_lost_it = mark != Mark::None && holder.has_owned_its_entry();
        let migrates = holder.asks_to_migrate() && !has_lost_it;
        let finding = not_ours(holder, &mark, difference.as_deref(), has_lost_it);
        let outcome = match (difference, migrates) {
            (None, true) => return (Action::Write, None),
            (None, false) => Outcome { is_synced: true, reason: reason::EQUAL_BUT_NOT_OURS, finding: Some(finding) },
            (Some(_), true) => Outcome::failed(reason::MIGRATION_FAILED, finding),
            (Some(_), false) => Outcome::failed(reason::EXTERNALLY_MANAGED, finding),
        };
        (if self.claims.owner.is_some() { Action::Disown } else { Action::Nothing }, Some(outcome))
    }

    fn without_a_holder(&self) -> Action {
        let Claims { key, owner, definition, config, .. } = self.claims;
        let Some(owner) = owner else { return Action::Nothing };
        let Some(entry) = self.entry else { return Action::Disown };
        if !owner.is_of_definition(definition) {
            return Action::Nothing;
        }
        if !self.is_ours(entry, None) || !owner.may_write(key, config) {
            return Action::Disown;
        }
        // A slip in a destination's name must not lift the denies of the old one.
        if self.moved_owner.is_some_and(|moved| !moved.status.is_synced_at(moved.generation)) {
            return Action::Wait;
        }
        Action::Delete
    }
}

fn not_ours(resource: &Resource, mark: &Mark, difference: Option<&str>, has_lost_it: bool) -> Finding {
    let writer = if let Mark::Others(writer) = mark { writer.as_str() } else { "someone else" };
    let state = match difference {
        Some(field) => format!("It differs from {} in {field}", resource.describe()),
        None => format!("It equals {}, whose changes and deletion will not reach it", resource.describe()),
    };
    let entry = quoted(&resource.key().to_string());
    let message = format!("the entry {entry} was written by {writer}, and is left alone\n{state}");

    let namespace = shell_word(&resource.metadata.namespace);
    let object = format!("{} {}", resource.kind.plural(), shell_word(&resource.metadata.name));
    let annotate = format!("kubectl -n {namespace} annotate {object} {MIGRATE}=true");
    let fix = if has_lost_it {
        format!("keep the resource in one cluster; to take the entry back, create it anew with {MIGRATE}: \"true\"")
    } else if difference.is_none() {
        format!("take the entry over:\n  {annotate}")
    } else if resource.asks_to_migrate() {
        "make the resource equal to the entry, and change it after it has taken that over".into()
    } else {
        format!("remove the entry from Consul, or make the resource equal to it and take it over:\n  {annotate}")
    };
    Finding::new(Code::EntryNotOurs, message, fix).at([resource.place_of_name()])
}
