//! What consul-dataplane needs beyond a pod's other settings.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::config::StartupProbe;

#[derive(Clone, Debug, PartialEq)]
pub struct Dataplane {
    pub concurrency: u16,
    pub envoy_arguments: Vec<String>,
    pub proxy_config: BTreeMap<String, Value>,
    pub uses_health_check: bool,
    pub drains_listeners: bool,
    pub startup_grace_seconds: u16,
    pub startup_probe: StartupProbe,
    /// With 0, the sidecar has no liveness probe.
    pub liveness_failure_seconds: u16,
    pub merge_port: u16,
    pub scrape_tls: Option<ScrapeTls>,
}

/// The files, in the sidecar, with which it serves its metrics over TLS.
#[derive(Clone, Debug, PartialEq)]
pub struct ScrapeTls {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}
