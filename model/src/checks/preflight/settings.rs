//! The settings of a consul-k8s release that a move to Moorline would change, as its injector's Deployment shows them.

use serde_json::{Value, json};

use super::Component;
use crate::{
    config::{Amounts, Config},
    finding::{Code, Finding},
    text::{quantity::Quantity, value},
};

/// One of our chart's values, and what it would have to be to do as consul-k8s does.
struct Difference {
    path: &'static str,
    theirs: Value,
}

struct Comparison<'a> {
    injector: &'a Component,
    differences: Vec<Difference>,
}

/// Gives `None` if the two agree. Below its first line, the fix is YAML for a values file.
pub fn settings_differ(injector: &Component, config: &Config) -> Option<Finding> {
    let mut comparison = Comparison { injector, differences: Vec::new() };
    comparison.compare_the_way_to_consul(config);
    comparison.compare_injection(config);
    comparison.compare_sidecars(config);
    let mut differences = comparison.differences;
    if differences.is_empty() {
        return None;
    }
    differences.sort_by_key(|difference| difference.path);

    let message = format!(
        "consul-k8s's injector {} has other settings than Moorline's values, so a move would change its pods",
        injector.path
    );
    let fix = format!("to keep them, add these to Moorline's values:{}", as_yaml(&differences));
    Some(Finding::new(Code::SettingsDiffer, message, fix))
}

/// `differences` are sorted by their paths. A value is written as JSON, which YAML reads too.
fn as_yaml(differences: &[Difference]) -> String {
    let mut yaml = String::new();
    let mut previous: Vec<&str> = Vec::new();
    for Difference { path, theirs } in differences {
        let keys: Vec<&str> = path.split('.').collect();
        let shared = keys.iter().zip(&previous).take_while(|(key, before)| key == before).count();
        for (depth, key) in keys.iter().enumerate().skip(shared) {
            yaml += &format!("\n{}{key}:", "  ".repeat(depth + 1));
        }
        yaml += &format!(" {theirs}");
        previous = keys;
    }
    yaml
}

