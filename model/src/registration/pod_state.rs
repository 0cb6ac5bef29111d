//! Where a live pod stands: its entries, its gate and what to tell its owner.

use super::mesh::{self, Placement};
use crate::{
    annotations::settings,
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
    /// `None` until the pod has its address.
    pub verdict: Option<Verdict>,
    /// The identity to record. It has no entries until that is done.
    pub choice: Option<Identity>,
    pub entries: Vec<Entry>,
    pub finding: Option<Finding>,
    /// What the gate says while it is closed.
    pub gate: Option<Condition>,
    pub checks_pass: bool,
}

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
    pub fn of(
        pod: &Pod,
        recorded: Option<&Identity>,
        namespace: Option<&Meta>,
        selecting: &[&Service],
        placement: Placement<'_>,
        config: &Config,
    ) -> Self {
        if !pod.is_injected_by_us() {
            return Self {
                verdict: Some(Verdict::NotInjected),
                finding: Some(match decision::decide(pod, namespace, config) {
                    Decision::Skip(reason) => advice::namespace_excluded(reason),
                    _ => advice::not_injected(pod),
                }),
                ..Self::default()
            };
        }
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        if pod.address().is_none() || pod.spec.node_name.is_empty() || is_leaving && recorded.is_none() {
            return Self::default();
        }
        let (settings, problems) = settings::read(pod, namespace, config);
        let candidate = Candidate { pod, settings: &settings, selecting, config };
        let resolved = problems.into_iter().next().map_or_else(|| candidate.resolve(), Err);
        let ok = |identity| Self { verdict: Some(Verdict::Ok), gate: Some(waiting_gate(identity)), ..Self::default() };
        let Some(identity) = recorded else {
            return match &resolved {
                Ok(identity) => Self { choice: Some(identity.clone()), ..ok(identity) },
                Err(finding) => Self::stopped(&candidate, finding.clone(), placement),
            };
        };
        match mesh::entries(&candidate, identity, placement) {
            Ok(entries) => Self {
                checks_pass: entries.iter().all(|entry| entry.check.status == Status::Passing),
                entries,
                finding: resolved
                    .err()
                    .filter(|_| !is_leaving)
                    .map(|cause| advice::successors_will_fail(identity, &cause))
                    .or_else(|| {
                        identity
                            .0
                            .iter()
                            .any(|role| candidate.missed_its_port(role))
                            .then(|| advice::started_without_port(pod))
                    }),
                ..ok(identity)
            },
            // Only connect-init reads the entry of a stopped pod.
            Err(finding) if pod.holds("Initialized") || pod.holds("ContainersReady") => {
                Self { entries: Vec::new(), ..Self::stopped(&candidate, finding, placement) }
            }
            Err(finding) => Self::stopped(&candidate, finding, placement),
        }
    }

    /// Consul has rejected one of the entries. They stay wanted, and a pod that has yet to start is told why it waits.
    pub fn add_rejection(&mut self, pod: &Pod, finding: &Finding, cluster: &ClusterId) {
        if !pod.holds("Initialized") {
            self.entries.push(mesh::blocked(pod, &[], finding, cluster));
        }
        self.finding = Some(finding.clone());
    }

    fn stopped(candidate: &Candidate<'_>, finding: Finding, placement: Placement<'_>) -> Self {
        let message = truncate(&finding.one_line(), 2048).into();
        Self {
            verdict: Some(Verdict::stopped_by(finding.code)),
            entries: vec![mesh::blocked(candidate.pod, &candidate.counting(), &finding, placement.cluster)],
            gate: Some(Condition::new(keys::REGISTERED, false, finding.code.reason(), message)),
            finding: Some(finding),
            ..Self::default()
        }
    }
}
