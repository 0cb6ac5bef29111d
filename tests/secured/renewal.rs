use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use moorline_tests::*;
use serde_json::json;

use crate::{site, values};

struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn no_admission_or_connection_fails_through_restarts_an_upgrade_and_both_ca_rotations() {
    let site = site();
    let renewal = site.namespace("renewal");
    let system = site.cluster.namespace("moorline");
    let stop = AtomicBool::new(false);
    let load = site.start_traffic(&renewal);
    site.servers.admin().rotate_ca();

    let outcomes = std::thread::scope(|scope| {
        let stopper = StopOnDrop(&stop);
        let admissions = scope.spawn(|| {
            let admit = || {
                std::thread::sleep(std::time::Duration::from_millis(20));
                renewal.admit(&App::new("probe").pod("probe")).map(|pod| items(&pod["spec"]["initContainers"]).len())
            };
            std::iter::from_fn(|| (!stop.load(Relaxed)).then(admit)).collect::<Vec<_>>()
        });
        let restart = || {
            site.cluster.shell(
                "kubectl -n moorline rollout restart deployment moorline && kubectl -n moorline \
             rollout status deployment moorline",
            )
        };
        restart();

        let ca = || system.get("secrets/moorline-ca")["data"].clone();
        let old = ca()["ca.crt"].clone();
        site.cluster.shell("kubectl -n moorline annotate secret moorline-ca moorline.dev/rotate=now");
        soon("the new CA signs, and the old one is still trusted", || ca()["previous.crt"] == old);
        soon("both replicas serve a certificate from it, with no restart", || {
            let pods = system.get("pods?labelSelector=app.kubernetes.io%2Fcomponent%3Dserver");
            items(&pods["items"]).iter().all(|pod| {
                system.log(text(&pod["metadata"]["name"]), "moorline").matches("serving a new certificate").count() == 2
            })
        });

        let mut changed = values();
        changed["connectInject"]["initContainer"]["timeoutSeconds"] = 121.into();
        site.cluster.install(&changed);
        soon("the old replicas have ended", || {
            items(&system.get("pods?labelSelector=app.kubernetes.io%2Fcomponent%3Dserver")["items"]).len() == 2
        });
        drop(stopper);
        admissions.join().unwrap()
    });
    let failures: Vec<_> = outcomes.iter().filter(|outcome| **outcome != Ok(2)).collect();
    assert!(outcomes.len() > 100 && failures.is_empty(), "of {}: {failures:?}", outcomes.len());
    println!("{} admissions, none failed", outcomes.len());

    // Each has loaded its first certificate, the new roots, and a certificate under them.
    for pod in items(&renewal.get("pods")["items"]) {
        soon("the sidecar has renewed", || {
            renewal.log(text(&pod["metadata"]["name"]), "moorline-sidecar").matches("loaded the certificate").count()
                >= 3
        });
    }
    until("a call between renewed sidecars succeeds", || renewal.fetch(&load, "http://127.0.0.1:9000"));
    renewal.assert_lossless(&load, &load);
    site.cluster.send("DELETE", "/api/v1/namespaces/renewal", &json!({})).unwrap();
}
