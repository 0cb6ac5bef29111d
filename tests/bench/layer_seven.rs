//! A pair of sidecars beside a pair of Envoys, each with the same router and the same intention, for HTTP/1.1 and gRPC.

use std::time::Duration;

use moorline_tests::*;

use crate::{
    apps, load,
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
    measure_protocol(&stage, "http", app);

    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    measure_protocol(&stage, "grpc", apps::grpc(&runtime));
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

fn measure_protocol(stage: &Stage, protocol: &str, app: u16) {
    let ways = ways(stage, protocol, app);
    let (name, at_top_rate): (_, fn(u16) -> load::Requests) =
        if protocol == "grpc" { ("gRPC", load::grpc_calls) } else { ("HTTP/1.1", load::on_kept_connections) };

    let mut rate = Figures::for_each_of(&ways);
    let mut p99 = Figures::for_each_of(&ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            let round = at_top_rate(way.port);
            rate.add(index, round.per_second);
            p99.add(index, round.p99_milliseconds);
        }
    }
    rate.record(&format!("{name} through a pair, requests a second"), &ways, Target::AtLeast(1.25));
    p99.record(&format!("{name} through a pair, their p99, ms"), &ways, Target::None);

    // A proxy that is flat out handles many requests each time that it wakes, which hides what one costs.
    let half_of_envoys = rate.top_of_the_peers() / 2.0;
    let mut answered = Figures::for_each_of(&ways);
    let mut cost = Figures::for_each_of(&ways);
    let mut p99 = Figures::for_each_of(&ways);
    for _ in 0..ROUNDS {
        for (index, way) in ways.iter().enumerate() {
            let before = processor_time(way);
            let round = load::at_rate(way.port, protocol, half_of_envoys);
            answered.add(index, round.requests.per_second / half_of_envoys);
            cost.add(index, (processor_time(way) - before).as_secs_f64() * 1e6 / round.count as f64);
            p99.add(index, round.requests.p99_milliseconds);
        }
    }
    let at_half = format!("{name} at half of Envoy's top rate");
    // The next two rows are fair only while ours keeps up as well as the best peer does.
    answered.record(&format!("{at_half}, the share of that rate reached"), &ways, Target::AtLeast(0.95));
    cost.record(&format!("{at_half}, processor time for a request, µs"), &ways, Target::AtMost(0.7));
    p99.record(&format!("{at_half}, p99, ms"), &ways, Target::AtMost(0.8));

    if protocol == "http" {
        let mut memory = Figures::for_each_of(&ways);
        for (index, way) in ways.iter().enumerate() {
            memory.add(index, way.processes.iter().map(usage::resident).fold(0.0, f64::max));
        }
        memory.record("A sidecar after that load, MiB", &ways, Target::None);
    }
}
