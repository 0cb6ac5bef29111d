//! A pair of sidecars, beside pairs of Envoy, HAProxy and Consul's own proxy, all with mTLS and Consul's certificates.

use std::{path::Path, process::Command};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    http::{Connection, request},
    memory,
    report::{Target, median, record, spread},
};

const ROUNDS: usize = 5;
const NAMES: [&str; 4] = ["Moorline", "Envoy", "HAProxy", "consul connect proxy"];

/// The port on which the calling side takes plain TCP, and the processes of both sides.
struct Pair {
    port: u16,
    processes: [Process; 2],
}

impl Pair {
    fn memory(&self) -> f64 {
        self.processes.iter().map(|process| memory(process, "VmRSS")).fold(0.0, f64::max)
    }
}

fn written(directory: &Path, name: &str, text: &str) -> String {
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

/// `tls` is the common context, for the listener or else for the cluster.
fn envoy(directory: &Path, from: u16, to: u16, tls: &Value, is_server: bool) -> Process {
    let address = |port| json!({"socket_address": {"address": "127.0.0.1", "port_value": port}});
    let typed = |name: &str| format!("type.googleapis.com/envoy.extensions.{name}");
    let proxy =
        json!({"@type": typed("filters.network.tcp_proxy.v3.TcpProxy"), "stat_prefix": "one", "cluster": "one"});
    let mut chain = json!({"filters": [{"name": "proxy", "typed_config": proxy}]});
    let endpoints = json!([{"lb_endpoints": [{"endpoint": {"address": address(to)}}]}]);
    let mut cluster = json!({"name": "one", "load_assignment": {"cluster_name": "one", "endpoints": endpoints},
        "circuit_breakers": {"thresholds": [{"max_connections": 4000}]}});
    let side = if is_server { "Downstream" } else { "Upstream" };
    let mut context =
        json!({"@type": typed(&format!("transport_sockets.tls.v3.{side}TlsContext")), "common_tls_context": tls});
    if is_server {
        context["require_client_certificate"] = true.into();
    }
    (if is_server { &mut chain } else { &mut cluster })["transport_socket"] =
        json!({"name": "tls", "typed_config": context});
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

    let leaf = consul.get(&format!("agent/connect/ca/leaf/{service}"));
    let both = written(
        directory,
        &format!("{service}.pem"),
        &[text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"])].join("\n"),
    );
    let ca = written(directory, "ca.pem", text(&consul.get("connect/ca/roots")["Roots"][0]["RootCert"]));
    let tls = json!({"tls_certificates": [{"certificate_chain": {"filename": both}, "private_key": {"filename": both}}],
        "validation_context": {"trusted_ca": {"filename": ca}}});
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
        let (_, printed) =
            output(Command::new("iperf3").args(["-J", "-t2", "-c127.0.0.1", "-p", &port.to_string()]), "");
        Some(printed.parse::<Value>().ok()?["end"]["sum_received"]["bits_per_second"].as_f64()? / 1e9)
    })
}

/// Requests a second, and their p99 in ms.
fn wrk(port: u16, options: &[&str]) -> [f64; 2] {
    let printed =
        run(Command::new("wrk").args(["-t1", "--latency", &format!("http://127.0.0.1:{port}/")]).args(options));
    let after = |label| printed.lines().find_map(|line| line.trim().strip_prefix(label)).unwrap().trim();
    let mut units = [("us", 1e-3), ("ms", 1.0), ("s", 1e3)].into_iter();
    let p99 = units.find_map(|(unit, scale)| Some(after("99%").strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    [after("Requests/sec:").parse().unwrap(), p99.unwrap()]
}

pub fn measure() {
    let consul = Consul::start();
    let directory = tempfile::TempDir::new().unwrap();
    let web = free_port();
    let bulk = free_port();
    let _web = haproxy(
        directory.path(),
        web,
        "\n mode http\n http-request return status 200 content-type text/plain string ok",
    );
    let [webs, bulks] =
        [("web", web), ("bulk", bulk)].map(|(service, app)| pairs(&consul, directory.path(), service, app));
    webs.iter().for_each(|pair| {
        soon("the pair carries a request", || ureq::get(format!("http://127.0.0.1:{}", pair.port)).call().is_ok())
    });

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
    let mut figures: [[Vec<f64>; 4]; 4] = Default::default();
    for _ in 0..ROUNDS {
        for index in 0..NAMES.len() {
            // wrk counts the opening handshakes as a stall, so the round must dwarf them for a p99 to be of requests.
            let [rate, p99] = wrk(webs[index].port, &["-c32", "-d10s"]);
            let [fresh, _] = wrk(webs[index].port, &["-c8", "-d2s", "-H", "Connection: close"]);
            let all = [gigabits(bulks[index].port, bulk), rate, p99, fresh];
            figures.iter_mut().zip(all).for_each(|(by_proxy, figure)| by_proxy[index].push(figure));
        }
    }

    let [gigabits, rate, p99, fresh] = &figures;
    let rows = [
        ("Sidecar pair, Gbit/s", gigabits, &[1, 2, 3][..], Target::AtLeast(1.15)),
        ("Sidecar pair, requests a second", rate, &[1, 2, 3], Target::AtLeast(1.15)),
        ("Their p99, ms", p99, &[1, 2, 3], Target::AtMost(1.0)),
        ("New connections a second", fresh, &[1, 2, 3], Target::AtLeast(1.5)),
        ("Sidecar when idle, MiB", &idle, &[1, 3], Target::AtMost(0.1)),
        ("Sidecar with 1,000 connections, MiB", &loaded, &[1, 3], Target::AtMost(0.25)),
    ];
    for (what, by_proxy, peers, target) in rows {
        let merit =
            |peer: &usize| median(&by_proxy[*peer]) * if matches!(target, Target::AtMost(_)) { -1.0 } else { 1.0 };
        let best = *peers.iter().max_by(|left, right| merit(left).total_cmp(&merit(right))).unwrap();
        record(what, &by_proxy[0], NAMES[best], &by_proxy[best], target);
        NAMES.iter().zip(by_proxy).skip(1).for_each(|(name, figures)| println!("    {name}: {}", spread(figures)));
    }
}
