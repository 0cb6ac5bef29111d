//! Starts the parts of a replica, and stops them on SIGTERM.

use std::{
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, bail};
use moorline_certs::{Keeper, Serving};
use moorline_cluster::Cache;
use moorline_consul::Credentials;
use moorline_controller::{Controller, Lease, create_missing_definitions, watch_suitability};
use moorline_discovery::Discovery;
use moorline_model::{
    config::{Config, cluster_dns::ClusterDns},
    consul::catalog::{self, ClusterId},
    contract::injected_pod::DISCOVERY_PORT,
};
use moorline_process::{Backoff, calls, env};
use moorline_webhook::{Admission, Injector};
use prometheus_client::registry::Registry;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::{installation, options::Options, status};

/// Consul drops a client's connections past 200, and still counts one for a moment after we have closed it. So these add
/// up to 160. Each part has its own, so that no part's load can starve another.
const CONNECTIONS_FOR_WRITES: usize = 40;
const CONNECTIONS_FOR_WATCHES: usize = 80;
const CONNECTIONS_FOR_DISCOVERY: usize = 40;
const IDLE_TIME: Duration = Duration::from_secs(30);
/// One thread keeps admission quick while the other plans. More would only cost memory on a large node.
const THREADS: usize = 2;

/// Returns once the replica has been told to stop, has answered its last review, and has given up the Lease.
pub fn run(config: Config, options: Options) -> anyhow::Result<()> {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(THREADS).enable_all().build()?;
    runtime.block_on(serve(config, options))
}

async fn serve(mut config: Config, options: Options) -> anyhow::Result<()> {
    let mut termination = Box::pin(moorline_process::termination()?);
    moorline_process::start_logging(&config.log_level, config.log_json)?;
    if let Ok(resolv_conf) = std::fs::read_to_string("/etc/resolv.conf") {
        config.dns.of_cluster = ClusterDns::read(&resolv_conf);
    }
    let kubernetes = kube::Client::try_default().await.context("cannot find the API server")?;
    let cluster = tokio::select! {
        cluster = await_cluster_id(&kubernetes, &config) => cluster?,
        () = &mut termination => return Ok(()),
    };
    let consul = consul_client(&mut config, &cluster)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %cluster, consul = consul.address(), "starting");

    config.installed_in(&options.namespace);
    // This comes before the replica can be ready, so that resources can be applied as soon as Helm has waited for it.
    if config.custom_resources.enabled {
        create_missing_definitions(&kubernetes).await;
    }

    let mut registry = Registry::with_prefix("moorline");
    calls::register(&mut registry);
    let webhook_metrics = moorline_webhook::Metrics::register(&mut registry);
    let controller_metrics = moorline_controller::Metrics::register(&mut registry);
    let discovery_metrics = moorline_discovery::Metrics::register(&mut registry);

    let stopping = CancellationToken::new();
    let discovery_listener = listen_for_sidecars(options.discovery_port).await?;
    let stream_address = options.stream_address(discovery_listener.local_addr()?.port());
    let discovery_status = Arc::new(moorline_discovery::Status::default());
    let discovery = Discovery {
        config: config.clone(),
        cluster: cluster.clone(),
        consul: consul.with_own_connections(CONNECTIONS_FOR_DISCOVERY, IDLE_TIME)?,
        listener: discovery_listener.into_std()?,
        metrics: discovery_metrics,
        status: discovery_status.clone(),
    };

    let cache = Cache::new(kubernetes.clone());
    let certificate = Arc::new(Serving::default());
    let injector = Injector { config: config.clone(), cluster: Some(cluster.clone()) };
    let admission = Admission::new(injector, cache.clone(), stream_address, webhook_metrics);
    let webhook_listener = listen(options.webhook_port).await?;
    let webhook = moorline_webhook::serve(webhook_listener, certificate.tls_config()?, admission, stopping.clone());

    // None of these tasks ever ends by itself, so the end of one ends the replica.
    let mut background = JoinSet::new();
    let status_listener = listen(options.status_port).await?;
    let status_routes =
        status::routes(registry, cache.clone(), certificate.clone(), discovery_status, stopping.clone());
    background.spawn(async { drop(axum::serve(status_listener, status_routes).await) });
    background.spawn(cache.follow(config.clone()));
    background.spawn(watch_suitability(consul.clone(), config.clone(), cluster.clone()));
    background.spawn(Keeper::new(kubernetes.clone(), options.certificate_names(&config), certificate).run());

    let lease = Lease::new(kubernetes.clone(), &options.namespace, options.name.clone(), lease_holder());
    let controller = Controller {
        kubernetes,
        consul: consul.clone(),
        consul_for_watches: consul.with_own_connections(CONNECTIONS_FOR_WATCHES, IDLE_TIME)?,
        config,
        cluster,
        name: options.name,
        namespace: options.namespace,
        metrics: controller_metrics,
    };
    let run_webhook = async { anyhow::Ok(tokio::spawn(webhook).await?) };
    let run_controller = async { anyhow::Ok(tokio::spawn(controller.run(lease, stopping.clone())).await?) };
    let run_clients_of_consul = async {
        tokio::try_join!(run_controller, discovery.run(stopping.clone()))?;
        consul.log_out().await;
        Ok(())
    };
    let stop_on_signal = async {
        termination.await;
        tracing::info!("stopping");
        stopping.cancel();
        Ok(())
    };
    let run_until_stopped = async { tokio::try_join!(run_webhook, run_clients_of_consul, stop_on_signal) };
    tokio::select! {
        outcome = run_until_stopped => outcome?,
        ended = background.join_next() => bail!("a task ended that must keep running: {ended:?}"),
    };
    Ok(())
}

