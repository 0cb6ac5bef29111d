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

const ROUNDS: usize = 3;
const REPLICAS: usize = 3;
const SIDECARS_ON_A_NODE: usize = 20;
const CONNECTIONS: usize = 1000;
/// This lets a sidecar finish what follows a call. It is shorter than any of their timeouts for idle connections.
const REST: Duration = Duration::from_secs(2);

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

    let (what, beside) = ("The same, beside what consul-k8s injects", "consul-dataplane with its Envoy");
    if !dataplane::is_supplied() {
        return record_not_run(what, beside, dataplane::NEEDS);
    }
    let start = |service: &str, upstreams: &[_]| Dataplane::start(&stage, service, calling(upstreams));
    record(what, &ours, beside, &[node_with(&callees, start, |dataplane| &dataplane.0)], Target::AtMost(0.1));
}

/// Has all connections make a request at the same time, a few times over, and gives the memory while they are open.
fn memory_with(mut connections: Vec<Connection>, process: &Process) -> f64 {
    for _ in 0..3 {
        for connection in &mut connections {
            connection.send(&request("GET", "/", ""));
        }
        for connection in &mut connections {
            assert_eq!(connection.answer().status, 200);
        }
    }
    usage::resident(process)
}

fn memory_of_caller(upstreams: &[(String, u16)], process: &Process) -> f64 {
    let ports: Vec<u16> = upstreams.iter().map(|(_, port)| *port).collect();
    soon("every callee answers", || ports.iter().all(|port| get(*port).is_some()));
    memory_with(ports.into_iter().cycle().take(CONNECTIONS).map(Connection::plain).collect(), process)
}

fn memory_of_callee(callers: &[Arc<ClientConfig>], port: u16, process: &Process) -> f64 {
    soon("the sidecar listens", || connect(port).is_ok());
    let mut connections = Vec::new();
    for caller in callers.iter().cycle().take(CONNECTIONS) {
        let mut connection = Connection::with_tls(port, caller.clone());
        connection.exchange(&request("GET", "/", ""));
        connections.push(connection);
    }
    memory_with(connections, process)
}

pub fn with_many_connections() {
    let stage = Stage::new("connections");
    let callees = Callees::start(&stage, 100, REPLICAS);
    let mut ours = Vec::new();
    let mut envoys = Vec::new();
    for _ in 0..ROUNDS {
        let upstreams = upstreams(&callees);
        ours.push(memory_of_caller(&upstreams, &stage.sidecar("caller", calling(&upstreams)).process));
        envoys.push(memory_of_caller(&upstreams, &envoy_calling(&stage, "caller", &callees, &upstreams)));
    }
    let what = "A sidecar with 1,000 HTTP connections to 100 services, MiB";
    record(what, &ours, &envoy::name(1), &envoys, Target::AtMost(0.25));

    let callers: Vec<Arc<ClientConfig>> = callees
        .services
        .iter()
        .map(|(service, _)| Keys::of(&stage.consul, service).identity().client().unwrap())
        .collect();
    let app = free_port();
    let _app = apps::http(&stage, app);
    stage.speak("callee", "http");
    let mut ours = Vec::new();
    let mut envoys = Vec::new();
    for _ in 0..ROUNDS {
        let sidecar = stage.sidecar_with_permissions("callee", serving(app));
        ours.push(memory_of_callee(&callers, sidecar.port, &sidecar.process));
        let port = free_port();
        let mut envoy = envoy::Settings::of(&stage, "callee");
        envoy.serve("http", port, app);
        envoys.push(memory_of_callee(&callers, port, &envoy.start(1)));
    }
    let what = "A sidecar with 1,000 HTTP connections from 100 services, MiB";
    record(what, &ours, &envoy::name(1), &envoys, Target::AtMost(0.25));
}
