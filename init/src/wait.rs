//! The wait for a pod's registration, by blocking query.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use moorline_consul::{Client, Error, Unsuited, catalog::NodeServices};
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
        let mut request = NodeServices::request(&self.node);
        // A filter has no escape for every character, and only saves bytes: the model picks by UID again.
        if uid.chars().all(|c| c.is_ascii_alphanumeric() || c == '-') {
            request = request.query("filter", format!("Meta[\"{}\"] == \"{uid}\"", meta::POD_UID));
        }
        let mut watch = self.consul.watch(request);
        watch.set_wait(REMINDER);
        let (timeout, mut grace, mut reminded) = (self.deadline(), None, self.started);
        let mut obstacle = Some(startup::consul_unreachable(&self.consul.address(), "no answer yet"));
        let mut shown: Option<Finding> = None;
        while let Ok(answer) = timeout_at(grace.unwrap_or(timeout), watch.next()).await {
            obstacle =
                match answer.and_then(|reply| NodeServices::read(&reply)).map(|node| self.pod.progress(&node.services))
                {
                    Ok(Progress::Registered(proxies)) => {
                        self.is_registered.set(true);
                        return Ok(proxies);
                    }
                    Ok(Progress::Blocked(finding)) => Some(finding),
                    Ok(Progress::Waiting) => None,
                    Err(error) => Some(self.explain(&error)),
                };
            if obstacle.is_none() && reminded.elapsed() >= REMINDER {
                reminded = Instant::now();
                tracing::info!(
                    "still waiting, as Moorline's controller has not registered this pod; if it may not, this \
                     pod's Events and the controller's log name the value to set"
                );
            }
            // A Service may be about to be created, and Consul may come back. The rest needs a person.
            let is_final = obstacle
                .as_ref()
                .is_some_and(|finding| !matches!(finding.code, Code::NoService | Code::ConsulUnreachable));
            grace = is_final.then(|| grace.unwrap_or_else(|| Instant::now() + self.grace()));
            if let Some(finding) = obstacle.as_ref().filter(|finding| is_news(finding, shown.as_ref())) {
                self.show(finding);
                let left = grace.unwrap_or(timeout).saturating_duration_since(Instant::now());
                tracing::info!("watching for another {:.0} s, in case this is resolved", left.as_secs_f32());
                shown.clone_from(&obstacle);
            }
        }
        let finding = obstacle.unwrap_or_else(|| self.pod.not_registered(&self.node, self.timeout_seconds.into()));
        if is_news(&finding, shown.as_ref()) {
            self.show(&finding);
        }
        Err(finding)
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

/// With several servers, an outage has another wording at each try.
fn is_news(finding: &Finding, shown: Option<&Finding>) -> bool {
    shown.is_none_or(|shown| shown.code != finding.code || shown != finding && finding.code != Code::ConsulUnreachable)
}
