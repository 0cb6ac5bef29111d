//! The annotations about which sidecar a pod gets, its lifecycle and its volumes.

use std::collections::BTreeSet;

use serde_json::Value;

use super::{Reader, bad_annotation, port_clashes::FIRST_UNPRIVILEGED_PORT, scrape::served_path, seconds};
use crate::{
    annotations::{
        dataplane::{Dataplane, ScrapeTls},
        port,
    },
    config::{Config, SidecarKind, StartupProbe},
    contract::{injected_pod, keys},
    kubernetes::Pod,
    text::value,
};

/// Each further Envoy of a multi-port pod takes the next port, so the first must leave room above it.
const LAST_LIFECYCLE_PORT: u16 = 65499;

#[derive(Clone, Debug, PartialEq)]
pub struct Lifecycle {
    pub is_enabled: bool,
    /// How long the sidecar may outlive its SIGTERM.
    pub shutdown_grace_seconds: u16,
    pub port: u16,
    pub startup_path: String,
    pub shutdown_path: String,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Volumes {
    /// These go into the pod as they are written.
    pub volumes: Vec<Value>,
    /// These go into the sidecar as they are written.
    pub mounts: Vec<Value>,
    /// The containers that mount the volume which connect-init writes.
    pub shared_with: BTreeSet<String>,
}

fn number(text: &str) -> Result<u16, String> {
    text.trim().parse().map_err(|_| "a whole number up to 65535".into())
}

fn named_objects(text: &str) -> Result<Vec<Value>, String> {
    let has_own_name =
        |object: &Value| object["name"].as_str().is_some_and(|name| !injected_pod::RESERVED_NAMES.contains(&name));
    match serde_json::from_str::<Vec<Value>>(text) {
        Ok(objects) if objects.iter().all(has_own_name) => Ok(objects),
        _ => Err("a JSON list of objects, each with a name of its own".into()),
    }
}

fn container_names(text: &str, pod: &Pod) -> Result<BTreeSet<String>, String> {
    let known: BTreeSet<&str> = pod.spec.containers.iter().map(|container| container.name.as_str()).collect();
    if !value::list(text).all(|name| known.contains(name)) {
        return Err("names of this pod's containers".into());
    }
    Ok(value::list(text).map(String::from).collect())
}

fn sidecar_kind(text: &str) -> Result<SidecarKind, String> {
    match text.trim() {
        "moorline" => Ok(SidecarKind::Moorline),
        "dataplane" => Ok(SidecarKind::Dataplane),
        _ => Err(r#""moorline" or "dataplane""#.into()),
    }
}

fn must_be_native(text: &str) -> Result<(), String> {
    match value::boolean(text) {
        Ok(true) => Ok(()),
        _ => Err(r#""true", as every sidecar is a native one"#.into()),
    }
}

fn lifecycle_port(text: &str, pod: &Pod) -> Result<u16, String> {
    match port::parse(text, pod) {
        Ok(port @ FIRST_UNPRIVILEGED_PORT..=LAST_LIFECYCLE_PORT) => Ok(port),
        _ => Err(format!("a port from {FIRST_UNPRIVILEGED_PORT} to {LAST_LIFECYCLE_PORT}")),
    }
}

impl Reader<'_> {
    pub(super) fn sidecar_kind(&mut self, config: &Config) -> SidecarKind {
        let asked = self.inherited(keys::SIDECAR, sidecar_kind).unwrap_or(config.connect_inject.sidecar);
        self.unless_empty(keys::NATIVE_SIDECAR, must_be_native);
        // A pod keeps the sidecar that it was injected with.
        if !self.pod.is_injected_by_us() {
            asked
        } else if self.pod.has_moorline_sidecar() {
            SidecarKind::Moorline
        } else {
            SidecarKind::Dataplane
        }
    }

    pub(super) fn lifecycle(&mut self, config: &Config, kind: SidecarKind) -> Lifecycle {
        let pod = self.pod;
        let defaults = &config.connect_inject.sidecar_proxy.lifecycle;
        let is_enabled = self.unless_empty(keys::LIFECYCLE, value::boolean).unwrap_or(defaults.default_enabled);
        let usual_grace = match kind {
            SidecarKind::Moorline => defaults.default_shutdown_grace_period_seconds.min(injected_pod::DRAIN_SECONDS),
            SidecarKind::Dataplane => defaults.default_shutdown_grace_period_seconds,
        };

        Lifecycle {
            is_enabled,
            shutdown_grace_seconds: self.unless_empty(keys::SHUTDOWN_GRACE, seconds).unwrap_or(usual_grace),
            port: self
                .unless_empty(keys::GRACEFUL_PORT, |text| lifecycle_port(text, pod))
                .unwrap_or(defaults.default_graceful_port),
            startup_path: self
                .unless_empty(keys::STARTUP_PATH, served_path)
                .unwrap_or_else(|| defaults.default_graceful_startup_path.clone()),
            shutdown_path: self
                .unless_empty(keys::SHUTDOWN_PATH, served_path)
                .unwrap_or_else(|| defaults.default_graceful_shutdown_path.clone()),
        }
    }

    pub(super) fn volumes(&mut self) -> Volumes {
        let pod = self.pod;
        Volumes {
            volumes: self.annotation(keys::USER_VOLUMES, named_objects).unwrap_or_default(),
            mounts: self.annotation(keys::USER_MOUNTS, named_objects).unwrap_or_default(),
            shared_with: self.annotation(keys::MOUNT_VOLUME, |text| container_names(text, pod)).unwrap_or_default(),
        }
    }

    pub(super) fn dataplane(&mut self, config: &Config) -> Dataplane {
        let pod = self.pod;
        let inject = &config.connect_inject;
        let proxy = &inject.sidecar_proxy;
        let json_object = |text: &str| serde_json::from_str(text).map_err(|_| "a JSON object".into());
        Dataplane {
            envoy_arguments: self.envoy_arguments(config),
            startup_probe: self.startup_probe(config),
            concurrency: self.number_or(keys::CONCURRENCY, proxy.concurrency),
            startup_grace_seconds: self
                .number_or(keys::STARTUP_GRACE, proxy.lifecycle.default_startup_grace_period_seconds),
            liveness_failure_seconds: self.number_or(keys::LIVENESS_FAILURE, proxy.default_liveness_failure_seconds),
            merge_port: self
                .unless_empty(keys::MERGE_PORT, |text| port::parse(text, pod))
                .unwrap_or(inject.metrics.default_merged_metrics_port),
            drains_listeners: self
                .unless_empty(keys::DRAIN_LISTENERS, value::boolean)
                .unwrap_or(proxy.lifecycle.default_enable_shutdown_drain_listeners),
            uses_health_check: self.unless_empty(keys::PROXY_HEALTH_CHECK, value::boolean).unwrap_or(false),
            proxy_config: self.unless_empty(keys::PROXY_CONFIG, json_object).unwrap_or_default(),
            scrape_tls: self.scrape_tls(),
        }
    }

    fn number_or(&mut self, key: &str, default: u16) -> u16 {
        self.unless_empty(key, number).unwrap_or(default)
    }

    fn envoy_arguments(&mut self, config: &Config) -> Vec<String> {
        let text = self.pod.metadata.annotation(keys::ENVOY_ARGS).unwrap_or(&config.connect_inject.envoy_extra_args);
        shlex::split(text).unwrap_or_else(|| {
            let expected = "words as a shell reads them, with every quote closed";
            self.findings.push(bad_annotation(keys::ENVOY_ARGS, text, expected));
            Vec::new()
        })
    }

    /// consul-k8s has two ways to set this probe. The seconds until it fails, where they are given, overrule the other.
    fn startup_probe(&mut self, config: &Config) -> StartupProbe {
        let inject = &config.connect_inject;
        let defaults = &inject.dataplane_as_sidecar_init_container;
        let failure_seconds =
            self.number_or(keys::STARTUP_FAILURE, inject.sidecar_proxy.default_startup_failure_seconds);
        if failure_seconds > 0 {
            return StartupProbe {
                probe_check_period_seconds: 1,
                probe_check_failure_threshold: failure_seconds,
                ..defaults.clone()
            };
        }
        StartupProbe {
            initial_probe_check_delay_seconds: self
                .number_or(keys::PROBE_DELAY, defaults.initial_probe_check_delay_seconds),
            probe_check_period_seconds: self.number_or(keys::PROBE_PERIOD, defaults.probe_check_period_seconds),
            probe_check_failure_threshold: self.number_or(keys::PROBE_FAILURES, defaults.probe_check_failure_threshold),
            probe_check_timeout_seconds: self.number_or(keys::PROBE_TIMEOUT, defaults.probe_check_timeout_seconds),
        }
    }

    fn scrape_tls(&mut self) -> Option<ScrapeTls> {
        let given = |key| self.pod.metadata.annotation(key).filter(|text| !text.is_empty()).map(String::from);
        let ca = given(keys::SCRAPE_CA_PATH).or(given(keys::SCRAPE_CA_FILE));
        let missing_key = match (ca, given(keys::SCRAPE_CERT), given(keys::SCRAPE_KEY)) {
            (Some(ca), Some(certificate), Some(key)) => return Some(ScrapeTls { ca, certificate, key }),
            (None, None, None) => return None,
            (None, _, _) => keys::SCRAPE_CA_FILE,
            (_, None, _) => keys::SCRAPE_CERT,
            (_, _, None) => keys::SCRAPE_KEY,
        };
        let expected = "a path, as TLS for metrics needs a CA, a certificate and a key";
        self.findings.push(bad_annotation(missing_key, "", expected));
        None
    }
}
