//! Catalog sync and catalog-only pods.

use std::{net::UdpSocket, process::Command, time::Duration};

use moorline_tests::*;
use serde_json::{Value, json};
use simple_dns::{CLASS, Name, Packet, Question, TYPE};

use crate::Stage;

fn catalog_only(name: &str) -> App {
    App::new(name).outside_the_mesh().annotated("katalog-sync.wish.com/service-names", name)
}

/// How many addresses Consul's DNS has for a service.
fn dns_answers(service: &str) -> usize {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let mut query = Packet::new_query(1);
    let mut answer = [0; 512];
    let name = format!("{service}.service.consul");
    query.questions.push(Question::new(Name::new_unchecked(&name), TYPE::A.into(), CLASS::IN.into(), false));
    socket.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    socket.send_to(&query.build_bytes_vec().unwrap(), "127.0.0.1:8600").unwrap();
    let length = socket.recv(&mut answer).unwrap();
    Packet::parse(&answer[..length]).unwrap().answers.len()
}

#[test]
#[ignore = "needs the lab: make test"]
fn entries_at_the_nodes_address_survive_an_agent_of_its_name() {
    let stage = Stage::new("agent");
    let port = free_port();
    let on_host =
        catalog_only("on-host").running(&["lab-app", "serve", &port.to_string()]).with_spec("hostNetwork", true.into());
    let on_host = on_host.with_container("ports", json!([{"containerPort": port}]));
    let mut services = [service("by-node-port", "on-host"), service("by-endpoint", "on-host")];
    for service in &mut services {
        service["metadata"]["annotations"][key("service-sync")] = "true".into();
        service["spec"]["ports"][0]["targetPort"] = port.into();
    }
    services[0]["spec"]["type"] = "NodePort".into();
    stage.apply(&services);
    stage.start(&[&on_host]);
    let node_port = stage.get("services/by-node-port")["spec"]["ports"][0]["nodePort"].clone();
    let names = [("by-node-port-agent", node_port), ("by-endpoint-agent", port.into()), ("on-host", port.into())];
    for (name, port) in &names {
        stage.consul.await_health(name, &["passing"]);
        let listed = &stage.consul.instances(name)[0]["Service"];
        assert_eq!([&listed["Address"], &listed["Port"]], [&json!("10.10.0.1"), port]);
    }

    // A blocking query returns when this moves.
    let indexes = || names.each_ref().map(|(name, _)| stage.consul.index(&format!("health/service/{name}")));
    let before = indexes();
    let directory = tempfile::TempDir::new().unwrap();
    let ports = format!("ports {{ http = -1, dns = -1, serf_lan = {} }} disable_update_check = true", free_port());
    for _ in 0..2 {
        // The agent removes what is on its own node, which shows that anti-entropy has run.
        let canary =
            json!({"Node": "node", "Address": "10.10.0.1", "SkipNodeUpdate": true, "Service": {"Service": "canary"}});
        stage.consul.put("catalog/register", &canary);
        let mut agent = Command::new("consul");
        agent.args([
            "agent",
            "-node=node",
            "-bind=10.10.0.1",
            "-retry-join=10.10.0.1:8301",
            "-hcl",
            &ports,
            "-data-dir",
        ]);
        let _agent = Process::start(agent.arg(directory.path()));
        stage.consul.await_health("canary", &[]);
    }
    assert_eq!(indexes(), before);
    let ours = stage.consul.get("catalog/nodes?node-meta=managed-by:moorline");
    let stems: Vec<&str> =
        items(&ours).iter().map(|node| text(&node["Node"]).split("-moorline-").next().unwrap()).collect();
    assert_eq!(stems, ["k8s-sync", "node"]);
    stage.consul.put("agent/force-leave/node?prune=1", &Value::Null);
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_killed_container_leaves_dns_and_returns_while_an_excluded_one_counts_for_nothing() {
    let stage = Stage::new("killed");
    let killable = "lab-app serve 8080 & echo $! >/tmp/pid; wait; exit 1";
    let shipper = json!({"name": "shipper", "image": "busybox:lab", "command": ["lab-app", "serve", "9"],
        "readinessProbe": {"exec": {"command": ["false"]}}});
    let mut app = catalog_only("mortal")
        .running(&["sh", "-c", killable])
        .annotated("katalog-sync.wish.com/container-exclude", "shipper");
    app = app.with_container(
        "readinessProbe",
        json!({"exec": {"command": ["test", "-f", "/tmp/ready"]}, "periodSeconds": 1}),
    );
    app.template["spec"]["containers"].as_array_mut().unwrap().push(shipper);
    stage.apply(&[app.with_spec("terminationGracePeriodSeconds", 1.into()).pod("mortal")]);
    let make_ready =
        || soon("it is in DNS", || stage.exec("mortal", "touch /tmp/ready").is_some() && dns_answers("mortal") == 1);
    make_ready();

    stage.exec("mortal", "kill -9 $(cat /tmp/pid)");
    soon("it is unready", || stage.get("pods/mortal")["status"]["containerStatuses"][0]["ready"] == false);
    within(1, "it has left DNS", || dns_answers("mortal") == 0);
    assert_eq!(stage.get("pods/mortal")["status"]["phase"], "Running");
    make_ready();
}

#[test]
#[ignore = "needs the lab: make test"]
fn without_consul_a_rollout_stalls_and_then_finishes() {
    let stage = Stage::alone("stalled");
    let app = catalog_only("gated");
    stage.apply(&[app.deployment(2)]);
    let old = stage.await_ready("gated", 2);
    stage.cluster.shell("tests/lab/cluster kill consul");
    stage.apply(&[app.annotated("example.com/round", "2").deployment(2)]);
    let pods_with_condition = |kind| -> Vec<String> {
        let pods = stage.pods("gated").into_iter().filter(|pod| condition(pod, kind)["status"] == "True");
        pods.map(|pod| text(&pod["metadata"]["name"]).into()).collect()
    };
    soon("the new pod's app is up", || pods_with_condition("ContainersReady").len() == 3);
    let stalled = output(&mut stage.kubectl(&["rollout", "status", "deployment/gated", "--timeout=4s"]), "").code != 0;
    let ready = pods_with_condition("Ready");
    stage.cluster.shell("tests/lab/cluster revive consul");
    assert!(stalled && ready == old, "{ready:?}");

    run(&mut stage.kubectl(&["rollout", "status", "deployment/gated", "--timeout=120s"]));
    let new = stage.await_ready("gated", 2);
    stage.consul.await_health("gated", &["passing"; 2]);
    stage.send("DELETE", &format!("pods/{}", new[0]), &json!({})).unwrap();
    let leaving = until("it turns critical", || {
        stage
            .consul
            .instances("gated")
            .into_iter()
            .find(|one| text(&one["Checks"][0]["Output"]).ends_with("is terminating"))
    });
    assert!(ureq::get(format!("http://{}:8080", text(&leaving["Service"]["Address"]))).call().is_ok());
}
