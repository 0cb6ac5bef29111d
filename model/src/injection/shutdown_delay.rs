//! The `preStop` hook that keeps a stopping pod serving until its callers have seen it turn critical. Nothing else in
//! Kubernetes delays a container's SIGTERM.

use crate::{annotations::settings::Rollout, kubernetes::Pod};

/// This is Kubernetes' default for `terminationGracePeriodSeconds`.
pub const DEFAULT_GRACE_SECONDS: i64 = 30;

pub struct ShutdownDelay {
    pub seconds: i64,
    /// The indexes of the containers that get the hook. Those without a port get it too, so that a helper such as a
    /// database's proxy does not stop before the app.
    pub containers: Vec<usize>,
}

impl ShutdownDelay {
    /// Gives `None` where no container gets the hook. `is_called` says whether the pod has a port in Consul.
    pub fn of(pod: &Pod, rollout: Rollout, is_called: bool) -> Option<Self> {
        // The delay comes out of the grace period, and the app keeps at least half of that.
        let seconds = i64::from(rollout.shutdown_delay_seconds).min(grace_seconds(pod) / 2);

        // Where no container declares a port, there is no telling which of them serves.
        let any_may_serve = is_called && pod.spec.containers.iter().all(|container| container.ports.is_empty());
        let mut needs_a_delay = false;
        let mut containers = Vec::new();
        for (index, container) in pod.spec.containers.iter().enumerate() {
            if !container.has_pre_stop_hook() {
                needs_a_delay |= any_may_serve || !container.ports.is_empty();
                containers.push(index);
            }
        }
        if seconds > 0 && needs_a_delay { Some(Self { seconds, containers }) } else { None }
    }
}

pub fn grace_seconds(pod: &Pod) -> i64 {
    pod.details().termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS)
}
