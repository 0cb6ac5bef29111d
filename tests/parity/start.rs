//! How a pod starts, and how it says why it does not.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{Side, compare};

fn waiting_for_the_database(app: App) -> App {
    let script = "until nc -w 2 database 80 -e true; do echo waiting; sleep 1; done; echo up";
    app.with_spec("initContainers", json!([{"name": "wait", "image": "busybox:lab", "command": ["sh", "-c", script]}]))
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_wait_for_a_port_draws_a_warning_and_holds_before_the_mesh() {
    compare("port-wait", true, |side| {
        let database = side.app("database").outside_the_mesh();
        let careless = waiting_for_the_database(side.app("careless"));
        let printed = side.apply(&[database.service(), careless.deployment(0)]);
        assert_eq!(printed.contains("Warning: [port-wait]"), side.is_meshed, "{printed}");

        let early = waiting_for_the_database(side.app("early")).annotated("moorline.dev/before-mesh", "wait");
        assert!(!side.apply(&[early.pod("early")]).contains("Warning"));
        let has_waited = until("its first try has ended", || {
            side.log("early", "wait")
                .lines()
                .find(|line| matches!(*line, "waiting" | "up"))
                .map(|line| line == "waiting")
        });

        side.start(&[&database]);
        side.await_ready("early", 1);
        has_waited
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_debug_copy_starts_or_says_how() {
    compare("debug", true, |side| {
        // Its name in Consul comes from its Service, which does not select a copy.
        let original = side.app("original").annotated("connect-service", "");
        side.apply(&[original.service()]);
        side.start(&[&original]);
        let debug = |copy: &str, options: &str| {
            let command = "debug original --image=busybox:lab --container=debugger";
            side.cluster.shell(&format!("kubectl -n {} {command} --copy-to={copy} {options} -- sleep 600", side.name))
        };
        let mut options = "";
        if side.is_meshed {
            debug("by-default", "");
            debug("general", "--profile=general");
            options = "--profile=general --keep-init-containers=false";
            assert_has(&side.await_termination_message("general"), &[options]);
            soon("its log says how", || side.log("by-default", "consul-connect-inject-init").contains(options));
        }

        debug("copy", options);
        soon("the copy runs", || side.get("pods/copy")["status"]["phase"] == "Running");
        until("its app answers", || side.exec("copy", "wget -qO- http://127.0.0.1:8080")).contains("hello from")
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn describe_shows_why_a_sidecar_cannot_start() {
    let side = Side::meshed("no-start");
    let cannot_bind =
        side.app("cannot-bind").annotated("connect-service-upstreams", "db:7000:local_bind_address=192.0.2.1");

    // Only its sidecar, and not connect-init, is cut off from Consul.
    let mut cut_off = side.admit(&side.app("cut-off").pod("cut-off")).unwrap();
    let variables = cut_off["spec"]["initContainers"][1]["env"].as_array_mut().unwrap();
    variables.retain(|variable| variable["name"] != "CONSUL_HTTP_ADDR");
    variables.push(json!({"name": "CONSUL_HTTP_ADDR", "value": "http://127.0.0.1:1"}));
    cut_off["metadata"]["managedFields"] = Value::Null;
    side.create(&cut_off);
    side.apply(&[cannot_bind.pod("cannot-bind")]);

    for (pod, reason) in
        [("cannot-bind", "cannot listen on 192.0.2.1:7000"), ("cut-off", "waiting for its certificate from Consul")]
    {
        soon(reason, || run(&mut side.kubectl(&["describe", "pod", pod])).contains(reason));
    }
}
