//! Pods that wait for their start-up dependencies.

use std::time::Instant;

use moorline_tests::*;

use crate::Stage;

/// Applies the example, changed by a script for sed. Gives the restarts of its apps once all are ready.
fn run_chain(stage: &Stage, script: &str, suffix: &str) -> u64 {
    let started = Instant::now();
    stage.cluster.shell(&format!(
        "sed -E 's/busybox:1.37/busybox:lab/; {script}' examples/dependencies.yaml | kubectl apply -f -"
    ));
    let mut total = 0;
    for app in ["stock", "orders", "front"] {
        let name = stage.await_ready(&format!("{app}{suffix}"), 1).remove(0);
        let pod = stage.get(&format!("pods/{name}"));
        total += pod["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap();
    }
    println!("{}: ready after {:.0} s and {total} restarts", stage.name, started.elapsed().as_secs_f32());
    total
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_chain_starts_in_order_with_no_restart() {
    let stage = Stage::new("chain");
    assert_eq!(run_chain(&stage, "", ""), 0);
    let front = stage.await_ready("front", 1).remove(0);
    assert_has(&stage.log(&front, "moorline-wait"), &["waiting for orders, ", "not ready: ", "orders is ready, after"]);
    assert_eq!(stage.consul.instances("front")[0]["Service"]["Meta"]["moorline-depends-on"], "orders");
    let drawn =
        run(binary("moorline").args(["graph", "--live", "-n", "chain"]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"));
    assert_has(&drawn, &["   └─ waits for stock: chain/stock [stock: 1/1 passing]", "  3. chain/front"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_same_chain_without_the_annotation_crash_loops() {
    let stage = Stage::new("chain-bare");
    let without_the_annotation = r"/depends-on/d; s/(chain|front|orders|stock)/\1-bare/g";
    let restarts = run_chain(&stage, without_the_annotation, "-bare");
    assert!(restarts >= 2);
}

/// An app outside the mesh, which waits for one second for what never comes.
fn waiting_in_vain(name: &str) -> App {
    App::new(name)
        .outside_the_mesh()
        .annotated("moorline.dev/depends-on", "never>=2, tcp://127.0.0.1:1")
        .annotated("moorline.dev/depends-on-timeout-seconds", "1")
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_wait_that_times_out_stops_the_pod_and_names_what_is_missing() {
    let stage = Stage::new("strict-wait");
    stage.apply(&[waiting_in_vain("strict").pod("strict")]);

    assert_has(
        &stage.await_termination_message_of("strict", "moorline-wait"),
        &["error[dependency-missing]", "never>=2  not ready: Consul lists no instance", "tcp://127.0.0.1:1  not ready"],
    );
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_pod_may_ask_to_start_when_its_wait_times_out() {
    let stage = Stage::new("lax-wait");
    stage.start(&[&waiting_in_vain("lax").annotated("moorline.dev/depends-on-timeout-action", "start")]);

    assert_has(&stage.log("lax", "moorline-wait"), &["starting anyway", "never>=2"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_connection_that_only_the_pods_own_sidecar_accepts_does_not_end_a_wait() {
    let stage = Stage::new("patience");
    let late = App::new("late");
    let eager =
        App::worker("eager").annotated("moorline.dev/depends-on", "tcp://late:80, http://late/, tcp://10.10.0.1:8500");
    stage.apply(&[late.service(), eager.pod("eager")]);

    let log = || stage.log("eager", "moorline-wait");
    soon("it waits", || log().contains("waiting for tcp://late:80") && log().contains("tcp://10.10.0.1:8500 is ready"));
    assert!(!log().contains("late:80 is ready"));

    stage.start(&[&late]);
    stage.await_ready("eager", 1);
}
