//! The annotations about the sidecar's metrics.

use super::Reader;
use crate::{
    annotations::port,
    config::Metrics,
    contract::{
        keys,
        scrape::{Location, Scrape},
    },
    text::value,
};

fn path(text: &str) -> Result<String, String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "/-._~%?=&".contains(c);
    if text.starts_with('/') && text.chars().all(is_allowed) {
        Ok(text.into())
    } else {
        Err("a path, such as /metrics".into())
    }
}

/// A path on which a sidecar answers.
pub(super) fn served_path(text: &str) -> Result<String, String> {
    match path(text) {
        Ok(path) if !path.contains('?') => Ok(path),
        _ => Err("a path without a query".into()),
    }
}

impl Reader<'_> {
    /// Gives `None` for a pod without metrics. Its annotations are read all the same, so that a bad one is reported.
    pub(super) fn scrape(&mut self, defaults: &Metrics, app_ports: &[u16]) -> Option<Scrape> {
        let pod = self.pod;
        let is_on = self.unless_empty(keys::METRICS, value::boolean);
        let merges = self.unless_empty(keys::METRICS_MERGING, value::boolean);
        let own_port = self.unless_empty(keys::SCRAPE_PORT, |text| port::parse(text, pod));
        let own_path = self.unless_empty(keys::SCRAPE_PATH, served_path);
        let app_port = self.unless_empty(keys::APP_METRICS_PORT, |text| port::parse(text, pod));
        let app_path = self.unless_empty(keys::APP_METRICS_PATH, path);
        if !is_on.unwrap_or(defaults.default_enabled) {
            return None;
        }

        let own = Location {
            port: own_port.unwrap_or(defaults.default_prometheus_scrape_port),
            path: own_path.unwrap_or_else(|| defaults.default_prometheus_scrape_path.clone()),
        };
        let mut app = None;
        if merges.unwrap_or(defaults.default_enable_merging)
            && let Some(port) = app_port.or(app_ports.first().copied())
        {
            app = Some(Location { port, path: app_path.unwrap_or_else(|| "/metrics".into()) });
        }
        Some(Scrape { own, app })
    }
}
