//! Starts the parts of the proxy in order, and stops them.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, anyhow, bail};
use moorline_consul::{Client, Settings};
use moorline_model::{
    catalog::Instance,
    config::LeafSource,
    handoff::{self, env as names},
};
use moorline_process::env;
use tokio::task::JoinSet;

use crate::{
    connections::{self, Connections},
    discovery, identity,
    inbound::Inbound,
    lifecycle,
    outbound::{self, Outbound},
    policy, scrape,
};

/// The app has ended when a native sidecar is told to stop, so only its last bytes are under way.
const DRAIN: Duration = Duration::from_secs(5);
/// An upstream that Consul cannot answer for, such as one in a lost datacenter, must not keep the app from starting.
const FIRST_DISCOVERY: Duration = Duration::from_secs(2);

/// The tasks that must run as long as the proxy does.
pub type Tasks = JoinSet<()>;

pub async fn run() -> anyhow::Result<()> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let path = env::data_directory().join(handoff::PROXIES_FILE);
    let text =
        std::fs::read(&path).with_context(|| format!("cannot read {}, which connect-init writes", path.display()))?;
    let proxies: Vec<Instance> =
        serde_json::from_slice(&text).with_context(|| format!("cannot understand {}", path.display()))?;
    let consul = Client::new(Settings::from_env()?)?;
    let (connections, mut tasks) = (Connections::new(), Tasks::new());
    let started = lifecycle::start(&mut tasks)?;
    scrape::start(&mut tasks)?;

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
    tokio::join!(consul.log_out(), connections.drain(DRAIN));
    outcome
}

async fn start(
    proxy: &Instance,
    consul: &Client,
    connections: &Arc<Connections>,
    tasks: &mut Tasks,
) -> anyhow::Result<()> {
    let service = &proxy.proxy.destination_service_name;
    let source = env::optional(names::LEAF_SOURCE).map(|text| serde_json::from_value::<LeafSource>(text.into()));
    let source = source.transpose().map_err(|error| anyhow!("{}: {error}", names::LEAF_SOURCE))?.unwrap_or_default();
    let identity = identity::follow(consul, service, source, tasks).await?;
    let own = identity.borrow().id.clone();

    let mut upstreams = Vec::new();
    for upstream in &proxy.proxy.upstreams {
        let address = upstream.listen_address();
        let listener =
            connections::listen(address).with_context(|| format!("upstream {}", upstream.destination_name))?;
        let instances = discovery::follow(consul, upstream, tasks);
        upstreams.push(instances.clone());
        let outbound = Outbound::new(&upstream.destination_name, identity.clone(), instances);
        tasks.spawn(outbound::serve(listener, outbound, connections.clone()));
    }
    let discovered = futures::future::join_all(upstreams.iter_mut().map(discovery::first_answer));
    let (policy, _) =
        tokio::join!(policy::follow(consul, own, tasks), tokio::time::timeout(FIRST_DISCOVERY, discovered));

    let listener = connections::listen_publicly(proxy.port)?;
    let inbound = Inbound { identity, policy: policy?, proxy: proxy.proxy.clone(), connections: connections.clone() };
    tasks.spawn(inbound.serve(listener));
    Ok(())
}
