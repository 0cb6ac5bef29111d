//! Restarts, an upgrade and the rotation of both CAs, under a steady load of admissions and of calls.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{site, values};

/// Sets its flag also when the test fails, so that the thread that waits for the flag does not hang the test.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

/// Has pods admitted until `stop` is set. Gives, for each, how many init containers it got, or the refusal.
fn keep_admitting(namespace: &Namespace, stop: &AtomicBool) -> Vec<Result<usize, String>> {
    let mut outcomes = Vec::new();
    while !stop.load(Relaxed) {
        // This sets the rate of the load, and waits for nothing.
        std::thread::sleep(Duration::from_millis(20));
        let admitted = namespace.admit(&App::new("probe").pod("probe"));
        outcomes.push(admitted.map(|pod| items(&pod["spec"]["initContainers"]).len()));
    }
    outcomes
}

fn replicas(system: &Namespace) -> Vec<Value> {
    items(&system.get("pods?labelSelector=app.kubernetes.io%2Fcomponent%3Dserver")["items"]).to_vec()
}

fn restart_the_replicas(system: &Namespace) {
    run(&mut system.kubectl(&["rollout", "restart", "deployment", "moorline"]));
    run(&mut system.kubectl(&["rollout", "status", "deployment", "moorline"]));
}

fn rotate_the_webhooks_ca(system: &Namespace) {
    let secret = || system.get("secrets/moorline-ca")["data"].take();
    let old_ca = secret()["ca.crt"].take();
    run(&mut system.kubectl(&["annotate", "secret", "moorline-ca", "moorline.dev/rotate=now"]));
    soon("the new CA signs, and the old one is still trusted", || secret()["previous.crt"] == old_ca);

    let has_renewed = |pod: &Value| {
        let log = system.log(text(&pod["metadata"]["name"]), "moorline");
        log.matches("serving a new certificate").count() == 2
    };
    soon("both replicas serve a certificate from it, with no restart", || replicas(system).iter().all(has_renewed));
}

fn upgrade_with_a_changed_value(system: &Namespace) {
    let mut changed = values();
    changed["connectInject"]["initContainer"]["timeoutSeconds"] = 121.into();
    system.cluster.install(&changed);
    soon("the old replicas have ended", || replicas(system).len() == 2);
}

#[test]
#[ignore = "needs the lab: make test"]
fn no_admission_or_connection_fails_through_restarts_an_upgrade_and_both_ca_rotations() {
    let site = site();
    let renewal = site.namespace("renewal");
    let system = site.cluster.namespace("moorline");
    let load = site.start_traffic(&renewal);
    site.servers.admin().rotate_ca();

    let stop = AtomicBool::new(false);
    let outcomes = std::thread::scope(|scope| {
        let stopper = StopOnDrop(&stop);
        let admissions = scope.spawn(|| keep_admitting(&renewal, &stop));
        restart_the_replicas(&system);
        rotate_the_webhooks_ca(&system);
        upgrade_with_a_changed_value(&system);
        drop(stopper);
        admissions.join().unwrap()
    });
    let failures: Vec<_> = outcomes.iter().filter(|outcome| **outcome != Ok(2)).collect();
    assert!(outcomes.len() > 100 && failures.is_empty(), "of {}: {failures:?}", outcomes.len());
    println!("{} admissions, none failed", outcomes.len());

    // Each sidecar has loaded its first certificate, the new roots, and a certificate under them.
    for pod in items(&renewal.get("pods")["items"]) {
        soon("the sidecar has renewed", || {
            let log = renewal.log(text(&pod["metadata"]["name"]), "moorline-sidecar");
            log.matches("loaded the certificate").count() >= 3
        });
    }
    until("a call between renewed sidecars succeeds", || renewal.fetch(&load, "http://127.0.0.1:9000"));
    // This pod is older than both CAs and than every replica.
    let stream_of = |pod| renewal.fetch(pod, "http://127.0.0.1:20600/moorline/stream");
    soon("the caller has its stream", || stream_of(&load).as_deref() == Some("up"));
    renewal.assert_lossless(&load, &load);
    site.cluster.send("DELETE", "/api/v1/namespaces/renewal", &json!({})).unwrap();
}
