//! Tells of the pods that wait for the CNI plugin's rules. Neither they nor an absent DaemonSet can write an Event.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use moorline_cluster::{Change, json_changes};
use moorline_model::{
    annotations::own_cni,
    contract::keys,
    kubernetes::{
        Meta,
        workload::{self, Kind},
    },
};
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::{api_server::events, planner::Subject};

/// A DaemonSet that runs has written a pod's rules by then.
const PATIENCE: Duration = Duration::from_secs(5);
const TICK: Duration = Duration::from_secs(1);

struct Waiting {
    pod: Subject,
    node: String,
    /// This is `None` once it has been reported.
    report_at: Option<Instant>,
}

pub(crate) async fn report(kubernetes: kube::Client) {
    let ours = format!("{}=moorline", keys::MANAGED_BY);
    let mut changes = json_changes(&kubernetes, Kind::Pod.api(), "status.phase=Pending", &ours);
    let mut waiting: HashMap<String, Waiting> = HashMap::new();
    loop {
        if let Ok(Some(change)) = timeout(TICK, changes.next()).await {
            apply(&mut waiting, change);
        }
        for Waiting { pod, node, report_at } in waiting.values_mut() {
            if report_at.take_if(|at| *at <= Instant::now()).is_some() {
                events::report(&kubernetes, "v1", pod, &own_cni::no_rules_yet(node)).await;
            }
        }
    }
}

fn apply(waiting: &mut HashMap<String, Waiting>, change: Change<Value>) {
    let metadata = |pod: &Value| workload::read::<Meta>(pod, "/metadata").unwrap_or_default();
    match change {
        Change::Put(pod) if own_cni::is_waiting(&pod) => {
            let subject = Subject::of("Pod", &metadata(&pod));
            let node = pod["spec"]["nodeName"].as_str().unwrap_or_default().into();
            let report_at = Some(Instant::now() + PATIENCE);
            waiting.entry(subject.uid.clone()).or_insert(Waiting { pod: subject, node, report_at });
        }
        Change::Put(pod) | Change::Gone(pod) => drop(waiting.remove(&metadata(&pod).uid)),
        Change::Listed(uids) => waiting.retain(|uid, _| uids.contains(uid)),
    }
}
