//! The memory of sidecars that speak HTTP, beside Envoys with one thread, which is their smallest.

use std::{sync::Arc, time::Duration};

use moorline_tests::*;
use tokio_rustls::rustls::ClientConfig;

use crate::{
    apps::{self, Callees},
    connection::{Connection, request},
    peers::{
        dataplane::{self, Dataplane},
        envoy,
    },
    report::{Target, record, record_not_run},
    stage::{Keys, Stage, calling, serving},
    usage,
};

const ROUNDS: usize = 2;
const REPLICAS: usize = 3;
const SIDECARS_ON_A_NODE: usize = 20;
const CONNECTIONS: usize = 1000;
/// This lets either sidecar give back what it no longer needs. It is too short for one to close a caller's or a callee's
/// idle connection.
const REST: Duration = Duration::from_secs(10);

/// A local port for each of the callees.
fn upstreams(callees: &Callees) -> Vec<(String, u16)> {
    callees.services.iter().map(|(service, _)| (service.clone(), free_port())).collect()
}

fn envoy_calling(stage: &Stage, service: &str, callees: &Callees, upstreams: &[(String, u16)]) -> Process {
    let mut envoy = envoy::Settings::of(stage, service);
    envoy.serve("http", free_port(), free_port());
    for ((callee, instances), (_, port)) in callees.services.iter().zip(upstreams) {
        envoy.call(callee, "http", *port, instances);
    }
    envoy.start(1)
}

/// Starts the sidecars of one node, has each call every callee, and gives their summed memory.
fn node_with<S>(callees: &Callees, start: impl Fn(&str, &[(String, u16)]) -> S, process: fn(&S) -> &Process) -> f64 {
    let mut sidecars = Vec::new();
    for index in 0..SIDECARS_ON_A_NODE {
        let upstreams = upstreams(callees);
        sidecars.push(start(&format!("caller-{index}"), &upstreams));
        for (_, port) in upstreams {
            soon("the callee answers", || get(port).is_some());
            // That is enough to reach each of its replicas.
            let mut connection = Connection::plain(port);
            for _ in 0..4 * REPLICAS {
                connection.exchange(&request("GET", "/", ""));
            }
        }
    }
    std::thread::sleep(REST);
    sidecars.iter().map(|sidecar| usage::proportional(process(sidecar))).sum()
}

pub fn of_a_node() {
    let stage = Stage::new("node");
    let callees = Callees::start(&stage, 10, REPLICAS);
    let mut ours = Vec::new();
    let mut envoys = Vec::new();
    for _ in 0..ROUNDS {
        let start = |service: &str, upstreams: &[_]| stage.sidecar(service, calling(upstreams));
        ours.push(node_with(&callees, start, |sidecar| &sidecar.process));
        let start = |service: &str, upstreams: &[_]| envoy_calling(&stage, service, &callees, upstreams);
        envoys.push(node_with(&callees, start, |process| process));
    }
    let what = "20 sidecars that have each called 10 services, summed PSS, MiB";
    record(what, &ours, &envoy::name(1), &envoys, Target::AtMost(0.1));

    let (what, beside) = ("20 sidecars, beside what consul-k8s injects, MiB", "consul-dataplane with its Envoy");
    if !dataplane::is_supplied() {
        return record_not_run(what, beside, dataplane::NEEDS);
    }
    let start = |service: &str, upstreams: &[_]| Dataplane::start(&stage, service, calling(upstreams));
    record(what, &ours, beside, &[node_with(&callees, start, |dataplane| &dataplane.0)], Target::AtMost(0.1));
}

/// One sidecar's resident memory in each round.
#[derive(Default)]
struct Memory {
    at_rest: Vec<f64>,
    peak: Vec<f64>,
}

/// Has all connections make a request at the same time, a few times over, and notes the memory while they stay open.
fn note_memory(memory: &mut Memory, mut connections: Vec<Connection>, process: &Process) {
    for _ in 0..3 {
        for connection in &mut connections {
            connection.send(&request("GET", "/", ""));
        }
        for connection in &mut connections {
            assert_eq!(connection.answer().status, 200);
        }
    }
    std::thread::sleep(REST);
    memory.at_rest.push(usage::resident(process));
    memory.peak.push(usage::peak_resident(process));
    // A sidecar that had closed them would have saved their memory.
    for connection in &mut connections {
        connection.exchange(&request("GET", "/", ""));
    }
}

fn record_memory(direction: &str, ours: &Memory, envoys: &Memory) {
    let what = format!("A sidecar at rest with 1,000 HTTP connections {direction} 100 services, MiB");
    record(&what, &ours.at_rest, &envoy::name(1), &envoys.at_rest, Target::AtMost(0.25));
    record("Its peak, with a request on each at once, MiB", &ours.peak, &envoy::name(1), &envoys.peak, Target::None);
}

fn note_memory_of_caller(memory: &mut Memory, upstreams: &[(String, u16)], process: &Process) {
    let ports: Vec<u16> = upstreams.iter().map(|(_, port)| *port).collect();
    soon("every callee answers", || ports.iter().all(|port| get(*port).is_some()));
    note_memory(memory, ports.into_iter().cycle().take(CONNECTIONS).map(Connection::plain).collect(), process);
}

fn note_memory_of_callee(memory: &mut Memory, callers: &[Arc<ClientConfig>], port: u16, process: &Process) {
    soon("the sidecar listens", || connect(port).is_ok());
    let mut connections = Vec::new();
    for caller in callers.iter().cycle().take(CONNECTIONS) {
        let mut connection = Connection::with_tls(port, caller.clone());
        connection.exchange(&request("GET", "/", ""));
        connections.push(connection);
    }
    note_memory(memory, connections, process);
}

pub fn with_many_connections() {
    let stage = Stage::new("connections");
    let callees = Callees::start(&stage, 100, REPLICAS);
    let mut ours = Memory::default();
    let mut envoys = Memory::default();
    for _ in 0..ROUNDS {
        let upstreams = upstreams(&callees);
        note_memory_of_caller(&mut ours, &upstreams, &stage.sidecar("caller", calling(&upstreams)).process);
        note_memory_of_caller(&mut envoys, &upstreams, &envoy_calling(&stage, "caller", &callees, &upstreams));
    }
    record_memory("to", &ours, &envoys);

    let callers: Vec<Arc<ClientConfig>> = callees
        .services
        .iter()
        .map(|(service, _)| Keys::of(&stage.consul, service).identity().client().unwrap())
        .collect();
    let app = free_port();
    let _app = apps::http(&stage, app);
    stage.speak("callee", "http");
    let mut ours = Memory::default();
    let mut envoys = Memory::default();
    for _ in 0..ROUNDS {
        let sidecar = stage.sidecar_with_permissions("callee", serving(app));
        note_memory_of_callee(&mut ours, &callers, sidecar.port, &sidecar.process);
        let port = free_port();
        let mut envoy = envoy::Settings::of(&stage, "callee");
        envoy.serve("http", port, app);
        note_memory_of_callee(&mut envoys, &callers, port, &envoy.start(1));
    }
    record_memory("from", &ours, &envoys);
}
