//! Catalog sync and plain pods, beside what consul-k8s and katalog-sync do with the same input.

use std::collections::BTreeMap;

use moorline_model::{
    config::Config,
    consul::catalog::{ClusterId, Entry, Status},
    injection::non_mesh::NonMeshFeatures,
    kubernetes::{EndpointSlice, Node, Pod, Service},
    registration::{mesh::Placement, sync},
};
use serde_json::{Value, from_value, json};

use crate::{config, pod};

fn node() -> Node {
    let status = json!({"conditions": [{"type": "Ready", "status": "True"}], "addresses": [{"type": "InternalIP", "address": "10.0.0.3"}]});
    from_value(json!({"status": status})).expect("a node")
}

/// For a Service `shop/orders` with one pod, each instance's name, address, port and status.
fn synced(mut sync: Value, annotations: Value, spec: Value, is_ready: bool) -> (Vec<String>, Vec<Entry>) {
    sync["enabled"] = true.into();
    let config = config(json!({"syncCatalog": sync}));
    let status = json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}});
    let mut service: Service =
        from_value(json!({"metadata": {"namespace": "shop", "name": "orders"}, "spec": spec, "status": status}))
            .expect("a Service");
    let prefixed = |(key, text): (String, String)| (format!("consul.hashicorp.com/{key}"), text);
    service.metadata.annotations = from_value::<BTreeMap<_, _>>(annotations)
        .expect("annotations")
        .into_iter()
        .map(prefixed)
        .collect::<BTreeMap<_, _>>()
        .into();
    service.spec.ports =
        from_value(json!([{"name": "api", "port": 80, "nodePort": 30080}, {"name": "tls", "port": 443}]))
            .expect("ports");
    let endpoint = json!({"addresses": ["10.4.0.7"], "conditions": {"ready": is_ready}, "nodeName": "worker-3"});
    let slice: EndpointSlice =
        from_value(json!({"ports": [{"name": "api", "port": 7000}], "endpoints": [endpoint]})).expect("a slice");
    let nodes = BTreeMap::from([("worker-3".into(), node())]);
    let cluster = ClusterId::parse("east").expect("an id");
    let Some(export) = sync::read(&service, &config).export else { return Default::default() };
    let listed = export.instances(&service, vec![&slice], &nodes, &config.sync_catalog);
    let entries: Vec<Entry> = listed.iter().map(|listed| export.entry(&service, listed, &config, &cluster)).collect();
    let summary = |Entry { instance, check, .. }: &Entry| {
        format!("{} {}:{} {:?}", instance.service, instance.address, instance.port, check.status)
    };
    (entries.iter().map(summary).collect(), entries)
}

