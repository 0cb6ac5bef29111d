//! The pods that ask for audit mode and do not get it. They would refuse the calls that their owners expect to see logged.

use super::discovery::listed;
use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    identity::Candidate,
    kubernetes::Pod,
};

const WITHOUT_AUDIT: &str = "give them all the intentions that they need before you turn on default deny";

pub(super) fn on_pod(Candidate { settings, config, .. }: &Candidate<'_>) -> Option<Finding> {
    if !settings.asks_for_audit {
        return None;
    }
    let finding = if !config.connect_inject.allow_audit {
        let message =
            format!("{} is \"audit\", which the chart does not allow, so intentions are enforced", keys::INTENTIONS);
        Finding::new(
            Code::AuditNotAllowed,
            message,
            "set the chart value connectInject.allowAudit=true, or remove the key",
        )
    } else if settings.dataplane.is_some() {
        Finding::new(
            Code::CannotAudit,
            "Envoy has no audit mode, so these pods enforce their intentions",
            without_envoy(),
        )
    } else {
        return None;
    };
    Some(finding.at([Place::annotation(keys::INTENTIONS)]))
}

fn without_envoy() -> String {
    format!("use Moorline's sidecar:\n  {}: moorline\nor {WITHOUT_AUDIT}", keys::SIDECAR)
}

/// `enforcing` are the running pods that ask for audit mode, and whose sidecars are not in it.
pub fn on_running_pods(enforcing: &[&Pod]) -> Vec<Finding> {
    let (ours, with_envoy): (Vec<&Pod>, Vec<&Pod>) = enforcing.iter().partition(|pod| pod.has_moorline_sidecar());
    let mut findings = Vec::new();
    if !with_envoy.is_empty() {
        let message =
            format!("these pods have Envoy, which enforces intentions even in audit mode: {}", listed(&with_envoy));
        findings.push(Finding::new(Code::CannotAudit, message, without_envoy()));
    }
    if !ours.is_empty() {
        let message = format!(
            "these pods' sidecars are older than audit mode or have no discovery stream, so they enforce intentions: {}",
            listed(&ours)
        );
        let fix = "if this lasts for more than a few seconds, recreate them, as with kubectl rollout restart; for a new one, moorline explain POD gives the cause";
        findings.push(Finding::new(Code::CannotAudit, message, fix));
    }
    findings
}
