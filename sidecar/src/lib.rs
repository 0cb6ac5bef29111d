//! A Consul Connect proxy at layer 4.
//!
//! `inbound` takes the calls of other pods, and `outbound` makes those of this pod's app. Both work from the local copy
//! of the mesh in `discovery`, and prove who they are through `identity`. `app` starts and stops it all.

mod admin;
mod app;
mod config;
mod discovery;
mod dns;
mod identity;
mod inbound;
mod metrics;
mod net;
mod outbound;
mod tasks;

pub use admin::lifecycle::await_start;
pub use app::run;
