//! The consul-dataplane containers: one for each of a pod's names.

use moorline_model::{
    annotations::{dataplane::Dataplane, settings::Settings},
    config::Config,
    consul::catalog::{self, meta},
    contract::injected_pod::{self, DATA_DIRECTORY, env},
    text::value,
};
use serde_json::{Value, json};

use super::{
    containers::{self, CLIENT_CERT_DIRECTORY, TOKEN_DIRECTORY},
    pod_spec::{Container, Variable, literal},
};

const MAX_CONTAINER_NAME: usize = 63;

pub(crate) fn sidecars<'a>(config: &'a Config, settings: &'a Settings, envoy: &Dataplane) -> Vec<Container<'a>> {
    if settings.names.len() < 2 {
        return vec![sidecar(config, settings, envoy, None)];
    }
    (0..).zip(&settings.names).map(|(index, name)| sidecar(config, settings, envoy, Some((index, name)))).collect()
}

/// `role` is the index and the name of one of a multi-port pod's services.
fn sidecar<'a>(
    config: &'a Config,
    settings: &'a Settings,
    envoy: &Dataplane,
    role: Option<(u16, &str)>,
) -> Container<'a> {
    let (index, stem) = (role.map_or(0, |(index, _)| index), injected_pod::DATAPLANE_CONTAINER);
    let name = match role {
        None => stem.into(),
        Some((_, name)) if stem.len() + name.len() < MAX_CONTAINER_NAME => format!("{stem}-{name}"),
        Some((index, _)) => format!("{stem}-{index}"),
    };
    let mut container = containers::any_sidecar(config, name, settings);
    // Our own image's policy says nothing of this one.
    (container.image, container.image_pull_policy) = (config.connect_inject.image_consul_dataplane.clone(), None);
    container.env = variables(settings, envoy);
    container.security_context.allow_net_bind_service();
    container.set("args", Value::from_iter(arguments(config, settings, envoy, role).into_iter().map(literal)));

    let ready_port = injected_pod::ENVOY_READY_PORT + index;
    let readiness = match envoy.uses_health_check {
        true => json!({"httpGet": {"path": "/ready", "port": ready_port}}),
        false => json!({"tcpSocket": {"port": injected_pod::PUBLIC_PORT + index}}),
    };
    let probe = |mut handler: Value, timing: Value| {
        json_patch::merge(&mut handler, &timing);
        handler
    };
    // consul-dataplane has a check of its own only in its latest releases, so the start-up probe asks Envoy too.
    let timing = &envoy.startup_probe;
    container.set("startupProbe", probe(
        readiness.clone(),
        json!({"initialDelaySeconds": timing.initial_probe_check_delay_seconds, "periodSeconds": timing.probe_check_period_seconds,
            "failureThreshold": timing.probe_check_failure_threshold, "timeoutSeconds": timing.probe_check_timeout_seconds}),
    ));
    if envoy.liveness_failure_seconds > 0 {
        container.set(
            "livenessProbe",
            probe(readiness.clone(), json!({"periodSeconds": 1, "failureThreshold": envoy.liveness_failure_seconds})),
        );
    }
    container.set("readinessProbe", probe(readiness, json!({"initialDelaySeconds": 1})));
    container
}

fn variables(settings: &Settings, envoy: &Dataplane) -> Vec<Variable<'static>> {
    let of = |name: &str| format!("$({name})");
    let mut own = vec![
        ("TMPDIR", DATA_DIRECTORY.into()),
        ("DP_SERVICE_NODE_NAME", catalog::node_name(&of(env::NODE_NAME), &of(env::CLUSTER))),
        // By these the controller finds the token when the pod has gone.
        ("DP_CREDENTIAL_LOGIN_META1", format!("pod={}/{}", of(env::POD_NAMESPACE), of(env::POD_NAME))),
        ("DP_CREDENTIAL_LOGIN_META2", format!("{}={}", meta::POD_UID, of(env::POD_UID))),
        ("DP_CREDENTIAL_LOGIN_META3", format!("{}={}", meta::CLUSTER, of(env::CLUSTER))),
    ];
    own.extend(envoy.uses_health_check.then(|| ("DP_ENVOY_READY_BIND_ADDRESS", of(env::POD_IP))));
    // Consul's telemetry settings may name HOST_IP.
    let is_used = |name: &str| name == env::HOST_IP || own.iter().any(|(_, text)| text.contains(&of(name)));
    let of_pod = containers::pod_variables().filter(|variable| is_used(variable.name));
    let mut variables: Vec<_> = of_pod.collect();
    variables.extend(own.iter().map(|(name, text)| Variable::expanded(name, text.clone())));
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

