//! Workloads, and the pods that their controllers will make of them.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;
use serde_path_to_error::Segment;

use super::{COMPLETION_INDEX, Meta, POD_INDEX, POD_NAME, Pod};
use crate::text::json;

/// A Service can select a single pod of a StatefulSet, so this many of its pods are judged one by one. The limit keeps
/// a review of a huge workload quick.
const MAX_ORDINALS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Kind {
    Pod,
    Deployment,
    StatefulSet,
    DaemonSet,
    ReplicaSet,
    ReplicationController,
    Job,
    CronJob,
    Rollout,
}

/// How the API server names a kind of object.
#[derive(Clone, Copy, Debug)]
pub struct Api {
    pub api_version: &'static str,
    pub kind: &'static str,
    /// The plural that stands in its URLs.
    pub resource: &'static str,
}

impl Api {
    pub const CONFIG_MAPS: Self = Self { api_version: "v1", kind: "ConfigMap", resource: "configmaps" };
    pub const DEFINITIONS: Self = Self {
        api_version: "apiextensions.k8s.io/v1",
        kind: "CustomResourceDefinition",
        resource: "customresourcedefinitions",
    };
    pub const MUTATING_WEBHOOKS: Self = Self {
        api_version: "admissionregistration.k8s.io/v1",
        kind: "MutatingWebhookConfiguration",
        resource: "mutatingwebhookconfigurations",
    };
}

impl Kind {
    pub const ALL: [Self; 9] = [
        Self::Pod,
        Self::Deployment,
        Self::StatefulSet,
        Self::DaemonSet,
        Self::ReplicaSet,
        Self::ReplicationController,
        Self::Job,
        Self::CronJob,
        Self::Rollout,
    ];

    pub fn api(self) -> Api {
        let (api_version, kind, resource) = match self {
            Self::Pod => ("v1", "Pod", "pods"),
            Self::Deployment => ("apps/v1", "Deployment", "deployments"),
            Self::StatefulSet => ("apps/v1", "StatefulSet", "statefulsets"),
            Self::DaemonSet => ("apps/v1", "DaemonSet", "daemonsets"),
            Self::ReplicaSet => ("apps/v1", "ReplicaSet", "replicasets"),
            Self::ReplicationController => ("v1", "ReplicationController", "replicationcontrollers"),
            Self::Job => ("batch/v1", "Job", "jobs"),
            Self::CronJob => ("batch/v1", "CronJob", "cronjobs"),
            Self::Rollout => ("argoproj.io/v1alpha1", "Rollout", "rollouts"),
        };
        Api { api_version, kind, resource }
    }

    pub fn name(self) -> &'static str {
        self.api().kind
    }

    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        Self::in_group(group(api_version), kind)
    }

    /// The group counts too, because other projects have a `Job` or a `StatefulSet` of their own.
    pub fn in_group(api_group: &str, kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name() == kind && group(known.api().api_version) == api_group)
    }

    /// The JSON pointer to the pod template.
    pub fn template(self) -> &'static str {
        match self {
            Self::Pod => "",
            Self::CronJob => "/spec/jobTemplate/spec/template",
            _ => "/spec/template",
        }
    }

    pub fn runs_to_completion(self) -> bool {
        matches!(self, Self::Job | Self::CronJob)
    }
}

pub fn group(api_version: &str) -> &str {
    api_version.split_once('/').map_or("", |(group, _)| group)
}

/// A field of an object that does not have the type that Kubernetes gives it.
#[derive(Clone, Debug, PartialEq)]
pub struct Malformed {
    pub pointer: String,
    pub cause: String,
}

