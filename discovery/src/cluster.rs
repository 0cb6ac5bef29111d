//! Answers the keys that are about the cluster, from caches of its objects. This does no I/O.

mod answers;
mod slices;
#[cfg(test)]
mod tests;
pub(crate) mod watches;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use moorline_cluster::{
    Change, Name, View,
    addresses::{Addresses, Renewed},
};
use moorline_model::{
    address_index::{
        ForeignEntries, Listing, Ranges, WholeService,
        kube_proxy::{self, ExternalAddress},
    },
    config::Config,
    consul::peering::ImportedService,
    contract::keys,
    kubernetes::{EndpointSlice, Namespace, Node, Pod, PodParts, Service, ServiceCidr},
    registration::sync,
    text::value,
};
use slices::Slices;

/// What a watch has seen.
pub(crate) enum Input {
    Pod(Box<Change<Pod>>),
    Service(Box<Change<Service>>),
    Slice(Box<Change<EndpointSlice>>),
    Node(Box<Change<Node>>),
    Namespace(Box<Change<Namespace>>),
    ServiceRange(Box<Change<ServiceCidr>>),
    ForeignEntries(ForeignEntries),
    RoutedServices(RoutedServices),
    ImportedServices(BTreeMap<IpAddr, ImportedService>),
}

/// The services that have a resolver, a splitter or a router. Calls to them can succeed though they have no instance.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct RoutedServices {
    pub names: BTreeSet<String>,
    pub virtual_ips: BTreeMap<IpAddr, String>,
    pub cluster_ips: BTreeMap<IpAddr, String>,
}

/// What may have changed for subscribers.
#[derive(Default)]
pub(crate) struct Changes {
    pub addresses: HashSet<IpAddr>,
    /// Whether the ranges, the nodes or the external addresses have changed.
    pub ranges: bool,
    /// Whether a node's zone may have changed, on which any Service's endpoints may depend.
    pub nodes: bool,
    /// Whether a namespace has changed, and the UIDs of the pods that have. Both matter only to audit mode.
    pub namespaces: bool,
    pub pods: HashSet<String>,
    /// The Consul services for which the leader is about to write entries.
    pub consul_services: HashSet<String>,
}

/// What a Service was when it last had pods.
enum LastPods {
    Meshed(WholeService),
    OutsideMesh,
}

#[derive(Default)]
pub(crate) struct Cluster {
    config: Config,
    pod_parts: PodParts,
    view: View,
    addresses: Addresses,
    slices: Slices,
    nodes: BTreeMap<String, Node>,
    foreign: Option<ForeignEntries>,
    routed: Option<RoutedServices>,
    imported: BTreeMap<IpAddr, ImportedService>,
    /// The pods that should have a stream, by UID.
    sidecars: HashSet<String>,
    last_pods: HashMap<Name, LastPods>,
    /// The external addresses of the Services that are in the mesh.
    external: BTreeMap<Name, Vec<ExternalAddress>>,
    ranges: Ranges,
    /// The Services whose answers are to be worked out again.
    dirty_services: BTreeSet<Name>,
    changes: Changes,
    has_pods: bool,
    has_services: bool,
    has_nodes: bool,
    has_service_ranges: bool,
}

impl Cluster {
    pub fn new(config: Config) -> Self {
        Self { config, changes: Changes { ranges: true, ..Changes::default() }, ..Self::default() }
    }

    pub fn has_listed_kubernetes(&self) -> bool {
        let has_namespaces = self.view.is_complete() || !self.config.connect_inject.allow_audit;
        let has_addresses = self.has_pods && self.has_services && self.has_nodes && self.has_service_ranges;
        has_addresses && self.slices.are_listed() && has_namespaces
    }

    /// Until this is so, an address that the caches lack may well exist, so nothing is answered.
    pub fn is_complete(&self) -> bool {
        self.has_listed_kubernetes() && self.addresses.is_complete()
    }

