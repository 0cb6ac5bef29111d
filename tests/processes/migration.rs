//! Beside consul-k8s, whose objects and entries the tests write.

use moorline_tests::*;
use serde_json::{Value, json};

fn example(name: &str) -> Value {
    serde_saphyr::from_str(&std::fs::read_to_string(repository().join("examples/migration").join(name)).unwrap())
        .unwrap()
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_sweep_and_a_purge_leave_what_is_not_ours() {
    let consul = Consul::start();
    consul.put("catalog/register", &their_proxy("purged", "api", "10.9.0.1", 20000));
    let stale = json!({"Service": "stale", "Meta": {"moorline-cluster": "purged"}});
    for (node, cluster, service) in [
        ("gone", "purged", &stale),
        ("purged", "purged", &json!({"Service": "guest"})),
        ("n", "other", &json!({"Service": "far"})),
    ] {
        let node = json!({"Node": format!("{node}-moorline-{cluster}"), "Address": "127.0.0.1", "NodeMeta": {"moorline-cluster": cluster}, "Service": service});
        consul.put("catalog/register", &node);
    }
    let foreign = || {
        let mut entries = Vec::new();
        for name in ["api-sidecar-proxy", "guest", "far"] {
            for instance in consul.instances(name) {
                if instance["Service"]["Meta"]["managed-by"] != "moorline" {
                    entries.push(instance["Service"].clone());
                }
            }
        }
        entries
    };
    let before = foreign();
    assert_eq!(before.len(), 3);
    let values = json!({"connectInject": {"addressBook": true}, "syncCatalog": {"enabled": true, "toK8S": false}});
    let mut rig = Rig::in_cluster(&Cluster::lab(), "purged", &consul.url, values);
    rig.deploy(&App::new("api"));
    soon("the sweep is done", || {
        consul.instances("stale").is_empty() && consul.instances("moorline-addresses").len() == 1
    });
    assert_eq!(foreign(), before);

    let Output { code, printed: refusal } =
        output(&mut rig.moorline(&["purge", "--yes", "--values", &rig.values_file()]), "");
    assert!(code == 2 && refusal.contains("Moorline is installed"), "{refusal}");
    rig.server = None;
    let purge =
        |more: &[&str]| run(rig.moorline(&["purge", "--cluster-id=purged", "--values", &rig.values_file()]).args(more));
    assert_has(&purge(&[]), &["would remove the node k8s-addresses-moorline-purged", "--yes removes these"]);
    assert_eq!(consul.instances("api").len(), 1);
    purge(&["--yes"]);
    assert_eq!(consul.get("catalog/services"), json!({"api-sidecar-proxy": [], "consul": [], "far": [], "guest": []}));
    assert_eq!(foreign(), before);
    assert_eq!(consul.instances("api-sidecar-proxy").len(), 1);
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_preflight_finds_the_overlaps_and_one_label_moves_a_namespace_there_and_back() {
    let consul = Consul::start();
    let selector = example("moorline-values.yaml")["connectInject"]["namespaceSelector"].clone();
    let cluster = Cluster::lab();
    cluster.namespace("moving");
    let label = |label: &str| cluster.shell(&format!("kubectl label namespace moving moorline.dev/injector{label}"));
    label("=moorline");
    let values = json!({"connectInject": {"namespaceSelector": selector}, "syncCatalog": {"enabled": true, "default": false, "toK8S": false}});
    let rig = Rig::in_cluster(&cluster, "moving", &consul.url, values);

    // Nothing listens there, so a pod that is sent to it is refused.
    let hook = json!({"name": "consul-connect-injector.consul.hashicorp.com", "admissionReviewVersions": ["v1"],
        "sideEffects": "None", "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "moving"}},
        "clientConfig": {"url": "https://127.0.0.1:1"}, "objectSelector": {"matchLabels": {"app": "mover"}},
        "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["pods"], "operations": ["CREATE"]}]});
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    cluster.send("POST", path, &json!({"metadata": {"name": "consul-connect-injector"}, "webhooks": [hook]})).unwrap();
    let sync = App::new("consul-sync-catalog").outside_the_mesh().running(&[
        "/bin/sh",
        "-ec",
        "exec consul-k8s-control-plane sync-catalog \\\n -k8s-default-sync=true",
    ]);
    let mover = App::new("mover");
    let worker = App::worker("worker");
    rig.namespace.apply(&[sync.deployment(1), mover.service(), mover.deployment(1), worker.deployment(1)]);
    for name in ["mover", "mover-peers"] {
        consul.put("catalog/register", &their_proxy("moving", name, "10.9.0.1", 20000));
        consul.put("catalog/register", &json!({"Node": "node-virtual", "Address": "10.9.0.1", "SkipNodeUpdate": true, "Service": {"Service": name}}));
    }
    let check = || output(&mut rig.moorline(&["check", "--live", "-n", "moving", "--values", &rig.values_file()]), "");
    let Output { code, printed: found } = check();
    assert_eq!(code, 1);
    assert_has(
        &found,
        &[
            "error[injector-overlap]",
            "both inject in: moving",
            "error[sync-overlap]",
            "added: worker\n",
            "taken away: mover-peers\n",
        ],
    );

    let theirs: Value =
        serde_saphyr::from_str(text(&example("consul-k8s-values.yaml")["connectInject"]["namespaceSelector"])).unwrap();
    let patch = json!({"webhooks": [{"name": hook["name"], "namespaceSelector": theirs}]});
    cluster.send("PATCH", &format!("{path}/consul-connect-injector"), &patch).unwrap();
    cluster.shell("kubectl -n moving scale deployment consul-sync-catalog --replicas=0");
    assert_eq!(check().code, 0);
    soon("the namespace is ours", || {
        rig.namespace.admit(&mover.pod("a")).is_ok_and(|pod| pod["spec"]["initContainers"].is_array())
    });
    let marked = mover.clone().annotated("connect-inject-status", "injected").pod("a");
    assert!(rig.namespace.admit(&marked).unwrap()["spec"]["initContainers"].is_null());
    label("-");
    soon("it is theirs again", || {
        rig.namespace.admit(&mover.pod("a")).is_err_and(|refusal| refusal.contains("consul-connect-injector"))
    });
    assert!(rig.namespace.admit(&worker.pod("a")).unwrap()["spec"]["initContainers"].is_null());
    cluster.send("DELETE", &format!("{path}/consul-connect-injector"), &Value::Null).unwrap();
}
