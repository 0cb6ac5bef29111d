//! One replica with 10,000 simulated sidecars, while pods change, and across its restart.

mod changes;
mod simulated;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::json;

use self::{
    changes::Changes,
    simulated::{Fleet, Workloads},
};
use crate::{
    connection::{Connection, in_parallel},
    pods::{LogCount, PER_SERVICE, Pods},
    report::{Target, median, quantile, record},
    stage::consul_without_limits,
    usage,
};

const SERVICES: usize = 1000;
const PODS: usize = SERVICES * PER_SERVICE;
const CHANGES_A_SECOND: u32 = 50;
const ROUNDS: usize = 3;
const CALLS_TO_CONSUL: &str = r#"moorline_request_duration_seconds_count{target="consul"}"#;

struct Bench {
    cluster: Pods,
    replica: Server,
    changes: Arc<Changes>,
    /// Whether the first pod of each service is ready. Every round turns that over.
    are_ready: bool,
}

struct Round {
    /// For each change and each of its callers, the seconds from the write to the API server until that caller had it.
    delays: Vec<f64>,
    calls_to_consul_a_second: f64,
}

impl Bench {
    /// Changes one pod of each service, and waits until every sidecar that follows it has heard.
    fn round(&mut self, fleet: &Fleet) -> Round {
        self.are_ready = !self.are_ready;
        let (status, passing) = if self.are_ready { ("True", PER_SERVICE) } else { ("False", PER_SERVICE - 1) };
        let patch = json!({"status": {"conditions": [{"type": "ContainersReady", "status": status}]}});
        let calls_before = self.replica.metric(CALLS_TO_CONSUL).unwrap();
        let started = Instant::now();
        in_parallel(0..SERVICES, 16, Connection::to_api_server, |api, service| {
            // A change counts from when it was due, so that a client which falls behind cannot hide a delay.
            let due = started + Duration::from_secs(1) * service as u32 / CHANGES_A_SECOND;
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            self.changes.note_made(service, due, passing);
            self.cluster.send(api, "PATCH", &format!("pods/pod-{}/status", service * PER_SERVICE), &patch);
        });
        let calls = self.replica.metric(CALLS_TO_CONSUL).unwrap() - calls_before;
        let calls_to_consul_a_second = calls as f64 / started.elapsed().as_secs_f64();

        soon("every change has reached its callers", || self.changes.arrivals() == fleet.size() * simulated::FOLLOWED);
        assert_eq!(fleet.ended_streams(), 0);
        Round { delays: self.changes.take_delays(), calls_to_consul_a_second }
    }

    fn seconds_until_served_after_a_restart(&mut self, fleet: &Fleet) -> f64 {
        let ended_before = fleet.ended_streams();
        let started = Instant::now();
        self.replica.process.restart();
        soon("every stream has ended", || fleet.ended_streams() >= ended_before + fleet.size());
        fleet.await_served();
        started.elapsed().as_secs_f64()
    }
}

pub fn measure() {
    let mut cluster = Pods::prepare("fleet");
    cluster.create_with_identities(0..PODS);
    let consul = consul_without_limits();
    let replica = cluster.start_replica(&consul);
    let mut registrations = LogCount::of(" pod=", &replica.process);
    soon("the pods are in Consul", || registrations.so_far() >= 2 * PODS);

    let workloads = Workloads::read(&cluster.rig.namespace, &consul, SERVICES);
    let changes = Arc::new(Changes::of_services(SERVICES));
    let mut fleet = Fleet::new(workloads, replica.stream_address(), changes.clone());
    let memory_without_sidecars = usage::resident(&replica.process);
    let mut bench = Bench { cluster, replica, changes, are_ready: true };

    fleet.grow_to(PODS / 10);
    let calls_with_few: Vec<f64> = (0..ROUNDS).map(|_| bench.round(&fleet).calls_to_consul_a_second).collect();

    fleet.grow_to(PODS);
    let [mut medians, mut p99s, mut calls, mut memory] = [const { Vec::new() }; 4];
    for _ in 0..ROUNDS {
        let round = bench.round(&fleet);
        medians.push(median(&round.delays));
        p99s.push(quantile(&round.delays, 0.99));
        calls.push(round.calls_to_consul_a_second);
        memory.push(usage::resident(&bench.replica.process));
    }
    let for_each: Vec<f64> = memory.iter().map(|all| (all - memory_without_sidecars) * 1024.0 / PODS as f64).collect();
    let within_budget = Target::AtMost(1.0);
    record("With 10,000 sidecars, a change reaches its callers, p99, s", &p99s, "The budget", &[1.0], within_budget);
    record("The same, median, s", &medians, "The budget", &[1.0], Target::None);
    record("The replica's memory for each sidecar, KiB", &for_each, "The budget", &[50.0], within_budget);
    record("All its memory then, MiB", &memory, "Itself without sidecars", &[memory_without_sidecars], Target::None);
    let with_few = "Itself with 1,000 sidecars";
    record("Its requests to Consul, each second", &calls, with_few, &calls_with_few, Target::AtMost(1.2));

    let restarts: Vec<f64> = (0..ROUNDS).map(|_| bench.seconds_until_served_after_a_restart(&fleet)).collect();
    record("All are served again after it is killed, s", &restarts, "The budget", &[30.0], within_budget);
    let peak = usage::peak_resident(&bench.replica.process);
    record("The replica's peak as they all come back, MiB", &[peak], "Itself before", &memory, Target::None);
}
