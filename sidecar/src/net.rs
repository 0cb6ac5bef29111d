//! Sockets: listening within limits, TLS, and copying bytes between two connections.

pub(crate) mod ciphers;
pub(crate) mod connections;
pub(crate) mod relay;
pub(crate) mod tls_stream;
