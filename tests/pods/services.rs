//! The fields of a Service, which a sidecar honours as kube-proxy does.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Stage, hello, ignored_service};

fn without_selector(name: &str) -> Value {
    let mut service = service(name, "");
    service["spec"]["selector"] = Value::Null;
    service
}

fn slice(service: &str, endpoints: Value) -> Value {
    let metadata = json!({"name": service, "labels": {"kubernetes.io/service-name": service}});
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "metadata": metadata, "addressType": "IPv4",
        "ports": [{"name": "http", "port": 8080}], "endpoints": endpoints})
}

#[test]
#[ignore = "needs the lab: make test"]
fn affinity_node_ports_and_external_addresses_lead_into_the_mesh() {
    let stage = Stage::new("fields");
    let till = App::new("till");
    let mut main = till.service();
    main["spec"]["type"] = "NodePort".into();
    main["spec"]["externalIPs"] = json!(["192.0.2.7"]);
    let mut other = ignored_service("till-other", "till");
    other["spec"]["sessionAffinity"] = "ClientIP".into();
    stage.apply(&[main, other, till.stateful_set(2)]);
    stage.start(&[&App::worker("shopper")]);
    stage.await_ready("till", 2);

    // These pods refuse plaintext, so an answer shows that the call went through the mesh.
    let node_port = &stage.get("services/till")["spec"]["ports"][0]["nodePort"];
    for url in ["http://till", "http://192.0.2.7", &format!("http://10.10.0.1:{node_port}")] {
        stage.await_answers("shopper", url, &["till-0", "till-1"]);
    }
    assert_eq!(stage.who_answers("shopper", "http://till-other").len(), 1);
    stage.patch("services/till", &json!({"spec": {"sessionAffinity": "ClientIP"}}));
    soon("the registered port sticks too", || stage.who_answers("shopper", "http://till").len() == 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_external_address_cannot_take_over_a_meshed_service_or_pod() {
    let stage = Stage::new("claims");
    let (owner, claimant) = (App::new("owner"), App::new("claimant"));
    stage.apply(&[owner.service()]);
    stage.start(&[&owner, &App::worker("customer")]);
    let cluster_ip = stage.get("services/owner")["spec"]["clusterIP"].take();
    let mut claim = claimant.service();
    claim["spec"]["externalIPs"] = json!([cluster_ip, stage.address("owner"), "192.0.2.8"]);
    claim["spec"]["ports"] = json!([{"name": "a", "port": 80, "targetPort": 8080}, {"name": "b", "port": 8080}]);
    stage.apply(&[claim]);
    stage.start(&[&claimant]);

    stage.await_answers("customer", "http://192.0.2.8", &["claimant"]);
    for url in ["http://owner", &format!("http://{}:8080", stage.address("owner"))] {
        assert_ne!(stage.fetch("customer", url), Some(hello("claimant", 8080)));
    }
    assert_eq!(stage.fetch("customer", "http://owner"), Some(hello("owner", 8080)));
}

#[test]
#[ignore = "needs the lab: make test"]
fn slices_that_were_written_by_hand_decide_the_endpoints_but_never_the_identity() {
    let stage = Stage::new("by-hand");
    stage.start(&[&App::worker("near"), &App::worker("far"), &App::new("plain").outside_the_mesh()]);
    stage.start(&[&App::worker("visitor")]);
    let endpoint = |pod: &str, node: &str| {
        let claim = json!({"kind": "Pod", "name": "plain", "namespace": "by-hand"});
        json!({"addresses": [stage.address(pod)], "nodeName": node, "targetRef": claim})
    };
    let mut endpoints = json!([endpoint("near", "node"), endpoint("far", "elsewhere"), endpoint("plain", "elsewhere")]);
    stage.apply(&[without_selector("mixed"), slice("mixed", endpoints.clone())]);
    stage.await_answers("visitor", "http://mixed", &["far", "near", "plain"]);

    stage.patch("services/mixed", &json!({"spec": {"internalTrafficPolicy": "Local"}}));
    stage.await_answers("visitor", "http://mixed", &["near"]);
    stage.patch("services/mixed", &json!({"spec": {"internalTrafficPolicy": "Cluster"}}));

    for (index, node) in ["elsewhere", "node", "elsewhere"].iter().enumerate() {
        endpoints[index]["hints"] = json!({"forNodes": [{"name": node}]});
    }
    stage.apply(&[slice("mixed", endpoints.clone())]);
    stage.await_answers("visitor", "http://mixed", &["far"]);

    endpoints[1]["conditions"] = json!({"ready": false});
    stage.apply(&[slice("mixed", endpoints)]);
    stage.await_answers("visitor", "http://mixed", &["near", "plain"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_terminating_pod_takes_calls_only_while_no_other_is_ready() {
    let stage = Stage::new("terminating");
    let linger = json!({"preStop": {"exec": {"command": ["sh", "-c", "until [ -e /tmp/stop ]; do sleep 0.2; done"]}}});
    let lingering = App::new("lingering").with_container("lifecycle", linger);
    let lingering = lingering.with_spec("terminationGracePeriodSeconds", 120.into());
    stage.apply(&[lingering.service()]);
    stage.start(&[&lingering, &App::worker("patient")]);

    stage.send("DELETE", "pods/lingering", &json!({})).unwrap();
    stage.consul.await_health("lingering", &["critical"; 2]);
    stage.await_answers("patient", "http://lingering", &["lingering"]);

    stage.create(&App::new("lingering").pod("successor"));
    stage.await_answers("patient", "http://lingering", &["successor"]);
    stage.exec("lingering", "touch /tmp/stop");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_service_without_pods_follows_its_failover_or_its_redirect() {
    let stage = Stage::new("no-pods");
    let primary = App::new("primary");
    stage.apply(&[primary.service(), primary.stateful_set(1), service("alias", "nothing")]);
    stage.start(&[&App::worker("standby"), &App::worker("early")]);
    let resolver = |name: &str, mut entry: Value| {
        entry["Kind"] = "service-resolver".into();
        entry["Name"] = name.into();
        stage.consul.put("config", &entry);
    };
    resolver("primary", json!({"Failover": {"*": {"Service": "standby"}}}));
    resolver("alias", json!({"Redirect": {"Service": "standby"}}));
    assert_eq!(stage.await_answer("early", "http://primary"), hello("primary-0", 8080));

    stage.apply(&[primary.stateful_set(0)]);
    stage.consul.await_health("primary", &[]);
    stage.start(&[&App::worker("late")]);
    let mut urls = vec!["http://primary", "http://alias"];
    // Only from this version on does Consul keep a virtual IP for a service without an instance.
    if consul_is_at_least(1, 16) {
        urls.extend(["http://primary.virtual.consul", "http://alias.virtual.consul"]);
    }
    for caller in ["early", "late"] {
        for url in &urls {
            stage.await_answers(caller, url, &["standby"]);
        }
    }

    stage.apply(&[primary.stateful_set(1)]);
    stage.await_answers("late", "http://primary", &["primary-0"]);
}
