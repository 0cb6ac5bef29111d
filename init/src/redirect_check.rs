//! Tests from inside a pod, at each start of its sandbox, that consul-k8s's CNI plugin has redirected it. The plugin's
//! own mark proves nothing: it may fail to write it, and the mark outlives the sandbox.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use anyhow::{Context, ensure};
use moorline_model::{
    annotations::consul_cni,
    contract::{
        injected_pod::{OUTBOUND_PORT, env as names},
        redirect::Redirect,
    },
    finding::Finding,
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
    let mut addresses = env::pod_addresses()?;
    ensure!(!addresses.is_empty(), "{} is not set", names::POD_IPS);
    // IPv4 comes first, as its failure means that the plugin has done nothing at all.
    addresses.sort_by_key(IpAddr::is_ipv6);

    let Some(finding) = first_fault(&redirect, &addresses, &node).await? else {
        tracing::info!("the CNI plugin has redirected this pod's traffic to its sidecar");
        return Ok(None);
    };
    tracing::error!(code = finding.code.as_str(), "\n{finding}");
    Ok(Some(format!("{finding}\n")))
}

async fn first_fault(redirect: &Redirect, addresses: &[IpAddr], node: &str) -> anyhow::Result<Option<Finding>> {
    for &address in addresses {
        let Some(target) = redirect.address_to_test(address) else {
            // The pod excludes all that could be tried, so the plugin's word has to do. That covers IPv4 alone.
            let is_marked = env::optional(names::REDIRECT_STATUS).as_deref() == Some("complete");
            if address.is_ipv4() && is_marked {
                continue;
            }
            return Ok(Some(consul_cni::excludes_every_test(address)));
        };
        if !arrives_at_the_sidecars_port(target).await? {
            let finding = if address.is_ipv4() {
                consul_cni::not_redirected(node)
            } else {
                consul_cni::ipv6_not_redirected(node)
            };
            return Ok(Some(finding));
        }
    }
    Ok(None)
}

/// The sidecar starts after this container, so its port is free.
pub async fn arrives_at_the_sidecars_port(target: SocketAddr) -> anyhow::Result<bool> {
    let loopback: IpAddr = if target.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
    let own = SocketAddr::new(loopback, OUTBOUND_PORT);
    let listener = TcpListener::bind(own).await.with_context(|| format!("cannot listen on {own}"))?;
    let both_ends = async { tokio::try_join!(TcpStream::connect(target), listener.accept()) };
    Ok(matches!(timeout(PATIENCE, both_ends).await, Ok(Ok(_))))
}