    pub fn sidecars(&self) -> &HashSet<String> {
        &self.sidecars
    }

    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        self.addresses.pod(uid)
    }

    pub fn take(&mut self, input: Input) {
        match input {
            Input::Pod(change) => {
                let change = change.map(|pod| self.pod_parts.keep(pod));
                self.pod_changed(&change);
            }
            Input::Service(change) => {
                self.has_services |= matches!(*change, Change::Listed(_));
                let touched = self.view.apply_service(*change);
                self.addresses.services_changed(&touched);
                self.dirty_services.extend(touched.iter().map(|service| Name::of(&service.metadata)));
                self.changes.ranges = true;
            }
            Input::Slice(change) => self.dirty_services.extend(self.slices.apply(*change)),
            Input::Node(change) => self.node_changed(*change),
            Input::Namespace(change) => {
                self.view.apply_namespace(*change);
                self.changes.namespaces = true;
            }
            Input::ServiceRange(change) => {
                self.has_service_ranges |= matches!(*change, Change::Listed(_));
                self.addresses.service_range_changed(*change);
                self.changes.ranges = true;
            }
            Input::ForeignEntries(foreign) => {
                self.foreign = Some(foreign);
                self.consul_changed();
            }
            Input::ImportedServices(imported) => {
                self.imported = imported;
                self.consul_changed();
            }
            Input::RoutedServices(routed) => {
                self.routed = Some(routed);
                self.consul_changed();
                let all = self.view.services.iter().map(|service| Name::of(&service.metadata));
                self.dirty_services.extend(all);
            }
        }
    }

    fn pod_changed(&mut self, change: &Change<Arc<Pod>>) {
        match change {
            Change::Put(pod) if pod.should_have_a_stream() => {
                self.sidecars.insert(pod.metadata.uid.clone());
            }
            Change::Put(pod) | Change::Gone(pod) => {
                self.sidecars.remove(&pod.metadata.uid);
            }
            Change::Listed(uids) => {
                self.has_pods = true;
                self.sidecars.retain(|uid| uids.contains(uid));
            }
        }
        if let Change::Put(pod) | Change::Gone(pod) = change {
            if self.config.connect_inject.allow_audit {
                self.changes.pods.insert(pod.metadata.uid.clone());
            }
            // The listing is gone with the pod, so its names are noted first.
            if let Some(listing) = pod.address().and_then(|address| self.addresses.listing(address)) {
                self.changes.note_names(listing);
            }
            let catalog_only = value::list(pod.metadata.annotation(keys::katalog::NAMES).unwrap_or_default());
            self.changes.consul_services.extend(catalog_only.map(String::from));
        }
        self.addresses.pod_changed(change);
    }

    fn node_changed(&mut self, change: Change<Node>) {
        match change {
            Change::Put(node) => {
                let is_same = self.nodes.get(&node.metadata.name).is_some_and(|known| known.is_like(&node));
                self.nodes.insert(node.metadata.name.clone(), node);
                if is_same {
                    return;
                }
            }
            Change::Gone(node) => {
                self.nodes.remove(&node.metadata.name);
            }
            Change::Listed(uids) => {
                self.has_nodes = true;
                self.nodes.retain(|_, node| uids.contains(&node.metadata.uid));
            }
        }
        self.changes.ranges = true;
        self.changes.nodes = true;
    }

    fn consul_changed(&mut self) {
        let (Some(foreign), Some(routed)) = (&self.foreign, &self.routed) else { return };
        let mut both = foreign.clone();
        both.virtual_ips.extend(routed.virtual_ips.clone());
        both.imported = self.imported.clone();
        self.addresses.foreign_entries_changed(both);
        self.changes.ranges = true;
    }

    /// Works out what the inputs so far have changed. That is nothing, until everything has been listed whole.
    pub fn update(&mut self) -> Changes {
        if !self.is_complete() {
            return Changes::default();
        }
        self.update_addresses();
        for address in &self.changes.addresses {
            self.dirty_services.extend(self.slices.written_by_hand_with(*address).cloned());
        }
        for name in std::mem::take(&mut self.dirty_services) {
            self.update_service(name);
        }
        if self.changes.ranges {
            self.ranges = self.addresses.ranges(&self.config, &self.view.services, self.nodes.values());
            for external in self.external.values().flatten() {
                self.ranges.add_external(external);
            }
        }
        std::mem::take(&mut self.changes)
    }

    fn update_addresses(&mut self) {
        self.addresses.update(&self.view.services, &mut |renewed| match renewed {
            Renewed::Address(address) => {
                self.changes.addresses.insert(address);
                self.changes.ranges = self.changes.ranges || self.ranges.lack(address);
            }
            Renewed::Pod(listing) => self.changes.note_names(listing),
            Renewed::Service { service, .. } => {
                self.dirty_services.insert(Name::of(&service.metadata));
            }
            Renewed::Released { service, .. } => {
                self.last_pods.remove(service);
            }
        });
    }

    fn update_service(&mut self, name: Name) {
        let Some(service) = self.view.services.get(&name.namespace, &name.name) else {
            self.external.remove(&name);
            return;
        };
        self.changes.addresses.extend(service.cluster_ips());
        self.changes.consul_services.extend(sync::exported_name(service, &self.config));
        let Some(cluster_ip) = service.cluster_ips().next() else { return };

        match self.addresses.listing(cluster_ip) {
            Some(Listing::Service(listing)) => {
                if let Some(main) = &listing.main {
                    self.last_pods.insert(name.clone(), LastPods::Meshed(main.clone()));
                }
            }
            _ if self.addresses.selects_any_pod(&name) => {
                self.last_pods.insert(name.clone(), LastPods::OutsideMesh);
            }
            _ => {}
        }

        let mut external = Vec::new();
        if matches!(self.listing(cluster_ip), Some(Listing::Service(_))) {
            external = kube_proxy::external_addresses(service);
        }
        if self.external.get(&name).map_or(&[][..], Vec::as_slice) != external {
            self.changes.ranges = true;
            if external.is_empty() {
                self.external.remove(&name);
            } else {
                self.external.insert(name, external);
            }
        }
    }
}

impl Changes {
    fn note_names(&mut self, listing: &Listing) {
        if let Listing::Pod { names, .. } = listing {
            self.consul_services.extend(names.iter().map(|(name, _)| name.clone()));
        }
    }
}
