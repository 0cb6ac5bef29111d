//! The controller with 10,000 pods, beside Consul taking the same registrations, beside consul-k8s, and beside itself with
//! 1,000 pods.

use std::time::{Duration, Instant};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    connection::{Connection, in_parallel, request, request_for},
    peers::consul_k8s::{self, ConsulK8s},
    pods::{self, LogCount, PER_SERVICE, Pods},
    report::{Target, quantile, record},
    usage,
};

const PODS: usize = 10_000;
/// A sync that takes longer than this ends the benchmark.
const PATIENCE: Duration = Duration::from_secs(900);
/// The controller's memory is read once it has had nothing to do for this long.
const REST: Duration = Duration::from_secs(5);
const ROUNDS: usize = 3;
const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";

#[derive(Default)]
struct Runs {
    /// The seconds of the one sync in which the new pods had no identity yet.
    without_identities: f64,
    /// The seconds of each later sync.
    with_identities: Vec<f64>,
    /// The seconds that the same registrations took, straight to Consul.
    floor: Vec<f64>,
    /// The seconds that the API server took to list the pods.
    listing: Vec<f64>,
    memory: Vec<f64>,
    peak: Vec<f64>,
    connections: Vec<f64>,
}

struct Synced {
    seconds: f64,
    consul: Consul,
}

