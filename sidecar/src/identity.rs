//! This service's certificate and the mesh's roots, kept current as one pair of TLS configurations.

mod certificate;
mod leaf;
pub(crate) mod tls;

use std::sync::Arc;

use moorline_consul::{Client, connect::Roots};
use moorline_model::{config::LeafSource, consul::servers::Servers};
pub use tls::{Identity, unchecked_connector};
use tokio::sync::watch;

use crate::{metrics::METRICS, tasks::BackgroundTasks};

pub type Current = watch::Receiver<Arc<Identity>>;

/// Returns once there is a certificate.
pub async fn follow(
    consul: &Client,
    service: &str,
    source: LeafSource,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<Current> {
    let mut roots_watch = consul.watch(Roots::request());
    let read = |reply: &moorline_consul::Reply| reply.json::<Roots>();
    // Asked side by side to save a round trip. A failure to learn the servers is met again, and logged, just below.
    let (first, _) = tokio::join!(roots_watch.next_good("the mesh's roots", read), consul.servers());
    let servers = await_servers(consul).await;
    let (roots_sender, mut roots) = watch::channel(first);
    tasks.spawn(async move {
        loop {
            let new = roots_watch.next_good("the mesh's roots", read).await;
            roots_sender.send_if_modified(|old| std::mem::replace(old, new) != *old);
        }
    });

    let (leaf_sender, mut leaf) = watch::channel(None);
    let (consul, service) = (consul.clone(), service.to_owned());
    // Never by falling back: a blocked gRPC port must not move the key to the server.
    if source.signs_over_grpc(&servers) {
        tasks.spawn(leaf::sign_own_keys(consul, service, roots.clone(), leaf_sender));
    } else {
        tasks.spawn(leaf::fetch_from_server(consul, service, leaf_sender));
    }

    let mut next = async move || loop {
        tokio::select! {
            changed = roots.changed() => changed?,
            changed = leaf.changed() => changed?,
        }
        let Some(leaf) = leaf.borrow_and_update().clone() else { continue };
        match Identity::new(&roots.borrow_and_update(), &leaf) {
            Ok(identity) => {
                tracing::info!(identity = %identity.id, "loaded the certificate and the roots");
                METRICS.certificate_expires(&identity.id.service, identity.expires);
                return anyhow::Ok(Arc::new(identity));
            }
            Err(error) => {
                tracing::error!(error = format!("{error:#}"), "cannot use the certificate or the roots from Consul")
            }
        }
    };
    let (sender, current) = watch::channel(next().await?);
    tasks.spawn(async move {
        while let Ok(identity) = next().await {
            sender.send_replace(identity);
        }
    });
    Ok(current)
}

async fn await_servers(consul: &Client) -> Arc<Servers> {
    let mut retry = consul.retry();
    loop {
        match consul.servers().await {
            Ok(servers) => return servers,
            Err(error) => {
                if !retry.is_failing() {
                    tracing::warn!(%error, "cannot learn the version of Consul's servers; retrying");
                }
                retry.after(&error).await;
            }
        }
    }
}
