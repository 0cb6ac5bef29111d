//! The sidecar's settings. The webhook passes them as variables, and connect-init leaves the registrations in a file.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, anyhow};
use moorline_model::{
    config::LeafSource,
    consul::catalog::{ClusterId, Instance},
    contract::{
        hook::Hooks,
        injected_pod::{self, env as names},
        probe::Probe,
        redirect::Redirect,
        scrape::Scrape,
    },
    routing::protocol::ProtocolMode,
    text::value,
};
use moorline_process::env;

pub struct Config {
    /// The pod's proxy registrations. A multi-port pod has several.
    pub proxies: Vec<Instance>,
    /// Without it the sidecar cannot tell this cluster's pods from those of other clusters on the same Consul.
    pub cluster: Option<ClusterId>,
    pub leaf_source: LeafSource,
    pub stream: StreamSettings,
    /// This is `None` for a pod without transparent proxy.
    pub redirect: Option<Redirect>,
    pub protocol: ProtocolMode,
    pub prefers_own_zone: bool,
    /// The address of the public listeners, for sidecars that share one network. `None` is every address.
    pub bind_address: Option<IpAddr>,
    pub pod_address: IpAddr,
    /// The name of the pod's node.
    pub node: String,
    /// The pod's first name server.
    pub name_server: Option<IpAddr>,
    /// The cluster IP and port of the API server's Service.
    pub api_server: Option<SocketAddr>,
    pub probes: Vec<Probe>,
    pub hooks: Option<Hooks>,
    pub scrape: Option<Scrape>,
    pub lifecycle: Lifecycle,
    /// How long open connections may go on after SIGTERM.
    pub drain_time: Duration,
}

#[derive(Clone)]
pub struct StreamSettings {
    /// Each is a host with a port, and they are tried in this order.
    pub addresses: Vec<String>,
    pub pod_uid: String,
}

/// Where the sidecar answers whether it has started.
#[derive(Clone)]
pub struct Lifecycle {
    pub port: u16,
    pub startup_path: String,
    pub shutdown_path: String,
}

impl Config {
    pub fn from_env() -> anyhow::Result<Self> {
        let proxies = read_proxies()?;
        let redirect: Option<Redirect> = env::json(names::REDIRECT)?;
        // A redirected pod cannot do without the cluster's id, by which it finds the address book.
        let cluster = if redirect.is_some() { Some(env::cluster()?) } else { env::cluster().ok() };
        let stream = StreamSettings {
            addresses: value::list(&env::optional(names::DISCOVERY).unwrap_or_default()).map(String::from).collect(),
            pod_uid: env::optional(names::POD_UID).unwrap_or_default(),
        };
        let drain_seconds = env::parsed(names::DRAIN)?.unwrap_or(injected_pod::DRAIN_SECONDS);
        Ok(Self {
            proxies,
            cluster,
            leaf_source: read_leaf_source()?,
            stream,
            redirect,
            protocol: read_protocol()?,
            prefers_own_zone: env::parsed(names::PREFER_OWN_ZONE)?.unwrap_or(false),
            bind_address: env::parsed(names::BIND_ADDRESS)?,
            pod_address: env::parsed(names::POD_IP)?.unwrap_or(Ipv4Addr::LOCALHOST.into()),
            node: env::optional(names::NODE_NAME).unwrap_or_default(),
            name_server: env::name_server(),
            api_server: read_api_server(),
            probes: env::json(names::PROBES)?.unwrap_or_default(),
            hooks: env::json(names::HOOKS)?,
            scrape: env::json(names::METRICS)?,
            lifecycle: Lifecycle::from_env()?,
            drain_time: Duration::from_secs(drain_seconds.into()),
        })
    }
}

impl Lifecycle {
    pub fn from_env() -> anyhow::Result<Self> {
        Ok(Self {
            port: env::parsed(names::LIFECYCLE_PORT)?.unwrap_or(injected_pod::LIFECYCLE_PORT),
            startup_path: env::optional(names::STARTUP_PATH).unwrap_or_else(|| injected_pod::STARTUP_PATH.into()),
            shutdown_path: env::optional(names::SHUTDOWN_PATH).unwrap_or_else(|| injected_pod::SHUTDOWN_PATH.into()),
        })
    }
}

fn read_proxies() -> anyhow::Result<Vec<Instance>> {
    let path = env::data_directory().join(injected_pod::PROXIES_FILE);
    let json =
        std::fs::read(&path).with_context(|| format!("cannot read {}, which connect-init writes", path.display()))?;
    serde_json::from_slice(&json).with_context(|| format!("cannot understand {}", path.display()))
}

/// The kubelet gives every container these two variables.
fn read_api_server() -> Option<SocketAddr> {
    let address = env::optional("KUBERNETES_SERVICE_HOST")?.parse().ok()?;
    Some(SocketAddr::new(address, env::optional("KUBERNETES_SERVICE_PORT")?.parse().ok()?))
}

fn read_protocol() -> anyhow::Result<ProtocolMode> {
    let Some(text) = env::optional(names::PROTOCOL) else {
        return Ok(ProtocolMode::default());
    };
    ProtocolMode::parse(&text).map_err(|expected| anyhow!("{}: expected {expected}", names::PROTOCOL))
}

fn read_leaf_source() -> anyhow::Result<LeafSource> {
    let Some(text) = env::optional(names::LEAF_SOURCE) else {
        return Ok(LeafSource::default());
    };
    serde_json::from_value(text.into()).map_err(|error| anyhow!("{}: {error}", names::LEAF_SOURCE))
}
