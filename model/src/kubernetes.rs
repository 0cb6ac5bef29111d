//! Kubernetes objects, trimmed to the fields that the rules read. They are never written back.

mod backend;
mod details;
mod limit_range;
mod monitor;
mod node;
mod pod;
pub mod selector;
mod service;
mod shared;
pub mod workload;

use std::collections::BTreeMap;

pub use backend::Backend;
pub use details::*;
pub use limit_range::*;
pub use monitor::{Monitor, MonitorEndpoint, MonitorKind, MonitorSpec};
pub use node::*;
pub use pod::*;
use serde::Deserialize;
pub use service::*;
pub use shared::{PodParts, Shared};

/// Kubernetes gives each pod of a StatefulSet the first two labels, and each of an indexed Job the third.
const POD_NAME: &str = "statefulset.kubernetes.io/pod-name";
const POD_INDEX: &str = "apps.kubernetes.io/pod-index";
const COMPLETION_INDEX: &str = "batch.kubernetes.io/job-completion-index";

pub type Labels = BTreeMap<String, String>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "camelCase")]
pub struct Meta {
    pub name: String,
    pub generate_name: String,
    pub namespace: String,
    pub uid: String,
    pub resource_version: String,
    pub labels: Shared<Labels>,
    pub annotations: Shared<Labels>,
    pub deletion_timestamp: Option<String>,
}

impl Meta {
    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.get(key).map(String::as_str)
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    /// The object as `namespace/name`. At admission a controller's pod has only the stem of its name.
    pub fn path(&self) -> String {
        let name = if self.name.is_empty() { self.generate_name.trim_end_matches('-') } else { &self.name };
        format!("{}/{name}", self.namespace)
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Namespace {
    pub metadata: Meta,
}
