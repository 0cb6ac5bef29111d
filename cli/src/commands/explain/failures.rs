//! The calls of a workload, and the calls to it, that its sidecars have lately refused or could not deliver.

use moorline_model::{checks::call::failures, config::Config, finding::Finding, kubernetes::Pod};

use super::link::{Link, State};
use crate::live::{self, Cluster, sidecars};

/// More failures than this would bury the verdict.
const MAX_SHOWN: usize = 5;

pub async fn of_pods(cluster: &Cluster, pods: &[Pod], config: &Config) -> (Link, Vec<Finding>) {
    let answers =
        sidecars::traffic_of_all(cluster, pods.iter().filter(|pod| pod.may_have_a_running_sidecar()), config).await;
    let mut recent = Vec::new();
    let mut not_asked = Vec::new();
    let mut audited = 0;
    for (pod, answer) in &answers {
        match answer {
            Ok(traffic) => {
                recent.extend(failures::recent(pod, traffic));
                audited += traffic.calls.iter().filter(|calls| traffic.is_audited && calls.recent.audited > 0).count();
            }
            Err(cause) => not_asked.push((pod, cause)),
        }
    }
    // Those that go on come first, and of the replicas that have the same to say, one is enough.
    recent.sort_by_key(|failure| (failure.state != State::Broken, failure.ends));
    recent.dedup_by_key(|failure| failure.ends);

    let mut lines: Vec<String> = recent.iter().take(MAX_SHOWN).map(|failure| failure.describe()).collect();
    if recent.len() > MAX_SHOWN {
        lines.push(format!("and {} more; moorline graph --live --traffic shows all", recent.len() - MAX_SHOWN));
    }
    if audited > 0 {
        lines.push(
            "in the last 5 minutes audit mode has let in calls that would be denied; moorline graph --live --traffic shows whose".into(),
        );
    }
    if let Some((pod, cause)) = not_asked.first() {
        lines.push(format!(
            "calls may be failing at {} pod(s) that were not asked, such as {}: {cause}",
            not_asked.len(),
            pod.metadata.name
        ));
    }
    if lines.is_empty() {
        return (
            Link::ok(format!("no call has failed in the last 5 minutes, at {} sidecar(s)", answers.len())),
            Vec::new(),
        );
    }

    recent.retain(|failure| failure.state == State::Broken);
    let mut services = Vec::new();
    if !recent.is_empty() {
        services = cluster.list_as(live::SERVICES, None, "").await.unwrap_or_default();
    }
    let findings: Vec<Finding> = recent.iter().take(MAX_SHOWN).map(|failure| failure.finding(&services)).collect();
    let state = if findings.is_empty() { State::Unknown } else { State::Broken };
    (Link { state, text: lines.join("\n") }, findings)
}
