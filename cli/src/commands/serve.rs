//! `moorline serve`: the webhook and the controller, in one process.

use std::{
    net::{Ipv4Addr, Ipv6Addr},
    path::PathBuf,
    sync::Arc,
};

use anyhow::{Context, bail};
use axum::{
    Router,
    http::{StatusCode, header},
    routing::get,
};
use moorline_certs::{Keeper, Names, Serving};
use moorline_cluster::Cache;
use moorline_consul::Credentials;
use moorline_controller::{Controller, Lease, watch_suitability};
use moorline_model::{
    config::{Config, cluster_dns::ClusterDns},
    consul::catalog::ClusterId,
};
use moorline_process::{Backoff, calls, env};
use moorline_webhook::{Admission, Injector};
use prometheus_client::{metrics::gauge::Gauge, registry::Registry};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::sync::CancellationToken;

use crate::values;

/// Consul drops a client's connections past 200, and still counts one for a moment after we have closed it.
const MAX_CONSUL_CONNECTIONS: usize = 160;

#[derive(clap::Args)]
#[command(
    after_help = "Consul is set by CONSUL_HTTP_ADDR and the other CONSUL_* variables, else by consul.address in the \
     values."
)]
pub struct Args {
    /// The chart's values, as YAML or JSON
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// The name of the webhook's Service and of the Lease; the CA's Secret is NAME-ca
    #[arg(long, default_value = "moorline")]
    name: String,
    /// Where those are
    #[arg(long, env = "POD_NAMESPACE", default_value = "default")]
    namespace: String,
    /// A further name or address for the serving certificate
    #[arg(long, value_name = "HOST")]
    host: Vec<String>,
    /// For admission reviews, over HTTPS
    #[arg(long, default_value_t = 8443)]
    port: u16,
    /// For /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    status_port: u16,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let mut termination = Box::pin(moorline_process::termination()?);
    let mut config = values::load(args.values.as_slice())?;
    moorline_process::start_logging(&config.log_level, config.log_json)?;
    config.dns.of_cluster = std::fs::read_to_string("/etc/resolv.conf").ok().and_then(|text| ClusterDns::read(&text));
    let kubernetes = kube::Client::try_default().await.context("cannot find the API server")?;
    let cluster = tokio::select! {
        cluster = cluster_id(&kubernetes, &config) => cluster?,
        () = &mut termination => return Ok(()),
    };
    let mut settings = values::consul_settings(&mut config)?;
    if let Credentials::Login { meta, .. } = &mut settings.credentials {
        meta.insert(moorline_model::consul::catalog::meta::CLUSTER.into(), cluster.to_string());
    }
    settings.max_connections = Some(MAX_CONSUL_CONNECTIONS);
    let consul = moorline_consul::Client::new(settings)?;
    tracing::info!(version = env!("CARGO_PKG_VERSION"), %cluster, consul = consul.address(), "starting");

    let (mut registry, leaving) = (Registry::with_prefix("moorline"), CancellationToken::new());
    calls::register(&mut registry);
    let (cache, serving) = (Cache::new(kubernetes.clone()), Arc::new(Serving::default()));
    let injector = Injector { config: config.clone(), cluster: Some(cluster.clone()) };
    let admission = Admission::new(injector, cache.clone(), moorline_webhook::Metrics::register(&mut registry));
    let webhook = moorline_webhook::serve(listen(args.port).await?, serving.tls_config()?, admission, leaving.clone());
    let metrics = moorline_controller::Metrics::register(&mut registry);
    let holder = env::optional("POD_UID").unwrap_or_else(|| std::process::id().to_string());
    let holder = format!("{}_{holder}", env::optional("POD_NAME").or(env::optional("HOSTNAME")).unwrap_or_default());
    let lease = Lease::new(kubernetes.clone(), &args.namespace, args.name.clone(), holder);

    let mut background = JoinSet::new();
    let status = status_routes(registry, cache.clone(), serving.clone(), leaving.clone());
    let status_listener = listen(args.status_port).await?;
    background.spawn(async { drop(axum::serve(status_listener, status).await) });
    background.spawn(cache.follow(config.clone()));
    background.spawn(watch_suitability(consul.clone(), config.clone(), cluster.clone()));
    background.spawn(Keeper::new(kubernetes.clone(), args.certificate_names(&config), serving).run());

    let controller =
        Controller { kubernetes, consul: consul.clone(), config, cluster, namespace: args.namespace.clone(), metrics };
    let stop = async {
        termination.await;
        tracing::info!("stopping");
        leaving.cancel();
        Ok(())
    };
    let controller = async {
        tokio::spawn(controller.run(lease, leaving.clone())).await?;
        consul.log_out().await;
        Ok(())
    };
    tokio::select! {
        outcome = async { tokio::try_join!(tokio::spawn(webhook), controller, stop) } => Ok(outcome.map(drop)?),
        ended = background.join_next() => bail!("a task ended that must keep running: {ended:?}"),
    }
}

impl Args {
    fn certificate_names(&self, config: &Config) -> Names {
        let Self { name, namespace, .. } = self;
        let hosts = [format!("{name}.{namespace}.svc")].into_iter().chain(self.host.clone()).collect();
        let provided = &config.webhook.tls.secret_name;
        Names {
            is_provided: !provided.is_empty(),
            namespace: namespace.clone(),
            secret: if provided.is_empty() { format!("{name}-ca") } else { provided.clone() },
            configuration: format!("{name}-{namespace}"),
            hosts,
        }
    }
}

async fn cluster_id(kubernetes: &kube::Client, config: &Config) -> anyhow::Result<ClusterId> {
    let mut backoff = Backoff::default();
    loop {
        match values::cluster_id(kubernetes, config).await {
            Err(error) if config.cluster_id.is_empty() => {
                tracing::warn!(error = format!("{error:#}"), "cannot read the cluster's id; retrying")
            }
            outcome => return outcome,
        }
        backoff.wait().await;
    }
}

async fn listen(port: u16) -> anyhow::Result<TcpListener> {
    let everywhere = [(Ipv6Addr::UNSPECIFIED, port).into(), std::net::SocketAddr::from((Ipv4Addr::UNSPECIFIED, port))];
    TcpListener::bind(&everywhere[..]).await.with_context(|| format!("cannot listen on port {port}"))
}

/// Readiness depends on neither Consul nor leadership: admission needs neither.
fn status_routes(mut registry: Registry, cache: Cache, serving: Arc<Serving>, leaving: CancellationToken) -> Router {
    let expiry = Gauge::<i64>::default();
    registry.register(
        "webhook_certificate_expiry_timestamp_seconds",
        "When the serving certificate expires",
        expiry.clone(),
    );
    let (registry, certificate) = (Arc::new(registry), serving.clone());
    let metrics = async move || {
        expiry.set(certificate.expires().unwrap_or(0));
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        ([(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")], text)
    };
    let readiness = async move || match (leaving.is_cancelled(), serving.expires(), cache.is_complete()) {
        (true, ..) => (StatusCode::SERVICE_UNAVAILABLE, "stopping"),
        (_, None, _) => (StatusCode::SERVICE_UNAVAILABLE, "no certificate yet"),
        (.., false) => (StatusCode::SERVICE_UNAVAILABLE, "Services and namespaces are not listed yet"),
        _ => (StatusCode::OK, "ready"),
    };
    Router::new().route("/healthz", get("alive")).route("/readyz", get(readiness)).route("/metrics", get(metrics))
}
