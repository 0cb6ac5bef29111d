//! Catalog sync and catalog-only pods, beside what consul-k8s and katalog-sync do with the same input.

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

/// The entries for a Service `shop/orders` with one pod, under these `syncCatalog` values.
fn synced(mut sync: Value, annotations: Value, spec: Value, is_ready: bool) -> Vec<Entry> {
    sync["enabled"] = true.into();
    let config = config(json!({"syncCatalog": sync}));

    let mut service = json!({"metadata": {"namespace": "shop", "name": "orders"}, "spec": spec});
    for (name, value) in annotations.as_object().expect("annotations") {
        service["metadata"]["annotations"][format!("consul.hashicorp.com/{name}")] = value.clone();
    }
    service["spec"]["ports"] = json!([{"name": "api", "port": 80, "nodePort": 30080}, {"name": "tls", "port": 443}]);
    service["status"] = json!({"loadBalancer": {"ingress": [{"ip": "203.0.113.9"}]}});
    let service: Service = from_value(service).expect("a Service");

    let endpoint = json!({"addresses": ["10.4.0.7"], "conditions": {"ready": is_ready}, "nodeName": "worker-3"});
    let slice = json!({"ports": [{"name": "api", "port": 7000}], "endpoints": [endpoint]});
    let slice: EndpointSlice = from_value(slice).expect("a slice");
    let nodes = BTreeMap::from([("worker-3".into(), node())]);
    let cluster = ClusterId::parse("east").expect("an id");

    let Some(export) = sync::read(&service, &config).export else { return Vec::new() };
    let instances = export.instances(&service, vec![&slice], &nodes, &config.sync_catalog);
    instances.iter().map(|instance| export.entry(&service, instance, &config, &cluster)).collect()
}

fn summary(Entry { instance, check, .. }: &Entry) -> String {
    format!("{} {}:{} {:?}", instance.service, instance.address, instance.port, check.status)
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
            let entries = synced(sync.clone(), annotations.clone(), spec.clone(), is_ready);
            let listed: Vec<String> = entries.iter().map(summary).collect();
            assert_eq!(
                listed,
                Vec::from_iter(expected.map(|text| format!("{text} {status}"))),
                "{sync} {annotations} {spec}"
            );
        }
    }
}

#[test]
fn a_synced_entry_has_the_services_weight_tags_and_meta() {
    let annotations = json!({"service-weight": "5", "service-tags": "a,b", "service-meta-team": "x"});
    let Entry { node, instance, .. } = synced(json!({}), annotations, json!({}), true).remove(0);
    assert_eq!(node, "k8s-sync-moorline-east");
    assert_eq!(instance.weights.passing, 5);
    assert_eq!(json!(instance.tags), json!(["k8s", "a", "b"]));
    let meta = ["external-source", "external-k8s-ns", "port-api", "team"].map(|key| instance.meta(key).unwrap());
    assert_eq!(meta, ["kubernetes", "shop", "80", "x"]);
}

fn catalog_only_entries(annotations: &[(&str, &str)], adjust: impl Fn(&mut Pod)) -> Vec<Entry> {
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
    let all = catalog_only_entries(&annotations, |_| {});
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
fn health_leaves_out_an_excluded_container() {
    let status_without = |container| {
        let annotations = [("service-names", "orders"), ("container-exclude", container)];
        catalog_only_entries(&annotations, |_| {})[0].check.status
    };
    assert_eq!(status_without("other"), Status::Critical);
    assert_eq!(status_without("log-shipper"), Status::Passing);
}

#[test]
fn a_status_that_an_annotation_fixes_holds_until_the_pod_terminates() {
    let warning = [("service-names", "orders"), ("service-health-orders", "warning")];
    assert_eq!(catalog_only_entries(&warning, |_| {})[0].check.status, Status::Warning);

    let passing = [("service-names", "orders"), ("service-health", "passing")];
    let terminate = |pod: &mut Pod| pod.metadata.deletion_timestamp = Some("now".into());
    assert_eq!(catalog_only_entries(&passing, terminate)[0].check.status, Status::Critical);
}
