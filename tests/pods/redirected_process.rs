//! A sidecar with transparent proxy that runs as a process in the lab's network. Its Consul can then be the test's own, and
//! what an old one lacks can be answered in its place.

use std::{
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
};

use moorline_tests::*;
use serde_json::Value;

/// Such a sidecar takes a fixed port, so one runs at a time.
static TURN: Mutex<()> = Mutex::new(());

pub struct RedirectedProcess {
    pub sidecar: Sidecar,
    _turn: MutexGuard<'static, ()>,
}

impl RedirectedProcess {
    /// To this sidecar, every address is outside the cluster.
    pub fn start(consul: &Consul, front: &Front, service: &str, proxy: Value, redirect: &Value) -> Self {
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let sidecar = Sidecar::start(consul, service, proxy, |command| {
            std::fs::write(Sidecar::data_directory(command).join("ranges.json"), "{}").unwrap();
            command.env("CONSUL_HTTP_ADDR", &front.url).env("MOORLINE_CLUSTER", "test");
            command.env("MOORLINE_REDIRECT", redirect.to_string());
        });
        Self { sidecar, _turn: turn }
    }
}

/// Sends the TCP connections that meet `condition`, which is in the words of nftables, to a port on loopback.
pub fn redirect(table: &str, condition: &str, port: u16) {
    let chain = format!("type nat hook output priority -100; {condition} meta l4proto tcp redirect to :{port};");
    run(Command::new("nft").arg(format!("table ip {table} {{ chain output {{ {chain} }}; }}")));
}
