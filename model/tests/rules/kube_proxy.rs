//! The endpoints that kube-proxy would pick.

use moorline_model::{
    address_index::kube_proxy::{self, Caller},
    kubernetes::{EndpointSlice, Service},
};
use serde_json::{Value, json};

const CALLER: Caller<'_> = Caller { node: "here", zone: Some("east"), dials_external_address: false };

fn service(mut spec: Value) -> Service {
    spec["clusterIP"] = "10.96.0.20".into();
    spec["ports"] =
        json!([{"name": "http", "port": 80, "nodePort": 30080}, {"name": "dns", "port": 53, "protocol": "UDP"}]);
    let ingress = json!([{"ip": "192.0.2.1"}, {"ip": "192.0.2.2", "ipMode": "Proxy"}, {"hostname": "lb.example"}]);
    serde_json::from_value(json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}})).expect("a Service")
}

/// The places in `endpoints` of those that are chosen.
fn chosen(spec: Value, caller: Caller<'_>, endpoints: &[Value]) -> Vec<usize> {
    let mut endpoints = endpoints.to_vec();
    for (index, endpoint) in endpoints.iter_mut().enumerate() {
        endpoint["addresses"] = json!([format!("10.4.0.{index}")]);
    }
    let ports = json!([{"name": "admin", "port": 9090}, {"name": "http", "port": 8080}]);
    let slice: EndpointSlice =
        serde_json::from_value(json!({"ports": ports, "endpoints": endpoints})).expect("a slice");

    // The slice is given twice, as an endpoint that moves is in two for a moment.
    let choice =
        kube_proxy::choose(&service(spec), &[&slice, &slice], "10.96.0.20:80".parse().expect("an address"), caller);
    let place_of = |address| (0..endpoints.len()).find(|index| format!("10.4.0.{index}:8080") == address);
    choice.chosen.iter().map(|address| place_of(address.to_string()).expect("the target port")).collect()
}

#[test]
fn terminating_endpoints_that_serve_are_chosen_only_when_none_is_ready() {
    let unready = json!({"conditions": {"ready": false, "serving": false}});
    let serving = json!({"conditions": {"ready": false, "serving": true, "terminating": true}});
    let stopped = json!({"conditions": {"ready": false, "serving": false, "terminating": true}});
    let endpoints = [unready, serving, stopped, json!({})];

    assert_eq!(chosen(json!({}), CALLER, &endpoints), [3]);
    assert_eq!(chosen(json!({}), CALLER, &endpoints[..3]), [1]);
}

#[test]
fn a_local_policy_never_leaves_the_node_except_for_an_external_address() {
    let local = || json!({"internalTrafficPolicy": "Local"});
    let endpoints = [json!({"nodeName": "there"}), json!({"nodeName": "here"})];

    assert_eq!(chosen(local(), CALLER, &endpoints), [1]);
    assert_eq!(chosen(local(), CALLER, &endpoints[..1]), [0; 0]);
    assert_eq!(chosen(local(), Caller { dials_external_address: true, ..CALLER }, &endpoints), [0, 1]);
}

#[test]
fn hints_count_only_if_all_ready_endpoints_have_them_and_one_is_for_the_caller() {
    let for_zone = |zone: &str| json!({"hints": {"forZones": [{"name": zone}]}});
    let for_node = |node: &str| json!({"hints": {"forZones": [{"name": "east"}], "forNodes": [{"name": node}]}});
    let among = |endpoints: &[Value]| chosen(json!({}), CALLER, endpoints);

    assert_eq!(among(&[for_zone("west"), for_zone("east")]), [1]);
    assert_eq!(among(&[for_zone("west"), for_zone("north")]), [0, 1]);
    assert_eq!(among(&[json!({}), for_zone("east")]), [0, 1]);
    assert_eq!(among(&[for_node("there"), for_node("here")]), [1]);
    assert_eq!(among(&[for_node("there"), for_node("yonder"), for_zone("west")]), [0, 1]);
}

#[test]
fn a_load_balancer_that_filters_or_must_see_the_connection_is_left_to_kube_proxy() {
    let addresses = |spec: Value| -> Vec<String> {
        let external = kube_proxy::external_addresses(&service(spec));
        external.iter().map(|one| format!("{:?}:{}", one.address, one.port)).collect()
    };

    assert_eq!(addresses(json!({"type": "LoadBalancer"})), ["None:30080", "Some(192.0.2.1):80"]);
    let filtering =
        json!({"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"], "externalIPs": ["192.0.2.3"]});
    assert_eq!(addresses(filtering), ["None:30080", "Some(192.0.2.3):80"]);
}
