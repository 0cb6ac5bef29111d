//! A consul-k8s release's settings, compared with ours.

use moorline_model::{
    checks::preflight::{self, Component},
    config::Config,
};
use serde_json::{Value, json};

/// The injector of a release named `consul` with no `global.name`, TLS, ACLs and several settings of its own.
fn injector() -> Component {
    let script = r#"exec consul-k8s-control-plane inject-connect \
        -default-inject=true \
        -consul-dataplane-image="registry.example/consul-dataplane:1.2.8" \
        -default-enable-transparent-proxy=false \
        -enable-cni=true \
        -default-enable-metrics=false \
        -envoy-extra-args="--log-level debug" \
        -acl-auth-method="consul-consul-k8s-auth-method" \
        -allow-k8s-namespace="*" \
        -deny-k8s-namespace="legacy" \
        -default-sidecar-proxy-memory-limit=1Gi \
        -default-envoy-proxy-concurrency=4 \
        -default-enable-sidecar-proxy-lifecycle=false \
    "#;
    let variables = [
        ("CONSUL_ADDRESSES", "consul-consul-server.consul.svc"),
        ("CONSUL_HTTP_PORT", "8501"),
        ("CONSUL_GRPC_PORT", "8502"),
        ("CONSUL_DATACENTER", "east"),
        ("CONSUL_USE_TLS", "true"),
    ];
    let env = variables.map(|(name, value)| json!({"name": name, "value": value}));
    let volume = json!({"name": "consul-ca-cert", "secret": {"secretName": "consul-consul-ca-cert"}});
    let spec = json!({"containers": [{"command": ["/bin/sh", "-ec", script], "env": env}], "volumes": [volume]});
    let deployment =
        json!({"metadata": {"namespace": "consul", "name": "injector"}, "spec": {"template": {"spec": spec}}});
    Component::read(&deployment, "inject-connect").expect("their injector")
}

fn yaml(text: &str) -> Value {
    serde_saphyr::from_str(text).expect("YAML")
}

#[test]
fn the_printed_values_are_the_releases_and_settle_the_finding() {
    let mut values = yaml(include_str!("../../../examples/migration/moorline-values.yaml"));
    let compare =
        |values: &Value| preflight::settings_differ(&injector(), &Config::from_values(values.clone()).unwrap());

    let finding = compare(&values).expect("the settings differ");
    let printed = yaml(finding.fix.split_once('\n').unwrap().1);
    assert_eq!(
        printed,
        json!({
            "connectInject": {
                "cni": {"enabled": true},
                "default": true,
                "envoyExtraArgs": "--log-level debug",
                "imageConsulDataplane": "registry.example/consul-dataplane:1.2.8",
                "k8sDenyNamespaces": ["legacy"],
                "sidecarProxy": {
                    "concurrency": 4,
                    "lifecycle": {"defaultEnabled": false},
                    "resources": {"limits": {"cpu": "0", "memory": "1Gi"}},
                },
                "transparentProxy": {"defaultEnabled": false},
            },
            "consul": {
                "acls": {"authMethod": "consul-consul-k8s-auth-method"},
                "address": "https://consul-consul-server.consul.svc:8501",
                "tls": {"caCert": {"secretName": "consul-consul-ca-cert"}},
            },
            "dns": {"enableRedirection": false},
        })
    );

    json_patch::merge(&mut values, &printed);
    assert_eq!(compare(&values), None);
}

#[test]
fn a_server_name_and_a_secret_that_the_release_does_without_are_unset() {
    let env = [("CONSUL_ADDRESSES", "consul.example"), ("CONSUL_HTTP_PORT", "443"), ("CONSUL_USE_TLS", "true")]
        .map(|(name, value)| json!({"name": name, "value": value}));
    let spec = json!({"containers": [{"command": ["consul-k8s-control-plane", "inject-connect"], "env": env}]});
    let external = Component::read(&json!({"metadata": {}, "spec": {"template": {"spec": spec}}}), "inject-connect");
    let tls = json!({"caCert": {"secretName": "consul-ca-cert"}, "serverName": "server.dc1.consul"});
    let config = Config::from_values(json!({"consul": {"tls": tls}})).unwrap();

    let finding = preflight::settings_differ(&external.unwrap(), &config).expect("the settings differ");
    let printed = yaml(finding.fix.split_once('\n').unwrap().1);
    assert_eq!(printed["consul"]["tls"], json!({"caCert": {"secretName": ""}, "serverName": ""}));
}

#[test]
fn a_dash_follows_the_value_that_it_follows_in_consul_k8s() {
    for redirects in [true, false] {
        let inject = json!({"metrics": {"defaultEnabled": "-"}, "transparentProxy": {"defaultEnabled": redirects}});
        let config = Config::from_values(json!({"connectInject": inject, "dns": {"enableRedirection": "-"}})).unwrap();
        assert_eq!((config.dns.enable_redirection, config.connect_inject.metrics.default_enabled), (redirects, false));
    }
}
