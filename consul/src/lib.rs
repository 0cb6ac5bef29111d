//! The one client for Consul's API, for servers from 1.7 on: TLS, login, failover and blocking queries.

pub mod acl;
pub mod catalog;
mod client;
pub mod connect;
mod error;
pub mod grpc;
mod item;
mod limit;
mod reply;
mod request;
mod retry;
mod servers;
mod settings;
mod suitability;
mod transport;
pub mod virtual_ips;
mod wait_limit;
mod watch;

pub use client::Client;
pub use error::Error;
pub use reply::Reply;
pub use request::Request;
pub use retry::Retry;
pub use settings::{Credentials, Settings, Tls};
pub use suitability::Unsuited;
pub use watch::Watch;
