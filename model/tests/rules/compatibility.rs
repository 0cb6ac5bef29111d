//! What consul-k8s does with the same input. docs/annotations.md lists where we differ on purpose.

use moorline_model::{
    annotations::{settings, upstreams},
    config::Config,
    consul::catalog::{ClusterId, Entry, Status},
    identity::Candidate,
    injection::decision::{self, Decision},
    kubernetes::Pod,
    registration::mesh::{self, Placement},
};
use serde_json::{Value, json};

use crate::{config, judge, pod, service};

const DIRECT: (&str, &str) = ("transparent-proxy", "false");

fn entries(pod: &Pod, services: &[&str]) -> Vec<Entry> {
    let config = Config::default();
    let services = Vec::from_iter(services.iter().map(|name| service(name)));
    let settings::ReadSettings { settings, findings } = settings::read(pod, None, &config);
    let selecting = Vec::from_iter(&services);
    assert_eq!(findings, []);
    let candidate = Candidate { pod, settings: &settings, selecting: &selecting, config: &config };
    let node = serde_json::from_value(json!({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}))
        .expect("a node");
    let placement = Placement { cluster: &ClusterId::parse("east").expect("an id"), node: Some(&node) };
    mesh::entries(&candidate, &candidate.resolve().expect("an identity"), placement).expect("entries")
}

#[test]
fn the_annotation_and_the_lists_of_namespaces_decide_on_injection() {
    let decide = |namespace: &str, annotations: &[(&str, &str)], values: Value| {
        let mut pod = pod(annotations);
        pod.metadata.namespace = namespace.into();
        match decision::decide(&pod, None, &config(json!({"connectInject": values}))) {
            Decision::Skip(_) => "skip",
            Decision::Refuse(_) => "refuse",
            Decision::Inject | Decision::Injected => "inject",
        }
    };
    assert_eq!(decide("shop", &[("connect-inject", "T")], json!({})), "inject");
    assert_eq!(["yes", "", " true"].map(|text| decide("shop", &[("connect-inject", text)], json!({}))), ["refuse"; 3]);
    assert_eq!(decide("kube-public", &[], json!({"default": true, "k8sAllowNamespaces": ["kube-public"]})), "skip");
    assert_eq!(decide("shop", &[], json!({"k8sAllowNamespaces": ["shop"], "k8sDenyNamespaces": ["shop"]})), "skip");
    assert_eq!(decide("shop", &[], json!({"k8sAllowNamespaces": []})), "skip");
    assert_eq!(decide("shop", &[], json!({"k8sDenyNamespaces": ["*"]})), "inject");
    assert_eq!(
        decide("shop", &[("connect-inject", "yes"), ("connect-inject-status", "done")], json!({"default": true})),
        "skip"
    );
}

#[test]
fn a_terminating_pod_is_critical() {
    let mut leaving = pod(&[]);
    leaving.metadata.deletion_timestamp = Some("now".into());
    let check = entries(&leaving, &["a"]).remove(0).check;
    assert_eq!((check.status, check.output.as_str()), (Status::Critical, "Pod \"shop/orders-0\" is terminating"));
}

#[test]
fn the_default_port_annotation_lists_the_first_container() {
    let mut pod = pod(&[]);
    pod.spec.containers.extend_from_within(..);
    assert_eq!(settings::default_port_annotation(&pod).unwrap(), "api,7001,to-ledger");
}

#[test]
fn each_form_of_upstream_is_registered_with_its_fields() {
    for (text, name, more) in [
        ("\n  ledger:7101 ,", "ledger", json!({})),
        ("ledger:to-ledger", "ledger", json!({})),
        ("ledger:7101:west", "ledger", json!({"Datacenter": "west"})),
        ("ledger.finance:7101", "ledger.finance", json!({})),
        ("ledger.svc.partner.peer:7101", "ledger", json!({"DestinationPeer": "partner"})),
        ("stock.svc.west.dc:7101", "stock", json!({"Datacenter": "west"})),
        ("mail.svc:7101:smtp", "mail", json!({"DestinationPort": "smtp"})),
        ("prepared_query:nearest:7101", "nearest", json!({"DestinationType": "prepared_query"})),
        ("ledger:7101:west?dc=east&dc=north", "ledger", json!({"Datacenter": "east"})),
        (
            "ledger:7101:west?meshGatewayMode=local;local-bind-address=127.0.0.5",
            "ledger",
            json!({"Datacenter": "west", "LocalBindAddress": "127.0.0.5", "MeshGateway": {"Mode": "local"}}),
        ),
    ] {
        let mut expected = json!({"DestinationType": "service", "DestinationName": name, "LocalBindPort": 7101});
        expected.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        assert_eq!(
            json!(entries(&pod(&[("connect-service-upstreams", text)]), &["a"])[1].instance.proxy.upstreams),
            json!([expected])
        );
    }
}

