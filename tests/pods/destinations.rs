//! Consul's destinations, which a transparent proxy calls through their terminating gateways.

use std::process::Command;

use http::Response;
use moorline_tests::*;
use serde_json::{Value, json};

use crate::redirected_process::{RedirectedProcess, redirect};

/// Only the connections from this address are redirected.
const APP_ADDRESS: &str = "127.0.78.1";

/// Every host name stands for loopback here.
fn curl(url: &str) -> String {
    let port = url.rsplit(':').next().unwrap_or_default();
    let mut curl = Command::new("curl");
    curl.args(["-sk", "--noproxy", "*", "--max-time", "20", "--interface", APP_ADDRESS]);
    for host in ["pay.test", "maps.test", "other.test", "secret.test"] {
        curl.args(["--resolve", &format!("{host}:{port}:127.0.0.1")]);
    }
    output(curl.arg(url), "").printed
}

fn destination(name: &str, address: &str, port: u16, protocol: &str) -> Value {
    json!({"Kind": "service-defaults", "Name": name, "Protocol": protocol,
        "Destination": {"Addresses": [address], "Port": port}})
}

/// A sidecar of `name` that is reached through a relay, as a terminating gateway that presents that name would be.
fn gateway_to(consul: &Consul, name: &str, app_port: u16) -> (Relay, Sidecar) {
    let sidecar = Sidecar::serving(consul, name, app_port);
    let relay = Relay::to(sidecar.port);
    consul.put(
        "catalog/deregister",
        &json!({"Node": "test", "ServiceID": format!("{name}-sidecar-proxy-{}", sidecar.port)}),
    );
    register_proxy(consul, name, relay.port, json!({}));
    (relay, sidecar)
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_destination_is_known_by_address_server_name_or_host_and_all_else_passes() {
    let consul = Consul::start();
    let behind = HttpApp::start("behind a gateway");
    let outside = HttpApp::start("outside");
    let [tls_behind, tls_outside] = [behind.port, outside.port].map(Relay::to);
    let destinations = json!([
        destination("bank", "127.0.77.1", 5432, "tcp"),
        destination("pay", "pay.test", tls_outside.port, "tcp"),
        destination("maps", "maps.test", outside.port, "http"),
        destination("secret", "secret.test", outside.port, "http"),
        destination("unlinked", "other.test", outside.port, "http"),
    ]);
    let linked = ["bank", "pay", "maps", "secret"].map(|name| json!({"Name": name}));
    let gateways = json!([{"Kind": "terminating-gateway", "Name": "exit", "Services": linked}]);
    let (to_bank, _bank) = gateway_to(&consul, "bank", behind.port);
    let (to_pay, _pay) = gateway_to(&consul, "pay", tls_behind.port);
    let (to_maps, _maps) = gateway_to(&consul, "maps", behind.port);
    consul.create_intention("web", "secret", "deny");

    let is_real = consul_is_at_least(1, 16);
    for entry in items(&destinations).iter().chain(items(&gateways)).filter(|_| is_real) {
        consul.put("config", entry);
    }
    let front = Front::answering(&consul, free_port(), move |asked| {
        let reply = match asked.target.split('?').next()? {
            "/v1/config/service-defaults" if !is_real => &destinations,
            "/v1/config/terminating-gateway" if !is_real => &gateways,
            _ => return None,
        };
        Some(Response::builder().header("x-consul-index", "1").body(reply.to_string().into()).unwrap())
    });
    redirect("destinations", &format!("ip saddr {APP_ADDRESS}"), 15001);
    let start = |settings: Value| RedirectedProcess::start(&consul, &front, "web", json!({}), &settings);

    let web = start(json!({}));
    assert_has(&curl("http://127.0.77.1:5432"), &["behind a gateway"]);
    assert_eq!(to_bank.count("destination.127-0-77-1.bank.default.dc1.internal."), 1);

    assert_has(&curl(&format!("http://maps.test:{}", outside.port)), &["behind a gateway"]);
    assert_eq!(to_maps.count("destination.maps-test.maps.default.dc1.internal."), 1);
    for not_given in ["other.test", "secret.test", "127.0.0.1"] {
        assert_has(&curl(&format!("http://{not_given}:{}", outside.port)), &["outside"]);
    }

    for host in ["pay.test", "other.test"] {
        curl(&format!("https://{host}:{}", tls_outside.port));
    }
    assert_eq!(to_pay.count("destination.pay-test.pay.default.dc1.internal."), 1);
    assert_eq!(
        [&tls_behind, &tls_outside].map(|relay| [relay.count("pay.test"), relay.count("other.test")]),
        [[1, 0], [0, 1]]
    );

    drop(web);
    let _kept_in_the_mesh = start(json!({"meshDestinationsOnly": true}));
    assert_has(&curl(&format!("http://maps.test:{}", outside.port)), &["behind a gateway"]);
    assert_has(&curl(&format!("http://other.test:{}", outside.port)), &["may call only mesh destinations"]);
}
