//! Pods with consul-dataplane, as far as they can be tested without it. The `dataplane` suite runs the real one.

use moorline_tests::*;
use serde_json::{Value, json};

/// These are among the flags and variables that consul-dataplane 1.2.8 defines. It refuses a flag that it does not know,
/// and ignores such a variable.
const FLAGS: &str = "addresses ca-certs consul-dns-bind-addr consul-dns-bind-port credential-type \
    envoy-admin-bind-address envoy-admin-bind-port envoy-concurrency envoy-ready-bind-address \
    envoy-ready-bind-port graceful-port graceful-shutdown-path grpc-port log-json log-level login-auth-method \
    login-bearer-token-path proxy-service-id-path server-watch-disabled shutdown-drain-listeners \
    shutdown-grace-period-seconds telemetry-prom-ca-certs-path telemetry-prom-cert-file telemetry-prom-key-file \
    telemetry-prom-merge-port telemetry-prom-scrape-path telemetry-prom-service-metrics-url tls-cert tls-disabled \
    tls-key tls-server-name xds-bind-addr";
const VARIABLES: &str = "DP_SERVICE_NODE_NAME DP_ENVOY_READY_BIND_ADDRESS DP_CREDENTIAL_LOGIN_META1 \
    DP_CREDENTIAL_LOGIN_META2 DP_CREDENTIAL_LOGIN_META3 DP_GRACEFUL_STARTUP_PATH DP_STARTUP_GRACE_PERIOD_SECONDS \
    TMPDIR HOST_IP";

fn envoy(name: &str) -> App {
    App::new(name).annotated("moorline.dev/sidecar", "dataplane")
}

/// Checks that consul-dataplane knows every flag and variable of the container, and gives its arguments as one line.
#[track_caller]
fn assert_defined(container: &Value) -> String {
    let arguments: Vec<&str> = items(&container["args"]).iter().map(text).collect();
    for argument in arguments.iter().take_while(|argument| **argument != "--") {
        let flag = argument.strip_prefix('-').and_then(|flag| flag.split_once('=')).expect("a flag and its value").0;
        assert!(FLAGS.split_whitespace().any(|known| known == flag), "{argument}");
    }
    for name in items(&container["env"]).iter().map(|variable| text(&variable["name"])) {
        let is_expanded = container["env"].to_string().contains(&format!("$({name})"));
        assert!(is_expanded || VARIABLES.split_whitespace().any(|known| known == name), "{name}");
    }
    arguments.join(" ")
}

