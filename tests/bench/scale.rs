//! The controller with 10,000 pods, beside Consul taking the same registrations, and beside itself with 1,000.

use std::{
    io::Read,
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    connection::{Connection, port_of, request, request_for},
    in_parallel, memory,
    report::{Target, quantile, record},
};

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

/// Creates ready pods, and a node and a Service for every ten.
fn populate(template: &Value, pods: std::ops::Range<usize>) {
    in_parallel(pods, 8, Connection::to_api_server, |api, index| {
        let mut send = |method, path: &str, body: Value| {
            drop(api.exchange(&request(method, &format!("/api/v1/{path}"), &body.to_string())))
        };
        let app = format!("app-{}", index / 10);
        let node = format!("node-{}", index / 1000 * 100 + index % 100);
        if index % 10 == 0 {
            let status = json!({"conditions": [{"type": "Ready", "status": "True"}]});
            send("POST", "nodes", json!({"metadata": {"name": format!("node-{}", index / 10)}, "status": status}));
            send("POST", "namespaces/scale/services", service(&app, &app));
        }
        let mut pod = template.clone();
        pod["metadata"]["name"] = format!("pod-{index}").into();
        pod["metadata"]["labels"]["app"] = app.into();
        pod["spec"]["nodeName"] = node.into();
        send("POST", "namespaces/scale/pods", pod);
        let conditions =
            ["PodScheduled", "Initialized", "ContainersReady"].map(|kind| json!({"type": kind, "status": "True"}));
        let status = json!({"podIP": format!("10.244.{}.{}", index / 256, index % 256), "hostIP": "10.0.0.1", "conditions": conditions});
        send("PATCH", &format!("namespaces/scale/pods/pod-{index}/status"), json!({"status": status}));
    });
}

struct Synced {
    seconds: f64,
    consul: Consul,
}

/// Times a sync into an empty Consul, from taking the lead to the last pod's last entry, and checks that the controller
/// then rests.
fn sync(rig: &mut Rig, pods: usize, runs: &mut Runs) -> Synced {
    let consul = Consul::start();
    rig.values["consul"]["address"] = consul.url.as_str().into();
    std::fs::write(rig.values_file(), rig.values.to_string()).unwrap();
    let mut server = rig.replica(free_port());
    server.process.await_log("leading");
    let started = Instant::now();
    let mut log = server.process.follow_log();
    let mut written = 0;
    let mut connections = 0;
    // This is how /proc/net/tcp shows an established connection to Consul's port.
    let peer = format!(":{:04X} 01 ", port_of(&consul.url));
    for tick in 0.. {
        let mut more = String::new();
        log.read_to_string(&mut more).unwrap();
        written += more.matches(" pod=").count();
        if written >= 2 * pods {
            break;
        } else if tick % 10 == 0 {
            connections = connections.max(std::fs::read_to_string("/proc/net/tcp").unwrap().matches(&peer).count());
        }
        assert!(started.elapsed() < Duration::from_secs(600), "the sync does not end");
        std::thread::sleep(Duration::from_millis(20));
    }
    let seconds = started.elapsed().as_secs_f64();
    let is_open = |pod: &Value| condition(pod, "moorline.dev/registered")["status"] == "True";
    soon("the gates are open", || {
        (0..pods).step_by(97).all(|index| is_open(&rig.namespace.get(&format!("pods/pod-{index}"))))
    });
    // The count of pending writes is a second old at most.
    std::thread::sleep(Duration::from_secs(1));
    server.await_metric("moorline_pending_writes 0");
    let at_rest = server.process.log().len();
    std::thread::sleep(Duration::from_secs(5));
    assert_eq!(server.process.log().len(), at_rest, "it wrote at rest");
    runs.memory.push(memory(&server.process, "VmRSS"));
    runs.peak.push(memory(&server.process, "VmHWM"));
    runs.connections.push(connections as f64);
    server.process.signal("TERM");
    server.process.await_exit();
    Synced { seconds, consul }
}

/// Times the sending of what `consul` holds for pods to an empty one, as the controller sends it: 32 at once.
fn replay(consul: Consul) -> f64 {
    let mut requests = Vec::new();
    for name in consul.get("catalog/services").as_object().unwrap().keys().filter(|name| name.starts_with("app-")) {
        for held in consul.instances(name) {
            let node = &held["Node"];
            let check = &held["Checks"][0];
            let check = ["CheckID", "ServiceID", "Name", "Type", "Status", "Output"]
                .map(|key| (key.to_owned(), check[key].clone()));
            let entry = json!({"Node": node["Node"], "Address": node["Address"], "NodeMeta": node["Meta"],
                "Service": held["Service"], "Check": serde_json::Map::from_iter(check)});
            requests.push(request("PUT", "/v1/catalog/register", &entry.to_string()));
        }
    }
    drop(consul);
    let empty = Consul::start();
    let started = Instant::now();
    in_parallel(
        0..requests.len(),
        32,
        || Connection::plain(port_of(&empty.url)),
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

pub fn measure() {
    let consul = Consul::start();
    let values = json!({"connectInject": {"transparentProxy": {"defaultEnabled": true}}});
    let mut rig = Rig::in_cluster(&Cluster::lab(), "scale", &consul.url, values);
    let injected = rig.namespace.admit(&App::new("app").probed().pod("pod")).unwrap();
    let metadata =
        json!({"labels": injected["metadata"]["labels"], "annotations": injected["metadata"]["annotations"]});
    let template = json!({"metadata": metadata, "spec": injected["spec"]});
    rig.namespace
        .cluster
        .shell("kubectl delete mutatingwebhookconfigurations,validatingwebhookconfigurations moorline-scale");
    if let Some(mut server) = rig.server.take() {
        server.process.signal("TERM");
        server.process.await_exit();
    }

    let [small, large] = [0..1000, 1000..10_000].map(|new| {
        let mut runs = Runs::default();
        let pods = new.end;
        populate(&template, new);
        runs.without_identities = sync(&mut rig, pods, &mut runs).seconds;
        for _ in 0..ROUNDS {
            let Synced { seconds, consul } = sync(&mut rig, pods, &mut runs);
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
        &[write_twice(1000..10_000)],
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
        "That sync's growth, s",
        &large.with_identities,
        "Itself with 1,000 pods",
        &small.with_identities,
        Target::AtMost(10.0),
    );
    record("The controller then, MiB", &large.memory, "The budget", &[64.0], Target::AtMost(1.0));
    record("Its peak, MiB", &large.peak, "The budget", &[64.0], Target::None);
    record("Its growth, MiB", &large.memory, "Itself with 1,000 pods", &small.memory, Target::AtMost(10.0));
}
