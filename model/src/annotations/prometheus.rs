//! Where a pod tells Prometheus that its metrics are.

use super::port;
use crate::{
    contract::{keys::prometheus, scrape::Location},
    kubernetes::Pod,
};

/// Charts give the port of their metrics one of these names, for a PodMonitor or a ServiceMonitor to select.
const PORT_NAMES: [&str; 3] = ["metrics", "http-metrics", "prometheus"];
pub const DEFAULT_PATH: &str = "/metrics";

pub fn asks_to_be_scraped(pod: &Pod) -> bool {
    pod.metadata.annotation(prometheus::SCRAPE) == Some("true")
}

/// Gives `None` for a pod that does not say, or that asks not to be scraped.
pub fn location(pod: &Pod) -> Option<Location> {
    let meta = &pod.metadata;
    if meta.annotation(prometheus::SCRAPE) == Some("false") {
        return None;
    }
    let port = match meta.annotation(prometheus::PORT) {
        Some(text) => port::parse(text, pod).ok()?,
        None => PORT_NAMES.into_iter().find_map(|name| pod.port_named(name)).or_else(|| only_scraped_port(pod))?,
    };
    let path = meta.annotation(prometheus::PATH).filter(|path| !path.is_empty()).unwrap_or(DEFAULT_PATH);
    Some(Location {
        port,
        path: format!("/{}", path.trim_start_matches('/')),
        tls: meta.annotation(prometheus::SCHEME) == Some("https"),
    })
}

/// Without the annotation for the port, Prometheus scrapes every port that the pod declares.
fn only_scraped_port(pod: &Pod) -> Option<u16> {
    let mut ports = pod.ports();
    match (ports.next(), ports.next()) {
        (Some(only), None) if asks_to_be_scraped(pod) => Some(only.container_port),
        _ => None,
    }
}
