use moorline_tests::*;

use crate::site;

#[test]
#[ignore = "needs the lab: make test"]
fn helm_uninstall_leaves_no_webhook() {
    let site = site();
    let webhooks =
        || site.cluster.shell("kubectl get mutatingwebhookconfigurations,validatingwebhookconfigurations -o name");
    assert_eq!(webhooks().lines().count(), 2);
    site.cluster.shell("helm uninstall moorline -n moorline --wait");
    assert_eq!(webhooks(), "");
    let namespace = site.cluster.namespace("default");
    soon("pods are admitted as they are", || {
        namespace.admit(&App::new("a").pod("a")).is_ok_and(|pod| pod["spec"]["initContainers"].is_null())
    });
}
