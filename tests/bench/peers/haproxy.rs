//! HAProxy, as a peer at layer 4.

use std::process::Command;

use moorline_tests::*;

use super::with_threads;
use crate::stage::{Certificate, Stage, Way};

/// Larger buffers and the faster cipher are the usual tuning for throughput.
const TUNING: &str = "tune.bufsize 65536\n ssl-default-bind-ciphersuites TLS_AES_128_GCM_SHA256";

/// `section` is what one `listen` section holds.
pub fn start(stage: &Stage, threads: usize, section: &str) -> Process {
    let global = format!("global\n nbthread {threads}\n maxconn 4000\n {TUNING}");
    let defaults = "defaults\n timeout connect 5s\n timeout client 10m\n timeout server 10m";
    let file = stage.file("cfg", format!("{global}\n{defaults}\nlisten one\n{section}\n"));
    Process::start(Command::new("haproxy").args(["-db", "-f", &file]))
}

/// The words that give a `bind` or a `server` mutual TLS.
pub fn mutual_tls(Certificate { with_key, ca }: &Certificate) -> String {
    format!("ssl crt {with_key} ca-file {ca} verify required")
}

pub fn way(stage: &Stage, threads: usize, service: &str, replicas: usize, app: u16) -> Way {
    let port = free_port();
    let mut processes = Vec::new();
    let mut of_caller = format!(" bind 127.0.0.1:{port}\n balance roundrobin");
    for _ in 0..replicas {
        let public = free_port();
        let tls = mutual_tls(&stage.certificate(service));
        processes.push(start(stage, threads, &format!(" bind 127.0.0.1:{public} {tls}\n server app 127.0.0.1:{app}")));
        of_caller += &format!("\n server s{public} 127.0.0.1:{public} {}", mutual_tls(&stage.certificate("caller")));
    }
    processes.push(start(stage, threads, &of_caller));
    Way { name: with_threads("HAProxy", threads), port, processes }
}