#[test]
#[ignore = "needs the lab: make test"]
fn with_every_setting_the_pod_is_admitted_and_its_arguments_are_defined() {
    let ca = rcgen::generate_simple_self_signed([]).unwrap().cert.pem();
    let tls = json!({"caPem": ca, "serverName": "server.dc1.consul", "clientCert": {"secretName": "client"}});
    let values = json!({"consul": {"tls": tls, "acls": {"enabled": true}}});
    let rig = Rig::in_cluster(&Cluster::lab(), "envoy-all", "https://127.0.0.1:1", values);
    let annotations = [
        ("transparent-proxy", "true"),
        ("enable-metrics", "true"),
        ("enable-metrics-merging", "true"),
        ("prometheus-ca-file", "/certs/ca"),
        ("prometheus-cert-file", "/certs/crt"),
        ("prometheus-key-file", "/certs/key"),
        ("use-proxy-health-check", "true"),
        ("sidecar-proxy-liveness-failure-seconds", "7"),
        ("sidecar-proxy-lifecycle-shutdown-grace-period-seconds", "12"),
        ("envoy-extra-args", "--log-level debug --log-format '$(HOME) x'"),
        ("consul-sidecar-user-volume", r#"[{"name": "certs", "secret": {"secretName": "certs"}}]"#),
        ("consul-sidecar-user-volume-mount", r#"[{"name": "certs", "mountPath": "/certs"}]"#),
        ("connect-inject-mount-volume", "full"),
        ("moorline.dev/depends-on", "db"),
    ];
    let app = annotations.iter().fold(envoy("full").probed(), |app, (key, value)| app.annotated(key, value));
    let pod = rig.namespace.admit(&app.pod("full")).unwrap();
    let inits = items(&pod["spec"]["initContainers"]);
    assert!(inits.iter().map(|one| text(&one["name"])).eq([
        "consul-connect-inject-init",
        "consul-dataplane",
        "moorline-wait"
    ]));
    assert_has(
        &assert_defined(&inits[1]),
        &[
            "-addresses=127.0.0.1 -grpc-port=8502 -credential-type=login",
            "-ca-certs=/consul/connect-inject/consul-ca.pem -tls-cert=",
            "-shutdown-grace-period-seconds=12",
            "-telemetry-prom-service-metrics-url=http://127.0.0.1:8080/metrics -telemetry-prom-ca-certs-path=/certs/ca",
            r#" -- --log-level debug --log-format "$$(HOME) x""#,
        ],
    );
    assert_eq!(
        [&inits[1]["livenessProbe"]["httpGet"]["port"], &inits[1]["livenessProbe"]["failureThreshold"]],
        [21000, 7]
    );
    assert_has(&inits[0]["env"].to_string(), &[r#"\"inboundPorts\":[\"20200\",\"21000\",\"20400\"]"#]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn its_registration_has_envoys_settings_and_exposes_the_probes() {
    let consul = Consul::start();
    let rig = Rig::new("envoy", &consul);
    let app = envoy("seven").annotated("transparent-proxy", "true").annotated("enable-metrics", "true").probed();
    rig.deploy(&app.annotated("proxy-config-map", r#"{"local_request_timeout_ms": 9000, "nested": {"a": ["b"]}}"#));
    let proxy = consul.instances("seven-sidecar-proxy")[0]["Service"]["Proxy"].clone();
    let config = ["envoy_prometheus_bind_addr", "local_request_timeout_ms", "nested"].map(|key| &proxy["Config"][key]);
    assert_eq!(json!(config), json!(["0.0.0.0:20200", 9000, {"a": ["b"]}]));
    let exposed = &proxy["Expose"]["Paths"][0];
    assert_eq!(json!([exposed["ListenerPort"], exposed["LocalPathPort"], exposed["Path"]]), json!([20400, 8080, "/"]));
}

#[test]
#[ignore = "needs the lab: make test"]
fn each_envoy_of_a_multi_port_pod_is_told_its_own_proxy_and_node() {
    let consul = Consul::start();
    let rig = Rig::new("two-envoys", &consul);
    rig.namespace.create(&service("twin-admin", "twin"));
    let pod = rig.deploy(
        &envoy("twin").annotated("connect-service", "twin,twin-admin").annotated("connect-service-port", "80,81"),
    );
    if !consul_is_at_least(1, 14) {
        let Output { code, printed: log } =
            output(rig.container(&pod, 0).env("MOORLINE_CONFLICT_GRACE_SECONDS", "1"), "");
        assert_eq!(code, 1);
        assert_has(
            &log,
            &["error[consul-mismatch]: consul-dataplane needs Consul 1.14", "moorline.dev/sidecar: moorline"],
        );
    }
    // Without this variable connect-init does not ask whether Consul suits the sidecar.
    run(rig.container(&pod, 0).env_remove("MOORLINE_SIDECAR"));
    for (index, name) in [(1, "twin"), (2, "twin-admin")] {
        let container = &pod["spec"]["initContainers"][index];
        let listed = &consul.instances(&format!("{name}-sidecar-proxy"))[0];
        let file = format!("proxyid-{name}");
        assert_has(&assert_defined(container), &[&format!("/{file} "), &format!("-- --base-id {}", index - 1)]);
        assert_eq!(listed["Service"]["ID"], std::fs::read_to_string(rig.pod_directory(&pod).join(file)).unwrap());
        let variables: Vec<_> = variables_of(&pod, index).collect();
        let mut node = variables.iter().find(|(name, _)| *name == "DP_SERVICE_NODE_NAME").unwrap().1.to_owned();
        // The kubelet expands references to other variables.
        for (name, value) in variables {
            node = node.replace(&format!("$({name})"), value);
        }
        assert_eq!(listed["Node"]["Node"], node);
    }
}
