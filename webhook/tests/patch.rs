//! The patch, applied to generated pods.

use moorline_model::{config::Config, consul::catalog::ClusterId, kubernetes::workload};
use moorline_webhook::{Injector, Outcome};
use proptest::{collection, option, prelude::*, test_runner::RngSeed};
use serde_json::{Map, Value, json};

/// Fields that no version of Kubernetes has yet. Their names have the characters that a JSON pointer must escape.
fn unknown_fields() -> impl Strategy<Value = Map<String, Value>> {
    let leaf = prop_oneof![Just(Value::Null), any::<i64>().prop_map(Value::from), ".{0,6}".prop_map(Value::from)];
    let value =
        leaf.prop_recursive(2, 6, 3, |inner| collection::vec(inner, 0..3).prop_map(|items| json!({"a/b~": items})));
    collection::btree_map("future[a-z/~]{1,4}", value, 0..3).prop_map(Map::from_iter)
}

/// An object with the `unknown` fields, and those of the `known` ones that have a value.
fn object<const N: usize>(mut unknown: Map<String, Value>, known: [(&str, Option<Value>); N]) -> Value {
    for (key, value) in known {
        if let Some(value) = value {
            unknown.insert(key.into(), value);
        }
    }
    unknown.into()
}

/// A list that is absent, empty or short. The patch differs for each.
fn optional_list(item: impl Strategy<Value = Value>) -> impl Strategy<Value = Option<Value>> {
    option::of(collection::vec(item, 0..3).prop_map(Value::from))
}

fn optional_labels() -> impl Strategy<Value = Option<Value>> {
    let labels = collection::btree_map("[a-z]{1,3}(/[a-z~]{1,3})?", "[a-z]{0,3}", 0..3);
    option::of(labels.prop_map(|labels| json!(labels)))
}

/// Some have the name of a variable that injection adds.
fn variable() -> impl Strategy<Value = Value> {
    "DB_CONNECT_SERVICE_HOST|[A-Z]{2}".prop_map(|name| json!({"name": name, "value": "$(X)"}))
}

fn lifecycle() -> impl Strategy<Value = Value> {
    prop_oneof![Just(json!({})), Just(json!({"postStart": {"exec": {}}})), Just(json!({"preStop": {"exec": {}}}))]
}

prop_compose! {
    fn nameless_container()(
        unknown in unknown_fields(),
        env in optional_list(variable()),
        ports in optional_list((1000..2000).prop_map(|port| json!({"containerPort": port}))),
        lifecycle in option::of(lifecycle()),
        restart_policy in option::of(Just(json!("Always"))),
    ) -> Value {
        object(unknown, [("env", env), ("ports", ports), ("lifecycle", lifecycle), ("restartPolicy", restart_policy)])
    }
}

/// At least `least` containers, whose names are `stem` and a number.
fn containers(stem: &'static str, least: usize) -> impl Strategy<Value = Value> {
    collection::vec(nameless_container(), least..4).prop_map(move |mut containers| {
        for (index, container) in containers.iter_mut().enumerate() {
            container["name"] = format!("{stem}{index}").into();
        }
        containers.into()
    })
}

prop_compose! {
    fn metadata()(
        unknown in unknown_fields(),
        labels in optional_labels(),
        mut annotations in optional_labels(),
        has_upstreams in any::<bool>(),
    ) -> Value {
        if has_upstreams {
            let annotations = annotations.get_or_insert(json!({}));
            annotations["consul.hashicorp.com/connect-service-upstreams"] = json!("db:5432, cache:6379");
        }
        object(unknown, [("labels", labels), ("annotations", annotations)])
    }
}

prop_compose! {
    fn spec()(
        unknown in unknown_fields(),
        apps in containers("app", 1),
        inits in option::of(containers("init", 0)),
        volumes in optional_list(Just(json!({"name": "v", "future": {}}))),
        gates in optional_list(Just(json!({"conditionType": "x/y"}))),
    ) -> Value {
        let known =
            [("containers", Some(apps)), ("initContainers", inits), ("volumes", volumes), ("readinessGates", gates)];
        object(unknown, known)
    }
}

prop_compose! {
    fn pods()(unknown in unknown_fields(), metadata in option::of(metadata()), spec in spec()) -> Value {
        object(unknown, [("metadata", metadata), ("spec", Some(spec))])
    }
}

/// Whether every field of `before` is in `after`, with the items of its lists in their order.
fn survives(before: &Value, after: &Value) -> bool {
    match (before, after) {
        (Value::Object(old), Value::Object(new)) => {
            old.iter().all(|(key, old)| new.get(key).is_some_and(|new| survives(old, new)))
        }
        (Value::Array(old), Value::Array(new)) => {
            let mut rest = new.iter();
            old.iter().all(|old| rest.any(|new| survives(old, new)))
        }
        _ => before == after,
    }
}

