//! What consul-dataplane needs beyond a pod's other settings.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    catalog::or_default,
    config::StartupProbe,
    k8s::Pod,
    keys,
    probe::{Action, Probe},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Dataplane {
    pub concurrency: u16,
    pub envoy_arguments: Vec<String>,
    pub proxy_config: BTreeMap<String, Value>,
    pub uses_health_check: bool,
    pub drains_listeners: bool,
    pub startup_grace_seconds: u16,
    pub startup_probe: StartupProbe,
    /// 0 for no such probe.
    pub liveness_failure_seconds: u16,
    pub merge_port: u16,
    pub scrape_tls: Option<ScrapeTls>,
}

/// Paths in the sidecar.
#[derive(Clone, Debug, PartialEq)]
pub struct ScrapeTls {
    pub ca: String,
    pub certificate: String,
    pub key: String,
}

/// The paths that Envoy passes on without mTLS, in the shape of Consul's `Proxy.Expose`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Expose {
    #[serde(deserialize_with = "or_default")]
    pub paths: Vec<ExposedPath>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExposedPath {
    listener_port: u16,
    local_path_port: u16,
    path: String,
}

impl Expose {
    pub fn of_probes(probes: &[Probe]) -> Self {
        let exposed = |probe: &Probe| {
            let Action::Http { path, .. } = &probe.action else { return None };
            // Envoy matches the path without its query.
            let path = path.split('?').next()?.into();
            Some(ExposedPath { listener_port: probe.listener, local_path_port: probe.port, path })
        };
        Self { paths: probes.iter().filter_map(exposed).collect() }
    }

    /// As the webhook recorded them.
    pub fn of_pod(pod: &Pod) -> Self {
        pod.metadata
            .annotation(keys::EXPOSED_PATHS)
            .and_then(|text| serde_json::from_str(text).ok())
            .unwrap_or_default()
    }
}

/// What the kubelet gives a pod with the default DNS policy.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterDns {
    servers: Vec<String>,
    /// Without the first, which is the pod's own namespace under the second.
    searches: Vec<String>,
}

impl ClusterDns {
    /// From the `resolv.conf` of such a pod; `None` for any other.
    pub fn read(text: &str) -> Option<Self> {
        let values = |key| {
            text.lines()
                .filter_map(move |line| line.strip_prefix(key))
                .flat_map(str::split_whitespace)
                .map(String::from)
        };
        let (servers, searches): (Vec<_>, Vec<_>) =
            (values("nameserver").take(2).collect(), values("search").skip(1).collect());
        (!servers.is_empty() && searches.first()?.starts_with("svc.")).then_some(Self { servers, searches })
    }

    /// A `dnsConfig` that asks consul-dataplane first. It refuses what is not Consul's, and the next server is asked.
    pub fn behind_dataplane(&self, namespace: &str) -> Value {
        let own = self.searches.first().map(|services| format!("{namespace}.{services}"));
        json!({
            "nameservers": Vec::from_iter(["127.0.0.1".into()].into_iter().chain(self.servers.clone())),
            "searches": Vec::from_iter(own.into_iter().chain(self.searches.clone())),
            "options": [{"name": "ndots", "value": "5"}],
        })
    }
}
