//! The hand-over from a consul-k8s whose objects the test writes. The suite `migration` has the real one.

use super::*;

const DEFINITION: &str = "serviceintentions.consul.hashicorp.com";
const DEFINITIONS: &str = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions";

fn their_definition() -> Value {
    let open = json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let schema = json!({"type": "object", "properties": {"spec": open, "status": {"type": "object"}}});
    json!({
        "metadata": {"name": DEFINITION, "labels": {"app": "consul"}, "annotations": {"meta.helm.sh/release-namespace": "mesh"}},
        "spec": {"group": "consul.hashicorp.com", "scope": "Namespaced",
            "names": {"kind": "ServiceIntentions", "plural": "serviceintentions"},
            "versions": [{"name": "v1alpha1", "served": true, "storage": true, "subresources": {"status": {}},
                "schema": {"openAPIV3Schema": schema}}]},
    })
}

fn their_lease() -> Value {
    json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "consul-controller-lock"},
        "spec": {"holderIdentity": "injector", "leaseDurationSeconds": 3600}})
}

fn their_pod() -> Value {
    let mut pod = App::new("injector").outside_the_mesh().pod("injector");
    pod["metadata"]["labels"] = json!({"chart": "consul-helm", "component": "connect-injector"});
    pod
}

/// The intention as consul-k8s would have written it, if it knew servers this old.
fn write_as_theirs(consul: &Consul, destination: &str) {
    let meta = json!({"external-source": "kubernetes", "consul.hashicorp.com/source-datacenter": "dc1"});
    if consul_is_at_least(1, 9) {
        let sources = json!([{"Name": "web", "Action": "deny"}]);
        consul.configure("service-intentions", destination, json!({"Sources": sources, "Meta": meta}));
    } else {
        let body = json!({"SourceName": "web", "DestinationName": destination, "Action": "deny", "Meta": meta});
        consul.send("POST", "connect/intentions", &body).unwrap();
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn ours_waits_for_their_controller_and_then_changes_no_entry() {
    let consul = Consul::start();
    let lab = OtherLab::start("hand-over");
    let cluster = lab.cluster();
    let [mesh, shop] = ["mesh", "shop"].map(|name| cluster.namespace(name));
    cluster.send("POST", DEFINITIONS, &their_definition()).unwrap();
    cluster.shell(&format!("kubectl wait --for=condition=Established crd/{DEFINITION}"));
    for destination in ["api", "db", "old"] {
        let mut theirs = intentions(destination, &[("web", "deny")]);
        theirs["metadata"]["finalizers"] = json!(["finalizers.consul.hashicorp.com"]);
        shop.apply(&[theirs]);
        write_as_theirs(&consul, destination);
    }
    let injector = App::new("injector").outside_the_mesh().running(&["consul-k8s-control-plane", "inject-connect"]);
    mesh.apply(&[their_lease(), injector.deployment(1)]);
    // A tenant's copies must not keep Moorline from writing.
    shop.apply(&[their_lease(), their_pod(), intentions("new", &[("web", "deny")])]);
    let before = snapshot(&consul);

    let rig = Rig::in_cluster(&cluster, "moorline", &consul.url, json!({"customResources": {"enabled": true}}));
    rig.server().process.await_log("consul-k8s's controller still runs, as its Lease mesh/consul-controller-lock");
    let check = || output(&mut rig.moorline(&["check", "--live", "--values", &rig.values_file()]), "");
    let Output { code, printed } = check();
    assert_eq!(code, 1);
    assert_has(&printed, &["error[hand-over-unsafe]", "your intentions"]);
    let annotate = printed.lines().map(str::trim).find(|line| line.starts_with("kubectl annotate crd")).unwrap();
    cluster.shell(annotate);
    let Output { code, printed } = check();
    assert_eq!(code, 0, "{printed}");
    assert_has(&printed, &["can be switched off now"]);
    assert_eq!(items(&cluster.send("GET", DEFINITIONS, &Value::Null).unwrap()["items"]).len(), 1);
    assert_eq!(shop.resource("serviceintentions/new")["status"], Value::Null);
    assert_eq!(snapshot(&consul), before);

    // This one is deleted while no controller runs.
    run(&mut shop.kubectl(&["delete", "--wait=false", "serviceintentions/old"]));
    mesh.delete("lease/consul-controller-lock deployment/injector");
    for name in ["api", "db", "new"] {
        let name = format!("serviceintentions/{name}");
        shop.await_reason(&name, "Synced");
        soon("their finalizer is gone", || shop.resource(&name)["metadata"]["finalizers"].is_null());
    }
    soon("the deletion is made up for", || all_intentions(&consul) == ["web api deny", "web db deny", "web new deny"]);
    let after = snapshot(&consul);
    assert!(before.iter().filter(|stored| stored["DestinationName"] != "old").all(|stored| after.contains(stored)));
    // `consul-k8s uninstall` would delete the resources of these.
    assert_eq!(cluster.shell("kubectl get crd -l app=consul -o name"), "");
    assert!(!check().printed.contains("hand-over"));

    mesh.create(&their_pod());
    rig.server().process.await_log("as its pod mesh/injector shows");
    shop.delete("serviceintentions/db");
    edit_intention(&consul, "web", "api", "allow");
    rig.server().await_metric("moorline_custom_resources{synced=\"true\"} 0");
    assert_eq!(all_intentions(&consul), ["web api allow", "web db deny", "web new deny"]);
    mesh.remove("pods/injector");
    soon("ours goes on", || all_intentions(&consul) == ["web api deny", "web new deny"]);
}
