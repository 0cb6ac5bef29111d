//! Starts the parts of the sidecar in order, and stops them.

use std::{convert::Infallible, sync::Arc};

use anyhow::bail;
use moorline_consul::{Client, Settings};
use moorline_model::consul::catalog::Instance;
use tokio_util::sync::CancellationToken;

use crate::{
    admin::{lifecycle, probes, scrape},
    config::Config,
    discovery::{Discovery, address_index::AddressIndex, intentions},
    dns, identity,
    inbound::Inbound,
    net::connections::{self, Connections},
    outbound::{
        Outbound,
        listener::{self, Transparent},
    },
    tasks::BackgroundTasks,
};

struct App {
    config: Config,
    consul: Client,
    connections: Arc<Connections>,
    tasks: BackgroundTasks,
}

/// Runs the sidecar until it gets SIGTERM, and then lets open connections finish.
pub async fn run() -> anyhow::Result<()> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let mut app = App {
        config: Config::from_env()?,
        consul: Client::new(Settings::from_env()?)?,
        connections: Connections::new(),
        tasks: BackgroundTasks::new(),
    };
    let started = app.start_admin_endpoints()?;

    let outcome = tokio::select! {
        Err(error) = app.serve(started) => Err(error),
        () = termination => Ok(()),
    };
    app.stop().await;
    outcome
}

impl App {
    /// These need nothing from Consul, so they answer from the start. The token is to be cancelled once every other
    /// listener is up.
    fn start_admin_endpoints(&mut self) -> anyhow::Result<CancellationToken> {
        let started = lifecycle::start(&self.config.lifecycle, &mut self.tasks)?;
        scrape::start(&self.config, &mut self.tasks)?;
        probes::start(&self.config, &mut self.tasks)?;
        Ok(started)
    }

    async fn serve(&mut self, started: CancellationToken) -> anyhow::Result<Infallible> {
        for proxy in self.config.proxies.clone() {
            self.start_proxy(proxy).await?;
        }
        tracing::info!("listeners are up");
        started.cancel();

        match self.tasks.join_next().await {
            Some(Err(error)) => bail!("a task failed: {error}"),
            _ => bail!("a task ended"),
        }
    }

    /// Opens the listeners of one of the pod's services.
    async fn start_proxy(&mut self, proxy: Instance) -> anyhow::Result<()> {
        let Self { config, consul, connections, tasks } = self;
        let service = &proxy.proxy.destination_service_name;
        let identity = identity::follow(consul, service, config.leaf_source, tasks).await?;
        let own_id = identity.borrow().id.clone();

        let discovery = Discovery::new(consul.clone(), config.cluster.clone(), own_id.datacenter.clone());
        let outbound = Arc::new(Outbound::new(identity.clone(), discovery, &proxy.proxy.upstreams, tasks));
        for upstream in &proxy.proxy.upstreams {
            listener::start_for_upstream(upstream, &outbound, connections, tasks)?;
        }

        // The app waits for all of this, so it is read side by side.
        let read_intentions = intentions::follow(consul, own_id, tasks);
        let read_upstreams = futures::future::join_all(proxy.proxy.upstreams.iter().map(|one| outbound.preload(one)));
        let read_address_index = async {
            let transparent_proxy = config.transparent_proxy.as_ref()?;
            Some(AddressIndex::open(consul.clone(), transparent_proxy.cluster.clone()).await)
        };
        let (policy, address_index, _) = tokio::join!(read_intentions, read_address_index, read_upstreams);

        let redirect = config.transparent_proxy.as_ref().map(|transparent_proxy| transparent_proxy.redirect.clone());
        if let (Some(redirect), Some(address_index)) = (&redirect, address_index) {
            let transparent = Transparent {
                address_index,
                outbound,
                consul: consul.clone(),
                name_server: config.name_server,
                mesh_destinations_only: redirect.mesh_destinations_only,
            };
            transparent.start(connections, tasks)?;
            if let (Some(domain), Some(name_server)) = (&redirect.dns_domain, config.name_server) {
                dns::start(consul, domain, name_server, tasks)?;
            }
        }

        let public_listener = connections::listen_publicly(config.bind_address, proxy.port)?;
        let inbound =
            Inbound { identity, policy: policy?, registration: proxy, redirect, connections: connections.clone() };
        tasks.spawn(inbound.serve(public_listener));
        Ok(())
    }

    async fn stop(mut self) {
        self.tasks.shutdown().await;
        tokio::join!(self.consul.log_out(), self.connections.drain(self.config.drain_time));
    }
}
