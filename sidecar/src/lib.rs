//! A Consul Connect proxy.
//!
//! `inbound` takes the calls of other pods, and `outbound` makes those of this pod's app. Both work from the local copy
//! of the mesh in `discovery`, obey the config entries in `guards`, and prove who they are through `identity`. For a
//! service that speaks HTTP, both carry its requests through `layer_seven`. `app` starts and stops it all.

mod admin;
mod app;
mod config;
mod discovery;
mod dns;
mod guards;
mod identity;
mod inbound;
mod layer_seven;
mod metrics;
mod net;
mod outbound;
mod tasks;

use moorline_process::block_on;

pub use self::net::heap::HEAP;
// These two parse what a peer sends, and `make fuzz` reaches them here.
pub use self::{admin::location, net::tls_stream};

/// Runs the sidecar until it gets SIGTERM.
///
/// This is not `async`, because much of the sidecar's code would be compiled a second time if `main` awaited it.
pub fn run() -> anyhow::Result<()> {
    block_on(app::run())
}

/// Returns once the running sidecar's listeners are up.
pub fn await_start() -> anyhow::Result<()> {
    block_on(admin::lifecycle::await_start())
}
