//! Consul's discovery chain, and other datacenters.

use std::collections::BTreeMap;

use moorline_tests::*;
use serde_json::{Value, json};

/// An instance of `service` that answers with `version`, which is also in its meta.
fn instance(consul: &Consul, service: &str, version: &'static str) -> Sidecar {
    let sidecar = Sidecar::serving(consul, service, echo(version));
    set_status(consul, service, &sidecar, version, "passing");
    sidecar
}

fn set_status(consul: &Consul, service: &str, sidecar: &Sidecar, version: &str, status: &str) {
    let mut proxy = register_proxy(consul, service, sidecar.port, json!({}));
    proxy["Meta"]["version"] = version.into();
    let check = json!({"CheckID": proxy["ID"], "ServiceID": proxy["ID"], "Name": "ready", "Status": status});
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": proxy, "Check": check}));
}

/// Makes that many calls, and counts each answer.
fn tally(port: u16, calls: usize) -> BTreeMap<String, usize> {
    let mut answers = BTreeMap::new();
    for _ in 0..calls {
        *answers.entry(call(port, "")).or_default() += 1;
    }
    answers
}

/// What `moorline explain` prints for a pod whose containers have started.
fn explain(rig: &Rig, pod: &Value) -> String {
    let name = text(&pod["metadata"]["name"]);
    let statuses = json!([{"name": "consul-connect-inject-init", "state": {"terminated": {"exitCode": 0}}},
        {"name": "moorline-sidecar", "started": true}]);
    rig.namespace.patch(&format!("pods/{name}/status"), &json!({"status": {"initContainerStatuses": statuses}}));
    output(&mut rig.moorline(&["explain", "-n", &rig.namespace.name, name, "--values", &rig.values_file()]), "").printed
}

