//! The first release's metrics and routes, looked for on today's running programs.

use moorline_tests::*;
use serde_json::Value;

use crate::status_of;

fn released() -> Value {
    serde_json::from_str(&std::fs::read_to_string(released_file("names.json")).expect("the file")).expect("JSON")
}

/// The released metrics of `program` that `scraped` lacks, or has without one of their labels.
fn missing(program: &str, scraped: &str) -> Vec<String> {
    let mut missing = Vec::new();
    for (name, labels) in released()["metrics"][program].as_object().expect("a map") {
        let is_sample = |line: &&str| line.split(['{', ' ']).next() == Some(name);
        let has_labels = |line: &str| items(labels).iter().all(|label| line.contains(&format!("{}=\"", text(label))));
        if !scraped.lines().filter(is_sample).any(has_labels) {
            missing.push(name.clone());
        }
    }
    missing
}

pub fn assert_the_server_has_its_routes_and_metrics(replicas: &[Value]) {
    let mut scraped = String::new();
    for replica in replicas {
        for route in items(&released()["routes"]) {
            scraped += &until(&format!("/{} answers", text(route)), || status_of(replica, text(route)));
        }
    }
    assert_eq!(missing("server", &scraped), [""; 0]);
}

pub fn assert_the_sidecar_has_its_metrics(namespace: &Namespace, pod: &str) {
    // A series appears with its first event, so the pod gets a caller without a certificate, and one with.
    let address = namespace.address(pod);
    assert_eq!(http_get(&format!("http://{address}:8080")), None);
    namespace.await_answer("web", &format!("http://{address}:8080"));

    let scraped = until("the sidecar's metrics", || http_get(&format!("http://{address}:20200/metrics")));
    assert_eq!(missing("sidecar", &scraped), [""; 0]);
}
