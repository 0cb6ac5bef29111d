//! `moorline check`: its verdicts, its warnings and its formats.

use std::process::{Command, Stdio};

use serde_json::json;

use crate::{TWO_SERVICES, WEB_AND_API, deployment, moorline, report, service, with_values};

/// The first workload has just this finding, with `part` in its text.
#[track_caller]
fn assert_finds(manifests: &[&str], code: &str, part: &str) {
    let report = report(manifests.concat());
    let mut findings = report["workloads"][0]["findings"].as_array().expect("findings").clone();
    findings.retain(|finding| finding["code"] != "no-service");
    assert!(findings.len() == 1 && findings[0]["code"] == code && findings[0].to_string().contains(part), "{report:#}");
}

#[test]
fn json_gives_a_conflicts_services_and_its_line() {
    let mut workload = report(TWO_SERVICES)["workloads"][0].take();
    let finding = workload["findings"].take()[0].take();
    assert_eq!(
        workload,
        json!({
            "namespace": "books", "kind": "StatefulSet", "name": "ledger", "verdict": "multiple-services",
            "services": ["ledger", "ledger-peers"], "identity": [], "findings": null,
        })
    );
    assert_eq!(
        [&finding["code"], &finding["severity"], &finding["file"], &finding["line"]],
        [&json!("multiple-services"), &json!("error"), &json!("<stdin>"), &json!(23)]
    );
}

#[test]
fn text_quotes_both_selectors_of_a_conflict_and_gives_the_fix() {
    let text = moorline(&["check", "-"], TWO_SERVICES);
    assert!(text.code == 1 && !text.out.contains('\x1b'));
    for part in [
        "--> <stdin>:23:",
        "10 |   selector: {app: ledger}",
        "18 |   selector",
        "kubectl -n books label service ledger-peers",
    ] {
        assert!(text.out.contains(part), "{part} is not in {}", text.out);
    }
}

#[test]
fn the_format_for_github_has_one_line_for_a_finding() {
    let github = moorline(&["check", "-o", "github", "-"], TWO_SERVICES).out;
    let start = "::error file=<stdin>,line=23,title=multiple-services in StatefulSet books/ledger::multiple";
    assert!(github.starts_with(start), "{github}");
    assert_eq!(github.lines().count(), 1);
}

#[test]
fn the_exit_code_tells_good_manifests_from_bad_ones_and_from_none() {
    assert_eq!(moorline(&["check", "-"], WEB_AND_API).code, 0);
    assert_eq!(moorline(&["check", "-"], TWO_SERVICES).code, 1);
    assert_eq!(moorline(&["check"], "").code, 2);
    assert_eq!(moorline(&["check", "no-such-file"], "").code, 2);
}

