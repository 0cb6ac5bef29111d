//! The parts of a pod's spec that we write, typed so that they go straight into the patch.

use std::borrow::Cow;

use moorline_model::annotations::settings::Size;
use serde::Serialize;
use serde_json::{Map, Value};

/// The kubelet expands `$(NAME)` in a variable or an argument, so `$` is doubled to stay text.
pub(crate) fn literal(text: impl ToString) -> String {
    let text = text.to_string();
    if text.contains('$') { text.replace('$', "$$") } else { text }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Container<'a> {
    pub name: Cow<'a, str>,
    pub image: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub image_pull_policy: Option<&'a str>,
    #[serde(skip_serializing_if = "<[_]>::is_empty")]
    pub command: &'static [&'static str],
    pub env: Vec<Variable<'a>>,
    pub volume_mounts: Vec<Mount<'a>>,
    pub resources: Cow<'a, Size>,
    pub termination_message_policy: &'static str,
    pub security_context: SecurityContext,
    /// The fields that only some have.
    #[serde(flatten)]
    pub more: Map<String, Value>,
}

impl Container<'_> {
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.more.insert(field.into(), value.into());
    }
}

#[derive(Serialize)]
pub(crate) struct Variable<'a> {
    pub name: &'a str,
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
    FieldRef { field_path: Cow<'static, str> },
}

impl<'a> Variable<'a> {
    pub fn text(name: &'a str, value: impl ToString) -> Self {
        Self::expanded(name, literal(value))
    }

    pub fn json(name: &'a str, value: &impl Serialize) -> Self {
        Self::text(name, serde_json::to_string(value).unwrap_or_default())
    }

    /// `value` may name other variables, so it must hold no user's text.
    pub fn expanded(name: &'a str, value: String) -> Self {
        Self { name, source: Source::Value(value) }
    }

    pub fn of_pod(name: &'a str, path: impl Into<Cow<'static, str>>) -> Self {
        Self { name, source: Source::ValueFrom(Reference::FieldRef { field_path: path.into() }) }
    }
}

#[derive(Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub(crate) enum Mount<'a> {
    Ours { name: &'static str, mount_path: &'static str, read_only: bool },
    Users(&'a Value),
}

impl Mount<'_> {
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
    /// Passes Pod Security `restricted`.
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
        (self.run_as_user, self.run_as_non_root, self.capabilities.add) = (0, false, Some(["NET_ADMIN"]));
    }
}
