//! Starts the parts of the proxy in order, and stops them.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use moorline_consul::{Client, Settings};
use moorline_model::{
    config::LeafSource,
    consul::catalog::Instance,
    contract::{
        injected_pod::{self, env as names},
        redirect::Redirect,
    },
};
use moorline_process::env;

use crate::{
    admin::{lifecycle, probes, scrape},
    discovery::{Discovery, address_index::AddressIndex, intentions},
    dns, identity,
    inbound::Inbound,
    net::connections::{self, Connections},
    outbound::{Outbound, transparent::Transparent, upstream},
    tasks::BackgroundTasks,
};

pub async fn run() -> anyhow::Result<()> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let path = env::data_directory().join(injected_pod::PROXIES_FILE);
    let text =
        std::fs::read(&path).with_context(|| format!("cannot read {}, which connect-init writes", path.display()))?;
    let proxies: Vec<Instance> =
        serde_json::from_slice(&text).with_context(|| format!("cannot understand {}", path.display()))?;
    let consul = Client::new(Settings::from_env()?)?;
    let (connections, mut tasks) = (Connections::new(), BackgroundTasks::new());
    let drain = env::parsed(names::DRAIN)?.unwrap_or(injected_pod::DRAIN_SECONDS);
    let started = lifecycle::start(&mut tasks)?;
    scrape::start(&mut tasks)?;
    probes::start(&mut tasks)?;

    let serve = async {
        for proxy in &proxies {
            start(proxy, &consul, &connections, &mut tasks).await?;
        }
        tracing::info!("listeners are up");
        started.cancel();
        match tasks.join_next().await {
            Some(Err(error)) => bail!("a task failed: {error}"),
            _ => bail!("a task ended"),
        }
    };
    let outcome = tokio::select! {
        outcome = serve => outcome,
        () = termination => Ok(()),
    };
    tasks.shutdown().await;
    tokio::join!(consul.log_out(), connections.drain(Duration::from_secs(drain.into())));
    outcome
}

async fn start(
    proxy: &Instance,
    consul: &Client,
    connections: &Arc<Connections>,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<()> {
    let service = &proxy.proxy.destination_service_name;
    let source = env::optional(names::LEAF_SOURCE).map(|text| serde_json::from_value::<LeafSource>(text.into()));
    let source = source.transpose().map_err(|error| anyhow!("{}: {error}", names::LEAF_SOURCE))?.unwrap_or_default();
    let identity = identity::follow(consul, service, source, tasks).await?;
    let own = identity.borrow().id.clone();

    let discovery = Discovery::new(consul.clone(), env::cluster().ok(), own.datacenter.clone());
    let outbound = Arc::new(Outbound { identity: identity.clone(), discovery });
    let upstreams =
        proxy.proxy.upstreams.iter().map(|upstream| upstream::start(upstream, &outbound, connections, tasks));
    let discovered = futures::future::join_all(upstreams.collect::<anyhow::Result<Vec<_>>>()?);
    let redirect: Option<Redirect> = env::json(names::REDIRECT)?;
    let address_index = async {
        anyhow::Ok(if redirect.is_some() {
            Some(AddressIndex::open(consul.clone(), env::cluster()?).await)
        } else {
            None
        })
    };
    let (policy, address_index, _) = tokio::join!(intentions::follow(consul, own, tasks), address_index, discovered);
    if let Some((address_index, redirect)) = address_index?.zip(redirect.as_ref()) {
        let mesh_destinations_only = redirect.mesh_destinations_only;
        Transparent { address_index, outbound, consul: consul.clone(), mesh_destinations_only }
            .start(connections, tasks)?;
        redirect.dns_domain.as_ref().map(|domain| dns::start(consul, domain, tasks)).transpose()?;
    }

    let listener = connections::listen_publicly(proxy.port)?;
    let (registration, connections) = (proxy.clone(), connections.clone());
    tasks.spawn(Inbound { identity, policy: policy?, registration, redirect, connections }.serve(listener));
    Ok(())
}
