//! connect-init: how it waits, and what it says when it gives up.

use moorline_tests::*;
use serde_json::{Value, json};

/// Runs the pod's connect-init with short waits and these variables. It must fail, and log its termination message,
/// which this gives.
#[track_caller]
fn fail_to_start(rig: &Rig, pod: &Value, variables: &[(&str, &str)]) -> String {
    let mut init = rig.container(pod, 0);
    init.env("MOORLINE_TIMEOUT_SECONDS", "2").env("MOORLINE_CONFLICT_GRACE_SECONDS", "0");
    init.envs(variables.iter().copied());
    let ended = output(&mut init, "");
    assert_eq!(ended.code, 1, "{}", ended.printed);

    let message = rig.termination_message(pod);
    for line in message.lines() {
        assert_has(&ended.printed, &[line]);
    }
    let delete = format!("kubectl -n {} delete pod {}", rig.namespace.name, text(&pod["metadata"]["name"]));
    assert_has(&message, &["fix: ", &delete]);
    message
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_that_no_service_selects_is_told_so() {
    let consul = Consul::start();
    let rig = Rig::new("stuck", &consul);
    let pod = rig.schedule(&App::new("till"), "till-0");
    rig.await_gate("till-0", "NoService");
    consul.await_health("moorline-blocked", &["critical"]);

    let message = fail_to_start(&rig, &pod, &[]);
    assert_has(&message, &["error[no-service]", "no Kubernetes Service selects stuck/till-0"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_consul_that_cannot_be_reached_is_named_with_the_cause() {
    let consul = Consul::start();
    let rig = Rig::new("cut-off", &consul);
    let pod = rig.schedule(&App::new("till"), "till-0");

    let message = fail_to_start(&rig, &pod, &[("CONSUL_HTTP_ADDR", "http://127.0.0.1:1")]);
    assert_has(&message, &["error[consul-unreachable]", "http://127.0.0.1:1", "refused"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_verdict_on_another_pod_of_the_same_name_does_not_count() {
    let consul = Consul::start();
    let rig = Rig::new("namesake", &consul);
    let pod = rig.schedule(&App::new("till"), "till-0");
    consul.await_health("moorline-blocked", &["critical"]);

    let message = fail_to_start(&rig, &pod, &[("POD_UID", "another-pod-of-that-name")]);
    assert_has(&message, &["error[not-registered]", "controller"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_entry_at_another_address_does_not_count() {
    let consul = Consul::start();
    let rig = Rig::new("moved", &consul);
    let pod = rig.deploy(&App::new("till"));

    let message = fail_to_start(&rig, &pod, &[("POD_IP", "127.9.9.9")]);
    assert_has(&message, &["error[not-registered]"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_second_entry_that_someone_else_wrote_is_a_conflict_and_names_its_writer() {
    let consul = Consul::start();
    let rig = Rig::new("second-entry", &consul);
    let pod = rig.deploy(&App::new("till"));
    let node = &consul.instances("till")[0]["Node"]["Node"];
    let meta = json!({"pod-uid": pod["metadata"]["uid"], "managed-by": "a-script"});
    let foreign = json!({"ID": "x", "Service": "till-admin", "Meta": meta});
    consul.put("catalog/register", &json!({"Node": node, "SkipNodeUpdate": true, "Service": foreign}));

    let message = fail_to_start(&rig, &pod, &[]);
    assert_has(&message, &["multiple Consul services registered for this pod", "till-admin", "a-script"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn it_waits_for_a_service_that_comes_late() {
    let consul = Consul::start();
    let rig = Rig::new("late", &consul);
    let app = App::new("late");
    let pod = rig.schedule(&app, "late-0");
    let mut init = Process::start(&mut rig.container(&pod, 0));
    init.await_log("error[no-service]");

    rig.namespace.create(&app.service());
    assert_eq!(init.await_exit(), 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn sigterm_ends_the_wait() {
    let consul = Consul::start();
    let rig = Rig::new("stopped", &consul);
    let pod = rig.schedule(&App::new("late"), "late-0");
    let mut init = Process::start(&mut rig.container(&pod, 0));
    init.await_log("error[no-service]");

    init.signal("TERM");
    within(2, "connect-init ends", || init.exit_code() == Some(1));
}

#[test]
#[ignore = "needs the lab: make test"]
fn it_runs_again_over_its_own_files_and_passes_over_a_server_that_is_down() {
    let consul = Consul::start();
    let rig = Rig::new("again", &consul);
    let pod = rig.deploy(&App::new("till"));
    run(&mut rig.container(&pod, 0));

    let one_is_down = format!("http://127.0.0.1:1,{}", rig.consul_url);
    run(rig.container(&pod, 0).env("CONSUL_HTTP_ADDR", one_is_down));
}
