//! The parts of a pod's spec that we write, typed so that they go straight into the patch.

use moorline_model::annotations::settings::Size;
use serde::Serialize;
use serde_json::{Value, json};

/// Keeps `text` as it is in a variable or an argument, where the kubelet would expand `$(NAME)`.
pub(crate) fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Container {
    pub name: String,
    pub image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub command: Vec<&'static str>,
    pub env: Vec<Variable>,
    pub volume_mounts: Vec<Mount>,
    pub resources: Size,
    pub termination_message_policy: &'static str,
    pub security_context: SecurityContext,
    #[serde(flatten)]
    pub sidecar: SidecarFields,
}

/// The fields of a container that only a sidecar has.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SidecarFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub restart_policy: Option<&'static str>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub ports: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lifecycle: Option<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub args: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub startup_probe: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub liveness_probe: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub readiness_probe: Option<Value>,
}

impl Container {
    pub fn mounts(&self, volume: &str) -> bool {
        self.volume_mounts.iter().any(|mount| mount.is_of(volume))
    }
}

/// An environment variable.
#[derive(Serialize)]
pub(crate) struct Variable {
    pub name: String,
    #[serde(flatten)]
    source: Source,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
enum Source {
    Value(String),
    ValueFrom(Reference),
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase", rename_all_fields = "camelCase")]
enum Reference {
    FieldRef { field_path: String },
}

impl Variable {
    pub fn text(name: &str, value: impl ToString) -> Self {
        Self::expanded(name, literal(&value.to_string()))
    }

    pub fn json(name: &str, value: &impl Serialize) -> Self {
        Self::text(name, json!(value))
    }

    /// The kubelet expands the other variables that `value` names, so it must hold no user's text.
    pub fn expanded(name: &str, value: String) -> Self {
        Self { name: name.into(), source: Source::Value(value) }
    }

    /// The kubelet fills this in from a field of the pod.
    pub fn of_pod(name: &str, field_path: &str) -> Self {
        Self { name: name.into(), source: Source::ValueFrom(Reference::FieldRef { field_path: field_path.into() }) }
    }

    /// The kubelet fills this in from an annotation of the pod.
    pub fn of_annotation(name: &str, key: &str) -> Self {
        Self::of_pod(name, &format!("metadata.annotations['{key}']"))
    }
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub(crate) enum Mount {
    Ours {
        name: &'static str,
        mount_path: &'static str,
        read_only: bool,
    },
    /// A mount from the pod's annotation, as its author wrote it.
    Users(Value),
}

impl Mount {
    pub fn is_of(&self, volume: &str) -> bool {
        matches!(self, Self::Ours { name, .. } if *name == volume)
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct SecurityContext {
    run_as_user: i64,
    run_as_group: i64,
    run_as_non_root: bool,
    allow_privilege_escalation: bool,
    read_only_root_filesystem: bool,
    capabilities: Capabilities,
    seccomp_profile: Seccomp,
}

#[derive(Serialize)]
struct Capabilities {
    drop: [&'static str; 1],
    #[serde(skip_serializing_if = "Option::is_none")]
    add: Option<[&'static str; 1]>,
}

#[derive(Serialize)]
#[serde(tag = "type")]
enum Seccomp {
    RuntimeDefault,
}

impl SecurityContext {
    /// Runs as the user and the group `id`, in a way that passes Pod Security `restricted`.
    pub fn restricted(id: i64) -> Self {
        Self {
            run_as_user: id,
            run_as_group: id,
            run_as_non_root: true,
            allow_privilege_escalation: false,
            read_only_root_filesystem: true,
            capabilities: Capabilities { drop: ["ALL"], add: None },
            seccomp_profile: Seccomp::RuntimeDefault,
        }
    }

    /// Most consul-dataplane images give their programs this file capability, and the kernel refuses to run those
    /// where it is dropped. Pod Security `restricted` allows it.
    pub fn allow_net_bind_service(&mut self) {
        self.capabilities.add = Some(["NET_BIND_SERVICE"]);
    }

    /// A capability that is added takes effect only for root.
    pub fn allow_net_admin(&mut self) {
        self.run_as_user = 0;
        self.run_as_non_root = false;
        self.capabilities.add = Some(["NET_ADMIN"]);
    }
}
