//! The DaemonSet's loop, and what it does when it is told to stop.

use std::{
    collections::BTreeSet,
    fs::{self, File, TryLockError},
    path::Path,
    time::Duration,
};

use anyhow::Context;
use futures::StreamExt;
use moorline_cluster::{Name, json_changes};
use moorline_model::{contract::keys, kubernetes::workload::Kind};
use tokio::time::{MissedTickBehavior, interval, sleep};

use crate::{
    installation::{Installation, State},
    pods::Pods,
    repair,
    uninstall::DaemonSetWatch,
};

/// A round reads a few small files, and looks for processes only while a pod waits.
const PERIOD: Duration = Duration::from_millis(500);
/// A runtime has read its changed configuration by then, and the calls that it began with the old one have ended.
const FOR_THE_RUNTIME: Duration = Duration::from_secs(5);
/// This is in the pod's own volume. It is empty while the plugin is installed, and otherwise says why it is not.
const STATUS_FILE: &str = "/run/moorline/status";

pub struct Options {
    pub installation: Installation,
    pub node: String,
    /// The DaemonSet that this pod is of.
    pub daemon_set: Name,
}

pub async fn run(Options { mut installation, node, daemon_set }: Options) -> anyhow::Result<()> {
    let mut termination = Box::pin(moorline_process::termination()?);
    let _lock = tokio::select! {
        lock = lock(installation.net_dir()) => lock?,
        () = &mut termination => return Ok(()),
    };
    let kubernetes = kube::Client::try_default().await.context("cannot find the API server")?;
    let mut daemon_set = DaemonSetWatch::start(&kubernetes, &daemon_set);
    let ours = format!("{}=moorline", keys::MANAGED_BY);
    let mut changes = json_changes(&kubernetes, Kind::Pod.api(), &format!("spec.nodeName={node}"), &ours);
    let mut pods = Pods::new(installation.rules_folder(), moorline_process::env::name_server());
    let mut rounds = interval(PERIOD);
    rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut logged = BTreeSet::new();
    loop {
        tokio::select! {
            _ = rounds.tick() => {
                let problems = round(&mut installation, &pods);
                for problem in problems.difference(&logged) {
                    tracing::warn!("{problem}");
                }
                logged = problems;
            }
            Some(change) = changes.next() => {
                if let Err(error) = pods.apply(change) {
                    tracing::warn!("{error:#}");
                }
            }
            () = &mut termination => break,
        }
    }

    if !daemon_set.is_uninstalled().await {
        tracing::info!("stopping; the plugin stays, and works without this pod");
        return Ok(());
    }
    installation.remove_from_configuration()?;
    sleep(FOR_THE_RUNTIME).await;
    // Another installer may have written back what it had read before.
    installation.remove_from_configuration()?;
    match installation.remove_files(repair::processes_named("crio").next().is_some())? {
        None => tracing::info!("removed the plugin from this node"),
        Some(reason) => tracing::info!("removed the plugin from this node, but for its binary, as {reason}"),
    }
    Ok(())
}

/// The DaemonSet's readiness probe. Its error becomes an Event of the pod.
pub fn check_ready() -> anyhow::Result<()> {
    let status = fs::read_to_string(STATUS_FILE).context("the plugin is not installed yet")?;
    if status.is_empty() { Ok(()) } else { Err(anyhow::Error::msg(status)) }
}

/// Gives what is wrong, so that a lasting problem is logged once.
fn round(installation: &mut Installation, pods: &Pods) -> BTreeSet<String> {
    let mut problems = BTreeSet::new();
    let mut status = String::new();
    match installation.ensure() {
        Ok(State::Installed) => {}
        Ok(State::NotChained(reason)) => {
            problems
                .insert(format!("{reason}, and cannot take the plugin; each meshed pod gets its rules from this pod"));
        }
        Err(error) => {
            status = format!("{error:#}; until that is mended, each meshed pod gets its rules from this pod");
            problems.insert(status.clone());
        }
    }
    // Outside the DaemonSet there is no such volume, and no probe.
    if !fs::read_to_string(STATUS_FILE).is_ok_and(|shown| shown == status) {
        let _ = fs::write(STATUS_FILE, status);
    }
    for (pod, outcome) in repair::repair_waiting(&pods.by_uid) {
        match outcome {
            Ok(()) => tracing::info!(pod = pod.path, "wrote the rules of a pod that the plugin had missed"),
            Err(error) => drop(problems.insert(format!("cannot write the rules of {}: {error:#}", pod.path))),
        }
    }
    problems
}

/// A pod that is removing the plugin and one that is installing it must not run at once.
async fn lock(net_dir: &Path) -> anyhow::Result<File> {
    let folder = File::open(net_dir).with_context(|| format!("cannot open {}", net_dir.display()))?;
    let mut has_said_why = false;
    loop {
        match folder.try_lock() {
            Ok(()) => return Ok(folder),
            Err(TryLockError::WouldBlock) if has_said_why => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting until the earlier pod on this node has ended");
                has_said_why = true;
            }
            Err(TryLockError::Error(error)) => return Err(error).context("cannot lock the node's configuration"),
        }
        sleep(PERIOD).await;
    }
}
