//! The patch for each kind of injection, as a snapshot. `INSTA_UPDATE=always` rewrites the snapshots for review.

use moorline_model::{
    config::{Config, cluster_dns::ClusterDns},
    consul::catalog::ClusterId,
    kubernetes::workload,
};
use moorline_webhook::{ClusterFacts, Injector, Outcome};
use serde_json::{Value, json};

const RESOLV_CONF: &str = "search moorline.svc.cluster.local svc.cluster.local cluster.local\nnameserver 10.96.0.10\n";

/// A pod that asks for injection. Keys without a prefix are consul-k8s's.
fn pod(annotations: &[(&str, &str)]) -> Value {
    let container = json!({"name": "api", "image": "api:1", "ports": [{"name": "http", "containerPort": 8080}]});
    let metadata = json!({"namespace": "shop", "name": "api-0", "labels": {"app": "api"}});
    let mut pod = json!({"metadata": metadata, "spec": {"serviceAccountName": "api", "containers": [container]}});
    for (name, value) in [("connect-inject", "true")].iter().chain(annotations) {
        let key = if name.contains('/') { name.to_string() } else { format!("consul.hashicorp.com/{name}") };
        pod["metadata"]["annotations"][key] = json!(value);
    }
    pod
}

fn with_probes(mut pod: Value) -> Value {
    let container = &mut pod["spec"]["containers"][0];
    container["readinessProbe"] = json!({"httpGet": {"path": "/ready", "port": "http"}});
    container["livenessProbe"] = json!({"tcpSocket": {"port": 8080}});
    container["startupProbe"] = json!({"grpc": {"port": 9090}});
    pod
}

fn config(values: Value) -> Config {
    let mut config = Config::from_values(values).expect("values");
    config.dns.of_cluster = ClusterDns::read(RESOLV_CONF);
    config
}

fn secured() -> Config {
    let tls = json!({"caPem": "THE CA", "serverName": "server.dc1.consul", "clientCert": {"secretName": "client"}});
    config(json!({"consul": {"address": "https://consul.example:8501", "tls": tls, "acls": {"enabled": true}}}))
}

fn patch(injector: &Injector, raw: &Value, has_cni_plugin: bool) -> json_patch::Patch {
    let pod = workload::read_pod(raw, "").expect("a pod");
    // `moorline inject` knows neither the cluster nor where its stream is.
    let in_the_cluster = ["10.96.0.9:8444".to_owned(), "moorline.moorline.svc:8444".to_owned()];
    let stream_addresses = if injector.cluster.is_some() { &in_the_cluster[..] } else { &[] };
    match injector.inject_among(raw, &pod, ClusterFacts { has_cni_plugin, stream_addresses, ..ClusterFacts::default() })
    {
        Outcome::Patch(patch) => patch,
        Outcome::Refused(findings) => panic!("{findings:?}"),
    }
}

fn webhook(config: Config) -> Injector {
    Injector { config, cluster: ClusterId::parse("east").ok() }
}

#[track_caller]
fn assert_snapshot(name: &str, patch: &json_patch::Patch) {
    let yaml = serde_saphyr::to_string(&json!(patch)).expect("YAML");
    insta::with_settings!({omit_expression => true, prepend_module_to_snapshot => false}, {
        insta::assert_snapshot!(name, yaml);
    });
}

#[track_caller]
fn assert_golden(name: &str, config: Config, pod: &Value) {
    assert_snapshot(name, &patch(&webhook(config), pod, false));
}

#[test]
fn a_pod_with_the_defaults() {
    assert_golden("defaults", config(json!({})), &pod(&[]));
}

#[test]
fn explicit_upstreams_without_redirection() {
    let pod = pod(&[("transparent-proxy", "false"), ("connect-service-upstreams", "db:5432,cache:6379:west")]);
    assert_golden("explicit-upstreams", config(json!({})), &pod);
}

