//! Transparent calls by real pods, through gateways that are real Envoys on the node.

use moorline_tests::*;
use serde_json::json;

use crate::stage;

const NODE_ADDRESS: &str = "10.10.0.1";

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn a_pod_reaches_a_linked_service_and_destinations_through_a_terminating_gateway() {
    let (stage, consul) = stage("terminating");
    let legacy = HttpApp::start("legacy");
    let instance = json!({"Service": "legacy", "Port": legacy.port});
    consul.put("catalog/register", &json!({"Node": "outside", "Address": "127.0.0.1", "Service": instance}));
    // Only the gateway's own `localhost` has this app.
    let destination = json!({"Addresses": ["localhost"], "Port": legacy.port});
    consul.configure("service-defaults", "maps", json!({"Protocol": "http", "Destination": destination}));
    let destination = json!({"Addresses": [NODE_ADDRESS], "Port": 8500});
    consul.configure("service-defaults", "leader", json!({"Destination": destination}));
    let linked = ["legacy", "maps", "leader"].map(|name| json!({"Name": name}));
    consul.configure("terminating-gateway", "exit", json!({"Services": linked}));
    let gateway =
        Envoy::start(&consul, json!({"Kind": "terminating-gateway", "Name": "exit", "Address": NODE_ADDRESS}));
    stage.start(&[&App::worker("traveller")]);

    assert_has(&stage.await_answer("traveller", "http://legacy.virtual.consul"), &["legacy"]);
    let by_host = format!("wget -qO- --header 'Host: localhost' http://{NODE_ADDRESS}:{}", legacy.port);
    assert_has(&until("the destination answers", || stage.exec("traveller", &by_host)), &["legacy"]);

    let before = gateway.connections();
    stage.await_answer("traveller", &format!("http://{NODE_ADDRESS}:8500/v1/status/leader"));
    assert!(gateway.connections() > before);
}

#[test]
#[ignore = "needs LAB_CONSUL and LAB_DATAPLANE: make test"]
fn a_pod_calls_a_peers_service_by_its_virtual_name_and_is_called_by_the_peer() {
    let (stage, consul) = stage("peering");
    let bank = Consul::start_as_peer();
    consul.peer_with(&bank, "bank", "shop");
    let export = |name: &str, peer: &str| json!({"Services": [{"Name": name, "Consumers": [{"Peer": peer}]}]});
    bank.configure("exported-services", "default", export("ledger", "shop"));
    consul.configure("exported-services", "default", export("till", "bank"));
    consul.configure("service-defaults", "till", json!({"Protocol": "http"}));
    let gateway = json!({"Kind": "mesh-gateway", "Name": "mesh-gateway", "Address": NODE_ADDRESS});
    let _gateways = [&consul, &bank].map(|cluster| Envoy::start(cluster, gateway.clone()));

    let app = HttpApp::start("ledger");
    let upstream = json!({"DestinationName": "till", "DestinationPeer": "shop", "LocalBindPort": free_port()});
    let ledger =
        Sidecar::start(&bank, "ledger", json!({"LocalServicePort": app.port, "Upstreams": [upstream]}), |_| {});
    let till = App::new("till");
    stage.apply(&[till.service()]);
    stage.start(&[&till]);

    assert_has(&stage.await_answer("till", "http://ledger.virtual.bank.consul"), &["ledger"]);
    assert_has(&until("the peer's call arrives", || get(ledger.local_port)), &["hello from till"]);
}
