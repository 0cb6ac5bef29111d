//! Serves the discovery stream. Every replica does, whether it leads or not.
//!
//! `listener` takes sidecars' connections, and `session` serves one stream. `hub` keeps one answer for each key, however
//! many sidecars have subscribed to it. The answers come from `cluster`, which holds the caches of Kubernetes, and from
//! `consul`, which decides when to read what. `app` starts it all.

mod app;
mod cluster;
mod codec;
mod consul;
mod hub;
mod listener;
mod metrics;
mod session;
mod status;

pub use app::Discovery;
pub use metrics::Metrics;
pub use status::Status;