fn patch(injector: &Injector, raw: &Value) -> json_patch::Patch {
    match injector.inject(raw, &workload::read_pod(raw, "").expect("a pod"), None) {
        Outcome::Patch(patch) => patch,
        Outcome::Refused(findings) => panic!("{findings:?}"),
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(2), cases: 500, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_field_survives_and_a_second_pass_is_empty(before in pods(), acls: bool) {
        let config = Config::from_values(json!({"connectInject": {"default": true},
            "consul": {"acls": {"enabled": acls}}})).expect("values");
        let injector = Injector { config, cluster: ClusterId::parse("east").ok() };
        let first = patch(&injector, &before);
        let mut after = before.clone();
        prop_assert!(first.iter().all(|operation| matches!(operation, json_patch::PatchOperation::Add(_))));
        json_patch::patch(&mut after, &first)?;

        prop_assert!(survives(&before, &after), "{after:#}");
        let ours = &after["spec"]["initContainers"];
        prop_assert_eq!([&ours[0]["name"], &ours[1]["name"], &ours[1]["restartPolicy"]],
            ["consul-connect-inject-init", "moorline-sidecar", "Always"]);
        prop_assert!(patch(&injector, &after).is_empty());
    }
}

#[test]
fn the_shutdown_delay_goes_to_all_containers_without_a_hook_and_fits_the_grace_period() {
    let injector =
        Injector { config: Config::from_values(json!({"connectInject": {"default": true}})).unwrap(), cluster: None };
    for (grace, seconds) in [(json!(null), json!(3)), (json!(4), json!(2)), (json!(1), json!(null))] {
        let ports = json!([{"containerPort": 80}]);
        let own = json!({"preStop": {"exec": {}}});
        let containers =
            json!([{"name": "a", "ports": ports}, {"name": "b"}, {"name": "c", "ports": ports, "lifecycle": own}]);
        let mut pod = json!({"spec": {"terminationGracePeriodSeconds": grace, "containers": containers}});
        let operations = patch(&injector, &pod);
        json_patch::patch(&mut pod, &operations).unwrap();
        let hooks = [0, 1, 2].map(|index| &pod["spec"]["containers"][index]["lifecycle"]);
        assert_eq!([&hooks[0]["preStop"]["sleep"]["seconds"], hooks[1], hooks[2]], [&seconds, hooks[0], &own]);
    }
}

#[test]
fn a_helper_is_not_delayed_beside_an_app_that_has_its_own_hook() {
    let app = json!({"name": "a", "ports": [{"containerPort": 80}], "lifecycle": {"preStop": {"exec": {}}}});
    let pod = json!({"spec": {"containers": [app, {"name": "b"}]}});
    let pod = injected(json!({"connectInject": {"default": true}}), pod);
    assert_eq!(pod["spec"]["containers"][1], json!({"name": "b"}));
}

fn injected(values: Value, mut pod: Value) -> Value {
    let operations = patch(&Injector { config: Config::from_values(values).expect("values"), cluster: None }, &pod);
    json_patch::patch(&mut pod, &operations).expect("the patch applies");
    pod
}

#[test]
fn a_limit_of_zero_is_no_limit_in_values_and_in_annotations() {
    let sidecar_size = |limits: Value, annotations: Value| {
        let values = json!({"connectInject": {"default": true, "sidecarProxy": {"resources": {"limits": limits}}}});
        let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": "a"}]}});
        injected(values, pod)["spec"]["initContainers"][1]["resources"].take()
    };
    let requests = json!({"cpu": "10m", "memory": "16Mi"});
    assert_eq!(sidecar_size(json!({"cpu": 0, "memory": "0"}), json!({})), json!({"requests": requests}));
    assert_eq!(sidecar_size(json!({"cpu": null}), json!({}))["limits"], json!({"cpu": "1", "memory": "128Mi"}));

    let unlimited_cpu = json!({"consul.hashicorp.com/sidecar-proxy-cpu-limit": "0",
        "consul.hashicorp.com/sidecar-proxy-cpu-request": "3"});
    let size = sidecar_size(json!({"cpu": "500m"}), unlimited_cpu);
    assert_eq!([&size["requests"]["cpu"], &size["limits"]], [&json!("3"), &json!({"memory": "128Mi"})]);

    let limited_memory = json!({"consul.hashicorp.com/sidecar-proxy-memory-limit": "64Mi"});
    assert_eq!(sidecar_size(json!({"cpu": 0, "memory": 0}), limited_memory)["limits"], json!({"memory": "64Mi"}));
}

#[test]
fn probes_move_to_consul_k8ss_ports_and_keep_their_other_fields() {
    let containers = json!([
        {"name": "cache", "readinessProbe": {"tcpSocket": {"port": 6379}, "future": 1},
            "livenessProbe": {"httpGet": {"host": "example.com", "port": 80}}},
        {"name": "orders", "ports": [{"name": "api", "containerPort": 7000}], "startupProbe": {"exec": {}},
            "livenessProbe": {"httpGet": {"path": "/alive", "port": "api"}}},
    ]);
    let pod = injected(json!({"connectInject": {"default": true}}), json!({"spec": {"containers": containers}}));
    let after = &pod["spec"]["containers"];
    assert_eq!(
        after[0]["readinessProbe"],
        json!({"httpGet": {"path": "/", "scheme": "HTTP", "port": 20400}, "future": 1})
    );
    assert_eq!(after[1]["livenessProbe"], json!({"httpGet": {"path": "/alive", "scheme": "HTTP", "port": 20301}}));
    assert_eq!(
        [&after[0]["livenessProbe"], &after[1]["startupProbe"]],
        [&containers[0]["livenessProbe"], &containers[1]["startupProbe"]]
    );
}

#[test]
fn with_the_cni_plugin_the_rules_go_into_its_annotation_and_nothing_is_privileged() {
    let annotations = json!({
        "consul.hashicorp.com/enable-metrics": "true",
        "consul.hashicorp.com/transparent-proxy-exclude-inbound-ports": "9100,9200",
        "consul.hashicorp.com/transparent-proxy-exclude-outbound-cidrs": "192.0.2.0/24",
        "consul.hashicorp.com/transparent-proxy-exclude-uids": "1234",
    });
    let pod = json!({"metadata": {"annotations": annotations}, "spec": {"containers": [{"name": "a"}]}});
    let pod = injected(json!({"connectInject": {"default": true, "cni": {"enabled": true}}}), pod);
    let annotation =
        |name: &str| pod["metadata"]["annotations"][format!("consul.hashicorp.com/{name}")].as_str().unwrap();
    assert_eq!(
        serde_json::from_str::<Value>(annotation("redirect-traffic-config")).unwrap(),
        json!({"ProxyUserID": "5995", "ProxyInboundPort": 20000, "ProxyOutboundPort": 15001,
            "ExcludeInboundPorts": ["20200", "9100", "9200"], "ExcludeOutboundPorts": null,
            "ExcludeOutboundCIDRs": ["192.0.2.0/24"], "ExcludeUIDs": ["5996", "1234"]})
    );
    assert_eq!([annotation("transparent-proxy-status"), annotation("connect-inject-status")], ["enabled", "injected"]);
    let init = &pod["spec"]["initContainers"][0];
    let mut like_the_sidecars = pod["spec"]["initContainers"][2]["securityContext"].clone();
    like_the_sidecars["runAsUser"] = 5996.into();
    like_the_sidecars["runAsGroup"] = 5996.into();
    assert_eq!(init["securityContext"], like_the_sidecars);
    assert!(!init.to_string().contains("MOORLINE_REDIRECT"));
}

#[test]
fn a_pod_with_envoy_asks_it_first_for_names_unless_it_has_dns_settings_of_its_own() {
    let values = json!({"connectInject": {"default": true, "sidecar": "dataplane", "cni": {"enabled": true}}});
    let mut config = Config::from_values(values).unwrap();
    let own = "search moorline.svc.example svc.example example\nnameserver 10.96.0.10\noptions ndots:5\n";
    config.dns.of_cluster = moorline_model::config::cluster_dns::ClusterDns::read(own);
    let injector = Injector { config, cluster: None };
    for (policy, asks_envoy) in [("ClusterFirst", true), ("Default", false)] {
        let spec = json!({"dnsPolicy": policy, "containers": [{"name": "a"}]});
        let mut pod = json!({"metadata": {"namespace": "shop"}, "spec": spec});
        let operations = patch(&injector, &pod);
        json_patch::patch(&mut pod, &operations).unwrap();
        let dns = json!({"nameservers": ["127.0.0.1", "10.96.0.10"], "options": [{"name": "ndots", "value": "5"}],
            "searches": ["shop.svc.example", "svc.example", "example"]});
        let expected = if asks_envoy { json!(["None", dns]) } else { json!([policy, null]) };
        assert_eq!(json!([pod["spec"]["dnsPolicy"], pod["spec"]["dnsConfig"]]), expected);
        let rules = pod["metadata"]["annotations"]["consul.hashicorp.com/redirect-traffic-config"].as_str().unwrap();
        assert_eq!(rules.contains(r#""ConsulDNSIP":"127.0.0.1","ConsulDNSPort":8600"#), asks_envoy);
        assert_eq!(pod["spec"]["initContainers"][2]["args"].to_string().contains("dns-bind-port=8600"), asks_envoy);
    }
}

#[test]
fn the_sidecars_port_does_not_hide_a_native_sidecars_of_the_same_name() {
    let ports = json!([{"name": "prometheus", "containerPort": 9100}]);
    let exporter = json!({"name": "exporter", "restartPolicy": "Always", "ports": ports});
    let pod = json!({"spec": {"initContainers": [exporter], "containers": [{"name": "a"}]}});
    let pod = injected(json!({"connectInject": {"default": true, "metrics": {"defaultEnabled": true}}}), pod);
    assert_eq!(pod["spec"]["initContainers"][1]["ports"], json!([{"containerPort": 20200}]));
}