#[test]
fn a_bad_upstream_is_refused_with_its_cause() {
    for (text, phrase) in [
        ("ledger", "upstream structured incorrectly"),
        ("ledger.svc.finance.ns:7101", "upstream structured incorrectly"),
        ("stock.svc.west.dc:7101:dc=east", "upstream structured incorrectly"),
        ("ledger:7101:retries=3", "unsupported upstream option"),
        ("ledger:7101 stock:7102", "invalid upstream local bind port"),
        ("ledger:70000", "invalid upstream local bind port"),
        ("ledger:7101:mesh_gateway_mode=far", "invalid upstream mesh gateway mode"),
        ("ledger:7101,stock:7101", "a local port of its own"),
    ] {
        assert!(upstreams::parse(text, &pod(&[])).unwrap_err().contains(phrase), "{text}");
    }
}

#[test]
fn upstreams_become_variables() {
    let declared = upstreams::parse("price-book:7101, ledger.svc:7102,prepared_query:nearest:7103", &pod(&[])).unwrap();
    let variables: Vec<String> =
        declared.iter().flat_map(|one| one.variables()).map(|(name, value)| format!("{name}={value}")).collect();
    assert_eq!(
        variables,
        [
            "PRICE_BOOK_CONNECT_SERVICE_HOST=127.0.0.1",
            "PRICE_BOOK_CONNECT_SERVICE_PORT=7101",
            "LEDGER.SVC_CONNECT_SERVICE_HOST=127.0.0.1",
            "LEDGER.SVC_CONNECT_SERVICE_PORT=7102",
        ]
    );
}

