//! The one client for Consul's API, for servers from 1.7 on: TLS, login, failover and blocking queries.

pub mod acl;
pub mod catalog;
mod client;
pub mod connect;
mod error;
pub mod grpc;
mod request;
mod settings;
mod transport;
mod watch;

pub use client::{Client, Reply};
pub use error::Error;
pub use request::Request;
pub use settings::{Credentials, Settings, Tls};
pub use watch::Watch;
