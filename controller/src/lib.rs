//! Makes Consul's catalog equal to what the model wants, and tells pods where they stand.
//!
//! [`planner`] takes every decision and does no I/O, so that tests can drive it through any history. The other
//! modules feed it what watches see, and carry out its effects.

mod api_server;
mod election;
mod execute;
mod leader;
mod metrics;
mod observe;
pub mod planner;
mod resources;
mod suitability;
mod upkeep;

pub use election::Lease;
pub use leader::Controller;
pub use metrics::Metrics;
pub use resources::definitions::create_missing_definitions;
pub use suitability::watch_suitability;
