//! The harness of the end-to-end tests. It panics where a test cannot go on.

#![allow(clippy::unwrap_used)]

mod app;
mod calls;
mod cgroup;
mod consul;
mod front;
mod kube;
mod layer_seven;
mod process;
mod recording;
mod rig;
mod sidecar;
mod stub;
mod text;
mod wait;

pub use app::{App, service};
pub use calls::{call, connect, echo, finish, get, http_get};
pub use cgroup::MemoryLimit;
pub use consul::{Consul, ROOT_TOKEN, acl_settings, consul_is_at_least, their_proxy};
pub use front::Front;
pub use kube::{Cluster, Namespace, condition, resources, variables_of};
pub use layer_seven::differential::Cases;
pub use layer_seven::envoy::Envoy;
pub use layer_seven::http_app::HttpApp;
pub use layer_seven::http_client::{Answer, HttpClient};
pub use layer_seven::relay::Relay;
pub use process::{Output, Process, binary, free_port, lab, output, released_file, repository, run};
pub use recording::{Body, Recorded, Recording};
pub use rig::{Rig, Server};
pub use sidecar::{Sidecar, register_proxy};
pub use stub::{Asked, Stub};
pub use text::{assert_has, items, key, page, printed_fix, text};
pub use wait::{soon, until, within};