#[test]
fn values_change_the_verdict() {
    let cases = [
        ("connectInject: {identity: auto, k8sDenyNamespaces: null}", "ok, as ledger"),
        ("consul: {acls: {enabled: true}}", r#"ServiceAccount "default" doesn't match Consul service name "ledger""#),
        ("connectInject: {k8sDenyNamespaces: [books]}", "warning[namespace-excluded]"),
        ("connectInject: {namespaceSelector: 'matchLabels: {mesh: enabled}'}", "not-injected"),
    ];
    for (values, expected) in cases {
        let printed = with_values("check", values, TWO_SERVICES).out;
        assert!(printed.contains(expected), "{values}: {printed}");
    }
}

#[test]
fn a_selector_of_null_takes_in_a_namespace_that_the_default_leaves_out() {
    let in_openebs = TWO_SERVICES.replace("books", "openebs");
    let printed = with_values("check", "connectInject: {namespaceSelector: null}", &in_openebs).out;
    assert!(printed.contains("error[multiple-services]"), "{printed}");
}

#[test]
fn a_value_that_the_chart_lacks_draws_a_note() {
    let misspelt = "{conect: 1, consul: {tls: {caCert: {secretname: a}}}, global: {any: 1}}";
    let notes = with_values("check", misspelt, TWO_SERVICES).err;
    assert_eq!(notes.lines().count(), 2, "{notes}");
    assert!(notes.contains("no value conect,") && notes.contains("consul.tls.caCert.secretname"), "{notes}");

    assert_eq!(with_values("check", include_str!("../../../helm/values.yaml"), TWO_SERVICES).err, "");
}

#[test]
fn a_value_of_the_wrong_type_is_named() {
    let ran = with_values("check", "connectInject: {default: maybe}", TWO_SERVICES);
    assert!(ran.code == 2 && ran.err.contains("connectInject.default"), "{}", ran.err);
}

#[test]
fn labels_that_controllers_add_select_too() {
    let set = deployment("kafka", "")
        .replace("Deployment", "StatefulSet")
        .replace("spec:\n  template", "spec:\n  replicas: 2\n  template");
    let per_pod = [
        ("first", "statefulset.kubernetes.io/pod-name: kafka-0"),
        ("second", "apps.kubernetes.io/pod-index: '1'"),
        ("beyond", "apps.kubernetes.io/pod-index: '2'"),
    ];
    let workload = &report(per_pod.map(|(name, selector)| service(name, selector)).concat() + &set)["workloads"][0];
    assert_eq!([&workload["verdict"], &workload["identity"]], [&json!("ok"), &json!(["first", "second"])]);

    let job = deployment("load", "").replace("apps/v1\nkind: Deployment", "batch/v1\nkind: Job");
    let workload = &report(job + &service("own", "job-name: load"))["workloads"][0];
    assert_eq!([&workload["identity"], &workload["findings"]], [&json!(["own"]), &json!([])]);
}

#[test]
fn a_rollout_may_borrow_its_template_and_a_foreign_job_is_no_workload() {
    let rollout = "---\n{apiVersion: argoproj.io/v1alpha1, kind: Rollout, metadata: {name: r}, spec: {workloadRef: \
     {kind: Deployment, name: a}}}\n";
    let foreign = "---\n{apiVersion: batch.volcano.sh/v1alpha1, kind: Job, metadata: {name: v}, spec: {template: 3}}\n";
    let workloads = &report([rollout, foreign, &deployment("a", ""), &service("a", "app: a")].concat())["workloads"];
    assert_eq!((workloads.as_array().unwrap().len(), &workloads[0]["identity"]), (2, &json!(["a"])));
}

#[test]
fn a_key_that_is_misplaced_misspelt_or_unsupported_is_named() {
    let own = service("a", "app: a");
    let misplaced =
        deployment("a", "").replace("{name: a}", "{name: a, annotations: {consul.hashicorp.com/connect-service: b}}");
    assert_finds(&[&misplaced, &own], "misplaced-key", "spec.template.metadata.annotations");
    assert_finds(
        &[&deployment("a", "consul.hashicorp.com/service-ignore: 'true'"), &own],
        "misplaced-key",
        "only on Services",
    );
    assert_finds(
        &[&deployment("a", "consul.hashicorp.com/connect-servce: b"), &own],
        "unknown-key",
        "consul.hashicorp.com/connect-service\"",
    );
    assert_finds(
        &[&deployment("a", "consul.hashicorp.io/service-tags: b"), &own],
        "unknown-key",
        "consul.hashicorp.com/service-tags",
    );
    assert_finds(
        &[&deployment("a", "consul.hashicorp.com/envoy-extra-args: b, vault.hashicorp.com/role: c"), &own],
        "unsupported-key",
        "envoy-extra-args",
    );

    let marked =
        |mark: &str| own.replace("{name: a}", &format!("{{name: a, labels: {{consul.hashicorp.com/{mark}}}}}"));
    assert_finds(&[&deployment("a", ""), &marked("service-ignore: 'yes'")], "ineffective-ignore", "therefore counts");
    assert_finds(&[&deployment("a", ""), &marked("service-ignored: 'true'")], "unknown-key", "service-ignore\"");
    assert_finds(&[&deployment("a", ""), &marked("service-sync: 'false'")], "misplaced-key", "only as an annotation");
    assert_finds(&[&deployment("a", ""), &marked("transparent-proxy: 'false'")], "misplaced-key", "only on pods");
}

#[test]
fn a_redirected_pod_under_pod_security_is_pointed_to_the_cni_plugin() {
    let namespace = "---\napiVersion: v1\nkind: Namespace\n\
        metadata: {name: default, labels: {pod-security.kubernetes.io/enforce: baseline}}\n";
    assert_finds(
        &[&deployment("a", ""), &service("a", "app: a"), namespace],
        "pod-security",
        "connectInject.cni.enabled",
    );
}

#[test]
fn a_key_that_a_namespace_does_not_pass_on_is_named() {
    let found = |label: &str| {
        let namespace = format!("{{apiVersion: v1, kind: Namespace, metadata: {{name: shop, labels: {{{label}}}}}}}");
        moorline(&["check", "-"], namespace).out
    };
    assert!(found("consul.hashicorp.com/connect-inject: 'true'").contains("warning[misplaced-key]"));
    assert!(found("moorline.dev/identiy: auto").contains("warning[unknown-key]"));
    assert!(!found("moorline.dev/identity: auto, moorline.dev/injector: moorline").contains("warning["));
}

#[test]
fn a_service_that_misses_its_pods_or_selects_the_wrong_ones_is_named() {
    let app = deployment("gallery", "");
    let own = service("gallery", "app: gallery");
    assert_finds(
        &[&app, &service("front", "app: galery")],
        "selector-near-miss",
        "asks for app=galery, and the pod has app=gallery",
    );
    assert_finds(&[&app, &service("front", "app: gallery, tier: web")], "selector-near-miss", "tier");
    assert_finds(&[&app.replace("apps/v1\nkind: Deployment", "batch/v1\nkind: Job"), &own], "job-selected", "gallery");
    assert_finds(&[&app.replace(", ports: [{containerPort: 80}]", ""), &own], "no-port", "connect-service-port");
    assert_finds(
        &[&deployment("gallery", "consul.hashicorp.com/connect-service: gallery"), &own, &service("b", "app: gallery")],
        "surplus-services",
        "label service b ",
    );
    let elsewhere = format!("{app}{own}").replace("metadata: {name", "metadata: {namespace: other, name");
    assert_finds(&[&app, &own, &elsewhere], "shared-name", "namespace other");
}

#[test]
fn network_policies_add_up() {
    let base = deployment("a", "") + &service("a", "app: a");
    let policy = |name: &str, spec: &str| {
        format!(
            "---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: {name}}}, spec: \
             {{{spec}}}}}\n"
        )
    };
    let narrow = policy("narrow", "podSelector: {matchLabels: {app: a}}, ingress: [{ports: [{port: 80}]}]");
    assert_finds(&[&base, &narrow], "network-policy", "- port: 20000");
    let local = policy("local", "policyTypes: [Egress], egress: [{to: [{podSelector: {}}]}]");
    let findings = report(base.clone() + &local)["workloads"][0]["findings"].take();
    let fix = |index: usize| findings[index]["fix"].as_str().unwrap();
    assert!(
        fix(0).starts_with("add to its spec.egress:\n  - ports:\n      - port: 8500\n      - port: 8502\nthat opens")
    );
    assert!(fix(1).starts_with("add to its spec.egress:\n  - ports:\n      - port: 8444\nthat opens"));
    let out = |ports: &str| policy("out", &format!("policyTypes: [Egress], egress: [{{ports: [{ports}]}}]"));
    let needed = "{port: 53}, {port: 443}, {port: 8500}, {port: 8501}, {port: 8502}";
    assert_finds(&[&base, &out("{port: 8500}")], "network-policy", "Consul, TCP port 8502");
    assert_finds(
        &[&base, &out(&format!("{needed}, {{port: 8444}}, {{port: 80}}"))],
        "network-policy",
        "sidecars, TCP port 20000",
    );
    assert_finds(&[&base, &out(&format!("{needed}, {{port: 20000}}"))], "network-policy", "stream, TCP port 8444");
    assert_eq!(report(base.clone() + &out(needed))["workloads"][0]["findings"], json!([]));
    let wide = policy(
        "wide",
        "podSelector: {matchExpressions: [{key: app, operator: Exists}]}, ingress: [{ports: [{port: 19000, endPort: \
         21000}]}]",
    );
    let other = policy("other", "podSelector: {matchLabels: {app: b}}, policyTypes: [Egress]");
    assert_eq!(report([base, narrow, wide, other].concat())["workloads"][0]["findings"], json!([]));
}

#[test]
fn the_fix_for_a_network_policy_admits_the_same_callers_to_the_sidecar() {
    let policy = |rules: &str| {
        format!(
            "---\n{{apiVersion: networking.k8s.io/v1, kind: NetworkPolicy, metadata: {{name: p}}, \
             spec: {{podSelector: {{}}, ingress: [{rules}]}}}}\n"
        )
    };
    let rule = |app: &str, ports: &str| {
        format!("{{from: [{{podSelector: {{matchLabels: {{app: {app}}}}}}}], ports: [{ports}]}},")
    };
    let app = deployment("a", "");
    let accepting = "{name: a, annotations: {moorline.dev/accept: target-port-missing}}";
    let own = service("a", "app: a").replace("{name: a}", accepting) + "  ports: [{port: 80}, {port: 81}]\n";
    let web = rule("web", "{port: 80}");
    let assert_fix = |app: &str, rules: &[&str], part: &str| {
        assert_finds(&[app, &own, &policy(&rules.concat())], "network-policy", part);
    };

    // Port 81 is dialled under its own number, so its callers must not be let in to the main port.
    assert_fix(
        &app,
        &[&web, &rule("grpc", "{port: 81}"), &rule("shop", "{port: 80}")],
        "ingress[0] and spec.ingress[2]:",
    );
    assert_fix(&app, &[&rule("admin", ""), &web], "its spec.ingress[1]:");
    assert_fix(&app.replace(", ports: [{containerPort: 80}]", ""), &[&web], "its spec.ingress[0]:");
    assert_fix(&app, &[], "from anywhere");
    let neighbours = "{from: [{podSelector: {}}]},";
    assert_fix(&app, &[neighbours, &web, &web.replace("podSelector", "namespaceSelector")], "its spec.ingress[2]:");

    let mended = rule("web", "{port: 80}, {port: 20000}, {port: 9090}");
    assert_eq!(report([app.clone(), own.clone(), policy(&mended)].concat())["workloads"][0]["findings"], json!([]));
    let merging = "consul.hashicorp.com/enable-metrics: 'true', consul.hashicorp.com/enable-metrics-merging: 'true', \
                   consul.hashicorp.com/service-metrics-port: '9090'";
    assert_fix(&deployment("a", merging), &[&mended], "metrics, TCP port 20200");

    let two_policies = policy(&web) + &policy(&rule("gateway", "{port: 80}")).replace("name: p", "name: q");
    assert_eq!(report([app, own, two_policies].concat())["workloads"][0]["findings"].as_array().unwrap().len(), 2);
}

#[test]
fn layer_seven_resources_are_not_passed_over() {
    let base = deployment("a", "") + &service("a", "app: a");
    let resource = |kind: &str, spec: &str| {
        format!(
            "---\n{{apiVersion: consul.hashicorp.com/v1alpha1, kind: {kind}, metadata: {{name: a}}, spec: {spec}}}\n"
        )
    };
    let at_layer_four = deployment("a", "moorline.dev/protocol: tcp") + &service("a", "app: a");
    let router = |route: &str| resource("ServiceRouter", &format!("{{routes: [{route}]}}"));
    let intentions = |source: &str| {
        resource("ServiceIntentions", &format!("{{destination: {{name: a}}, sources: [{{name: b, {source}}}]}}"))
    };

    for (obeyed, at_tcp) in [
        (router("{match: {http: {pathRegex: '/a.*'}}}"), "follows only its default route"),
        (intentions("permissions: [{action: allow}]"), "denies the callers"),
        (resource("ServiceDefaults", "{expose: {paths: [{path: /health}]}}"), "opens no listener"),
    ] {
        assert_eq!(report(base.clone() + &obeyed)["workloads"][0]["findings"], json!([]));
        assert_finds(&[&at_layer_four, &obeyed], "needs-dataplane", at_tcp);
    }
    assert_eq!(report(at_layer_four + &intentions("action: allow"))["workloads"][0]["findings"], json!([]));

    for (not_obeyed, words) in [
        (router("{match: {http: {pathRegex: '/a('}}}"), "gives one of its routes no request"),
        (router("{destination: {requestHeaders: {set: {x-at: '%START_TIME%'}}}}"), "leaves out a header change"),
        (
            resource("ServiceSplitter", "{splits: [{requestHeaders: {add: {x-at: '%START_TIME%'}}}]}"),
            "leaves out a header change",
        ),
        (
            intentions("permissions: [{action: deny, http: {header: [{name: a, regex: '\\pL'}]}}]"),
            "denies the requests",
        ),
        (resource("ServiceDefaults", "{envoyExtensions: [{name: builtin/lua}]}"), "does not run the extension"),
        (resource("ProxyDefaults", "{envoyExtensions: [{name: builtin/wasm, required: true}]}"), "refuses the calls"),
        (resource("ProxyDefaults", "{config: {envoy_statsd_url: 'udp://a:1'}}"), "envoy_statsd_url"),
        (resource("ProxyDefaults", "{accessLogs: {enabled: true, textFormat: '%ROUTE_NAME%'}}"), "has no value for"),
    ] {
        assert_finds(&[&base, &not_obeyed], "needs-dataplane", words);
    }
}

#[test]
fn as_a_kubectl_plugin_it_calls_itself_that() {
    let directory = tempfile::tempdir().unwrap();
    let plugin = directory.path().join("kubectl-moorline");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_moorline"), &plugin).unwrap();
    let help = Command::new(&plugin).arg("--help").output().unwrap().stdout;
    assert!(String::from_utf8(help).unwrap().contains("Usage: kubectl moorline"));
}

#[test]
fn completions_have_the_commands() {
    assert!(moorline(&["completions", "zsh"], "").out.contains("explain"));
}

#[test]
fn it_ends_quietly_on_a_closed_pipe() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(env!("CARGO_BIN_EXE_moorline"));
    let ended = command.args(["completions", "bash"]).stdout(writer).stderr(Stdio::piped()).output().unwrap();
    assert_eq!(ended.status.code(), Some(0));
    assert!(ended.stderr.is_empty());
}

