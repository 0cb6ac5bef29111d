//! Moorline's CNI plugin. This binary is that plugin under the name of its copy on a node.
//!
//! Every pod of the node passes through here, so in any doubt a pod is let pass. A meshed one is then held back by
//! `connect-init await-redirect`, until the DaemonSet has written its rules.

use std::{
    net::IpAddr,
    path::{Path, PathBuf},
    process::ExitCode,
    sync::mpsc,
    thread,
    time::Duration,
};

use moorline_model::{
    annotations::own_cni,
    contract::cni_plugin::{self, ANNOTATIONS_CAPABILITY, PodRules, VERSIONS},
};
use moorline_netfilter::PodNetwork;
use moorline_process::env;
use serde_json::{Value, json};

/// The variable by which a runtime says what it wants.
const COMMAND: &str = "CNI_COMMAND";
/// With the time to start and to end, a pod is not held up for two seconds.
const PATIENCE: Duration = Duration::from_millis(1500);

/// The specification's codes. Those from 100 on are a plugin's own.
const INCOMPATIBLE_VERSION: u32 = 1;
const INVALID_VARIABLE: u32 = 4;
const UNDECODABLE: u32 = 6;
const RULES_ARE_MISSING: u32 = 100;

struct Failure {
    code: u32,
    message: String,
}

fn failure(code: u32, message: impl Into<String>) -> Failure {
    Failure { code, message: message.into() }
}

pub fn run() -> ExitCode {
    let Some(command) = &env::optional(COMMAND) else {
        eprintln!(
            "{} {}: a CNI plugin, for versions {}",
            cni_plugin::NAME,
            env!("CARGO_PKG_VERSION"),
            VERSIONS.join(", ")
        );
        return ExitCode::SUCCESS;
    };
    let config: Result<Value, _> = serde_json::from_reader(std::io::stdin().lock());
    let asked_version = config.as_ref().ok().and_then(|config| config["cniVersion"].as_str());
    let version = asked_version.unwrap_or(VERSIONS[VERSIONS.len() - 1]).to_owned();
    let answer = match (command.as_str(), config) {
        ("VERSION", _) => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        (_, Ok(config)) if config.is_object() => answer(command, config),
        _ => Err(failure(UNDECODABLE, "the configuration is no JSON object")),
    };
    match answer {
        Ok(None) => ExitCode::SUCCESS,
        Ok(Some(result)) => {
            println!("{result}");
            ExitCode::SUCCESS
        }
        Err(Failure { code, message }) => {
            println!("{}", json!({"cniVersion": version, "code": code, "msg": message}));
            ExitCode::FAILURE
        }
    }
}

/// Gives the result of a command that has one.
fn answer(command: &str, config: Value) -> Result<Option<Value>, Failure> {
    let (since, variables): (&str, &[&str]) = match command {
        "ADD" => ("0.3.0", &["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"]),
        "DEL" => ("0.3.0", &["CNI_CONTAINERID", "CNI_IFNAME"]),
        "CHECK" => ("0.4.0", &["CNI_CONTAINERID", "CNI_NETNS", "CNI_IFNAME"]),
        "GC" | "STATUS" => ("1.1.0", &[]),
        _ => return Err(failure(INVALID_VARIABLE, format!("{COMMAND} is {command:?}, which is no command"))),
    };
    let version = config["cniVersion"].as_str().unwrap_or_default();
    if !VERSIONS.iter().skip_while(|known| **known != since).any(|known| *known == version) {
        return Err(failure(INCOMPATIBLE_VERSION, format!("{command} is not supported at cniVersion {version:?}")));
    }
    if let Some(missing) = variables.iter().find(|name| env::optional(name).is_none()) {
        return Err(failure(INVALID_VARIABLE, format!("{missing} is not set")));
    }

    match command {
        "ADD" => {
            // Multus calls the plugin as a network of its own, with no result before it.
            let mut result = if config["prevResult"].is_object() { config["prevResult"].clone() } else { json!({}) };
            result["cniVersion"] = version.into();
            let_pass(on_a_meshed_pod(config, |network, pod| network.write_rules(&pod.rules, pod.name_server)));
            Ok(Some(result))
        }
        "CHECK" => match on_a_meshed_pod(config, |network, _| network.has_rules()) {
            Ok(None | Some(true)) => Ok(None),
            Ok(Some(false)) => Err(failure(RULES_ARE_MISSING, "the pod does not have its redirect rules")),
            Err(error) => Err(failure(RULES_ARE_MISSING, format!("cannot see the pod's redirect rules: {error:#}"))),
        },
        "DEL" => {
            let_pass(on_a_meshed_pod(config, |network, _| network.remove_rules()));
            Ok(None)
        }
        // The plugin keeps nothing outside a pod's network, and it can always let a pod pass.
        _ => Ok(None),
    }
}

fn let_pass(outcome: anyhow::Result<Option<()>>) {
    if let Err(error) = outcome {
        eprintln!("{}: letting the pod pass: {error:#}", cni_plugin::NAME);
    }
}

/// Gives `None` for a pod outside the mesh, and fails if `work` takes too long.
fn on_a_meshed_pod<T: Send + 'static>(
    config: Value,
    work: fn(&PodNetwork, &PodRules) -> anyhow::Result<T>,
) -> anyhow::Result<Option<T>> {
    let (sender, outcome) = mpsc::channel();
    let find_and_work = move || {
        let Some((rules, path)) = rules_of_the_pod(&config).zip(env::optional("CNI_NETNS")) else { return Ok(None) };
        work(&PodNetwork::open(Path::new(&path))?, &rules).map(Some)
    };
    thread::Builder::new().spawn(move || sender.send(find_and_work()))?;
    outcome.recv_timeout(PATIENCE)?
}

/// containerd hands over the pod's annotations, so there the plugin needs nothing else. Otherwise the DaemonSet's file tells.
fn rules_of_the_pod(config: &Value) -> Option<PodRules> {
    let runtime = &config["runtimeConfig"];
    let mut rules = match &runtime[ANNOTATIONS_CAPABILITY] {
        Value::Null => {
            let folder = PathBuf::from(config["rulesDir"].as_str()?);
            let file = cni_plugin::rules_file(&folder, &argument("K8S_POD_UID")?)?;
            serde_json::from_slice(&std::fs::read(file).ok()?).ok()?
        }
        annotations => PodRules { rules: own_cni::rules_in(annotations)?, name_server: None },
    };
    rules.name_server = name_server_in(&runtime["dns"]).or(rules.name_server);
    Some(rules)
}

/// The convention has `servers`, and containerd writes `Servers`.
fn name_server_in(dns: &Value) -> Option<IpAddr> {
    dns["servers"][0].as_str().or(dns["Servers"][0].as_str())?.parse().ok()
}

fn argument(name: &str) -> Option<String> {
    let arguments = env::optional("CNI_ARGS")?;
    arguments.split(';').find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.into()))
}
