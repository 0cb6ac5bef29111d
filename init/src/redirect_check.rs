//! Tests from inside a pod, at each start of its sandbox, that consul-k8s's CNI plugin has redirected it. The plugin's
//! own mark proves nothing: it may fail to write it, and the mark outlives the sandbox.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, ensure};
use moorline_model::{
    cni_plugin,
    handoff::{OUTBOUND_PORT, env as names},
    redirect::Redirect,
};
use moorline_process::env;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};

/// The connection never leaves the pod, so only a rule that drops it can take any time.
const PATIENCE: Duration = Duration::from_secs(5);

/// Gives the termination message of a pod that may not start.
pub async fn run() -> anyhow::Result<Option<String>> {
    moorline_process::start_logging_from_env()?;
    let redirect: Redirect = env::json(names::REDIRECT)?.with_context(|| format!("{} is not set", names::REDIRECT))?;
    let node = env::required(names::NODE_NAME)?;
    let addresses = env::pod_addresses()?;
    ensure!(!addresses.is_empty(), "{} is not set", names::POD_IPS);

    let mut open = Vec::new();
    for &address in &addresses {
        let is_redirected = match redirect.address_to_test(address) {
            Some(target) => arrives_at_the_sidecars_port(target).await?,
            // The pod excludes all that could be tried, so the plugin's word has to do. That covers IPv4 alone.
            None => address.is_ipv4() && env::optional(names::REDIRECT_STATUS).as_deref() == Some("complete"),
        };
        if !is_redirected {
            open.push(address);
        }
    }
    if open.is_empty() {
        tracing::info!("the CNI plugin has redirected this pod's traffic to its sidecar");
        return Ok(None);
    }
    let finding = if open.iter().all(IpAddr::is_ipv6) {
        cni_plugin::ipv6_not_redirected(&node)
    } else {
        cni_plugin::not_redirected(&node)
    };
    tracing::error!(code = finding.code.as_str(), "\n{finding}");
    Ok(Some(format!("{finding}\n")))
}

/// The sidecar starts after this container, so its port is free.
async fn arrives_at_the_sidecars_port(target: SocketAddr) -> anyhow::Result<bool> {
    let loopback: IpAddr = if target.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let own = SocketAddr::new(loopback, OUTBOUND_PORT);
    let listener = TcpListener::bind(own).await.with_context(|| format!("cannot listen on {own}"))?;
    let both_ends = async { tokio::try_join!(TcpStream::connect(target), listener.accept()) };
    Ok(matches!(timeout(PATIENCE, both_ends).await, Ok(Ok(_))))
}
