//! Registration and calls, for the usual kinds of workload.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::Stage;

#[test]
#[ignore = "needs the lab: make test"]
fn web_and_a_job_call_api_as_intentions_allow() {
    let shop = Stage::new("shop");
    shop.apply_example("web-and-api.yaml");
    let web = shop.await_ready("web", 1).remove(0);
    shop.await_ready("api", 1);
    assert_eq!([shop.consul.health("web"), shop.consul.health("api")].concat(), ["passing"; 4]);
    let call = || shop.fetch(&web, "http://api");
    assert_eq!(until("api answers", call), "hello from api\n");

    let intention = shop.consul.create_intention("web", "api", "deny");
    within(1, "a deny intention stops new connections", || call().is_none());
    shop.consul.delete(&intention);
    within(1, "removing it lets them through", || call().is_some());

    // Its one call comes with no retry, so this also shows that the listeners were up before the app.
    shop.apply_example("job.yaml");
    let job = || shop.cluster.send("GET", "/apis/batch/v1/namespaces/shop/jobs/report", &Value::Null).unwrap();
    soon("the Job completes", || condition(&job(), "Complete")["status"] == "True");
    assert!(job()["status"]["failed"].is_null());
    assert_eq!(shop.cluster.shell("kubectl -n shop logs job/report -c report"), "hello from api\n");
    shop.consul.await_health("report", &[]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn consul_follows_a_pod_from_ready_to_unready_to_gone() {
    let stage = Stage::new("readiness");
    let app = App::new("moody").probed();
    stage.apply(&[app.service(), app.pod("moody")]);
    stage.await_ready("moody", 1);
    assert_eq!(stage.consul.health("moody"), ["passing"; 2]);
    stage.exec("moody", "touch /tmp/unready").unwrap();
    stage.consul.await_health("moody", &["critical"; 2]);
    stage.exec("moody", "rm /tmp/unready").unwrap();
    stage.consul.await_health("moody", &["passing"; 2]);
    stage.send("DELETE", "pods/moody", &json!({})).unwrap();
    stage.consul.await_health("moody", &[]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_multi_port_pod_serves_both_of_its_names() {
    let stage = Stage::new("multi-port");
    let gate = App::new("gate").running(&["lab-app", "serve", "8080", "9090"]);
    let gate = gate.annotated("connect-service", "gate, gate-admin").annotated("connect-service-port", "http,9090");
    let caller = App::new("porter").annotated("connect-service-upstreams", "gate:7000, gate-admin:7001");
    stage.apply(&[
        gate.service(),
        service("gate-admin", "gate"),
        caller.service(),
        gate.pod("gate"),
        caller.pod("porter"),
    ]);
    stage.await_ready("gate", 1);
    stage.await_ready("porter", 1);
    for (local, port) in [(7000, 8080), (7001, 9090)] {
        let answer = until("an answer", || stage.fetch("porter", &format!("http://127.0.0.1:{local}")));
        assert_eq!(answer, format!("hello from gate port {port}\n"));
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn explain_finds_the_chart_and_reaches_a_consul_in_the_cluster() {
    let stage = Stage::new("tunnel");
    let app = App::new("curious");
    // The lab's Consul runs outside the cluster. This pod stands for one inside, and passes connections on.
    let relay = App::new("relay").annotated("connect-inject", "false").running(&[
        "nc",
        "-ll",
        "-p",
        "8080",
        "-e",
        "nc",
        "10.10.0.1",
        "8500",
    ]);
    stage.apply(&[app.service(), app.deployment(1), relay.service(), relay.pod("relay")]);
    stage.await_ready("curious", 1);
    stage.await_ready("relay", 1);
    let arguments = ["explain", "-n", "tunnel", "deploy/curious"];
    assert_has(&run(binary("moorline").args(arguments)), &["ok     Consul       curious at 10.244.", "ok     gate"]);

    // Outside the cluster this name does not resolve, so only a port-forward can have reached it.
    let explain_through_the_relay = || {
        output(
            binary("moorline").args(arguments).args(["--values", "-"]),
            "consul: {address: 'http://relay.tunnel.svc'}",
        )
        .printed
    };
    soon("Consul is read through a port-forward", || {
        explain_through_the_relay().contains("ok     Consul       curious at 10.244.")
    });
    let Output { printed: listed, .. } =
        output(binary("moorline").args(["purge", "--values", "-"]), "consul: {address: 'http://relay.tunnel.svc'}");
    assert_has(&listed, &["would remove the node"]);
}
