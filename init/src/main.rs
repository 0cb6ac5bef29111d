//! connect-init: holds a pod back until Consul lists exactly one service for it. `connect-init wait` holds it back
//! for its dependencies. `check-redirect` tests the rules of consul-k8s's CNI plugin, and `await-redirect` those of ours,
//! which is this binary too.

mod await_redirect;
mod dependencies;
mod plugin;
mod redirect_check;
mod suitability;
mod wait;

use std::{fs, net::IpAddr, os::unix::fs::PermissionsExt, path::Path, process::ExitCode};

use anyhow::Context;
use moorline_consul::{Client, Settings};
use moorline_model::{
    checks::mismatch::{self, Sidecar},
    consul::catalog::Instance,
    contract::{
        cni_plugin::{self, Rules},
        injected_pod::{self, env as names},
        keys,
    },
    text::quoting::truncate,
};
use moorline_netfilter::rules;
use moorline_process::env;
use wait::Wait;

/// The kubelet keeps no more of a container's termination message.
const MAX_TERMINATION_MESSAGE: usize = 4096;

fn main() -> ExitCode {
    let is_the_plugin = std::env::args_os().next().is_some_and(|path| Path::new(&path).ends_with(cni_plugin::NAME));
    if is_the_plugin { plugin::run() } else { in_a_pod() }
}

#[tokio::main(flavor = "current_thread")]
async fn in_a_pod() -> ExitCode {
    let outcome = match std::env::args_os().nth(1) {
        None => run().await,
        Some(argument) if argument == "wait" => dependencies::run().await,
        Some(argument) if argument == "check-redirect" => redirect_check::run().await,
        Some(argument) if argument == cni_plugin::AWAIT_ARGUMENT => await_redirect::run().await,
        Some(argument) => {
            println!(
                "connect-init {}: takes its settings from the variables that Moorline's webhook sets",
                env!("CARGO_PKG_VERSION")
            );
            return ExitCode::from(if argument == "--version" || argument == "--help" { 0 } else { 2 });
        }
    };
    let message = match outcome {
        Ok(None) => return ExitCode::SUCCESS,
        Ok(Some(message)) => message,
        Err(error) => {
            let message = format!("error: {error:#}");
            eprintln!("{message}");
            message
        }
    };
    let path = env::optional(names::TERMINATION_LOG).unwrap_or_else(|| "/dev/termination-log".into());
    // The kubelet makes the file. Without it, the end of the log serves.
    if Path::new(&path).exists() {
        let _ = fs::write(path, truncate(&message, MAX_TERMINATION_MESSAGE));
    }
    ExitCode::FAILURE
}

/// Gives the termination message of a pod that may not start.
async fn run() -> anyhow::Result<Option<String>> {
    let termination = moorline_process::termination()?;
    let logs_json = moorline_process::start_logging_from_env()?;
    let node = env::cluster()?.node_name(&env::required(names::NODE_NAME)?);
    let wait = Wait {
        consul: Client::new(Settings::from_env()?)?,
        pod: env::own_pod()?,
        node,
        timeout_seconds: env::parsed(names::TIMEOUT)?.unwrap_or(injected_pod::WAIT_SECONDS),
        grace_seconds: env::parsed(names::CONFLICT_GRACE)?.unwrap_or(injected_pod::CONFLICT_GRACE_SECONDS),
        logs_json,
        started: tokio::time::Instant::now(),
        is_registered: false.into(),
        last_shown: None.into(),
    };
    let sidecar: Option<Sidecar> = env::json(names::SIDECAR)?;
    let outcome = tokio::select! {
        outcome = wait.until_ready(sidecar.as_ref()) => outcome.map_err(|finding| wait.give_up(&finding)),
        () = termination => {
            tracing::info!("stopped by a signal");
            Err("stopped by a signal while waiting for this pod's registration in Consul".into())
        }
    };
    wait.consul.log_out().await;
    match outcome {
        Ok(proxies) => hand_over(&proxies)?,
        Err(message) => return Ok(Some(message)),
    }
    if let Some(wanted) = env::parsed(names::REDIRECT)? {
        redirect_traffic(&wanted)?;
    }
    let has_redirected_envoy = matches!(sidecar, Some(Sidecar::Dataplane { is_redirected: true, .. }));
    if has_redirected_envoy && env::pod_addresses()?.iter().skip(1).any(IpAddr::is_ipv6) {
        let writes_its_own_rules = env::optional(names::REDIRECT).is_some();
        tracing::warn!("{}", mismatch::envoy_refuses_ipv6(writes_its_own_rules));
    }
    tracing::info!("connect initialization completed");
    Ok(None)
}

fn redirect_traffic(wanted: &Rules) -> anyhow::Result<()> {
    // Another webhook may have set hostNetwork after ours, and this program may be run by hand.
    let pod_address: Option<IpAddr> = env::parsed(names::POD_IP)?;
    let node_address = env::parsed(names::HOST_IP)?;
    anyhow::ensure!(
        pod_address != node_address && pod_address.is_some_and(|address| !address.is_loopback()),
        "this pod has no network of its own, so its redirect rules would land on the node; set {}: \"false\"",
        keys::TRANSPARENT_PROXY
    );
    rules::apply(wanted, env::name_server(), env::pod_addresses()?.iter().any(IpAddr::is_ipv6))?;
    tracing::info!("redirected this pod's traffic to its sidecar");
    Ok(())
}

/// Leaves in the shared volume what the sidecar needs.
fn hand_over(proxies: &[Instance]) -> anyhow::Result<()> {
    for (index, proxy) in proxies.iter().enumerate() {
        let service = &proxy.proxy.destination_service_name;
        tracing::info!(service, proxy = proxy.id, "registered service has been detected");
        if index == 0 {
            write(injected_pod::PROXY_ID_FILE, &proxy.id)?;
        }
        if proxies.len() > 1 {
            write(&format!("{}-{}", injected_pod::PROXY_ID_FILE, service.replace('/', "_")), &proxy.id)?;
        }
    }
    if let Some(pem) = env::optional(names::CONSUL_CA_PEM) {
        write(injected_pod::CA_FILE, &pem)?;
    }
    write(injected_pod::PROXIES_FILE, &serde_json::to_string(proxies)?)
}

/// Writes by a rename, because a rerun finds the old file read-only, and a running sidecar may be reading it.
fn write(name: &str, text: &str) -> anyhow::Result<()> {
    let path = env::data_directory().join(name);
    let draft = env::data_directory().join(".draft");
    let _ = fs::remove_file(&draft);
    let replace = || {
        fs::write(&draft, text)?;
        fs::set_permissions(&draft, fs::Permissions::from_mode(0o444))?;
        fs::rename(&draft, &path)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}
