//! `moorline explain --to` on real sidecars, with each step of a call broken in turn.

use moorline_tests::*;
use serde_json::{Value, json};

use crate::Stage;

/// Waits until `explain WORDS` stops at `step` with `code`, and gives that finding's message and fix.
#[track_caller]
fn await_broken(stage: &Stage, words: &str, step: &str, code: &str) -> String {
    let mut last_shown = Value::Null;
    let finding = until(&format!("explain {words} stops at {step} with {code}"), || {
        let explained = stage.moorline_json(&format!("explain {words}"));
        let last = items(&explained["steps"]).last()?.clone();
        if last["name"] == step && last["state"] == "broken" {
            return items(&explained["findings"]).iter().find(|finding| finding["code"] == code).cloned();
        }
        if last["name"] != last_shown {
            println!("{explained}");
            last_shown = last["name"].clone();
        }
        None
    });
    assert_eq!(stage.moorline(&format!("explain {words}")).code, 1);
    format!("{}\n{}", text(&finding["message"]), text(&finding["fix"]))
}

#[track_caller]
fn await_arrival(stage: &Stage, words: &str) -> String {
    let mut is_shown = false;
    until(&format!("explain {words} finds all well"), || {
        let Output { code, printed } = stage.moorline(&format!("explain {words}"));
        if !std::mem::replace(&mut is_shown, true) {
            println!("{printed}");
        }
        (code == 0 && printed.ends_with("The call would arrive.\n")).then_some(printed)
    })
}

#[test]
#[ignore = "needs the lab: make test"]
fn each_broken_step_of_a_call_is_named_and_no_app_is_called() {
    let stage = Stage::new("broken");
    // This app leaves a file behind at the first connection, whatever is sent on it.
    let till = App::new("till").running(&["nc", "-ll", "-p", "8080", "-e", "touch", "/tmp/called"]);
    let deaf = App::new("deaf").running(&["lab-app", "serve", "9090"]);
    let buyer = App::worker("buyer");
    let walled = App::worker("walled")
        .annotated("moorline.dev/mesh-destinations-only", "true")
        .annotated("transparent-proxy-exclude-outbound-ports", "8080");
    let lister = App::worker("lister")
        .annotated("transparent-proxy", "false")
        .annotated("connect-service-upstreams", "till:7000,ghost:7001");
    let stranger = App::new("stranger").outside_the_mesh();
    stage.apply(&[till.service(), till.deployment(2), deaf.service(), stranger.service(), service("empty", "nobody")]);
    stage.apply(&[App::new("nameless").pod("nameless")]);
    stage.start(&[&deaf, &buyer, &walled, &lister, &stranger]);
    let tills = stage.await_ready("till", 2);
    let first_till = stage.address(&tills[0]);

    assert_has(&await_arrival(&stage, "buyer --to till"), &["till has 2", &tills[0], &tills[1], "mTLS works"]);
    await_arrival(&stage, "lister --to localhost:7000");
    await_arrival(&stage, &format!("buyer --to {first_till}:8080"));

    await_broken(&stage, "nameless --to till", "caller", "caller-not-running");
    assert_has(&await_broken(&stage, "buyer --to til", "name", "name-not-found"), &["call till.broken"]);
    assert_has(&await_broken(&stage, "buyer --to til.broken", "name", "name-not-found"), &["call till.broken"]);
    await_broken(&stage, "lister --to till", "redirect", "not-redirected");
    assert_has(
        &await_broken(&stage, &format!("walled --to {first_till}:8080"), "redirect", "not-redirected"),
        &["excluded"],
    );
    await_broken(&stage, "lister --to localhost:7002", "redirect", "no-upstream");
    await_broken(&stage, "walled --to stranger", "redirect", "outside-mesh-refused");
    await_broken(&stage, "buyer --to 10.96.0.199", "redirect", "address-unknown");
    assert_has(&await_broken(&stage, "buyer --to till:8080", "service", "no-such-port"), &["call its port 80"]);
    assert_has(&await_broken(&stage, "buyer --to empty", "instances", "no-instance"), &["selects no pod"]);
    await_broken(&stage, "stranger --to till", "handshake", "mtls-required");
    assert_has(&await_broken(&stage, "buyer --to deaf", "app", "app-not-listening"), &["port 8080", "listens: 9090"]);

    // An entry that has outlived its pod, whose address another has now.
    let ghost = their_proxy("broken", "ghost", &first_till, 20000);
    stage.consul.put("catalog/register", &ghost);
    await_broken(&stage, "lister --to localhost:7001", "handshake", "handshake-failed");
    stage.consul.put("catalog/deregister", &json!({"Node": ghost["Node"], "ServiceID": ghost["Service"]["ID"]}));

    let intention = stage.consul.create_intention("buyer", "till", "deny");
    assert_has(
        &await_broken(&stage, "buyer --to till", "intention", "intention-denies"),
        &["the intention from buyer to till"],
    );
    stage.consul.delete(&intention);

    break_the_network(&stage);
    break_the_route(&stage);

    for pod in &tills {
        assert_eq!(stage.exec(pod, "test -e /tmp/called"), None, "{pod} has been called");
    }
    stage.fetch("buyer", &format!("http://{first_till}:8080"));
    soon("a real call leaves the file", || stage.exec(&tills[0], "test -e /tmp/called").is_some());
}

