//! The local copy of the intentions toward this service.

use std::time::Duration;

use moorline_consul::{Client, Error};
use moorline_model::{intentions::Policy, spiffe::SpiffeId};
use moorline_process::Backoff;
use tokio::sync::watch;

use crate::proxy::Tasks;

/// The default policy has no index to block on, so it is asked for again this often.
const REFRESH: Duration = Duration::from_secs(25);

/// Returns once the intentions are known. While Consul is away the last copy stands.
pub async fn follow(consul: &Client, service: SpiffeId, tasks: &mut Tasks) -> anyhow::Result<watch::Receiver<Policy>> {
    let (sender, mut policy) = watch::channel(Policy::default());
    let consul = consul.clone();
    tasks.spawn(async move {
        let mut outage: Option<Backoff> = None;
        loop {
            let Err(error) = copy(&consul, &service, &sender, &mut outage).await;
            if outage.is_none() {
                tracing::warn!(%error, "cannot read intentions from Consul; retrying");
            }
            outage.get_or_insert_default().wait().await;
        }
    });
    policy.changed().await?;
    Ok(policy)
}

async fn copy(
    consul: &Client,
    service: &SpiffeId,
    sender: &watch::Sender<Policy>,
    outage: &mut Option<Backoff>,
) -> Result<std::convert::Infallible, Error> {
    let mut changes = consul.watch(consul.intention_changes(&service.service).await?);
    changes.set_wait(REFRESH);
    loop {
        changes.next().await?;
        sender.send_replace(consul.policy(service).await?);
        *outage = None;
    }
}
