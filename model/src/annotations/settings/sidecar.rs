//! The annotations about which sidecar a pod gets, its lifecycle and its volumes.

use serde_json::Value;

use super::{Reader, bad_annotation, scrape::served_path, seconds};
use crate::{
    annotations::{
        dataplane::{Dataplane, ScrapeTls},
        port,
    },
    config::{Config, SidecarKind, StartupProbe},
    contract::{injected_pod, keys},
    text::value,
};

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
    /// Added to the pod, and to the sidecar, as they are written.
    pub volumes: Vec<Value>,
    pub mounts: Vec<Value>,
    /// The containers that mount the volume which connect-init writes.
    pub shared_with: Vec<String>,
}

fn number(text: &str) -> Result<u16, String> {
    text.trim().parse().map_err(|_| "a whole number up to 65535".into())
}

fn named_objects(text: &str) -> Result<Vec<Value>, String> {
    let objects = serde_json::from_str::<Vec<Value>>(text).ok();
    let is_own =
        |object: &Value| object["name"].as_str().is_some_and(|name| !injected_pod::RESERVED_NAMES.contains(&name));
    objects
        .filter(|objects| objects.iter().all(is_own))
        .ok_or_else(|| "a JSON list of objects, each with a name of its own".into())
}

impl Reader<'_> {
    pub(super) fn sidecar_kind(&mut self, config: &Config) -> SidecarKind {
        let kind =
            |text: &str| serde_json::from_value(text.trim().into()).map_err(|_| r#""moorline" or "dataplane""#.into());
        let asked = self.inherited(keys::SIDECAR, kind).unwrap_or(config.connect_inject.sidecar);
        let is_native = |text: &str| {
            value::boolean(text)
                .ok()
                .filter(|is| *is)
                .ok_or_else(|| r#""true", as every sidecar is a native one"#.into())
        };
        self.unless_empty(keys::NATIVE_SIDECAR, is_native);
        match (self.pod.is_injected_by_us(), self.pod.has_layer_four_sidecar()) {
            (false, _) => asked,
            (true, true) => SidecarKind::Moorline,
            (true, false) => SidecarKind::Dataplane,
        }
    }

    pub(super) fn lifecycle(&mut self, config: &Config, kind: SidecarKind) -> Lifecycle {
        let (pod, defaults) = (self.pod, &config.connect_inject.sidecar_proxy.lifecycle);
        let is_enabled = self.unless_empty(keys::LIFECYCLE, value::boolean).unwrap_or(defaults.default_enabled);
        let usual_grace = match kind {
            SidecarKind::Moorline => defaults.default_shutdown_grace_period_seconds.min(injected_pod::DRAIN_SECONDS),
            SidecarKind::Dataplane => defaults.default_shutdown_grace_period_seconds,
        };
        let port = |text: &str| {
            port::parse(text, pod)
                .ok()
                .filter(|port| (1024..65500).contains(port))
                .ok_or_else(|| "a port from 1024 to 65499".into())
        };
        Lifecycle {
            is_enabled,
            shutdown_grace_seconds: self.unless_empty(keys::SHUTDOWN_GRACE, seconds).unwrap_or(usual_grace),
            port: self.unless_empty(keys::GRACEFUL_PORT, port).unwrap_or(defaults.default_graceful_port),
            startup_path: self
                .unless_empty(keys::STARTUP_PATH, served_path)
                .unwrap_or_else(|| defaults.default_graceful_startup_path.clone()),
            shutdown_path: self
                .unless_empty(keys::SHUTDOWN_PATH, served_path)
                .unwrap_or_else(|| defaults.default_graceful_shutdown_path.clone()),
        }
    }

    pub(super) fn volumes(&mut self) -> Volumes {
        let containers = &self.pod.spec.containers;
        let known = |name: &str| containers.iter().any(|one| one.name == name).then(|| name.to_owned());
        let names = |text: &str| {
            value::list(text).map(known).collect::<Option<_>>().ok_or_else(|| "names of this pod's containers".into())
        };
        Volumes {
            volumes: self.annotation(keys::USER_VOLUMES, named_objects).unwrap_or_default(),
            mounts: self.annotation(keys::USER_MOUNTS, named_objects).unwrap_or_default(),
            shared_with: self.annotation(keys::MOUNT_VOLUME, names).unwrap_or_default(),
        }
    }

    pub(super) fn dataplane(&mut self, config: &Config) -> Dataplane {
        let (pod, inject) = (self.pod, &config.connect_inject);
        let (proxy, probe) = (&inject.sidecar_proxy, &inject.dataplane_as_sidecar_init_container);
        let words = pod.metadata.annotation(keys::ENVOY_ARGS).unwrap_or(&inject.envoy_extra_args);
        let envoy_arguments = shlex::split(words).unwrap_or_else(|| {
            self.problems.push(bad_annotation(
                keys::ENVOY_ARGS,
                words,
                "words as a shell reads them, with every quote closed",
            ));
            Vec::new()
        });
        let object = |text: &str| serde_json::from_str(text).map_err(|_| "a JSON object".into());
        let mut whole = |key, default| self.unless_empty(key, number).unwrap_or(default);
        let startup_probe = match whole(keys::STARTUP_FAILURE, proxy.default_startup_failure_seconds) {
            0 => StartupProbe {
                initial_probe_check_delay_seconds: whole(keys::PROBE_DELAY, probe.initial_probe_check_delay_seconds),
                probe_check_period_seconds: whole(keys::PROBE_PERIOD, probe.probe_check_period_seconds),
                probe_check_failure_threshold: whole(keys::PROBE_FAILURES, probe.probe_check_failure_threshold),
                probe_check_timeout_seconds: whole(keys::PROBE_TIMEOUT, probe.probe_check_timeout_seconds),
            },
            seconds => {
                StartupProbe { probe_check_period_seconds: 1, probe_check_failure_threshold: seconds, ..probe.clone() }
            }
        };
        Dataplane {
            concurrency: whole(keys::CONCURRENCY, proxy.concurrency),
            startup_grace_seconds: whole(keys::STARTUP_GRACE, proxy.lifecycle.default_startup_grace_period_seconds),
            liveness_failure_seconds: whole(keys::LIVENESS_FAILURE, proxy.default_liveness_failure_seconds),
            merge_port: self
                .unless_empty(keys::MERGE_PORT, |text| port::parse(text, pod))
                .unwrap_or(inject.metrics.default_merged_metrics_port),
            drains_listeners: self
                .unless_empty(keys::DRAIN_LISTENERS, value::boolean)
                .unwrap_or(proxy.lifecycle.default_enable_shutdown_drain_listeners),
            uses_health_check: self.unless_empty(keys::PROXY_HEALTH_CHECK, value::boolean).unwrap_or(false),
            proxy_config: self.unless_empty(keys::PROXY_CONFIG, object).unwrap_or_default(),
            scrape_tls: self.scrape_tls(),
            envoy_arguments,
            startup_probe,
        }
    }

    fn scrape_tls(&mut self) -> Option<ScrapeTls> {
        let given = |key| self.pod.metadata.annotation(key).filter(|text| !text.is_empty()).map(String::from);
        match (
            given(keys::SCRAPE_CA_PATH).or(given(keys::SCRAPE_CA_FILE)),
            given(keys::SCRAPE_CERT),
            given(keys::SCRAPE_KEY),
        ) {
            (Some(ca), Some(certificate), Some(key)) => return Some(ScrapeTls { ca, certificate, key }),
            (None, None, None) => {}
            (ca, certificate, _) => {
                let lacking = if ca.is_none() {
                    keys::SCRAPE_CA_FILE
                } else if certificate.is_none() {
                    keys::SCRAPE_CERT
                } else {
                    keys::SCRAPE_KEY
                };
                self.problems.push(bad_annotation(
                    lacking,
                    "",
                    "a path, as TLS for metrics needs a CA, a certificate and a key",
                ));
            }
        }
        None
    }
}
