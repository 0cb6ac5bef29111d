//! Consul's own proxy, as a peer at layer 4.

use std::process::Command;

use moorline_tests::*;
use serde_json::json;

use crate::stage::{Stage, Way};

fn start(stage: &Stage, options: &str) -> Process {
    let mut command = Command::new("consul");
    command.args(["connect", "proxy"]).args(options.split(' ')).env("CONSUL_HTTP_ADDR", &stage.consul.url);
    Process::start(&mut command)
}

pub fn way(stage: &Stage, service: &str, replicas: usize, app: u16) -> Way {
    // It finds its callees in Consul, where it must not find ours.
    let service = format!("{service}-built-in");
    let mut processes = Vec::new();
    for _ in 0..replicas {
        let public = free_port();
        register_proxy(&stage.consul, &service, public, json!({}));
        processes.push(start(
            stage,
            &format!("-service={service} -service-addr=127.0.0.1:{app} -listen=127.0.0.1:{public}"),
        ));
    }
    let port = free_port();
    processes.push(start(stage, &format!("-service=caller -upstream={service}:{port}")));
    Way { name: "consul connect proxy".into(), port, processes }
}
