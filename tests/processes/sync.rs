//! Catalog sync. The tests write the EndpointSlices, as they have no node.

use moorline_tests::*;
use serde_json::{Value, json};

fn rig(name: &str, consul: &Consul, mut sync: Value) -> Rig {
    sync["enabled"] = true.into();
    sync["k8sSourceNamespace"] = name.into();
    Rig::in_cluster(&Cluster::lab(), name, &consul.url, json!({"syncCatalog": sync}))
}

fn slice(service: &str, name: &str, endpoints: Value) -> Value {
    json!({"apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": "IPv4", "endpoints": endpoints,
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}}, "ports": [{"name": "http", "port": 8080}]})
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_service_with_2500_endpoints_is_complete_and_a_restart_writes_nothing() {
    let consul = Consul::start();
    let mut rig = rig("throng", &consul, json!({}));
    rig.namespace.create(&service("throng", "throng"));
    for part in 0..25 {
        let endpoints = (0..100).map(|last| json!({"addresses": [format!("10.9.{part}.{last}")]}));
        rig.namespace.create(&slice("throng", &format!("throng-{part}"), endpoints.collect()));
    }
    rig.deploy(&App::new("tagged").annotated("katalog-sync.wish.com/service-names", "also-tagged"));
    consul.await_health("also-tagged", &["passing"]);
    soon("all are listed", || consul.instances("throng-throng").len() == 2500);
    rig.server().await_metric("moorline_pending_writes 0");

    let before = consul.index("health/service/throng-throng");
    rig.server = None;
    rig.start();
    // A new entry on the same node shows that the new leader has compared all of it.
    let mut last = service("last", "last");
    last["spec"]["externalIPs"] = json!(["192.0.2.1"]);
    rig.namespace.create(&last);
    consul.await_health("last-throng", &["critical"]);
    rig.server().await_metric("moorline_pending_writes 0");
    let log = rig.server().process.log();
    assert_eq!(log.lines().filter(|line| line.contains("registered")).count(), 1, "{log:.2000}");
    assert_eq!(consul.index("health/service/throng-throng"), before);
}

#[test]
#[ignore = "needs the lab: make test"]
fn no_pod_is_listed_twice_under_one_name() {
    let consul = Consul::start();
    let rig = rig("once", &consul, json!({"addK8SNamespaceSuffix": false}));
    let meshed = rig.deploy(&App::new("api").annotated("katalog-sync.wish.com/service-names", "API"));
    let endpoint =
        |uid: &Value| json!({"addresses": ["10.9.0.1"], "targetRef": {"kind": "Pod", "name": "any", "uid": uid}});
    let mut twin = service("twin", "other");
    twin["metadata"]["annotations"] = json!({key("service-name"): "api"});
    rig.namespace.create(&twin);
    for (service, name) in [("api", "a"), ("api", "b"), ("twin", "c")] {
        rig.namespace.create(&slice(
            service,
            name,
            json!([endpoint(&meshed["metadata"]["uid"]), endpoint(&"other".into())]),
        ));
    }
    let mut last = slice("twin", "d", json!([endpoint(&"last".into())]));
    last["endpoints"][0]["conditions"] = json!({"ready": true, "serving": false});
    rig.namespace.create(&last);
    let listed = until("the last is listed", || {
        Some(consul.instances("api")).filter(|all| all.iter().any(|one| one["Checks"][0]["Status"] == "critical"))
    });
    assert_eq!(listed.len(), 3, "{listed:#?}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_bad_annotation_on_a_service_is_an_event_and_the_service_is_still_synced() {
    let consul = Consul::start();
    let rig = rig("bad-weight", &consul, json!({"addK8SNamespaceSuffix": false}));
    let mut heavy = service("heavy", "heavy");
    heavy["metadata"]["annotations"] = json!({key("service-weight"): "very"});
    rig.namespace.create(&heavy);
    rig.namespace.create(&slice("heavy", "a", json!([{"addresses": ["10.9.0.1"]}])));

    assert_has(&rig.namespace.await_event("InvalidAnnotation"), &["service-weight", "Service heavy"]);
    consul.await_health("heavy", &["passing"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn consuls_own_services_become_external_names_with_no_loop_and_no_theft() {
    let consul = Consul::start();
    let rig = rig("imports", &consul, json!({"k8sPrefix": "vm-"}));
    let mut taken = service("vm-mail", "mail");
    taken["metadata"]["labels"]["consul"] = "true".into();
    let taken = rig.namespace.create(&taken);
    rig.deploy(&App::new("native"));
    for (name, tags) in
        [("mail", json!([])), ("elsewhere", json!(["k8s"])), ("no.label", json!([])), ("Billing", json!([]))]
    {
        consul.put(
            "catalog/register",
            &json!({"Node": "vm", "Address": "192.0.2.1", "Service": {"Service": name, "Tags": tags}}),
        );
    }
    let imported = || rig.namespace.get("services/vm-billing");
    let made = until("it is imported", || Some(imported()).filter(|service| !service.is_null()));
    assert_eq!([&made["spec"]["type"], &made["spec"]["externalName"]], ["ExternalName", "billing.service.consul"]);
    assert_eq!(
        [&made["metadata"]["labels"]["consul"], &made["metadata"]["annotations"][key("service-sync")]],
        ["true", "false"]
    );
    rig.namespace.patch("services/vm-billing", &json!({"spec": {"externalName": "example.com"}}));
    soon("it is put right", || imported()["spec"]["externalName"] == "billing.service.consul");

    consul.put("catalog/deregister", &json!({"Node": "vm"}));
    soon("it is removed", || imported().is_null());
    let left = rig.namespace.get("services");
    assert_eq!(
        Vec::from_iter(items(&left["items"]).iter().map(|one| text(&one["metadata"]["name"]))),
        ["native", "vm-mail"]
    );
    assert_eq!(rig.namespace.get("services/vm-mail"), taken);
}
