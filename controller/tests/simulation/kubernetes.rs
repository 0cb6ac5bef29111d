//! A Kubernetes that is small enough to run thousands of times. Its names and addresses are few, so that both are reused.

use std::collections::{BTreeMap, VecDeque};

use fastrand::Rng;
use moorline_cluster::{Change, Object};
use moorline_controller::planner::Input;
use moorline_model::{
    contract::{injected_pod, keys},
    kubernetes::{Condition, EndpointSlice, Namespace, Node, Pod, Service},
};
use serde_json::{Value, json};

/// The pods of the last app are outside the mesh.
const APPS: [&str; 3] = ["a", "b", "c"];
pub const NODES: [&str; 2] = ["n1", "n2"];
pub const POD_PORT: u16 = 8080;
pub const NODE_PORT: u16 = 30080;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Pods,
    Services,
    Slices,
    Nodes,
    Namespaces,
}

impl Watch {
    pub const ALL: [Self; 5] = [Self::Pods, Self::Services, Self::Slices, Self::Nodes, Self::Namespaces];
}

/// Each map is by name. A Service has one slice, which has its name.
#[derive(Default)]
pub struct Kubernetes {
    pub pods: BTreeMap<String, Pod>,
    pub services: BTreeMap<String, Service>,
    pub slices: BTreeMap<String, EndpointSlice>,
    pub nodes: BTreeMap<String, Node>,
    /// What each watch has yet to deliver. Each lags on its own.
    undelivered: BTreeMap<Watch, VecDeque<Input>>,
    last_serial: u64,
}

pub fn one_in(count: u8, random: &mut Rng) -> bool {
    random.u8(..count) == 0
}

pub fn pick<T: Copy>(choices: &[T], random: &mut Rng) -> T {
    choices[random.usize(..choices.len())]
}

pub fn set_condition(pod: &mut Pod, condition: Condition) {
    pod.status.conditions.retain(|old| old.kind != condition.kind);
    pod.status.conditions.push(condition);
}

fn object<T: Object>(json: Value) -> T {
    serde_json::from_value(json).expect("an object of that kind")
}

fn whole_list<T: Object>(objects: &BTreeMap<String, T>, wrap: fn(Box<Change<T>>) -> Input) -> VecDeque<Input> {
    let mut inputs: VecDeque<Input> = objects.values().map(|object| wrap(Change::Put(object.clone()).into())).collect();
    let uids = objects.values().map(|object| object.meta().uid.clone()).collect();
    inputs.push_back(wrap(Change::Listed(uids).into()));
    inputs
}

impl Kubernetes {
    /// A new UID or resource version.
    fn next_serial(&mut self) -> String {
        self.last_serial += 1;
        self.last_serial.to_string()
    }

    fn announce(&mut self, watch: Watch, input: Input) {
        self.undelivered.entry(watch).or_default().push_back(input);
    }

    pub fn deliver(&mut self, watch: Watch) -> Option<Input> {
        self.undelivered.get_mut(&watch)?.pop_front()
    }

    pub fn has_undelivered(&self) -> bool {
        self.undelivered.values().any(|inputs| !inputs.is_empty())
    }

    /// A watch that breaks loses its events, and lists afresh.
    pub fn relist(&mut self, watch: Watch) {
        let inputs = match watch {
            Watch::Pods => whole_list(&self.pods, Input::Pod),
            Watch::Services => whole_list(&self.services, Input::Service),
            Watch::Slices => whole_list(&self.slices, Input::Slice),
            Watch::Nodes => whole_list(&self.nodes, Input::Node),
            Watch::Namespaces => whole_list::<Namespace>(&BTreeMap::new(), Input::Namespace),
        };
        self.undelivered.insert(watch, inputs);
    }

    pub fn put_pod(&mut self, mut pod: Pod) {
        pod.metadata.resource_version = self.next_serial();
        self.announce(Watch::Pods, Input::Pod(Change::Put(pod.clone()).into()));
        self.pods.insert(pod.metadata.name.clone(), pod);
    }

    /// Creates a pod, or takes one a step further through its life.
    pub fn change_a_pod(&mut self, random: &mut Rng) {
        let app = pick(&APPS, random);
        let name = format!("{app}-{}", random.u8(..2));
        let Some(mut pod) = self.pods.get(&name).cloned() else {
            let pod = self.new_pod(app, &name, random);
            self.put_pod(pod);
            return;
        };
        if one_in(10, random) {
            self.pods.remove(&name);
            self.announce(Watch::Pods, Input::Pod(Change::Gone(pod).into()));
            return;
        }

        if one_in(20, random) {
            pod.metadata.deletion_timestamp = Some("now".into());
        } else if one_in(30, random) {
            pod.metadata.annotations.remove(keys::katalog::NAMES);
        } else if pod.status.pod_ip.is_empty() {
            pod.status.pod_ip = format!("10.0.0.{}", random.u8(1..4));
        } else {
            set_condition(&mut pod, Condition::new("ContainersReady", !one_in(4, random), "", String::new()));
        }
        self.put_pod(pod);
    }

