//! What the controller writes to a current server.

use moorline_tests::*;
use serde_json::{Value, json};

fn redirected(name: &str) -> App {
    App::new(name).annotated("transparent-proxy", "true")
}

fn manual_virtual_ips(consul: &Consul, service: &str) -> Value {
    consul.get(&format!("discovery-chain/{service}"))["Chain"]["ManualVirtualIPs"].take()
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn mode_locality_and_virtual_ips_are_stored_and_a_new_leader_writes_nothing() {
    let consul = Consul::start();
    let mut rig = Rig::new("current-fields", &consul);
    rig.namespace
        .cluster
        .shell("kubectl label node current-fields topology.kubernetes.io/region=eu topology.kubernetes.io/zone=eu-1");
    let names = ["one", "two", "three"];
    for name in names {
        rig.deploy(&redirected(name));
    }
    rig.deploy(&App::new("direct"));

    for name in names {
        let cluster_ip = rig.namespace.get(&format!("services/{name}"))["spec"]["clusterIP"].take();
        soon("the cluster IP is in the table", || manual_virtual_ips(&consul, name) == json!([cluster_ip]));
        let proxy = consul.instances(&format!("{name}-sidecar-proxy"))[0]["Service"].take();
        assert_eq!(proxy["Proxy"]["Mode"], "transparent");
        assert_eq!(proxy["Locality"], json!({"Region": "eu", "Zone": "eu-1"}));
        assert!(text(&proxy["TaggedAddresses"]["consul-virtual"]["Address"]).starts_with("240."));
    }
    assert_eq!(consul.instances("direct-sidecar-proxy")[0]["Service"]["Proxy"]["Mode"], "direct");

    // Someone strips a field that an old server would not have taken.
    let mut stripped = consul.instances("one-sidecar-proxy")[0]["Service"].take();
    stripped["Proxy"]["Mode"] = "".into();
    let node = "current-fields-moorline-current-fields";
    consul.put("catalog/register", &json!({"Node": node, "SkipNodeUpdate": true, "Service": stripped}));
    soon("it is put back", || consul.instances("one-sidecar-proxy")[0]["Service"]["Proxy"]["Mode"] == "transparent");

    // Consul would ignore a write that changes only the locality, so the new leader must not try one.
    rig.namespace.cluster.shell("kubectl label node current-fields --overwrite topology.kubernetes.io/zone=eu-2");
    rig.server().process.signal("TERM");
    rig.server.take().unwrap().process.await_exit();
    rig.start();
    rig.deploy(&redirected("four"));
    soon("the new leader has come to the last Service", || !items(&manual_virtual_ips(&consul, "four")).is_empty());
    let log = rig.server().process.log();
    for name in names {
        assert!(!log.contains(&format!("service=\"{name}")), "{log}");
    }
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_cluster_ip_outlives_the_pods_and_goes_with_its_service() {
    let consul = Consul::start();
    let failover = json!({"*": {"Service": "spare"}});
    consul.put("config", &json!({"Kind": "service-resolver", "Name": "api", "Failover": failover}));
    consul.put("internal/service-virtual-ip", &json!({"Service": "api", "ManualVIPs": ["172.20.0.9"]}));
    let rig = Rig::new("current-table", &consul);
    let app = redirected("api");
    rig.deploy(&app);
    let cluster_ip = rig.namespace.get("services/api")["spec"]["clusterIP"].take();
    let holds = |addresses: Value| manual_virtual_ips(&consul, "api") == addresses;
    soon("ours has joined the other cluster's", || holds(json!(["172.20.0.9", cluster_ip])));

    rig.namespace.remove("pods/api-0");
    consul.await_health("api", &[]);
    assert!(holds(json!(["172.20.0.9", cluster_ip])));

    rig.schedule(&app.clone().outside_the_mesh(), "api-plain");
    soon("it is withdrawn for pods outside the mesh", || holds(json!(["172.20.0.9"])));

    rig.namespace.remove("pods/api-plain");
    rig.schedule(&app, "api-1");
    soon("it is back", || holds(json!(["172.20.0.9", cluster_ip])));

    rig.namespace.remove("services/api");
    soon("it has gone with its Service", || holds(json!(["172.20.0.9"])));
}
