//! Makes Consul's catalog equal to what the model wants, and tells pods where they stand.
//!
//! [`planner`] takes every decision and does no I/O, so that tests can drive it through any history. The other
//! modules feed it what watches see, and carry out its tasks.

mod catalog_watch;
mod executor;
mod imports;
mod leader;
mod lease;
mod metrics;
pub mod planner;
mod suitability;
mod survey;
mod tokens;
mod virtual_ips;

pub use leader::Controller;
pub use lease::Lease;
pub use metrics::Metrics;
pub use suitability::watch_suitability;
