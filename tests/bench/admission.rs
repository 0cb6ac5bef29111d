//! The webhook, beside the API server's own work for a pod.

use std::time::{Duration, Instant};

use moorline_tests::*;
use serde_json::json;

use crate::{
    connection::{Connection, request},
    in_parallel,
    report::{Target, median, record},
};

const ROUNDS: usize = 5;
const CLIENTS: usize = 4;

/// The median, in µs, of one pass over `requests` and more.
fn latency(connection: &mut Connection, requests: &[Vec<u8>]) -> f64 {
    let timed = |request: &Vec<u8>| {
        let started = Instant::now();
        connection.exchange(request);
        started.elapsed().as_secs_f64() * 1e6
    };
    median(&requests.iter().cycle().take(500).map(timed).collect::<Vec<_>>())
}

/// How many requests a second [`CLIENTS`] connections get answered, each with `status`.
fn rate(connect: impl Fn() -> Connection + Sync, requests: &[Vec<u8>], status: u16) -> f64 {
    let started = Instant::now();
    let period = Duration::from_secs(2);
    let client = || {
        let mut connection = connect();
        let mut answered = 0;
        for request in requests.iter().cycle() {
            if started.elapsed() >= period {
                break;
            }
            connection.send(request);
            assert_eq!(connection.answer().status, status);
            answered += 1;
        }
        answered
    };
    let total: u32 = std::thread::scope(|scope| {
        [(); CLIENTS].map(|()| scope.spawn(client)).map(|one| one.join().unwrap()).iter().sum()
    });
    f64::from(total) / period.as_secs_f64()
}

pub fn measure() {
    let consul = Consul::start();
    let cluster = Cluster::lab();
    let values = json!({"connectInject": {"transparentProxy": {"defaultEnabled": true}}});
    let rig = Rig::in_cluster(&cluster, "reviews", &consul.url, values);
    let outside = cluster.namespace("outside");
    let ca = rig
        .namespace
        .cluster
        .shell("kubectl -n reviews get secret moorline-ca -o 'go-template={{index .data \"ca.crt\" | base64decode}}'");
    let webhook = || Connection::secure(rig.server().port, ca.as_bytes());

    // Ten workloads' pods, as the API server sends them: with its defaults and its managed fields.
    let pods = (0..10).map(|index| {
        App::new(&format!("app-{index}")).probed().annotated("service-tags", &format!("v{index}")).pod("p")
    });
    let uninjected = pods
        .clone()
        .map(|pod| request("POST", "/api/v1/namespaces/outside/pods?dryRun=All", &pod.to_string()))
        .collect::<Vec<_>>();
    let reviews: Vec<String> = pods
        .map(|pod| {
            let asked = json!({"uid": "1", "kind": {"kind": "Pod"}, "namespace": "reviews", "operation": "CREATE", "object": outside.admit(&pod).unwrap()});
            json!({"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "request": asked}).to_string()
        })
        .collect();
    let [mutate, nowhere] =
        ["/mutate", "/nowhere"].map(|path| Vec::from_iter(reviews.iter().map(|review| request("POST", path, review))));
    assert_has(&String::from_utf8_lossy(&webhook().exchange(&mutate[0])), &["JSONPatch"]);

    cluster.shell("kubectl delete validatingwebhookconfiguration moorline-reviews");
    for (services, label) in [(0..10, "10"), (10..10_000, "10,000")] {
        in_parallel(services, 8, Connection::to_api_server, |api, index| {
            let name = format!("app-{index}");
            // Headless, as allocating the addresses would take minutes.
            let mut service = service(&name, &name);
            service["spec"]["clusterIP"] = "None".into();
            api.exchange(&request("POST", "/api/v1/namespaces/reviews/services", &service.to_string()));
        });
        let mut ours = webhook();
        let mut api = Connection::to_api_server();
        let (ours, theirs): (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (latency(&mut ours, &mutate), latency(&mut api, &uninjected))).unzip();
        record(
            &format!("A review with {label} Services, µs"),
            &ours,
            "An uninjected pod's dry-run create",
            &theirs,
            Target::AtMost(0.1),
        );
        if label == "10" {
            let (ours, floor): (Vec<_>, Vec<_>) =
                (0..ROUNDS).map(|_| (rate(webhook, &mutate, 200), rate(webhook, &nowhere, 404))).unzip();
            record("Reviews a second", &ours, "Our server's fixed reply", &floor, Target::AtLeast(0.5));
        }
    }
}
