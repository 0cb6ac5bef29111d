//! What Consul says of weights, addresses and TLS, as it reaches a sidecar through its stream.

use std::process::Command;

use moorline_stream::key::{ConsulKey, EntryKind, Key};
use moorline_tests::*;
use serde_json::{Value, json};

use crate::{await_stream, calling, only_reaches, serving, sidecar, simulated::Identity};

/// Registers a sidecar's proxy again, with further fields.
fn amend(consul: &Consul, service: &str, sidecar: &Sidecar, fields: Value) {
    let mut proxy = register_proxy(consul, service, sidecar.port, json!({}));
    proxy.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    consul.put("catalog/register", &json!({"Node": "test", "Address": "127.0.0.1", "Service": proxy}));
}

#[test]
#[ignore = "needs the lab: make test"]
fn instances_share_calls_by_their_weights() {
    let consul = Consul::start();
    let rig = Rig::new("weights", &consul);
    let heavy = sidecar(&consul, &[rig.server()], "api", serving("heavy"));
    let _light = sidecar(&consul, &[rig.server()], "api", serving("light"));
    amend(&consul, "api", &heavy, json!({"Weights": {"Passing": 9, "Warning": 0}}));
    let web = sidecar(&consul, &[rig.server()], "web", calling("api"));
    soon("the weights apply", || only_reaches(&web, "heavy"));

    // A tenth of 1,000 calls is 100, and the range is six standard deviations either way.
    let to_light = (0..1000).filter(|_| call(web.local_port, "") == "light:").count();
    assert!((43..=157).contains(&to_light), "{to_light}");

    let id = format!("api-sidecar-proxy-{}", heavy.port);
    let check = json!({"CheckID": id, "ServiceID": id, "Name": "load", "Status": "warning"});
    consul.put("catalog/register", &json!({"Node": "test", "SkipNodeUpdate": true, "Check": check}));
    within(5, "a weight of 0 takes an instance out", || only_reaches(&web, "light"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn another_datacenter_is_called_at_its_wan_address() {
    let [home, west] = Consul::federation();
    let rig = Rig::new("wan", &home);
    let api = Sidecar::serving(&west, "api", echo("west"));
    let wan = json!({"wan": {"Address": "127.0.0.1", "Port": api.port}});
    amend(&west, "api", &api, json!({"Address": "127.0.0.2", "Port": 1, "TaggedAddresses": wan}));

    let mut proxy = calling("api");
    proxy["Upstreams"][0]["Datacenter"] = "west".into();
    let web = sidecar(&home, &[rig.server()], "web", proxy);

    soon("the call arrives", || only_reaches(&web, "west"));
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_prepared_query_loses_its_last_pod_as_soon_as_that_is_unready() {
    let consul = Consul::start();
    let rig = Rig::new("query", &consul);
    rig.deploy(&App::new("api"));
    consul.send("POST", "query", &json!({"Name": "nearest", "Service": {"Service": "api"}})).unwrap();
    let identity = Identity::of(&consul, "web");
    let stream = identity.subscribe(rig.server(), &[Key::Consul(ConsulKey::PreparedQuery("nearest".into()))]);
    soon("the query has the pod", || stream.endpoints(0).len() == 1);

    rig.set_ready("api-0", false);

    within(1, "the query is empty", || stream.endpoints(0).is_empty());
}

/// Writes the `mesh` entry. A server that is too old for one gets a stand-in before it, whose address is given.
fn with_mesh_entry(consul: &Consul, entry: Value) -> Front {
    if consul_is_at_least(1, 12) {
        consul.put("config", &entry);
        return Front::start(consul, free_port());
    }
    Front::answering(consul, free_port(), move |asked| {
        let reply =
            http::Response::builder().header("x-consul-index", "1").body(json!([entry]).to_string().into_bytes());
        asked.target.starts_with("/v1/config/mesh").then(|| reply.unwrap())
    })
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_mesh_entry_limits_tls_in_both_directions() {
    let consul = Consul::start();
    let limits = json!({"Incoming": {"TLSMinVersion": "TLSv1_3"}, "Outgoing": {"TLSMaxVersion": "TLSv1_2"}});
    let front = with_mesh_entry(&consul, json!({"Kind": "mesh", "TLS": limits}));
    let rig = Rig::in_cluster(&Cluster::lab(), "limits", &front.url, json!({}));
    let start = |service: &str, proxy: Value| {
        let sidecar = Sidecar::start(&consul, service, proxy, |command| {
            command.env("MOORLINE_DISCOVERY", rig.server().stream_address()).env("CONSUL_HTTP_ADDR", &front.url);
        });
        await_stream(&sidecar);
        sidecar
    };
    let api = start("api", serving("api"));
    let web = start("web", calling("api"));

    let leaf = consul.get("agent/connect/ca/leaf/client");
    let file = rig.directory.path().join("client.pem");
    std::fs::write(&file, format!("{}\n{}", text(&leaf["CertPEM"]), text(&leaf["PrivateKeyPEM"]))).unwrap();
    let shakes_hands = |version: &str| {
        let mut openssl = Command::new("openssl");
        openssl.args(["s_client", version, "-connect", &format!("127.0.0.1:{}", api.port), "-cert"]).arg(&file);
        output(&mut openssl, "").printed.contains("Server public key")
    };
    assert_eq!(["-tls1_2", "-tls1_3"].map(shakes_hands), [false, true]);
    assert_eq!(call(web.local_port, ""), "", "the caller may offer only TLS 1.2, which the callee does not take");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_permissive_pod_is_registered_with_an_event_where_the_mesh_entry_does_not_allow_it() {
    let consul = Consul::start();
    let front = with_mesh_entry(&consul, json!({"Kind": "mesh"}));
    let values = json!({"connectInject": {"transparentProxy": {"defaultEnabled": true}}});
    let rig = Rig::in_cluster(&Cluster::lab(), "permissive", &front.url, values);

    rig.deploy(&App::new("lenient").annotated("moorline.dev/mutual-tls", "permissive"));

    assert_has(&rig.namespace.await_event("PermissiveNotAllowed"), &["AllowEnablingPermissiveMutualTLS"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn defaults_that_are_not_there_are_not_asked_for_and_arrive_once_they_are() {
    let consul = Consul::start();
    let front = Front::start(&consul, free_port());
    let rig = Rig::in_cluster(&Cluster::lab(), "defaults", &front.url, json!({}));
    let entry = |kind, name: &str| Key::Consul(ConsulKey::ConfigEntry { kind, name: name.into() });
    let mut keys = vec![entry(EntryKind::ProxyDefaults, "global")];
    keys.extend((1..=200).map(|index| entry(EntryKind::ServiceDefaults, &format!("service-{index}"))));
    let identity = Identity::of(&consul, "web");
    let stream = identity.subscribe(rig.server(), &keys);
    soon("every key has its answer", || stream.answer_count() == keys.len());
    assert_eq!([stream.answer(0), stream.answer(7)], [json!({}), json!({})]);

    consul.put("config", &json!({"Kind": "service-defaults", "Name": "service-7", "Protocol": "http"}));
    consul.put("config", &json!({"Kind": "proxy-defaults", "Name": "global", "Config": {"protocol": "grpc"}}));
    within(5, "both entries arrive", || {
        stream.answer(7)["Protocol"] == "http" && stream.answer(0)["Config"]["protocol"] == "grpc"
    });
    consul.delete("config/service-defaults/service-7");
    within(5, "one goes again", || stream.answer(7) == json!({}));

    // Consul logs an error for each request for an entry that is not there.
    assert_eq!(front.count("/config/service-defaults/"), front.count("/config/service-defaults/service-7"));
    assert_eq!(front.count("/config/proxy-defaults/"), 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_sidecar_without_a_stream_watches_for_defaults_that_are_not_there() {
    let consul = Consul::start();
    let front = Front::start(&consul, free_port());
    let _api = Sidecar::start(&consul, "api", serving("api"), |command| {
        command.env("CONSUL_HTTP_ADDR", &front.url);
    });

    soon("the sidecar watches", || front.count("/config/service-defaults/api?index=") == 1);
    assert_eq!(front.count("/config/service-defaults/api"), 2, "it has asked while nothing changed");

    consul.put("config", &json!({"Kind": "service-defaults", "Name": "api", "Protocol": "tcp"}));
    within(5, "the watch ends with the entry", || !front.answered_with("/api?index=", "x-consul-index").is_empty());
}
