//! The local copy of the intentions toward this service.

use std::time::Duration;

use moorline_consul::{Client, Error, Retry};
use moorline_model::{consul::spiffe::SpiffeId, routing::intentions::Policy};
use tokio::sync::watch;

use super::watched::Watched;
use crate::tasks::BackgroundTasks;

/// The default policy has no index to block on, so it is asked for again this often.
const REFRESH: Duration = Duration::from_secs(25);

/// Returns once the intentions are known. While Consul is away the last copy stands.
pub async fn follow(
    consul: &Client,
    service: SpiffeId,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<watch::Receiver<Policy>> {
    let (sender, mut policy) = watch::channel(Policy::default());
    let consul = consul.clone();
    tasks.spawn(async move {
        let mut retry = consul.retry();
        loop {
            let Err(error) = copy(&consul, &service, &sender, &mut retry).await;
            if !retry.is_failing() {
                tracing::warn!(%error, "cannot read intentions from Consul; retrying");
            }
            retry.after(&error).await;
        }
    });
    policy.changed().await?;
    Ok(policy)
}

/// Gives `intentions` in the mode that the replicas name. Until one has answered, they are enforced.
pub fn with_audit_mode(
    mut intentions: watch::Receiver<Policy>,
    mut audit: Watched<bool>,
    tasks: &mut BackgroundTasks,
) -> watch::Receiver<Policy> {
    let is_on = |audit: &Watched<bool>| audit.now().is_some_and(|is_audited| *is_audited);
    let first = Policy { is_audited: is_on(&audit), ..intentions.borrow_and_update().clone() };
    let (sender, policy) = watch::channel(first);
    tasks.spawn(async move {
        let mut was_audited = false;
        loop {
            let is_audited = sender.borrow().is_audited;
            match (was_audited, is_audited) {
                (false, true) => tracing::warn!("audit mode is on: calls that only default deny refuses are let in"),
                (true, false) => tracing::info!("audit mode is off"),
                _ => {}
            }
            was_audited = is_audited;
            tokio::select! {
                Ok(()) = intentions.changed() => {}
                // Each new stream repeats the answer.
                () = audit.changed() => if is_on(&audit) == is_audited { continue },
            }
            sender.send_replace(Policy { is_audited: is_on(&audit), ..intentions.borrow_and_update().clone() });
        }
    });
    policy
}

async fn copy(
    consul: &Client,
    service: &SpiffeId,
    sender: &watch::Sender<Policy>,
    retry: &mut Retry,
) -> Result<std::convert::Infallible, Error> {
    let mut changes = consul.watch(consul.intention_changes(&service.service).await?);
    changes.set_wait(REFRESH);
    loop {
        changes.next().await?;
        let policy = consul.policy(service).await?;
        if policy.uncheckable() != sender.borrow().uncheckable() {
            for cause in policy.uncheckable() {
                tracing::error!("[needs-dataplane] a permission denies all requests that reach it, as {cause}");
            }
        }
        sender.send_replace(policy);
        retry.note_success();
    }
}
