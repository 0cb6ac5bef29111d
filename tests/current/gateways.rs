//! Calls through gateways that are real Envoys. Each test holds an Envoy as the caller to the same.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::proxies::{Proxy, Running, await_only, mesh_gateway};

fn subsets() -> Value {
    json!({"v1": {"Filter": "Service.Meta.version == v1"}, "v2": {"Filter": "Service.Meta.version == v2"}})
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn another_datacenter_is_called_through_the_gateways_that_the_mode_names() {
    let [home, west] = Consul::federation();
    home.configure("service-defaults", "api", json!({"MeshGateway": {"Mode": "remote"}}));
    home.configure("service-resolver", "api", json!({"Subsets": subsets(), "DefaultSubset": "v1"}));
    let second = json!({"Service": "api", "ServiceSubset": "v2", "Datacenter": "west"});
    home.configure("service-resolver", "second", json!({"Redirect": second}));
    home.configure("service-defaults", "ledger", json!({"Protocol": "http"}));
    home.configure("service-resolver", "ledger", json!({"Failover": {"*": {"Datacenters": ["west"]}}}));
    home.configure(
        "service-defaults",
        "web",
        json!({"UpstreamConfig": {"Overrides": [{"Name": "ledger", "MeshGateway": {"Mode": "local"}}]}}),
    );

    let gateways = [mesh_gateway(&home, "way-out"), mesh_gateway(&west, "way-in")];
    let mut running = Running::default();
    for (service, version) in [("api", "v1"), ("api", "v2"), ("ledger", "ledger")] {
        running.serve(Proxy::Moorline, &west, service, version);
    }

    for kind in [Proxy::Envoy, Proxy::Moorline] {
        let in_the_west =
            |mode: &str| json!({"DestinationName": "api", "Datacenter": "west", "MeshGateway": {"Mode": mode}});
        for (upstream, app, are_passed) in [
            (in_the_west("local"), "v1", [true, true]),
            (in_the_west(""), "v1", [false, true]),
            (in_the_west("none"), "v1", [false, false]),
            (json!({"DestinationName": "second"}), "v2", [false, true]),
            (json!({"DestinationName": "ledger"}), "ledger", [true, true]),
        ] {
            let what = format!("{kind:?} calls {upstream}");
            let before = gateways.each_ref().map(Envoy::connections);
            let mut caller = Running::default();
            let [port] = caller.call(kind, &home, "web", [upstream]);
            await_only(&what, port, app);
            assert_eq!([0, 1].map(|index| gateways[index].connections() > before[index]), are_passed, "{what}");
        }
    }
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn one_terminating_gateway_leads_to_each_service_and_subset_behind_it() {
    let consul = Consul::start();
    consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
    consul.configure("terminating-gateway", "exit", json!({"Services": [{"Name": "legacy"}, {"Name": "archive"}]}));
    // A subset's filter is applied to the gateway's entry too, so these let that through.
    let subsets =
        json!({"v1": {"Filter": "Service.Meta.version != v2"}, "v2": {"Filter": "Service.Meta.version != v1"}});
    consul.configure("service-resolver", "legacy", json!({"Subsets": subsets, "DefaultSubset": "v1"}));
    consul.configure("service-resolver", "second", json!({"Redirect": {"Service": "legacy", "ServiceSubset": "v2"}}));
    let _apps = [("legacy", "v1"), ("legacy", "v2"), ("archive", "archive")].map(|(service, version)| {
        let app = HttpApp::start(version);
        let instance = json!({"ID": version, "Service": service, "Port": app.port, "Meta": {"version": version}});
        consul.put("catalog/register", &json!({"Node": "outside", "Address": "127.0.0.1", "Service": instance}));
        app
    });
    let registration =
        json!({"Kind": "terminating-gateway", "Name": "exit", "Address": "127.0.0.1", "Meta": {"version": "any"}});
    let _gateway = Envoy::start(&consul, registration);

    for kind in [Proxy::Envoy, Proxy::Moorline] {
        let mut running = Running::default();
        let upstreams = ["legacy", "second", "archive"].map(|name| json!({"DestinationName": name}));
        let ports = running.call(kind, &consul, "web", upstreams);
        for _ in 0..2 {
            for (port, app) in ports.into_iter().zip(["v1", "v2", "archive"]) {
                await_only(&format!("{kind:?} reaches {app}"), port, app);
            }
        }
    }
}
