//! The consul-dataplane that `LAB_DATAPLANE` names, with its Envoy: the sidecar that consul-k8s injects.

use std::process::Command;

use moorline_tests::*;
use serde_json::Value;

use crate::stage::Stage;

pub const NEEDS: &str = "`LAB_DATAPLANE` and `LAB_CONSUL`";

pub struct Dataplane(pub Process);

pub fn is_supplied() -> bool {
    std::env::var_os("LAB_DATAPLANE").is_some() && consul_is_at_least(1, 14)
}

impl Dataplane {
    pub fn start(stage: &Stage, service: &str, proxy: Value) -> Self {
        let instance = register_proxy(&stage.consul, service, free_port(), proxy);
        let mut command = Command::new(std::env::var_os("LAB_DATAPLANE").unwrap());
        command.args(["-addresses=127.0.0.1", "-tls-disabled", "-service-node-name=test", "-envoy-concurrency=1"]);
        command.args([
            format!("-grpc-port={}", stage.consul.grpc_port),
            format!("-proxy-service-id={}", text(&instance["ID"])),
            format!("-envoy-admin-bind-port={}", free_port()),
            format!("-graceful-port={}", free_port()),
        ]);
        Self(Process::start(&mut command))
    }
}

impl Drop for Dataplane {
    /// If it were killed, its Envoy would live on.
    fn drop(&mut self) {
        self.0.signal("TERM");
        self.0.await_exit();
    }
}
