//! The paths that a proxy serves without mTLS, in the shape of Consul's API.

use serde::{Deserialize, Serialize};

use crate::{
    contract::{
        keys,
        probe::{Action, HttpGet, Probe},
    },
    kubernetes::Pod,
    text::json::or_default,
};

/// The `Expose` of a proxy's registration, or of a config entry.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct Expose {
    #[serde(deserialize_with = "or_default")]
    pub paths: Vec<ExposedPath>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ExposedPath {
    pub listener_port: u16,
    pub local_path_port: u16,
    pub path: String,
    /// What the app speaks there: `http`, unless this says `http2`.
    #[serde(skip_serializing)]
    pub protocol: String,
}

impl Expose {
    pub fn of_probes(probes: &[Probe]) -> Self {
        let mut paths = Vec::new();
        for probe in probes {
            if let Action::Http(HttpGet { path, .. }) = &probe.action {
                // Envoy matches the path without its query.
                let path = path.split('?').next().unwrap_or_default().into();
                paths.push(ExposedPath {
                    listener_port: probe.listener,
                    local_path_port: probe.port,
                    path,
                    ..ExposedPath::default()
                });
            }
        }
        Self { paths }
    }

    /// The paths that the webhook has recorded in the pod.
    pub fn of_pod(pod: &Pod) -> Self {
        let recorded = pod.metadata.annotation(keys::EXPOSED_PATHS).unwrap_or_default();
        serde_json::from_str(recorded).unwrap_or_default()
    }
}
