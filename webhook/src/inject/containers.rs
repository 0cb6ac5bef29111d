//! The containers and volumes that injection adds.

use moorline_model::{
    annotations::{
        dependencies::Dependencies,
        settings::{Settings, Size},
    },
    checks::mismatch::Sidecar,
    config::Config,
    contract::{
        cni_plugin,
        injected_pod::{self, env},
        keys,
        redirect::Redirect,
    },
    kubernetes::Pod,
    routing::protocol::ProtocolMode,
};
use serde_json::{Value, json};

use super::{
    pod_spec::{Container, Mount, SecurityContext, SidecarFields, Variable},
    redirection::Moved,
};

pub(crate) const TOKEN_DIRECTORY: &str = "/consul/token";
pub(crate) const CLIENT_CERT_DIRECTORY: &str = "/consul/client-cert";
const INIT_BINARY: &str = "/bin/connect-init";
const SIDECAR_BINARY: &str = "/bin/moorline-sidecar";

/// The kubelet renews the token well before this, and the shortest that Kubernetes allows is 10 minutes.
const TOKEN_SECONDS: u32 = 3600;

/// A volume that our containers mount.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Volume {
    /// What connect-init leaves for the sidecar, and the sidecar for its own next run.
    Data,
    /// The ServiceAccount's token, for the login to Consul.
    Token,
    /// The client certificate for Consul's HTTPS.
    ClientCert,
}

impl Volume {
    /// Those that the chart's values call for.
    pub fn all(config: &Config) -> Vec<Self> {
        let mut volumes = vec![Self::Data];
        if config.consul.acls.enabled {
            volumes.push(Self::Token);
        }
        if !config.consul.tls.client_cert.secret_name.is_empty() {
            volumes.push(Self::ClientCert);
        }
        volumes
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Data => injected_pod::DATA_VOLUME,
            Self::Token => injected_pod::TOKEN_VOLUME,
            Self::ClientCert => injected_pod::CLIENT_CERT_VOLUME,
        }
    }

    fn mount_path(self) -> &'static str {
        match self {
            Self::Data => injected_pod::DATA_DIRECTORY,
            Self::Token => TOKEN_DIRECTORY,
            Self::ClientCert => CLIENT_CERT_DIRECTORY,
        }
    }

    pub fn to_json(self, config: &Config) -> Value {
        let name = self.name();
        match self {
            Self::Data => json!({"name": name, "emptyDir": {"medium": "Memory"}}),
            // The token is our own, so that `automountServiceAccountToken: false` holds for the user's containers.
            Self::Token => {
                let token = json!({"path": "token", "expirationSeconds": TOKEN_SECONDS});
                json!({"name": name, "projected": {"sources": [{"serviceAccountToken": token}]}})
            }
            Self::ClientCert => {
                json!({"name": name, "secret": {"secretName": config.consul.tls.client_cert.secret_name}})
            }
        }
    }
}

/// connect-init, which waits until Consul lists the pod, and then redirects its traffic.
pub(crate) fn init(config: &Config, pod: &Pod, settings: &Settings) -> Container {
    let values = &config.connect_inject.init_container;
    let sidecar = Sidecar::of_kind(settings.sidecar_kind(), config, settings.redirect.is_some());
    let mut container = init_container(config, pod, injected_pod::INIT_CONTAINER, settings.user_ids.init);
    container.command = vec![INIT_BINARY];
    container.env.extend([
        Variable::text(env::TIMEOUT, values.timeout_seconds),
        Variable::text(env::CONFLICT_GRACE, values.conflict_grace_seconds),
        Variable::json(env::SIDECAR, &sidecar),
        Variable::text(env::CONSUL_GRPC_PORT, config.consul.grpc_port),
    ]);
    if settings.dataplane.is_some() || settings.wants_caller_address {
        container.env.push(Variable::of_pod(env::POD_IPS, "status.podIPs"));
    }
    if settings.needs_net_admin(config) {
        container.env.push(Variable::json(env::REDIRECT, &settings.redirect));
        container.security_context.allow_net_admin();
    }
    container
}

