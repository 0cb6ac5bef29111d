//! `check`, `inject` and `explain`, against a real API server and Consul.

use std::collections::BTreeMap;

use moorline_tests::*;
use serde_json::{Value, json};

/// The verdict of each workload in a JSON report of `check`, by the workload's name.
fn verdicts(printed: &str) -> BTreeMap<String, String> {
    // What was written to standard error follows the report.
    let report: Value = serde_json::Deserializer::from_str(printed).into_iter().next().unwrap().unwrap();
    let mut verdicts = BTreeMap::new();
    for workload in items(&report["workloads"]) {
        verdicts.insert(text(&workload["name"]).to_owned(), text(&workload["verdict"]).to_owned());
    }
    verdicts
}

/// The code at the start of the message of the pod's gate, such as `no-service` in `[no-service] ...`.
fn await_controllers_verdict(rig: &Rig, name: &str) -> String {
    until("a verdict", || {
        let pod = rig.namespace.get(&format!("pods/{name}"));
        let message = condition(&pod, "moorline.dev/registered")["message"].as_str()?;
        let (code, _) = message.strip_prefix('[')?.split_once(']')?;
        Some(code.to_owned())
    })
}

#[test]
#[ignore = "needs the lab: make test"]
fn check_and_the_controller_give_the_same_verdicts() {
    struct Case {
        app: App,
        /// How many Services select it. The second is headless.
        services: usize,
        verdict: &'static str,
    }
    let pair = App::new("pair")
        .annotated("connect-service", "pair, pair-peers")
        .annotated("connect-service-port", "8080,9090");
    let cases = [
        Case { app: App::new("auto").annotated("moorline.dev/identity", "auto"), services: 2, verdict: "ok" },
        Case { app: App::new("clash"), services: 2, verdict: "multiple-services" },
        Case { app: App::new("lonely"), services: 0, verdict: "no-service" },
        Case {
            app: App::new("mispick").annotated("kubernetes-service", "nothing"),
            services: 1,
            verdict: "no-service",
        },
        Case { app: App::new("named").annotated("connect-service", "other-name"), services: 2, verdict: "ok" },
        Case { app: pair, services: 2, verdict: "ok" },
        Case { app: App::new("pick").annotated("kubernetes-service", "pick-peers"), services: 2, verdict: "ok" },
        Case { app: App::new("single"), services: 1, verdict: "ok" },
    ];
    let mut services = Vec::new();
    let mut pods = Vec::new();
    let mut expected = BTreeMap::new();
    for case in &cases {
        services.extend_from_slice(&[case.app.service(), case.app.headless_service()][..case.services]);
        pods.push(case.app.pod(&case.app.name));
        expected.insert(case.app.name.clone(), case.verdict.to_owned());
    }

    let consul = Consul::start();
    let rig = Rig::new("agree", &consul);
    rig.namespace.apply(&services);
    for Case { app, verdict, .. } in &cases {
        rig.schedule(app, &app.name);
        assert_eq!(await_controllers_verdict(&rig, &app.name), *verdict, "{}", app.name);
    }

    let manifests: String = pods.iter().chain(&services).map(Value::to_string).collect();
    let offline = output(&mut rig.moorline(&["check", "-o", "json", "-"]), &manifests);
    assert_eq!(offline.code, 1);
    assert_eq!(verdicts(&offline.printed), expected);

    let live = output(
        &mut rig.moorline(&["check", "--live", "-n", "agree", "-o", "json", "--values", &rig.values_file()]),
        "",
    );
    assert_eq!(verdicts(&live.printed), expected);
}

