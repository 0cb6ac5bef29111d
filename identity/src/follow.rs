//! Joins the roots and the certificate, each of which changes on its own.

use std::{sync::Arc, time::SystemTime};

use moorline_consul::{
    Client,
    connect::{Leaf, Roots},
};
use moorline_model::{config::LeafSource, consul::servers::Servers};
use rustls::pki_types::CertificateDer;
use tokio::{sync::watch, task::JoinSet, time::timeout};

use crate::{certificate::Facts, leaf::Renewal, tls::TlsIdentity};

pub type Current = watch::Receiver<Arc<TlsIdentity>>;

/// Returns once there is a certificate. It is renewed for as long as `tasks` run.
pub async fn follow(
    consul: &Client,
    service: &str,
    source: LeafSource,
    tasks: &mut JoinSet<()>,
) -> anyhow::Result<Current> {
    let mut roots_watch = consul.watch(Roots::request());
    let read = |reply: &moorline_consul::Reply| reply.json::<Roots>();
    // Asking side by side saves a round trip. A failure to learn the servers is met again, and logged, just below.
    let (first, _) = tokio::join!(roots_watch.next_good("the mesh's roots", read), consul.servers());
    let servers = await_servers(consul).await;
    let (roots_sender, roots) = watch::channel(first);
    tasks.spawn(async move {
        loop {
            let new = roots_watch.next_good("the mesh's roots", read).await;
            if *roots_sender.borrow() != new {
                roots_sender.send_replace(new);
            }
        }
    });

    let (leaf_sender, leaf) = watch::channel(None);
    let renewal =
        Renewal { consul: consul.clone(), service: service.into(), wall_clock: SystemTime::now, sender: leaf_sender };
    // There is no falling back from one way to the other, as a blocked gRPC port must not move the key to the server.
    if source.signs_over_grpc(&servers) {
        tasks.spawn(renewal.sign_own_keys(roots.clone()));
    } else {
        tasks.spawn(renewal.fetch_from_server());
    }

    let mut parts = Parts { roots, leaf };
    let (sender, current) = watch::channel(parts.next_identity().await?);
    tasks.spawn(async move {
        while let Ok(identity) = parts.next_identity().await {
            sender.send_replace(identity);
        }
    });
    Ok(current)
}

/// Returns once a peer's chain has expired, or its root has been dropped. A connection that lasts for days needs this.
pub async fn until_distrusted(mut current: Current, chain: Vec<CertificateDer<'static>>) {
    let Ok(facts) = Facts::of(&chain) else { return };
    let time_left = facts.not_after.duration_since(SystemTime::now()).unwrap_or_default();
    let _ = timeout(time_left, current.wait_for(|identity| !identity.trusts(&chain))).await;
}

/// What an identity is made of. Each changes on its own.
struct Parts {
    roots: watch::Receiver<Roots>,
    leaf: watch::Receiver<Option<Leaf>>,
}

impl Parts {
    /// Waits for a change after which the two can be used together.
    async fn next_identity(&mut self) -> anyhow::Result<Arc<TlsIdentity>> {
        loop {
            tokio::select! {
                changed = self.roots.changed() => changed?,
                changed = self.leaf.changed() => changed?,
            }
            let Some(leaf) = self.leaf.borrow_and_update().clone() else { continue };
            match TlsIdentity::new(&self.roots.borrow_and_update(), &leaf) {
                Ok(identity) => {
                    tracing::info!(identity = %identity.id, "loaded the certificate and the roots");
                    return Ok(Arc::new(identity));
                }
                Err(error) => {
                    tracing::error!(
                        error = format!("{error:#}"),
                        "cannot use the certificate or the roots from Consul"
                    );
                }
            }
        }
    }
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