/// The container that tests the CNI plugin's rules. connect-init cannot, as they must exempt it to let it reach Consul.
pub(crate) fn redirect_check(config: &Config, pod: &Pod, redirect: &Redirect) -> Container {
    let (user, argument) = if config.connect_inject.cni.is_moorline() {
        (redirect.user_ids.wait, cni_plugin::AWAIT_ARGUMENT)
    } else {
        (redirect.user_to_test_as().unwrap_or(redirect.user_ids.wait), "check-redirect")
    };
    let mut container = init_container(config, pod, injected_pod::REDIRECT_CHECK_CONTAINER, user);
    container.command = vec![INIT_BINARY, argument];
    // It never talks to Consul.
    container.volume_mounts.clear();
    container.env.retain(|variable| matches!(variable.name.as_str(), env::NODE_NAME | env::LOG_LEVEL | env::LOG_JSON));
    container.env.extend([
        Variable::of_pod(env::POD_IPS, "status.podIPs"),
        Variable::of_annotation(env::REDIRECT_STATUS, keys::REDIRECT_STATUS),
        Variable::json(env::REDIRECT, redirect),
    ]);
    container
}

/// Moorline's sidecar.
pub(super) fn sidecar(config: &Config, pod: &Pod, settings: &Settings, moved: &Moved) -> Container {
    let lifecycle = &settings.lifecycle;
    let drain_seconds = if lifecycle.is_enabled { lifecycle.shutdown_grace_seconds } else { 0 };
    let leaf_source = json!(config.consul.leaf_source);
    let mut container = any_sidecar(config, pod, injected_pod::SIDECAR_CONTAINER, settings);
    container.command = vec![SIDECAR_BINARY];
    container.env.extend([
        Variable::text(env::LEAF_SOURCE, leaf_source.as_str().unwrap_or_default()),
        Variable::text(env::CONSUL_GRPC_PORT, config.consul.grpc_port),
        Variable::text(env::LIFECYCLE_PORT, lifecycle.port),
        Variable::text(env::STARTUP_PATH, &lifecycle.startup_path),
        Variable::text(env::SHUTDOWN_PATH, &lifecycle.shutdown_path),
        Variable::text(env::DRAIN, drain_seconds),
        Variable::of_annotation(env::DISCOVERY, keys::DISCOVERY),
    ]);
    if let Some(scrape) = &settings.scrape {
        container.env.push(Variable::json(env::METRICS, scrape));
    }
    if let Some(redirect) = &settings.redirect {
        container.env.push(Variable::json(env::REDIRECT, redirect));
    }
    if settings.protocol != ProtocolMode::default() {
        container.env.push(Variable::text(env::PROTOCOL, settings.protocol.name()));
    }
    if settings.prefers_own_zone {
        container.env.push(Variable::text(env::PREFER_OWN_ZONE, "true"));
    }
    if !moved.probes.is_empty() {
        container.env.push(Variable::json(env::PROBES, &moved.probes));
    }
    if let Some(hooks) = &moved.hooks {
        container.env.push(Variable::json(env::HOOKS, hooks));
    }
    // The kubelet starts the next container when this hook returns. A start-up probe would add a second of polling.
    container.sidecar.lifecycle = Some(json!({"postStart": {"exec": {"command": [SIDECAR_BINARY, "await"]}}}));
    container
}

/// Whether a pod that was injected earlier has a sidecar that can use the discovery stream. The first release's cannot.
pub(crate) fn sidecar_asks_for_a_stream(pod: &Value) -> bool {
    let mut containers = pod["spec"]["initContainers"].as_array().into_iter().flatten();
    let Some(sidecar) = containers.find(|container| container["name"] == injected_pod::SIDECAR_CONTAINER) else {
        return false;
    };
    sidecar["env"].as_array().into_iter().flatten().any(|variable| variable["name"] == env::DISCOVERY)
}

/// What both kinds of sidecar have.
pub(crate) fn any_sidecar(config: &Config, pod: &Pod, name: &str, settings: &Settings) -> Container {
    let mut container = container(config, name, settings.user_ids.sidecar, settings.sidecar_size.clone());
    container.volume_mounts.extend(settings.volumes.mounts.iter().cloned().map(Mount::Users));
    // This is what makes an init container a native sidecar.
    container.sidecar.restart_policy = Some("Always");
    if let Some(scrape) = &settings.scrape {
        // Of two ports with one name the first counts, and the sidecar comes before the pod's own native sidecars.
        let mut later_ports = pod.spec.init_containers.iter().flat_map(|container| &container.ports);
        let port = if later_ports.any(|later| later.name == injected_pod::METRICS_PORT_NAME) {
            json!({"containerPort": scrape.own.port})
        } else {
            json!({"name": injected_pod::METRICS_PORT_NAME, "containerPort": scrape.own.port})
        };
        container.sidecar.ports.push(port);
    }
    container
}

