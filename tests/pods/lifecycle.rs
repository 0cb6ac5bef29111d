//! The sidecar through a pod's life: its start, rollouts and overload.

use moorline_tests::*;
use serde_json::json;

use crate::Stage;

#[test]
#[ignore = "needs the lab: make test"]
fn ten_rolling_updates_and_a_scale_down_fail_no_request() {
    let stage = Stage::new("rollout");
    let server = App::new("rolled").probed();
    stage.apply(&[server.service(), server.deployment(2)]);
    stage.await_ready("rolled", 2);
    let load = App::worker("steady");
    stage.apply(&[load.running(&["lab-app", "load", "rolled:80"]).pod("steady")]);
    stage.await_load("steady");
    for round in 0..10 {
        let mut next = server.clone().annotated("example.com/round", &round.to_string()).deployment(2);
        next["spec"]["strategy"] = json!({"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}});
        stage.apply(&[next]);
        stage.cluster.shell("kubectl -n rollout rollout status deployment rolled --timeout=120s");
    }
    stage.cluster.shell("kubectl -n rollout scale deployment rolled --replicas=1");
    stage.await_ready("rolled", 1);
    stage.assert_lossless("steady", "steady");
}

#[test]
#[ignore = "needs the lab: make test"]
fn rolling_updates_fail_no_http_request_and_no_call_on_one_grpc_connection() {
    let stage = Stage::new("layer-seven");
    stage.consul.configure("service-defaults", "pages", json!({"Protocol": "http"}));
    stage.consul.configure("service-defaults", "calls", json!({"Protocol": "grpc"}));
    let pages = App::new("pages").probed();
    let probe = json!({"grpc": {"port": 8080, "service": "deep"}, "periodSeconds": 1});
    let calls = App::new("calls").running(&["lab-app", "serve", "grpc:8080"]).with_container("readinessProbe", probe);
    stage.apply(&[pages.service(), pages.deployment(2), calls.service(), calls.deployment(2)]);
    stage.await_ready("pages", 2);
    stage.await_ready("calls", 2);
    let reader = App::worker("reader").running(&["lab-app", "load", "pages:80"]);
    let dialer = App::worker("dialer").running(&["lab-app", "load-grpc", "calls:80"]);
    stage.apply(&[reader.pod("reader"), dialer.pod("dialer")]);
    for load in ["reader", "dialer"] {
        stage.await_load(load);
    }

    let rollout = "kubectl -n layer-seven rollout";
    stage.cluster.shell(&format!("{rollout} restart deployment && {rollout} status deployment --timeout=3m"));
    stage.await_ready("pages", 2);
    stage.await_ready("calls", 2);
    for load in ["reader", "dialer"] {
        stage.assert_lossless(load, load);
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_init_container_reaches_the_mesh_and_cannot_stop_the_sidecar() {
    let stage = Stage::new("migration");
    let database = App::new("database");
    stage.apply(&[database.service()]);
    stage.start(&[&database]);

    let calls = "wget -qO- http://database && wget -qO- http://127.0.0.1:20600/graceful_shutdown && wget -qO- http://127.0.0.1:9000";
    let migration = json!([{"name": "migrate", "image": "busybox:lab", "command": ["sh", "-c", calls]}]);
    let migrator = App::worker("migrator")
        .annotated("connect-service-upstreams", "database:9000")
        .with_spec("initContainers", migration)
        .with_spec("restartPolicy", "Never".into());
    stage.start(&[&migrator]);

    assert_eq!(stage.log("migrator", "migrate"), "hello from database port 8080\n".repeat(2));
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_address_in_the_prometheus_annotations_gives_the_apps_metrics_and_the_sidecars() {
    let stage = Stage::new("measured");
    let store = App::new("store").annotated("enable-metrics", "true").annotated("enable-metrics-merging", "true");
    stage.apply(&[store.service()]);
    stage.start(&[&store]);
    stage.start(&[&App::worker("shopper")]);

    let address = stage.address("store");
    for _ in 0..2 {
        assert!(stage.fetch("shopper", "http://store").is_some());
    }
    // The sidecar's own port is not redirected, so this is plaintext and fails the handshake.
    assert_eq!(stage.fetch("shopper", &format!("http://{address}:20000")), None);

    let annotations = &stage.get("pods/store")["metadata"]["annotations"];
    let port = text(&annotations["prometheus.io/port"]);
    let path = text(&annotations["prometheus.io/path"]);
    assert_has(
        &stage.fetch("shopper", &format!("http://{address}:{port}{path}")).unwrap(),
        &[
            "hello from store",
            "moorline_sidecar_app_metrics_up 1",
            r#"moorline_sidecar_connections_total{direction="inbound",peer="shopper"} 2"#,
            r#"moorline_sidecar_sent_bytes_total{direction="inbound",peer="shopper"} 1"#,
            r#"moorline_sidecar_connection_failures_total{direction="inbound",peer="",reason="handshake"} 1"#,
            r#"moorline_sidecar_certificate_expiry_timestamp_seconds{service="store"}"#,
        ],
    );
}

#[test]
#[ignore = "needs the lab: make test"]
fn stalled_handshakes_and_a_flood_disturb_no_other_caller_and_memory_stays_bounded() {
    let stage = Stage::alone("flood");
    let server = App::new("besieged").with_spec("shareProcessNamespace", true.into());
    stage.apply(&[server.service(), server.pod("besieged")]);
    stage.await_ready("besieged", 1);
    stage.apply(&[App::worker("patient").running(&["lab-app", "load", "besieged:80"]).pod("patient")]);
    stage.await_load("patient");

    let flood = |name: &str, count| App::worker(name).running(&["lab-app", "flood", "besieged:80", count]);
    stage.apply(&[flood("staller", "1500").outside_the_mesh().pod("staller"), flood("flooder", "3500").pod("flooder")]);
    for name in ["staller", "flooder"] {
        soon("the flood has run its course", || stage.log(name, name).contains("holding"));
    }
    soon("the limit is reached", || stage.log("besieged", "moorline-sidecar").contains("too many are open"));
    stage.assert_lossless("patient", "patient");
    let peak = stage.exec("besieged", "grep VmHWM /proc/$(pidof moorline-sidecar)/status").unwrap();
    println!("{peak}");
    let peak_kibibytes: u32 = peak.split_whitespace().nth(1).unwrap().parse().unwrap();
    assert!(peak_kibibytes < 100 * 1024, "{peak}");
    assert_eq!(stage.get("pods/besieged")["status"]["initContainerStatuses"][1]["restartCount"], 0);
}
