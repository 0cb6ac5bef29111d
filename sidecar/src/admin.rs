//! The sidecar's own HTTP endpoints: its lifecycle, the kubelet's probes and its metrics.

pub(crate) mod lifecycle;
pub(crate) mod probes;
pub(crate) mod scrape;
pub(crate) mod server;
