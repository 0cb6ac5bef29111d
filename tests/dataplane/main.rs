//! Pods with the consul-dataplane that `LAB_DATAPLANE` names, beside pods with our sidecar.

mod gateways;

use std::{sync::LazyLock, time::Instant};

use moorline_tests::*;
use serde_json::json;

fn stage(name: &str) -> (Namespace, Consul) {
    static CLUSTER: LazyLock<Cluster> = LazyLock::new(|| {
        let cluster = Cluster::lab();
        cluster.shell("tests/lab/images consul-dataplane");
        let small = json!({"resources": {"requests": {"cpu": "1m"}}});
        let inject =
            json!({"imageConsulDataplane": "consul-dataplane:lab", "initContainer": small, "sidecarProxy": small});
        cluster.install(&json!({"consul": {"address": "http://consul.default.svc:8500"}, "connectInject": inject}));
        cluster
    });
    (CLUSTER.namespace(name), Consul::at("http://127.0.0.1:8500", ""))
}

fn envoy(name: &str) -> App {
    App::new(name).annotated("moorline.dev/sidecar", "dataplane")
}

#[track_caller]
fn assert_never_restarted(namespace: &Namespace, pod: &str) {
    for status in items(&namespace.get(&format!("pods/{pod}"))["status"]["initContainerStatuses"]) {
        assert_eq!(status["restartCount"], 0, "{status}");
    }
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn envoy_and_our_sidecar_call_each_other_through_rollouts_and_obey_a_deny() {
    let (stage, consul) = stage("both-ways");
    let seven = envoy("seven").probed().annotated("enable-metrics", "true");
    let four = App::new("four").probed();
    stage.apply(&[seven.service(), seven.deployment(2), four.service(), four.deployment(2)]);
    let sevens = stage.await_ready("seven", 2);
    let fours = stage.await_ready("four", 2);
    assert_never_restarted(&stage, &sevens[0]);

    assert_has(&stage.await_answer(&fours[0], "http://seven"), &["hello from seven-"]);
    assert_has(&stage.await_answer(&fours[0], "http://seven.virtual.consul"), &["hello from seven-"]);
    assert_has(&stage.await_answer(&sevens[0], "http://four"), &["hello from four-"]);
    assert_has(&stage.await_answer(&sevens[0], "http://four.virtual.consul"), &["hello from four-"]);
    let address = stage.address(&sevens[0]);
    assert_eq!(http_get(&format!("http://{address}:8080")), None);
    assert_has(&until("Envoy's metrics", || http_get(&format!("http://{address}:20200/metrics"))), &["envoy_cluster_"]);

    for (caller, source, destination) in [(&fours[0], "four", "seven"), (&sevens[0], "seven", "four")] {
        let intention = consul.create_intention(source, destination, "deny");
        soon("the call is denied", || (0..4).all(|_| stage.fetch(caller, &format!("http://{destination}")).is_none()));
        consul.delete(&intention);
        soon("it is let in again", || (0..4).all(|_| stage.fetch(caller, &format!("http://{destination}")).is_some()));
    }

    let to_seven = App::worker("to-seven").running(&["lab-app", "load", "seven:80"]);
    let to_four = envoy("to-four").annotated("connect-service", "to-four").running(&["lab-app", "load", "four:80"]);
    stage.apply(&[to_seven.pod("to-seven"), to_four.pod("to-four")]);
    for load in ["to-seven", "to-four"] {
        stage.await_load(load);
    }
    stage.cluster.shell(
        "kubectl -n both-ways rollout restart deployment && kubectl -n both-ways rollout status deployment --timeout=3m",
    );
    stage.await_ready("seven", 2);
    stage.await_ready("four", 2);
    for load in ["to-seven", "to-four"] {
        stage.assert_lossless(load, load);
    }
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn a_job_with_envoy_calls_at_once_and_its_sidecar_ends_by_itself_within_the_grace_period() {
    let (stage, _) = stage("prompt");
    stage.apply(&[App::new("target").service()]);
    stage.start(&[&App::new("target")]);
    let job = envoy("errand")
        .annotated("connect-service", "errand")
        .annotated("connect-service-upstreams", "target:7000")
        .with_spec("restartPolicy", "Never".into())
        .running(&["wget", "-qO-", "http://127.0.0.1:7000"]);
    stage.apply(&[job.pod("errand")]);

    let status = || stage.get("pods/errand")["status"].take();
    soon("the app has ended", || status()["containerStatuses"][0]["state"]["terminated"].is_object());
    let app_ended = Instant::now();
    assert_has(&stage.log("errand", "errand"), &["hello from target"]);
    // The kubelet kills it after 30 s, with another exit code.
    let ended = until("Envoy has ended", || status()["initContainerStatuses"][1]["state"].get("terminated").cloned());
    assert_eq!(ended["exitCode"], 0, "{ended}");
    println!("Envoy ended {:.0?} after the app", app_ended.elapsed());
    soon("the pod has succeeded", || status()["phase"] == "Succeeded");
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn a_multi_port_pod_has_an_envoy_for_each_name() {
    let (stage, _) = stage("two-envoys");
    let gate = envoy("gate").running(&["lab-app", "serve", "8080", "9090"]);
    let gate = gate.annotated("connect-service", "gate,gate-admin").annotated("connect-service-port", "8080,9090");
    let porter = App::worker("porter").annotated("connect-service-upstreams", "gate:7000,gate-admin:7001");
    stage.apply(&[gate.service(), service("gate-admin", "gate")]);
    stage.start(&[&gate, &porter]);
    for (local, port) in [(7000, 8080), (7001, 9090)] {
        let answer = stage.await_answer("porter", &format!("http://127.0.0.1:{local}"));
        assert_eq!(answer, format!("hello from gate port {port}\n"));
    }
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn envoy_fails_over_from_a_service_whose_last_pod_is_gone() {
    if !consul_is_at_least(1, 16) {
        return println!("NOT RUN: Consul keeps a cluster IP without pods from 1.16 on");
    }
    let (stage, consul) = stage("failover");
    consul.put("config", &json!({"Kind": "service-resolver", "Name": "main", "Failover": {"*": {"Service": "spare"}}}));
    let main = App::new("main");
    let spare = App::new("spare");
    let caller = envoy("patron");
    stage.apply(&[main.service(), spare.service(), caller.service()]);
    stage.start(&[&main, &spare, &caller]);
    assert_has(&stage.await_answer("patron", "http://main"), &["hello from main"]);

    stage.send("DELETE", "pods/main", &json!({})).unwrap();
    consul.await_health("main", &[]);
    soon("the spare answers", || stage.fetch("patron", "http://main").is_some_and(|answer| answer.contains("spare")));
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn a_service_with_two_names_does_not_cost_envoy_its_outbound_listener() {
    let (stage, _) = stage("two-names");
    let blue = App::new("blue");
    let other = App::new("bystander");
    let green = blue.clone().annotated("connect-service", "green");
    stage.apply(&[blue.service(), other.service(), blue.pod("blue"), green.pod("green")]);
    stage.await_ready("blue", 2);
    stage.start(&[&other, &envoy("visitor").annotated("connect-service", "visitor")]);
    assert_has(&stage.await_answer("visitor", "http://bystander"), &["hello from bystander"]);
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn the_conflict_is_named_for_an_envoy_pod_and_the_printed_fix_starts_it() {
    let (stage, consul) = stage("conflict");
    let ledger = envoy("ledger");
    stage.apply(&[ledger.service(), ledger.headless_service(), ledger.stateful_set(1)]);
    let message = stage.await_termination_message("ledger-0");
    assert_has(&message, &["multiple Consul services registered for this pod", "ledger-peers  headless"]);
    stage.cluster.shell(printed_fix(&message));
    stage.await_ready("ledger", 1);
    assert_eq!(consul.health("ledger"), ["passing"; 2]);
}
