//! A Kubernetes and a Consul small enough to run thousands of times.

use std::collections::{BTreeMap, VecDeque};

use moorline_cluster::Change;
use moorline_consul::catalog::{self, NodeCheck, NodeServices};
use moorline_controller::planner::{CheckTally, Input, NodeContents, Observation, Write};
use moorline_model::{
    consul::catalog::{Check, ClusterId, Instance, NewerFields, Status},
    contract::injected_pod,
    kubernetes::{Condition, Node, Pod, Service},
};
use serde_json::json;

pub const APPS: [&str; 2] = ["a", "b"];
pub const NODES: [&str; 2] = ["n1", "n2"];

#[derive(Default)]
pub struct Kubernetes {
    pub pods: BTreeMap<String, Pod>,
    pub services: BTreeMap<String, Service>,
    pub nodes: BTreeMap<String, Node>,
    /// What the watches of pods, Services, nodes and namespaces have yet to deliver. Each lags on its own.
    pub watches: [VecDeque<Input>; 4],
    serial: u64,
}

pub fn set_condition(pod: &mut Pod, condition: Condition) {
    pod.status.conditions.retain(|old| old.kind != condition.kind);
    pod.status.conditions.push(condition);
}

impl Kubernetes {
    fn next(&mut self) -> String {
        self.serial += 1;
        self.serial.to_string()
    }

    pub fn put_pod(&mut self, mut pod: Pod) {
        pod.metadata.resource_version = self.next();
        self.watches[0].push_back(Input::Pod(Change::Put(pod.clone()).into()));
        self.pods.insert(pod.metadata.name.clone(), pod);
    }

    /// A watch that breaks loses its events, and lists afresh.
    pub fn relist(&mut self, watch: usize) {
        macro_rules! listed {
            ($objects:expr, $wrap:path) => {{
                let end = Change::Listed($objects.values().map(|object| object.metadata.uid.clone()).collect());
                $objects.values().cloned().map(Change::Put).chain([end]).map(|change| $wrap(change.into())).collect()
            }};
        }
        self.watches[watch] = match watch {
            0 => listed!(self.pods, Input::Pod),
            1 => listed!(self.services, Input::Service),
            2 => listed!(self.nodes, Input::Node),
            _ => [Input::Namespace(Change::Listed([].into()).into())].into(),
        };
    }

