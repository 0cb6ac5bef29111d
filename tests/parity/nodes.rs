//! Calls across two nodes, and the loss of one.

use moorline_tests::*;
use serde_json::json;

use crate::{CLUSTER, Side};

fn on(node: &str, app: &App) -> App {
    app.clone().with_spec("nodeName", node.into())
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
            side.await_answers(caller, "http://ferry", &["far", "near"]);
            side.await_answers(caller, "http://ferry-here", &[on_its_node]);
            let addresses = side.get(&format!("pods/{on_the_other}"))["status"]["podIPs"].take();
            for host in [text(&addresses[0]["ip"]), &format!("[{}]", text(&addresses[1]["ip"]))] {
                side.await_answers(caller, &format!("http://{host}:8080"), &[on_the_other]);
            }
        }
    }

    run(lab().arg("lose-node"));
    let consul = Consul::at("http://127.0.0.1:8500", "");
    soon("Consul has the lost pod as critical", || consul.health("ferry").contains(&"critical".into()));
    for side in &sides {
        side.await_answers("quay", "http://ferry", &["near"]);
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
