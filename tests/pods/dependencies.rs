use std::time::Instant;

use moorline_tests::*;
use serde_json::Value;

use crate::Stage;

/// Applies the example, changed by a script for sed. Gives the restarts of its apps once all are ready.
fn run_chain(stage: &Stage, script: &str, suffix: &str) -> u64 {
    let started = Instant::now();
    stage.cluster.shell(&format!(
        "sed -E 's/busybox:1.37/busybox:lab/; {script}' examples/dependencies.yaml | kubectl apply -f -"
    ));
    let restarts = |pod: &Value| pod["status"]["containerStatuses"][0]["restartCount"].as_u64().unwrap();
    let apps = ["stock", "orders", "front"].map(|app| format!("{app}{suffix}"));
    let total = apps.iter().map(|app| restarts(&stage.get(&format!("pods/{}", stage.await_ready(app, 1)[0])))).sum();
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
    assert!(
        run_chain(&Stage::new("chain-bare"), r"/depends-on/d; s/(chain|front|orders|stock)/\1-bare/g", "-bare") >= 2
    );
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_wait_is_bounded_needs_no_mesh_and_is_not_fooled_by_the_sidecar() {
    let stage = Stage::new("patience");
    let late = App::new("late");
    let waits = |app: App, on: &str| app.annotated("moorline.dev/depends-on", on);
    let brief = |name| {
        waits(App::new(name).outside_the_mesh(), "never>=2, tcp://127.0.0.1:1")
            .annotated("moorline.dev/depends-on-timeout-seconds", "1")
    };
    let meshed = waits(App::worker("eager"), "tcp://late:80, http://late/, tcp://10.10.0.1:8500");
    stage.apply(&[late.service(), meshed.pod("eager"), brief("strict").pod("strict")]);
    stage.start(&[&brief("lax").annotated("moorline.dev/depends-on-timeout-action", "start")]);
    assert_has(&stage.log("lax", "moorline-wait"), &["starting anyway", "never>=2"]);
    let missing =
        ["error[dependency-missing]", "never>=2  not ready: Consul lists no instance", "tcp://127.0.0.1:1  not ready"];
    assert_has(&stage.await_last_words_of("strict", "moorline-wait"), &missing);

    let log = || stage.log("eager", "moorline-wait");
    soon("it waits", || log().contains("waiting for tcp://late:80") && log().contains("tcp://10.10.0.1:8500 is ready"));
    assert!(!log().contains("late:80 is ready"));
    stage.start(&[&late]);
    stage.await_ready("eager", 1);
}
