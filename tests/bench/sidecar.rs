//! A pair of sidecars, beside pairs of Envoy, HAProxy and Consul's own proxy, all with mTLS and Consul's certificates.

use std::{path::Path, process::Command};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    connection::{Connection, request},
    memory,
    report::{Target, median, record, spread},
};

const ROUNDS: usize = 5;
const NAMES: [&str; 4] = ["Moorline", "Envoy", "HAProxy", "consul connect proxy"];

const OURS: usize = 0;
const ALL_PEERS: [usize; 3] = [1, 2, 3];
/// These are the sidecars that Consul's users have. HAProxy is here for its speed alone.
const CONSULS_SIDECARS: [usize; 2] = [1, 3];

/// The port on which the calling side takes plain TCP, and the processes of both sides.
pub struct Pair {
    pub port: u16,
    pub processes: [Process; 2],
}

impl Pair {
    pub fn memory(&self) -> f64 {
        self.processes.iter().map(|process| memory(process, "VmRSS")).fold(0.0, f64::max)
    }
}

pub fn written(directory: &Path, name: &str, text: &str) -> String {
    std::fs::write(directory.join(name), text).unwrap();
    directory.join(name).display().to_string()
}

fn haproxy(directory: &Path, port: u16, section: &str) -> Process {
    let settings = format!(
        "global\n nbthread 2\n maxconn 4000\ndefaults\n timeout connect 5s\n timeout client 1m\n timeout server 1m\n\
         listen one\n bind 127.0.0.1:{port} {section}\n"
    );
    Process::start(Command::new("haproxy").args(["-db", "-f", &written(directory, &format!("{port}.cfg"), &settings)]))
}

/// An app that answers every request at once.
pub fn haproxy_app(directory: &Path, port: u16) -> Process {
    haproxy(directory, port, "\n mode http\n http-request return status 200 content-type text/plain string ok")
}

/// The type of one of Envoy's extensions.
pub fn typed(name: &str) -> String {
    format!("type.googleapis.com/envoy.extensions.{name}")
}

/// The files with the certificate and key of `service`, and with the CA.
fn certificate_files(consul: &Consul, directory: &Path, service: &str) -> [String; 2] {
    let leaf = consul.get(&format!("agent/connect/ca/leaf/{service}"));
    let both = [text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"])].join("\n");
    let roots = consul.get("connect/ca/roots");
    // An Envoy may be reading the files that were written for it.
    let name = fastrand::u64(..);
    [
        written(directory, &format!("{name}.pem"), &both),
        written(directory, &format!("{name}-ca.pem"), text(&roots["Roots"][0]["RootCert"])),
    ]
}

/// Envoy's common TLS context for `service`.
pub fn tls_of(consul: &Consul, directory: &Path, service: &str) -> Value {
    let [both, ca] = certificate_files(consul, directory, service);
    json!({"tls_certificates": [{"certificate_chain": {"filename": both}, "private_key": {"filename": both}}],
        "validation_context": {"trusted_ca": {"filename": ca}}})
}

fn envoy(directory: &Path, from: u16, to: u16, tls: &Value, is_server: bool) -> Process {
    let proxy =
        json!({"@type": typed("filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": "one", "cluster": "one"});
    envoy_with(directory, [from, to], tls, is_server, &proxy, json!({}))
}

/// `tls` is for the listener or else for the cluster. `proxy` is the listener's filter, and `cluster` has the further
/// settings of the cluster `one`.
pub fn envoy_with(
    directory: &Path,
    [from, to]: [u16; 2],
    tls: &Value,
    is_server: bool,
    proxy: &Value,
    mut cluster: Value,
) -> Process {
    let address = |port| json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
    let mut chain = json!({"filters": [{"name": "proxy", "typed_config": proxy}]});
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(to)}}]}]);
    cluster["name"] = "one".into();
    cluster["load_assignment"] = json!({"cluster_name": "one", "endpoints": endpoints});
    cluster["circuit_breakers"] = json!({"thresholds": [{"max_connections": 4000}]});
    let side = if is_server { "Downstream" } else { "Upstream" };
    let mut context =
        json!({"@type": typed(&format!("transport_sockets.tls.v3.{side}TlsContext")), "common_tls_context": tls});
    if is_server {
        context["require_client_certificate"] = true.into();
        chain["transport_socket"] = json!({"name": "tls", "typed_config": context});
    } else {
        cluster["transport_socket"] = json!({"name": "tls", "typed_config": context});
    }
    let settings = json!({"static_resources": {"listeners": [{"address": address(from), "filter_chains": [chain]}], "clusters": [cluster]}});
    let file = written(directory, &format!("{from}.json"), &settings.to_string());
    Process::start(Command::new("envoy").args([
        "--concurrency",
        "2",
        "--disable-hot-restart",
        "-l",
        "error",
        "-c",
        &file,
    ]))
}

