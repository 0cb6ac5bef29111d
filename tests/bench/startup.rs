//! From a pod's address to the end of connect-init, beside the least that any design must do, and beside consul-k8s.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::{
    connection::{Connection, request},
    peers::consul_k8s::{self, ConsulK8s},
    pods,
    report::{Target, median, quantile, record},
};

const ROUNDS: usize = 3;
const PODS: usize = 100;
/// consul-k8s's connect-init asks Consul once in this time, so each of its pods takes a second.
const THEIR_POLL: Duration = Duration::from_secs(1);
const THEIR_PODS: usize = 9;
/// This lets the waiting side send its blocking query first. It is not timed.
const LEAD: Duration = Duration::from_millis(30);

fn give_address(api: &mut Connection, pod: &Value, index: usize) -> Instant {
    let (namespace, name) = (text(&pod["metadata"]["namespace"]), text(&pod["metadata"]["name"]));
    // Nothing connects to this address. Endpoints may not have one of loopback.
    let status = json!({"status": {"podIP": pods::address(index + 1), "hostIP": "127.0.0.1"}});
    let patch = request("PATCH", &format!("/api/v1/namespaces/{namespace}/pods/{name}/status"), &status.to_string());
    std::thread::sleep(LEAD);
    let started = Instant::now();
    api.exchange(&patch);
    started
}

fn ours(rig: &Rig, api: &mut Connection, index: usize) -> Duration {
    let name = format!("meshed-{index}");
    let pod = rig.namespace.create(&App::new("app").with_spec("nodeName", "startup".into()).pod(&name));
    let mut init = rig.container(&pod, 0).stderr(Stdio::piped()).spawn().unwrap();
    let mut log = BufReader::new(init.stderr.take().unwrap());
    log.read_line(&mut String::new()).unwrap();
    let started = give_address(api, &pod, index);
    assert!(init.wait().unwrap().success());
    let took = started.elapsed();
    rig.namespace.remove(&format!("pods/{name}"));
    took
}

fn floor(rig: &Rig, consul: &Consul, api: &mut Connection, index: usize) -> Duration {
    let name = format!("bare-{index}");
    let pod =
        rig.namespace.create(&App::new("bare").outside_the_mesh().with_spec("nodeName", "startup".into()).pod(&name));
    let mut watch = Connection::to_api_server();
    let version = text(&pod["metadata"]["resourceVersion"]);
    watch.send(&request("GET", &format!("/api/v1/namespaces/startup/pods?watch=1&resourceVersion={version}"), ""));
    let [mut writer, mut reader] = [(); 2].map(|()| Connection::plain(consul.http_port()));
    let node = "catalog/node-services/floor";
    reader.send(&request("GET", &format!("/v1/{node}?index={}", consul.index(node)), ""));
    let entry =
        json!({"Node": "floor", "Address": "127.0.0.1", "Service": {"Service": "bare", "Port": index + 1}}).to_string();
    let took = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !watch.line().contains("podIP") {}
            writer.exchange(&request("PUT", "/v1/catalog/register", &entry));
        });
        let started = give_address(api, &pod, index);
        assert_eq!(reader.answer().status, 200);
        started.elapsed()
    });
    rig.namespace.remove(&format!("pods/{name}"));
    took
}

/// The median of each round, in ms.
fn theirs(installed: &ConsulK8s, namespace: &Namespace, api: &mut Connection) -> Vec<f64> {
    let consul = Consul::start();
    let injector = installed.start(&consul);
    injector.await_log("Starting workers");
    installed.register_webhook();
    let app = App::new("app").with_spec("nodeName", "startup".into());
    namespace.create(&app.service());

    let mut times = Vec::new();
    for index in 0..ROUNDS * THEIR_PODS {
        let name = format!("meshed-{index}");
        let pod = namespace.create(&app.pod(&name));
        let mut init = installed.connect_init(&consul, &pod).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(init.stderr.take().unwrap()).lines();
        assert!(log.any(|line| line.unwrap().contains("retrying")), "its connect-init has not waited");
        // The pods of a round get their addresses at even steps between two of its polls.
        std::thread::sleep(THEIR_POLL * (index % THEIR_PODS) as u32 / THEIR_PODS as u32);
        let started = give_address(api, &pod, index);
        assert!(init.wait().unwrap().success());
        times.push(started.elapsed().as_secs_f64() * 1e3);
        namespace.remove(&format!("pods/{name}"));
    }
    times.chunks(THEIR_PODS).map(median).collect()
}

pub fn measure() {
    let consul = Consul::start();
    let rig = Rig::new("startup", &consul);
    let mut api = Connection::to_api_server();
    rig.namespace.create(&App::new("app").service());
    let milliseconds = |took: Duration| took.as_secs_f64() * 1e3;
    let mut our_times = Vec::new();
    let mut floor_times = Vec::new();
    for index in 0..ROUNDS * PODS {
        our_times.push(milliseconds(ours(&rig, &mut api, index)));
        floor_times.push(milliseconds(floor(&rig, &consul, &mut api, index)));
    }
    for (what, share) in [("median", 0.5), ("p99", 0.99)] {
        let [ours, floor] =
            [&our_times, &floor_times].map(|all| Vec::from_iter(all.chunks(PODS).map(|round| quantile(round, share))));
        let what = format!("Pod address to connect-init done, {what}, ms");
        record(&what, &ours, "Status write, watch, register, blocking query", &floor, Target::AtMost(3.0));
    }

    let what = "Pod address to connect-init done, beside consul-k8s, ms";
    let namespace = rig.namespace.cluster.namespace("theirs");
    let Some(installed) = ConsulK8s::install(&namespace.cluster, "theirs") else {
        return consul_k8s::say_not_run(what);
    };
    let ours: Vec<f64> = our_times.chunks(PODS).map(median).collect();
    record(what, &ours, consul_k8s::NAME, &theirs(&installed, &namespace, &mut api), Target::AtMost(0.5));
}
