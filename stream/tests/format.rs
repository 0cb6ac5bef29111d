//! The stream's messages are a stored format. These bytes must never change, and must always be read.

#![allow(clippy::unwrap_used)]

use moorline_model::{
    address_index::{Listing, Ranges},
    consul::peering::{Exports, Peering},
    routing::{
        chain::{Subset, Target},
        terminating_gateway::{Destinations, LinkedServices},
    },
};
use moorline_stream::{
    answer::{Instances, Record, SliceEndpoints},
    key::{ClusterKey, ConsulKey, EndpointsKey, EntryKind, Key},
    wire::{self, Subscription, Update},
};
use prost::Message;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::Value;

#[test]
fn the_method_and_the_messages_keep_their_bytes() {
    assert_eq!(wire::METHOD, "/moorline.discovery.v1.Discovery/Subscribe");
    let subscription = Subscription { id: 7, key: "{}".into(), is_resumed: true };
    assert_eq!(subscription.encode_to_vec(), b"\x08\x07\x12\x02{}\x18\x01");
    let update = Update { id: 7, answer: "{}".into(), refusal: "no".into() };
    assert_eq!(update.encode_to_vec(), b"\x08\x07\x12\x02{}\x1a\x02no");

    let with_a_later_field = b"\x08\x07\x12\x02{}\x1a\x02no\x78\x01";
    assert_eq!(Update::decode(&with_a_later_field[..]).unwrap(), update);
}

