//! Tells of a finding in the log, and in an Event on the object that it is about.

use std::hash::{DefaultHasher, Hash, Hasher};

use k8s_openapi::{api::core::v1::Event, apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use kube::{Api, Client, api::PostParams};
use moorline_model::{finding::Finding, text::quoting::truncate};
use serde_json::json;

use super::{log_failure, try_write};
use crate::planner::Subject;

/// Kubernetes allows an Event's note no more.
const MAX_EVENT_MESSAGE: usize = 1024;
/// An Event's name may have 253 bytes, and ends in a digest.
const MAX_NAME_STEM: usize = 200;

/// `api_version` is that of `subject`.
pub(crate) async fn report(kubernetes: &Client, api_version: &str, subject: &Subject, finding: &Finding) {
    let object = format!("{} {}/{}", subject.kind, subject.namespace, subject.name);
    tracing::warn!(object, "{}", finding.one_line());
    log_failure("record an Event", create(kubernetes, api_version, subject, finding).await);
}

async fn create(kubernetes: &Client, api_version: &str, subject: &Subject, finding: &Finding) -> anyhow::Result<bool> {
    let message = finding.one_line();
    // The same news gets the same name, so that a new leader does not repeat it.
    let mut hasher = DefaultHasher::new();
    (&subject.uid, &message).hash(&mut hasher);
    let name =
        format!("{}.{:016x}", truncate(&subject.name, MAX_NAME_STEM).trim_end_matches(['-', '.']), hasher.finish());
    let now = Time(Timestamp::now());
    let event: Event = serde_json::from_value(json!({
        "metadata": {"name": name},
        "involvedObject": {"apiVersion": api_version, "kind": subject.kind, "namespace": subject.namespace,
            "name": subject.name, "uid": subject.uid},
        "type": "Warning",
        "reason": finding.code.reason(),
        "message": truncate(&message, MAX_EVENT_MESSAGE),
        "source": {"component": "moorline"},
        "firstTimestamp": now,
        "lastTimestamp": now,
        "count": 1,
    }))?;
    let events = Api::<Event>::namespaced(kubernetes.clone(), &subject.namespace);
    try_write(events.create(&PostParams::default(), &event)).await
}
