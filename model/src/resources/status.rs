//! The status of a custom resource. Its condition and its first three reasons are consul-k8s's.

use serde::{Deserialize, Serialize};

use crate::{finding::Finding, text::quoting::truncate};

pub const SYNCED: &str = "Synced";

pub mod reason {
    pub const EXTERNALLY_MANAGED: &str = "ExternallyManagedConfigError";
    pub const MIGRATION_FAILED: &str = "MigrationFailedError";
    pub const CONSUL_ERROR: &str = "ConsulAgentError";
    /// Consul takes the entry once another has been written, changed or removed.
    pub const WAITING: &str = "WaitingForAnotherEntry";
    pub const TOO_MANY: &str = "TooManyEntries";
    /// These two go with `True`.
    pub const SYNCED: &str = "Synced";
    pub const EQUAL_BUT_NOT_OURS: &str = "ExternallyManaged";
}

/// This keeps `kubectl describe` readable, whatever a spec or Consul's answer has in it.
const MAX_MESSAGE: usize = 2048;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub observed_generation: i64,
    pub conditions: Vec<Condition>,
    pub last_synced_time: Option<String>,
    /// The entry that this resource has made its own. It outlives an installation, and old servers keep no such mark.
    pub owned_entry: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: String,
    pub message: String,
    pub observed_generation: i64,
    pub last_transition_time: Option<String>,
}

/// What has become of a resource.
#[derive(Clone, Debug, PartialEq)]
pub struct Outcome {
    pub is_synced: bool,
    pub reason: &'static str,
    pub finding: Option<Finding>,
}

impl Outcome {
    pub fn synced(finding: Option<Finding>) -> Self {
        Self { is_synced: true, reason: reason::SYNCED, finding }
    }

    pub fn failed(reason: &'static str, finding: Finding) -> Self {
        Self { is_synced: false, reason, finding: Some(finding) }
    }

    /// For a finding that needs no other reason than its code.
    pub fn stopped_by(finding: Finding) -> Self {
        Self::failed(finding.code.reason(), finding)
    }
}

impl Status {
    pub fn synced(&self) -> Option<&Condition> {
        self.conditions.iter().find(|condition| condition.kind == SYNCED)
    }

    pub fn is_synced_at(&self, generation: i64) -> bool {
        self.synced().is_some_and(|synced| synced.status == "True" && synced.observed_generation == generation)
    }

    /// The status that tells of `outcome`. It equals this one if that does so already, so that at rest nothing is written.
    pub fn after(&self, outcome: &Outcome, generation: i64, owned_entry: Option<&str>, now: &str) -> Self {
        let status = if outcome.is_synced { "True" } else { "False" };
        let message = outcome.finding.as_ref().map(Finding::one_line).unwrap_or_default();
        let last_transition_time = match self.synced() {
            Some(before) if before.status == status => before.last_transition_time.clone(),
            _ => Some(now.into()),
        };
        let condition = Condition {
            kind: SYNCED.into(),
            status: status.into(),
            reason: outcome.reason.into(),
            message: truncate(&message, MAX_MESSAGE).into(),
            observed_generation: generation,
            last_transition_time,
        };
        let is_newly_synced = outcome.is_synced && !self.is_synced_at(generation);
        Self {
            observed_generation: generation,
            conditions: vec![condition],
            last_synced_time: if is_newly_synced { Some(now.into()) } else { self.last_synced_time.clone() },
            owned_entry: owned_entry.map(String::from).or(self.owned_entry.clone()),
        }
    }
}
