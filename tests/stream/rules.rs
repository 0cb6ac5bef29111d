//! What Consul says of weights, addresses and TLS, as it reaches a sidecar through its stream.

use std::process::Command;

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{await_stream, calling, only_reaches, serving, sidecar};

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

/// Writes the `mesh` entry. A server that is too old for one gets a stand-in before it, whose address is given.
fn with_mesh_entry(consul: &Consul, entry: Value) -> Front {
    if consul_is_at_least(1, 12) {
        consul.put("config", &entry);
        return Front::start(consul, free_port());
    }
    Front::answering(consul, free_port(), move |asked| {
        let reply = http::Response::builder().header("x-consul-index", "1").body(entry.to_string().into_bytes());
        asked.target.starts_with("/v1/config/mesh/mesh").then(|| reply.unwrap())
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
