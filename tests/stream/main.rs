//! The discovery stream, between real replicas, real sidecars and simulated ones, on a real Consul.

mod access;
mod faults;
mod load;
mod rules;
mod simulated;
mod size;

use moorline_tests::*;
use serde_json::{Value, json};

/// Starts a sidecar that tries these replicas in turn, and waits until it has its stream.
fn sidecar(consul: &Consul, replicas: &[&Server], service: &str, proxy: Value) -> Sidecar {
    let addresses: Vec<String> = replicas.iter().map(|replica| replica.stream_address()).collect();
    let sidecar = Sidecar::start(consul, service, proxy, |command| {
        command.env("MOORLINE_DISCOVERY", addresses.join(","));
    });
    await_stream(&sidecar);
    sidecar
}

#[track_caller]
fn await_stream(sidecar: &Sidecar) {
    soon("the sidecar has its stream", || sidecar.stream() == "up");
}

/// The settings of a proxy in front of an app that answers with `name`.
fn serving(name: &'static str) -> Value {
    json!({"LocalServicePort": echo(name)})
}

/// The settings of a proxy with one upstream.
fn calling(upstream: &str) -> Value {
    json!({"Upstreams": [{"DestinationName": upstream, "LocalBindPort": free_port()}]})
}

fn deregister(consul: &Consul, service: &str, port: u16) {
    consul.put("catalog/deregister", &json!({"Node": "test", "ServiceID": format!("{service}-sidecar-proxy-{port}")}));
}

/// Whether several calls in a row all get this answer.
fn only_reaches(caller: &Sidecar, name: &str) -> bool {
    (0..6).all(|_| call(caller.local_port, "") == format!("{name}:"))
}