    fn new_pod(&mut self, app: &str, name: &str, random: &mut Rng) -> Pod {
        let mut pod = json!({
            "metadata": {"namespace": "ns", "name": name, "uid": self.next_serial(), "labels": {"app": app}},
            "spec": {"nodeName": pick(&NODES, random), "containers": [{"ports": [{"containerPort": POD_PORT}]}]},
        });
        let is_meshed = app != "c";
        if is_meshed {
            pod["spec"]["initContainers"] =
                json!([{"name": injected_pod::INIT_CONTAINER}, {"name": injected_pod::SIDECAR_CONTAINER}]);
        }
        // Most pods outside the mesh have katalog-sync's annotations, and so do a few in it.
        let is_catalog_only = if is_meshed { one_in(4, random) } else { !one_in(4, random) };
        if is_catalog_only {
            pod["metadata"]["annotations"] = json!({keys::katalog::NAMES: format!("{app},{app}-admin")});
            pod["spec"]["readinessGates"] = json!([{"conditionType": keys::katalog::GATE}]);
        }
        object(pod)
    }

    pub fn change_a_service(&mut self, random: &mut Rng) {
        let app = pick(&APPS, random);
        let name = format!("{app}{}", pick(&["", "-peers"], random));
        let uid = match self.services.remove(&name) {
            Some(old) if random.bool() => {
                self.announce(Watch::Services, Input::Service(Change::Gone(old).into()));
                return;
            }
            Some(old) => old.metadata.uid,
            None => self.next_serial(),
        };

        let labels = json!({keys::SERVICE_IGNORE: one_in(4, random).to_string()});
        // Both of an app's Services can be synced under one name, which the app's pods can have too.
        let annotations =
            json!({keys::SYNC: (!one_in(6, random)).to_string(), keys::SYNC_NAME: pick(&[app, &name], random)});
        let service: Service = object(json!({
            "metadata": {"namespace": "ns", "name": name, "uid": uid, "labels": labels, "annotations": annotations},
            "spec": {
                "type": if one_in(4, random) { "NodePort" } else { "ClusterIP" },
                "selector": {"app": app},
                "ports": [{"port": 80, "nodePort": NODE_PORT}],
            },
        }));
        self.announce(Watch::Services, Input::Service(Change::Put(service.clone()).into()));
        self.services.insert(name, service);
    }

    /// Does the work of Kubernetes' own controller for one app's slices. Until then they lag behind its pods.
    pub fn update_an_apps_slices(&mut self, random: &mut Rng) {
        let app = pick(&APPS, random);
        for name in [app.to_owned(), format!("{app}-peers")] {
            let old = self.slices.remove(&name);
            if !self.services.contains_key(&name) {
                if let Some(old) = old {
                    self.announce(Watch::Slices, Input::Slice(Change::Gone(old).into()));
                }
                continue;
            }
            let uid = old.map_or_else(|| self.next_serial(), |old| old.metadata.uid);
            let slice: EndpointSlice = object(json!({
                "metadata": {"namespace": "ns", "name": name, "uid": uid, "labels": {"kubernetes.io/service-name": name}},
                "ports": [{"port": POD_PORT}],
                "endpoints": self.endpoints_of(app),
            }));
            self.announce(Watch::Slices, Input::Slice(Change::Put(slice.clone()).into()));
            self.slices.insert(name, slice);
        }
    }

    fn endpoints_of(&self, app: &str) -> Vec<Value> {
        let mut endpoints = Vec::new();
        for pod in self.pods.values() {
            if pod.metadata.label("app") == Some(app) && pod.address().is_some() {
                endpoints.push(json!({
                    "addresses": [pod.status.pod_ip],
                    "conditions": {"ready": pod.has_true_condition("ContainersReady")},
                    "nodeName": pod.spec.node_name,
                    "targetRef": {"kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid},
                }));
            }
        }
        endpoints
    }

    pub fn change_a_node(&mut self, random: &mut Rng) {
        let name = pick(&NODES, random);
        if let Some(old) = self.nodes.remove(name)
            && one_in(3, random)
        {
            self.announce(Watch::Nodes, Input::Node(Change::Gone(old).into()));
            return;
        }
        let node: Node = object(json!({
            "metadata": {"name": name, "uid": name},
            "status": {
                "conditions": [{"type": "Ready", "status": if one_in(4, random) { "False" } else { "True" }}],
                "addresses": [{"type": "InternalIP", "address": format!("10.1.0.{}", random.u8(1..3))}],
            },
        }));
        self.announce(Watch::Nodes, Input::Node(Change::Put(node.clone()).into()));
        self.nodes.insert(name.into(), node);
    }

    /// The Services that count for a pod's identity, worked out without the model.
    pub fn counting_for(&self, pod: &Pod) -> Vec<&str> {
        let counts = |service: &&Service| {
            service.spec.selector["app"] == pod.metadata.labels["app"]
                && service.metadata.labels[keys::SERVICE_IGNORE] == "false"
        };
        self.services.values().filter(counts).map(Service::name).collect()
    }
}
