//! The sidecar's own HTTP endpoints: its lifecycle, the command line's questions, the kubelet's probes and hooks, and its metrics.

mod app_client;
pub(crate) mod hooks;
pub(crate) mod lifecycle;
pub mod location;
pub(crate) mod probes;
pub(crate) mod questions;
pub(crate) mod scrape;
pub(crate) mod server;
