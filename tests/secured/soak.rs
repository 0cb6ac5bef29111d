//! An hour of rollouts, certificate renewals and mixed traffic. No request may fail, and nothing may keep growing.

mod usage;

use std::time::{Duration, Instant};

use moorline_tests::*;
use serde_json::json;

use self::usage::Observed;
use crate::{Site, account, app, site};

/// Each service speaks the protocol that it is named after.
const PROTOCOLS: [&str; 3] = ["tcp", "http", "grpc"];
/// The CA gets a new root this many times, each of which renews every certificate.
const ROTATIONS: u32 = 5;
/// This sets the pace of the rollouts, and waits for nothing.
const BETWEEN_ROLLOUTS: Duration = Duration::from_secs(10);

fn length() -> Duration {
    let minutes = std::env::var("SOAK_MINUTES").map_or(60, |minutes| minutes.parse().expect("a number of minutes"));
    Duration::from_secs(60 * minutes)
}

fn callee(protocol: &str) -> App {
    if protocol != "grpc" {
        return app(protocol).probed();
    }
    let probe = json!({"grpc": {"port": 8080, "service": "deep"}, "periodSeconds": 1, "timeoutSeconds": 5});
    app(protocol).running(&["lab-app", "serve", "grpc:8080"]).with_container("readinessProbe", probe)
}

/// The name of the pod that calls that service, and of its own service.
fn caller_of(protocol: &str) -> String {
    format!("to-{protocol}")
}

/// Starts three replicas and their caller. One replica is no part of the Deployment, so that it lives through the soak.
fn start(site: &Site, namespace: &Namespace, protocol: &str) {
    let caller = caller_of(protocol);
    let consul = site.servers.admin();
    consul.configure("service-defaults", protocol, json!({"Protocol": protocol}));
    consul.create_intention(&caller, protocol, "allow");

    let callee = callee(protocol);
    namespace.apply(&[
        account(protocol),
        account(&caller),
        callee.service(),
        callee.deployment(2),
        callee.pod(protocol),
    ]);
    namespace.await_ready(protocol, 3);
    // gRPC keeps one connection for the whole soak. The others open a new one for each request.
    let verb = if protocol == "grpc" { "load-grpc" } else { "load" };
    let load =
        app(&caller).annotated("connect-service", &caller).running(&["lab-app", verb, &format!("{protocol}:80")]);
    namespace.apply(&[load.pod(&caller)]);
    namespace.await_load(&caller);
}

fn roll_out(namespace: &Namespace, service: &str) {
    run(&mut namespace.kubectl(&["rollout", "restart", "deployment", service]));
    run(&mut namespace.kubectl(&["rollout", "status", "deployment", service, "--timeout=5m"]));
    namespace.await_ready(service, 3);
}

fn certificates_loaded(namespace: &Namespace, pod: &str) -> usize {
    namespace.log(pod, "moorline-sidecar").matches("loaded the certificate").count()
}

#[test]
#[ignore = "needs the lab: make soak"]
fn no_request_fails_and_nothing_keeps_growing() {
    let site = site();
    let namespace = site.namespace("soak");
    for protocol in PROTOCOLS {
        start(&site, &namespace, protocol);
    }
    let lasting_pods: Vec<String> =
        PROTOCOLS.iter().flat_map(|protocol| [(*protocol).to_owned(), caller_of(protocol)]).collect();
    let mut observed: Vec<Observed> = lasting_pods
        .iter()
        .map(|pod| Observed::new(&namespace.get(&format!("pods/{pod}")), "moorline-sidecar"))
        .collect();
    let replicas = site.cluster.namespace("moorline").get("pods?labelSelector=app.kubernetes.io%2Fcomponent%3Dserver");
    observed.extend(items(&replicas["items"]).iter().map(|pod| Observed::new(pod, "moorline")));

    let (started, length) = (Instant::now(), length());
    let (mut rollouts, mut rotations) = (0, 0);
    while started.elapsed() < length {
        if rotations < ROTATIONS && started.elapsed() > length * (rotations + 1) / (ROTATIONS + 1) {
            site.servers.admin().rotate_ca();
            rotations += 1;
        }
        roll_out(&namespace, PROTOCOLS[rollouts % PROTOCOLS.len()]);
        rollouts += 1;
        std::thread::sleep(BETWEEN_ROLLOUTS);
        observed.iter_mut().for_each(Observed::take_sample);
    }
    println!("{rollouts} rollouts and {rotations} rotations of the CA in {} minutes", started.elapsed().as_secs() / 60);

    let growing: Vec<String> = observed.iter().flat_map(Observed::what_has_grown).collect();
    for protocol in PROTOCOLS {
        namespace.assert_lossless(&caller_of(protocol), &caller_of(protocol));
    }
    assert_eq!(growing, [""; 0]);
    // A sidecar loads its first certificate, and for each rotation the new roots and then a certificate under them.
    for pod in &lasting_pods {
        soon("the sidecar has renewed", || certificates_loaded(&namespace, pod) > 2 * rotations as usize);
    }
}
