//! Starts Envoys and our sidecars alike, so that one test can run with either.

use moorline_tests::*;
use serde_json::Value;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Proxy {
    Envoy,
    Moorline,
}

/// What runs for as long as the mesh does.
#[derive(Default)]
pub struct Running {
    pub apps: Vec<HttpApp>,
    sidecars: Vec<Sidecar>,
    envoys: Vec<Envoy>,
}

impl Running {
    pub fn start(&mut self, kind: Proxy, consul: &Consul, service: &str, version: &str, proxy: Value) {
        match kind {
            Proxy::Envoy => self.envoys.push(Envoy::sidecar(consul, service, version, proxy)),
            Proxy::Moorline => self.sidecars.push(Sidecar::of_version(consul, service, version, proxy, |_| {})),
        }
    }

    pub fn await_envoys(&self) {
        self.envoys.iter().for_each(Envoy::await_ready);
    }
}