impl Comparison<'_> {
    fn compare(&mut self, path: &'static str, ours: impl Into<Value>, theirs: impl Into<Value>) {
        let theirs = theirs.into();
        if ours.into() != theirs {
            self.differences.push(Difference { path, theirs });
        }
    }

    /// Reads the flag as a value of the same type as ours. A flag that their chart did not pass says nothing.
    fn compare_flag(&mut self, flag: &str, path: &'static str, ours: impl Into<Value>) {
        let Some(text) = self.injector.flag(flag).next() else { return };
        let ours = ours.into();
        let theirs = match ours {
            Value::Bool(_) => value::boolean(text).ok().map(Value::from),
            Value::Number(_) => text.parse::<u16>().ok().map(Value::from),
            _ => Some(text.into()),
        };
        if let Some(theirs) = theirs {
            self.compare(path, ours, theirs);
        }
    }

    fn compare_the_way_to_consul(&mut self, config: &Config) {
        let injector = self.injector;
        let consul = &config.consul;
        let uses_tls = injector.variable("CONSUL_USE_TLS") == Some("true");
        // Their host may also be a command that prints addresses.
        if let Some(host) = injector.variable("CONSUL_ADDRESSES").filter(|host| !host.starts_with("exec="))
            && let Some(port) = injector.variable("CONSUL_HTTP_PORT")
        {
            let scheme = if uses_tls { "https" } else { "http" };
            let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
            let theirs = format!("{scheme}://{host}:{port}");
            let is_theirs = |ours: &str| ours.trim_end_matches('/').replace(".svc.cluster.local:", ".svc:") == theirs;
            if !value::list(&consul.address).any(is_theirs) {
                self.compare("consul.address", consul.address.as_str(), theirs);
            }
        }
        if let Some(port) = injector.variable("CONSUL_GRPC_PORT").and_then(|port| port.parse::<u16>().ok()) {
            self.compare("consul.grpcPort", consul.grpc_port, port);
        }
        if uses_tls {
            self.compare_tls(config);
        } else if injector.variable("CONSUL_HTTP_PORT").is_some() {
            self.compare("consul.tls.caCert.secretName", consul.tls.ca_cert.secret_name.as_str(), "");
        }

        let auth_method = injector.flag("acl-auth-method").next();
        self.compare("consul.acls.enabled", consul.acls.enabled, auth_method.is_some());
        // An auth method of Moorline's own is as good. One that is named like theirs is meant to be theirs.
        let has_its_own = consul.acls.enabled && !consul.acls.auth_method.ends_with("k8s-auth-method");
        if !has_its_own && let Some(auth_method) = auth_method {
            self.compare("consul.acls.authMethod", consul.acls.auth_method.as_str(), auth_method);
        }
    }

    fn compare_tls(&mut self, config: &Config) {
        let injector = self.injector;
        let tls = &config.consul.tls;
        if tls.ca_pem.is_empty()
            && let Some(secret) = &injector.ca_secret
        {
            self.compare("consul.tls.caCert.secretName", tls.ca_cert.secret_name.as_str(), secret.name.as_str());
            self.compare("consul.tls.caCert.secretKey", tls.ca_cert.secret_key.as_str(), secret.key.as_str());
        }
        let trusts_the_systems_roots =
            injector.ca_secret.is_none() && injector.variable("CONSUL_CACERT_FILE").is_none();
        if trusts_the_systems_roots {
            self.compare("consul.tls.caCert.secretName", tls.ca_cert.secret_name.as_str(), "");
        }
        // Without a name of its own, their injector checks the certificate against the host of its address.
        let server_name = injector.variable("CONSUL_TLS_SERVER_NAME").unwrap_or_default();
        self.compare("consul.tls.serverName", tls.server_name.as_str(), server_name);
    }

    fn compare_injection(&mut self, config: &Config) {
        let injector = self.injector;
        let inject = &config.connect_inject;
        self.compare_flag("default-inject", "connectInject.default", inject.default);
        for (flag, path, ours) in [
            ("allow-k8s-namespace", "connectInject.k8sAllowNamespaces", &inject.k8s_allow_namespaces),
            ("deny-k8s-namespace", "connectInject.k8sDenyNamespaces", &inject.k8s_deny_namespaces),
        ] {
            let theirs: Vec<&str> = injector.flag(flag).collect();
            let is_same = ours.len() == theirs.len() && ours.iter().all(|name| theirs.contains(&name.as_str()));
            if !is_same {
                self.compare(path, json!(ours), theirs);
            }
        }

        let proxy = &inject.transparent_proxy;
        self.compare_flag(
            "default-enable-transparent-proxy",
            "connectInject.transparentProxy.defaultEnabled",
            proxy.default_enabled,
        );
        self.compare_flag(
            "transparent-proxy-default-overwrite-probes",
            "connectInject.transparentProxy.defaultOverwriteProbes",
            proxy.default_overwrite_probes,
        );
        // Our own plugin does for a pod all that theirs does, and all that connect-init does.
        if !inject.cni.is_moorline() {
            self.compare_flag("enable-cni", "connectInject.cni.enabled", inject.cni.enabled);
            let has_their_plugin = injector.flag("enable-cni").any(|on| on == "true");
            if has_their_plugin && injector.variable("CONSUL_DUAL_STACK") == Some("true") {
                self.compare("connectInject.cni.dualStack", inject.cni.dual_stack, true);
            }
        }
        // Their chart passes this flag only to switch it on.
        let answers_dns = injector.flag("enable-consul-dns").any(|on| on == "true");
        self.compare("dns.enableRedirection", config.dns.enable_redirection, answers_dns);

        let metrics = &inject.metrics;
        self.compare_flag("default-enable-metrics", "connectInject.metrics.defaultEnabled", metrics.default_enabled);
        self.compare_flag(
            "default-enable-metrics-merging",
            "connectInject.metrics.defaultEnableMerging",
            metrics.default_enable_merging,
        );
        self.compare_flag(
            "default-merged-metrics-port",
            "connectInject.metrics.defaultMergedMetricsPort",
            metrics.default_merged_metrics_port,
        );
        self.compare_flag(
            "default-prometheus-scrape-port",
            "connectInject.metrics.defaultPrometheusScrapePort",
            metrics.default_prometheus_scrape_port,
        );
        self.compare_flag(
            "default-prometheus-scrape-path",
            "connectInject.metrics.defaultPrometheusScrapePath",
            metrics.default_prometheus_scrape_path.as_str(),
        );
    }

    /// The shutdown's grace period is left out. Theirs runs beside the app's own shutdown, and ours after it.
    fn compare_sidecars(&mut self, config: &Config) {
        let inject = &config.connect_inject;
        let proxy = &inject.sidecar_proxy;
        let lifecycle = &proxy.lifecycle;
        let image = inject.image_consul_dataplane.as_str();
        self.compare_flag("consul-dataplane-image", "connectInject.imageConsulDataplane", image);
        self.compare_flag("envoy-extra-args", "connectInject.envoyExtraArgs", inject.envoy_extra_args.as_str());
        self.compare_flag(
            "default-envoy-proxy-concurrency",
            "connectInject.sidecarProxy.concurrency",
            proxy.concurrency,
        );
        self.compare_flag(
            "default-sidecar-proxy-startup-failure-seconds",
            "connectInject.sidecarProxy.defaultStartupFailureSeconds",
            proxy.default_startup_failure_seconds,
        );
        self.compare_flag(
            "default-sidecar-proxy-liveness-failure-seconds",
            "connectInject.sidecarProxy.defaultLivenessFailureSeconds",
            proxy.default_liveness_failure_seconds,
        );
        self.compare_flag(
            "default-enable-sidecar-proxy-lifecycle",
            "connectInject.sidecarProxy.lifecycle.defaultEnabled",
            lifecycle.default_enabled,
        );
        self.compare_flag(
            "default-enable-sidecar-proxy-lifecycle-shutdown-drain-listeners",
            "connectInject.sidecarProxy.lifecycle.defaultEnableShutdownDrainListeners",
            lifecycle.default_enable_shutdown_drain_listeners,
        );
        self.compare_flag(
            "default-sidecar-proxy-lifecycle-startup-grace-period-seconds",
            "connectInject.sidecarProxy.lifecycle.defaultStartupGracePeriodSeconds",
            lifecycle.default_startup_grace_period_seconds,
        );
        self.compare_flag(
            "default-sidecar-proxy-lifecycle-graceful-port",
            "connectInject.sidecarProxy.lifecycle.defaultGracefulPort",
            lifecycle.default_graceful_port,
        );
        self.compare_flag(
            "default-sidecar-proxy-lifecycle-graceful-shutdown-path",
            "connectInject.sidecarProxy.lifecycle.defaultGracefulShutdownPath",
            lifecycle.default_graceful_shutdown_path.as_str(),
        );
        self.compare_flag(
            "default-sidecar-proxy-lifecycle-graceful-startup-path",
            "connectInject.sidecarProxy.lifecycle.defaultGracefulStartupPath",
            lifecycle.default_graceful_startup_path.as_str(),
        );

        let Amounts { cpu, memory } = &proxy.resources.requests;
        self.compare_amount("cpu-request", "connectInject.sidecarProxy.resources.requests.cpu", cpu);
        self.compare_amount("memory-request", "connectInject.sidecarProxy.resources.requests.memory", memory);
        let Amounts { cpu, memory } = &proxy.resources.limits;
        self.compare_amount("cpu-limit", "connectInject.sidecarProxy.resources.limits.cpu", cpu);
        self.compare_amount("memory-limit", "connectInject.sidecarProxy.resources.limits.memory", memory);
    }

    /// Without its flag, consul-k8s sets no limit, which for us is a limit of 0.
    fn compare_amount(&mut self, amount: &str, path: &'static str, ours: &Option<Quantity>) {
        let flag = format!("default-sidecar-proxy-{amount}");
        let when_absent = if amount.ends_with("limit") { Some("0") } else { None };
        let text = self.injector.flag(&flag).next().or(when_absent);
        let Some(theirs) = text.and_then(|text| Quantity::parse(text).ok()) else { return };
        let is_same = ours.as_ref().is_some_and(|ours| !ours.exceeds(&theirs) && !theirs.exceeds(ours));
        if !is_same {
            self.differences.push(Difference { path, theirs: json!(theirs) });
        }
    }
}
