//! The containers and volumes that injection adds.

use std::borrow::Cow;

use moorline_model::{
    annotations::{
        dependencies::Dependencies,
        settings::{Settings, Size},
    },
    checks::mismatch::Sidecar,
    config::Config,
    contract::{
        injected_pod::{self, env},
        keys,
        probe::Probe,
        redirect::Redirect,
    },
};
use serde_json::{Map, Value, json};

use super::pod_spec::{Container, Mount, SecurityContext, Variable};

pub(crate) const TOKEN_DIRECTORY: &str = "/consul/token";
pub(crate) const CLIENT_CERT_DIRECTORY: &str = "/consul/client-cert";
const INIT_BINARY: &str = "/bin/connect-init";
const SIDECAR_BINARY: &str = "/bin/moorline-sidecar";

/// The name of each volume that the chart's values call for, and where our containers mount it.
pub(crate) fn volumes(config: &Config) -> impl Iterator<Item = (&'static str, &'static str)> {
    let all = [
        (true, injected_pod::DATA_VOLUME, injected_pod::DATA_DIRECTORY),
        (config.consul.acls.enabled, injected_pod::TOKEN_VOLUME, TOKEN_DIRECTORY),
        (
            !config.consul.tls.client_cert.secret_name.is_empty(),
            injected_pod::CLIENT_CERT_VOLUME,
            CLIENT_CERT_DIRECTORY,
        ),
    ];
    all.into_iter().filter(|(is_needed, ..)| *is_needed).map(|(_, name, path)| (name, path))
}

pub(crate) fn volume(name: &str, config: &Config) -> Value {
    match name {
        // Our own token, so that `automountServiceAccountToken: false` holds for the user's containers.
        injected_pod::TOKEN_VOLUME => {
            json!({"name": name, "projected": {"sources": [{"serviceAccountToken": {"path": "token", "expirationSeconds": 3600}}]}})
        }
        injected_pod::CLIENT_CERT_VOLUME => {
            json!({"name": name, "secret": {"secretName": config.consul.tls.client_cert.secret_name}})
        }
        _ => json!({"name": name, "emptyDir": {"medium": "Memory"}}),
    }
}

pub(crate) fn init<'a>(config: &'a Config, settings: &Settings) -> Container<'a> {
    let own = &config.connect_inject.init_container;
    let mut container =
        container(config, injected_pod::INIT_CONTAINER, injected_pod::INIT_UID, Cow::Owned(Size::new(&own.resources)));
    container.command = &[INIT_BINARY];
    container.env.extend([
        Variable::text(env::TIMEOUT, own.timeout_seconds),
        Variable::text(env::CONFLICT_GRACE, own.conflict_grace_seconds),
        Variable::json(env::SIDECAR, &Sidecar::of_kind(settings.sidecar_kind(), config, settings.redirect.is_some())),
        Variable::text(env::CONSUL_GRPC_PORT, config.consul.grpc_port),
    ]);
    if settings.dataplane.is_some() {
        container.env.push(Variable::of_pod(env::POD_IPS, "status.podIPs"));
    }
    if settings.needs_net_admin(config) {
        container.env.push(Variable::json(env::REDIRECT, &settings.redirect));
        container.security_context.allow_net_admin();
    }
    container
}

/// connect-init cannot test the plugin's rules itself, as they must exempt it to let it reach Consul.
pub(crate) fn redirect_check<'a>(config: &'a Config, redirect: &Redirect) -> Container<'a> {
    let size = Size::new(&config.connect_inject.init_container.resources);
    let user = redirect.user_to_test_as().unwrap_or(injected_pod::WAIT_UID);
    let mut container = container(config, injected_pod::REDIRECT_CHECK_CONTAINER, user, Cow::Owned(size));
    container.command = &[INIT_BINARY, "check-redirect"];
    container.volume_mounts.clear();
    container.env.retain(|variable| [env::NODE_NAME, env::LOG_LEVEL, env::LOG_JSON].contains(&variable.name));
    container.env.extend([
        Variable::of_pod(env::POD_IPS, "status.podIPs"),
        Variable::of_pod(env::REDIRECT_STATUS, format!("metadata.annotations['{}']", keys::REDIRECT_STATUS)),
        Variable::json(env::REDIRECT, redirect),
    ]);
    container
}

