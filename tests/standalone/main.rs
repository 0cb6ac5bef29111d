//! Moorline with nothing of consul-k8s's: its own CNI plugin and its own custom resources, on real nodes. The plugin is the
//! whole node's, so this is one story.

#![allow(clippy::unwrap_used)]

mod node;
mod protocol;

use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use moorline_tests::{resources::intentions, *};
use serde_json::{Value, json};

const CHECK: &str = "moorline-check-redirect";

fn values(stands_alone: bool) -> Value {
    // Small requests, so that the two cores of a small machine have room for every pod.
    let small = json!({"resources": {"requests": {"cpu": "1m"}}});
    let cni = json!({"enabled": stands_alone, "provider": "moorline",
        "cniBinDir": node::folder("cni-bin"), "cniNetDir": node::folder("cni")});
    json!({"consul": {"address": "http://consul.default.svc:8500"}, "customResources": {"enabled": stands_alone},
        "connectInject": {"cni": cni, "initContainer": small, "sidecarProxy": small}})
}

/// An app that passes Pod Security `restricted`, and stops at once.
fn app(name: &str) -> App {
    let of_pod = json!({"runAsNonRoot": true, "runAsUser": 1000, "seccompProfile": {"type": "RuntimeDefault"}});
    App::worker(name)
        .with_spec("securityContext", of_pod)
        .with_spec("terminationGracePeriodSeconds", 1.into())
        .with_container(
            "securityContext",
            json!({"allowPrivilegeEscalation": false, "capabilities": {"drop": ["ALL"]}}),
        )
}

struct Story {
    cluster: Cluster,
    consul: Consul,
    /// It enforces Pod Security `restricted`.
    shop: Namespace,
}

impl Story {
    fn daemon_set_log(&self) -> String {
        self.cluster.shell("kubectl -n moorline logs -l app.kubernetes.io/component=cni --tail=-1")
    }

    fn urls_of(&self, namespace: &Namespace, pod: &str) -> [String; 2] {
        let addresses = namespace.get(&format!("pods/{pod}"))["status"]["podIPs"].take();
        [format!("http://{}:8080", text(&addresses[0]["ip"])), format!("http://[{}]:8080", text(&addresses[1]["ip"]))]
    }

    /// `web` is the caller.
    #[track_caller]
    fn assert_only_the_mesh_reaches(&self, namespace: &Namespace, pod: &str) {
        for url in self.urls_of(namespace, pod) {
            assert_has(&self.shop.await_answer("web", &url), &[&format!("hello from {pod}")]);
            assert_eq!(http_get(&url), None);
        }
    }

    /// Without the DaemonSet's pods, and with the DaemonSet, as when their image cannot be pulled.
    fn set_daemon_set_away(&self, is_away: bool) {
        let selector = if is_away { json!("nowhere") } else { Value::Null };
        let patch = json!({"spec": {"template": {"spec": {"nodeSelector": {"lab/place": selector}}}}});
        self.cluster.send("PATCH", "/apis/apps/v1/namespaces/moorline/daemonsets/moorline-cni", &patch).unwrap();
        if is_away {
            self.cluster
                .shell("kubectl -n moorline wait --for=delete pod -l app.kubernetes.io/component=cni --timeout=1m");
        }
    }

    fn restricted_pods_get_connect_inits_rules(&self) {
        let with_everything = |name: &str| {
            app(name)
                .annotated("moorline.dev/caller-address", "keep")
                .annotated("transparent-proxy-exclude-outbound-ports", "25")
        };
        let api = with_everything("api");
        self.shop.apply(&[api.service()]);

        // As a chart without the plugin would inject it.
        let plain_values = tempfile::NamedTempFile::new().unwrap();
        fs::write(&plain_values, values(false).to_string()).unwrap();
        let mut inject = binary("moorline");
        inject.args(["inject", "-", "--values"]).arg(plain_values.path());
        let injected = output(&mut inject, &with_everything("own-rules").pod("own-rules").to_string()).printed;
        let default = self.cluster.namespace("default");
        default.create(&serde_saphyr::from_str(&injected).unwrap());

        self.shop.start(&[&api, &app("web")]);
        default.await_ready("own-rules", 1);
        assert_has(&node::rules_of("api"), &["redirect to :8600", "notrack", "caller-address"]);
        assert_eq!(node::rules_of("api"), node::rules_of("own-rules"));
        assert!(!self.daemon_set_log().contains("had missed"), "{}", self.daemon_set_log());
        self.assert_only_the_mesh_reaches(&self.shop, "api");
        assert_has(&self.shop.await_answer("web", "http://api.service.consul:8080"), &["hello from api"]);
        default.remove("pods/own-rules");
    }

