//! Our sidecars at layer 4, beside Envoy, HAProxy and Consul's own proxy, all with mTLS and Consul's certificates.

use moorline_tests::*;

use crate::{
    apps,
    connection::{Connection, request},
    load,
    peers::{THREADS, consul_proxy, envoy, haproxy},
    report::Target,
    stage::{Figures, Stage, Way, serving},
    usage,
};

const ROUNDS: usize = 5;

/// Ours is the first. Each has that many sidecars in front of the one app on `app`.
fn ways(stage: &Stage, service: &str, replicas: usize, app: u16) -> Vec<Way> {
    let callees = (0..replicas).map(|_| stage.sidecar(service, serving(app))).collect();
    let mut ways = vec![stage.way_to(service, callees), consul_proxy::way(stage, service, replicas, app)];
    for threads in THREADS {
        ways.push(envoy::way(stage, threads, service, "tcp", replicas, app));
        ways.push(haproxy::way(stage, threads, service, replicas, app));
    }
    ways
}

fn await_every_replica(ways: &[Way]) {
    for way in ways {
        soon(&format!("{} carries requests", way.name), || (0..12).all(|_| get(way.port).is_some()));
    }
}

pub fn measure() {
    let stage = Stage::new("sidecar");
    let app = free_port();
    let _app = apps::http(&stage, app);
    measure_bulk(&stage);
    measure_kept_connections(&stage, app);
    measure_new_connections(&stage, app);
}

fn measure_bulk(stage: &Stage) {
    let app = free_port();
    let ways = ways(stage, "bulk", 1, app);
    let mut throughput = Figures::for_each_of(&ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            throughput.add(index, load::gigabits(way.port, app));
        }
    }
    throughput.record("TCP through a pair, Gbit/s", &ways, Target::AtLeast(1.15));
}

fn measure_kept_connections(stage: &Stage, app: u16) {
    let ways = ways(stage, "kept", 1, app);
    await_every_replica(&ways);

    let mut memory = Figures::for_each_of(&ways);
    for (index, way) in ways.iter().enumerate() {
        // HAProxy is no sidecar of Consul's, and is here for its speed alone.
        if !way.name.starts_with("HAProxy") {
            memory.add(index, memory_with_a_thousand_connections(way));
        }
    }

    let mut rate = Figures::for_each_of(&ways);
    let mut p99 = Figures::for_each_of(&ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            let round = load::on_kept_connections(way.port);
            rate.add(index, round.per_second);
            p99.add(index, round.p99_milliseconds);
        }
    }
    rate.record("TCP through a pair, requests a second", &ways, Target::AtLeast(1.3));
    p99.record("TCP through a pair, their p99, ms", &ways, Target::AtMost(1.0));
    memory.record("A sidecar with 1,000 TCP connections, MiB", &ways, Target::AtMost(0.25));
}

/// That of the larger process.
fn memory_with_a_thousand_connections(way: &Way) -> f64 {
    let mut open = Vec::new();
    for _ in 0..1000 {
        let mut connection = Connection::plain(way.port);
        connection.exchange(&request("GET", "/", ""));
        open.push(connection);
    }
    way.processes.iter().map(usage::resident).fold(0.0, f64::max)
}

/// With one replica, any way of keeping TLS sessions would resume every handshake.
fn measure_new_connections(stage: &Stage, app: u16) {
    let ways = ways(stage, "new", 3, app);
    await_every_replica(&ways);
    let mut rate = Figures::for_each_of(&ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            rate.add(index, load::on_new_connections(way.port).per_second);
        }
    }
    rate.record("New connections a second, over three replicas", &ways, Target::AtLeast(1.5));
}
