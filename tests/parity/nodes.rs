//! Calls across two nodes, and the loss of one.

use std::collections::BTreeSet;

use moorline_tests::*;
use serde_json::json;

use crate::{CLUSTER, Side};

fn on(node: &str, app: &App) -> App {
    app.clone().with_spec("nodeName", node.into())
}

/// The pods that answer twenty calls, with an empty name for a call that fails.
fn who_answers(side: &Side, caller: &str, url: &str) -> BTreeSet<String> {
    let calls = format!("for i in $(seq 20); do timeout 2 wget -qO- {url} 2>/dev/null || {{ echo; break; }}; done");
    let printed = side.exec(caller, &calls).unwrap_or_default();
    printed.lines().map(|line| line.split(' ').nth(2).unwrap_or_default().to_owned()).collect()
}

#[track_caller]
fn await_answers(side: &Side, caller: &str, url: &str, pods: &[&str]) {
    soon(&format!("in {}, {url} leads {caller} to {pods:?}", side.name), || {
        who_answers(side, caller, url).iter().eq(pods)
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn calls_cross_nodes_and_leave_a_node_that_is_lost() {
    let sides = [Side::plain("nodes"), Side::meshed("nodes")];
    run(lab().arg("add-node").arg(repository().join("target/image/moorline.tar")));
    for side in &sides {
        let ferry = side.app("ferry");
        let mut local_only = service("ferry-here", "ferry");
        local_only["metadata"]["labels"][key("service-ignore")] = "true".into();
        local_only["spec"]["internalTrafficPolicy"] = "Local".into();
        side.apply(&[ferry.service(), local_only, on("node", &ferry).pod("near"), on("second", &ferry).pod("far")]);
        side.start(&[&on("node", &side.app("quay")), &on("second", &side.app("island"))]);
        side.await_ready("ferry", 2);
    }

    for side in &sides {
        for (caller, on_its_node, on_the_other) in [("quay", "near", "far"), ("island", "far", "near")] {
            await_answers(side, caller, "http://ferry", &["far", "near"]);
            await_answers(side, caller, "http://ferry-here", &[on_its_node]);
            let addresses = side.get(&format!("pods/{on_the_other}"))["status"]["podIPs"].take();
            for host in [text(&addresses[0]["ip"]), &format!("[{}]", text(&addresses[1]["ip"]))] {
                await_answers(side, caller, &format!("http://{host}:8080"), &[on_the_other]);
            }
        }
    }

    run(lab().arg("lose-node"));
    let consul = Consul::at("http://127.0.0.1:8500", "");
    soon("Consul has the lost pod as critical", || consul.health("ferry").contains(&"critical".into()));
    for side in &sides {
        await_answers(side, "quay", "http://ferry", &["near"]);
    }

    // A cloud's controller deletes the Node, and Kubernetes then its pods.
    CLUSTER.send("DELETE", "/api/v1/nodes/second", &json!({})).unwrap();
    for side in &sides {
        for pod in ["far", "island"] {
            let _ = side.send("DELETE", &format!("pods/{pod}"), &json!({"gracePeriodSeconds": 0}));
        }
    }
    consul.await_health("ferry", &["passing"; 2]);
    soon("its node has left Consul", || !consul.get("catalog/nodes").to_string().contains("second-moorline"));
}