    fn a_resource_decides_who_may_call(&self) {
        self.shop.apply(&[intentions("api", &[("*", "deny")])]);
        run(&mut self.shop.kubectl(&["wait", "--for=condition=Synced", "serviceintentions/api"]));
        soon("the deny holds", || self.shop.fetch("web", "http://api").is_none());
        self.shop.apply(&[intentions("api", &[("*", "deny"), ("web", "allow")])]);
        self.shop.await_answer("web", "http://api");
    }

    fn beside_their_plugin_and_with_openshifts_ids(&self) {
        let range = json!({"name": "ranged", "annotations": {"openshift.io/sa.scc.uid-range": "1000680000/10000"}});
        self.cluster.send("POST", "/api/v1/namespaces", &json!({"metadata": range})).unwrap();
        let ranged = self.cluster.namespace("ranged");
        let switch = node::folder("cni-bin/plays-in-ranged");
        fs::write(&switch, "1.9").unwrap();
        let clerk = app("clerk").annotated("moorline.dev/depends-on", "api");
        ranged.start(&[&clerk]);

        let pod = ranged.get("pods/clerk");
        let users: Value = items(&pod["spec"]["initContainers"])
            .iter()
            .map(|one| one["securityContext"]["runAsUser"].clone())
            .collect();
        assert_eq!(users, json!([1000689999, 1000689997, 1000689998, 1000689997]));
        self.assert_only_the_mesh_reaches(&ranged, "clerk");
        assert_has(&ranged.await_answer("clerk", &self.urls_of(&self.shop, "web")[0]), &["hello from web"]);
        ranged.remove("pods/clerk");
        fs::remove_file(switch).unwrap();
    }

    fn an_edit_of_the_annotation_does_not_change_a_pods_rules(&self) {
        let before = node::rules_of("api");
        let open = r#"moorline.dev/cni-rules={"inboundPorts":["1:65535"]}"#;
        run(&mut self.shop.kubectl(&["annotate", "--overwrite", "pod/api", open]));
        node::pull_the_plug_on("api");
        soon("the pod is repaired", || self.daemon_set_log().contains("shop/api"));
        assert_eq!(node::rules_of("api"), before);
    }

