//! Sockets: listening within limits, TLS, and copying bytes between two connections.

mod budget;
pub(crate) mod connections;
pub(crate) mod handshake;
pub(crate) mod relay;
pub(crate) mod tls_stream;
