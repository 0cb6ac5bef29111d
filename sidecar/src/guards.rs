//! The config entries that guard a proxy beside its intentions. No listener opens before they are known.

use std::sync::Arc;

use moorline_identity::Current;
use moorline_model::routing::{defaults::Defaults, mesh_entry::MeshEntry};
use tokio::sync::watch;

use crate::{
    discovery::{Discovery, watched::Watched},
    tasks::BackgroundTasks,
};

#[derive(Clone)]
pub struct Guards {
    mesh: Watched<MeshEntry>,
    proxy_defaults: Watched<Defaults>,
    service_defaults: Watched<Defaults>,
}

impl Guards {
    pub fn subscribe(discovery: &Discovery, service: &str) -> Self {
        Self {
            mesh: discovery.mesh_entry(),
            proxy_defaults: discovery.proxy_defaults(),
            service_defaults: discovery.service_defaults(service),
        }
    }

    pub async fn await_all(&self) {
        let Self { mut mesh, mut proxy_defaults, mut service_defaults } = self.clone();
        tokio::join!(mesh.first(), proxy_defaults.first(), service_defaults.first());
    }

    pub fn allow_calls_outside(&self, pod_calls_only_the_mesh: bool) -> bool {
        self.mesh.now().is_some_and(|mesh| mesh.allows_calls_outside(pod_calls_only_the_mesh))
    }

    /// Whether Consul's `MutualTLSMode` for this service is permissive.
    pub fn are_permissive(&self) -> bool {
        match (self.service_defaults.now(), self.proxy_defaults.now()) {
            (Some(of_service), Some(of_all_proxies)) => Defaults::are_permissive(&of_service, &of_all_proxies),
            _ => false,
        }
    }

    /// Gives `identity` within the `mesh` entry's limits on TLS, and follows the changes of both.
    pub async fn limit(&self, mut identity: Current, tasks: &mut BackgroundTasks) -> anyhow::Result<Current> {
        let mut mesh = self.mesh.clone();
        let limits = mesh.first().await.tls.clone();
        let first = identity.borrow_and_update().within(&limits)?;
        let (sender, limited) = watch::channel(Arc::new(first));
        tasks.spawn(async move {
            loop {
                tokio::select! {
                    Ok(()) = identity.changed() => {}
                    () = mesh.changed() => {}
                }
                let limits = mesh.first().await.tls.clone();
                match identity.borrow_and_update().within(&limits) {
                    Ok(next) => sender.send_replace(Arc::new(next)),
                    Err(error) => {
                        // The end of this task ends the sidecar, which must not go on under looser limits.
                        tracing::error!(error = format!("{error:#}"), "cannot apply the mesh entry's TLS limits");
                        return;
                    }
                };
            }
        });
        Ok(limited)
    }
}
