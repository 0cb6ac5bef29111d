//! The controller: what it writes to Consul's catalog as pods, Services and nodes change.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::other_lab::OtherLab;

const PASSING: [&str; 2] = ["passing"; 2];
const CRITICAL: [&str; 2] = ["critical"; 2];

/// The names of Moorline's nodes in the catalog.
fn nodes(consul: &Consul) -> Vec<String> {
    items(&consul.get("catalog/nodes?node-meta=managed-by:moorline"))
        .iter()
        .map(|node| text(&node["Node"]).into())
        .collect()
}

#[track_caller]
fn assert_quiet(rig: &Rig) {
    let log = rig.server().process.log();
    assert!(!log.contains("WARN") && !log.contains("ERROR"), "{log}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_entry_has_the_pods_address_port_and_tags_and_its_real_uid() {
    let consul = Consul::start();
    let rig = Rig::new("entry", &consul);
    let app =
        App::new("orders").annotated("service-tags", "blue, $POD_NAME").annotated("service-meta-pod-uid", "forged");
    let pod = rig.deploy(&app);

    assert_eq!(consul.health("orders"), PASSING);
    let entry = &consul.instances("orders")[0]["Service"];
    assert_eq!(entry["Address"], pod["status"]["podIP"]);
    assert_eq!(entry["Port"], 8080);
    assert_eq!(entry["Tags"], json!(["blue", "orders-0"]));
    assert_eq!(entry["Meta"]["pod-uid"], pod["metadata"]["uid"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn health_follows_the_pod_and_its_node() {
    let consul = Consul::start();
    let rig = Rig::new("health", &consul);
    rig.deploy(&App::new("orders"));

    rig.set_ready("orders-0", false);
    consul.await_health("orders", &CRITICAL);
    rig.set_ready("orders-0", true);
    consul.await_health("orders", &PASSING);

    rig.set_node_ready(false);
    consul.await_health("orders", &CRITICAL);
    rig.set_node_ready(true);
    consul.await_health("orders", &PASSING);

    rig.namespace.send("DELETE", "pods/orders-0", &json!({"gracePeriodSeconds": 600})).unwrap();
    consul.await_health("orders", &CRITICAL);
    assert_eq!(consul.instances("orders")[0]["Checks"][0]["Output"], "Pod \"health/orders-0\" is terminating");
    rig.namespace.remove("pods/orders-0");
    consul.await_health("orders", &[]);
    assert_quiet(&rig);
}

#[test]
#[ignore = "needs the lab: make test"]
fn pods_that_are_gone_at_once_leave_no_entry_and_no_warning() {
    let consul = Consul::start();
    let rig = Rig::new("brief", &consul);
    let app = App::new("orders");
    rig.namespace.create(&app.service());

    // The rounds differ in how often the pod's readiness changes before it goes, and in how it starts.
    for round in 0..12 {
        let name = format!("brief-{round}");
        rig.schedule(&app, &name);
        for step in 0..round % 4 {
            rig.set_ready(&name, (step + round) % 2 == 0);
        }
        rig.namespace.remove(&format!("pods/{name}"));
    }

    // Once the controller has registered a later pod, it has seen all of those.
    rig.schedule(&app, "last");
    rig.set_ready("last", true);
    rig.await_gate("last", "Registered");
    consul.await_health("orders", &PASSING);
    assert_quiet(&rig);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_is_critical_until_its_other_readiness_gates_are_open() {
    let consul = Consul::start();
    let rig = Rig::new("other-gate", &consul);
    let app = App::new("orders").with_spec("readinessGates", json!([{"conditionType": "example.com/warm"}]));
    rig.namespace.create(&app.service());
    rig.schedule(&app, "gated");
    rig.set_ready("gated", true);
    rig.await_gate("gated", "Ok");
    consul.await_health("orders", &CRITICAL);

    let warm = json!({"status": {"conditions": [{"type": "example.com/warm", "status": "True"}]}});
    rig.namespace.patch("pods/gated/status", &warm);
    rig.await_gate("gated", "Registered");
    consul.await_health("orders", &PASSING);
    assert_quiet(&rig);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_keeps_its_identity_until_its_service_is_ignored() {
    let consul = Consul::start();
    let mut rig = Rig::new("keeps", &consul);
    let app = App::new("cart");
    rig.deploy(&app);
    rig.namespace.create(&app.headless_service());
    assert_has(&rig.namespace.await_event("SuccessorsWillFail"), &["stays cart in Consul", "label service cart-peers"]);
    rig.server().await_metric("moorline_pods_with_failing_successors 1");

    // The identity outlives both the controller and Consul's data.
    rig.server = None;
    consul.put("catalog/deregister", &json!({"Node": nodes(&consul)[0]}));
    rig.start();
    consul.await_health("cart", &PASSING);

    rig.namespace.patch("services/cart", &json!({"spec": {"selector": {"app": "other"}}}));
    consul.await_health("cart", &CRITICAL);
    rig.namespace.patch("services/cart", &json!({"spec": {"selector": {"app": "cart"}}}));
    for place in ["labels", "annotations"] {
        consul.await_health("cart", &PASSING);
        rig.namespace.patch("services/cart", &json!({"metadata": {place: {key("service-ignore"): "true"}}}));
        consul.await_health("cart", &[]);
        assert_has(&rig.namespace.await_event("ServiceIgnored"), &["kubectl -n keeps delete pod cart-0"]);
        assert!(consul.health("cart-peers").is_empty());
        rig.namespace.patch("services/cart", &json!({"metadata": {place: null}}));
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn what_went_while_the_controller_was_down_is_removed_and_nothing_else_is_written() {
    let consul = Consul::start();
    let mut rig = Rig::new("sweep", &consul);
    for name in ["stays", "goes"] {
        rig.deploy(&App::new(name));
    }
    let node = nodes(&consul).remove(0);
    let before = consul.instances("stays");
    consul.put(
        "catalog/register",
        &json!({"Node": node, "SkipNodeUpdate": true, "Service": {"ID": "theirs", "Service": "theirs"}}),
    );
    rig.server = None;
    rig.namespace.remove("pods/goes-0");
    rig.start();
    consul.await_health("goes", &[]);
    rig.server().await_metric("moorline_pods{verdict=\"ok\"} 1");
    rig.server().await_metric("moorline_pending_writes 0");
    assert_eq!(consul.instances("stays"), before);
    assert!(!rig.server().process.log().contains(" registered"));

    rig.server = None;
    rig.namespace.remove("pods/stays-0");
    rig.namespace.cluster.send("DELETE", "/api/v1/nodes/sweep", &Value::Null).unwrap();
    rig.start();
    consul.await_health("stays", &[]);
    rig.server().await_metric("moorline_leader 1");
    rig.server().await_metric("moorline_pending_writes 0");
    assert_eq!(consul.instances("theirs").len(), 1);
    consul.put("catalog/deregister", &json!({"Node": node, "ServiceID": "theirs"}));
    soon("the empty node is removed", || nodes(&consul).is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn one_entry_that_consul_rejects_holds_up_no_other() {
    let consul = Consul::start();
    let rig = Rig::new("rejected", &consul);
    let picky = App::new("picky").annotated("connect-service-upstreams", "db.svc:5432:no-such-field-in-old-consul");
    rig.namespace.create(&picky.service());
    rig.schedule(&picky, "picky-0");
    rig.server().process.await_log("Consul rejected a write");
    rig.deploy(&App::new("plain"));
    assert_eq!(consul.health("plain"), PASSING);
    rig.server().await_metric("moorline_pending_writes 1");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_that_asked_but_has_no_sidecar_is_reported() {
    let consul = Consul::start();
    let rig = Rig::new("missed", &consul);
    rig.schedule(&App::new("early").annotated("connect-inject", "false"), "early");
    rig.namespace.patch("pods/early", &json!({"metadata": {"annotations": {key("connect-inject"): "true"}}}));
    assert_has(&rig.namespace.await_event("NotInjected"), &["kubectl -n missed delete pod early"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn with_more_nodes_than_watches_an_edit_on_each_is_still_repaired() {
    let consul = Consul::start();
    let rig = Rig::new("crowd", &consul);
    let app = App::new("many");
    rig.namespace.create(&app.service());
    for index in 0..70 {
        let name = format!("many-{index}");
        rig.namespace.create(&app.clone().with_spec("nodeName", format!("crowd-{index}").into()).pod(&name));
        rig.namespace
            .patch(&format!("pods/{name}/status"), &json!({"status": {"podIP": format!("127.2.0.{}", index + 1)}}));
    }
    let intact = || consul.instances("many").iter().filter(|one| one["Service"]["Port"] == 8080).count();
    soon("every pod is registered", || intact() == 70);
    rig.server().await_metric("moorline_pending_writes 0");
    for one in consul.instances("many") {
        let edited = json!({"ID": one["Service"]["ID"], "Service": "many", "Port": 1, "Meta": one["Service"]["Meta"]});
        consul
            .put("catalog/register", &json!({"Node": one["Node"]["Node"], "SkipNodeUpdate": true, "Service": edited}));
    }
    soon("every edit is repaired", || intact() == 70);
}

#[test]
#[ignore = "needs the lab: make test"]
fn two_clusters_with_the_same_names_leave_each_other_alone() {
    let consul = Consul::start();
    let other = OtherLab::start("twin");
    let clusters = [Cluster::lab(), other.cluster()];
    let [mut first, second] =
        clusters.map(|cluster| Rig::in_cluster(&cluster, "twin", &consul.url, json!({"clusterId": ""})));
    first.deploy(&App::new("api"));
    let uid = second.deploy(&App::new("api"))["metadata"]["uid"].clone();
    assert_eq!(consul.health("api"), ["passing"; 4]);
    assert_eq!(nodes(&consul).len(), 2);
    let mut of_the_second = consul.instances("api");
    of_the_second.retain(|instance| instance["Service"]["Meta"]["pod-uid"] == uid);

    first.server = None;
    first.namespace.remove("pods/api-0");
    first.namespace.cluster.send("DELETE", "/api/v1/nodes/twin", &Value::Null).unwrap();
    first.start();
    soon("the first cluster's node is gone", || nodes(&consul).len() == 1);
    assert_eq!(consul.instances("api"), of_the_second);
    assert!(!second.server().process.log().contains("deregistered"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pods_change_costs_the_same_few_writes_however_many_pods_there_are() {
    let consul = Consul::start();
    let port = free_port();
    let front = Front::start(&consul, port);
    let rig = Rig::in_cluster(&Cluster::lab(), "thrifty", &format!("http://127.0.0.1:{port}"), json!({}));
    let app = App::new("counted");
    let mut costs = Vec::new();
    rig.deploy(&app);
    for pods in [1, 30] {
        for index in 1..pods {
            rig.schedule(&app, &format!("counted-{index}"));
            rig.set_ready(&format!("counted-{index}"), true);
        }
        consul.await_health("counted", &vec!["passing"; 2 * pods]);
        let before = front.count("register");
        for (is_ready, critical) in [(false, 2), (true, 0)] {
            rig.set_ready("counted-0", is_ready);
            soon("Consul follows", || {
                consul.health("counted").iter().filter(|status| *status == "critical").count() == critical
            });
        }
        costs.push(front.count("register") - before);
    }
    assert_eq!(costs, [4, 4]);
}
