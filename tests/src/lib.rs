//! The harness of the end-to-end tests. It panics where a test cannot go on.

#![allow(clippy::unwrap_used)]

mod app;
mod calls;
mod consul;
mod front;
mod kube;
mod process;
mod recording;
mod rig;
mod sidecar;
mod stub;
mod wait;

pub use app::{App, service};
pub use calls::{call, connect, echo, finish, get};
pub use consul::{Consul, ROOT_TOKEN, acl_settings, consul_is_at_least, their_proxy};
pub use front::Front;
pub use kube::{Cluster, Namespace, condition, variables_of};
pub use process::{Process, binary, free_port, lab, output, repository, run};
pub use recording::{Body, Recorded, Recording};
pub use rig::{Rig, Server};
pub use sidecar::{Sidecar, register_proxy};
pub use stub::{Asked, Stub};
pub use wait::{soon, until, within};

/// An annotation or label of consul-k8s.
pub fn key(name: &str) -> String {
    format!("consul.hashicorp.com/{name}")
}

/// A file of those that were frozen at the first release.
pub fn released_file(name: &str) -> std::path::PathBuf {
    repository().join("tests/released/0ab53bc").join(name)
}

/// The body of a successful answer.
pub fn http_get(url: &str) -> Option<String> {
    let agent = ureq::Agent::config_builder().timeout_global(Some(std::time::Duration::from_secs(10))).build();
    agent.new_agent().get(url).call().ok()?.body_mut().read_to_string().ok()
}

/// The items of a JSON list; none for anything else.
pub fn items(value: &serde_json::Value) -> &[serde_json::Value] {
    value.as_array().map(Vec::as_slice).unwrap_or_default()
}

pub fn text(value: &serde_json::Value) -> &str {
    value.as_str().unwrap_or_default()
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is missing from:\n{text}");
    }
}

/// The command that a message offers as its fix.
#[track_caller]
pub fn printed_fix(message: &str) -> &str {
    let is_fix = |line: &&str| line.starts_with("kubectl") && line.contains(" label ");
    message.lines().map(str::trim).find(is_fix).unwrap_or_else(|| panic!("no command in:\n{message}"))
}
