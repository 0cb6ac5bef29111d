use moorline_tests::*;
use serde_json::json;

#[test]
#[ignore = "needs the lab: make test"]
fn each_way_of_not_starting_has_its_own_message() {
    let consul = Consul::start();
    let rig = Rig::new("stuck", &consul);
    let app = App::new("till");
    let pod = rig.schedule(&app, "till-0");
    let give_up = |variables: &[(&str, &str)]| {
        let mut init = rig.container(&pod, 0);
        init.env("MOORLINE_TIMEOUT_SECONDS", "2")
            .env("MOORLINE_CONFLICT_GRACE_SECONDS", "0")
            .envs(variables.iter().copied());
        let (code, log) = output(&mut init, "");
        let words = rig.last_words(&pod);
        assert_eq!(code, 1, "{log}");
        assert_has(&log, &words.lines().collect::<Vec<_>>());
        assert_has(&words, &["fix: ", "kubectl -n stuck delete pod till-0"]);
        words
    };
    rig.await_gate("till-0", "NoService");
    soon("the verdict is in Consul", || consul.health("moorline-blocked") == ["critical"]);
    assert_has(&give_up(&[]), &["error[no-service]", "no Kubernetes Service selects stuck/till-0"]);
    assert_has(
        &give_up(&[("CONSUL_HTTP_ADDR", "http://127.0.0.1:1")]),
        &["error[consul-unreachable]", "http://127.0.0.1:1", "refused"],
    );
    assert_has(&give_up(&[("POD_UID", "an-earlier-pod-of-that-name")]), &["error[not-registered]", "controller"]);

    rig.namespace.create(&app.service());
    consul.await_health("till", &["critical"; 2]);
    assert_has(&give_up(&[("POD_IP", "127.9.9.9")]), &["error[not-registered]"]);
    let foreign = json!({"ID": "x", "Service": "till-admin", "Meta": {"pod-uid": pod["metadata"]["uid"],
        "managed-by": "a-script"}});
    consul.put(
        "catalog/register",
        &json!({"Node": consul.instances("till")[0]["Node"]["Node"], "SkipNodeUpdate": true, "Service": foreign}),
    );
    assert_has(&give_up(&[]), &["multiple Consul services registered for this pod", "till-admin", "a-script"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn it_waits_for_a_late_service_runs_again_and_ends_on_sigterm() {
    let consul = Consul::start();
    let rig = Rig::new("late", &consul);
    let app = App::new("late");
    let pod = rig.schedule(&app, "late-0");
    let [mut patient, mut stopped] = [(); 2].map(|()| Process::start(&mut rig.container(&pod, 0)));
    for init in [&patient, &stopped] {
        init.await_log("error[no-service]");
    }
    stopped.signal("TERM");
    within(2, "connect-init ends", || stopped.exit_code() == Some(1));
    rig.namespace.create(&app.service());
    assert_eq!(patient.await_exit(), 0);
    // The second of several servers answers, and the files of the first run are in the way.
    run(rig.container(&pod, 0).env("CONSUL_HTTP_ADDR", format!("http://127.0.0.1:1,{}", rig.consul_url)));
}
