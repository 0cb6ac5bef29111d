//! Sidecars on a current server.

use moorline_tests::*;
use serde_json::{Value, json};

fn behind(front: &Front, consul: &Consul, service: &str, proxy: Value) -> Sidecar {
    Sidecar::start(consul, service, proxy, |command| {
        command.env("CONSUL_HTTP_ADDR", &front.url);
    })
}

fn calling_api() -> Value {
    json!({"Upstreams": [{"DestinationName": "api", "LocalBindPort": free_port()}]})
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn sidecars_have_their_own_keys_signed_also_after_a_rotation() {
    let consul = Consul::start();
    let front = Front::start(&consul, free_port());
    let api = behind(&front, &consul, "api", json!({"LocalServicePort": echo("api")}));
    let web = behind(&front, &consul, "web", calling_api());
    assert_eq!(call(web.local_port, "hi"), "api:hi");

    consul.rotate_ca();
    for sidecar in [&api, &web] {
        soon("the sidecar has renewed", || sidecar.process.log().matches("signed this sidecar's own key").count() == 2);
    }
    assert_eq!(call(web.local_port, "again"), "api:again");
    assert_eq!(front.count("/agent/connect/ca/"), 0, "the agent caches all that is under this path");
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_caller_that_reads_consul_itself_follows_instances_through_its_streaming_backend() {
    let consul = Consul::start();
    let front = Front::start(&consul, free_port());
    let first = Sidecar::serving(&consul, "api", echo("first"));
    let web = behind(&front, &consul, "web", calling_api());
    assert_eq!(call(web.local_port, ""), "first:");

    // A sidecar without a discovery stream polls at first.
    soon("the sidecar watches", || front.count("/health/connect/api?stale=true&index=") > 0);
    let _others = [Sidecar::serving(&consul, "api", echo("other")), Sidecar::serving(&consul, "api", echo("other"))];
    soon("a new instance is called", || call(web.local_port, "") == "other:");
    consul
        .put("catalog/deregister", &json!({"Node": "test", "ServiceID": format!("api-sidecar-proxy-{}", first.port)}));
    soon("the removed one no longer is", || (0..6).all(|_| call(web.local_port, "") == "other:"));

    let backends = front.answered_with("/health/connect/api?stale=true&index=", "x-consul-query-backend");
    assert!(!backends.is_empty() && backends.iter().all(|backend| backend == "streaming"), "{backends:?}");
}

#[test]
#[ignore = "needs LAB_CONSUL: make test"]
fn a_service_intentions_entry_decides_at_once() {
    let consul = Consul::start();
    consul.put("config", &json!({"Kind": "service-defaults", "Name": "api", "Protocol": "http"}));
    let api = Sidecar::serving(&consul, "api", echo("api"));
    let web = Sidecar::calling(&consul, "web", "api");
    let reader = Sidecar::calling(&consul, "reader", "api");
    let intend = |sources: Value| {
        consul.put("config", &json!({"Kind": "service-intentions", "Name": "api", "Sources": sources}))
    };
    let are_let_in = || [&web, &reader].map(|caller| call(caller.local_port, "") == "api:");
    assert_eq!(are_let_in(), [true, true]);

    intend(json!([{"Name": "*", "Action": "deny"}, {"Name": "reader", "Action": "allow"}]));
    within(1, "the wildcard denies, and the name allows", || are_let_in() == [false, true]);

    intend(json!([{"Name": "reader", "Permissions": [{"Action": "allow", "HTTP": {"Methods": ["GET"]}}]}]));
    within(1, "permissions deny what is not HTTP", || are_let_in() == [true, false]);
    api.process.await_log("admit only HTTP requests");

    consul.delete("config/service-intentions/api");
    within(1, "without the entry both are let in", || are_let_in() == [true, true]);
}
