//! Where a call goes, and whether it may: discovery chains, intentions, and the config entries beside them.

pub mod access_log;
pub mod chain;
pub mod defaults;
pub mod discovery_target;
mod duration;
pub mod header_changes;
pub mod http_match;
pub mod intentions;
pub mod jwt;
pub mod load_balancer;
pub mod mesh_entry;
pub mod path;
pub mod protocol;
pub mod retry;
pub mod route;
pub mod terminating_gateway;
pub mod upstream_config;
