//! Follows one call from a pod, and stops at the first step that is broken.
//!
//! The command line gathers the [`Facts`]. [`outbound`] then judges the caller's side of them, and [`inbound`] the callee's.

pub mod direct;
pub mod failures;
mod inbound;
mod outbound;
mod target;

use serde::Serialize;
pub use target::Target;

use super::network_policy::NetworkPolicy;
use crate::{
    contract::{
        trace::{Decision, InboundAnswer, Instance, OutboundAnswer},
        traffic::Traffic,
    },
    finding::{Code, Finding},
    identity::Identity,
    kubernetes::{Meta, Pod, Service},
    text::quoting::shell_word,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Ok,
    Unknown,
    Broken,
}

/// One line of what `explain` prints. `-o json` prints this struct, so its fields are a promise to users.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Step {
    pub name: &'static str,
    pub state: State,
    pub text: String,
}

/// A pod at one end of the call.
#[derive(Clone, Debug, Default)]
pub struct Party {
    pub pod: Pod,
    /// This is `None` where it may not be read.
    pub namespace: Option<Meta>,
    /// This is `None` where its sidecar was not asked.
    pub traffic: Option<Traffic>,
}

/// An instance that may get the call.
#[derive(Clone, Debug)]
pub struct Callee {
    pub instance: Instance,
    /// This is `None` for an address that is no pod's.
    pub party: Option<Party>,
    /// What its sidecar would do with the call, or why that was not asked.
    pub answer: Result<InboundAnswer, String>,
    /// Whether a handshake can be tried. Envoy and older sidecars would pass it on to the app.
    pub may_know_the_trace: bool,
    /// What Consul's intentions say, for a meshed pod whose sidecar was not asked.
    pub decision_in_consul: Option<Decision>,
}

/// The Kubernetes Service that is called.
#[derive(Clone, Debug, Default)]
pub struct CalledService {
    pub service: Service,
    /// The pods that it selects.
    pub pods: Vec<Pod>,
}

#[derive(Clone, Debug)]
pub struct Facts {
    pub caller: Party,
    pub host: String,
    pub port: u16,
    pub answer: OutboundAnswer,
    /// Why the caller's sidecar was not asked. The answer is then worked out from Kubernetes' objects.
    pub why_not_asked: Option<String>,
    pub service: Option<CalledService>,
    /// The Services that a name which was not found may have meant, as hosts.
    pub similar_names: Vec<String>,
    pub callees: Vec<Callee>,
    /// The policies of the namespaces at both ends, or why they are not known.
    pub policies: Result<Vec<NetworkPolicy>, String>,
}

#[derive(Debug, Default)]
pub struct Explanation {
    pub steps: Vec<Step>,
    pub findings: Vec<Finding>,
}

/// A step at which the call ends, so that the later ones have nothing to judge.
struct Stop;
type Outcome = Result<(), Stop>;

impl Explanation {
    fn add(&mut self, name: &'static str, state: State, text: impl Into<String>) {
        self.steps.push(Step { name, state, text: text.into() });
    }

    fn broken(&mut self, name: &'static str, finding: Finding) -> Outcome {
        self.add(name, State::Broken, finding.headline());
        self.findings.push(finding);
        Err(Stop)
    }
}

/// The explanation for a pod that cannot make calls yet.
pub fn caller_not_running(pod: &Pod) -> Explanation {
    let message = format!("pod {} is not running, so it makes no calls", pod.metadata.path());
    let mut explanation = Explanation::default();
    let fix = format!("see why:\n  {}", explain_command(pod));
    let _ = explanation.broken("caller", Finding::new(Code::CallerNotRunning, message, fix));
    explanation
}

pub fn follow(facts: &Facts) -> Explanation {
    let mut explanation = Explanation::default();
    if outbound::follow(facts, &mut explanation).is_ok() {
        let _ = inbound::follow(facts, &mut explanation);
    }
    explanation
}

/// The name under which a pod calls others. Of a pod with several names, that is the first.
pub fn name_of(pod: &Pod) -> Option<String> {
    Identity::recorded(pod)?.names().into_iter().next()
}

fn explain_command(pod: &Pod) -> String {
    format!("moorline explain -n {} {}", shell_word(&pod.metadata.namespace), shell_word(&pod.metadata.name))
}

impl Callee {
    /// The pod, or else the address.
    fn describe(&self) -> String {
        match &self.party {
            Some(party) => party.pod.metadata.path(),
            None => self.instance.host.clone(),
        }
    }

    /// Whether the call comes without a certificate, and the pod asks for one.
    fn misses_mtls(&self) -> bool {
        if self.instance.uses_mtls {
            return false;
        }
        match (&self.answer, &self.party) {
            (Ok(answer), _) => !answer.takes_plaintext,
            (Err(_), Some(party)) => direct::needs_mtls(&party.pod, self.instance.port),
            (Err(_), None) => false,
        }
    }
}
