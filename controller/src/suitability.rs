//! Says in the log, from a replica's start on, which port, right or version of Consul's does not suit the chart's values.

use std::time::Duration;

use moorline_consul::{Client, Error, Unsuited};
use moorline_model::{
    checks::mismatch::{self, Right, Sidecar, TokenSource},
    config::{Acls, Config},
    consul::catalog::ClusterId,
    finding::Finding,
    registration::startup,
};
use tokio::time::sleep;

/// This is soon enough to confirm a fix while someone still reads the log.
const WHILE_UNSUITED: Duration = Duration::from_secs(5);
/// Servers are reconfigured and policies edited while we run.
const WHILE_SUITED: Duration = Duration::from_secs(10 * 60);

/// Never returns. Each finding is logged once, until it has been mended.
pub async fn watch_suitability(consul: Client, config: Config, cluster: ClusterId) {
    let mut logged: Option<Vec<String>> = None;
    loop {
        let findings = findings(&consul, &config, &cluster).await;
        // The cause that follows the first line can differ with each server that is tried.
        let headlines: Vec<String> = findings.iter().map(|finding| finding.headline().to_owned()).collect();
        if findings.is_empty() && logged.as_ref() != Some(&headlines) {
            let servers = consul.servers().await.unwrap_or_default();
            tracing::info!("{} suits this installation", servers.describe());
        }
        for (finding, headline) in findings.iter().zip(&headlines) {
            if !logged.as_ref().is_some_and(|logged| logged.contains(headline)) {
                tracing::error!(code = finding.code.as_str(), "{}", finding.one_line());
            }
        }
        logged = Some(headlines);
        sleep(if findings.is_empty() { WHILE_SUITED } else { WHILE_UNSUITED }).await;
    }
}

async fn findings(consul: &Client, config: &Config, cluster: &ClusterId) -> Vec<Finding> {
    let mut findings = Vec::new();
    let node = cluster.node_name("any");
    let acls = &config.consul.acls;
    let mut rights = Right::of_controller(&node, acls.enabled);
    if config.custom_resources.enabled
        && let Ok(servers) = consul.servers().await
    {
        rights.extend(Right::for_custom_resources(&servers));
    }
    match consul.lacking(&rights).await {
        Ok(lacking) if lacking.is_empty() => {}
        Ok(lacking) => findings.push(mismatch::controller_lacks(&lacking, consul.token_source())),
        // Every other question would fail in the same way.
        Err(error) => return vec![explain(consul, error.into())],
    }
    if config.connect_inject.enabled {
        let sidecar = Sidecar::of_kind(config.connect_inject.sidecar, config, false);
        if let Err(unsuited) = consul.check_for(&sidecar, None).await {
            findings.push(explain(consul, unsuited));
        }
        // A controller that logs in, or has no token, has by now met whatever the pods would.
        if consul.token_source() == TokenSource::Secret
            && let Err(unsuited) = check_the_pods_access(consul, acls, &node).await
        {
            findings.push(explain(consul, unsuited));
        }
    }
    // In an outage every question fails alike.
    findings.dedup_by(|later, earlier| later.headline() == earlier.headline());
    findings
}

async fn check_the_pods_access(consul: &Client, acls: &Acls, node: &str) -> Result<(), Unsuited> {
    if acls.enabled {
        Ok(consul.check_auth_method(&acls.auth_method).await?)
    } else {
        consul.check_anonymous(node).await
    }
}

fn explain(consul: &Client, unsuited: Unsuited) -> Finding {
    let error: Error = match unsuited {
        Unsuited::Mismatch(finding) => return finding,
        Unsuited::Unknown(error) => error,
    };
    if error.is_refused_login() || error.is_unknown_token() {
        mismatch::controller_is_refused(consul.token_source(), &error.to_string())
    } else {
        startup::consul_unreachable(&consul.address(), &error.to_string())
    }
}
