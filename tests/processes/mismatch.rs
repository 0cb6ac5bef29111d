//! A port, a right or a version that is wrong gives one message, from the controller and from connect-init.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use moorline_tests::*;
use serde_json::{Value, json};

/// Runs the pod's connect-init, which must fail, and gives its termination message.
#[track_caller]
fn fail_to_start(rig: &Rig, pod: &Value, variables: &[(&str, &str)]) -> String {
    let mut init = rig.container(pod, 0);
    init.env("MOORLINE_CONFLICT_GRACE_SECONDS", "1").envs(variables.iter().copied());
    let Output { code, printed: log } = output(&mut init, "");
    let message = rig.termination_message(pod);
    assert_eq!(code, 1, "{log}");
    assert_eq!(log.matches(message.lines().next().unwrap_or("no message")).count(), 1, "{log}");
    message
}

/// An installation whose controller has this token.
fn with_token(name: &str, consul: &Consul, token: &str, values: Value) -> Rig {
    let mut rig = Rig::in_cluster(&Cluster::lab(), name, &consul.url, values);
    rig.variables.push(("CONSUL_HTTP_TOKEN".into(), token.into()));
    rig.server = None;
    rig.start();
    rig
}

/// A proxy that answers every request under `path` with `status`, and leaves the rest to Consul.
fn front_that_fails(consul: &Consul, path: &'static str, status: u16) -> Front {
    Front::answering(consul, free_port(), move |asked| {
        if !asked.target.starts_with(path) {
            return None;
        }
        Some(http::Response::builder().status(status).body(b"not through this proxy".to_vec()).unwrap())
    })
}

