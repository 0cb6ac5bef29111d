use moorline_model::{
    annotations::settings,
    config::Config,
    consul::catalog::{ClusterId, MAX_META_PAIRS, MAX_META_VALUE},
    identity::{Candidate, Identity, acl},
    kubernetes::{Condition, Service},
    registration::{mesh, pod_state::DesiredPodState},
};
use serde_json::json;

use crate::{config, judge, pod, service};

/// Annotations, account, Services, and the verdict or else the names.
type Case<'a> = (&'a [(&'a str, &'a str)], &'a str, &'a [&'a str], &'a str);

fn assert_cases(config: &Config, cases: &[Case<'_>]) {
    for (annotations, account, services, expected) in cases {
        let mut pod = pod(annotations);
        pod.spec.service_account_name = (*account).into();
        let assessment = judge(&pod, services, config);
        let found = if assessment.identity.is_empty() {
            assessment.verdict.as_str().into()
        } else {
            assessment.identity.join("+")
        };
        assert_eq!(found, *expected, "{annotations:?} as {account:?} with {services:?}");
    }
}

#[test]
fn strict_never_guesses() {
    assert_cases(
        &Config::default(),
        &[
            (&[], "", &["a"], "a"),
            (&[], "", &["a-peers"], "a-peers"),
            (&[], "", &["a", "b-ignored"], "a"),
            (&[], "a", &[], "no-service"),
            (&[], "", &["a-ignored"], "no-service"),
            (&[], "a", &["a", "a-peers"], "multiple-services"),
            (&[], "", &["consul"], "invalid"),
            (&[("kubernetes-service", "b")], "", &["a", "b"], "b"),
            (&[("kubernetes-service", "b-ignored")], "", &["a", "b-ignored"], "no-service"),
            (&[("kubernetes-service", "c"), ("connect-service", "x")], "", &["a"], "no-service"),
            (&[("connect-service", " x\n")], "", &[], "x"),
            (&[("connect-service", "x")], "", &["a", "b"], "x"),
            (&[("connect-service", "a, b")], "", &["a", "b", "c"], "a+b"),
            (&[("connect-service", "a,b")], "", &["a"], "no-service"),
            (&[("connect-service", "a,b"), ("connect-service-port", "80")], "", &["a", "b"], "invalid"),
            (&[("connect-service", "a,A")], "", &["a"], "invalid"),
            (&[("connect-service", "a/../b")], "", &[], "invalid"),
            (&[("connect-service", "api-sidecar-proxy")], "", &[], "invalid"),
            (&[("connect-service-upstreams", "db:7000")], "", &["a"], "invalid"),
            (&[("connect-service-upstreams", "db:7000:local_bind_address=127.0.0.1")], "", &["a"], "invalid"),
            (&[("connect-service-upstreams", "db:api"), ("connect-service-port", "api")], "", &["a"], "invalid"),
        ],
    );
}

#[test]
fn auto_takes_the_obvious_choice() {
    assert_cases(
        &config(json!({"connectInject": {"identity": "auto"}})),
        &[
            (&[], "b-peers", &["a", "b-peers"], "b-peers"),
            (&[], "", &["a", "a-peers"], "a"),
            (&[], "", &["a", "b", "c-peers"], "multiple-services"),
            (&[], "worker", &[], "worker"),
            (&[], "", &[], "no-service"),
            (&[("moorline.dev/identity", "strict")], "", &["a", "a-peers"], "multiple-services"),
        ],
    );
}

#[test]
fn under_acls_the_account_decides() {
    let config = config(json!({"consul": {"acls": {"enabled": true}, "serviceNamespaces": {"pay": ["billing"]}}}));
    assert_cases(
        &config,
        &[
            (&[], "b", &["a", "b"], "b"),
            (&[], "c", &["a", "b"], "account-mismatch"),
            (&[], "c", &["a"], "account-mismatch"),
            (&[], "", &["default"], "account-mismatch"),
            (&[], "pay", &["pay"], "account-mismatch"),
            (&[("connect-service", "x")], "c", &[], "account-mismatch"),
            (&[("connect-service", "a,b")], "a", &["a", "b"], "invalid"),
        ],
    );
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
    assert!(finding.fix.ends_with("transparent-proxy-exclude-inbound-ports: \"7000\""), "{finding}");
    assert!(!judge(&pod(&[]), &["orders", "orders-peers"], &Config::default()).findings[0].fix.contains("exclude"));
}

#[test]
fn a_finding_about_hundreds_of_services_fits_consuls_meta_and_a_termination_message() {
    let pod = pod(&[]);
    let config = Config::default();
    for count in [13, 300] {
        let services: Vec<Service> = (0..count).map(|index| service(&format!("{index:x>56}-public"))).collect();
        let settings = settings::read(&pod, None, &config).0;
        let selecting = Vec::from_iter(&services);
        let candidate = Candidate { pod: &pod, settings: &settings, selecting: &selecting, config: &config };
        let finding = candidate.resolve().unwrap_err();
        let instance =
            mesh::blocked(candidate.pod, &candidate.counting(), &finding, &ClusterId::parse("c").unwrap()).instance;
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
    let running = |annotations, stored: &str| {
        let mut pod = pod(annotations);
        pod.status.conditions.push(Condition::new("moorline.dev/identity", true, "Chosen", stored.into()));
        pod
    };
    let config = Config::default();
    let dropped = judge(&running(&[], r#"[{"name":"a-ignored","service":"a-ignored"}]"#), &["a-ignored", "b"], &config);
    assert_eq!((dropped.verdict.as_str(), dropped.findings[0].code.as_str()), ("no-service", "service-ignored"));

    let mut early = running(&[("connect-service", "a")], r#"[{"name":"a"}]"#);
    early.spec.init_containers =
        serde_json::from_value(json!([{"name": "consul-connect-inject-init"}, {"name": "moorline-sidecar"}])).unwrap();
    let placement = mesh::Placement { cluster: &ClusterId::parse("c").unwrap(), node: None };
    let standing =
        DesiredPodState::of(&early, Identity::recorded(&early).as_ref(), None, &[&service("a")], placement, &config);
    assert_eq!(standing.finding.unwrap().code.as_str(), "no-port");
    assert_eq!(standing.entries[1].check.output, "Pod \"shop/orders-0\" started without a port");
}
