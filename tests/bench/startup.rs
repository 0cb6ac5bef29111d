//! From a pod's address to the end of connect-init, beside the least that any design must do.

use std::{
    io::{BufRead, BufReader},
    process::Stdio,
    time::{Duration, Instant},
};

use moorline_tests::*;
use serde_json::json;

use crate::{
    connection::{Connection, port_of, request},
    report::{Target, quantile, record},
};

const ROUNDS: usize = 3;
const PODS: usize = 100;
/// This lets the waiting side send its blocking query first. It is not timed.
const LEAD: Duration = Duration::from_millis(30);

fn give_address(api: &mut Connection, pod: &str, index: usize) -> Instant {
    let status =
        json!({"status": {"podIP": format!("127.3.{}.{}", index / 250, index % 250 + 1), "hostIP": "127.0.0.1"}});
    let patch = request("PATCH", &format!("/api/v1/namespaces/startup/pods/{pod}/status"), &status.to_string());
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
    let started = give_address(api, &name, index);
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
    let [mut writer, mut reader] = [(); 2].map(|()| Connection::plain(port_of(&consul.url)));
    let node = "catalog/node-services/floor";
    reader.send(&request("GET", &format!("/v1/{node}?index={}", consul.index(node)), ""));
    let entry =
        json!({"Node": "floor", "Address": "127.0.0.1", "Service": {"Service": "bare", "Port": index + 1}}).to_string();
    let took = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !watch.line().contains("podIP") {}
            writer.exchange(&request("PUT", "/v1/catalog/register", &entry));
        });
        let started = give_address(api, &name, index);
        assert_eq!(reader.answer().status, 200);
        started.elapsed()
    });
    rig.namespace.remove(&format!("pods/{name}"));
    took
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
}
