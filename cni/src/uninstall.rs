//! Tells an uninstall from an upgrade, a drain or a reboot, in all of which this pod is told to stop.

use std::time::Duration;

use futures::StreamExt;
use moorline_cluster::{Change, Name, json_changes_in};
use moorline_model::kubernetes::{Namespace, workload::Kind};
use tokio::{sync::watch, task::JoinSet, time::timeout};

/// The watch tells of a deletion before the kubelet acts on it, unless it is just being renewed.
const FOR_THE_WATCH: Duration = Duration::from_secs(1);
const FOR_THE_API_SERVER: Duration = Duration::from_secs(3);

/// Helm deletes our account along with the DaemonSet, so only a watch that is open already can tell of that.
pub(crate) struct DaemonSetWatch {
    kubernetes: kube::Client,
    namespace: String,
    is_deleted: watch::Receiver<bool>,
    _task: JoinSet<()>,
}

impl DaemonSetWatch {
    pub fn start(kubernetes: &kube::Client, Name { namespace, name }: &Name) -> Self {
        let by_name = format!("metadata.name={name}");
        let mut changes = json_changes_in(kubernetes, Kind::DaemonSet.api(), Some(namespace), &by_name, "");
        let (sender, is_deleted) = watch::channel(false);
        let mut task = JoinSet::new();
        task.spawn(async move {
            while let Some(change) = changes.next().await {
                sender.send_replace(match change {
                    Change::Put(daemon_set) => daemon_set["metadata"]["deletionTimestamp"].is_string(),
                    Change::Gone(_) => true,
                    Change::Listed(uids) => uids.is_empty() || *sender.borrow(),
                });
            }
        });
        Self { kubernetes: kubernetes.clone(), namespace: namespace.clone(), is_deleted, _task: task }
    }

    /// In doubt the plugin stays, as it works without this pod.
    pub async fn is_uninstalled(&mut self) -> bool {
        if matches!(timeout(FOR_THE_WATCH, self.is_deleted.wait_for(|is_deleted| *is_deleted)).await, Ok(Ok(_))) {
            return true;
        }
        // A namespace's pods are deleted before all else in it.
        let read = moorline_cluster::get::<Namespace>(&self.kubernetes, None, &self.namespace);
        matches!(timeout(FOR_THE_API_SERVER, read).await, Ok(Ok(Some(found))) if found.metadata.deletion_timestamp.is_some())
    }
}
