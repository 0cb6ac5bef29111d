use moorline_tests::*;
use serde_json::json;

use crate::Stage;

#[test]
#[ignore = "needs the lab: make test"]
fn ten_rolling_updates_and_a_scale_down_fail_no_request() {
    let (stage, server) = (Stage::new("rollout"), App::new("rolled").probed());
    stage.apply(&[server.service(), server.deployment(2)]);
    stage.await_ready("rolled", 2);
    let load =
        App::new("steady").annotated("connect-service", "steady").annotated("connect-service-upstreams", "rolled:9000");
    stage.apply(&[load.running(&["lab-app", "load", "127.0.0.1:9000"]).pod("steady")]);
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
fn an_init_container_reaches_the_mesh_and_the_metrics_show_it() {
    let stage = Stage::new("measured");
    let store = App::new("store").annotated("enable-metrics", "true").annotated("enable-metrics-merging", "true");
    stage.apply(&[store.service(), store.pod("store")]);
    stage.await_ready("store", 1);
    let calls = "wget -qO- http://127.0.0.1:9000 && wget -qO- http://127.0.0.1:20600/graceful_shutdown && wget -qO- \
     http://127.0.0.1:9000";
    let client = App::new("migrator")
        .annotated("connect-service", "migrator")
        .annotated("connect-service-upstreams", "store:9000");
    let migration = json!([{"name": "migrate", "image": "busybox:lab", "command": ["sh", "-c", calls]}]);
    stage.apply(&[client
        .with_spec("initContainers", migration)
        .with_spec("restartPolicy", "Never".into())
        .pod("migrator")]);
    stage.await_ready("migrator", 1);
    assert_eq!(stage.log("migrator", "migrate"), "hello from store port 8080\n".repeat(2));

    let pod = stage.get("pods/store");
    let (address, marks) = (text(&pod["status"]["podIP"]), &pod["metadata"]["annotations"]);
    assert_eq!(stage.fetch("migrator", &format!("http://{address}:20000")), None);
    let url = format!("http://{address}:{}{}", text(&marks["prometheus.io/port"]), text(&marks["prometheus.io/path"]));
    assert_has(
        &stage.fetch("migrator", &url).unwrap(),
        &[
            "hello from store",
            "moorline_sidecar_app_metrics_up 1",
            r#"moorline_sidecar_connections_total{direction="inbound",peer="migrator"} 2"#,
            r#"moorline_sidecar_sent_bytes_total{direction="inbound",peer="migrator"} 1"#,
            r#"moorline_sidecar_connection_failures_total{direction="inbound",peer="",reason="handshake"} 1"#,
            r#"moorline_sidecar_certificate_expiry_timestamp_seconds{service="store"}"#,
        ],
    );
}