/// The lab enforces no NetworkPolicy, so a firewall rule does what this one says.
fn break_the_network(stage: &Stage) {
    let rule = format!("FORWARD -s {} -p tcp --dport 20000 -j DROP", stage.address("buyer"));
    let spec = json!({"podSelector": {"matchLabels": {"app": "till"}}, "ingress": [{"ports": [{"port": 8080}]}]});
    stage.apply(&[json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": {"name": "narrow"}, "spec": spec})]);
    let Output { code, printed } = stage.moorline("explain buyer --to till");
    assert_has(&printed, &["does not enforce it", "warning[network-policy]"]);
    assert_eq!(code, 0);

    stage.cluster.shell(&format!("iptables -I {rule}"));
    assert_has(
        &await_broken(stage, "buyer --to till", "network", "network-policy-denies"),
        &["broken/narrow", "port: 20000"],
    );
    stage.delete("networkpolicy narrow");
    await_broken(stage, "buyer --to till", "handshake", "instance-unreachable");
    stage.cluster.shell(&format!("iptables -D {rule}"));
}

fn break_the_route(stage: &Stage) {
    let consul = &stage.consul;
    consul.configure("service-defaults", "till", json!({"Protocol": "http"}));
    consul.configure("service-resolver", "till", json!({"Subsets": {"v2": {"Filter": "Service.Meta.version == v2"}}}));
    let route =
        |matching: Value| json!({"Routes": [{"Match": {"HTTP": matching}, "Destination": {"ServiceSubset": "v2"}}]});
    consul.configure("service-router", "till", route(json!({"PathPrefix": "/new", "Methods": ["POST"]})));
    assert_has(
        &await_broken(stage, "buyer --to till/new -X POST", "instances", "no-instance"),
        &["v2.till", "version == v2"],
    );
    assert_has(&await_arrival(stage, "buyer --to till/new"), &["default route takes GET /new"]);

    if consul_is_at_least(1, 16) {
        let permissions = json!([{"Action": "deny", "HTTP": {"PathPrefix": "/admin"}}]);
        consul.configure(
            "service-intentions",
            "till",
            json!({"Sources": [{"Name": "buyer", "Permissions": permissions}]}),
        );
        assert_has(&await_broken(stage, "buyer --to till/admin", "intention", "permission-denies"), &["permission 1"]);
        await_arrival(stage, "buyer --to till/shop");

        let script =
            json!({"ProxyType": "connect-proxy", "Listener": "outbound", "Script": "function envoy_on_request(r) end"});
        let extension = json!({"Name": "builtin/lua", "Required": true, "Arguments": script});
        consul.configure("service-defaults", "lister", json!({"EnvoyExtensions": [extension]}));
        await_broken(stage, "lister --to localhost:7000", "route", "no-route");
    } else {
        println!("NOT RUN: permissions and Envoy's extensions need a newer Consul in LAB_CONSUL");
    }

    consul.configure("service-router", "till", route(json!({"PathRegex": r"/\p{Greek}"})));
    soon("a route that takes no request is pointed out", || {
        stage.moorline("explain buyer --to till").printed.contains("?      route")
    });
    consul.delete("config/service-router/till");
    consul.delete("config/service-resolver/till");
    await_arrival(stage, "buyer --to till");
}

#[test]
#[ignore = "needs the lab: make test"]
fn refused_calls_show_at_both_ends_and_only_to_those_who_may_forward_ports() {
    let stage = Stage::new("refused");
    let (safe, thief) = (App::new("safe"), App::worker("thief"));
    stage.apply(&[safe.service(), safe.deployment(3)]);
    stage.start(&[&thief]);
    let safes = stage.await_ready("safe", 3);
    assert_has(&stage.moorline("explain deploy/safe").printed, &["ok     traffic", "at 3 sidecar(s)"]);

    // Only the last replica is called, and not the one that is followed.
    let url = format!("http://{}:8080", stage.address(&safes[2]));
    let intention = stage.consul.create_intention("thief", "safe", "deny");
    soon("the call is refused", || stage.fetch("thief", &url).is_none());
    assert_has(
        &await_broken(&stage, "deploy/safe", "traffic", "calls-failing"),
        &["from thief", "an intention denies it"],
    );
    assert_has(
        &await_broken(&stage, "thief", "traffic", "calls-failing"),
        &["explain -n refused thief --to safe.refused"],
    );

    // An init container that is refused keeps its pod from starting.
    let migrate = json!({"name": "migrate", "image": "busybox:lab", "command": ["sh", "-c", "until wget -qO- http://safe; do sleep 1; done"]});
    stage.apply(&[thief.clone().with_spec("initContainers", json!([migrate])).pod("stuck")]);
    await_broken(&stage, "stuck --to safe", "intention", "intention-denies");
    soon("the refusal shows beside the broken gate", || {
        stage.moorline("explain stuck").printed.contains("[calls-failing]")
    });

    let reader = tempfile::NamedTempFile::new().unwrap();
    let path = reader.path().display();
    stage.cluster.shell(&format!(
        "kubectl -n refused create role reader --verb=get,list --resource=pods,services \
         && kubectl -n refused create rolebinding reader --role=reader --serviceaccount=refused:default \
         && cp $KUBECONFIG {path} && export KUBECONFIG={path} \
         && kubectl config set-credentials reader --token=$(kubectl -n refused create token default) \
         && kubectl config set-context --current --user=reader"
    ));
    let as_reader = |words: &str| stage.moorline(&format!("{words} --kubeconfig {path}")).printed;
    soon("the role is in force", || as_reader("graph --live --traffic").contains("No call was seen"));
    for words in ["graph --live --traffic", "explain thief"] {
        let printed = as_reader(words);
        assert!(printed.contains("pods/portforward") && !printed.contains("was refused"), "{printed}");
    }

    stage.consul.delete(&intention);
    soon("the callee says that it is over", || stage.moorline("explain deploy/safe").code == 0);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_service_of_another_workload_is_no_near_miss() {
    let stage = Stage::new("near-miss");
    let near_misses = || stage.moorline("explain deploy/shop-a").printed.matches("[selector-near-miss]").count();
    stage.apply(&[App::new("shop-a").deployment(0), service("shop-b", "shop-b")]);
    assert_eq!(near_misses(), 1);
    stage.apply(&[App::new("shop-b").deployment(0)]);
    assert_eq!(near_misses(), 0);
}
