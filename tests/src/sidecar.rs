//! A sidecar as a process, without Kubernetes.

use std::{path::PathBuf, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    calls::http_get,
    consul::Consul,
    process::{Process, binary, free_port},
};

/// Registers a passing proxy of `service` on that port, and gives the instance.
pub fn register_proxy(consul: &Consul, service: &str, port: u16, mut proxy: Value) -> Value {
    proxy["DestinationServiceName"] = service.into();
    let name = format!("{service}-sidecar-proxy");
    let instance = json!({"Kind": "connect-proxy", "ID": format!("{name}-{port}"), "Service": name,
        "Address": "127.0.0.1", "Port": port, "Proxy": proxy});
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": instance}));
    instance
}

pub struct Sidecar {
    pub process: Process,
    /// The port on which it takes calls from the mesh.
    pub port: u16,
    /// The port on loopback that leads to its first upstream.
    pub local_port: u16,
    lifecycle_port: u16,
    _directory: TempDir,
}

impl Sidecar {
    /// A sidecar in front of the app on `app_port`.
    pub fn serving(consul: &Consul, service: &str, app_port: u16) -> Self {
        Self::start(consul, service, json!({"LocalServicePort": app_port}), |_| {})
    }

    /// A sidecar with one upstream.
    pub fn calling(consul: &Consul, service: &str, upstream: &str) -> Self {
        Self::start(
            consul,
            service,
            json!({"Upstreams": [{"DestinationName": upstream, "LocalBindPort": free_port()}]}),
            |_| {},
        )
    }

    /// Does what [`Sidecar::spawn`] does, and waits until the sidecar listens.
    pub fn start(consul: &Consul, service: &str, proxy: Value, adjust: impl Fn(&mut Command)) -> Self {
        let this = Self::spawn(consul, service, proxy, adjust);
        this.process.await_log("listeners are up");
        this
    }

    /// Does what [`Sidecar::start`] does, for an instance that has `version` in its meta.
    pub fn of_version(
        consul: &Consul,
        service: &str,
        version: &str,
        proxy: Value,
        adjust: impl Fn(&mut Command),
    ) -> Self {
        let this = Self::start(consul, service, proxy.clone(), adjust);
        let mut instance = register_proxy(consul, service, this.port, proxy);
        instance["Meta"]["version"] = version.into();
        consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": instance}));
        this
    }

    /// Registers a proxy with these settings, and starts its sidecar. `adjust` may change the command first.
    pub fn spawn(consul: &Consul, service: &str, proxy: Value, adjust: impl Fn(&mut Command)) -> Self {
        let directory = TempDir::new().unwrap();
        let port = free_port();
        let lifecycle_port = free_port();
        let local_port = proxy["Upstreams"][0]["LocalBindPort"].as_u64().unwrap_or(0) as u16;
        std::fs::write(
            directory.path().join("proxies.json"),
            json!([register_proxy(consul, service, port, proxy)]).to_string(),
        )
        .unwrap();
        let mut command = binary("moorline-sidecar");
        command.env("CONSUL_HTTP_ADDR", &consul.url).env("MOORLINE_DATA_DIR", directory.path());
        command.env("MOORLINE_LIFECYCLE_PORT", lifecycle_port.to_string()).env("MOORLINE_BIND_ADDRESS", "127.0.0.1");
        command.env("CONSUL_GRPC_PORT", consul.grpc_port.to_string());
        adjust(&mut command);
        Self { process: Process::start(&mut command), port, local_port, lifecycle_port, _directory: directory }
    }

    /// The folder with the files of a sidecar that `command` is about to start.
    pub fn data_directory(command: &Command) -> PathBuf {
        let (_, value) =
            command.get_envs().find(|(name, _)| *name == "MOORLINE_DATA_DIR").expect("a sidecar's command");
        value.unwrap_or_default().into()
    }

    /// What the sidecar says of its discovery stream: `up`, or why it has none.
    pub fn stream(&self) -> String {
        http_get(&format!("http://127.0.0.1:{}/moorline/stream", self.lifecycle_port)).unwrap_or_default()
    }

    /// What it has counted, as `moorline graph` reads it.
    pub fn traffic(&self) -> Value {
        let answer = http_get(&format!("http://127.0.0.1:{}/moorline/traffic", self.lifecycle_port));
        serde_json::from_str(&answer.unwrap_or_default()).unwrap_or_default()
    }
}
