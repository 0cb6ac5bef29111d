//! Sockets: listening within limits, TLS, and copying bytes between two connections.

mod budget;
mod cgroup;
pub(crate) mod connections;
pub(crate) mod handshake;
pub(crate) mod heap;
pub(crate) mod listening;
pub(crate) mod memory_guard;
pub(crate) mod relay;
pub(crate) mod socket;
pub mod tls_stream;