    /// Names and addresses are few, so that both are reused.
    pub fn change_a_pod(&mut self, random: &mut fastrand::Rng) {
        let app = APPS[random.usize(..2)];
        let name = format!("{app}-{}", random.u8(..2));
        let Some(mut pod) = self.pods.get(&name).cloned() else {
            let spec = json!({"nodeName": NODES[random.usize(..2)],
                "initContainers": [{"name": injected_pod::INIT_CONTAINER}, {"name": injected_pod::SIDECAR_CONTAINER}]});
            let metadata = json!({"namespace": "ns", "name": name, "uid": self.next(), "labels": {"app": app}});
            return self.put_pod(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).expect("a pod"));
        };
        match random.u8(..10) {
            0 => {
                return self.watches[0].extend(self.pods.remove(&name).map(|pod| Input::Pod(Change::Gone(pod).into())));
            }
            1 if random.bool() => pod.metadata.deletion_timestamp = Some("now".into()),
            _ if pod.status.pod_ip.is_empty() => pod.status.pod_ip = format!("10.0.0.{}", random.u8(1..4)),
            _ => set_condition(&mut pod, Condition::new("ContainersReady", random.u8(..4) > 0, "", String::new())),
        }
        self.put_pod(pod);
    }

    pub fn change_a_service(&mut self, random: &mut fastrand::Rng) {
        let app = APPS[random.usize(..2)];
        let name = format!("{app}{}", ["", "-peers"][random.usize(..2)]);
        let change = match self.services.remove(&name) {
            Some(old) if random.bool() => Change::Gone(old),
            old => {
                let uid = old.map_or_else(|| self.next(), |old| old.metadata.uid);
                let labels = json!({"consul.hashicorp.com/service-ignore": (random.u8(..4) == 0).to_string()});
                let service = json!({"metadata": {"namespace": "ns", "name": name, "uid": uid, "labels": labels},
                    "spec": {"selector": {"app": app}}});
                Change::Put(
                    self.services.entry(name).or_insert(serde_json::from_value(service).expect("a Service")).clone(),
                )
            }
        };
        self.watches[1].push_back(Input::Service(change.into()));
    }

    pub fn change_a_node(&mut self, random: &mut fastrand::Rng) {
        let name = NODES[random.usize(..2)];
        let change = match self.nodes.remove(name) {
            Some(old) if random.u8(..3) == 0 => Change::Gone(old),
            _ => {
                let ready = json!([{"type": "Ready", "status": if random.u8(..4) > 0 { "True" } else { "False" }}]);
                let node = serde_json::from_value(
                    json!({"metadata": {"name": name, "uid": name}, "status": {"conditions": ready}}),
                );
                Change::Put(self.nodes.entry(name.into()).or_insert(node.expect("a node")).clone())
            }
        };
        self.watches[2].push_back(Input::Node(change.into()));
    }

    /// The Services that count for the pods of `app`, worked out without the model.
    pub fn counting(&self, app: &str) -> Vec<String> {
        let counts = |service: &&Service| {
            service.spec.selector["app"] == app && service.metadata.labels.values().all(|ignored| ignored == "false")
        };
        self.services.values().filter(counts).map(|service| service.metadata.name.clone()).collect()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ConsulNode {
    pub record: catalog::Node,
    pub entries: BTreeMap<String, (Instance, Check)>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Consul {
    pub nodes: BTreeMap<String, ConsulNode>,
}

impl Consul {
    pub fn apply(&mut self, name: &str, write: &Write, cluster: &ClusterId) {
        match write {
            Write::Register(entry) => {
                let node = self.nodes.entry(name.into()).or_default();
                node.record = catalog::Node {
                    name: name.into(),
                    address: entry.node_address.clone(),
                    meta: cluster.mark(),
                    ..Default::default()
                };
                node.entries.insert(entry.instance.id.clone(), (entry.instance.clone(), entry.check.clone()));
            }
            Write::Deregister { id } => drop(self.nodes.get_mut(name).map(|node| node.entries.remove(id))),
            Write::RemoveNode => drop(self.nodes.remove(name)),
        }
    }

    pub fn tamper(&mut self, random: &mut fastrand::Rng) {
        let Some(node) = random.choice(self.nodes.values_mut()) else { return };
        match (random.u8(..6), random.choice(node.entries.values_mut())) {
            (0, Some((instance, _))) => instance.port ^= 1,
            (1, Some((_, check))) => check.status = Status::Warning,
            (2, _) => drop(node.entries.pop_first()),
            (3, _) => node.record.address = "192.0.2.1".into(),
            (4, _) => node.entries.clear(),
            _ => self.nodes.clear(),
        }
    }

    pub fn services(&self, name: &str) -> NodeServices {
        let node = self.nodes.get(name);
        let services = node.into_iter().flat_map(|node| node.entries.values()).map(|(instance, _)| instance.clone());
        NodeServices { node: node.map(|node| node.record.clone()), services: services.collect() }
    }

    fn checks(&self, name: &str) -> Vec<Check> {
        self.nodes
            .get(name)
            .into_iter()
            .flat_map(|node| node.entries.values())
            .map(|(_, check)| check.clone())
            .collect()
    }

    pub fn read(&self, name: &str, cluster: &ClusterId) -> NodeContents {
        NodeContents::new(&self.services(name), &self.checks(name), cluster, NewerFields::ALL)
    }

    /// What the watch of nodes, of checks, or of one node's services sees now.
    pub fn observation(&self, watch: usize, cluster: &ClusterId) -> Observation {
        match watch {
            0 => Observation::Nodes(self.nodes.keys().cloned().collect()),
            1 => {
                let mut tally = CheckTally::default();
                for node in self.nodes.keys() {
                    self.checks(node).into_iter().for_each(|check| tally.add(NodeCheck { node: node.clone(), check }));
                }
                tally.into()
            }
            _ => {
                let name = cluster.node_name(NODES[watch - 2]);
                Observation::of_services(&name, &self.services(&name), cluster)
            }
        }
    }
}
