//! What the chart renders, and which values it refuses.

use moorline_tests::*;

fn render(arguments: &[&str]) -> Output {
    let mut helm = Cluster::lab().command("helm");
    output(helm.args(["template", "moorline", "./helm"]).args(arguments), "")
}

#[test]
#[ignore = "needs the lab: make test"]
fn the_migration_guides_values_with_cert_manager_ask_for_no_right_that_is_not_used() {
    let rendered = render(&[
        "-f",
        "examples/migration/moorline-values.yaml",
        "--set=webhook.tls.certManager.issuerRef.name=own,purgeOnUninstall=true",
    ]);
    assert_eq!(rendered.code, 0, "{}", rendered.printed);
    assert_has(
        &rendered.printed,
        &["kind: Certificate", r#"resourceNames: ["moorline-tls"], verbs: [get, list, watch]"#, "post-delete"],
    );
    for unused in ["resources: [secrets], verbs: [create]", "reviewer, namespace"] {
        assert!(!rendered.printed.contains(unused), "{unused}");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_list_of_namespaces_that_is_null_has_its_default() {
    let rendered = render(&["--set=connectInject.k8sAllowNamespaces=null,connectInject.k8sDenyNamespaces=null"]);
    assert_eq!(rendered.code, 0, "{}", rendered.printed);
    assert_has(&rendered.printed, &["kube-public"]);
    assert!(!rendered.printed.contains("in null"), "{}", rendered.printed);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_value_of_consul_k8ss_chart_that_would_have_no_effect_is_refused() {
    for value in [
        "global.domain=mesh",
        "global.tls.enabled=true",
        "syncCatalog.ingress.enabled=true",
        "syncCatalog.consulWriteInterval=5s",
        "connectInject.apiGateway.x=1",
    ] {
        assert_eq!(render(&["--set", value]).code, 1, "{value}");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn ports_that_would_clash_are_refused() {
    assert_has(&render(&["--set=webhook.port=10250"]).printed, &["--port=10250", "containerPort: 10250"]);
    for clash in ["webhook.port=8080", "webhook.statusPort=8444", "webhook.port=10250,webhook.hostNetwork=true"] {
        assert_eq!(render(&["--set", clash]).code, 1, "{clash}");
    }
}
