//! Starts the parts of the sidecar in order, and stops them.

use std::{
    convert::Infallible,
    sync::{Arc, LazyLock},
};

use anyhow::{anyhow, bail};
use moorline_consul::{Client, Settings};
use moorline_model::{consul::catalog::Instance, contract::injected_pod::RANGES_FILE};

use crate::{
    admin::{
        hooks,
        lifecycle::{self, Started},
        probes,
        questions::Proxy,
        scrape,
    },
    config::Config,
    discovery::{
        Discovery,
        address_index::AddressIndex,
        destinations::{self, DestinationIndex},
        intentions,
        peers::CallingPeers,
    },
    dns,
    guards::Guards,
    identity,
    inbound::{Inbound, jwt},
    layer_seven::access_log,
    metrics::traffic::TRAFFIC,
    net::{
        connections::{self, Connections},
        heap,
        memory_guard::{GUARD, HTTP_GUARD},
    },
    outbound::{
        self, Outbound,
        listener::{self, Transparent},
        trace::Caller,
    },
    tasks::BackgroundTasks,
};

/// Each of the pod's services has blocking queries for the roots, its intentions and, with old servers, its certificate.
/// The spare connections are for the short requests beside those.
const CONSUL_CONNECTIONS_PER_SERVICE: usize = 3;
const SPARE_CONSUL_CONNECTIONS: usize = 2;

struct App {
    config: Config,
    consul: Client,
    /// The pod's services share this, and the first of them starts it.
    discovery: Option<Discovery>,
    connections: Arc<Connections>,
    tasks: BackgroundTasks,
    /// What the start waits for. This is `None` once every listener is up.
    waiting_for: Option<&'static str>,
}

/// Runs the sidecar until it gets SIGTERM, and then lets open connections finish.
pub async fn run() -> anyhow::Result<()> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let config = Config::from_env()?;
    // Its counts say how long they cover, which is from here on.
    LazyLock::force(&TRAFFIC);
    let max_connections = CONSUL_CONNECTIONS_PER_SERVICE * config.proxies.len() + SPARE_CONSUL_CONNECTIONS;
    let mut app = App {
        config,
        consul: Client::new(Settings { max_connections: Some(max_connections), ..Settings::from_env()? })?,
        discovery: None,
        connections: Connections::new(),
        tasks: BackgroundTasks::new(),
        waiting_for: None,
    };
    app.tasks.spawn(GUARD.run());
    app.tasks.spawn(HTTP_GUARD.run());
    app.tasks.spawn(heap::keep_giving_back());
    let started = app.start_admin_endpoints()?;

    let outcome = tokio::select! {
        Err(error) = app.serve(started) => Err(error),
        () = termination => match app.waiting_for {
            // The kubelet hides what a failed hook has printed, but shows the log of a container that ends with an error.
            Some(step) => Err(anyhow!("the sidecar could not start: it was still waiting for {step}")),
            None => Ok(()),
        },
    };
    app.stop().await;
    outcome
}

impl App {
    /// These need nothing from Consul, so they answer from the start.
    fn start_admin_endpoints(&mut self) -> anyhow::Result<Started> {
        let started = lifecycle::start(&self.config.lifecycle, &mut self.tasks)?;
        scrape::start(&self.config, &mut self.tasks)?;
        probes::start(&self.config, &mut self.tasks)?;
        hooks::start(&self.config, &mut self.tasks)?;
        Ok(started)
    }

    async fn serve(&mut self, started: Started) -> anyhow::Result<Infallible> {
        let mut proxies = Vec::new();
        for proxy in self.config.proxies.clone() {
            proxies.push(self.start_proxy(proxy).await?);
        }
        self.waiting_for = None;
        tracing::info!("listeners are up");
        let _ = started.set(proxies);

        match self.tasks.join_next().await {
            Some(Err(error)) => bail!("a task failed: {error}"),
            _ => bail!("a task ended"),
        }
    }

