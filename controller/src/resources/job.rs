//! The work on one entry, as it passes through the reconciler's steps.

use moorline_model::resources::{EntryKey, Resource, status::Outcome, sync::Action};

use super::{schedule::Failure, status::Report};

pub(super) struct Job {
    pub key: EntryKey,
    pub action: Action,
    /// The resource that has the entry, or is to have it.
    pub holder: Option<Resource>,
    /// Whether Consul has the entry from that resource.
    pub holder_has_written: bool,
    /// Whether the entry is that of a deleted resource.
    pub is_left_over: bool,
    pub reports: Vec<Report>,
    pub failure: Option<Failure>,
}

impl Job {
    /// Ends the work on the entry for now. `outcome` gives what its holder is to say.
    pub fn fail(&mut self, failure: Failure, outcome: impl FnOnce(&Resource) -> Outcome) {
        let must_go = self.action == Action::Write && self.is_left_over && failure == Failure::Refusal;
        self.action = if must_go { Action::Delete } else { Action::Nothing };
        self.failure = Some(failure);

        let Some(holder) = self.holder.as_ref().filter(|holder| holder.is_valid() && !holder.is_being_deleted()) else {
            return;
        };
        self.reports.retain(|report| report.resource.metadata.uid != holder.metadata.uid);
        // An outage says nothing about an entry that was right.
        let stays_synced = failure == Failure::Outage && holder.status.is_synced_at(holder.generation);
        if !stays_synced {
            let owns_entry = self.holder_has_written;
            self.reports.push(Report { resource: holder.clone(), outcome: outcome(holder), owns_entry });
        }
    }
}
