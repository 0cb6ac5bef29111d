//! Workloads, and the pods that their controllers will make of them.

use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

use super::{Meta, Pod};

/// Per-pod Services are found for this many of a workload's pods.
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

    /// Its `apiVersion`, its `kind` and its resource.
    pub fn api(self) -> (&'static str, &'static str, &'static str) {
        match self {
            Self::Pod => ("v1", "Pod", "pods"),
            Self::Deployment => ("apps/v1", "Deployment", "deployments"),
            Self::StatefulSet => ("apps/v1", "StatefulSet", "statefulsets"),
            Self::DaemonSet => ("apps/v1", "DaemonSet", "daemonsets"),
            Self::ReplicaSet => ("apps/v1", "ReplicaSet", "replicasets"),
            Self::ReplicationController => ("v1", "ReplicationController", "replicationcontrollers"),
            Self::Job => ("batch/v1", "Job", "jobs"),
            Self::CronJob => ("batch/v1", "CronJob", "cronjobs"),
            Self::Rollout => ("argoproj.io/v1alpha1", "Rollout", "rollouts"),
        }
    }

    pub fn name(self) -> &'static str {
        self.api().1
    }

    /// The group counts too: other projects have a `Job` or a `StatefulSet` of their own.
    pub fn of(api_version: &str, kind: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name() == kind && group(known.api().0) == group(api_version))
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
    let Some(part) = object.pointer(pointer).filter(|part| !part.is_null()) else { return Ok(T::default()) };
    // Keeping track of the path is slow, and only an error needs it.
    T::deserialize(part).or_else(|_| serde_path_to_error::deserialize(part)).map_err(|error| {
        let step = |path: String, segment: &serde_path_to_error::Segment| match segment {
            serde_path_to_error::Segment::Seq { index } => format!("{path}/{index}"),
            serde_path_to_error::Segment::Map { key } => crate::text::json::pointer(&path, key),
            _ => path,
        };
        Malformed { pointer: error.path().iter().fold(pointer.into(), step), cause: error.inner().to_string() }
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct Workload {
    pub kind: Kind,
    pub metadata: Meta,
    /// The template, in the workload's namespace and under its name.
    pub template: Pod,
    /// Of a StatefulSet's or an indexed Job's pods.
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

impl Workload {
    /// `namespace` is for an object that names none.
    pub fn read(kind: Kind, object: &Value, namespace: &str) -> Result<Self, Malformed> {
        let mut metadata: Meta = read(object, "/metadata")?;
        if metadata.namespace.is_empty() {
            metadata.namespace = namespace.into();
        }
        let mut template: Pod = read(object, kind.template())?;
        template.metadata.namespace.clone_from(&metadata.namespace);
        template.metadata.name.clone_from(&metadata.name);
        template.metadata.generate_name.clone_from(&metadata.generate_name);
        let scale: Scale = read(object, if kind == Kind::CronJob { "/spec/jobTemplate/spec" } else { "/spec" })?;
        let count = match kind {
            Kind::StatefulSet => Some(scale.replicas),
            _ => (scale.completion_mode == "Indexed").then_some(scale.completions),
        };
        let start = scale.ordinals.start;
        let ordinals = count.map(|count| start..start.saturating_add(count.unwrap_or(1).clamp(1, MAX_ORDINALS)));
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
            let labels = ["job-name", "batch.kubernetes.io/job-name"].map(|key| (key.into(), self.name().into()));
            common.metadata.labels.extend(labels);
        }
        self.ordinals.clone().unwrap_or(0..1).map(move |ordinal| {
            let mut pod = common.clone();
            let meta = &mut pod.metadata;
            if self.kind == Kind::StatefulSet {
                meta.name = format!("{}-{ordinal}", self.name());
                meta.labels.insert("statefulset.kubernetes.io/pod-name".into(), meta.name.clone());
                meta.labels.insert("apps.kubernetes.io/pod-index".into(), ordinal.to_string());
            } else if self.ordinals.is_some() {
                meta.labels.insert("batch.kubernetes.io/job-completion-index".into(), ordinal.to_string());
            }
            pod
        })
    }
}
