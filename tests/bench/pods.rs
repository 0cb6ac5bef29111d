//! A large cluster, whose pods no kubelet runs. There are ten pods to a Service, and ten to a node.

use std::{
    fs::File,
    io::{BufRead, BufReader},
    ops::Range,
};

use moorline_tests::*;
use serde_json::{Value, json};

use crate::connection::{Connection, in_parallel, request};

pub const PER_SERVICE: usize = 10;
/// The name of the app whose pod all others are copies of.
const MODEL: &str = "the-model";

pub struct Pods {
    pub rig: Rig,
    /// One pod as the webhook and the controller have left it.
    model: Value,
}

pub fn service_name(index: usize) -> String {
    format!("app-{index}")
}

pub fn address(pod: usize) -> String {
    format!("10.244.{}.{}", pod / 256, pod % 256)
}

pub fn node_name(pod: usize) -> String {
    format!("node-{}", pod / 1000 * 100 + pod % 100)
}

impl Pods {
    /// Installs Moorline under transparent proxy, and leaves its replica stopped.
    pub fn prepare(namespace: &str) -> Self {
        let consul = Consul::start();
        let values = json!({"connectInject": {"transparentProxy": {"defaultEnabled": true}}});
        let mut rig = Rig::in_cluster(&Cluster::lab(), namespace, &consul.url, values);
        let model = rig.deploy(&App::new(MODEL).probed());
        rig.namespace.remove(&format!("pods/{MODEL}-0"));
        rig.namespace.remove(&format!("services/{MODEL}"));
        rig.namespace.cluster.shell(&format!(
            "kubectl delete mutatingwebhookconfigurations,validatingwebhookconfigurations moorline-{namespace}"
        ));
        stop(rig.server.take().unwrap());
        Self { rig, model }
    }

    pub fn start_replica(&mut self, consul: &Consul) -> Server {
        self.rig.values["consul"]["address"] = consul.url.as_str().into();
        self.rig.values["consul"]["grpcPort"] = consul.grpc_port.into();
        std::fs::write(self.rig.values_file(), self.rig.values.to_string()).unwrap();
        self.rig.replica(free_port())
    }

    /// `path` is relative to the namespace.
    pub fn send(&self, api: &mut Connection, method: &str, path: &str, body: &Value) {
        let path = format!("/api/v1/namespaces/{}/{path}", self.rig.namespace.name);
        api.exchange(&request(method, &path, &body.to_string()));
    }

    /// Creates ready pods that the controller has not seen yet, with their Services and nodes.
    pub fn create_new(&self, pods: Range<usize>) {
        self.create(pods, &[]);
    }

    /// Does the same with the conditions that the controller gives a pod, so that it has only Consul to write to.
    pub fn create_with_identities(&self, pods: Range<usize>) {
        let ours = ["moorline.dev/identity", "moorline.dev/registered"];
        self.create(pods, &ours.map(|kind| condition(&self.model, kind).to_string()));
    }

    fn create(&self, pods: Range<usize>, conditions_of_model: &[String]) {
        let metadata = &self.model["metadata"];
        let template = json!({"metadata": {"labels": metadata["labels"], "annotations": metadata["annotations"]},
            "spec": self.model["spec"]});
        let template = template.to_string();
        in_parallel(pods, 8, Connection::to_api_server, |api, index| {
            let app = service_name(index / PER_SERVICE);
            if index % PER_SERVICE == 0 {
                let node = json!({"metadata": {"name": format!("node-{}", index / PER_SERVICE)},
                    "status": {"conditions": [{"type": "Ready", "status": "True"}]}});
                api.exchange(&request("POST", "/api/v1/nodes", &node.to_string()));
                self.send(api, "POST", "services", &service(&app, &app));
            }

            let mut pod: Value = template.replace(MODEL, &app).parse().unwrap();
            pod["metadata"]["name"] = format!("pod-{index}").into();
            pod["spec"]["nodeName"] = node_name(index).into();
            self.send(api, "POST", "pods", &pod);

            let mut conditions: Vec<Value> =
                conditions_of_model.iter().map(|text| text.replace(MODEL, &app).parse().unwrap()).collect();
            for kind in ["PodScheduled", "Initialized", "ContainersReady"] {
                conditions.push(json!({"type": kind, "status": "True"}));
            }
            let status = json!({"podIP": address(index), "hostIP": "10.0.0.1", "conditions": conditions});
            self.send(api, "PATCH", &format!("pods/pod-{index}/status"), &json!({"status": status}));
        });
    }
}

/// A replica that is told to stop gives up its Lease, so that the next one leads at once.
pub fn stop(mut replica: Server) {
    replica.process.signal("TERM");
    replica.process.await_exit();
}

/// Counts how often a text comes in a process's log, and reads each part of the log only once.
pub struct LogCount {
    log: BufReader<File>,
    line: String,
    text: &'static str,
    count: usize,
}

impl LogCount {
    pub fn of(text: &'static str, process: &Process) -> Self {
        Self { log: BufReader::new(process.follow_log()), line: String::new(), text, count: 0 }
    }

    pub fn so_far(&mut self) -> usize {
        while self.log.read_line(&mut self.line).unwrap() > 0 && self.line.ends_with('\n') {
            self.count += usize::from(self.line.contains(self.text));
            self.line.clear();
        }
        self.count
    }
}
