//! How consul-k8s's own controller of these resources shows itself. While it runs, ours writes nothing.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use serde_json::Value;

use crate::{
    finding::{Code, Finding},
    text::json::items,
};

pub const LEASE: &str = "consul-controller-lock";
/// Before consul-k8s 1.0 the controller had a Deployment of its own.
pub const POD_SELECTOR: &str = "chart=consul-helm,component in (connect-injector,controller)";

/// No two machines' clocks are taken to differ by more.
const MAX_CLOCK_SKEW: SignedDuration = SignedDuration::from_mins(2);
const USUAL_LEASE_SECONDS: u32 = 15;

/// For how long their Lease counts as held, if it does not change from `now` on.
pub fn lease_lasts(lease: &Value, now: Timestamp) -> Duration {
    let spec = &lease["spec"];
    if spec["holderIdentity"].as_str().is_none_or(str::is_empty) {
        return Duration::ZERO;
    }
    let seconds = spec["leaseDurationSeconds"].as_u64().and_then(|seconds| u32::try_from(seconds).ok());
    let duration = Duration::from_secs(seconds.unwrap_or(USUAL_LEASE_SECONDS).into());
    // Their Lease stays for ever after the hand-over, and must not hold up each new leader of ours.
    let renewed = spec["renewTime"].as_str().and_then(|time| time.parse::<Timestamp>().ok());
    let is_long_over = renewed.is_some_and(|renewed| {
        now.duration_since(renewed).as_secs() > MAX_CLOCK_SKEW.as_secs() + duration.as_secs() as i64
    });
    if is_long_over { Duration::ZERO } else { duration }
}

/// The namespaces to which a MutatingWebhookConfiguration of theirs sends its reviews.
pub fn namespaces_of_webhooks(configuration: &Value) -> Vec<&str> {
    let mut namespaces = Vec::new();
    for webhook in items(&configuration["webhooks"]) {
        if webhook["name"].as_str().is_some_and(|name| name.ends_with(".consul.hashicorp.com")) {
            namespaces.extend(webhook["clientConfig"]["service"]["namespace"].as_str());
        }
    }
    namespaces
}

/// `sign` is their pod or their Lease.
pub fn is_running(sign: &str) -> Finding {
    let message = format!(
        "consul-k8s's controller still runs, as {sign} shows, so Moorline writes no config entry and no resource\n\
         two controllers would undo each other's writes"
    );
    Finding::new(Code::HandOver, message, "see the next step with:\n  moorline check --live")
}
