//! From a pod's creation to Ready, on the lab's node.

use std::time::{Duration, Instant};

use moorline_tests::*;
use serde_json::json;

use crate::report::{Target, record};

const ROUNDS: usize = 11;
const GATE: &str = "example.com/gate";

pub fn measure() {
    let cluster = Cluster::lab();
    cluster.install(&json!({"consul": {"address": "http://consul.default.svc:8500"}}));
    let namespace = cluster.namespace("ready");
    let app = App::new("app");
    namespace.create(&app.service());
    let idle = json!([{"name": "init", "image": "busybox:lab", "command": ["true"]},
        {"name": "sidecar", "image": "busybox:lab", "command": ["lab-app", "serve", "9000"], "restartPolicy": "Always"}]);
    let idle = app.clone().outside_the_mesh().with_spec("initContainers", idle);
    let apps = [
        app.clone(),
        app.clone().annotated("moorline.dev/readiness-gate", "false"),
        idle.clone(),
        idle.with_spec("readinessGates", json!([{"conditionType": GATE}])),
    ];
    let mut seconds = [const { Vec::new() }; 4];
    for round in 0..ROUNDS {
        for (index, app) in apps.iter().enumerate() {
            // The kubelet looks at its containers once a second, so each round starts at another point of that.
            std::thread::sleep(Duration::from_secs(1) + Duration::from_secs(1) * round as u32 / ROUNDS as u32);
            let name = format!("pod-{round}-{index}");
            let started = Instant::now();
            if namespace.create(&app.pod(&name))["spec"]["readinessGates"][0]["conditionType"] == GATE {
                // Like ours, this gate opens only once the app is ready.
                let path = format!("pods/{name}");
                soon("the app is ready", || condition(&namespace.get(&path), "ContainersReady")["status"] == "True");
                let open = json!({"status": {"conditions": [{"type": GATE, "status": "True"}]}});
                namespace.patch(&format!("{path}/status"), &open);
            }
            namespace.await_ready("app", 1);
            seconds[index].push(started.elapsed().as_secs_f64());
            namespace.send("DELETE", &format!("pods/{name}"), &json!({"gracePeriodSeconds": 1})).unwrap();
            soon("the pod is gone", || namespace.pods("app").is_empty());
        }
    }
    let [gated, ungated, idle, idle_gated] = &seconds;
    record("Create to Ready, s", gated, "An idle init container and sidecar", idle, Target::AtMost(1.15));
    record(
        "The same, beside the least that a gate costs, s",
        gated,
        "That idle pod with a gate patched at once",
        idle_gated,
        Target::None,
    );
    record(
        "Create to Ready without the gate, s",
        ungated,
        "An idle init container and sidecar",
        idle,
        Target::AtMost(1.15),
    );
}
