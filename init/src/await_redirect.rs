//! Holds a pod back, at each start of its sandbox, until it has the rules of Moorline's CNI plugin.
//!
//! It never gives up. An exit would fail a pod that is not restarted, and would have any other wait out the kubelet's
//! back-off after its rules have come.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    time::Duration,
};

use anyhow::Context;
use moorline_model::{
    annotations::own_cni,
    contract::{
        cni_plugin::Rules,
        injected_pod::{DNS_PORT, env as names},
    },
};
use moorline_process::env;
use tokio::{
    net::UdpSocket,
    time::{sleep, timeout},
};

use crate::redirect_check::arrives_at_the_sidecars_port;

const BETWEEN_TESTS: Duration = Duration::from_millis(200);
/// A redirected datagram never leaves the pod, and is there at once.
const FOR_A_DATAGRAM: Duration = Duration::from_millis(500);

/// Gives the termination message of a pod that may not start.
pub async fn run() -> anyhow::Result<Option<String>> {
    let termination = moorline_process::termination()?;
    moorline_process::start_logging_from_env()?;
    let rules: Rules = env::parsed(names::REDIRECT)?.with_context(|| format!("{} is not set", names::REDIRECT))?;
    let finding = own_cni::no_rules_yet(&env::required(names::NODE_NAME)?);
    let name_server = env::name_server().filter(|server| rules.redirect.redirects_test_query_to(*server));

    let wait = async {
        let mut has_said_why = false;
        while !has_rules(&rules, name_server).await? {
            if !std::mem::replace(&mut has_said_why, true) {
                tracing::warn!(code = finding.code.as_str(), "\n{finding}");
            }
            sleep(BETWEEN_TESTS).await;
        }
        tracing::info!("this pod's traffic is redirected to its sidecar");
        Ok(None)
    };
    tokio::select! {
        outcome = wait => outcome,
        () = termination => Ok(Some(format!("{finding}\n"))),
    }
}

/// The plugin cannot always know the pod's name server, so that rule has a test of its own.
async fn has_rules(rules: &Rules, name_server: Option<IpAddr>) -> anyhow::Result<bool> {
    if !arrives_at_the_sidecars_port(rules.test_address()).await? {
        return Ok(false);
    }
    match name_server {
        Some(name_server) => query_arrives_at_the_sidecars_port(name_server).await,
        None => Ok(true),
    }
}

async fn query_arrives_at_the_sidecars_port(name_server: IpAddr) -> anyhow::Result<bool> {
    let (loopback, any): (IpAddr, IpAddr) = match name_server {
        IpAddr::V4(_) => (Ipv4Addr::LOCALHOST.into(), Ipv4Addr::UNSPECIFIED.into()),
        IpAddr::V6(_) => (Ipv6Addr::LOCALHOST.into(), Ipv6Addr::UNSPECIFIED.into()),
    };
    let sender = UdpSocket::bind((any, 0)).await?;
    // Where the pod has no way to its name server, or is that server, no rule can matter.
    if sender.connect((name_server, 53)).await.is_err() || sender.local_addr()?.ip() == name_server {
        return Ok(true);
    }
    let receiver =
        UdpSocket::bind((loopback, DNS_PORT)).await.with_context(|| format!("cannot listen on port {DNS_PORT}"))?;
    // A name server that does get this empty datagram drops it.
    let has_sent = sender.send(&[]).await.is_ok();
    Ok(has_sent && matches!(timeout(FOR_A_DATAGRAM, receiver.recv(&mut [0])).await, Ok(Ok(_))))
}
