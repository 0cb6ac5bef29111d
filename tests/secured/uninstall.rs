//! The ways to remove Moorline. This module comes last, because its tests remove the installation.

use moorline_tests::*;
use serde_json::json;

use crate::site;

/// The guide has a selector for consul-k8s's auth method. The rule that tries it goes with our method in the uninstall.
fn assert_consul_takes_the_migration_guides_selector(cluster: &Cluster, consul: &Consul) {
    let selector = cluster.shell(r#"eval "printf %s $(tail -n 1 examples/migration/consul-k8s-values.yaml)""#);
    assert!(selector.ends_with("^moorline-`"), "{selector}");
    let rule = json!({"AuthMethod": "moorline", "BindType": "role", "BindName": "none", "Selector": selector.trim()});
    consul.put("acl/binding-rule", &rule);
}

#[test]
#[ignore = "needs the lab: make test"]
fn helm_uninstall_leaves_no_webhook_and_nothing_of_ours_in_consul() {
    let site = site();
    let webhooks =
        || site.cluster.shell("kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations -o name");
    assert_eq!(webhooks().lines().count(), 2);
    let consul = site.servers.admin();
    assert_consul_takes_the_migration_guides_selector(&site.cluster, &consul);
    let ours = || {
        [
            consul.get("catalog/nodes?node-meta=managed-by:moorline"),
            consul.get("acl/auth-methods"),
            consul.get("acl/roles"),
        ]
    };
    assert!(ours().iter().all(|listed| !items(listed).is_empty()));
    site.cluster.shell("helm uninstall moorline -n moorline --wait");
    assert_eq!(webhooks(), "");
    assert!(ours().iter().all(|listed| items(listed).is_empty()), "{:#?}", ours());
    assert_eq!(items(&consul.get("catalog/nodes")).len(), 3);
    let namespace = site.cluster.namespace("default");
    soon("pods are admitted as they are", || {
        namespace.admit(&App::new("a").pod("a")).is_ok_and(|pod| pod["spec"]["initContainers"].is_null())
    });
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_webhooks_go_with_a_namespace_that_is_deleted() {
    let site = site();
    let kinds = "mutatingwebhookconfigurations,validatingwebhookconfigurations";
    site.cluster.install(&json!({"connectInject": {"replicas": 1}}));
    soon("both have their owner", || {
        site.cluster.shell(&format!("kubectl get {kinds} -o jsonpath='{{..ownerReferences[0].name}}'"))
            == "moorline moorline"
    });

    site.cluster.shell("kubectl delete namespace moorline --wait=false");

    soon("both are gone", || site.cluster.shell(&format!("kubectl get {kinds} -o name")).is_empty());
    let namespace = site.cluster.namespace("default");
    soon("pods are admitted", || namespace.admit(&App::new("a").pod("a")).is_ok());
}