#[test]
fn the_verdicts_hold_among_more_services_of_one_selector_than_are_compared() {
    let check =
        |annotations: &str, services: &str| report(deployment("api", annotations) + services)["workloads"][0].take();
    let many =
        |more: &str| (0..200).map(|number| service(&format!("s{number:03}"), "app: api") + more).collect::<String>();
    let last = service("z", "app: api");

    let conflict = check("", &many(""));
    assert_eq!(conflict["services"].as_array().unwrap().len(), 200);
    assert!(conflict["findings"][0]["message"].as_str().unwrap().contains("at least 64 Kubernetes Services"));

    let headless = many("  clusterIP: None\n") + &last;
    assert_eq!(check("moorline.dev/identity: auto", &headless)["identity"][0], "z");
    assert_eq!(check("consul.hashicorp.com/kubernetes-service: s199", &headless)["identity"][0], "s199");
    let ignored = many("").replace("metadata: {", "metadata: {labels: {consul.hashicorp.com/service-ignore: 'true'}, ");
    assert_eq!(check("", &(ignored + &last))["identity"][0], "z");
}

#[test]
fn a_pod_that_the_api_server_an_ingress_or_prometheus_calls_through_its_service_draws_a_warning() {
    let with_port = service("api", "app: api") + "  ports: [{name: https, port: 443, targetPort: 80}]\n";
    let object = |api_version: &str, kind: &str, rest: &str| {
        format!("{with_port}---\napiVersion: {api_version}/v1\nkind: {kind}\nmetadata: {{name: x}}\n{rest}\n")
    };
    let reference = "service: {name: api, namespace: default}";
    let paths = "spec: {rules: [{http: {paths: [{backend: {service: {name: api, port: {name: https}}}}]}}]}";
    let webhooks = format!("webhooks: [{{clientConfig: {{{reference}}}}}]");
    let conversion = format!("spec: {{conversion: {{webhook: {{clientConfig: {{{reference}}}}}}}}}");
    let route = "spec: {rules: [{backendRefs: [{name: api, port: 443}]}]}";
    for (others, caller) in [
        (object("apiextensions.k8s.io", "CustomResourceDefinition", &conversion), "the API server"),
        (object("gateway.networking.k8s.io", "HTTPRoute", route), "a gateway"),
        (object("admissionregistration.k8s.io", "ValidatingWebhookConfiguration", &webhooks), "the API server"),
        (object("apiregistration.k8s.io", "APIService", &format!("spec: {{{reference}}}")), "the API server"),
        (object("networking.k8s.io", "Ingress", paths), "an ingress controller"),
        (with_port.replace("{name: api}", "{name: api, annotations: {prometheus.io/scrape: 'true'}}"), "a Prometheus"),
    ] {
        let printed = |annotations| moorline(&["check", "-"], deployment("api", annotations) + &others).out;
        assert!(
            printed("").contains(&format!("port 80 needs a certificate, so this pod refuses {caller}")),
            "{others}"
        );
        assert!(printed("consul.hashicorp.com/transparent-proxy-exclude-inbound-ports: '80'").contains("0 warnings"));
    }
}

