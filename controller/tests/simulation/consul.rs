//! A catalog that is small enough to run thousands of times, with the controller's watches on it.

use std::collections::BTreeMap;

use fastrand::Rng;
use moorline_consul::catalog::{self, NodeCheck, NodeServices};
use moorline_controller::planner::{CheckTally, NodeContents, Observation, Write};
use moorline_model::consul::catalog::{Check, ClusterId, Instance, NewerFields, Status};

use crate::kubernetes::NODES;

/// This is the chart's default for `syncCatalog.consulNodeName`.
pub const SYNC_NODE: &str = "k8s-sync";

pub fn cluster() -> ClusterId {
    ClusterId::parse("sim").expect("an id")
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Nodes,
    Checks,
    /// The entries of the Consul node that stands for this name.
    Entries(&'static str),
}

impl Watch {
    pub const ALL: [Self; 5] =
        [Self::Nodes, Self::Checks, Self::Entries(NODES[0]), Self::Entries(NODES[1]), Self::Entries(SYNC_NODE)];
}

#[derive(Default)]
struct WatchState {
    /// An answer that Consul has given, and the controller has yet to get.
    on_the_way: Option<Observation>,
    /// Whether the catalog has changed since the last answer was given.
    has_news: bool,
}

#[derive(Default)]
pub struct ConsulNode {
    pub record: catalog::Node,
    /// The entries, by their id.
    pub entries: BTreeMap<String, Stored>,
}

pub struct Stored {
    pub instance: Instance,
    pub check: Check,
}

#[derive(Default)]
pub struct Consul {
    pub nodes: BTreeMap<String, ConsulNode>,
    watches: BTreeMap<Watch, WatchState>,
}

impl Consul {
    pub fn apply(&mut self, name: &str, write: &Write) {
        match write {
            Write::Register(entry) => {
                let node = self.nodes.entry(name.into()).or_default();
                let address = entry.node_address.clone();
                node.record =
                    catalog::Node { name: name.into(), address, meta: cluster().mark(), ..Default::default() };
                let stored = Stored { instance: entry.instance.clone(), check: entry.check.clone() };
                node.entries.insert(entry.instance.id.clone(), stored);
            }
            Write::Deregister { id } => {
                if let Some(node) = self.nodes.get_mut(name) {
                    node.entries.remove(id);
                }
            }
            Write::RemoveNode => {
                self.nodes.remove(name);
            }
        }
        self.wake_watches();
    }

    /// Changes or removes something behind the controller's back.
    pub fn tamper(&mut self, random: &mut Rng) {
        let Some(node) = random.choice(self.nodes.values_mut()) else { return };
        match (random.u8(..6), random.choice(node.entries.values_mut())) {
            (0, Some(stored)) => stored.instance.port ^= 1,
            (1, Some(stored)) => stored.check.status = Status::Warning,
            (2, _) => {
                node.entries.pop_first();
            }
            (3, _) => node.record.address = "192.0.2.1".into(),
            (4, _) => node.entries.clear(),
            _ => self.nodes.clear(),
        }
        self.wake_watches();
    }

    fn wake_watches(&mut self) {
        for state in self.watches.values_mut() {
            state.has_news = true;
        }
    }

    /// A new leader's watches lose what was on the way, and read afresh.
    pub fn restart_watches(&mut self) {
        for watch in Watch::ALL {
            self.watches.insert(watch, WatchState { on_the_way: None, has_news: true });
        }
    }

    /// An answer is read in one step and delivered in a later one, so it can be stale when it arrives.
    pub fn advance(&mut self, watch: Watch) -> Option<Observation> {
        let state = self.watches.entry(watch).or_default();
        if let Some(observation) = state.on_the_way.take() {
            return Some(observation);
        }
        if state.has_news {
            let on_the_way = Some(self.observe(watch));
            self.watches.insert(watch, WatchState { on_the_way, has_news: false });
        }
        None
    }

    pub fn has_undelivered(&self) -> bool {
        self.watches.values().any(|state| state.on_the_way.is_some() || state.has_news)
    }

    fn observe(&self, watch: Watch) -> Observation {
        match watch {
            Watch::Nodes => Observation::Nodes(self.nodes.keys().cloned().collect()),
            Watch::Checks => {
                let mut tally = CheckTally::default();
                for node in self.nodes.keys() {
                    for check in self.checks(node) {
                        tally.add(NodeCheck { node: node.clone(), check });
                    }
                }
                tally.into()
            }
            Watch::Entries(name) => {
                let node = cluster().node_name(name);
                Observation::of_services(&node, &self.services(&node), &cluster())
            }
        }
    }

    pub fn services(&self, name: &str) -> NodeServices {
        let Some(node) = self.nodes.get(name) else { return NodeServices::default() };
        let services = node.entries.values().map(|stored| stored.instance.clone()).collect();
        NodeServices { node: Some(node.record.clone()), services }
    }

    fn checks(&self, name: &str) -> Vec<Check> {
        let Some(node) = self.nodes.get(name) else { return Vec::new() };
        node.entries.values().map(|stored| stored.check.clone()).collect()
    }

    pub fn read(&self, name: &str) -> NodeContents {
        NodeContents::new(&self.services(name), &self.checks(name), &cluster(), NewerFields::ALL)
    }
}
