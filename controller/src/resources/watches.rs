//! Watches each kind twice: its resources in Kubernetes, and its entries in Consul.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use moorline_cluster::{Change, json_changes};
use moorline_consul::config_entries::{ConfigEntries, Stored};
use moorline_model::{
    kubernetes::workload,
    resources::{EntryKey, Kind, Resource},
};
use serde_json::Value;
use tokio::{sync::mpsc, task::JoinSet, time::sleep};

/// A watch pauses this long between two answers, so that a burst of writes costs few lists.
const PACE: Duration = Duration::from_millis(500);
const QUEUE: usize = 256;

pub(super) enum Input {
    Resource(Kind, Box<Change<Resource>>),
    Entries(Kind, BTreeMap<EntryKey, Stored>),
    /// Consul has not answered for this kind.
    NoEntries(Kind),
}

/// The watches end when the set of tasks is dropped.
pub(super) fn start(kubernetes: &kube::Client, entries: &ConfigEntries) -> (mpsc::Receiver<Input>, JoinSet<()>) {
    let (sender, inputs) = mpsc::channel(QUEUE);
    let mut tasks = JoinSet::new();
    for kind in Kind::ALL {
        tasks.spawn(watch_resources(kubernetes.clone(), kind, sender.clone()));
        tasks.spawn(watch_entries(entries.clone(), kind, sender.clone()));
    }
    (inputs, tasks)
}

pub(super) fn read_resource(kind: Kind, object: &Value) -> Resource {
    let mut metadata: moorline_model::kubernetes::Meta = workload::read(object, "/metadata").unwrap_or_default();
    // kubectl keeps a copy of the whole resource in an annotation.
    metadata.annotations.retain(|key, _| moorline_model::contract::keys::has_our_prefix(key));
    Resource::read(kind, metadata, object)
}

async fn watch_resources(kubernetes: kube::Client, kind: Kind, inputs: mpsc::Sender<Input>) {
    let mut changes = json_changes(&kubernetes, kind.api(), "", "");
    while let Some(change) = changes.next().await {
        let change = change.map(|object| read_resource(kind, &object));
        let _ = inputs.send(Input::Resource(kind, change.into())).await;
    }
}

async fn watch_entries(entries: ConfigEntries, kind: Kind, inputs: mpsc::Sender<Input>) {
    let mut watch = entries.watch(kind);
    let mut was_failing = false;
    loop {
        let input = match watch.next().await.and_then(|reply| entries.listed(kind, &reply)) {
            Ok(listed) => Input::Entries(kind, listed),
            Err(error) if error.is_unknown_kind() => {
                let _ = inputs.send(Input::Entries(kind, BTreeMap::new())).await;
                return;
            }
            Err(error) => {
                // The other watches log an outage.
                if !was_failing && !error.is_transient() {
                    tracing::warn!(%error, "cannot list Consul's {} entries; retrying", kind.in_consul());
                }
                Input::NoEntries(kind)
            }
        };
        was_failing = matches!(input, Input::NoEntries(_));
        let _ = inputs.send(input).await;
        sleep(PACE).await;
    }
}