pub(crate) fn sidecar<'a>(config: &'a Config, settings: &'a Settings, probes: &[Probe]) -> Container<'a> {
    let (mut container, lifecycle) =
        (any_sidecar(config, injected_pod::SIDECAR_CONTAINER, settings), &settings.lifecycle);
    container.command = &[SIDECAR_BINARY];
    container.env.extend([
        Variable::text(env::LEAF_SOURCE, json!(config.consul.leaf_source).as_str().unwrap_or_default()),
        Variable::text(env::CONSUL_GRPC_PORT, config.consul.grpc_port),
        Variable::text(env::LIFECYCLE_PORT, lifecycle.port),
        Variable::text(env::STARTUP_PATH, &lifecycle.startup_path),
        Variable::text(env::SHUTDOWN_PATH, &lifecycle.shutdown_path),
        Variable::text(env::DRAIN, if lifecycle.is_enabled { lifecycle.shutdown_grace_seconds } else { 0 }),
    ]);
    container.env.extend(settings.scrape.iter().map(|scrape| Variable::json(env::METRICS, scrape)));
    container.env.extend(settings.redirect.iter().map(|redirect| Variable::json(env::REDIRECT, redirect)));
    container.env.extend((!probes.is_empty()).then(|| Variable::json(env::PROBES, &probes)));
    // The kubelet starts the next container when this hook returns. A start-up probe would add a second of polling.
    container.set("lifecycle", json!({"postStart": {"exec": {"command": [SIDECAR_BINARY, "await"]}}}));
    container
}

/// What both kinds of sidecar have.
pub(crate) fn any_sidecar<'a>(
    config: &'a Config,
    name: impl Into<Cow<'a, str>>,
    settings: &'a Settings,
) -> Container<'a> {
    let mut container = container(config, name, injected_pod::SIDECAR_UID, Cow::Borrowed(&settings.sidecar_size));
    container.volume_mounts.extend(settings.volumes.mounts.iter().map(Mount::Users));
    container.set("restartPolicy", "Always");
    if let Some(scrape) = &settings.scrape {
        container.set("ports", json!([{"name": "prometheus", "containerPort": scrape.own.port}]));
    }
    container
}

pub(crate) fn wait<'a>(config: &'a Config, dependencies: &Dependencies, is_meshed: bool) -> Container<'a> {
    let size = Size::new(&config.connect_inject.init_container.resources);
    let mut container = container(config, injected_pod::WAIT_CONTAINER, injected_pod::WAIT_UID, Cow::Owned(size));
    container.command = &[INIT_BINARY, "wait"];
    container
        .env
        .extend([Variable::json(env::DEPENDENCIES, dependencies), Variable::text(env::BEHIND_SIDECAR, is_meshed)]);
    container.volume_mounts.retain(|mount| !mount.is_of(injected_pod::DATA_VOLUME));
    container
}

fn container<'a>(
    config: &'a Config,
    name: impl Into<Cow<'a, str>>,
    user: i64,
    resources: Cow<'a, Size>,
) -> Container<'a> {
    let name = name.into();
    let mount = |(volume, mount_path)| {
        let is_written = volume == injected_pod::DATA_VOLUME && name != injected_pod::SIDECAR_CONTAINER;
        Mount::Ours { name: volume, mount_path, read_only: !is_written }
    };
    Container {
        image: config.image.reference(),
        image_pull_policy: Some(&config.image.pull_policy),
        command: &[],
        env: pod_variables().chain(consul_variables(config)).collect(),
        volume_mounts: volumes(config).map(mount).collect(),
        resources,
        termination_message_policy: "FallbackToLogsOnError",
        security_context: SecurityContext::restricted(user),
        more: Map::new(),
        name,
    }
}

pub(crate) fn pod_variables() -> impl Iterator<Item = Variable<'static>> {
    let fields: [(_, Cow<'static, str>); 8] = [
        (env::POD_NAME, "metadata.name".into()),
        (env::POD_NAMESPACE, "metadata.namespace".into()),
        (env::POD_UID, "metadata.uid".into()),
        (env::POD_IP, "status.podIP".into()),
        (env::HOST_IP, "status.hostIP".into()),
        (env::NODE_NAME, "spec.nodeName".into()),
        (env::SERVICE_ACCOUNT, "spec.serviceAccountName".into()),
        (env::CLUSTER, format!("metadata.annotations['{}']", keys::CLUSTER).into()),
    ];
    fields.into_iter().map(|(name, path)| Variable::of_pod(name, path))
}

fn consul_variables(config: &Config) -> impl Iterator<Item = Variable<'static>> {
    let consul = &config.consul;
    let when = |holds: bool, text: String| if holds { text } else { String::new() };
    let has_client_cert = !consul.tls.client_cert.secret_name.is_empty();
    let variables = [
        (env::CONSUL_ADDRESS, consul.address.clone()),
        (env::CONSUL_CA_PEM, consul.tls.ca_pem.clone()),
        (env::CONSUL_SERVER_NAME, consul.tls.server_name.clone()),
        (env::CONSUL_CLIENT_CERT, when(has_client_cert, format!("{CLIENT_CERT_DIRECTORY}/tls.crt"))),
        (env::CONSUL_CLIENT_KEY, when(has_client_cert, format!("{CLIENT_CERT_DIRECTORY}/tls.key"))),
        (env::CONSUL_AUTH_METHOD, when(consul.acls.enabled, consul.acls.auth_method.clone())),
        (env::CONSUL_BEARER_FILE, when(consul.acls.enabled, format!("{TOKEN_DIRECTORY}/token"))),
        (env::LOG_LEVEL, config.log_level.clone()),
        (env::LOG_JSON, when(config.log_json, "true".into())),
    ];
    variables.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| Variable::text(name, text))
}
