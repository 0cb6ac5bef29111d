//! An HTTP app, an HTTP client, Envoy, and the cases that they run through Envoy and through our sidecar.

pub mod differential;
pub mod envoy;
pub mod http_app;
pub mod http_client;
pub mod relay;
