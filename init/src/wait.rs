//! The wait for a pod's registration, by blocking query.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use moorline_consul::{Client, Error, Reply, Request, Unsuited, catalog::NodeServices};
use moorline_model::{
    checks::mismatch::Sidecar,
    consul::catalog::{Instance, meta},
    finding::{Code, Finding},
    registration::startup::{self, OwnPod, Progress},
};
use tokio::time::{Instant, timeout_at};

/// How often a wait with no known cause says that it goes on.
const REMINDER: Duration = Duration::from_secs(15);

pub struct Wait {
    pub consul: Client,
    pub pod: OwnPod,
    pub node: String,
    pub timeout_seconds: u32,
    /// How long a finding that needs a person is watched for a quick fix.
    pub grace_seconds: u32,
    pub logs_json: bool,
    pub started: Instant,
    pub is_registered: Cell<bool>,
    pub last_shown: RefCell<Option<Finding>>,
}

impl Wait {
    /// Gives the pod's proxies, once they are registered and Consul suits their sidecar.
    pub async fn until_ready(&self, sidecar: Option<&Sidecar>) -> Result<Vec<Instance>, Finding> {
        let (proxies, ()) = tokio::try_join!(biased; self.for_registration(), self.for_suitable_consul(sidecar))?;
        self.for_rights_to(&proxies).await?;
        Ok(proxies)
    }

    pub fn deadline(&self) -> Instant {
        self.started + Duration::from_secs(self.timeout_seconds.into())
    }

    pub fn grace(&self) -> Duration {
        Duration::from_secs(self.grace_seconds.into())
    }

    async fn for_registration(&self) -> Result<Vec<Instance>, Finding> {
        let OwnPod { namespace, name, uid, .. } = &self.pod;
        tracing::info!(
            pod = format!("{namespace}/{name}"),
            node = self.node,
            "waiting for this pod's service in Consul"
        );
        let mut watch = self.consul.watch(entries_of(&self.node, uid));
        watch.set_wait(REMINDER);

        // What keeps the pod from starting, as far as is known.
        let mut last_finding = Some(startup::consul_unreachable(&self.consul.address(), "no answer yet"));
        let mut shown: Option<Finding> = None;
        let mut end_of_grace = None;
        let mut reminded_at = self.started;
        while let Ok(answer) = timeout_at(end_of_grace.unwrap_or(self.deadline()), watch.next()).await {
            last_finding = match self.progress(answer) {
                Progress::Registered(proxies) => {
                    self.is_registered.set(true);
                    return Ok(proxies);
                }
                Progress::Blocked(finding) => Some(finding),
                Progress::Waiting => None,
            };
            let Some(finding) = &last_finding else {
                end_of_grace = None;
                if reminded_at.elapsed() >= REMINDER {
                    reminded_at = Instant::now();
                    tracing::info!(
                        "still waiting, as Moorline's controller has not registered this pod; if it may not, this \
                         pod's Events and the controller's log name the value to set"
                    );
                }
                continue;
            };

            if !needs_a_person(finding) {
                end_of_grace = None;
            } else if end_of_grace.is_none() {
                end_of_grace = Some(Instant::now() + self.grace());
            }
            if is_news(finding, shown.as_ref()) {
                self.show(finding);
                let left = end_of_grace.unwrap_or(self.deadline()).saturating_duration_since(Instant::now());
                tracing::info!("watching for another {:.0} s, in case this is resolved", left.as_secs_f32());
                shown = Some(finding.clone());
            }
        }

        let finding = last_finding.unwrap_or_else(|| self.pod.not_registered(&self.node, self.timeout_seconds.into()));
        if is_news(&finding, shown.as_ref()) {
            self.show(&finding);
        }
        Err(finding)
    }

    fn progress(&self, answer: Result<Reply, Error>) -> Progress {
        match answer.and_then(|reply| NodeServices::read(&reply)) {
            Ok(node) => self.pod.progress(&node.services),
            Err(error) => Progress::Blocked(self.explain(&error)),
        }
    }

    pub fn explain(&self, error: &Error) -> Finding {
        if let Unsuited::Mismatch(finding) = error.clone().into() {
            return finding;
        }
        if error.is_refused_login() {
            return self.pod.login_refused(&error.to_string());
        }
        startup::consul_unreachable(&self.consul.address(), &error.to_string())
    }

    /// Gives the termination message.
    pub fn give_up(&self, finding: &Finding) -> String {
        let hint = self.pod.retry_hint();
        tracing::error!(code = finding.code.as_str(), "this pod cannot start\n{hint}");
        format!("{finding}\n{hint}\n")
    }

    /// Both waits can come upon the same finding, and it is shown once.
    pub fn show(&self, finding: &Finding) {
        if self.last_shown.replace(Some(finding.clone())).as_ref() == Some(finding) {
            return;
        }
        if self.logs_json {
            tracing::error!(code = finding.code.as_str(), fix = finding.fix, "{}", finding.message);
        } else {
            tracing::error!("\n{finding}");
        }
    }
}

fn is_news(finding: &Finding, shown: Option<&Finding>) -> bool {
    let Some(shown) = shown else { return true };
    // With several servers, one outage has another wording at each try.
    let is_same_outage = finding.code == Code::ConsulUnreachable && shown.code == Code::ConsulUnreachable;
    finding != shown && !is_same_outage
}

/// A Service may be about to be created, and Consul may come back. Nothing else mends itself.
fn needs_a_person(finding: &Finding) -> bool {
    !matches!(finding.code, Code::NoService | Code::ConsulUnreachable)
}

/// The request for a pod's entries on its node.
fn entries_of(node: &str, uid: &str) -> Request {
    let request = NodeServices::request(node);
    // A filter has no escape for every character. It only saves bytes, as the model picks by UID again.
    if !uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
        return request;
    }
    request.query("filter", format!("Meta[\"{}\"] == \"{uid}\"", meta::POD_UID))
}
