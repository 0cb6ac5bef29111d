//! The webhook, beside the API server's own work for a pod, and beside consul-k8s's.

use std::time::{Duration, Instant};

use moorline_tests::*;
use serde_json::json;

use crate::{
    connection::{Connection, in_parallel, request},
    peers::consul_k8s::{self, ConsulK8s},
    report::{Target, median, record},
};

const ROUNDS: usize = 5;
/// consul-k8s reads the pod's namespace for each review, and holds itself to five such reads a second. Reviews that came
/// faster would only time that wait.
const PAUSE_FOR_CONSUL_K8S: Duration = Duration::from_millis(250);

fn microseconds(connection: &mut Connection, request: &[u8]) -> f64 {
    let started = Instant::now();
    connection.exchange(request);
    started.elapsed().as_secs_f64() * 1e6
}

/// The median, in µs, of one pass over `requests` and more.
fn latency(connection: &mut Connection, requests: &[Vec<u8>]) -> f64 {
    let times: Vec<f64> = requests.iter().cycle().take(500).map(|request| microseconds(connection, request)).collect();
    median(&times)
}

/// The median, in µs, of one pass over `reviews` with a pause before each.
fn latency_at_leisure(connection: &mut Connection, reviews: &[Vec<u8>]) -> f64 {
    let mut times = Vec::new();
    for review in reviews {
        std::thread::sleep(PAUSE_FOR_CONSUL_K8S);
        times.push(microseconds(connection, review));
    }
    median(&times)
}

fn assert_injects(connection: &mut Connection, review: &[u8]) {
    assert_has(&String::from_utf8_lossy(&connection.exchange(review)), &["JSONPatch", r#""allowed":true"#]);
}

fn measure_beside_consul_k8s(cluster: &Cluster, consul: &Consul, ours: &mut Connection, reviews: &[Vec<u8>]) {
    let what = "A review that comes alone, µs";
    let Some(installed) = ConsulK8s::install(cluster, "reviews") else { return consul_k8s::say_not_run(what) };
    let injector = installed.start(consul);
    injector.await_log("Starting workers");
    let mut theirs = installed.connect_to_webhook();
    assert_injects(&mut theirs, &reviews[0]);

    let mut our_times = Vec::new();
    let mut their_times = Vec::new();
    for _ in 0..ROUNDS {
        our_times.push(latency_at_leisure(ours, reviews));
        their_times.push(latency_at_leisure(&mut theirs, reviews));
    }
    record(what, &our_times, consul_k8s::NAME, &their_times, Target::AtMost(0.5));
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
    let mutate: Vec<Vec<u8>> = reviews.iter().map(|review| request("POST", "/mutate", review)).collect();
    assert_injects(&mut webhook(), &mutate[0]);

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
            measure_beside_consul_k8s(&cluster, &consul, &mut webhook(), &mutate);
        }
    }
}