/// The container that waits for the pod's dependencies.
pub(crate) fn wait(config: &Config, pod: &Pod, dependencies: &Dependencies, is_meshed: bool, user: i64) -> Container {
    let mut container = init_container(config, pod, injected_pod::WAIT_CONTAINER, user);
    container.command = vec![INIT_BINARY, "wait"];
    container.env.push(Variable::json(env::DEPENDENCIES, dependencies));
    container.env.push(Variable::text(env::BEHIND_SIDECAR, is_meshed));
    container.volume_mounts.retain(|mount| !mount.is_of(injected_pod::DATA_VOLUME));
    container
}

fn init_container(config: &Config, pod: &Pod, name: &str, user: i64) -> Container {
    container(config, name, user, Size::of_init_container(&config.connect_inject.init_container.resources, pod))
}

/// What all of our containers start from: our image, and the way to Consul.
fn container(config: &Config, name: &str, user: i64, resources: Size) -> Container {
    let mut volume_mounts = Vec::new();
    for volume in Volume::all(config) {
        volume_mounts.push(Mount::Ours {
            name: volume.name(),
            mount_path: volume.mount_path(),
            read_only: volume != Volume::Data,
        });
    }
    let mut env = pod_variables();
    env.extend(consul_variables(config));
    env.extend(log_variables(config));
    Container {
        name: name.into(),
        image: config.image.reference(),
        image_pull_policy: Some(config.image.pull_policy.clone()),
        command: Vec::new(),
        env,
        volume_mounts,
        resources,
        termination_message_policy: "FallbackToLogsOnError",
        security_context: SecurityContext::restricted(user),
        sidecar: SidecarFields::default(),
    }
}

pub(crate) fn pod_variables() -> Vec<Variable> {
    vec![
        Variable::of_pod(env::POD_NAME, "metadata.name"),
        Variable::of_pod(env::POD_NAMESPACE, "metadata.namespace"),
        Variable::of_pod(env::POD_UID, "metadata.uid"),
        Variable::of_pod(env::POD_IP, "status.podIP"),
        Variable::of_pod(env::HOST_IP, "status.hostIP"),
        Variable::of_pod(env::NODE_NAME, "spec.nodeName"),
        Variable::of_pod(env::SERVICE_ACCOUNT, "spec.serviceAccountName"),
        Variable::of_annotation(env::CLUSTER, keys::CLUSTER),
    ]
}

fn consul_variables(config: &Config) -> Vec<Variable> {
    let consul = &config.consul;
    let mut variables = Vec::new();
    let mut set_unless_empty = |name, value: &str| {
        if !value.is_empty() {
            variables.push(Variable::text(name, value));
        }
    };
    set_unless_empty(env::CONSUL_ADDRESS, &consul.address);
    set_unless_empty(env::CONSUL_CA_PEM, &consul.tls.ca_pem);
    set_unless_empty(env::CONSUL_SERVER_NAME, &consul.tls.server_name);
    if !consul.tls.client_cert.secret_name.is_empty() {
        set_unless_empty(env::CONSUL_CLIENT_CERT, &format!("{CLIENT_CERT_DIRECTORY}/tls.crt"));
        set_unless_empty(env::CONSUL_CLIENT_KEY, &format!("{CLIENT_CERT_DIRECTORY}/tls.key"));
    }
    if consul.acls.enabled {
        set_unless_empty(env::CONSUL_AUTH_METHOD, &consul.acls.auth_method);
        set_unless_empty(env::CONSUL_BEARER_FILE, &format!("{TOKEN_DIRECTORY}/token"));
    }
    variables
}

fn log_variables(config: &Config) -> Vec<Variable> {
    let mut variables = Vec::new();
    if !config.log_level.is_empty() {
        variables.push(Variable::text(env::LOG_LEVEL, &config.log_level));
    }
    if config.log_json {
        variables.push(Variable::text(env::LOG_JSON, true));
    }
    variables
}
