//! A pair of sidecars beside a pair of Envoys, each with the same router and the same intention, for HTTP/1.1 and gRPC.

use std::time::Duration;

use moorline_tests::*;

use crate::{
    apps,
    load::{self, Kind},
    peers::{THREADS, envoy},
    report::Target,
    stage::{DENIED_PATH, Figures, Stage, Way, serving},
    usage,
};

const ROUNDS: usize = 5;

pub fn measure() {
    let stage = Stage::new("http");
    let app = free_port();
    let _app = apps::http(&stage, app);
    let by_http = ways(&stage, "http", app);
    measure_requests("HTTP/1.1", Kind::Http1, &by_http);
    measure_memory(&by_http);
    drop(by_http);

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let by_grpc = ways(&stage, "grpc", apps::grpc(&runtime));
    measure_requests("gRPC", Kind::Grpc { message_bytes: 0 }, &by_grpc);
    // Empty messages alone would hide what it costs to copy and to write a larger frame.
    measure_requests("gRPC with 4 KiB each way", Kind::Grpc { message_bytes: 4 << 10 }, &by_grpc);
}

/// Ours is the first. Each has shown that it applies the intention.
fn ways(stage: &Stage, protocol: &str, app: u16) -> Vec<Way> {
    let service = format!("by-{protocol}");
    stage.speak(&service, protocol);
    let mut ways = vec![stage.way_to(&service, vec![stage.sidecar_with_permissions(&service, serving(app))])];
    ways.extend(THREADS.map(|threads| envoy::way(stage, threads, &service, protocol, 1, app)));

    let open = if protocol == "grpc" { HttpClient::http_2 } else { HttpClient::http_1 };
    for way in &ways {
        soon("the pair listens", || connect(way.port).is_ok());
        soon("the pair carries a request", || open(way.port).get("/").status == 200);
        assert_eq!(open(way.port).get(DENIED_PATH).status, 403);
    }
    ways
}

fn processor_time(way: &Way) -> Duration {
    way.processes.iter().map(usage::processor_time).sum()
}

fn measure_requests(name: &str, kind: Kind, ways: &[Way]) {
    let mut rate = Figures::for_each_of(ways);
    let mut p99 = Figures::for_each_of(ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            let round = load::at_top_rate(way.port, kind);
            rate.add(index, round.per_second);
            p99.add(index, round.p99_milliseconds);
        }
    }
    rate.record(&format!("{name} through a pair, requests a second"), ways, Target::AtLeast(1.25));
    p99.record(&format!("{name} through a pair, their p99, ms"), ways, Target::None);

    // A proxy that is flat out handles many requests each time that it wakes, which hides what one costs.
    let half_of_envoys = rate.top_of_the_peers() / 2.0;
    let mut answered = Figures::for_each_of(ways);
    let mut cost = Figures::for_each_of(ways);
    let mut p99 = Figures::for_each_of(ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            let before = processor_time(way);
            let round = load::at_rate(way.port, kind, half_of_envoys);
            answered.add(index, round.requests.per_second / half_of_envoys);
            cost.add(index, (processor_time(way) - before).as_secs_f64() * 1e6 / round.count as f64);
            p99.add(index, round.requests.p99_milliseconds);
        }
    }
    let at_half = format!("{name} at half of Envoy's top rate");
    // The next two rows are fair only while ours keeps up as well as the best peer does.
    answered.record(&format!("{at_half}, the share of that rate reached"), ways, Target::AtLeast(0.95));
    cost.record(&format!("{at_half}, processor time for a request, µs"), ways, Target::AtMost(0.7));
    p99.record(&format!("{at_half}, p99, ms"), ways, Target::AtMost(0.8));
}

fn measure_memory(ways: &[Way]) {
    let mut memory = Figures::for_each_of(ways);
    for (index, way) in ways.iter().enumerate() {
        memory.add(index, way.processes.iter().map(usage::resident).fold(0.0, f64::max));
    }
    memory.record("A sidecar after that load, MiB", ways, Target::None);
}
