//! Settings that would break or bypass the proxy.

use moorline_model::{
    annotations::consul_cni,
    config::Config,
    contract::{injected_pod::WAIT_UID, redirect::Redirect},
    finding::Verdict,
    kubernetes::{Pod, Protocol},
};
use serde_json::{Value, json};

use crate::{config, judge, pod};

fn refusal(pod: &Pod) -> String {
    let assessment = judge(pod, &["orders"], &Config::default());
    if assessment.verdict == Verdict::Invalid { assessment.findings[0].message.clone() } else { String::new() }
}

#[test]
fn an_app_may_not_run_under_the_meshs_ids_while_it_is_redirected() {
    for (user, group, is_refused) in [(5995, 0, true), (5996, 0, true), (1, 5996, true), (1, 5995, false)] {
        for (setting, applies) in [("true", true), ("false", false)] {
            let mut pod = pod(&[("transparent-proxy", setting)]);
            pod.spec.security_context.run_as_user = Some(user);
            pod.spec.containers[0].security_context.run_as_group = Some(group);
            assert_eq!(refusal(&pod).contains("would bypass the proxy"), is_refused && applies, "{user}:{group}");
        }
    }
}

#[test]
fn a_bad_exclusion_is_named() {
    for (what, text) in [
        ("inbound-ports", "0"),
        ("inbound-ports", "9:8"),
        ("outbound-ports", "70000"),
        ("outbound-cidrs", "10.0.0.0/33"),
        ("uids", "root"),
    ] {
        let key = format!("transparent-proxy-exclude-{what}");
        assert!(refusal(&pod(&[(&key, text)])).contains(&key), "{text}");
    }
    assert_eq!(refusal(&pod(&[("transparent-proxy-exclude-inbound-ports", "api, 1:1024,\n")])), "");
}

#[test]
fn an_upstream_takes_no_port_that_the_sidecar_listens_on_or_calls() {
    let metrics = [("enable-metrics", "true"), ("enable-metrics-merging", "true"), ("service-metrics-port", "9102")];
    for (port, holder) in
        [(20000, "sidecar"), (15001, "sidecar"), (20400, "sidecar"), (20200, "sidecar"), (7000, "app"), (9102, "app")]
    {
        let upstream = format!("db:{port}");
        let message = refusal(&pod(&[&metrics[..], &[("connect-service-upstreams", &upstream)]].concat()));
        assert!(message.contains(&format!("other than {port}, on which the {holder} listens")), "{message}");
    }
}

#[test]
fn a_pod_that_the_cni_plugin_has_passed_over_does_not_start() {
    for (status, is_refused) in [("enabled", true), ("waiting", true), ("complete", false)] {
        let mut pod = pod(&[("redirect-traffic-config", "{}"), ("transparent-proxy-status", status)]);
        pod.spec.init_containers =
            serde_json::from_str(r#"[{"name": "consul-connect-inject-init"}, {"name": "moorline-sidecar"}]"#).unwrap();
        // Our own containers have no probes, so this port is the app's.
        pod.spec.containers[0].ports[1].container_port = 20402;
        assert_eq!(refusal(&pod).contains("CNI plugin has not redirected"), is_refused);
        assert_eq!(refusal(&pod).is_empty(), !is_refused);
    }
}

#[test]
fn an_app_may_not_take_the_dns_port_while_the_sidecar_answers_there() {
    for (protocol, dns, is_refused) in
        [(Protocol::Udp, "true", true), (Protocol::Udp, "false", false), (Protocol::Tcp, "true", false)]
    {
        let mut pod = pod(&[("consul-dns", dns)]);
        let port = &mut pod.spec.containers[0].ports[1];
        port.container_port = 8600;
        port.protocol = protocol;
        assert_eq!(refusal(&pod).contains("port 8600"), is_refused, "{protocol:?} {dns}");
    }
}

#[test]
fn envoy_is_refused_a_limit_that_it_would_ignore_until_the_printed_fix_is_made() {
    let values = serde_json::json!({"sidecar": "dataplane", "transparentProxy": {"meshDestinationsOnly": true}});
    let config = config(serde_json::json!({"connectInject": values}));
    let judged = |annotations| judge(&pod(annotations), &["orders"], &config);
    assert!(judged(&[]).findings[0].fix.ends_with("moorline.dev/mesh-destinations-only: \"false\""));
    assert_eq!(judged(&[("moorline.dev/mesh-destinations-only", "false")]).verdict, Verdict::Ok);
    assert_eq!(judged(&[("transparent-proxy", "false")]).verdict, Verdict::Ok);
}

#[test]
fn the_plugins_rules_are_tested_with_a_user_an_address_and_a_port_that_the_pod_does_not_exclude() {
    let excluding = |exclusions: Value| serde_json::from_value::<Redirect>(exclusions).unwrap();
    let address_of = |redirect: &Redirect, pod_address: &str| {
        redirect.address_to_test(pod_address.parse().unwrap()).map(|address| address.to_string())
    };

    let nothing = Redirect::default();
    assert_eq!(nothing.user_to_test_as(), Some(WAIT_UID));
    assert_eq!(address_of(&nothing, "10.4.0.7").unwrap(), "10.4.0.7:1");

    let much = excluding(json!({"users": ["1:7000", "7001"], "outboundPorts": ["1:52"],
        "outboundNetworks": ["10.0.0.0/8", "fd00::/8"]}));
    assert_eq!(much.user_to_test_as(), Some(7002));
    assert_eq!(address_of(&much, "10.4.0.7").unwrap(), "127.0.0.2:54");
    assert_eq!(address_of(&much, "fd00::7"), None);

    for everything in [json!({"users": ["0:4294967295"]}), json!({"outboundPorts": ["1:65535"]})] {
        assert_eq!(address_of(&excluding(everything), "10.4.0.7"), None);
    }
}

#[test]
fn labels_alone_do_not_make_a_pod_the_plugins_installer() {
    let mut pod = pod(&[]);
    pod.metadata.labels.extend(consul_cni::INSTALLER_LABELS.map(|(key, value)| (key.into(), value.into())));
    assert!(!consul_cni::is_installer(&pod));

    pod.spec.containers[0].security_context.privileged = Some(true);
    assert!(consul_cni::is_installer(&pod));
}

#[test]
fn the_chart_can_forbid_permissive_pods() {
    let verdict = |mode: &str, is_allowed: bool| {
        let values = json!({"connectInject": {"allowPermissiveMutualTLS": is_allowed}});
        judge(&pod(&[("moorline.dev/mutual-tls", mode)]), &["orders"], &config(values)).verdict
    };
    assert_eq!(verdict("permissive", true), Verdict::Ok);
    assert_eq!(verdict("permissive", false), Verdict::Invalid);
    assert_eq!(verdict("strict", false), Verdict::Ok);
}