/// Waits until a controller's log has that many lines about a registration. `meanwhile` is called now and then.
fn await_registrations(mut lines: LogCount, count: usize, mut meanwhile: impl FnMut()) {
    let started = Instant::now();
    for tick in 0.. {
        if lines.so_far() >= count {
            return;
        }
        if tick % 10 == 0 {
            meanwhile();
        }
        assert!(started.elapsed() < PATIENCE, "the sync does not end");
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// Times a sync into an empty Consul, from the replica's start to the last pod's last entry, and checks that the
/// controller then rests.
fn sync(cluster: &mut Pods, pods: usize, runs: &mut Runs) -> Synced {
    let consul = Consul::start();
    let started = Instant::now();
    let server = cluster.start_replica(&consul);
    let mut connections = 0;
    // This is how /proc/net/tcp shows an established connection to Consul's port.
    let peer = format!(":{:04X} 01 ", consul.http_port());
    await_registrations(LogCount::of(" pod=", &server.process), 2 * pods, || {
        connections = connections.max(std::fs::read_to_string("/proc/net/tcp").unwrap().matches(&peer).count());
    });
    let seconds = started.elapsed().as_secs_f64();

    let rig = &cluster.rig;
    let is_open = |pod: &Value| condition(pod, "moorline.dev/registered")["status"] == "True";
    soon("the gates are open", || {
        (0..pods).step_by(97).all(|index| is_open(&rig.namespace.get(&format!("pods/pod-{index}"))))
    });
    if consul_is_at_least(1, 16) {
        let mut assigned = LogCount::of("is_assigned=true", &server.process);
        soon("each Service is in the table of virtual IPs", || assigned.so_far() >= pods / PER_SERVICE);
    }
    // The count of pending writes is a second old at most.
    std::thread::sleep(Duration::from_secs(1));
    server.await_metric("moorline_pending_writes 0");
    let at_rest = server.process.log().len();
    std::thread::sleep(REST);
    assert_eq!(server.process.log().len(), at_rest, "it wrote at rest");
    runs.memory.push(usage::resident(&server.process));
    runs.peak.push(usage::peak_resident(&server.process));
    runs.connections.push(connections as f64);
    pods::stop(server);
    Synced { seconds, consul }
}

/// Reads one service at a time, as a single answer would be too large for the tests' client.
fn entries_of_pods(consul: &Consul) -> Vec<Value> {
    let mut entries = Vec::new();
    for name in consul.get("catalog/services").as_object().unwrap().keys().filter(|name| name.starts_with("app-")) {
        entries.extend(consul.instances(name));
    }
    entries
}

/// Times the sending of what `consul` holds for pods to an empty one, as the controller sends it: 32 at once.
fn replay(consul: Consul) -> f64 {
    let mut requests = Vec::new();
    for held in entries_of_pods(&consul) {
        let node = &held["Node"];
        let check = &held["Checks"][0];
        let check = ["CheckID", "ServiceID", "Name", "Type", "Status", "Output"]
            .map(|key| (key.to_owned(), check[key].clone()));
        let entry = json!({"Node": node["Node"], "Address": node["Address"], "NodeMeta": node["Meta"],
            "Service": held["Service"], "Check": serde_json::Map::from_iter(check)});
        requests.push(request("PUT", "/v1/catalog/register", &entry.to_string()));
    }
    drop(consul);
    let empty = Consul::start();
    let started = Instant::now();
    in_parallel(
        0..requests.len(),
        32,
        || Connection::plain(empty.http_port()),
        |consul, index| drop(consul.exchange(&requests[index])),
    );
    started.elapsed().as_secs_f64()
}

/// The API server's time to list the pods, to a client that only reads.
fn list() -> f64 {
    let mut api = Connection::to_api_server();
    let started = Instant::now();
    api.exchange(&request_for(PROTOBUF, "GET", "/api/v1/pods", ""));
    started.elapsed().as_secs_f64()
}

/// The API server's time for two writes to the status of each pod, as its identity and its gate are, 32 at once.
fn write_twice(pods: std::ops::Range<usize>) -> f64 {
    let started = Instant::now();
    in_parallel(pods, 32, Connection::to_api_server, |api, index| {
        for status in ["False", "True"] {
            let patch = json!({"status": {"conditions": [{"type": "example.com/floor", "status": status}]}});
            let path = format!("/api/v1/namespaces/scale/pods/pod-{index}/status");
            api.exchange(&request_for(PROTOBUF, "PATCH", &path, &patch.to_string()));
        }
    });
    started.elapsed().as_secs_f64()
}

/// Gives the pods the labels and annotations that consul-k8s injects, and their Services the Endpoints that it reads.
fn hand_over(cluster: &Pods, installed: &ConsulK8s) {
    let consul = Consul::start();
    let injector = installed.start(&consul);
    installed.register_webhook();
    let injected = cluster.rig.namespace.admit(&App::new("app").probed().pod("pod")).unwrap();
    let mut metadata =
        json!({"labels": injected["metadata"]["labels"], "annotations": injected["metadata"]["annotations"]});
    metadata["labels"].as_object_mut().unwrap().remove("app");
    drop(injector);

    in_parallel(0..PODS / PER_SERVICE, 8, Connection::to_api_server, |api, service| {
        let mut addresses = Vec::new();
        for pod in service * PER_SERVICE..(service + 1) * PER_SERVICE {
            let name = format!("pod-{pod}");
            cluster.send(api, "PATCH", &format!("pods/{name}"), &json!({"metadata": metadata}));
            let target = json!({"kind": "Pod", "namespace": "scale", "name": name});
            addresses.push(json!({"ip": pods::address(pod), "nodeName": pods::node_name(pod), "targetRef": target}));
        }
        let subset = json!({"addresses": addresses, "ports": [{"name": "http", "port": 8080}]});
        let endpoints = json!({"metadata": {"name": pods::service_name(service)}, "subsets": [subset]});
        cluster.send(api, "POST", "endpoints", &endpoints);
    });
}

fn measure_beside_consul_k8s(cluster: &Pods, ours: &Runs) {
    let first_sync = "First sync of 10,000 pods, beside consul-k8s, s";
    let of_new_pods = "First sync when 9,000 have none yet, beside consul-k8s, s";
    let memory = "The controller after that sync, beside consul-k8s, MiB";
    let Some(installed) = ConsulK8s::install(&cluster.rig.namespace.cluster, "scale") else {
        return [first_sync, of_new_pods, memory].into_iter().for_each(consul_k8s::say_not_run);
    };
    hand_over(cluster, &installed);

    let mut theirs = Runs::default();
    for _ in 0..ROUNDS {
        let consul = Consul::start();
        let started = Instant::now();
        let injector = installed.start(&consul);
        // Its log keeps only 100 like lines a second, so this counts the Endpoints that it has begun, and not the pods.
        await_registrations(LogCount::of("controller.endpoints\tretrieved\t", &injector), PODS / PER_SERVICE, || {});
        theirs.with_identities.push(started.elapsed().as_secs_f64());
        std::thread::sleep(REST);
        assert_eq!(entries_of_pods(&consul).len(), 2 * PODS);
        theirs.memory.push(usage::resident(&injector));
    }
    let half = Target::AtMost(0.5);
    record(first_sync, &ours.with_identities, consul_k8s::NAME, &theirs.with_identities, half);
    record(of_new_pods, &[ours.without_identities], consul_k8s::NAME, &theirs.with_identities, half);
    record(memory, &ours.memory, consul_k8s::NAME, &theirs.memory, half);
}

pub fn measure() {
    let mut cluster = Pods::prepare("scale");
    let [small, large] = [0..1000, 1000..PODS].map(|new| {
        let mut runs = Runs::default();
        let pods = new.end;
        cluster.create_new(new);
        runs.without_identities = sync(&mut cluster, pods, &mut runs).seconds;
        for _ in 0..ROUNDS {
            let Synced { seconds, consul } = sync(&mut cluster, pods, &mut runs);
            runs.with_identities.push(seconds);
            runs.floor.push(replay(consul));
            runs.listing.push(list());
        }
        runs
    });
    let straight = "The same registrations, straight to Consul";
    record(
        "First sync of 10,000 pods that have their identity, s",
        &large.with_identities,
        straight,
        &large.floor,
        Target::AtMost(1.25),
    );
    record("Of which the API server's list of the pods, s", &large.listing, straight, &large.floor, Target::None);
    record(
        "First sync when 9,000 have none yet, s",
        &[large.without_identities],
        straight,
        &large.floor,
        Target::AtMost(1.25),
    );
    let writes = "Two bare writes to each of those pods";
    record(
        "The same, beside the API server's part, s",
        &[large.without_identities],
        writes,
        &[write_twice(1000..PODS)],
        Target::None,
    );
    let most = quantile(&large.connections, 1.0);
    record(
        "The most connections to Consul in any of those runs",
        &[most],
        "Consul's limit",
        &[200.0],
        Target::AtMost(1.0),
    );
    record(
        "The first sync's growth, s",
        &large.with_identities,
        "Itself with 1,000 pods",
        &small.with_identities,
        Target::AtMost(10.0),
    );
    record("The controller after that sync, MiB", &large.memory, "The budget", &[64.0], Target::AtMost(1.0));
    record("Its peak, MiB", &large.peak, "The budget", &[64.0], Target::None);
    record(
        "The controller's growth, MiB",
        &large.memory,
        "Itself with 1,000 pods",
        &small.memory,
        Target::AtMost(10.0),
    );
    measure_beside_consul_k8s(&cluster, &large);
}
