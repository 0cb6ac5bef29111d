//! Which Consul service a pod is, by its Services, its annotations and its account.

use moorline_model::{
    annotations::settings,
    config::Config,
    consul::catalog::{ClusterId, MAX_META_PAIRS, MAX_META_VALUE},
    identity::{Candidate, Identity, acl},
    kubernetes::{Condition, Pod, Service},
    registration::{mesh, pod_state::DesiredPodState},
};
use serde_json::json;

use crate::{config, judge, pod, service};

/// The pod's names in Consul, joined with `+`, or else the verdict that stops it.
fn outcome(config: &Config, annotations: &[(&str, &str)], account: &str, services: &[&str]) -> String {
    let mut pod = pod(annotations);
    pod.spec.service_account_name = account.into();
    let assessment = judge(&pod, services, config);
    if assessment.identity.is_empty() { assessment.verdict.as_str().into() } else { assessment.identity.join("+") }
}

/// The [`outcome`] with the chart's defaults and the default account.
fn strict(annotations: &[(&str, &str)], services: &[&str]) -> String {
    outcome(&Config::default(), annotations, "", services)
}

/// A pod whose identity is recorded as `stored`.
fn running(annotations: &[(&str, &str)], stored: &str) -> Pod {
    let mut pod = pod(annotations);
    pod.status.conditions.push(Condition::new("moorline.dev/identity", true, "Chosen", stored.into()));
    pod
}

#[test]
fn a_pod_is_named_after_its_only_service() {
    assert_eq!(strict(&[], &["a"]), "a");
    assert_eq!(strict(&[], &["a-peers"]), "a-peers");
    assert_eq!(strict(&[], &["a", "b-ignored"]), "a");
    assert_eq!(strict(&[], &["a-ignored"]), "no-service");
}

#[test]
fn without_acls_strict_never_guesses_from_the_account() {
    assert_eq!(outcome(&Config::default(), &[], "a", &[]), "no-service");
    assert_eq!(outcome(&Config::default(), &[], "a", &["a", "a-peers"]), "multiple-services");
}

#[test]
fn kubernetes_service_picks_one_of_the_services_that_count() {
    assert_eq!(strict(&[("kubernetes-service", "b")], &["a", "b"]), "b");
    assert_eq!(strict(&[("kubernetes-service", "b-ignored")], &["a", "b-ignored"]), "no-service");
    assert_eq!(strict(&[("kubernetes-service", "c"), ("connect-service", "x")], &["a"]), "no-service");
}

#[test]
fn one_name_in_connect_service_holds_whichever_services_select_the_pod() {
    assert_eq!(strict(&[("connect-service", " x\n")], &[]), "x");
    assert_eq!(strict(&[("connect-service", "x")], &["a", "b"]), "x");
}

#[test]
fn each_name_of_a_multi_port_pod_needs_its_own_service_and_port() {
    assert_eq!(strict(&[("connect-service", "a, b")], &["a", "b", "c"]), "a+b");
    assert_eq!(strict(&[("connect-service", "a,b")], &["a"]), "no-service");
    assert_eq!(strict(&[("connect-service", "a,b"), ("connect-service-port", "80")], &["a", "b"]), "invalid");
}

#[test]
fn a_name_that_is_reserved_repeated_or_unsafe_is_invalid() {
    assert_eq!(strict(&[], &["consul"]), "invalid");
    assert_eq!(strict(&[("connect-service", "api-sidecar-proxy")], &[]), "invalid");
    assert_eq!(strict(&[("connect-service", "a,A")], &["a"]), "invalid");
    assert_eq!(strict(&[("connect-service", "a/../b")], &[]), "invalid");
}

#[test]
fn an_upstream_on_the_apps_own_port_is_invalid() {
    assert_eq!(strict(&[("connect-service-upstreams", "db:7000")], &["a"]), "invalid");
    assert_eq!(strict(&[("connect-service-upstreams", "db:7000:local_bind_address=127.0.0.1")], &["a"]), "invalid");
    assert_eq!(strict(&[("connect-service-upstreams", "db:api"), ("connect-service-port", "api")], &["a"]), "invalid");
}

#[test]
fn auto_takes_the_obvious_choice() {
    let config = config(json!({"connectInject": {"identity": "auto"}}));
    let auto = |account, services| outcome(&config, &[], account, services);
    assert_eq!(auto("b-peers", &["a", "b-peers"]), "b-peers");
    assert_eq!(auto("", &["a", "a-peers"]), "a");
    assert_eq!(auto("", &["a", "b", "c-peers"]), "multiple-services");
    assert_eq!(auto("worker", &[]), "worker");
    assert_eq!(auto("", &[]), "no-service");
    assert_eq!(outcome(&config, &[("moorline.dev/identity", "strict")], "", &["a", "a-peers"]), "multiple-services");
}