/// Waits out an outage of the API server. A bad id in the values is an error at once.
async fn await_cluster_id(kubernetes: &kube::Client, config: &Config) -> anyhow::Result<ClusterId> {
    let mut backoff = Backoff::default();
    loop {
        match installation::cluster_id(kubernetes, config).await {
            Err(error) if config.cluster_id.is_empty() => {
                tracing::warn!(error = format!("{error:#}"), "cannot read the cluster's id; retrying");
                backoff.wait().await;
            }
            outcome => return outcome,
        }
    }
}

fn consul_client(config: &mut Config, cluster: &ClusterId) -> anyhow::Result<moorline_consul::Client> {
    let mut settings = installation::consul_settings(config)?;
    // By this mark a later leader finds the token of a replica that ended without logging out.
    if let Credentials::Login { meta, .. } = &mut settings.credentials {
        meta.insert(catalog::meta::CLUSTER.into(), cluster.to_string());
    }
    settings.max_connections = Some(CONNECTIONS_FOR_WRITES);
    moorline_consul::Client::new(settings)
}

/// The name tells a person which pod leads, and the UID tells that pod from an earlier one of its name.
fn lease_holder() -> String {
    let name = env::optional("POD_NAME").or(env::optional("HOSTNAME")).unwrap_or_default();
    let uid = env::optional("POD_UID").unwrap_or_else(|| std::process::id().to_string());
    format!("{name}_{uid}")
}

/// Several replicas may run on one machine, with command lines that name no port for the stream.
async fn listen_for_sidecars(port: Option<u16>) -> anyhow::Result<TcpListener> {
    let usual = listen(port.unwrap_or(DISCOVERY_PORT)).await;
    if usual.is_ok() || port.is_some() {
        return usual;
    }
    let listener = listen(0).await?;
    tracing::info!(
        port = listener.local_addr()?.port(),
        "port {DISCOVERY_PORT} is taken; serving the stream on another"
    );
    Ok(listener)
}

/// Listens on every address, with IPv6 where the kernel has it.
async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    let addresses: [SocketAddr; 2] = [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
    TcpListener::bind(&addresses[..]).await.with_context(|| format!("cannot listen on port {port}"))
}