#[track_caller]
fn await_only(caller: &Sidecar, version: &str) {
    soon(&format!("every call goes to {version}"), || tally(caller.local_port, 10).keys().eq([&format!("{version}:")]));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_running_caller_follows_a_subset_a_failover_a_redirect_and_a_split_in_turn() {
    let consul = Consul::start();
    let [old, _new, _spare] =
        [("api", "v1"), ("api", "v2"), ("spare", "spare")].map(|(name, version)| instance(&consul, name, version));
    let web = Sidecar::calling(&consul, "web", "api");
    assert_eq!(tally(web.local_port, 10).into_values().collect::<Vec<_>>(), [5, 5]);

    let subsets =
        json!({"v1": {"Filter": "Service.Meta.version == v1"}, "v2": {"Filter": "Service.Meta.version == v2"}});
    consul.configure(
        "service-resolver",
        "api",
        json!({"Subsets": subsets, "DefaultSubset": "v1", "Failover": {"*": {"Service": "spare"}}}),
    );
    await_only(&web, "v1");
    set_status(&consul, "api", &old, "v1", "critical");
    await_only(&web, "spare");
    set_status(&consul, "api", &old, "v1", "passing");
    await_only(&web, "v1");
    consul.configure("service-resolver", "api", json!({"Redirect": {"Service": "spare"}}));
    await_only(&web, "spare");

    consul.configure("service-resolver", "api", json!({"Subsets": subsets, "DefaultSubset": "v1"}));
    await_only(&web, "v1");
    consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
    let splits = json!([{"Weight": 90, "ServiceSubset": "v1"}, {"Weight": 10, "ServiceSubset": "v2"}]);
    consul.configure("service-splitter", "api", json!({"Splits": splits}));
    soon("the split applies", || call(web.local_port, "") == "v2:");
    // A tenth of 1,000 calls is 100, and the range is six standard deviations either way.
    let answers = tally(web.local_port, 1000);
    assert!(answers.len() == 2 && (43..=157).contains(&answers["v2:"]), "{answers:?}");
}

#[test]
#[ignore = "needs the lab: make test"]
fn another_datacenter_answers_as_an_upstream_and_as_a_failover() {
    let [home, west] = Consul::federation();
    let _api = instance(&west, "api", "west");
    let upstream = json!({"DestinationName": "api", "Datacenter": "west", "LocalBindPort": free_port()});
    let direct = Sidecar::start(&home, "web", json!({"Upstreams": [upstream]}), |_| {});
    await_only(&direct, "west");

    let local = Sidecar::calling(&home, "web", "api");
    assert_eq!(call(local.local_port, ""), "");
    home.configure("service-resolver", "api", json!({"Failover": {"*": {"Datacenters": ["west"]}}}));
    await_only(&local, "west");
}

/// `lan` is the gateway's port for its own datacenter, and `wan` that for the others.
fn register_mesh_gateway(consul: &Consul, name: &str, [lan, wan]: [u16; 2], status: &str) {
    let gateway = json!({"Kind": "mesh-gateway", "ID": name, "Service": name, "Address": "127.0.0.1", "Port": lan,
        "TaggedAddresses": {"wan": {"Address": "localhost", "Port": wan}}});
    let check = json!({"CheckID": name, "ServiceID": name, "Name": "ready", "Status": status});
    consul
        .put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": gateway, "Check": check}));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_call_to_another_datacenter_goes_to_the_passing_gateways_of_its_mode_and_never_past_them() {
    let [home, west] = Consul::federation();
    let subsets = json!({"v1": {"Filter": "Service.Meta.version == v1"}});
    home.configure("service-resolver", "api", json!({"Subsets": subsets, "DefaultSubset": "v1"}));
    home.configure("service-defaults", "api", json!({"MeshGateway": {"Mode": "remote"}}));
    let api = instance(&west, "api", "v1");
    let rig = Rig::new("gateways", &home);
    let upstream = json!({"DestinationName": "api", "Datacenter": "west", "LocalBindPort": free_port()});
    let web = Sidecar::start(&home, "web", json!({"Upstreams": [upstream]}), |command| {
        command.env("MOORLINE_DISCOVERY", rig.server().stream_address());
    });
    soon("the caller has its stream", || web.stream() == "up");
    soon("the call is refused for its cause", || {
        assert_eq!(call(web.local_port, ""), "");
        web.process.log().contains("Consul lists no passing mesh gateway in west")
    });

    let [first, second, failing, ours] = [(); 4].map(|()| Relay::to(api.port));
    register_mesh_gateway(&west, "way-in", [free_port(), first.port], "passing");
    register_mesh_gateway(&west, "other-way-in", [free_port(), second.port], "passing");
    register_mesh_gateway(&west, "closed", [free_port(), failing.port], "critical");
    register_mesh_gateway(&home, "way-out", [ours.port, free_port()], "passing");
    let sni = "v1.api.default.west.internal.";
    soon("both passing gateways get calls", || {
        call(web.local_port, "") == "v1:" && first.count(sni) > 0 && second.count(sni) > 0
    });
    assert_eq!([failing.count(""), ours.count("")], [0, 0]);

    home.configure("service-defaults", "web", json!({"MeshGateway": {"Mode": "local"}}));
    soon("the caller's own mode goes first", || call(web.local_port, "") == "v1:" && ours.count(sni) > 0);

    let pod = rig.deploy(&App::new("web").annotated("connect-service-upstreams", &format!("api:{}:west", free_port())));
    assert_has(
        &explain(&rig, &pod),
        &["1 of 1 instances passing, through the mesh gateways of this datacenter: 1 of 1"],
    );

    set_status(&west, "api", &api, "v1", "critical");
    soon("the target is down, though its gateways are not", || call(web.local_port, "").is_empty());
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_route_that_cannot_be_followed_is_named_in_the_log_in_explain_and_in_an_event() {
    let consul = Consul::start();
    let rig = Rig::new("routed", &consul);
    let _api = instance(&consul, "api", "api");
    let _admin = instance(&consul, "admin", "admin");
    let pod = rig.deploy(&App::new("web").annotated("connect-service-upstreams", &format!("api:{}", free_port())));
    consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
    let route = json!({"Match": {"HTTP": {"PathPrefix": "/admin"}}, "Destination": {"Service": "admin"}});
    let wrong = json!({"Match": {"HTTP": {"PathRegex": "/("}}, "Destination": {"Service": "admin"}});
    consul.configure("service-router", "api", json!({"Routes": [route, wrong]}));

    let web = Sidecar::calling(&consul, "other", "api");
    web.process.await_log("[needs-dataplane] its traffic rules have a route that takes no request");
    assert_eq!(call(web.local_port, ""), "api:");
    assert_has(&rig.namespace.await_event("NeedsDataplane"), &["ServiceRouter api", "moorline.dev/sidecar: dataplane"]);
    assert_has(
        &explain(&rig, &pod),
        &[
            "route 1: 100% to admin",
            "any other request: 100% to api",
            "[needs-dataplane] its traffic rules have a route",
            "warning[needs-dataplane]: ServiceRouter api",
        ],
    );
}
