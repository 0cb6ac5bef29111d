//! The config entries that guard a proxy beside its intentions. No listener opens before they are known.

use std::{sync::Arc, time::Duration};

use moorline_identity::Current;
use moorline_model::consul::expose::ExposedPath;
use moorline_model::routing::{
    access_log::AccessLog,
    defaults::{Defaults, Extension},
    mesh_entry::MeshEntry,
    protocol::Protocol,
    route::Timeouts,
    upstream_config::UpstreamSettings,
};
use tokio::sync::watch;

use crate::{
    discovery::{Discovery, Keep, peers::CallingPeers, watched::Watched},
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
            service_defaults: discovery.service_defaults(service, Keep::Always),
        }
    }

    pub async fn await_all(&self) {
        let Self { mut mesh, mut proxy_defaults, mut service_defaults } = self.clone();
        tokio::join!(mesh.first(), proxy_defaults.first(), service_defaults.first());
    }

    pub fn allow_calls_outside(&self, pod_calls_only_the_mesh: bool) -> bool {
        self.mesh.now().is_some_and(|mesh| mesh.allows_calls_outside(pod_calls_only_the_mesh))
    }

    pub fn mesh(&self) -> Arc<MeshEntry> {
        self.mesh.now().unwrap_or_default()
    }

    fn of_service(&self) -> Arc<Defaults> {
        self.service_defaults.now().unwrap_or_default()
    }

    fn of_all_proxies(&self) -> Arc<Defaults> {
        self.proxy_defaults.now().unwrap_or_default()
    }

    /// Whether Consul's `MutualTLSMode` for this service is permissive.
    pub fn are_permissive(&self) -> bool {
        Defaults::are_permissive(&self.of_service(), &self.of_all_proxies())
    }

    pub fn own_protocol(&self) -> Protocol {
        self.of_service().protocol().unwrap_or_else(|| self.default_protocol())
    }

    /// The protocol of a service whose `service-defaults` name none.
    pub fn default_protocol(&self) -> Protocol {
        self.of_all_proxies().protocol().unwrap_or_default()
    }

    /// The paths that are served without mTLS.
    pub fn exposed_paths(&self) -> Vec<ExposedPath> {
        Defaults::exposed_paths(&self.of_service(), &self.of_all_proxies()).to_vec()
    }

    /// Returns when the service's own entry, or that of all proxies, has changed.
    pub async fn defaults_changed(&mut self) {
        tokio::select! {
            () = self.service_defaults.changed() => {}
            () = self.proxy_defaults.changed() => {}
        }
    }

    pub fn access_log(&self) -> Option<Arc<AccessLog>> {
        self.of_all_proxies().access_log.clone()
    }

    /// Zero is no limit.
    pub fn max_inbound_connections(&self) -> usize {
        self.of_service().max_inbound_connections
    }

    pub fn local_timeouts(&self) -> Timeouts {
        Defaults::local_timeouts(&self.of_service(), &self.of_all_proxies())
    }

    pub fn local_connect_timeout(&self) -> Option<Duration> {
        Defaults::local_connect_timeout(&self.of_service(), &self.of_all_proxies())
    }

    pub fn upstream(&self, name: &str, peer: &str) -> UpstreamSettings {
        Defaults::upstream(&self.of_service(), &self.of_all_proxies(), name, peer)
    }

    /// The error says why no caller may be let in.
    pub fn admit_inbound(&self) -> Result<(), String> {
        self.refuse_for_extension(|extension| !extension.is_outbound())
    }

    /// The error says why the app may call no service.
    pub fn admit_outbound(&self) -> Result<(), String> {
        self.refuse_for_extension(Extension::is_outbound)
    }

    fn refuse_for_extension(&self, applies: fn(&Extension) -> bool) -> Result<(), String> {
        for defaults in [self.of_service(), self.of_all_proxies()] {
            if let Some(Extension { name, .. }) = defaults.guarding_extensions().find(|extension| applies(extension)) {
                return Err(format!("[needs-dataplane] the extension {name:?} guards it, which only Envoy can run"));
            }
        }
        Ok(())
    }

    /// Gives `identity` within the `mesh` entry's limits on TLS and open to `peers`, and follows the changes of all.
    pub async fn limit(
        &self,
        mut identity: Current,
        mut peers: CallingPeers,
        tasks: &mut BackgroundTasks,
    ) -> anyhow::Result<Current> {
        let mut mesh = self.mesh.clone();
        let limits = mesh.first().await.tls.clone();
        let mut trusted = peers.now();
        let first = identity.borrow_and_update().within(&limits, trusted.clone())?;
        let (sender, limited) = watch::channel(Arc::new(first));
        tasks.spawn(async move {
            loop {
                tokio::select! {
                    Ok(()) = identity.changed() => {}
                    () = mesh.changed() => {}
                    // Most exports are of other services, and a new identity ends every resumable session.
                    () = peers.changed() => if peers.now() == trusted { continue },
                }
                trusted = peers.now();
                let limits = mesh.first().await.tls.clone();
                match identity.borrow_and_update().within(&limits, trusted.clone()) {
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