#[test]
fn an_unready_pod_is_registered_as_a_critical_service_and_proxy() {
    let annotations = [
        DIRECT,
        ("connect-service", "orders"),
        ("service-tags", "$POD_NAME,id-$POD_NAME"),
        ("service-meta-who", "$POD_NAME"),
        ("service-meta-note", "is $POD_NAME"),
        ("service-meta-managed-by", "me"),
    ];
    let [service, proxy] = &entries(&pod(&annotations), &["orders-svc"])[..] else { panic!("not two entries") };
    let meta = json!({
        "pod-name": "orders-0", "pod-uid": "u-1", "k8s-service-name": "orders-svc", "k8s-namespace": "shop",
        "managed-by": "moorline", "synthetic-node": "true", "moorline-cluster": "east", "who": "orders-0", "note": "is $POD_NAME",
    });
    let tags = ["orders-0", "id-$POD_NAME"];
    assert_eq!([&service.node, &service.node_address], ["worker-3-moorline-east", "10.0.0.3"]);
    assert_eq!(
        json!(service.instance),
        json!({"ID": "orders-0-orders-u-1", "Service": "orders", "Address": "10.4.0.7", "Port": 7000, "Tags": tags,
            "Meta": meta})
    );
    assert_eq!(
        json!(proxy.instance.for_servers(moorline_model::consul::catalog::NewerFields::NONE)),
        json!({
            "Kind": "connect-proxy", "ID": "orders-0-orders-u-1-sidecar-proxy", "Service": "orders-sidecar-proxy",
            "Address": "10.4.0.7", "Port": 20000, "Tags": tags, "Meta": meta,
            "Proxy": {"DestinationServiceName": "orders", "DestinationServiceID": "orders-0-orders-u-1", "LocalServiceAddress": "127.0.0.1", "LocalServicePort": 7000,
                "Config": {"moorline_reach": r#"{"services":{"shop/orders-svc":{"80":7000}}}"#}},
        })
    );
    assert_eq!(proxy.instance.proxy.mode, "direct");
    for Entry { instance, check, .. } in [service, proxy] {
        assert_eq!((&check.id, check.status), (&format!("shop/{}", instance.id), Status::Critical));
        assert_eq!(
            [&check.name, &check.kind, &check.output],
            ["Kubernetes Readiness Check", "kubernetes-readiness", "Pod \"shop/orders-0\" is not ready"]
        );
    }
}

#[test]
fn of_several_ports_the_default_is_registered_and_without_any_the_services_target() {
    let chosen = pod(&[("connect-service-port", "7001,api"), ("connect-service-default-port", "api")]);
    assert_eq!(entries(&chosen, &["a"])[0].instance.port, 7000);
    let mut second_serves = pod(&[]);
    second_serves.spec.containers.insert(0, Default::default());
    assert_eq!(entries(&second_serves, &["a"])[0].instance.port, 7000);
}

#[test]
fn the_second_name_gets_the_second_port_and_no_upstreams() {
    let annotations = [
        ("connect-service", "orders,admin"),
        ("connect-service-port", "7000,7001"),
        ("connect-service-upstreams", "ledger:7101"),
    ];
    let all = entries(&pod(&annotations), &["admin", "orders"]);
    let summary = all
        .iter()
        .map(|entry| (entry.instance.service.as_str(), entry.instance.port, entry.instance.proxy.upstreams.len()));
    assert_eq!(
        Vec::from_iter(summary),
        [
            ("orders", 7000, 0),
            ("orders-sidecar-proxy", 20000, 1),
            ("admin", 7001, 0),
            ("admin-sidecar-proxy", 20001, 0)
        ]
    );
}

#[test]
fn a_multi_port_pod_cannot_be_redirected() {
    let pod = pod(&[("connect-service", "orders,admin"), ("transparent-proxy", "true")]);
    let assessment = judge(&pod, &["admin", "orders"], &Config::default());
    assert!(assessment.findings[0].message.contains("not compatible with transparent proxy"));
}

#[test]
fn a_port_that_is_declared_for_an_upstream_is_never_the_apps() {
    let mut worker = pod(&[("connect-service-upstreams", "db:api")]);
    worker.spec.containers[0].ports.truncate(1);
    assert_eq!(settings::default_port_annotation(&worker), None);
    assert_eq!(entries(&worker, &["a"])[1].instance.proxy.local_service_port, 0);
}

#[test]
fn a_redirected_pod_is_tagged_with_its_cluster_ip() {
    let redirected = pod(&[
        ("transparent-proxy-status", "enabled"),
        ("connect-service-port", "7001,api"),
        ("connect-service-default-port", "api"),
    ]);
    for Entry { instance, .. } in entries(&redirected, &["orders"]) {
        assert_eq!(json!(instance.tagged_addresses), json!({"virtual": {"Address": "10.96.0.20", "Port": 80}}));
        assert_eq!(instance.is_proxy(), instance.proxy.mode == "transparent");
    }
}

#[test]
fn an_envoy_pod_is_registered_in_the_family_of_its_first_address() {
    let registered_for = |address: &str, version: &[(&str, &str)]| {
        let envoy = [DIRECT, ("moorline.dev/sidecar", "dataplane"), ("enable-metrics", "true")];
        let mut pod = pod(&[&envoy[..], &[("connect-service-port", "api")], version].concat());
        pod.status.pod_ip = address.into();
        let proxy = entries(&pod, &["orders"]).remove(1).instance.proxy;
        json!([proxy.local_service_address, proxy.config["envoy_prometheus_bind_addr"]])
    };
    let version = [("connect-k8s-version", "v1.0.0")];

    assert_eq!(registered_for("10.4.0.7", &version), json!(["127.0.0.1", "0.0.0.0:20200"]));
    assert_eq!(registered_for("fd00::7", &version), json!(["::1", "[::]:20200"]));
    // The first release wrote no version, and its pods' apps may listen on 127.0.0.1 alone.
    assert_eq!(registered_for("fd00::7", &[]), json!(["127.0.0.1", "[::]:20200"]));
}
