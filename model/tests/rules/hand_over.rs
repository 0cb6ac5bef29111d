//! The steps of the two endings of a move from consul-k8s.

use moorline_model::{
    checks::preflight::{
        Component,
        hand_over::{self, Facts, Progress},
    },
    kubernetes::{Meta, Namespace, selector::Selector},
    resources::{Kind, Resource},
};
use serde_json::{Value, json};

use crate::{config, pod};

fn injector(flag: &str) -> Component {
    let containers = json!([{"command": ["consul-k8s-control-plane", "inject-connect", flag]}]);
    Component::read(&json!({"spec": {"template": {"spec": {"containers": containers}}}}), "inject-connect")
        .expect("theirs")
}

fn definition(annotations: Value) -> [Value; 1] {
    [json!({"metadata": {"labels": {"app": "consul"}, "annotations": annotations}})]
}

fn next(facts: &Facts<'_>, values: &Value) -> String {
    match hand_over::progress(facts, &config(values.clone())) {
        Progress::Next(finding) => finding.to_string(),
        other => format!("{other:?}"),
    }
}

#[track_caller]
fn assert_next(facts: &Facts<'_>, values: &Value, words: &str) {
    let next = next(facts, values);
    assert!(next.contains(words), "{next}");
}

#[test]
fn the_injector_is_to_be_switched_off_only_after_every_other_step() {
    let injector = injector("-enable-peering=false");
    let (unkept, kept) = (definition(json!({})), definition(json!({"helm.sh/resource-policy": "keep"})));
    let their_pods = [pod(&[])];
    let (off, on) = (json!({}), json!({"customResources": {"enabled": true}}));

    let mut facts =
        Facts { injector: Some(&injector), definitions: &unkept, injected_pods: &their_pods, ..Facts::default() };
    assert_next(&facts, &off, "still have its pods, as in docs/migrating.md: shop");
    assert_next(&facts, &on, "error[hand-over-unsafe]");
    facts.injected_pods = &[];
    assert_next(&facts, &json!({"connectInject": {"cni": {"enabled": true}}}), "provider=moorline");
    assert_next(&facts, &off, "kubectl annotate crd");
    facts.definitions = &kept;
    assert_next(&facts, &off, "customResources.enabled=true");
    assert_next(&facts, &on, "can be switched off now");
    let misspelt = [Resource::read(Kind::Mesh, Meta::default(), &json!({"spec": {"tsl": {}}}))];
    facts.resources = &misspelt;
    assert_next(&facts, &on, "mend the resources");
    let of_argo_cd = definition(json!({"helm.sh/resource-policy": "keep", "argocd.argoproj.io/tracking-id": "consul"}));
    assert_next(&Facts { definitions: &of_argo_cd, ..Facts::default() }, &on, "sync-options=Prune=false");
    facts.injector = None;
    assert_next(&facts, &off, "no controller writes");
    assert_next(&facts, &on, "Alone");
}

#[test]
fn consul_k8s_stays_for_a_gateway_for_peering_or_for_a_registration() {
    let (plain, peering) = (injector(""), injector("-enable-peering=true"));
    let annotations = json!({"consul.hashicorp.com/gateway-kind": "mesh-gateway"});
    let gateways = [
        json!({"metadata": {"namespace": "consul", "name": "mesh"}, "spec": {"template": {"metadata": {"annotations": annotations}}}}),
    ];
    for (mut facts, need) in [
        (Facts { injector: Some(&plain), deployments: &gateways, ..Facts::default() }, "the gateway consul/mesh"),
        (Facts { injector: Some(&peering), ..Facts::default() }, "cluster peering"),
        (
            Facts { injector: Some(&plain), kinds_in_use: vec!["Registration"], ..Facts::default() },
            "Registration resources",
        ),
    ] {
        assert_eq!(next(&facts, &json!({})), format!("Stays({need:?})"));
        assert_next(&facts, &json!({"customResources": {"enabled": true}}), "customResources.enabled=false");
        let (selectors, namespaces) = ([Selector::default()], [Namespace::default()]);
        (facts.selectors, facts.namespaces) = (&selectors, &namespaces);
        assert_next(&facts, &json!({}), "have it inject nothing");
    }
}
