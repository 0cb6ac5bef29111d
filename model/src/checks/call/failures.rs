//! The calls that sidecars have lately refused or could not deliver, and whether that still goes on.

use super::{State, explain_command};
use crate::{
    consul::peering,
    contract::traffic::{Ends, Failure, RECENT_MINUTES, Traffic},
    finding::{Code, Finding},
    kubernetes::{Pod, Service},
    text::quoting::shell_word,
};

/// Where some calls pass and others fail, a failure counts as going on for this many seconds.
const MIXED_SECONDS: u64 = 60;

/// The last failure between two ends, as the sidecar of `pod` has seen it.
pub struct RecentFailure<'a> {
    pod: &'a Pod,
    pub ends: &'a Ends,
    failure: &'a Failure,
    /// This is [`State::Broken`] while the failures go on, and [`State::Unknown`] once they seem to be over.
    pub state: State,
}

pub fn recent<'a>(pod: &'a Pod, traffic: &'a Traffic) -> Vec<RecentFailure<'a>> {
    let mut failures = Vec::new();
    for calls in &traffic.calls {
        let Some(failure) = calls.last_failure.as_ref().filter(|failure| failure.seconds_ago <= RECENT_MINUTES * 60)
        else {
            continue;
        };
        let is_mixed = failure.has_passed_before && failure.seconds_ago <= MIXED_SECONDS;
        let goes_on = !failure.is_allowed_now && (!failure.has_passed_since || is_mixed);
        let state = if goes_on { State::Broken } else { State::Unknown };
        failures.push(RecentFailure { pod, ends: &calls.ends, failure, state });
    }
    failures
}

impl RecentFailure<'_> {
    fn calls(&self) -> String {
        match self.ends {
            Ends::FromService { caller, peer, .. } if peer.is_empty() => format!("from {caller}"),
            Ends::FromService { caller, peer, .. } => format!("from {}", peering::qualified_name(caller, peer)),
            Ends::FromAddress { caller, .. } => format!("from {caller}"),
            Ends::ToService(service) => format!("to {service}"),
            Ends::ToAddress(address) => format!("to {address}"),
        }
    }

    pub fn describe(&self) -> String {
        let Failure { cause, seconds_ago, is_denial, .. } = self.failure;
        let what = if *is_denial { "was refused" } else { "failed" };
        let since = match self.state {
            State::Broken => "",
            _ if self.failure.is_allowed_now => "; the intentions allow it now",
            _ => "; later ones have passed",
        };
        format!("at {}, a call {} {what} {seconds_ago} s ago: {cause}{since}", self.pod.metadata.name, self.calls())
    }

    /// `services` are searched for the namespace of a callee.
    pub fn finding(&self, services: &[Service]) -> Finding {
        let command = match self.ends {
            Ends::ToService(name) => {
                let same_name = services.iter().filter(|service| service.name() == name);
                let nearest = same_name.min_by_key(|service| service.metadata.namespace != self.pod.metadata.namespace);
                let host = nearest.map_or(name.clone(), |service| format!("{name}.{}", service.metadata.namespace));
                format!("{} --to {}", explain_command(self.pod), shell_word(&host))
            }
            Ends::ToAddress(address) => {
                format!("{} --to {}", explain_command(self.pod), shell_word(&address.to_string()))
            }
            Ends::FromService { service, .. } | Ends::FromAddress { service, .. } => {
                let host = format!("{service}.{}", self.pod.metadata.namespace);
                format!("moorline explain -n NAMESPACE CALLING-POD --to {}", shell_word(&host))
            }
        };
        let message =
            format!("calls {} have failed, with no sign that this is over\n{}", self.calls(), self.describe());
        Finding::new(
            Code::CallsFailing,
            message,
            format!("follow one, with the host, port and path that the app calls:\n  {command}"),
        )
    }
}