/// Reads the part of `object` at `pointer`. An absent part is the default.
pub fn read<T: DeserializeOwned + Default>(object: &Value, pointer: &str) -> Result<T, Malformed> {
    let part = match object.pointer(pointer) {
        None | Some(Value::Null) => return Ok(T::default()),
        Some(part) => part,
    };
    if let Ok(value) = T::deserialize(part) {
        return Ok(value);
    }
    // Keeping track of the path is slow, so only a part that has failed is read again with it.
    serde_path_to_error::deserialize(part).map_err(|error| {
        let mut pointer = pointer.to_owned();
        for segment in error.path() {
            match segment {
                Segment::Seq { index } => pointer = format!("{pointer}/{index}"),
                Segment::Map { key } => pointer = json::pointer(&pointer, key),
                Segment::Enum { .. } | Segment::Unknown => {}
            }
        }
        Malformed { pointer, cause: error.inner().to_string() }
    })
}

/// Reads the pod or the pod template at `pointer`, with its details.
pub fn read_pod(object: &Value, pointer: &str) -> Result<Pod, Malformed> {
    let mut pod: Pod = read(object, pointer)?;
    pod.add_details(read(object, &format!("{pointer}/spec"))?);
    Ok(pod)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: Kind,
    pub metadata: Meta,
    /// The template, in the workload's namespace and under its name.
    pub template: Pod,
    /// The numbers of a StatefulSet's or an indexed Job's pods. Other workloads' pods are all alike.
    ordinals: Option<std::ops::Range<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Scale {
    replicas: Option<u32>,
    completions: Option<u32>,
    completion_mode: String,
    ordinals: Ordinals,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Ordinals {
    start: u32,
}

impl Scale {
    fn ordinals_of(&self, kind: Kind) -> Option<std::ops::Range<u32>> {
        let count = if kind == Kind::StatefulSet {
            self.replicas
        } else if self.completion_mode == "Indexed" {
            self.completions
        } else {
            return None;
        };
        let count = count.unwrap_or(1).clamp(1, MAX_ORDINALS);
        Some(self.ordinals.start..self.ordinals.start.saturating_add(count))
    }
}

impl Workload {
    /// `namespace` is for an object that names none.
    pub fn read(kind: Kind, object: &Value, namespace: &str) -> Result<Self, Malformed> {
        let mut metadata: Meta = read(object, "/metadata")?;
        if metadata.namespace.is_empty() {
            metadata.namespace = namespace.into();
        }
        let mut template = read_pod(object, kind.template())?;
        template.metadata.namespace.clone_from(&metadata.namespace);
        template.metadata.name.clone_from(&metadata.name);
        template.metadata.generate_name.clone_from(&metadata.generate_name);
        let scale: Scale = read(object, if kind == Kind::CronJob { "/spec/jobTemplate/spec" } else { "/spec" })?;
        let ordinals = scale.ordinals_of(kind);
        Ok(Self { kind, metadata, template, ordinals })
    }

    pub fn of_pod(pod: Pod) -> Self {
        Self { kind: Kind::Pod, metadata: pod.metadata.clone(), template: pod, ordinals: None }
    }

    /// The name, or the stem of a generated one.
    pub fn name(&self) -> &str {
        if self.metadata.name.is_empty() { &self.metadata.generate_name } else { &self.metadata.name }
    }

    /// Its pods as far as they differ, with the labels that controllers add.
    pub fn pods(&self) -> impl Iterator<Item = Pod> {
        let mut common = self.template.clone();
        if self.kind == Kind::Job {
            for key in ["job-name", "batch.kubernetes.io/job-name"] {
                common.metadata.labels.insert(key.into(), self.name().into());
            }
        }
        self.ordinals.clone().unwrap_or(0..1).map(move |ordinal| {
            let mut pod = common.clone();
            let meta = &mut pod.metadata;
            if self.kind == Kind::StatefulSet {
                meta.name = format!("{}-{ordinal}", self.name());
                meta.labels.insert(POD_NAME.into(), meta.name.clone());
                meta.labels.insert(POD_INDEX.into(), ordinal.to_string());
            } else if self.ordinals.is_some() {
                meta.labels.insert(COMPLETION_INDEX.into(), ordinal.to_string());
            }
            pod
        })
    }
}
