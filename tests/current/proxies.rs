//! Starts Envoys and our sidecars alike, so that one test can run with either.

use moorline_tests::*;
use serde_json::{Value, json};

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

    /// Starts an instance whose app answers with `version`.
    pub fn serve(&mut self, kind: Proxy, consul: &Consul, service: &str, version: &str) {
        let app = HttpApp::start(version);
        self.start(kind, consul, service, version, json!({"LocalServicePort": app.port}));
        self.apps.push(app);
    }

    /// Starts a caller, and gives the local port of each of its upstreams.
    pub fn call<const N: usize>(
        &mut self,
        kind: Proxy,
        consul: &Consul,
        name: &str,
        upstreams: [Value; N],
    ) -> [u16; N] {
        let ports = [(); N].map(|()| free_port());
        let mut upstreams = upstreams.to_vec();
        for (upstream, port) in upstreams.iter_mut().zip(ports) {
            upstream["LocalBindPort"] = port.into();
        }
        self.start(kind, consul, name, name, json!({"Upstreams": upstreams}));
        ports
    }

    pub fn await_envoys(&self) {
        self.envoys.iter().for_each(Envoy::await_ready);
    }
}

pub fn mesh_gateway(consul: &Consul, name: &str) -> Envoy {
    Envoy::start(consul, json!({"Kind": "mesh-gateway", "Name": name, "Address": "127.0.0.1"}))
}

/// The answer to one request on a new connection, if there is one.
pub fn ask(port: u16, path: &str, headers: &[(&str, &str)]) -> Option<Answer> {
    HttpClient::try_http_1(port)?.send("GET", path, headers, Vec::new()).ok()
}

#[track_caller]
pub fn await_only(what: &str, port: u16, app: &str) {
    soon(what, || (0..10).all(|_| ask(port, "/", &[]).is_some_and(|answer| answer.app() == app)));
}
