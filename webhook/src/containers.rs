//! The containers and volumes that injection adds.

use moorline_model::{
    config::Config,
    depends::Dependencies,
    handoff::{self, env},
    keys,
    probe::Probe,
    settings::{Settings, Size},
};
use serde_json::{Value, json};

pub(crate) const TOKEN_DIRECTORY: &str = "/consul/token";
pub(crate) const CLIENT_CERT_DIRECTORY: &str = "/consul/client-cert";
const INIT_BINARY: &str = "/bin/connect-init";
const SIDECAR_BINARY: &str = "/bin/moorline-sidecar";

/// The kubelet expands `$(NAME)` in a variable or an argument, so `$` is doubled to stay text.
pub(crate) fn literal(text: impl ToString) -> String {
    text.to_string().replace('$', "$$")
}

pub(crate) fn variable(name: &str, value: impl ToString) -> Value {
    json!({"name": name, "value": literal(value)})
}

/// Each volume, with where our containers mount it.
pub(crate) fn volumes(config: &Config) -> Vec<(Value, &'static str)> {
    let mut volumes =
        vec![(json!({"name": handoff::DATA_VOLUME, "emptyDir": {"medium": "Memory"}}), handoff::DATA_DIRECTORY)];
    if config.consul.acls.enabled {
        // Our own token, so that `automountServiceAccountToken: false` holds for the user's containers.
        let sources = json!([{"serviceAccountToken": {"path": "token", "expirationSeconds": 3600}}]);
        volumes.push((json!({"name": handoff::TOKEN_VOLUME, "projected": {"sources": sources}}), TOKEN_DIRECTORY));
    }
    let secret = &config.consul.tls.client_cert.secret_name;
    if !secret.is_empty() {
        volumes.push((
            json!({"name": handoff::CLIENT_CERT_VOLUME, "secret": {"secretName": secret}}),
            CLIENT_CERT_DIRECTORY,
        ));
    }
    volumes
}

pub(crate) fn init(config: &Config, settings: &Settings) -> Value {
    let own = &config.connect_inject.init_container;
    let mut variables =
        vec![variable(env::TIMEOUT, own.timeout_seconds), variable(env::CONFLICT_GRACE, own.conflict_grace_seconds)];
    let sets_rules = settings.needs_net_admin(config);
    variables.extend(sets_rules.then(|| variable(env::REDIRECT, json!(settings.redirect))));
    let mut container = container(config, handoff::INIT_CONTAINER, handoff::INIT_UID, variables);
    container["command"] = json!([INIT_BINARY]);
    container["resources"] = json!(Size::new(&own.resources));
    if sets_rules {
        // A capability that is added takes effect only for root.
        let context = &mut container["securityContext"];
        (context["runAsUser"], context["runAsNonRoot"]) = (json!(0), json!(false));
        context["capabilities"]["add"] = json!(["NET_ADMIN"]);
    }
    container
}

pub(crate) fn sidecar(config: &Config, settings: &Settings, probes: &[Probe]) -> Value {
    let leaf_source = json!(config.consul.leaf_source);
    let mut variables = vec![
        variable(env::LEAF_SOURCE, leaf_source.as_str().unwrap_or_default()),
        variable(env::CONSUL_GRPC_PORT, config.consul.grpc_port),
    ];
    variables.extend(settings.scrape.iter().map(|scrape| variable(env::METRICS, json!(scrape))));
    variables.extend(settings.redirect.iter().map(|redirect| variable(env::REDIRECT, json!(redirect))));
    variables.extend((!probes.is_empty()).then(|| variable(env::PROBES, json!(probes))));
    let lifecycle = &settings.lifecycle;
    variables.extend([
        variable(env::LIFECYCLE_PORT, lifecycle.port),
        variable(env::STARTUP_PATH, &lifecycle.startup_path),
        variable(env::SHUTDOWN_PATH, &lifecycle.shutdown_path),
        variable(env::DRAIN, if lifecycle.is_enabled { lifecycle.shutdown_grace_seconds } else { 0 }),
    ]);
    let mut container = container(config, handoff::SIDECAR_CONTAINER, handoff::SIDECAR_UID, variables);
    make_sidecar(&mut container, settings);
    container["command"] = json!([SIDECAR_BINARY]);
    // The kubelet starts the next container when this hook returns. A start-up probe would add a second of polling.
    container["lifecycle"] = json!({"postStart": {"exec": {"command": [SIDECAR_BINARY, "await"]}}});
    container
}

/// What both kinds of sidecar have.
pub(crate) fn make_sidecar(container: &mut Value, settings: &Settings) {
    if let Some(scrape) = &settings.scrape {
        container["ports"] = json!([{"name": "prometheus", "containerPort": scrape.own.port}]);
    }
    container["resources"] = json!(settings.sidecar_size);
    container["restartPolicy"] = json!("Always");
    container["volumeMounts"]
        .as_array_mut()
        .into_iter()
        .for_each(|mounts| mounts.extend(settings.volumes.mounts.clone()));
}

pub(crate) fn wait(config: &Config, dependencies: &Dependencies, is_meshed: bool) -> Value {
    let variables = [variable(env::DEPENDENCIES, json!(dependencies)), variable(env::BEHIND_SIDECAR, is_meshed)];
    let mut container = container(config, handoff::WAIT_CONTAINER, handoff::WAIT_UID, variables);
    container["command"] = json!([INIT_BINARY, "wait"]);
    container["resources"] = json!(Size::new(&config.connect_inject.init_container.resources));
    container["volumeMounts"]
        .as_array_mut()
        .into_iter()
        .for_each(|mounts| mounts.retain(|mount| mount["name"] != handoff::DATA_VOLUME));
    container
}

pub(crate) fn container(config: &Config, name: &str, user: i64, own: impl IntoIterator<Item = Value>) -> Value {
    let mount = |(volume, path): (Value, &str)| {
        let is_written = path == handoff::DATA_DIRECTORY && name != handoff::SIDECAR_CONTAINER;
        json!({"name": volume["name"], "mountPath": path, "readOnly": !is_written})
    };
    json!({
        "name": name,
        "image": config.image.reference(),
        "imagePullPolicy": config.image.pull_policy,
        "env": pod_variables().chain(consul_variables(config)).chain(own).collect::<Vec<_>>(),
        "volumeMounts": volumes(config).into_iter().map(mount).collect::<Vec<_>>(),
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "runAsUser": user,
            "runAsGroup": user,
            "runAsNonRoot": true,
            "allowPrivilegeEscalation": false,
            "readOnlyRootFilesystem": true,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    })
}

pub(crate) fn pod_variables() -> impl Iterator<Item = Value> {
    let fields = [
        (env::POD_NAME, "metadata.name".into()),
        (env::POD_NAMESPACE, "metadata.namespace".into()),
        (env::POD_UID, "metadata.uid".into()),
        (env::POD_IP, "status.podIP".into()),
        (env::HOST_IP, "status.hostIP".into()),
        (env::NODE_NAME, "spec.nodeName".into()),
        (env::SERVICE_ACCOUNT, "spec.serviceAccountName".into()),
        (env::CLUSTER, format!("metadata.annotations['{}']", keys::CLUSTER)),
    ];
    fields.into_iter().map(|(name, path)| json!({"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}))
}

fn consul_variables(config: &Config) -> impl Iterator<Item = Value> {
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
    variables.into_iter().filter(|(_, text)| !text.is_empty()).map(|(name, text)| variable(name, text))
}
