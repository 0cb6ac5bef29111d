//! Takes the entries that are due through these steps: read afresh, list as ours, write or delete, and report.

use std::collections::BTreeSet;

use moorline_cluster::Change;
use moorline_consul::{Error, config_entries::Stored};
use moorline_model::{
    config::Config,
    resources::{
        API_VERSION, EntryKey,
        owned::Owner,
        refusal, resolver_cycle,
        sync::{Action, Claims, Situation},
    },
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until},
};

use super::{
    definitions::Definitions,
    job::Job,
    known::Known,
    owned_list::{NotStored, OwnedList},
    schedule::{Failure, Schedule},
    status::{self, Report},
    watches::Input,
    writes::{NotWritten, Writes},
};
use crate::{
    api_server::{events, log_failure},
    metrics::{Metrics, ResourceCounts},
    planner::Subject,
};

pub(super) struct Reconciler<'a> {
    pub kubernetes: &'a kube::Client,
    pub config: &'a Config,
    pub definitions: &'a Definitions,
    pub metrics: &'a Metrics,
    pub known: Known,
    pub schedule: Schedule,
    pub owned: OwnedList,
    pub writes: Writes,
}

impl Reconciler<'_> {
    /// Returns only when the list of owned entries has to be read again.
    pub async fn run(mut self, mut inputs: mpsc::Receiver<Input>) -> anyhow::Result<()> {
        self.schedule.add(self.owned.entries.0.keys().cloned());
        loop {
            for _ in 0..inputs.len() {
                inputs.try_recv().map(|input| self.take(input))?;
            }
            let batch = if self.known.is_complete() { self.schedule.next_batch() } else { BTreeSet::new() };
            if !batch.is_empty() {
                self.reconcile(batch).await?;
                continue;
            }
            self.show_counts();
            let retry = self.schedule.next_retry();
            tokio::select! {
                Some(input) = inputs.recv() => self.take(input),
                () = sleep_until(retry.unwrap_or_else(Instant::now)), if retry.is_some() => {}
            }
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Resource(kind, change) => {
                let keys = self.known.change_resource(kind, *change);
                self.schedule.add(keys);
            }
            Input::Entries(kind, listed) => {
                let is_first_list = !self.known.has_entries_of(kind);
                let keys = self.known.replace_entries(kind, listed);
                if is_first_list { self.schedule.add(keys) } else { self.schedule.add_edited_in_consul(keys) }
            }
            Input::NoEntries(kind) => self.known.note_no_entries(kind),
        }
    }

    fn show_counts(&self) {
        if !self.known.is_complete() {
            return;
        }
        let mut counts = ResourceCounts::default();
        for resource in self.known.all_resources() {
            if resource.status.is_synced_at(resource.generation) {
                counts.synced += 1;
            } else {
                counts.not_synced += 1;
            }
        }
        counts.undeleted_entries =
            self.schedule.refused().filter(|key| self.known.resources_for(key).is_empty()).count();
        self.metrics.show_resources(&counts);
    }

    async fn reconcile(&mut self, batch: BTreeSet<EntryKey>) -> anyhow::Result<()> {
        let mut jobs = self.decide_on_fresh_reads(batch).await;
        self.update_the_list(&mut jobs).await?;
        for job in jobs.iter_mut().filter(|job| job.action == Action::Write) {
            self.write(job).await;
        }
        // What an entry needs goes after it.
        for job in jobs.iter_mut().rev().filter(|job| job.action == Action::Delete) {
            self.delete(job).await;
        }
        self.update_the_list(&mut jobs).await?;
        for job in jobs {
            self.finish(job).await;
        }
        Ok(())
    }

    fn decide(&self, key: &EntryKey) -> Job {
        let owner = self.owned.owner(key);
        let claims = Claims {
            key,
            resources: self.known.resources_for(key),
            owner,
            definition: self.definitions.uid(key.kind),
            config: self.config,
        };
        let stored = self.known.stored(key);
        let holder = claims.holder();
        let entry = self.writes.as_entry(stored, holder);
        let situation = Situation {
            claims,
            moved_owner: owner.and_then(|owner| self.known.resource_of(key.kind, owner)),
            entry: entry.as_ref(),
            is_as_written: self.known.is_as_written(key),
            has_meta: self.writes.has_meta(key.kind),
            writer: &self.writes.writer,
        };
        let decision = situation.decide();

        let holder_has_written = decision.holder_has_written;
        let mut reports = Vec::new();
        for (resource, mut outcome) in decision.outcomes {
            let is_holder = holder.is_some_and(|holder| std::ptr::eq(holder, resource));
            if is_holder && outcome.finding.is_none() {
                outcome.finding = self.writes.others_beside(stored, resource);
            }
            reports.push(Report { resource: resource.clone(), outcome, owns_entry: is_holder && holder_has_written });
        }
        let failure = (decision.action == Action::Wait).then_some(Failure::Outage);
        Job {
            key: key.clone(),
            action: decision.action,
            holder: holder.cloned(),
            holder_has_written,
            is_left_over: decision.is_left_over,
            reports,
            failure,
        }
    }

    /// The owner that the list of owned entries should have for the job's entry by now.
    fn due_owner(&self, job: &Job) -> Option<Owner> {
        let listed = self.owned.owner(&job.key);
        let definition = self.definitions.uid(job.key.kind);
        match (&job.holder, job.action) {
            (_, Action::Disown) => None,
            (Some(holder), _) if job.holder_has_written => Some(Owner::new(holder, definition, true)),
            // If a leader stops right after its write, the next one still knows the entry.
            (Some(holder), Action::Write) if listed.is_none() => Some(Owner::new(holder, definition, false)),
            _ => listed.cloned(),
        }
    }

    /// Consul's watches can lag behind our own writes, so what they show causes a fresh read, and never a write.
    async fn decide_on_fresh_reads(&mut self, batch: BTreeSet<EntryKey>) -> Vec<Job> {
        let mut jobs = Vec::new();
        let mut outage: Option<Error> = None;
        for key in batch {
            let mut job = self.decide(&key);
            let is_settled = matches!(job.action, Action::Nothing | Action::Keep | Action::Wait)
                && self.due_owner(&job).as_ref() == self.owned.owner(&key)
                && !job.reports.iter().any(Report::is_news)
                && self.known.has_entries_of(key.kind);
            let has_no_valid_name = job.holder.as_ref().is_some_and(|holder| !holder.has_valid_entry_name());
            if is_settled || has_no_valid_name {
                jobs.push(job);
                continue;
            }
            let read = match &outage {
                Some(error) => Err(error.clone()),
                None => self.writes.entries.read(&key).await,
            };
            match read {
                Ok(stored) => {
                    self.known.note_read(&key, stored);
                    job = self.decide(&key);
                }
                Err(error) => {
                    self.fail_in_consul(&mut job, &error);
                    outage = Some(error).filter(Error::is_transient);
                }
            }
            jobs.push(job);
        }
        jobs
    }

    fn fail_in_consul(&self, job: &mut Job, error: &Error) {
        tracing::debug!(%error, entry = %job.key, "cannot read or write a config entry");
        let servers = self.writes.servers.describe();
        match Failure::of(error) {
            Failure::Outage => job.fail(Failure::Outage, refusal::consul_is_away),
            failure => job.fail(failure, |holder| refusal::of_write(holder, &error.to_string(), &servers)),
        }
    }

    async fn update_the_list(&mut self, jobs: &mut [Job]) -> anyhow::Result<()> {
        let changes = jobs.iter().map(|job| (job.key.clone(), self.due_owner(job))).collect();
        match self.owned.change(changes).await {
            Ok(()) => Ok(()),
            Err(NotStored::Failed(error)) => Err(error),
            Err(NotStored::Full) => {
                for job in jobs.iter_mut().filter(|job| self.owned.owner(&job.key).is_none()) {
                    if self.due_owner(job).is_some() {
                        job.holder_has_written = false;
                        job.fail(Failure::Refusal, refusal::list_is_full);
                    }
                }
                Ok(())
            }
        }
    }

    async fn write(&mut self, job: &mut Job) {
        let Some(holder) = job.holder.clone() else { return };
        let read_back = match self.writes.write(&holder, self.known.stored(&job.key)).await {
            Ok(()) => self.writes.entries.read(&job.key).await,
            Err(NotWritten::Overtaken) => return job.fail(Failure::Outage, refusal::overtaken),
            Err(NotWritten::Unsuited(outcome)) => return job.fail(Failure::Refusal, |_| outcome),
            Err(NotWritten::Failed(error)) => {
                job.holder_has_written |= self.break_cycle_of_resolvers(job, &error).await;
                return self.fail_in_consul(job, &error);
            }
        };
        tracing::info!(entry = %job.key, resource = holder.metadata.path(), "wrote a config entry");
        (job.holder_has_written, job.is_left_over) = (true, false);
        let stored = match read_back {
            Ok(Some(stored)) => stored,
            Ok(None) => return job.fail(Failure::Outage, refusal::overtaken),
            Err(error) => return self.fail_in_consul(job, &error),
        };
        let before = self.writes.as_entry(self.known.stored(&job.key), Some(&holder));
        let Some(after) = self.writes.as_entry(Some(&stored), Some(&holder)) else {
            return job.fail(Failure::Outage, refusal::overtaken);
        };
        self.known.note_written(&job.key, stored);
        match after.difference_from(&holder) {
            None => {
                self.schedule.note_write();
                *job = Job { holder_has_written: true, ..self.decide(&job.key) };
            }
            // Someone else may have written in that moment, so a difference is Consul's own only when it comes again.
            Some(field) if before.is_some_and(|before| before.spec == after.spec) => {
                job.fail(Failure::Refusal, |holder| refusal::stored_otherwise(holder, &field));
            }
            Some(_) => job.fail(Failure::Outage, refusal::overtaken),
        }
    }

    /// After `refusal` of a resolver that is coming or going. Gives whether it has written a part of that resolver.
    async fn break_cycle_of_resolvers(&mut self, job: &Job, refusal: &Error) -> bool {
        let coming = |key: &EntryKey| {
            let resource = self.known.resources_for(key).into_iter().next()?;
            (resource.is_valid() && self.known.stored(key).is_none()).then_some(&resource.spec)
        };
        let going = |key: &EntryKey| match self.known.stored(key) {
            Some(Stored::Entry(entry))
                if self.known.resources_for(key).is_empty() && self.owned.owner(key).is_some() =>
            {
                Some(&entry.spec)
            }
            _ => None,
        };
        if !refusal::is_for_a_missing_subset(&refusal.to_string()) {
            return false;
        }
        let key = &job.key;
        let Some(alone) = resolver_cycle::broken_at(key, coming).or(resolver_cycle::broken_at(key, going)) else {
            return false;
        };
        let has_written = self.writes.put(key.kind, key.name(), &alone, self.known.stored(key)).await.is_ok();
        if has_written && let Ok(Some(stored)) = self.writes.entries.read(key).await {
            self.known.note_written(key, stored);
            self.schedule.note_write();
        }
        has_written
    }

    async fn delete(&mut self, job: &mut Job) {
        job.action = Action::Nothing;
        let (Some(stored), Some(owner)) = (self.known.stored(&job.key), self.owned.owner(&job.key).cloned()) else {
            return;
        };
        match log_failure("read a definition", self.definitions.stands(job.key.kind).await) {
            Some(true) => {}
            Some(false) => return,
            None => return job.failure = Some(Failure::Outage),
        }
        match self.writes.delete(stored).await {
            Ok(()) => {
                tracing::info!(entry = %job.key, "deleted a config entry");
                job.action = Action::Disown;
                self.known.note_read(&job.key, None);
                self.schedule.note_write();
            }
            Err(NotWritten::Failed(error)) if Failure::of(&error) != Failure::Outage => {
                job.failure = Some(Failure::of(&error));
                let is_passing = self.break_cycle_of_resolvers(job, &error).await;
                if !is_passing && !self.schedule.was_refused(&job.key) {
                    let finding = refusal::of_deletion(&job.key, &owner, &error.to_string());
                    let Owner { namespace, name, .. } = owner;
                    let subject = Subject { kind: job.key.kind.name(), namespace, name, uid: String::new() };
                    events::report(self.kubernetes, API_VERSION, &subject, &finding).await;
                }
            }
            Err(_) => job.failure = Some(Failure::Outage),
        }
    }

    async fn finish(&mut self, Job { key, reports, mut failure, .. }: Job) {
        // Their finalizer is all that tells of an entry which is not listed yet.
        let may_remove_finalizers = failure.is_none() || self.owned.owner(&key).is_some();
        for report in reports.iter().filter(|report| report.is_news()) {
            match log_failure("write a resource's status", report.write(self.kubernetes).await) {
                Some(Some(patched)) => drop(self.known.change_resource(key.kind, Change::Put(patched))),
                Some(None) => {}
                None => failure = Some(Failure::Outage),
            }
        }
        for resource in self.known.resources_for(&key) {
            if may_remove_finalizers && resource.has_their_finalizer() {
                let removed = status::remove_their_finalizer(self.kubernetes, resource).await;
                if log_failure("remove consul-k8s's finalizer", removed).is_none() {
                    failure = Some(Failure::Denial);
                }
            }
        }
        match failure {
            Some(failure) => self.schedule.note_failure(&key, failure),
            None => self.schedule.note_success(&key),
        }
    }
}