#[test]
fn a_monitor_draws_a_warning_only_for_the_closed_ports_that_it_selects() {
    let app =
        deployment("api", "").replace("{containerPort: 80}", "{containerPort: 80}, {name: stats, containerPort: 9100}");
    let own = service("api", "app: api").replace("{name: api}", "{name: api, labels: {team: shop}}")
        + "  ports: [{name: web, port: 80}, {name: metrics, port: 81, targetPort: stats}]\n";
    let is_warned = |kind: &str, namespace: &str, spec: &str| {
        let monitor = format!(
            "---\napiVersion: monitoring.coreos.com/v1\nkind: {kind}\nmetadata: {{name: m, namespace: {namespace}}}\n\
             spec: {{{spec}}}\n"
        );
        let ran = moorline(&["check", "-"], format!("{app}{own}{monitor}"));
        assert_eq!(ran.code, 0, "{}", ran.err);
        ran.out.contains("service-metrics-port: \"9100\"")
    };
    let by_service = "selector: {matchLabels: {team: shop}}, endpoints: [{port: metrics}]";
    let by_pod = "selector: {matchLabels: {app: api}}, podMetricsEndpoints: [{port: stats}]";
    assert!(is_warned("ServiceMonitor", "default", by_service) && is_warned("PodMonitor", "default", by_pod));
    assert!(is_warned("PodMonitor", "other", &format!("namespaceSelector: {{any: true}}, {by_pod}")));

    assert!(is_warned("PodMonitor", "default", &by_pod.replace("port: stats", "port: '', targetPort: 9100")));
    assert!(!is_warned("PodMonitor", "other", by_pod));
    assert!(!is_warned("PodMonitor", "default", &by_pod.replace("stats", "prometheus")));
    assert!(!is_warned("ServiceMonitor", "default", &by_service.replace("shop", "books")));
    assert!(!is_warned("ServiceMonitor", "default", "endpoints: 3"));
}