/// In the order of [`NAMES`], each in front of the app at `app`.
fn pairs(consul: &Consul, directory: &Path, service: &str, app: u16) -> [Pair; 4] {
    let server = Sidecar::serving(consul, service, app);
    let caller = Sidecar::calling(consul, "caller", service);
    let ours = Pair { port: caller.local_port, processes: [server.process, caller.process] };

    let [both, ca] = certificate_files(consul, directory, service);
    let tls = tls_of(consul, directory, service);
    let pair = |start: &dyn Fn(u16, u16) -> [Process; 2]| {
        let port = free_port();
        Pair { port, processes: start(port, free_port()) }
    };
    let envoys =
        pair(&|port, public| [envoy(directory, public, app, &tls, true), envoy(directory, port, public, &tls, false)]);
    let secured = format!("ssl crt {both} ca-file {ca} verify required");
    let haproxies = pair(&|port, public| {
        [
            haproxy(directory, public, &format!("{secured}\n server app 127.0.0.1:{app}")),
            haproxy(directory, port, &format!("\n server peer 127.0.0.1:{public} {secured}")),
        ]
    });
    let built_in = pair(&|port, public| {
        let name = format!("{service}-built-in");
        register_proxy(consul, &name, public, json!({}));
        let start = |line: String| {
            Process::start(Command::new("consul").args(line.split(' ')).env("CONSUL_HTTP_ADDR", &consul.url))
        };
        [
            start(format!("connect proxy -service={name} -service-addr=127.0.0.1:{app} -listen=127.0.0.1:{public}")),
            start(format!("connect proxy -service=caller -upstream={name}:{port}")),
        ]
    });
    [ours, envoys, haproxies, built_in]
}

fn gigabits(port: u16, server: u16) -> f64 {
    let _server = Process::start(Command::new("iperf3").args(["-s", "-B", "127.0.0.1", "-p", &server.to_string()]));
    until("a run of iperf3", || {
        let mut client = Command::new("iperf3");
        client.args(["-J", "-t2", "-c127.0.0.1", "-p", &port.to_string()]);
        let report: Value = output(&mut client, "").printed.parse().ok()?;
        Some(report["end"]["sum_received"]["bits_per_second"].as_f64()? / 1e9)
    })
}

pub struct Requests {
    pub per_second: f64,
    pub p99_milliseconds: f64,
}

pub fn wrk(port: u16, options: &[&str]) -> Requests {
    let printed =
        run(Command::new("wrk").args(["-t1", "--latency", &format!("http://127.0.0.1:{port}/")]).args(options));
    assert!(!printed.contains("Non-2xx"), "{printed}");
    let after = |label| printed.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
    Requests { per_second: after("Requests/sec:").parse().unwrap(), p99_milliseconds: milliseconds(after("99%")) }
}

/// Reads a time as wrk prints it, such as `850.00us`.
fn milliseconds(time: &str) -> f64 {
    for (unit, scale) in [("us", 1e-3), ("ms", 1.0), ("s", 1e3)] {
        if let Some(number) = time.strip_suffix(unit) {
            return number.parse::<f64>().unwrap() * scale;
        }
    }
    panic!("{time} has no unit")
}

/// One measure's figure from each round, for each proxy in the order of [`NAMES`].
type Figures = [Vec<f64>; 4];

/// Records our figures beside those of the best among `peers`, which are positions in [`NAMES`].
fn record_beside_the_best(what: &str, figures: &Figures, peers: &[usize], target: Target) {
    let by_median = |left: &&usize, right: &&usize| median(&figures[**left]).total_cmp(&median(&figures[**right]));
    let best = match target {
        Target::AtMost(_) => peers.iter().min_by(by_median),
        Target::AtLeast(_) | Target::None => peers.iter().max_by(by_median),
    };
    let best = *best.unwrap();
    record(what, &figures[OURS], NAMES[best], &figures[best], target);
    for peer in ALL_PEERS {
        println!("    {}: {}", NAMES[peer], spread(&figures[peer]));
    }
}

pub fn measure() {
    let consul = Consul::start();
    let directory = tempfile::TempDir::new().unwrap();
    let web = free_port();
    let bulk = free_port();
    let _web = haproxy_app(directory.path(), web);
    let [webs, bulks] =
        [("web", web), ("bulk", bulk)].map(|(service, app)| pairs(&consul, directory.path(), service, app));
    for pair in &webs {
        soon("the pair carries a request", || get(pair.port).is_some());
    }

    let idle = webs.each_ref().map(|pair| vec![pair.memory()]);
    println!("    of our idle memory, {:.2} MiB is the process's own", memory(&webs[0].processes[1], "RssAnon"));
    let loaded = webs.each_ref().map(|pair| {
        let mut open: Vec<Connection> = Vec::new();
        for _ in 0..1000 {
            open.push(Connection::plain(pair.port));
            open.last_mut().unwrap().exchange(&request("GET", "/", ""));
        }
        vec![pair.memory()]
    });
    let mut throughput = Figures::default();
    let mut requests = Figures::default();
    let mut p99 = Figures::default();
    let mut new_connections = Figures::default();
    for _ in 0..ROUNDS {
        for proxy in 0..NAMES.len() {
            // wrk counts the opening handshakes as a stall, so the round must dwarf them for a p99 to be of requests.
            let kept_alive = wrk(webs[proxy].port, &["-c32", "-d10s"]);
            requests[proxy].push(kept_alive.per_second);
            p99[proxy].push(kept_alive.p99_milliseconds);
            new_connections[proxy].push(wrk(webs[proxy].port, &["-c8", "-d2s", "-H", "Connection: close"]).per_second);
            throughput[proxy].push(gigabits(bulks[proxy].port, bulk));
        }
    }

    record_beside_the_best("Sidecar pair, Gbit/s", &throughput, &ALL_PEERS, Target::AtLeast(1.15));
    record_beside_the_best("Sidecar pair, requests a second", &requests, &ALL_PEERS, Target::AtLeast(1.15));
    record_beside_the_best("Their p99, ms", &p99, &ALL_PEERS, Target::AtMost(1.0));
    record_beside_the_best("New connections a second", &new_connections, &ALL_PEERS, Target::AtLeast(1.5));
    record_beside_the_best("Sidecar when idle, MiB", &idle, &CONSULS_SIDECARS, Target::AtMost(0.1));
    record_beside_the_best("Sidecar with 1,000 connections, MiB", &loaded, &CONSULS_SIDECARS, Target::AtMost(0.25));
}
