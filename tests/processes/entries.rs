//! Entries that would harm their neighbours.

use moorline_tests::*;
use serde_json::{Value, json};

#[test]
#[ignore = "needs the lab: make test"]
fn a_caller_goes_on_following_a_service_that_has_an_unreadable_instance() {
    let consul = Consul::start();
    let _first = Sidecar::serving(&consul, "api", echo("first"));
    let mut bad = their_proxy("shop", "api", "127.0.0.1", 1);
    bad["Service"]["Port"] = 70000.into();
    consul.put("catalog/register", &bad);

    let web = Sidecar::calling(&consul, "web", "api");
    assert_eq!(call(web.local_port, ""), "first:");
    let _second = Sidecar::serving(&consul, "api", echo("second"));
    soon("the new instance is called", || call(web.local_port, "") == "second:");
    // A current Consul copies the port to the virtual IP's tag, so either field may be the one that is named.
    let log = web.process.log();
    let reports: Vec<&str> = log.lines().filter(|line| line.contains(r#"id="api-0-api-sidecar-proxy""#)).collect();
    assert_eq!(reports.len(), 1, "{log}");
    assert!(reports[0].ends_with(r#".Port""#), "{log}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_leader_registers_pods_beside_an_unreadable_entry_and_repairs_one_of_its_own() {
    let consul = Consul::start();
    let mut bad = their_proxy("shop", "odd", "10.9.0.1", 1);
    bad["Service"]["Port"] = 70000.into();
    consul.put("catalog/register", &bad);
    let values = json!({"connectInject": {"addressBook": true}});
    let rig = Rig::in_cluster(&Cluster::lab(), "unreadable", &consul.url, values);
    rig.deploy(&App::new("api"));
    soon("the leader has written the address book", || consul.instances("moorline-addresses").len() == 1);

    let mut own = consul.instances("api")[0].take();
    own["Service"]["Port"] = 70000.into();
    let tampered = json!({"Node": own["Node"]["Node"], "SkipNodeUpdate": true, "Service": own["Service"]});
    consul.put("catalog/register", &tampered);
    soon("our entry is repaired", || consul.instances("api")[0]["Service"]["Port"] == 8080);
    assert_eq!(consul.instances("odd-sidecar-proxy")[0]["Service"]["Port"], 70000);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_cluster_ip_is_tagged_only_while_its_service_has_one_name() {
    let consul = Consul::start();
    let rig = Rig::new("two-names", &consul);
    let app = App::new("shop").annotated("transparent-proxy", "true");
    rig.deploy(&app);
    rig.schedule(&app, "shop-1");
    let cluster_ip = rig.namespace.get("services/shop")["spec"]["clusterIP"].take();
    let tags = |name: &str| -> Value {
        let proxies = consul.instances(&format!("{name}-sidecar-proxy"));
        proxies.iter().map(|proxy| proxy["Service"]["TaggedAddresses"]["virtual"]["Address"].clone()).collect()
    };
    soon("both pods are tagged", || tags("shop") == json!([cluster_ip, cluster_ip]));

    rig.schedule(&app.clone().annotated("connect-service", "canary"), "canary-0");
    soon("no pod is", || tags("shop") == json!([null, null]) && tags("canary") == json!([null]));
    rig.namespace.remove("pods/canary-0");
    soon("both are again", || tags("shop") == json!([cluster_ip, cluster_ip]));

    let mut theirs = their_proxy("two-names", "veteran", "10.9.0.1", 20000);
    theirs["Service"]["TaggedAddresses"] = json!({"virtual": {"Address": cluster_ip, "Port": 80}});
    consul.put("catalog/register", &theirs);
    soon("a name of consul-k8s's counts too", || tags("shop") == json!([null, null]));
}