#[test]
#[ignore = "needs the lab: make test"]
fn check_warns_of_a_service_that_would_stop_the_successors_of_a_running_pod() {
    let consul = Consul::start();
    let rig = Rig::new("successors", &consul);
    let app = App::new("single");
    rig.namespace.create(&app.service());
    rig.schedule(&app, "single");
    rig.await_gate("single", "Ok");

    let mut check =
        rig.moorline(&["check", "--live", "-n", "successors", "-o", "json", "--values", &rig.values_file(), "-"]);
    let checked = output(&mut check, &app.headless_service().to_string());
    assert_eq!(checked.code, 0);
    assert_eq!(verdicts(&checked.printed), BTreeMap::from([("single".into(), "ok".into())]));
    assert_has(&checked.printed, &["successors-will-fail"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn what_inject_prints_applies_and_has_the_webhooks_settings() {
    let consul = Consul::start();
    let rig = Rig::new("offline", &consul);
    let app = App::new("early").annotated("connect-service-upstreams", "db:5432").annotated("service-meta-flag", "on");
    let manifests = [app.service(), app.deployment(1), app.stateful_set(1), app.pod("early")]
        .map(|object| object.to_string())
        .concat();
    let Output { code, printed: injected } =
        output(&mut rig.moorline(&["inject", "-n", "offline", "--values", &rig.values_file(), "-"]), &manifests);
    assert_eq!(code, 0, "{injected}");
    let Output { code, printed: applied } =
        output(&mut rig.namespace.kubectl(&["apply", "--validate=strict", "-f", "-"]), &injected);
    assert_eq!((code, applied.matches(" created").count()), (0, 4), "{applied}");

    let offline = rig.namespace.get("pods/early");
    let online = rig.namespace.admit(&app.pod("online")).unwrap();
    for pointer in [
        "/spec/initContainers/0/env",
        "/spec/initContainers/1/env",
        "/spec/containers/0/env",
        "/metadata/annotations/moorline.dev~1cluster",
    ] {
        assert_eq!(offline.pointer(pointer).unwrap(), online.pointer(pointer).unwrap());
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn explain_stops_at_the_first_broken_link() {
    let consul = Consul::start();
    let rig = Rig::new("why", &consul);
    let explain = |subject: &str| {
        output(&mut rig.moorline(&["explain", "-n", "why", "--values", &rig.values_file(), subject]), "")
    };
    let assert_broken = |subject: &str, link: &str, parts: &[&str]| {
        let Output { code, printed } = explain(subject);
        assert_eq!(code, 1, "{printed}");
        assert_eq!(printed.matches("BROKEN").count(), 1, "{printed}");
        assert_has(&printed, &[&format!("BROKEN {link}")]);
        assert_has(&printed, parts);
    };
    rig.schedule(&App::new("out").annotated("connect-inject", "false"), "out");
    assert_broken("out", "injection", &["connect-inject to false"]);

    let app = App::new("web").annotated("connect-service-upstreams", "api:9000");
    rig.namespace.apply(&[app.service(), app.headless_service(), app.deployment(0)]);
    rig.schedule(&app, "web");
    assert_broken(
        "pod/web",
        "Services",
        &["web (ClusterIP) counts", "web-peers (headless) counts", "label service web-peers"],
    );
    rig.namespace.cluster.shell(printed_fix(&explain("web").printed));
    consul.await_health("web", &["critical"; 2]);
    assert_broken("web", "connect-init", &["web-peers (headless) does not count", "web-sidecar-proxy at 127."]);
    assert_broken("deploy/web", "pods", &["it has none"]);

    let status = |name, state: Value| {
        json!({"name": name, "image": "", "imageID": "", "ready": true,
        "started": true, "restartCount": 0, "state": state})
    };
    let statuses = [
        status("consul-connect-inject-init", json!({"terminated": {"exitCode": 0}})),
        status("moorline-sidecar", json!({"running": {}})),
    ];
    rig.namespace.patch("pods/web/status", &json!({"status": {"initContainerStatuses": statuses}}));
    rig.set_ready("web", true);
    rig.await_gate("web", "Registered");
    assert_broken("web", "upstream", &["api on 127.0.0.1:9000: 0 of 0 instances passing"]);
    rig.deploy(&App::new("api"));
    assert_eq!(explain("web").code, 0);
    let unknown = explain("nobody");
    assert_eq!(unknown.code, 2);
    assert_eq!(unknown.printed, "error: there is no Pod nobody in namespace why; -n names another\n");
}

#[test]
#[ignore = "needs the lab: make test"]
fn explain_names_a_permission_that_the_user_lacks() {
    let consul = Consul::start();
    let rig = Rig::new("limited", &consul);
    rig.schedule(&App::new("web"), "web");

    let limited = rig.directory.path().join("kubeconfig").display().to_string();
    let steps = [
        "kubectl -n limited create role reader --verb=get --resource=pods",
        "kubectl -n limited create rolebinding reader --role=reader --serviceaccount=limited:default",
        "token=$(kubectl -n limited create token default)",
        &format!("cp $KUBECONFIG {limited} && export KUBECONFIG={limited}"),
        "kubectl config set-credentials reader --token=$token",
        "kubectl config set-context reader --cluster=lab --user=reader --namespace=limited",
    ];
    rig.namespace.cluster.shell(&steps.join(" && "));
    let as_reader =
        || output(&mut rig.moorline(&["explain", "--kubeconfig", &limited, "--context", "reader", "web"]), "").printed;
    soon("the missing permission is named", || {
        as_reader().contains("you lack the permission to list services in namespace limited")
    });
}