    /// Opens the listeners of one of the pod's services.
    async fn start_proxy(&mut self, proxy: Instance) -> anyhow::Result<Proxy> {
        let Self { config, consul, discovery, connections, tasks, waiting_for } = self;
        let service = &proxy.proxy.destination_service_name;
        *waiting_for = Some("its certificate from Consul");
        let identity = identity::follow(consul, service, config.leaf_source, tasks).await?;
        let own_id = identity.borrow().id.clone();

        let discovery = match discovery {
            Some(running) => running,
            None => discovery.insert(Discovery::start(config, consul, identity.clone(), tasks)?),
        };
        let mut address_index = None;
        if config.redirect.is_some() {
            let file = moorline_process::env::data_directory().join(RANGES_FILE);
            address_index = Some(AddressIndex::open(discovery.clone(), file, tasks));
        }
        // A stream answers this before the guards, so the first caller meets the right mode.
        let is_audited = discovery.is_audited(&config.stream.pod_uid);
        let peers = CallingPeers::subscribe(discovery, service);
        let guards = Guards::subscribe(discovery, service);

        // The app waits for all of this, so it is read side by side.
        *waiting_for = Some("its intentions, its config entries or its upstreams");
        let read_intentions = intentions::follow(consul, own_id, tasks);
        let upstreams = proxy.proxy.upstreams.iter();
        let read_upstreams = futures::future::join_all(upstreams.map(|one| outbound::preload(discovery, one)));
        let read_addresses = async {
            if let Some(address_index) = &address_index {
                tokio::join!(address_index.await_ranges(), destinations::preload(discovery));
            }
        };
        let (policy, ..) = tokio::join!(read_intentions, guards.await_all(), read_addresses, read_upstreams);
        let policy = intentions::with_audit_mode(policy?, is_audited, tasks);
        let key_sets = jwt::follow(policy.clone(), tasks).await;
        let identity = guards.limit(identity, peers, tasks).await?;

        let outbound = Arc::new(Outbound::new(config, identity.clone(), discovery.clone(), guards.clone()));
        tasks.spawn(outbound.clone().keep_tidy());
        for upstream in &proxy.proxy.upstreams {
            listener::start_for_upstream(upstream, &outbound, connections, tasks)?;
        }
        let mut caller =
            Caller { outbound: outbound.clone(), upstreams: proxy.proxy.upstreams.clone(), transparent: None };
        if let (Some(redirect), Some(address_index)) = (&config.redirect, address_index) {
            let mut resolver = None;
            if let (Some(domain), Some(name_server)) = (&redirect.dns_domain, config.name_server) {
                let resolver = resolver.insert(Arc::new(dns::Resolver::new(discovery, domain, name_server)));
                dns::listen_on_udp(resolver, tasks)?;
            }
            let transparent = Arc::new(Transparent {
                resolver,
                address_index,
                destination_index: DestinationIndex {
                    discovery: discovery.clone(),
                    own_service: service.clone(),
                    own_policy: policy.clone(),
                },
                outbound,
                consul: consul.clone(),
                name_server: config.name_server,
                api_server: config.api_server,
                node: config.node.clone(),
            });
            transparent.start(connections, tasks)?;
            caller.transparent = Some((transparent, redirect.clone()));
        }

        let public_listener = connections::listen_publicly(config.bind_address, proxy.port)?;
        let inbound = Arc::new(Inbound {
            identity,
            policy,
            key_sets,
            guards,
            mode: config.protocol,
            registration: proxy,
            bind_address: config.bind_address,
            redirect: config.redirect.clone(),
            connections: connections.clone(),
        });
        tasks.spawn(inbound.clone().serve(public_listener));
        Ok(Proxy { inbound, caller })
    }

    async fn stop(mut self) {
        self.tasks.shutdown().await;
        tokio::join!(self.consul.log_out(), self.connections.drain(self.config.drain_time));
        access_log::writer::finish().await;
    }
}