fn sidecar_behind(consul: &Consul, front: &Front) -> Sidecar {
    Sidecar::spawn(consul, "web", json!({}), |command| {
        command.env("CONSUL_HTTP_ADDR", &front.url);
    })
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_wrong_grpc_port_is_named_with_the_one_that_the_servers_have() {
    let consul = Consul::start();
    let recording = Recording::of("1.16.1");
    let Body::Json(servers) = &recording.0["servers"].body else { panic!("the recorded servers are no JSON") };
    let fix = format!("set the chart value consul.grpcPort={}", text(&servers[0]["ServiceMeta"]["grpc_port"]));
    let front = Front::answering(&consul, free_port(), move |asked| {
        (asked.target == "/v1/catalog/service/consul").then(|| recording.reply("servers"))
    });
    let values = json!({"consul": {"grpcPort": free_port()}});
    let rig = Rig::in_cluster(&Cluster::lab(), "wrong-port", &front.url, values);

    rig.server().process.await_log(&fix);
    let pod = rig.deploy(&App::new("api"));
    assert_has(&fail_to_start(&rig, &pod, &[]), &["error[consul-mismatch]", "does not answer without TLS", &fix]);
    assert_eq!(rig.server().process.log().matches("[consul-mismatch]").count(), 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_token_without_a_right_is_told_which_and_the_mend_is_noticed() {
    let consul = Consul::start_with_acls();
    let rules = r#"node_prefix "" { policy = "write" } service_prefix "moorline-" { policy = "write" }"#;
    let policy = consul.put("acl/policy", &json!({"Name": "own", "Rules": rules}));
    let token = consul.put("acl/token", &json!({"Policies": [{"ID": policy["ID"]}]}));
    let rig = with_token("wrong-right", &consul, text(&token["SecretID"]), json!({}));
    rig.server().process.await_log(r#"lacks these rules: service_prefix "" { policy = "write" }; fix: add them"#);

    let rules = r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#;
    consul.put(&format!("acl/policy/{}", text(&policy["ID"])), &json!({"Name": "own", "Rules": rules}));
    rig.server().process.await_log("injected pods get no token; fix: set the chart value consul.acls.enabled=true");
    assert!(!rig.server().process.log().contains("suits this installation"));

    // The pod's own token sees its entries, and is not its service's.
    let pod = rig.deploy(&App::new("api"));
    let reader = consul.token_with(r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }"#);
    let message = fail_to_start(&rig, &pod, &[("CONSUL_HTTP_TOKEN", &reader)]);
    assert_has(&message, &["error[consul-mismatch]", "consul.acls.enabled=true"]);

    // This is the anonymous token, which a pod without one of its own uses.
    consul.put("acl/token/00000000-0000-0000-0000-000000000002", &json!({"Policies": [{"ID": policy["ID"]}]}));
    rig.server().process.await_log("suits this installation");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_controller_with_a_token_of_its_own_sees_that_pods_could_not_log_in() {
    let values = json!({"consul": {"acls": {"enabled": true, "authMethod": "absent"}}});
    let open = Consul::start();
    let closed = Consul::start_with_acls();
    let without_acls = with_token("no-acls", &open, ROOT_TOKEN, values.clone());
    without_acls.server().process.await_log("set the chart value consul.acls.enabled=false");
    let without_method = with_token("no-method", &closed, ROOT_TOKEN, values);
    without_method.server().process.await_log(r#"Consul has no auth method "absent""#);
}

#[test]
#[ignore = "needs the lab: make test"]
fn writes_that_are_all_forbidden_are_logged_once() {
    let consul = Consul::start_with_acls();
    let front = Front::start(&consul, free_port());
    let reader = consul.token_with(r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }"#);
    let rig = with_token("read-only", &Consul::at(&front.url, ""), &reader, json!({}));
    for name in ["one", "two", "three"] {
        rig.schedule(&App::worker(name), name);
    }
    soon("many writes have been tried", || front.count("/catalog/register") >= 10);
    assert_eq!(rig.server().process.log().matches("Consul rejected a write").count(), 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_path_that_fails_alone_is_named() {
    let consul = Consul::start();
    let rig = Rig::new("one-path", &consul);
    let pod = rig.deploy(&App::new("api"));

    let no_roots = front_that_fails(&consul, "/v1/connect/ca/roots", 503);
    let variables = [("CONSUL_HTTP_ADDR", no_roots.url.as_str()), ("MOORLINE_TIMEOUT_SECONDS", "5")];
    assert_has(&fail_to_start(&rig, &pod, &variables), &["error[consul-unreachable]", "not through this proxy"]);

    let no_servers = front_that_fails(&consul, "/v1/catalog/service/consul", 503);
    sidecar_behind(&consul, &no_servers).process.await_log("cannot learn the version of Consul's servers");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_starts_behind_a_proxy_that_hides_the_list_of_servers() {
    let consul = Consul::start();
    let rig = Rig::new("filtered", &consul);
    let pod = rig.deploy(&App::new("api"));

    let filtered = front_that_fails(&consul, "/v1/catalog/service/consul", 403);
    let Output { code, printed: log } = output(rig.container(&pod, 0).env("CONSUL_HTTP_ADDR", &filtered.url), "");
    assert_eq!(code, 0, "{log}");
    assert_has(&log, &["the servers' version is a guess"]);
    sidecar_behind(&consul, &filtered).process.await_log("listeners are up");
}

#[test]
#[ignore = "needs the lab: make test"]
fn acls_on_one_side_only_are_named() {
    let open = Consul::start();
    let closed = Consul::start_with_acls();
    let rig = Rig::new("acls-unset", &closed);
    let fix = "set the chart values consul.acls.enabled=true";
    rig.server().process.await_log(fix);
    let pod = rig.schedule(&App::worker("api"), "api-0");
    assert_has(&fail_to_start(&rig, &pod, &[]), &["error[consul-mismatch]", fix]);

    let login = [
        ("CONSUL_HTTP_ADDR", open.url.as_str()),
        ("CONSUL_LOGIN_AUTH_METHOD", "moorline"),
        ("CONSUL_LOGIN_BEARER_TOKEN_FILE", &rig.values_file()),
    ];
    assert_has(&fail_to_start(&rig, &pod, &login), &["error[consul-mismatch]", "consul.acls.enabled=false"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_registration_that_consul_rejects_is_explained_to_its_pod_until_it_is_taken() {
    let consul = Consul::start();
    let recording = Recording::of("1.16.1");
    let may_write_the_mesh = Arc::new(AtomicBool::new(false));
    let is_allowed = may_write_the_mesh.clone();
    // Consul 2 refuses raw Envoy settings for want of the right for which 1.16 refuses a virtual IP.
    let front = Front::answering(&consul, free_port(), move |asked| {
        let is_refused = asked.body.contains("envoy_tracing_json") && !is_allowed.load(Relaxed);
        is_refused.then(|| recording.reply("assign-denied"))
    });
    let rig = Rig::in_cluster(&Cluster::lab(), "raw-envoy", &front.url, json!({}));
    let app = App::worker("traced")
        .annotated("moorline.dev/sidecar", "dataplane")
        .annotated("proxy-config-map", r#"{"envoy_tracing_json": "{}"}"#);
    let pod = rig.schedule(&app, "traced-0");

    let fix = "consul.acls.meshWrite=true";
    assert_has(&rig.namespace.await_event("NotRegistered"), &["mesh:write", fix]);
    // An empty variable leaves out the check of Consul's version, which the lab's own would fail.
    assert_has(&fail_to_start(&rig, &pod, &[("MOORLINE_SIDECAR", "")]), &["error[not-registered]", fix]);

    may_write_the_mesh.store(true, Relaxed);
    consul.await_health("traced", &["critical"; 2]);
    consul.await_health("moorline-blocked", &[]);
}