#[test]
fn the_verdicts_hold_among_many_services_whose_selectors_differ() {
    let label = |number| format!("l{number}: x");
    let labels: Vec<String> = (0..100).map(label).collect();
    let with_labels =
        |name: &str| deployment(name, "").replace("labels: {", &format!("labels: {{{}, ", labels.join(", ")));
    let ignored = "metadata: {labels: {consul.hashicorp.com/service-ignore: 'true'}, ";
    let mut manifests = with_labels("a") + &with_labels("b") + &with_labels("c") + &service("z", "app: b");
    for number in 0..100 {
        manifests += &service(&format!("s{number}"), &label(number)).replace("metadata: {", ignored);
    }
    let workloads = &report(manifests)["workloads"];
    assert_eq!([0, 1, 2].map(|index| &workloads[index]["identity"]), [&json!([]), &json!(["z"]), &json!([])]);
}

#[test]
fn a_services_own_mistake_is_not_repeated_for_every_workload() {
    let misspelt = "{name: all, labels: {consul.hashicorp.com/service-ignored: 'true'}}";
    let mut manifests = service("all", "app: a").replace("{name: all}", misspelt);
    for number in 0..10 {
        manifests += &deployment("a", "").replace("{name: a}", &format!("{{name: a{number}}}"));
    }
    assert_eq!(moorline(&["check", "-"], manifests).out.matches("warning[unknown-key]").count(), 3);
}

