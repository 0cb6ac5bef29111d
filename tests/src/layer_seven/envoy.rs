//! A real Envoy that a real Consul configures.

use std::process::Command;

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    calls::http_get,
    consul::Consul,
    process::{Process, free_port},
    text::text,
    wait::soon,
};

pub struct Envoy {
    /// The port on which it takes calls from the mesh.
    pub port: u16,
    admin_port: u16,
    _process: Process,
    _bootstrap: NamedTempFile,
}

impl Envoy {
    /// The sidecar of an instance that has `version` in its meta.
    pub fn sidecar(consul: &Consul, service: &str, version: &str, mut proxy: Value) -> Self {
        proxy["DestinationServiceName"] = service.into();
        let registration = json!({"Kind": "connect-proxy", "Name": format!("{service}-sidecar-proxy"),
            "Address": "127.0.0.1", "Meta": {"version": version}, "Proxy": proxy});
        Self::start(consul, registration)
    }

    /// `registration` is for Consul's agent, and gets its id and its port here.
    pub fn start(consul: &Consul, mut registration: Value) -> Self {
        let (port, admin_port) = (free_port(), free_port());
        registration["ID"] = format!("envoy-{port}").into();
        registration["Port"] = port.into();
        consul.put("agent/service/register", &registration);

        let mut ask = Command::new("consul");
        ask.args(["connect", "envoy", "-bootstrap", "-proxy-id", text(&registration["ID"]), "-http-addr", &consul.url]);
        ask.args([format!("-grpc-addr=127.0.0.1:{}", consul.grpc_port), format!("-admin-bind=127.0.0.1:{admin_port}")]);
        ask.env("CONSUL_HTTP_TOKEN", &consul.token);
        let bootstrap = NamedTempFile::with_suffix(".json").unwrap();
        std::fs::write(&bootstrap, ask.output().unwrap().stdout).unwrap();
        let mut envoy = Command::new("envoy");
        envoy.args(["--concurrency", "1", "--disable-hot-restart", "-l", "warn", "-c"]).arg(bootstrap.path());
        Self { port, admin_port, _process: Process::start(&mut envoy), _bootstrap: bootstrap }
    }

    pub fn await_ready(&self) {
        soon("Envoy is ready", || http_get(&format!("http://127.0.0.1:{}/ready", self.admin_port)).is_some());
    }

    /// How many connections its port has taken.
    pub fn connections(&self) -> u64 {
        let url = format!("http://127.0.0.1:{}/stats?filter=_{}.downstream_cx_total", self.admin_port, self.port);
        let line = http_get(&url).unwrap_or_default();
        line.split_whitespace().nth(1).map_or(0, |count| count.parse().unwrap())
    }
}
