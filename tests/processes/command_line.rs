use moorline_tests::*;
use serde_json::{Value, json};

fn verdicts(report: &str) -> Vec<(String, String)> {
    let report: Value = serde_json::Deserializer::from_str(report).into_iter().next().unwrap().unwrap();
    let mut all: Vec<_> = items(&report["workloads"])
        .iter()
        .map(|one| (text(&one["name"]).into(), text(&one["verdict"]).into()))
        .collect();
    all.sort();
    all
}

#[test]
#[ignore = "needs the lab: make test"]
fn check_and_the_controller_give_the_same_verdicts() {
    let consul = Consul::start();
    let rig = Rig::new("agree", &consul);
    let cases = [
        (App::new("auto").annotated("moorline.dev/identity", "auto"), 2, "ok"),
        (App::new("clash"), 2, "multiple-services"),
        (App::new("lonely"), 0, "no-service"),
        (App::new("mispick").annotated("kubernetes-service", "nothing"), 1, "no-service"),
        (App::new("named").annotated("connect-service", "other-name"), 2, "ok"),
        (
            App::new("pair")
                .annotated("connect-service", "pair, pair-peers")
                .annotated("connect-service-port", "8080,9090"),
            2,
            "ok",
        ),
        (App::new("pick").annotated("kubernetes-service", "pick-peers"), 2, "ok"),
        (App::new("plain"), 1, "ok"),
    ];
    let services: Vec<Value> = cases
        .iter()
        .flat_map(|(app, count, _)| [app.service(), app.headless_service()].into_iter().take(*count))
        .collect();
    rig.namespace.apply(&services);
    let mut by_controller = Vec::new();
    for (app, ..) in &cases {
        rig.schedule(app, &app.name);
        let said = until("a verdict", || {
            condition(&rig.namespace.get(&format!("pods/{}", app.name)), "moorline.dev/registered")["message"]
                .as_str()
                .map(String::from)
        });
        by_controller.push((app.name.clone(), said[1..said.find(']').unwrap()].to_owned()));
    }
    assert_eq!(by_controller, cases.each_ref().map(|(app, _, verdict)| (app.name.clone(), verdict.to_string())));

    let objects = cases.iter().map(|(app, ..)| app.pod(&app.name)).chain(services);
    let (code, offline) = output(
        &mut rig.moorline(&["check", "-o", "json", "-"]),
        &objects.map(|object| object.to_string()).collect::<String>(),
    );
    assert_eq!((code, verdicts(&offline)), (1, by_controller.clone()));
    let live = ["check", "--live", "-n", "agree", "-o", "json", "--values", &rig.values_file()];
    assert_eq!(verdicts(&output(&mut rig.moorline(&live), "").1), by_controller);

    let (code, against) = output(rig.moorline(&live).arg("-"), &App::new("plain").headless_service().to_string());
    assert_eq!((code, verdicts(&against)), (0, vec![("plain".into(), "ok".into())]));
    assert_has(&against, &["successors-will-fail"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn what_inject_prints_applies_and_starts() {
    let consul = Consul::start();
    let rig = Rig::new("offline", &consul);
    let app = App::new("early").annotated("connect-service-upstreams", "db:5432").annotated("service-meta-flag", "on");
    let manifests = [app.service(), app.deployment(1), app.stateful_set(1), app.pod("early")]
        .map(|object| object.to_string())
        .concat();
    let (code, injected) =
        output(&mut rig.moorline(&["inject", "-n", "offline", "--values", &rig.values_file(), "-"]), &manifests);
    assert_eq!(code, 0, "{injected}");
    let (code, applied) = output(&mut rig.namespace.kubectl(&["apply", "--validate=strict", "-f", "-"]), &injected);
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
fn explain_stops_at_the_first_broken_link_and_names_a_missing_permission() {
    let consul = Consul::start();
    let rig = Rig::new("why", &consul);
    let explain = |subject: &str| {
        output(&mut rig.moorline(&["explain", "-n", "why", "--values", &rig.values_file(), subject]), "")
    };
    let broken = |subject: &str, link: &str, parts: &[&str]| {
        let (code, said) = explain(subject);
        assert_eq!((code, said.matches("BROKEN").count()), (1, 1), "{said}");
        assert_has(&said, &[&[&*format!("BROKEN {link}")], parts].concat());
    };
    rig.schedule(&App::new("out").annotated("connect-inject", "false"), "out");
    broken("out", "injection", &["connect-inject to false"]);

    let app = App::new("web").annotated("connect-service-upstreams", "api:9000");
    rig.namespace.apply(&[app.service(), app.headless_service(), app.deployment(0)]);
    rig.schedule(&app, "web");
    broken(
        "pod/web",
        "Services",
        &["web (ClusterIP) counts", "web-peers (headless) counts", "label service web-peers"],
    );
    rig.namespace.cluster.shell(printed_fix(&explain("web").1));
    consul.await_health("web", &["critical"; 2]);
    broken("web", "connect-init", &["web-peers (headless) does not count", "web-sidecar-proxy at 127."]);
    broken("deploy/web", "pods", &["it has none"]);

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
    broken("web", "upstream", &["api on 127.0.0.1:9000: 0 of 0 instances passing"]);
    rig.deploy(&App::new("api"));
    assert_eq!(explain("web").0, 0);
    assert_eq!(explain("nobody"), (2, "error: there is no Pod nobody in namespace why; -n names another\n".into()));

    let limited = rig.directory.path().join("kubeconfig").display().to_string();
    rig.namespace.cluster.shell(&format!(
        "kubectl -n why create role reader --verb=get --resource=pods && kubectl -n why create rolebinding reader \
         --role=reader --serviceaccount=why:default \
         && token=$(kubectl -n why create token default) && cp $KUBECONFIG {limited} && export KUBECONFIG={limited} \
         && kubectl config set-credentials reader --token=$token && kubectl config set-context reader --cluster=lab \
          --user=reader --namespace=why"
    ));
    let as_reader =
        || output(&mut rig.moorline(&["explain", "--kubeconfig", &limited, "--context", "reader", "web"]), "").1;
    soon("the missing permission is named", || {
        as_reader().contains("you lack the permission to list services in namespace why")
    });
}
