//! Sockets: listening within limits, TLS, and copying bytes between two connections.

pub(crate) mod connections;
pub(crate) mod handshake;
pub(crate) mod relay;
pub(crate) mod tls_stream;