fn arguments(config: &Config, settings: &Settings, envoy: &Dataplane, role: Option<(u16, &str)>) -> Vec<String> {
    let (mut flags, index, lifecycle) = (Flags::default(), role.map_or(0, |(index, _)| index), &settings.lifecycle);
    reach_consul(config, &mut flags);
    let suffix = role.map(|(_, name)| format!("-{name}")).unwrap_or_default();
    flags.set("proxy-service-id-path", format!("{DATA_DIRECTORY}/{}{suffix}", injected_pod::PROXY_ID_FILE));
    flags.set("log-level", &config.log_level);
    flags.set("log-json", config.log_json);
    flags.set("envoy-concurrency", envoy.concurrency);
    flags.set("envoy-admin-bind-port", injected_pod::ENVOY_ADMIN_PORT + index);
    if envoy.uses_health_check {
        flags.set("envoy-ready-bind-port", injected_pod::ENVOY_READY_PORT + index);
    }
    flags.set("graceful-port", lifecycle.port.saturating_add(index));
    if lifecycle.is_enabled {
        flags.set("shutdown-drain-listeners", envoy.drains_listeners);
        flags.set("shutdown-grace-period-seconds", lifecycle.shutdown_grace_seconds);
        flags.set("graceful-shutdown-path", &lifecycle.shutdown_path);
    }
    if let Some(scrape) = &settings.scrape {
        flags.set("telemetry-prom-scrape-path", &scrape.own.path);
        flags.set("telemetry-prom-merge-port", envoy.merge_port);
        scrape.app.iter().for_each(|app| {
            flags.set("telemetry-prom-service-metrics-url", format!("http://127.0.0.1:{}{}", app.port, app.path))
        });
        if let Some(tls) = &envoy.scrape_tls {
            // It takes a file as well as a folder, and has no flag for a file alone.
            flags.set("telemetry-prom-ca-certs-path", &tls.ca);
            flags.set("telemetry-prom-cert-file", &tls.certificate);
            flags.set("telemetry-prom-key-file", &tls.key);
        }
    }
    if settings.redirect.as_ref().is_some_and(|redirect| redirect.dns_on_loopback) {
        flags.set("consul-dns-bind-port", injected_pod::DNS_PORT);
    }
    let base_id = role.into_iter().flat_map(|(index, _)| ["--base-id".into(), index.to_string()]);
    // As consul-k8s passes them.
    let quoted = envoy
        .envoy_arguments
        .iter()
        .map(|word| if word.contains(' ') { json!(word).to_string() } else { word.clone() });
    let for_envoy: Vec<String> = base_id.chain(quoted).collect();
    flags.0.into_iter().chain(for_envoy.first().map(|_| "--".into())).chain(for_envoy).collect()
}

/// consul-dataplane takes one host, and learns the other servers from it.
fn reach_consul(config: &Config, flags: &mut Flags) {
    let consul = &config.consul;
    let url: http::Uri = value::list(&consul.address).next().and_then(|url| url.parse().ok()).unwrap_or_default();
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    flags.set("addresses", host);
    flags.set("grpc-port", consul.grpc_port);
    if consul.acls.enabled {
        flags.set("credential-type", "login");
        flags.set("login-auth-method", &consul.acls.auth_method);
        flags.set("login-bearer-token-path", format!("{TOKEN_DIRECTORY}/token"));
    }
    if url.scheme_str() != Some("https") {
        return flags.set("tls-disabled", true);
    }
    flags.set("tls-server-name", if consul.tls.server_name.is_empty() { host } else { &consul.tls.server_name });
    flags.set("ca-certs", format!("{DATA_DIRECTORY}/{}", injected_pod::CA_FILE));
    if !consul.tls.client_cert.secret_name.is_empty() {
        flags.set("tls-cert", format!("{CLIENT_CERT_DIRECTORY}/tls.crt"));
        flags.set("tls-key", format!("{CLIENT_CERT_DIRECTORY}/tls.key"));
    }
}