    fn an_upgrade_leaves_no_gap(&self) {
        let is_done = AtomicBool::new(false);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                soon("the rollout ends", || {
                    assert!(node::names_the_plugin() && node::plugin().exists());
                    is_done.load(Relaxed)
                })
            });
            self.cluster
                .shell("kubectl -n moorline rollout restart daemonset && kubectl -n moorline rollout status daemonset");
            is_done.store(true, Relaxed);
        });
    }

    fn pods_start_with_the_daemon_set_and_the_api_server_away(&self) {
        self.set_daemon_set_away(true);
        assert!(node::names_the_plugin());
        self.shop.start(&[&app("outsider").outside_the_mesh(), &app("insider")]);

        let before = node::containers_of("outsider");
        run(lab().args(["kill", "kube-apiserver"]));
        node::pull_the_plug_on("outsider");
        soon("the pod has a new sandbox", || node::containers_of("outsider").iter().any(|id| !before.contains(id)));
        run(lab().args(["revive", "kube-apiserver"]));
        soon("the webhook answers", || self.shop.admit(&app("probe").pod("probe")).is_ok());
    }

    /// The DaemonSet is away, and `original` is the node's configuration from before it came.
    fn meshed_pods_wait_for_their_rules_and_are_repaired(&self, original: &str) {
        fs::write(node::configuration(), original).unwrap();
        run(lab().arg("add-node").arg(repository().join("target/image/moorline.tar")));
        node::pull_the_plug_on("insider");
        let once = app("once").with_spec("restartPolicy", "Never".into());
        let newcomer = app("newcomer").with_spec("nodeName", "second".into());
        self.shop.apply(&[once.pod("once"), newcomer.pod("newcomer")]);
        self.shop.start(&[&app("bystander").outside_the_mesh()]);

        let held = ["insider", "once", "newcomer"];
        let uids = held.map(|pod| self.shop.get(&format!("pods/{pod}"))["metadata"]["uid"].take());
        for pod in held {
            let events = format!("events?fieldSelector=reason%3DNoRedirectRules,involvedObject.name%3D{pod}");
            soon(&format!("an Event says why {pod} waits"), || !items(&self.shop.get(&events)["items"]).is_empty());
            assert_has(&self.shop.log(pod, CHECK), &["waits for its redirect rules"]);
            assert_eq!(http_get(&self.urls_of(&self.shop, pod)[0]), None);
        }
        let explained = output(binary("moorline").args(["explain", "-n", "shop", "once"]), "").printed;
        assert_has(&explained, &["BROKEN redirect", "waits for its redirect rules"]);

        self.set_daemon_set_away(false);
        for (pod, uid) in held.into_iter().zip(uids) {
            self.shop.await_ready(pod, 1);
            assert_eq!(self.shop.get(&format!("pods/{pod}"))["metadata"]["uid"], uid);
            self.assert_only_the_mesh_reaches(&self.shop, pod);
        }
        assert_has(&self.shop.await_answer("once", "http://web.service.consul:8080"), &["hello from web"]);
        // A runtime that hands over no annotations would have found this.
        let uid = self.shop.get("pods/once")["metadata"]["uid"].take();
        assert_has(&fs::read_to_string(node::folder("cni/moorline-cni").join(text(&uid))).unwrap(), &["10.10.0.1"]);

        fs::remove_file(node::plugin()).unwrap();
        fs::write(node::configuration(), original).unwrap();
        soon("the plugin is back", || node::names_the_plugin() && node::plugin().exists());
    }

    fn intention_count(&self) -> usize {
        items(&self.consul.get("connect/intentions")).len()
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn moorline_stands_alone() {
    let cluster = Cluster::lab();
    let files_before = node::files();
    let original = fs::read_to_string(node::configuration()).unwrap();
    cluster.install(&values(true));
    let shop = cluster.namespace("shop");
    cluster.shell("kubectl label namespace shop pod-security.kubernetes.io/enforce=restricted");
    soon("the plugin is installed", node::names_the_plugin);
    let story = Story { cluster, shop, consul: Consul::at("http://127.0.0.1:8500", "") };

    let started = std::time::Instant::now();
    let passed = |step: &str| println!("{step}: after {} s", started.elapsed().as_secs());
    story.restricted_pods_get_connect_inits_rules();
    story.a_resource_decides_who_may_call();
    story.beside_their_plugin_and_with_openshifts_ids();
    story.an_edit_of_the_annotation_does_not_change_a_pods_rules();
    passed("pods and resources");
    story.an_upgrade_leaves_no_gap();
    story.pods_start_with_the_daemon_set_and_the_api_server_away();
    passed("upgrade and outage");
    story.meshed_pods_wait_for_their_rules_and_are_repaired(&original);
    passed("repair");

    story.cluster.shell("helm uninstall moorline -n moorline");
    soon("the node is as it was", || {
        // The configuration goes first, so in this order a missing binary cannot be seen beside an old configuration.
        assert!(node::plugin().exists() || !node::names_the_plugin());
        node::files() == files_before
    });
    story.shop.start(&[&app("afterwards").outside_the_mesh()]);
    assert_eq!(story.shop.resource("serviceintentions/api")["metadata"]["finalizers"], Value::Null);
    story.shop.delete("serviceintentions/api");
    assert_eq!(story.intention_count(), 2);

    // A later release does not take that deletion for its own business, and neither does a rollback remove anything.
    story.cluster.install(&values(false));
    story.cluster.install(&values(true));
    story.shop.apply(&[intentions("db", &[("*", "deny")])]);
    story.shop.await_reason("serviceintentions/db", "Synced");
    soon("the plugin is installed", node::names_the_plugin);
    story.cluster.shell("helm rollback moorline -n moorline --wait");
    soon("the node is as it was", || node::files() == files_before);
    story.shop.delete("namespace shop");
    assert_eq!(story.intention_count(), 3);
    passed("uninstall and rollback");
}
