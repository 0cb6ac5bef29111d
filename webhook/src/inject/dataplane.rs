//! The consul-dataplane containers: one for each of a pod's names.

use moorline_model::{
    annotations::{dataplane::Dataplane, settings::Settings},
    config::Config,
    consul::catalog::{self, meta},
    contract::{
        injected_pod::{self, DATA_DIRECTORY, env},
        scrape::Scrape,
    },
    kubernetes::Pod,
    text::value,
};
use serde_json::{Value, json};

use super::{
    containers::{self, CLIENT_CERT_DIRECTORY, TOKEN_DIRECTORY},
    pod_spec::{Container, Variable, literal},
};

/// A container's name is a DNS label.
const MAX_CONTAINER_NAME: usize = 63;

/// Which of a pod's services a consul-dataplane is for.
#[derive(Clone, Copy)]
enum ProxyFor<'a> {
    OnlyService,
    /// The pod is a multi-port pod.
    OneOfSeveral {
        index: u16,
        name: &'a str,
    },
}

impl ProxyFor<'_> {
    /// Each further Envoy of a pod adds one to every port that it listens on.
    fn port_offset(self) -> u16 {
        match self {
            Self::OnlyService => 0,
            Self::OneOfSeveral { index, .. } => index,
        }
    }

    fn container_name(self) -> String {
        let stem = injected_pod::DATAPLANE_CONTAINER;
        match self {
            Self::OnlyService => stem.into(),
            Self::OneOfSeveral { name, .. } if stem.len() + name.len() < MAX_CONTAINER_NAME => format!("{stem}-{name}"),
            Self::OneOfSeveral { index, .. } => format!("{stem}-{index}"),
        }
    }

    /// The file in which connect-init leaves the id of this service's proxy.
    fn proxy_id_path(self) -> String {
        let path = format!("{DATA_DIRECTORY}/{}", injected_pod::PROXY_ID_FILE);
        match self {
            Self::OnlyService => path,
            Self::OneOfSeveral { name, .. } => format!("{path}-{name}"),
        }
    }
}

pub(crate) fn sidecars(config: &Config, pod: &Pod, settings: &Settings, envoy: &Dataplane) -> Vec<Container> {
    if settings.names.len() < 2 {
        return vec![sidecar(config, pod, settings, envoy, ProxyFor::OnlyService)];
    }
    let mut sidecars = Vec::new();
    for (index, name) in (0..).zip(&settings.names) {
        sidecars.push(sidecar(config, pod, settings, envoy, ProxyFor::OneOfSeveral { index, name }));
    }
    sidecars
}

fn sidecar(config: &Config, pod: &Pod, settings: &Settings, envoy: &Dataplane, proxy: ProxyFor<'_>) -> Container {
    let mut container = containers::any_sidecar(config, pod, &proxy.container_name(), settings);
    container.image = config.connect_inject.image_consul_dataplane.clone();
    // The pull policy of our own image says nothing of this one.
    container.image_pull_policy = None;
    container.env = variables(settings, envoy);
    container.security_context.allow_net_bind_service();
    container.sidecar.args = arguments(config, settings, envoy, proxy).iter().map(|word| literal(word)).collect();
    add_probes(&mut container, envoy, proxy);
    container
}

/// consul-dataplane has a check of its own only in its latest releases, so every probe asks Envoy.
fn add_probes(container: &mut Container, envoy: &Dataplane, proxy: ProxyFor<'_>) {
    let handler = if envoy.uses_health_check {
        json!({"httpGet": {"path": "/ready", "port": injected_pod::ENVOY_READY_PORT + proxy.port_offset()}})
    } else {
        json!({"tcpSocket": {"port": injected_pod::PUBLIC_PORT + proxy.port_offset()}})
    };
    let probe_with = |timing: Value| {
        let mut probe = handler.clone();
        json_patch::merge(&mut probe, &timing);
        Some(probe)
    };

    let startup = &envoy.startup_probe;
    container.sidecar.startup_probe = probe_with(json!({
        "initialDelaySeconds": startup.initial_probe_check_delay_seconds,
        "periodSeconds": startup.probe_check_period_seconds,
        "failureThreshold": startup.probe_check_failure_threshold,
        "timeoutSeconds": startup.probe_check_timeout_seconds,
    }));
    if envoy.liveness_failure_seconds > 0 {
        container.sidecar.liveness_probe =
            probe_with(json!({"periodSeconds": 1, "failureThreshold": envoy.liveness_failure_seconds}));
    }
    container.sidecar.readiness_probe = probe_with(json!({"initialDelaySeconds": 1}));
}

/// How one variable names another, for the kubelet to expand.
fn value_of(variable: &str) -> String {
    format!("$({variable})")
}

