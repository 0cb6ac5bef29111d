//! What must hold once a history has come to rest.
//!
//! The entries of a pod in the mesh are compared whole with the model's. Those of catalog-only pods and of synced
//! Services are worked out here without the model, in the fields that decide where a call goes.

use std::collections::BTreeMap;

use moorline_model::{
    consul::catalog::{Entry, Status},
    contract::keys,
    identity::Identity,
    kubernetes::{Endpoint, Pod, Service, ServiceType},
    registration::{mesh::Placement, pod_state::DesiredPodState},
};

use crate::{
    consul::{Consul, SYNC_NODE, cluster},
    history::config,
    kubernetes::{Kubernetes, NODE_PORT, POD_PORT},
};

#[derive(Debug, PartialEq)]
pub struct Summary {
    node: String,
    service: String,
    address: String,
    port: u16,
    is_passing: bool,
}

/// What catalog sync should list.
#[derive(Default)]
pub struct Exports {
    /// The entries, by their id.
    pub entries: BTreeMap<String, Summary>,
    /// How many endpoints are not listed, because their pod has its own entry under that name.
    pub left_to_their_pod: usize,
}

pub fn assert_catalog_is_right(kubernetes: &Kubernetes, consul: &Consul) -> Exports {
    let mut held = entries_in(consul);

    for pod in kubernetes.pods.values() {
        let state = state_in_the_mesh(pod, kubernetes);
        assert!(state.choice.is_none(), "a pod was left without its identity");
        for entry in state.entries {
            assert_eq!(held.remove(&entry.instance.id), Some(entry));
        }
        for (id, expected) in catalog_only_entries(pod, kubernetes) {
            assert_eq!(held.remove(&id).map(summary), Some(expected));
        }
    }
    let exports = exports(kubernetes);
    let rest: BTreeMap<String, Summary> = held.into_iter().map(|(id, entry)| (id, summary(entry))).collect();
    assert_eq!(rest, exports.entries);

    for (name, node) in &consul.nodes {
        let stands_for_a_live_node = kubernetes.nodes.keys().any(|live| cluster().node_name(live) == *name);
        assert!(stands_for_a_live_node || !node.entries.is_empty(), "the dead node {name} stayed");
    }
    exports
}

pub fn assert_gates_are_open(kubernetes: &Kubernetes) {
    for pod in kubernetes.pods.values() {
        if state_in_the_mesh(pod, kubernetes).checks_pass {
            assert!(pod.has_true_condition(keys::REGISTERED), "a passing pod's gate stayed closed");
        }
        if catalog_only_entries(pod, kubernetes).values().any(|entry| entry.is_passing) {
            assert!(pod.has_true_condition(keys::katalog::GATE), "a passing catalog-only pod's gate stayed closed");
        }
    }
}

/// All of Consul's entries, by their id.
fn entries_in(consul: &Consul) -> BTreeMap<String, Entry> {
    let mut entries = BTreeMap::new();
    for (name, node) in &consul.nodes {
        for (id, stored) in &node.entries {
            let entry = Entry {
                node: name.clone(),
                node_address: node.record.address.clone(),
                instance: stored.instance.clone(),
                check: stored.check.clone(),
            };
            assert!(entries.insert(id.clone(), entry).is_none(), "{id} is on two nodes");
        }
    }
    entries
}

fn summary(Entry { node, instance, check, .. }: Entry) -> Summary {
    assert_ne!(check.status, Status::Warning, "a check that was tampered with stayed");
    let is_passing = check.status == Status::Passing;
    Summary { node, service: instance.service, address: instance.address, port: instance.port, is_passing }
}

fn state_in_the_mesh(pod: &Pod, kubernetes: &Kubernetes) -> DesiredPodState {
    let selecting: Vec<&Service> =
        kubernetes.services.values().filter(|service| service.selects(&pod.metadata)).collect();
    let placement = Placement { cluster: &cluster(), node: kubernetes.nodes.get(&pod.spec.node_name) };
    DesiredPodState::of(pod, Identity::recorded(pod).as_ref(), None, &selecting, placement, &config())
}

/// A pod is listed under each of its names once it has an address, except under one that it has in the mesh.
fn catalog_only_entries(pod: &Pod, kubernetes: &Kubernetes) -> BTreeMap<String, Summary> {
    let mut entries = BTreeMap::new();
    let (Some(names), Some(address)) = (pod.metadata.annotation(keys::katalog::NAMES), pod.address()) else {
        return entries;
    };
    let in_mesh = Identity::recorded(pod).map(|identity| identity.names()).unwrap_or_default();
    let node_is_ready = kubernetes.nodes.get(&pod.spec.node_name).is_some_and(|node| node.is_ready());
    let is_passing =
        node_is_ready && pod.has_true_condition("ContainersReady") && pod.metadata.deletion_timestamp.is_none();
    for name in names.split(',').filter(|name| !in_mesh.iter().any(|own| own == name)) {
        let id = format!("katalog-sync_{name}_ns_{}_{}", pod.metadata.name, pod.metadata.uid);
        let node = cluster().node_name(&pod.spec.node_name);
        entries.insert(
            id,
            Summary { node, service: name.into(), address: address.to_string(), port: POD_PORT, is_passing },
        );
    }
    entries
}

/// Each endpoint of a synced Service is listed once under its name. Of two Services with one name, the first decides.
fn exports(kubernetes: &Kubernetes) -> Exports {
    let mut exports = Exports::default();
    for service in kubernetes.services.values() {
        let Some(slice) = kubernetes.slices.get(service.name()) else { continue };
        if service.metadata.annotations[keys::SYNC] == "false" {
            continue;
        }
        let name = &service.metadata.annotations[keys::SYNC_NAME];
        for endpoint in &slice.endpoints {
            let uid = &endpoint.target_ref.uid;
            if pod_has_its_own_entry(uid, name, kubernetes) {
                exports.left_to_their_pod += 1;
            } else if let Some(summary) = synced_entry(service, name, endpoint, kubernetes) {
                exports.entries.entry(format!("{name}_ns_{uid}")).or_insert(summary);
            }
        }
    }
    exports
}

fn pod_has_its_own_entry(uid: &str, name: &str, kubernetes: &Kubernetes) -> bool {
    let Some(pod) = kubernetes.pods.values().find(|pod| pod.metadata.uid == uid) else { return false };
    state_in_the_mesh(pod, kubernetes).entries.iter().any(|entry| entry.instance.service == name)
        || catalog_only_entries(pod, kubernetes).values().any(|entry| entry.service == name)
}

/// Gives `None` for an endpoint of a NodePort Service whose node has gone.
fn synced_entry(service: &Service, name: &str, endpoint: &Endpoint, kubernetes: &Kubernetes) -> Option<Summary> {
    let mut summary = Summary {
        node: cluster().node_name(SYNC_NODE),
        service: name.into(),
        address: endpoint.addresses[0].clone(),
        port: POD_PORT,
        is_passing: endpoint.conditions.ready == Some(true),
    };
    if service.spec.kind == ServiceType::NodePort {
        summary.address = kubernetes.nodes.get(&endpoint.node_name)?.status.addresses[0].address.clone();
        summary.port = NODE_PORT;
    }
    Some(summary)
}