#[test]
fn keys_keep_their_json() {
    let address = "10.96.0.20:80".parse().unwrap();
    let endpoints = EndpointsKey { cluster_ip: address, node: "n1".into(), dials_external_address: true };
    let subset = Subset { filter: "f".into(), only_passing: true };
    let target = Target { service: "api".into(), datacenter: "west".into(), subset };
    let keys = [
        (Key::Cluster(ClusterKey::Ranges), r#"{"cluster":"ranges"}"#),
        (Key::Cluster(ClusterKey::Audit("u-1".into())), r#"{"cluster":{"audit":"u-1"}}"#),
        (Key::Cluster(ClusterKey::Address(address.ip())), r#"{"cluster":{"address":"10.96.0.20"}}"#),
        (Key::Cluster(ClusterKey::ExternalAddress(address)), r#"{"cluster":{"external_address":"10.96.0.20:80"}}"#),
        (
            Key::Cluster(ClusterKey::Endpoints(endpoints)),
            r#"{"cluster":{"endpoints":{"cluster_ip":"10.96.0.20:80","node":"n1","dials_external_address":true}}}"#,
        ),
        (
            Key::Consul(ConsulKey::Chain { service: "api".into(), datacenter: String::new() }),
            r#"{"consul":{"chain":{"service":"api","datacenter":""}}}"#,
        ),
        (
            Key::Consul(ConsulKey::Instances(target)),
            r#"{"consul":{"instances":{"service":"api","datacenter":"west","subset":{"Filter":"f","OnlyPassing":true}}}}"#,
        ),
        (
            Key::Consul(ConsulKey::MeshGateways { datacenter: "west".into() }),
            r#"{"consul":{"mesh_gateways":{"datacenter":"west"}}}"#,
        ),
        (Key::Consul(ConsulKey::LinkedServices), r#"{"consul":"linked_services"}"#),
        (Key::Consul(ConsulKey::Destinations), r#"{"consul":"destinations"}"#),
        (Key::Consul(ConsulKey::Intentions("pay".into())), r#"{"consul":{"intentions":"pay"}}"#),
        (Key::Consul(ConsulKey::Exports), r#"{"consul":"exports"}"#),
        (Key::Consul(ConsulKey::Peerings), r#"{"consul":"peerings"}"#),
        (
            Key::Consul(ConsulKey::ImportedInstances { service: "api".into(), peer: "partner".into() }),
            r#"{"consul":{"imported_instances":{"service":"api","peer":"partner"}}}"#,
        ),
        (Key::Consul(ConsulKey::PreparedQuery("near".into())), r#"{"consul":{"prepared_query":"near"}}"#),
        (
            Key::Consul(ConsulKey::Records { service: "api".into(), datacenter: String::new() }),
            r#"{"consul":{"records":{"service":"api","datacenter":""}}}"#,
        ),
        (
            Key::Consul(ConsulKey::ConfigEntry { kind: EntryKind::ServiceDefaults, name: "api".into() }),
            r#"{"consul":{"config_entry":{"kind":"service-defaults","name":"api"}}}"#,
        ),
    ];
    for (key, json) in keys {
        assert_eq!(wire::to_json(&key), json);
        assert_eq!(serde_json::from_str::<Key>(json).unwrap(), key);
    }
}

/// Today's code writes what it has read, and ignores a field that a later release adds at `pointer`.
#[track_caller]
fn assert_kept<T: Serialize + DeserializeOwned>(frozen: &str, pointer: &str) {
    let frozen: Value = serde_json::from_str(frozen).unwrap();
    let mut later = frozen.clone();
    later.pointer_mut(pointer).unwrap()["of_a_later_release"] = 1.into();
    let read: T = serde_json::from_value(later).unwrap();
    assert_eq!(serde_json::to_value(read).unwrap(), frozen);
}

#[test]
fn answers_keep_their_json() {
    assert_kept::<Exports>(r#"{"peers": {"api": ["partner"]}}"#, "");
    assert_kept::<Vec<Peering>>(r#"[{"Name": "partner", "PeerCAPems": ["pem"]}]"#, "/0");
    assert_kept::<Instances>(
        r#"{"service": "api", "datacenter": "", "endpoints": [],
            "peer_meta": {"SNI": ["name"], "SpiffeID": ["id"], "Protocol": "http"}}"#,
        "/peer_meta",
    );
    assert_kept::<LinkedServices>(r#"{"names": ["*", "pay"]}"#, "");
    assert_kept::<Destinations>(
        r#"{"listed": [{"name": "pay", "address": "pay.example.com", "port": 443, "protocol": "tcp"}]}"#,
        "/listed/0",
    );
    assert_kept::<Instances>(
        r#"{"service": "api", "datacenter": "", "endpoints": [
            {"host": "10.4.0.1", "proxy_ports": {"public": 20000, "registered": 8080}, "status": "passing", "weight": 1,
             "virtual_ip": "240.0.0.1", "port_map": {"others": {"carried": true}, "services": {"shop/api": {"80": 8080}}}},
            {"host": "vm.example", "proxy_ports": {"public": 21000, "registered": 0}, "status": null, "weight": 0,
             "locality": {"Region": "eu", "Zone": "eu-1"}}]}"#,
        "/endpoints/0",
    );
    assert_kept::<Vec<Record>>(
        r#"[{"host": "10.4.0.1", "port": 8080, "status": "warning", "weight": 3, "tags": ["v2"], "node": "n1",
             "datacenter": "dc1"}]"#,
        "/0",
    );
    assert_kept::<SliceEndpoints>(
        r#"{"ruled_out": ["10.4.0.2"], "are_terminating": true, "endpoints": [
            {"host": "10.4.0.1", "port": {"redirected": 9090}, "pod": {"service": "api", "first_address": "10.4.0.1"}}]}"#,
        "",
    );
    assert_kept::<Listing>(
        r#"{"service": {"path": "shop/api", "names": ["api"], "main": {"name": "api", "ports": [80]},
            "includes_unready": true, "affinity_seconds": 10800, "has_slices": true, "depends_on_node": true}}"#,
        "/service",
    );
    assert_kept::<Ranges>(
        r#"{"own": ["10.96.0.0/16"], "shared": ["10.4.0.0/16"], "outside": ["10.4.9.0/24"], "node_ports": [30080],
            "external": ["192.0.2.7"]}"#,
        "",
    );
}