fn variables(settings: &Settings, envoy: &Dataplane) -> Vec<Variable> {
    // The variables below name these, and Consul's telemetry settings may name HOST_IP.
    let mut variables = containers::pod_variables();
    variables.retain(|variable| match variable.name.as_str() {
        env::POD_NAME | env::POD_NAMESPACE | env::POD_UID | env::HOST_IP | env::NODE_NAME | env::CLUSTER => true,
        env::POD_IP => envoy.uses_health_check,
        _ => false,
    });

    let node = catalog::node_name(&value_of(env::NODE_NAME), &value_of(env::CLUSTER));
    let pod = format!("{}/{}", value_of(env::POD_NAMESPACE), value_of(env::POD_NAME));
    variables.extend([
        Variable::text("TMPDIR", DATA_DIRECTORY),
        Variable::expanded("DP_SERVICE_NODE_NAME", node),
        // By this meta the controller finds the pod's token when the pod has gone.
        Variable::expanded("DP_CREDENTIAL_LOGIN_META1", format!("pod={pod}")),
        Variable::expanded("DP_CREDENTIAL_LOGIN_META2", format!("{}={}", meta::POD_UID, value_of(env::POD_UID))),
        Variable::expanded("DP_CREDENTIAL_LOGIN_META3", format!("{}={}", meta::CLUSTER, value_of(env::CLUSTER))),
    ]);
    if envoy.uses_health_check {
        variables.push(Variable::expanded("DP_ENVOY_READY_BIND_ADDRESS", value_of(env::POD_IP)));
    }
    // Before 1.3 consul-dataplane refuses these two as flags, and ignores them as variables.
    if settings.lifecycle.is_enabled {
        variables.push(Variable::text("DP_STARTUP_GRACE_PERIOD_SECONDS", envoy.startup_grace_seconds));
        variables.push(Variable::text("DP_GRACEFUL_STARTUP_PATH", &settings.lifecycle.startup_path));
    }
    variables
}

#[derive(Default)]
struct Flags(Vec<String>);

impl Flags {
    fn set(&mut self, name: &str, value: impl std::fmt::Display) {
        self.0.push(format!("-{name}={value}"));
    }
}

fn arguments(config: &Config, settings: &Settings, envoy: &Dataplane, proxy: ProxyFor<'_>) -> Vec<String> {
    let lifecycle = &settings.lifecycle;
    let offset = proxy.port_offset();
    let mut flags = Flags::default();
    reach_consul(config, &mut flags);
    flags.set("proxy-service-id-path", proxy.proxy_id_path());
    flags.set("log-level", &config.log_level);
    flags.set("log-json", config.log_json);
    flags.set("envoy-concurrency", envoy.concurrency);
    flags.set("envoy-admin-bind-port", injected_pod::ENVOY_ADMIN_PORT + offset);
    if envoy.uses_health_check {
        flags.set("envoy-ready-bind-port", injected_pod::ENVOY_READY_PORT + offset);
    }
    flags.set("graceful-port", lifecycle.port.saturating_add(offset));
    if lifecycle.is_enabled {
        flags.set("shutdown-drain-listeners", envoy.drains_listeners);
        flags.set("shutdown-grace-period-seconds", lifecycle.shutdown_grace_seconds);
        flags.set("graceful-shutdown-path", &lifecycle.shutdown_path);
    }
    if let Some(scrape) = &settings.scrape {
        serve_metrics(scrape, envoy, &mut flags);
    }
    if settings.redirect.as_ref().is_some_and(|redirect| redirect.dns_on_loopback) {
        flags.set("consul-dns-bind-port", injected_pod::DNS_PORT);
    }

    let Flags(mut arguments) = flags;
    let for_envoy = envoy_arguments(envoy, proxy);
    if !for_envoy.is_empty() {
        arguments.push("--".into());
        arguments.extend(for_envoy);
    }
    arguments
}

fn serve_metrics(scrape: &Scrape, envoy: &Dataplane, flags: &mut Flags) {
    flags.set("telemetry-prom-scrape-path", &scrape.own.path);
    flags.set("telemetry-prom-merge-port", envoy.merge_port);
    if let Some(app) = &scrape.app {
        flags.set("telemetry-prom-service-metrics-url", format!("http://127.0.0.1:{}{}", app.port, app.path));
    }
    if let Some(tls) = &envoy.scrape_tls {
        // This flag takes a file as well as a folder, and there is none for a file alone.
        flags.set("telemetry-prom-ca-certs-path", &tls.ca);
        flags.set("telemetry-prom-cert-file", &tls.certificate);
        flags.set("telemetry-prom-key-file", &tls.key);
    }
}

/// The arguments that consul-dataplane passes on to Envoy.
fn envoy_arguments(envoy: &Dataplane, proxy: ProxyFor<'_>) -> Vec<String> {
    let mut arguments = Vec::new();
    // Envoys in one pod collide on their shared memory unless each has an id of its own.
    if let ProxyFor::OneOfSeveral { index, .. } = proxy {
        arguments.push("--base-id".into());
        arguments.push(index.to_string());
    }
    for word in &envoy.envoy_arguments {
        // consul-k8s passes a word with a space in double quotes, so users' annotations count on that.
        arguments.push(if word.contains(' ') { json!(word).to_string() } else { word.clone() });
    }
    arguments
}

/// consul-dataplane takes one host, and learns the other servers from it.
fn reach_consul(config: &Config, flags: &mut Flags) {
    let consul = &config.consul;
    let first_address = value::list(&consul.address).next().unwrap_or_default();
    let url: http::Uri = first_address.parse().unwrap_or_default();
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    flags.set("addresses", host);
    flags.set("grpc-port", consul.grpc_port);
    if consul.acls.enabled {
        flags.set("credential-type", "login");
        flags.set("login-auth-method", &consul.acls.auth_method);
        flags.set("login-bearer-token-path", format!("{TOKEN_DIRECTORY}/token"));
    }
    if url.scheme_str() != Some("https") {
        flags.set("tls-disabled", true);
        return;
    }
    flags.set("tls-server-name", if consul.tls.server_name.is_empty() { host } else { &consul.tls.server_name });
    flags.set("ca-certs", format!("{DATA_DIRECTORY}/{}", injected_pod::CA_FILE));
    if !consul.tls.client_cert.secret_name.is_empty() {
        flags.set("tls-cert", format!("{CLIENT_CERT_DIRECTORY}/tls.crt"));
        flags.set("tls-key", format!("{CLIENT_CERT_DIRECTORY}/tls.key"));
    }
}
