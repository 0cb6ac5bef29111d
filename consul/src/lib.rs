//! The one client for Consul's API, for servers from 1.7 on: TLS, login, failover and blocking queries.

pub mod acl;
pub mod catalog;
mod client;
pub mod config_entries;
pub mod connect;
mod error;
pub mod foreign_entries;
pub mod grpc;
mod message;
mod retry;
mod settings;
mod suitability;
mod transport;
pub mod virtual_ips;

pub use client::{Client, watch::Watch};
pub use error::Error;
pub use message::{
    reply::{Position, Reply},
    request::Request,
};
pub use retry::Retry;
pub use settings::{ClientCertificate, Credentials, Settings, Tls};
pub use suitability::Unsuited;
pub use transport::{Response, Transport};
