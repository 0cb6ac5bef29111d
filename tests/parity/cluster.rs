//! What else a real cluster may hold.

use moorline_tests::*;
use serde_json::json;

use crate::{CLUSTER, Side};

#[test]
#[ignore = "needs the lab: make test"]
fn a_second_release_is_refused_unless_it_has_a_cluster_id_of_its_own() {
    let install = |values: &str| {
        let mut helm = CLUSTER.command("helm");
        output(helm.args(["install", "second", "./helm", "-n", "default", "--dry-run=server", "--set", values]), "")
    };
    assert_has(&install("logLevel=info").printed, &["already installed", "moorline-moorline"]);
    assert_eq!(install("clusterId=second").code, 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_upgrade_may_not_take_the_cluster_id_of_another_release() {
    let metadata = json!({"name": "moorline-east", "labels": {"app.kubernetes.io/name": "moorline"},
        "annotations": {"moorline.dev/cluster-id": "east"}});
    let path = "/apis/admissionregistration.k8s.io/v1/mutatingwebhookconfigurations";
    CLUSTER.send("POST", path, &json!({"metadata": metadata})).unwrap();

    let upgrade = |values: &str| {
        let mut helm = CLUSTER.command("helm");
        helm.args(["upgrade", "moorline", "./helm", "-n", "moorline", "--reuse-values", "--dry-run=server"]);
        output(helm.args(["--set", values]), "")
    };
    assert_has(&upgrade("clusterId=east").printed, &["already installed", "moorline-east"]);
    assert_eq!(upgrade("clusterId=west").code, 0);
    CLUSTER.send("DELETE", &format!("{path}/moorline-east"), &json!({})).unwrap();
}

#[test]
#[ignore = "needs the lab: make test"]
fn check_finds_a_cilium_that_hides_cluster_ips() {
    let side = Side::meshed("cilium");
    side.apply(&[side.app("behind-cilium").deployment(0)]);
    let system = side.cluster.namespace("kube-system");
    let set_cilium = |is_only_for_the_host: &str| {
        let data = json!({"kube-proxy-replacement": "true", "bpf-lb-sock-hostns-only": is_only_for_the_host});
        system.apply(&[
            json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cilium-config"}, "data": data}),
        ]);
        run(binary("moorline").args(["check", "--live", "-n", &side.name]).env("CONSUL_HTTP_ADDR", "127.0.0.1:8500"))
    };
    assert_has(&set_cilium("false"), &["warning[socket-load-balancing]"]);
    assert!(!set_cilium("true").contains("socket-load-balancing"));
}
