//! Calls into the namespace that moves, out of it and within it, counted across the pods that a rollout replaces.

use std::collections::BTreeMap;

use moorline_tests::*;
use serde_json::{Value, json};

/// An app that keeps calling `target`.
struct Load {
    namespace: &'static str,
    name: &'static str,
    target: &'static str,
}

const LOADS: [Load; 3] = [
    Load { namespace: "lobby", name: "guest", target: "api.shop:80" },
    Load { namespace: "shop", name: "web", target: "api:80" },
    Load { namespace: "shop", name: "clerk-out", target: "desk.lobby:80" },
];

pub struct Traffic {
    cluster: Cluster,
    /// `kubectl logs --follow` for each pod that has called, by its name.
    logs: BTreeMap<String, Process>,
}

pub fn account(name: &str) -> Value {
    json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}})
}

/// consul-k8s adds no delay before an app's SIGTERM, so without this hook its own rollouts lose requests.
pub fn app(name: &str) -> App {
    let hook = json!({"preStop": {"exec": {"command": ["sleep", "5"]}}});
    App::new(name).probed().with_spec("serviceAccountName", name.into()).with_container("lifecycle", hook)
}

fn intentions(destination: &str, sources: &[&str]) -> Value {
    let sources: Value = sources.iter().map(|name| json!({"name": name, "action": "allow"})).collect();
    json!({"apiVersion": "consul.hashicorp.com/v1alpha1", "kind": "ServiceIntentions", "metadata": {"name": destination},
        "spec": {"destination": {"name": destination}, "sources": sources}})
}

impl Traffic {
    /// All of its pods are consul-k8s's.
    pub fn start(cluster: &Cluster) -> Self {
        let shop = cluster.namespace("shop");
        let lobby = cluster.namespace("lobby");
        soon("their webhook injects", || {
            shop.admit(&App::new("probe").pod("probe")).is_ok_and(|pod| pod["spec"]["initContainers"].is_array())
        });
        let api = app("api");
        let desk = app("desk");
        shop.apply(&[account("api"), api.service(), api.deployment(3), intentions("api", &["web", "guest"])]);
        lobby.apply(&[account("desk"), desk.service(), desk.deployment(2), intentions("desk", &["clerk-out", "api"])]);
        shop.await_ready("api", 3);
        lobby.await_ready("desk", 2);

        for Load { namespace, name, target } in LOADS {
            // consul-k8s starts an app beside its sidecar, so the count begins with the first answer.
            let load = format!(
                "until timeout 2 wget -qO /dev/null http://{target}; do sleep 0.2; done; exec lab-app load {target}"
            );
            let caller = App::new(name).with_spec("serviceAccountName", name.into()).running(&["sh", "-c", &load]);
            cluster.namespace(namespace).apply(&[account(name), caller.service(), caller.deployment(1)]);
        }
        let mut this = Self { cluster: cluster.clone(), logs: BTreeMap::new() };
        this.follow_new_pods();
        this
    }

    pub fn follow_new_pods(&mut self) {
        for Load { namespace, name, .. } in LOADS {
            let namespace = self.cluster.namespace(namespace);
            let pod = namespace.await_load(name);
            let follow = || Process::start(&mut namespace.kubectl(&["logs", "--follow", &pod, "-c", name]));
            self.logs.entry(pod.clone()).or_insert_with(follow).await_log("flowing");
        }
    }

    /// No intention lets `clerk-out` call `api`.
    pub fn assert_the_deny_holds(&self) {
        let shop = self.cluster.namespace("shop");
        let fetch = |app: &str, url: &str| {
            let pod = shop.await_ready(app, 1).remove(0);
            output(&mut shop.kubectl(&["exec", &pod, "-c", app, "--", "timeout", "5", "wget", "-qO-", url]), "").code
                == 0
        };
        assert!(fetch("web", "http://api"));
        assert!(!fetch("clerk-out", "http://api"));
    }

    /// `pods` is how many have called.
    pub fn assert_lossless(&self, pods: usize) {
        for Load { namespace, name, .. } in LOADS {
            let namespace = self.cluster.namespace(namespace);
            let pod = namespace.await_ready(name, 1).remove(0);
            run(&mut namespace.kubectl(&["exec", &pod, "-c", name, "--", "touch", "/tmp/stop"]));
            self.logs[&pod].await_log("failed=");
        }
        assert_eq!(self.logs.len(), pods);
        for (pod, follower) in &self.logs {
            let log = follower.log();
            let summary = log.lines().find(|line| line.starts_with("good=")).unwrap_or("it never summed up");
            println!("{pod}: {summary}");
            assert!(summary.ends_with(" failed=0"), "{pod}:\n{log:.3000}");
        }
    }
}
