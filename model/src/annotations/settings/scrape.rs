//! The annotations about the sidecar's metrics.

use super::Reader;
use crate::{
    annotations::{port, prometheus},
    config::{Metrics, SidecarKind},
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
    pub(super) fn scrape(&mut self, defaults: &Metrics, app_ports: &[u16], kind: SidecarKind) -> Option<Scrape> {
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
            tls: false,
        };
        if !merges.unwrap_or(defaults.default_enable_merging) {
            return Some(Scrape { own, app: None });
        }

        let at = |port| Location { port, path: prometheus::DEFAULT_PATH.into(), tls: false };
        // In an injected pod, Prometheus's annotations lead to the sidecar.
        let leads_to_the_app = |stated: &Location| !pod.is_injected_by_us() && stated.port != own.port;
        let stated = prometheus::location(pod).filter(leads_to_the_app);
        let mut app = match (app_port, stated) {
            (Some(port), Some(stated)) if port == stated.port => Some(stated),
            (Some(port), _) => Some(at(port)),
            (None, Some(stated)) => Some(stated),
            // The app may speak no HTTP at all, so its port is tried only if the pod itself asks.
            (None, None) if merges == Some(true) => app_ports.first().copied().map(at),
            (None, None) => None,
        };
        if let (Some(app), Some(path)) = (&mut app, app_path) {
            app.path = path;
        }
        // consul-dataplane would refuse the app's certificate.
        let app_serves_tls = app.as_ref().is_some_and(|app| app.tls);
        if app_serves_tls && kind == SidecarKind::Dataplane {
            app = None;
        }
        Some(Scrape { own, app })
    }
}