#[test]
fn a_null_among_a_commands_words_is_an_empty_word() {
    let with_nulls = "name: app, args: [a, null], readinessProbe: {exec: {command: [b, null]}},";
    let manifests = deployment("a", "").replace("name: app,", with_nulls) + &service("a", "app: a");
    assert_eq!(report(manifests)["workloads"][0]["verdict"], "ok");
}

#[test]
fn strict_fails_on_a_warning_until_the_object_that_causes_it_accepts_it() {
    let policy = |annotations: &str| {
        format!(
            "---\napiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {{name: narrow, annotations: {{{annotations}}}}}\n\
             spec: {{podSelector: {{}}, ingress: [{{ports: [{{port: 80}}]}}]}}\n"
        )
    };
    let exit_code = |options: &[&str], annotations| {
        let input = deployment("api", "") + &service("api", "app: api") + &policy(annotations);
        moorline(&[&["check", "-"], options].concat(), input).code
    };
    assert_eq!(exit_code(&[], ""), 0);
    assert_eq!(exit_code(&["--strict"], ""), 1);
    assert_eq!(exit_code(&["--strict"], "moorline.dev/accept: no-port"), 1);
    assert_eq!(exit_code(&["--strict"], "moorline.dev/accept: network-policy"), 0);
}

#[test]
fn a_service_with_a_generated_name_is_not_taken_for_the_one_that_has_its_stem() {
    let ignored = "{generateName: web-, labels: {consul.hashicorp.com/service-ignore: 'true'}}";
    let mut manifests = deployment("web", "") + &service("web", "app: web");
    manifests += &(service("api", "app: api") + &service("api", "app: api").replace("{name: api}", ignored));
    assert_eq!(report(manifests)["workloads"][0]["identity"], json!(["web"]));
}
