//! The commands of `docs/migrating.md`, word for word, against the consul-k8s that `LAB_CONSUL_K8S` names. Each test
//! needs a lab of its own.

mod endings;
mod release;
mod traffic;

use moorline_tests::*;
use release::Release;
use serde_json::{Value, json};
use traffic::Traffic;

fn guide() -> String {
    std::fs::read_to_string(repository().join("docs/migrating.md")).expect("the guide")
}

/// The shell blocks of one section of the guide, in their order.
fn commands_of(section: &str) -> Vec<String> {
    let guide = guide();
    let section = guide.split("\n## ").find(|text| text.starts_with(&format!("{section}\n"))).expect("the section");
    let commands: Vec<String> = page::steps(section).into_iter().map(|step| step.commands).collect();
    assert!(!commands.is_empty());
    commands
}

/// Waits for the rollouts, and checks who injected every pod that is left.
fn await_pods_of(shop: &Namespace, injector: &str) {
    run(&mut shop.kubectl(&["rollout", "status", "deployment,statefulset", "--timeout=5m"]));
    soon(&format!("every pod is one of {injector}'s"), || {
        let pods = shop.get("pods");
        items(&pods["items"]).iter().map(|pod| &pod["metadata"]).all(|metadata| {
            metadata["labels"][key("connect-inject-managed-by")] == injector && metadata["deletionTimestamp"].is_null()
        })
    });
}

/// Under ACLs a pod is the service that its account is named after, so two Services are a conflict only otherwise.
fn assert_two_services_are_told_apart(shop: &Namespace) {
    let ledger = App::new("ledger").with_spec("serviceAccountName", "clerk".into());
    shop.apply(&[traffic::account("clerk"), ledger.service(), ledger.headless_service(), ledger.pod("stray")]);
    let message = shop.await_termination_message("stray");
    assert_has(&message, &["ledger-peers", "serviceAccountName: ledger"]);
    shop.remove("pods/stray");

    let fixed = ledger.with_spec("serviceAccountName", "ledger".into());
    shop.apply(&[traffic::account("ledger"), fixed.pod("ledger")]);
    shop.await_ready("ledger", 1);
    shop.cluster.shell("kubectl -n shop delete pod/ledger service/ledger service/ledger-peers");
}

/// Moorline with its own rules, on a node that has the plugin.
fn assert_the_plugin_lets_a_pod_redirect_itself(release: &Release, shop: &Namespace) {
    let set_cni = |is_enabled: bool| {
        release.run(&format!(
            "helm upgrade moorline ./helm -n consul --reuse-values --wait --set connectInject.cni.enabled={is_enabled}"
        ));
        soon("the old replicas have ended", || {
            items(&release.namespace.get("pods?labelSelector=app.kubernetes.io%2Fname%3Dmoorline")["items"]).len() == 2
        });
    };
    set_cni(false);
    let own_rules = traffic::app("api").with_container("readinessProbe", Value::Null);
    let mut pod = own_rules.pod("own-rules");
    pod["metadata"]["labels"]["app"] = "own-rules".into();
    pod["metadata"]["annotations"][key("connect-service")] = "api".into();
    shop.create(&pod);
    shop.await_ready("own-rules", 1);
    assert_eq!(shop.get("events?fieldSelector=reason%3DFailedCreatePodSandBox")["items"], json!([]));

    let url = format!("http://{}:8080", shop.address("own-rules"));
    assert_has(&shop.await_answer(&shop.await_ready("web", 1)[0], &url), &["hello from own-rules"]);
    assert_has(&shop.await_answer("own-rules", "http://desk.lobby"), &["hello from desk"]);
    assert_eq!(http_get(&url), None);
    shop.cluster.shell("kubectl -n shop delete pod own-rules");
    set_cni(true);
}

/// An Envoy pod of ours, which logs in through their auth method and reaches their servers over TLS.
fn assert_envoy_works_with_their_image(shop: &Namespace) {
    let seven = traffic::app("api").annotated("moorline.dev/sidecar", "dataplane");
    let mut pod = seven.annotated("connect-service", "api").pod("seven");
    pod["metadata"]["labels"]["app"] = "seven".into();
    shop.create(&pod);
    shop.await_ready("seven", 1);
    assert_has(&shop.await_answer("seven", "http://desk.lobby"), &["hello from desk"]);
    shop.cluster.shell("kubectl -n shop delete pod seven");
}

fn there_and_back(has_cni_plugin: bool) {
    let cluster = Cluster::lab();
    let release = Release::install(&cluster, has_cni_plugin, json!({}));
    let mut traffic = Traffic::start(&cluster);
    let shop = cluster.namespace("shop");

    for commands in commands_of("There") {
        release.run(&commands);
    }
    await_pods_of(&shop, "moorline");
    traffic.follow_new_pods();
    traffic.assert_the_deny_holds();
    let checked = release.run("moorline check --live -n shop");
    assert_has(&checked, &["still have its pods, as in docs/migrating.md: lobby", "0 errors, 1 warning"]);
    let caller = shop.await_ready("web", 1).remove(0);
    assert_has(&shop.log(&caller, "moorline-sidecar"), &["signed this sidecar's own key"]);
    assert_eq!(shop.get(&format!("pods/{caller}")).to_string().contains("NET_ADMIN"), !has_cni_plugin);

    assert_two_services_are_told_apart(&shop);
    assert_envoy_works_with_their_image(&shop);
    if has_cni_plugin {
        assert_the_plugin_lets_a_pod_redirect_itself(&release, &shop);
    }
    release.assert_no_error_about(&["shop"]);

    for commands in commands_of("And back") {
        release.run(&commands);
    }
    await_pods_of(&shop, "consul-k8s-endpoints-controller");
    traffic.follow_new_pods();
    traffic.assert_the_deny_holds();
    // The pods of `shop` were replaced twice.
    traffic.assert_lossless(7);
}

#[test]
#[ignore = "needs LAB_CONSUL, LAB_CONSUL_K8S and LAB_DATAPLANE: make test"]
fn without_the_cni_plugin() {
    there_and_back(false);
}

#[test]
#[ignore = "needs LAB_CONSUL, LAB_CONSUL_K8S and LAB_DATAPLANE: make test"]
fn with_the_cni_plugin() {
    there_and_back(true);
}