#[test]
fn probes_metrics_and_exclusions() {
    let pod = with_probes(pod(&[
        ("enable-metrics", "true"),
        ("enable-metrics-merging", "true"),
        ("transparent-proxy-exclude-inbound-ports", "9100"),
        ("transparent-proxy-exclude-outbound-ports", "5000:5010"),
        ("transparent-proxy-exclude-outbound-cidrs", "192.0.2.0/24"),
        ("transparent-proxy-exclude-uids", "1234"),
        ("moorline.dev/mutual-tls", "permissive"),
    ]));
    assert_golden("probes-metrics-exclusions", config(json!({})), &pod);
}

#[test]
fn a_multi_port_pod() {
    let pod = pod(&[("connect-service", "api,admin"), ("connect-service-port", "8080,9090")]);
    assert_golden("multi-port", config(json!({})), &pod);
}

#[test]
fn tls_and_acls() {
    assert_golden("secured", secured(), &pod(&[]));
}

#[test]
fn rules_left_to_the_cni_plugin() {
    assert_golden("cni", config(json!({"connectInject": {"cni": {"enabled": true}}})), &pod(&[]));
}

#[test]
fn rules_left_to_our_own_plugin_through_multus() {
    let cni = json!({"enabled": true, "provider": "moorline", "multus": true});
    let mut pod = pod(&[]);
    pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] = "storage@net1".into();
    assert_golden("own-cni", config(json!({"connectInject": {"cni": cni}})), &pod);
}

#[test]
fn resources_and_volumes_of_the_users() {
    let pod = pod(&[
        ("sidecar-proxy-cpu-limit", "250m"),
        ("sidecar-proxy-memory-request", "200Mi"),
        ("consul-sidecar-user-volume", r#"[{"name": "certs", "secret": {"secretName": "certs"}}]"#),
        ("consul-sidecar-user-volume-mount", r#"[{"name": "certs", "mountPath": "/certs"}]"#),
        ("connect-inject-mount-volume", "api"),
    ]);
    assert_golden("resources-and-volumes", config(json!({})), &pod);
}

#[test]
fn envoy_with_redirection_tls_and_acls() {
    let pod = with_probes(pod(&[("moorline.dev/sidecar", "dataplane"), ("enable-metrics", "true")]));
    assert_golden("envoy", secured(), &pod);
}

#[test]
fn envoy_for_each_port_of_a_multi_port_pod() {
    let pod = pod(&[("connect-service", "api,admin"), ("connect-service-port", "8080,9090")]);
    assert_golden("envoy-multi-port", config(json!({"connectInject": {"sidecar": "dataplane"}})), &pod);
}

#[test]
fn dependencies_behind_the_sidecar() {
    assert_golden("dependencies", config(json!({})), &pod(&[("moorline.dev/depends-on", "db")]));
}

#[test]
fn dependencies_outside_the_mesh() {
    let pod = pod(&[("connect-inject", "false"), ("moorline.dev/depends-on", "db")]);
    assert_golden("dependencies-outside-the-mesh", config(json!({})), &pod);
}

#[test]
fn a_catalog_only_pod() {
    let pod = pod(&[("connect-inject", "false"), ("katalog-sync.wish.com/service-names", "api")]);
    assert_golden("plain-pod", config(json!({})), &pod);
}

#[test]
fn a_pod_that_was_injected_offline() {
    let mut pod = pod(&[]);
    let offline = patch(&Injector { config: config(json!({})), cluster: None }, &pod, false);
    json_patch::patch(&mut pod, &offline).expect("the patch applies");
    assert_golden("injected-offline", config(json!({})), &pod);
}

#[test]
fn beside_a_cni_plugin_that_is_not_wanted() {
    assert_snapshot("beside-the-cni-plugin", &patch(&webhook(config(json!({}))), &pod(&[]), true));
}

#[test]
fn injected_offline_and_created_beside_the_cni_plugin() {
    let mut pod = pod(&[]);
    let offline = patch(&Injector { config: config(json!({})), cluster: None }, &pod, false);
    json_patch::patch(&mut pod, &offline).expect("the patch applies");
    assert_snapshot("injected-offline-beside-the-cni-plugin", &patch(&webhook(config(json!({}))), &pod, true));
}
