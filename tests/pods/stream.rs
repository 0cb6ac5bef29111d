//! The discovery stream of a redirected pod: at size, and without any replica.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Stage, hello, ignored_service};

const COUNT: usize = 1000;

/// Prints, ten times a second, how many connections the pod has to Consul.
const COUNT_CONNECTIONS: &str =
    "trap exit TERM; while sleep 0.1; do netstat -tn | grep -c ':850[02] *ESTABLISHED'; done";

/// Of every ten Services, four are plain, three select meshed pods, and three are Consul services of their own.
fn create_services(stage: &Stage) {
    for index in 0..COUNT {
        let name = format!("service-{index}");
        let service = match index % 10 {
            0..4 => service(&name, "plain"),
            pod @ 4..7 => ignored_service(&name, &format!("meshed-{pod}")),
            _ => {
                let redirect = json!({"Kind": "service-resolver", "Name": name, "Redirect": {"Service": "meshed-4"}});
                stage.consul.put("config", &redirect);
                service(&name, "nothing")
            }
        };
        stage.create(&service);
    }
}

fn remove_services(stage: &Stage) {
    stage.send("DELETE", "services", &Value::Null).unwrap();
    for index in (0..COUNT).filter(|index| index % 10 >= 7) {
        stage.consul.delete(&format!("config/service-resolver/service-{index}"));
    }
    stage.consul.put("catalog/deregister", &json!({"Node": "many-names"}));
    soon("their slices are gone", || {
        let path = "/apis/discovery.k8s.io/v1/namespaces/thousand/endpointslices?limit=1";
        stage.cluster.send("GET", path, &Value::Null).is_ok_and(|slices| items(&slices["items"]).is_empty())
    });
}

/// Calls `url` with each number in place of `{}`, eight at a time, and gives the lines that they print.
fn call_all(stage: &Stage, url: &str) -> Vec<String> {
    let line = format!("seq 0 {} | xargs -P 8 -I {{}} wget -qO- {url} 2>&1; true", COUNT - 1);
    stage.exec("busy", &line).unwrap().lines().map(String::from).collect()
}

#[test]
#[ignore = "needs the lab: make test"]
fn one_pod_calls_a_thousand_services_and_names_on_six_connections_to_consul_and_obeys_a_deny() {
    let stage = Stage::alone("thousand");
    let meshed = [4, 5, 6].map(|number| App::worker(&format!("meshed-{number}")));
    let busy = App::worker("busy").running(&["sh", "-c", &format!("lab-app serve 8080 & {COUNT_CONNECTIONS}")]);
    stage.start(&[&meshed[0], &meshed[1], &meshed[2], &App::new("plain").outside_the_mesh(), &busy]);
    let plain = stage.address("plain");
    for index in 0..COUNT {
        let instance = json!({"Service": format!("name-{index}"), "Address": plain, "Port": 8080});
        stage.consul.put("catalog/register", &json!({"Node": "many-names", "Address": plain, "Service": instance}));
    }
    create_services(&stage);
    // Once these answer, kube-proxy and the replicas have seen all that came before them.
    stage.create(&service("last", "plain"));
    stage.await_answer("plain", "http://last");
    stage.await_answer("meshed-5", &format!("http://service-{}", COUNT - 1));

    for url in ["http://service-{}", "http://name-{}.service.consul:8080"] {
        let answers = call_all(&stage, url);
        let failures: Vec<&String> = answers.iter().filter(|line| !line.starts_with("hello from")).collect();
        assert!(answers.len() == COUNT && failures.is_empty(), "{url}: {} answers; {failures:?}", answers.len());
    }

    let to_busy = format!("http://{}:8080", stage.address("busy"));
    assert_eq!(stage.fetch("meshed-4", &to_busy), Some(hello("busy", 8080)));
    let intention = stage.consul.create_intention("meshed-4", "busy", "deny");
    within(1, "the busy pod obeys a deny", || stage.fetch("meshed-4", &to_busy).is_none());
    stage.consul.delete(&intention);

    let most = stage.log("busy", "busy").lines().map(|line| line.parse::<usize>().unwrap()).max().unwrap();
    assert!((1..=6).contains(&most), "{most} connections to Consul");
    remove_services(&stage);
}

#[test]
#[ignore = "needs the lab: make test"]
fn without_any_replica_a_pod_keeps_what_it_has_called_and_guesses_nothing() {
    let stage = Stage::alone("no-replica");
    let known = App::new("known");
    let plain = App::new("plain").outside_the_mesh();
    let orphan = App::worker("orphan").annotated("connect-service-upstreams", "known:7000");
    stage.apply(&[known.service(), plain.service(), ignored_service("never-called", "known")]);
    stage.start(&[&known, &plain, &orphan]);
    let load = App::worker("steady").running(&["lab-app", "load", "known:80"]);
    stage.create(&load.pod("steady"));
    stage.await_load("steady");
    stage.await_answer("orphan", "http://known");
    stage.await_answer("orphan", "http://plain");

    stage.cluster.shell(
        "kubectl -n moorline scale deployment moorline --replicas=0 \
         && kubectl -n moorline wait pod -l app.kubernetes.io/component=server --for=delete",
    );
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| live_without_replicas(&stage)));
    stage.cluster.shell(
        "kubectl -n moorline scale deployment moorline --replicas=2 && kubectl -n moorline rollout status deployment moorline",
    );
    outcome.unwrap();

    assert_eq!(stage.await_answer("orphan", "http://never-called"), hello("known", 8080));
    stage.assert_lossless("steady", "steady");
    soon("the webhook answers", || stage.admit(&App::new("probe").pod("probe")).is_ok());
}

fn live_without_replicas(stage: &Stage) {
    let works = |url| stage.fetch("orphan", url).is_some();
    assert_eq!(["http://known", "http://plain", "http://127.0.0.1:7000"].map(works), [true; 3]);
    assert!(!works("http://never-called"));
    let to_the_api_server = "wget -qO- http://$KUBERNETES_SERVICE_HOST:443 2>&1; true";
    assert_has(&stage.exec("orphan", to_the_api_server).unwrap(), &["400 Bad Request"]);

    let mut explain = binary("moorline");
    explain.args(["explain", "-n", "no-replica", "orphan"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500");
    assert_has(&output(&mut explain, "").printed, &["its sidecar has no discovery stream", "there is no address book"]);

    let intention = stage.consul.create_intention("orphan", "known", "deny");
    within(1, "a deny arrives", || !works("http://known"));
    stage.consul.delete(&intention);

    let sidecar = || stage.get("pods/orphan")["status"]["initContainerStatuses"][1].take();
    let container = sidecar()["containerID"].take();
    stage
        .cluster
        .shell(&format!("ctr task kill --signal KILL {}", text(&container).trim_start_matches("containerd://")));
    soon("the sidecar restarts", || sidecar()["restartCount"] == 1);
    stage.await_answer("orphan", "http://127.0.0.1:7000");
    stage.await_answer("orphan", "http://10.10.0.1:8500/v1/status/leader");
}
