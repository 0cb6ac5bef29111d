//! A port, a right or a version that is wrong gives one message, from the controller and from connect-init.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use moorline_tests::*;
use serde_json::{Value, json};

/// Runs the pod's connect-init, which must fail, and gives its termination message.
#[track_caller]
fn last_words(rig: &Rig, pod: &Value, variables: &[(&str, &str)]) -> String {
    let mut init = rig.container(pod, 0);
    init.env("MOORLINE_CONFLICT_GRACE_SECONDS", "1").envs(variables.iter().copied());
    let (code, log) = output(&mut init, "");
    let words = rig.last_words(pod);
    assert_eq!(code, 1, "{log}");
    assert_eq!(log.matches(words.lines().next().unwrap_or("no message")).count(), 1, "{log}");
    words
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_wrong_grpc_port_is_named_with_the_one_that_the_servers_have() {
    let (consul, recording) = (Consul::start(), Recording::of("1.16.1"));
    let Body::Json(servers) = &recording.0["servers"].body else { panic!("the recorded servers are no JSON") };
    let fix = format!("set the chart value consul.grpcPort={}", text(&servers[0]["ServiceMeta"]["grpc_port"]));
    let front = Front::answering(&consul, free_port(), move |asked| {
        (asked.target == "/v1/catalog/service/consul").then(|| recording.reply("servers"))
    });
    let values = json!({"consul": {"grpcPort": free_port()}});
    let rig = Rig::in_cluster(&Cluster::lab(), "wrong-port", &front.url, values);

    rig.server().process.await_log(&fix);
    let pod = rig.deploy(&App::new("api"));
    assert_has(&last_words(&rig, &pod, &[]), &["error[consul-mismatch]", "does not answer without TLS", &fix]);
    assert_eq!(rig.server().process.log().matches("[consul-mismatch]").count(), 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_token_without_a_right_is_told_which_and_the_mend_is_noticed() {
    let consul = Consul::start_with_acls();
    let policy = consul.put("acl/policy", &json!({"Name": "own", "Rules": r#"node_prefix "" { policy = "write" }"#}));
    let token = consul.put("acl/token", &json!({"Policies": [{"ID": policy["ID"]}]}));
    let mut rig = Rig::in_cluster(&Cluster::lab(), "wrong-right", &consul.url, json!({}));
    rig.variables.push(("CONSUL_HTTP_TOKEN".into(), text(&token["SecretID"]).into()));
    rig.server = None;
    rig.start();
    rig.server().process.await_log(r#"lacks these rules: service_prefix "" { policy = "write" }; fix: add them"#);

    let rules = r#"node_prefix "" { policy = "write" } service_prefix "" { policy = "write" }"#;
    consul.put(&format!("acl/policy/{}", text(&policy["ID"])), &json!({"Name": "own", "Rules": rules}));
    rig.server().process.await_log("suits this installation");

    // The pod's own token sees its entries, and is not its service's.
    let pod = rig.deploy(&App::new("api"));
    let reader = consul.token_with(r#"node_prefix "" { policy = "read" } service_prefix "" { policy = "read" }"#);
    let words = last_words(&rig, &pod, &[("CONSUL_HTTP_TOKEN", &reader)]);
    assert_has(&words, &["error[consul-mismatch]", "consul.acls.enabled=true"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn acls_on_one_side_only_are_named() {
    let (open, closed) = (Consul::start(), Consul::start_with_acls());
    let rig = Rig::new("acls-unset", &closed);
    let fix = "set the chart values consul.acls.enabled=true";
    rig.server().process.await_log(fix);
    let pod = rig.schedule(&App::worker("api"), "api-0");
    assert_has(&last_words(&rig, &pod, &[]), &["error[consul-mismatch]", fix]);

    let login = [
        ("CONSUL_HTTP_ADDR", open.url.as_str()),
        ("CONSUL_LOGIN_AUTH_METHOD", "moorline"),
        ("CONSUL_LOGIN_BEARER_TOKEN_FILE", &rig.values_file()),
    ];
    assert_has(&last_words(&rig, &pod, &login), &["error[consul-mismatch]", "consul.acls.enabled=false"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_registration_that_consul_rejects_is_explained_to_its_pod_until_it_is_taken() {
    let (consul, recording) = (Consul::start(), Recording::of("1.16.1"));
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
    assert_has(&last_words(&rig, &pod, &[("MOORLINE_SIDECAR", "")]), &["error[not-registered]", fix]);

    may_write_the_mesh.store(true, Relaxed);
    consul.await_health("traced", &["critical"; 2]);
    consul.await_health("moorline-blocked", &[]);
}
