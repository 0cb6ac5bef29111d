//! The paths that Envoy serves without mTLS, in the shape of Consul's API.

use serde::{Deserialize, Serialize};

use crate::{
    contract::{
        keys,
        probe::{Action, Probe},
    },
    kubernetes::Pod,
    text::json::or_default,
};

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
