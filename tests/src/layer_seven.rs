//! An HTTP app, an HTTP client, and the cases that they run through Envoy and through our sidecar.

pub mod differential;
pub mod http_app;
pub mod http_client;
