//! What the controller should make true for a live pod: its entries, its readiness gate, and what to tell its owner.

use super::mesh::{self, Placement};
use crate::{
    annotations::settings::{self, Modes},
    config::Config,
    consul::catalog::{ClusterId, Entry, Status},
    contract::keys,
    finding::{Finding, Verdict},
    identity::{Candidate, Identity, advice},
    injection::decision::{self, Decision},
    kubernetes::{Condition, Meta, Pod, Service},
    text::quoting::truncate,
};

#[derive(Debug, Default)]
pub struct DesiredPodState {
    /// A pod has no verdict until it has its address.
    pub verdict: Option<Verdict>,
    /// The identity to record. It has no entries until that is done.
    pub choice: Option<Identity>,
    pub entries: Vec<Entry>,
    pub finding: Option<Finding>,
    /// What the gate says while it is closed.
    pub gate: Option<Condition>,
    pub checks_pass: bool,
    pub modes: Modes,
}

/// Whether the controller has anything to do for this pod, or to say about it.
pub fn concerns_us(pod: &Pod, config: &Config, cluster: &ClusterId) -> bool {
    let is_ours = match decision::decide(pod, None, config) {
        Decision::Injected => true,
        Decision::Inject => decision::asks_for_injection(pod),
        // A pod keeps its identity when its namespace is taken out of the mesh.
        Decision::Skip(_) | Decision::Refuse(_) => {
            pod.metadata.annotation(keys::CLUSTER) == Some(&cluster.to_string()) && Identity::recorded(pod).is_some()
        }
    };
    is_ours && !pod.has_ended()
}

pub fn open_gate() -> Condition {
    Condition::new(keys::REGISTERED, true, "Registered", "Consul has listed this pod as passing".into())
}

fn waiting_gate(identity: &Identity) -> Condition {
    let message = format!("[ok] this pod is {} in Consul, and not yet listed as passing", identity.names().join(", "));
    Condition::new(keys::REGISTERED, false, "Ok", message)
}

impl DesiredPodState {
    /// `recorded` is the pod's identity if it has one already, and `selecting` are the Services that select it.
    pub fn of(
        pod: &Pod,
        recorded: Option<&Identity>,
        namespace: Option<&Meta>,
        selecting: &[&Service],
        placement: Placement<'_>,
        config: &Config,
    ) -> Self {
        if !pod.is_injected_by_us() {
            return Self::not_injected(pod, namespace, config);
        }
        let is_placed = pod.address().is_some() && !pod.spec.node_name.is_empty();
        let leaves_before_it_started = pod.metadata.deletion_timestamp.is_some() && recorded.is_none();
        if !is_placed || leaves_before_it_started {
            return Self::default();
        }

        let settings::ReadSettings { settings, findings } = settings::read(pod, namespace, config);
        let candidate = Candidate { pod, settings: &settings, selecting, config };
        let resolved_now = match findings.into_iter().next() {
            Some(problem) => Err(problem),
            None => candidate.resolve(),
        };
        match (recorded, resolved_now) {
            (Some(identity), resolved_now) => Self::with_identity(&candidate, identity, resolved_now.err(), placement),
            (None, Ok(identity)) => Self { choice: Some(identity.clone()), ..Self::ok(&identity) },
            (None, Err(finding)) => Self::stopped(&candidate, finding, placement),
        }
    }

    fn not_injected(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Self {
        let finding = match decision::decide(pod, namespace, config) {
            Decision::Skip(reason) => advice::namespace_excluded(reason),
            _ => advice::not_injected(pod),
        };
        Self { verdict: Some(Verdict::NotInjected), finding: Some(finding), ..Self::default() }
    }

    fn ok(identity: &Identity) -> Self {
        Self { verdict: Some(Verdict::Ok), gate: Some(waiting_gate(identity)), ..Self::default() }
    }

    /// `obstacle` is what would stop the pod if it started now.
    fn with_identity(
        candidate: &Candidate<'_>,
        identity: &Identity,
        obstacle: Option<Finding>,
        placement: Placement<'_>,
    ) -> Self {
        let pod = candidate.pod;
        let entries = match mesh::entries(candidate, identity, placement) {
            Ok(entries) => entries,
            Err(finding) => {
                let mut state = Self::stopped(candidate, finding, placement);
                // Only connect-init reads the entry of a stopped pod, and this pod is past that.
                if pod.has_true_condition("Initialized") || pod.has_true_condition("ContainersReady") {
                    state.entries.clear();
                }
                return state;
            }
        };

        let is_terminating = pod.metadata.deletion_timestamp.is_some();
        let finding = match obstacle {
            Some(obstacle) if !is_terminating => Some(advice::successors_will_fail(identity, &obstacle)),
            _ if identity.services.iter().any(|own| candidate.started_before_its_port(own)) => {
                Some(advice::started_without_port(pod))
            }
            _ => None,
        };
        let checks_pass = entries.iter().all(|entry| entry.check.status == Status::Passing);
        Self {
            entries,
            finding,
            checks_pass,
            modes: Modes::of(candidate.pod, candidate.settings),
            ..Self::ok(identity)
        }
    }

    /// Consul has rejected one of the entries. They stay wanted, and a pod that has yet to start is told why it waits.
    pub fn add_rejection(&mut self, pod: &Pod, finding: &Finding, cluster: &ClusterId) {
        if !pod.has_true_condition("Initialized") {
            self.entries.push(mesh::blocked(pod, &[], finding, cluster));
        }
        self.finding = Some(finding.clone());
    }

    fn stopped(candidate: &Candidate<'_>, finding: Finding, placement: Placement<'_>) -> Self {
        let message = truncate(&finding.one_line(), mesh::MAX_TEXT).into();
        Self {
            verdict: Some(Verdict::stopped_by(finding.code)),
            entries: vec![mesh::blocked(candidate.pod, &candidate.unignored_services(), &finding, placement.cluster)],
            gate: Some(Condition::new(keys::REGISTERED, false, finding.code.reason(), message)),
            finding: Some(finding),
            ..Self::default()
        }
    }
}