#[test]
fn each_type_of_service_gives_its_addresses_and_follows_readiness() {
    let none = json!({});
    let node_port = json!({"type": "NodePort"});
    let balanced = json!({"type": "LoadBalancer"});
    let renamed = json!({"service-name": " storefront ", "service-port": "tls", "service-weight": "5"});
    for (sync, annotations, spec, expected) in [
        (&none, &none, &none, Some("orders-shop 10.4.0.7:7000")),
        (
            &json!({"consulPrefix": "kube-"}),
            &json!({"service-port": "0x50"}),
            &json!({"clusterIP": "None"}),
            Some("kube-orders-shop 10.4.0.7:80"),
        ),
        (&json!({"addK8SNamespaceSuffix": false}), &none, &node_port, Some("orders 10.0.0.3:30080")),
        (&json!({"nodePortSyncType": "ExternalOnly"}), &none, &node_port, None),
        (&json!({"consulPrefix": "kube-"}), &renamed, &balanced, Some("storefront 203.0.113.9:443")),
        (&json!({"syncLoadBalancerEndpoints": true}), &none, &balanced, Some("orders-shop 10.4.0.7:7000")),
        (
            &none,
            &none,
            &json!({"type": "LoadBalancer", "externalIPs": ["192.0.2.1"]}),
            Some("orders-shop 192.0.2.1:80"),
        ),
        (&none, &none, &json!({"type": "ExternalName"}), None),
        (&none, &json!({"service-sync": "false"}), &none, None),
        (&none, &json!({"service-name": "x-sidecar-proxy"}), &none, None),
        (&json!({"syncClusterIPServices": false}), &json!({"service-sync": "true"}), &none, None),
        (&json!({"k8sDenyNamespaces": ["shop"]}), &none, &none, None),
    ] {
        for (is_ready, status) in [(true, "Passing"), (false, "Critical")] {
            let (listed, _) = synced(sync.clone(), annotations.clone(), spec.clone(), is_ready);
            assert_eq!(
                listed,
                Vec::from_iter(expected.map(|text| format!("{text} {status}"))),
                "{sync} {annotations} {spec}"
            );
        }
    }
    let annotations = json!({"service-weight": "5", "service-tags": "a,b", "service-meta-team": "x"});
    let Entry { node, instance, .. } = synced(none.clone(), annotations, none, true).1.remove(0);
    assert_eq!(
        (node.as_str(), instance.weights.passing, json!(instance.tags)),
        ("k8s-sync-moorline-east", 5, json!(["k8s", "a", "b"]))
    );
    let meta = ["external-source", "external-k8s-ns", "port-api", "team"].map(|key| instance.meta(key).unwrap());
    assert_eq!(meta, ["kubernetes", "shop", "80", "x"]);
}

fn plain_entries(annotations: &[(&str, &str)], adjust: impl Fn(&mut Pod)) -> Vec<Entry> {
    let mut pod = pod(&[]);
    pod.metadata
        .annotations
        .extend(annotations.iter().map(|(key, text)| (format!("katalog-sync.wish.com/{key}"), (*text).into())));
    pod.status.phase = "Running".into();
    pod.status.container_statuses =
        from_value(json!([{"name": "orders", "ready": true}, {"name": "log-shipper"}])).expect("statuses");
    adjust(&mut pod);
    let catalog_only = NonMeshFeatures::read(&pod, None, &Config::default()).catalog_only.expect("a catalog-only pod");
    catalog_only.entries(
        &pod,
        Placement { cluster: &ClusterId::parse("east").expect("an id"), node: Some(&node()) },
        |_| true,
    )
}

#[test]
fn a_value_for_one_name_replaces_the_general_one() {
    let annotations = [
        ("service-names", "orders,orders-admin"),
        ("service-port-orders-admin", "07001"),
        ("service-tags", "blue, green"),
        ("service-meta", "team: shop,docs:http://wiki"),
        ("service-meta-orders-admin", "tier:ops"),
    ];
    let all = plain_entries(&annotations, |_| {});
    let summary = all.iter().map(|Entry { instance, .. }| {
        json!([instance.service, instance.port, instance.tags, instance.meta("docs"), instance.meta("tier")])
    });
    assert_eq!(
        Vec::from_iter(summary),
        [
            json!(["orders", 7000, ["blue", "green"], "http://wiki", null]),
            json!(["orders-admin", 7001, ["blue", "green"], null, "ops"])
        ]
    );
}

#[test]
fn health_leaves_out_excluded_containers_and_a_pin_ends_with_the_pod() {
    let status = |more: (&str, &str), is_leaving: bool| {
        let leave = |pod: &mut Pod| pod.metadata.deletion_timestamp = is_leaving.then(|| "now".into());
        plain_entries(&[("service-names", "orders"), more], leave)[0].check.status
    };
    assert_eq!(status(("container-exclude", "other"), false), Status::Critical);
    assert_eq!(status(("container-exclude", "log-shipper"), false), Status::Passing);
    assert_eq!(status(("service-health-orders", "warning"), false), Status::Warning);
    assert_eq!(status(("service-health", "passing"), true), Status::Critical);
}
