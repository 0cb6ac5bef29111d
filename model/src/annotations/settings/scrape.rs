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
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "/-._~%?=&".contains(c);
    (text.starts_with('/') && text.chars().all(is_plain))
        .then(|| text.into())
        .ok_or_else(|| "a path, such as /metrics".into())
}

/// One that a sidecar answers on.
pub(super) fn served_path(text: &str) -> Result<String, String> {
    path(text).ok().filter(|path| !path.contains('?')).ok_or_else(|| "a path without a query".into())
}

impl Reader<'_> {
    /// As in consul-k8s, an empty value of these is no value.
    pub(super) fn unless_empty<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        self.annotation(key, |text| (!text.is_empty()).then(|| parse(text)).transpose()).flatten()
    }

    pub(super) fn scrape(&mut self, defaults: &Metrics, app_ports: &[u16]) -> Option<Scrape> {
        let pod = self.pod;
        let is_on = self.unless_empty(keys::METRICS, value::boolean).unwrap_or(defaults.default_enabled);
        let merges =
            self.unless_empty(keys::METRICS_MERGING, value::boolean).unwrap_or(defaults.default_enable_merging);
        let own = Location {
            port: self
                .unless_empty(keys::SCRAPE_PORT, |text| port::parse(text, pod))
                .unwrap_or(defaults.default_prometheus_scrape_port),
            path: self
                .unless_empty(keys::SCRAPE_PATH, served_path)
                .unwrap_or_else(|| defaults.default_prometheus_scrape_path.clone()),
        };
        let app_port =
            self.unless_empty(keys::APP_METRICS_PORT, |text| port::parse(text, pod)).or(app_ports.first().copied());
        let app_path = self.unless_empty(keys::APP_METRICS_PATH, path).unwrap_or_else(|| "/metrics".into());
        is_on.then(|| Scrape { own, app: app_port.filter(|_| merges).map(|port| Location { port, path: app_path }) })
    }
}
