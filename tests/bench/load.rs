//! Stock clients that make load: iperf3, wrk and h2load. A request that fails ends the benchmark.

use std::process::Command;

use moorline_tests::*;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::report::quantile;

/// Both kinds of request are sent this many at once.
const CONCURRENCY: u32 = 32;
const GRPC_CONNECTIONS: u32 = 4;

/// Sends to `port`, from where a proxy must lead to the port `server`.
pub fn gigabits(port: u16, server: u16) -> f64 {
    let _server = Process::start(Command::new("iperf3").args(["-s", "-B", "127.0.0.1", "-p", &server.to_string()]));
    until("a run of iperf3", || {
        let mut client = Command::new("iperf3");
        client.args(["-J", "-t2", "-c127.0.0.1", "-p", &port.to_string()]);
        let report: Value = output(&mut client, "").printed.parse().ok()?;
        Some(report["end"]["sum_received"]["bits_per_second"].as_f64()? / 1e9)
    })
}

#[derive(Clone, Copy)]
pub enum Kind {
    Http1,
    Grpc { message_bytes: u32 },
}

pub struct Requests {
    pub per_second: f64,
    pub p99_milliseconds: f64,
}

pub fn at_top_rate(port: u16, kind: Kind) -> Requests {
    match kind {
        Kind::Http1 => on_kept_connections(port),
        Kind::Grpc { message_bytes } => grpc_calls(port, message_bytes),
    }
}

/// As many HTTP/1.1 requests as kept connections carry.
pub fn on_kept_connections(port: u16) -> Requests {
    wrk(port, &[&format!("-c{CONCURRENCY}"), "-d4s"])
}

/// As many as can be made with a new connection for each.
pub fn on_new_connections(port: u16) -> Requests {
    wrk(port, &["-c8", "-d2s", "-H", "Connection: close"])
}

fn wrk(port: u16, options: &[&str]) -> Requests {
    let printed =
        run(Command::new("wrk").args(["-t1", "--latency", &format!("http://127.0.0.1:{port}/")]).args(options));
    assert!(!printed.contains("Non-2xx") && !printed.contains("Socket errors"), "{printed}");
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

/// As many gRPC calls as a few connections carry, each with a message of that many bytes.
fn grpc_calls(port: u16, message_bytes: u32) -> Requests {
    let streams = CONCURRENCY / GRPC_CONNECTIONS;
    let options = ["-D4".into(), format!("-c{GRPC_CONNECTIONS}"), format!("-m{streams}")];
    h2load(port, Kind::Grpc { message_bytes }, &options).requests
}

pub struct Run {
    pub requests: Requests,
    /// How many were answered.
    pub count: usize,
}

/// Offers `rate` requests a second for 3 s, and takes longer if they are answered more slowly.
pub fn at_rate(port: u16, kind: Kind, rate: f64) -> Run {
    let options = [
        format!("-n{:.0}", 3.0 * rate),
        format!("-c{CONCURRENCY}"),
        format!("--rps={}", rate / f64::from(CONCURRENCY)),
        // Each connection sends every 10 ms from its start. If they started together, the requests would come in bursts.
        "--rate=1".into(),
        "--rate-period=1ms".into(),
    ];
    h2load(port, kind, &options)
}

/// gRPC puts a flag for compression and the length before each message.
fn grpc_frame(message_bytes: u32) -> Vec<u8> {
    [&[0], &message_bytes.to_be_bytes()[..], &vec![b'x'; message_bytes as usize]].concat()
}

fn h2load(port: u16, kind: Kind, options: &[String]) -> Run {
    let message = NamedTempFile::new().unwrap();
    let log = NamedTempFile::new().unwrap();
    let mut h2load = Command::new("h2load");
    if let Kind::Grpc { message_bytes } = kind {
        std::fs::write(&message, grpc_frame(message_bytes)).unwrap();
        h2load.args(["-H", "content-type: application/grpc", "-H", "te: trailers", "-d"]).arg(message.path());
    } else {
        h2load.arg("--h1");
    }
    h2load.args(options).arg("--log-file").arg(log.path());
    let printed = run(h2load.arg(format!("http://127.0.0.1:{port}/bench.Echo/Call")));
    assert_has(&printed, &[" 0 failed, 0 errored", " 0 4xx, 0 5xx"]);
    // A refusal is a 200 in gRPC too, but has no message.
    assert!(!printed.contains("(0) data"), "{printed}");

    let (before, _) = printed.split_once(" req/s").unwrap();
    let per_second = before.rsplit(' ').next().unwrap().parse().unwrap();
    // Each line of the log ends with a request's time in µs.
    let log = std::fs::read_to_string(&log).unwrap();
    let times: Vec<f64> = log.lines().map(|line| line.rsplit('\t').next().unwrap().parse().unwrap()).collect();
    // The first requests wait for the handshakes, which have a row of their own.
    let p99_milliseconds = quantile(&times[times.len() / 10..], 0.99) / 1e3;
    Run { requests: Requests { per_second, p99_milliseconds }, count: times.len() }
}