/// ACLs are on, and only the namespace `billing` may hold the name `pay`.
fn with_acls() -> Config {
    config(json!({"consul": {"acls": {"enabled": true}, "serviceNamespaces": {"pay": ["billing"]}}}))
}

#[test]
fn under_acls_the_account_decides() {
    let config = with_acls();
    let as_account = |account, services| outcome(&config, &[], account, services);
    assert_eq!(as_account("b", &["a", "b"]), "b");
    assert_eq!(as_account("c", &["a", "b"]), "account-mismatch");
    assert_eq!(as_account("c", &["a"]), "account-mismatch");
    assert_eq!(as_account("", &["default"]), "account-mismatch");
    assert_eq!(as_account("pay", &["pay"]), "account-mismatch");
    assert_eq!(outcome(&config, &[("connect-service", "x")], "c", &[]), "account-mismatch");
    assert_eq!(outcome(&config, &[("connect-service", "a,b")], "a", &["a", "b"]), "invalid");
}

#[test]
fn the_binding_rule_ties_a_name_to_its_namespaces_and_takes_no_text_that_could_widen_it() {
    let config = with_acls();
    let [_, pods] = acl::binding_rules(&config, "moorline", "moorline").unwrap();
    assert!(pods.selector.ends_with(r#"(serviceaccount.name != "pay" or serviceaccount.namespace == "billing")"#));
    assert!(acl::binding_rules(&config, "x\" or true", "moorline").is_err());
}

#[test]
fn the_advice_fits_the_service() {
    let finding = judge(&pod(&[]), &["orders", "orders-public"], &Config::default()).findings.remove(0);
    assert!(
        finding.fix.contains("label service orders-public consul.hashicorp.com/service-ignore=true --overwrite\n"),
        "{finding}"
    );
    assert!(finding.fix.contains("7000 (the app's main port)") && !finding.fix.contains("exclude"), "{finding}");
    assert!(!judge(&pod(&[]), &["orders", "orders-peers"], &Config::default()).findings[0].fix.contains("exclude"));
}

#[test]
fn a_finding_about_hundreds_of_services_fits_consuls_meta_and_a_termination_message() {
    let pod = pod(&[]);
    let config = Config::default();
    for count in [13, 300] {
        let services: Vec<Service> = (0..count).map(|index| service(&format!("{index:x>56}-public"))).collect();
        let settings = settings::read(&pod, None, &config).settings;
        let selecting = Vec::from_iter(&services);
        let candidate = Candidate { pod: &pod, settings: &settings, selecting: &selecting, config: &config };
        let finding = candidate.resolve().unwrap_err();
        let instance =
            mesh::blocked(candidate.pod, &candidate.unignored_services(), &finding, &ClusterId::parse("c").unwrap())
                .instance;
        assert!(
            instance.meta.len() <= MAX_META_PAIRS && instance.meta.values().all(|value| value.len() <= MAX_META_VALUE)
        );
        assert_eq!(mesh::blocking_finding(&instance).unwrap().to_string(), finding.to_string());
        assert!(finding.to_string().len() < 3500);
    }
}

#[test]
fn the_recorded_identity_has_a_stable_format() {
    let mut pod = pod(&[]);
    let stored = r#"[{"name":"orders","service":"orders-svc","port":7000}]"#;
    pod.status.conditions.push(Condition::new("moorline.dev/identity", true, "Chosen", stored.into()));
    assert_eq!(Identity::recorded(&pod).unwrap().to_condition(), pod.status.conditions[0]);
}

#[test]
fn a_running_pod_is_judged_by_the_identity_that_it_has() {
    let config = Config::default();
    let dropped = judge(&running(&[], r#"[{"name":"a-ignored","service":"a-ignored"}]"#), &["a-ignored", "b"], &config);
    assert_eq!(dropped.verdict.as_str(), "no-service");
    assert_eq!(dropped.findings[0].code.as_str(), "service-ignored");
}

#[test]
fn a_pod_that_started_before_it_had_a_port_is_told_so() {
    let config = Config::default();

    let mut early = running(&[("connect-service", "a")], r#"[{"name":"a"}]"#);
    early.spec.init_containers =
        serde_json::from_value(json!([{"name": "consul-connect-inject-init"}, {"name": "moorline-sidecar"}])).unwrap();
    let placement = mesh::Placement { cluster: &ClusterId::parse("c").unwrap(), node: None };
    let desired =
        DesiredPodState::of(&early, Identity::recorded(&early).as_ref(), None, &[&service("a")], placement, &config);
    assert_eq!(desired.finding.unwrap().code.as_str(), "no-port");
    assert_eq!(desired.entries[1].check.output, "Pod \"shop/orders-0\" started without a port");
}
