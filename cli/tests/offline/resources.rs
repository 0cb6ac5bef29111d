//! `moorline check` on custom resources.

use serde_json::Value;

use crate::{deployment, moorline, report, resource, service, with_values};

/// The code and the line of each finding.
fn findings(report: &Value) -> Vec<(&str, u64)> {
    let of_workloads = report["workloads"].as_array().into_iter().flatten().map(|workload| &workload["findings"]);
    let all = of_workloads.chain([&report["findings"]]).filter_map(Value::as_array).flatten();
    all.map(|finding| (finding["code"].as_str().expect("a code"), finding["line"].as_u64().expect("a line"))).collect()
}

fn intentions(destination: &str, sources: &str) -> String {
    let name = destination.replace('*', "all");
    resource("ServiceIntentions", &name, &format!("destination: {{name: '{destination}'}}\n  sources: [{sources}]"))
}

#[test]
fn resources_with_every_field_draw_no_finding() {
    assert_eq!(findings(&report(include_str!("../../../tests/recorded/resources.yaml"))), []);
}

#[test]
fn a_permission_or_a_route_to_a_tcp_service_is_found_on_its_line() {
    let tcp = resource("ServiceDefaults", "db", "protocol: tcp");
    let permission = intentions("db", "{name: web, permissions: [{action: allow, http: {pathPrefix: /}}]}");
    assert_eq!(findings(&report(permission + &tcp)), [("protocol-mismatch", 7)]);

    let router =
        resource("ServiceRouter", "api", "routes:\n  - destination: {service: web}\n  - destination: {service: db}");
    let http = resource("ProxyDefaults", "global", "config: {protocol: http}");
    assert_eq!(findings(&report(router + &tcp + &http)), [("protocol-mismatch", 8)]);
}

#[test]
fn an_upstream_is_judged_in_consuls_order_of_precedence() {
    let web =
        deployment("web", "consul.hashicorp.com/connect-service-upstreams: 'db:5432'") + &service("web", "app: web");
    let is_denied = |values: &str, rules: &[(&str, &str)]| {
        let resources: String = rules.iter().map(|(destination, sources)| intentions(destination, sources)).collect();
        let manifests = web.replace("spec: {containers", "spec: {serviceAccountName: web, containers") + &resources;
        with_values("check", values, &manifests).out.contains("[upstream-denied]")
    };
    assert!(is_denied("", &[("*", "{name: '*', action: deny}")]));
    assert!(is_denied("", &[("db", "{name: '*', action: deny}"), ("*", "{name: web, action: allow}")]));
    assert!(!is_denied("", &[("db", "{name: '*', action: deny}, {name: web, action: allow}")]));
    assert!(!is_denied("", &[("db", "{name: web, peer: partner, action: deny}")]));
    let for_others = [("db", "{name: clerk, action: allow}")];
    assert!(!is_denied("", &for_others));
    assert!(is_denied("consul: {acls: {enabled: true}}", &for_others));
}

#[test]
fn an_upstream_is_judged_where_its_redirect_leads() {
    let web =
        deployment("web", "consul.hashicorp.com/connect-service-upstreams: 'db:5432'") + &service("web", "app: web");
    let redirected = web + &resource("ServiceResolver", "db", "redirect: {service: db2}");
    for (destination, expected) in [("db", 0), ("db2", 1)] {
        let manifests = redirected.clone() + &intentions(destination, "{name: web, action: deny}");
        assert_eq!(findings(&report(manifests)).len(), expected, "{destination}");
    }
}

#[test]
fn a_resource_that_is_written_twice_is_an_error_unless_both_are_alike() {
    let first = intentions("db", "{name: web, action: deny}");
    assert_eq!(findings(&report(first.repeat(2))), []);
    assert_eq!(findings(&report(first + &intentions("db", "{name: clerk, action: allow}"))), [("duplicate-entry", 11)]);
}

#[test]
fn namespaces_are_judged_only_where_moorline_serves_the_resources() {
    let manifests = intentions("db", "{name: web, action: allow}") + &resource("Mesh", "mesh", "{}");
    let tied = "consul: {serviceNamespaces: {db: [billing]}}";
    assert_eq!(with_values("check", tied, &manifests).code, 0);
    let refused = with_values("check", &format!("{tied}\ncustomResources: {{enabled: true}}"), &manifests).out;
    assert!(
        refused.contains("only [billing] may write") && refused.contains("only [moorline, consul] may write"),
        "{refused}"
    );
}

#[test]
fn a_kind_or_a_version_that_the_api_server_would_not_know_is_refused() {
    let defaults = resource("ServiceDefaults", "api", "protocol: http");
    for (wrong, expected) in [
        (defaults.replace("v1alpha1", "v1"), "v1alpha1"),
        (defaults.replace("Defaults", "defaults"), "ServiceDefaults"),
    ] {
        let ran = moorline(&["check", "-"], wrong);
        assert!(ran.code == 2 && ran.err.contains(expected), "{}", ran.err);
    }
}
