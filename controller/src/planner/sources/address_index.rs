//! Keeps the address book in Consul's catalog where one is wanted, and the cluster IPs in its table of virtual IPs.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use ipnet::IpNet;
use moorline_cluster::{
    Change,
    addresses::{Addresses, Renewed},
};
use moorline_model::{
    address_index::{self, ForeignEntries, Part, Ranges},
    consul::catalog::ClusterId,
    kubernetes::{Pod, Service, ServiceCidr},
};

use super::assignments::{Assignments, VirtualIpChange};
use crate::planner::{
    Surroundings,
    catalog::{Owner, Reconciler},
};

#[derive(Default)]
pub(crate) struct AddressIndex {
    addresses: Addresses,
    /// The UIDs of the redirected pods whose sidecars know of no discovery stream.
    readers: HashSet<String>,
    has_book: bool,
    dirty_pages: BTreeSet<IpNet>,
    /// This is `None` when the ranges may have changed.
    ranges: Option<Ranges>,
    is_published: bool,
    assignments: Assignments,
}

impl AddressIndex {
    pub fn pod_changed(&mut self, change: &Change<Arc<Pod>>) {
        self.addresses.pod_changed(change);
        match change {
            Change::Put(pod) if !pod.has_ended() && pod.needs_the_address_book() => {
                self.readers.insert(pod.metadata.uid.clone());
            }
            Change::Put(pod) | Change::Gone(pod) => {
                self.readers.remove(&pod.metadata.uid);
            }
            Change::Listed(uids) => self.readers.retain(|uid| uids.contains(uid)),
        }
    }

    /// `touched` are Services as they were and as they are.
    pub fn services_changed(&mut self, touched: &[Service]) {
        self.addresses.services_changed(touched);
        self.ranges = None;
    }

    pub fn book_found(&mut self) {
        self.has_book = true;
    }

    pub fn has_book(&self) -> bool {
        self.has_book
    }

    pub fn nodes_changed(&mut self) {
        self.ranges = None;
    }

    pub fn service_range_changed(&mut self, change: Change<ServiceCidr>) {
        self.addresses.service_range_changed(change);
        self.ranges = None;
    }

    pub fn foreign_entries_changed(&mut self, foreign: ForeignEntries) {
        self.addresses.foreign_entries_changed(foreign);
        self.ranges = None;
    }

    pub fn take_virtual_ip_changes(&mut self) -> Vec<VirtualIpChange> {
        self.assignments.take_changes()
    }

    pub fn is_complete(&self) -> bool {
        self.addresses.is_complete()
    }

    pub fn plan(&mut self, surroundings: Surroundings<'_>, catalog: &mut Reconciler) {
        let Surroundings { config, cluster, view, nodes } = surroundings;
        catalog.pause_node(&address_index::node_name(cluster), !self.is_complete());
        if !self.is_complete() {
            return;
        }
        self.addresses.update(&view.services, &mut |renewed| match renewed {
            Renewed::Address(address) => {
                self.dirty_pages.insert(address_index::page_of(address));
                self.ranges.take_if(|ranges| ranges.lack(address));
            }
            Renewed::Service { service, assignment, .. } => {
                for address in service.cluster_ips() {
                    self.assignments.set(address, assignment);
                }
            }
            Renewed::Released { address, service } => self.assignments.release(address, &service.name),
            Renewed::Pod(_) => {}
        });

        let is_needed = config.connect_inject.address_book.is_kept(self.has_book, !self.readers.is_empty());
        self.has_book = is_needed;
        if self.is_published != is_needed {
            self.is_published = is_needed;
            self.dirty_pages.extend(self.addresses.all().map(address_index::page_of));
            self.ranges = None;
        }
        self.plan_pages(cluster, catalog);
        if self.ranges.is_none() {
            let ranges = self.addresses.ranges(config, &view.services, nodes.values());
            let entries = if is_needed { vec![address_index::ranges_entry(&ranges, cluster)] } else { Vec::new() };
            catalog.want(&Owner::AddressIndex(Part::Ranges), entries);
            self.ranges = Some(ranges);
        }
    }

    fn plan_pages(&mut self, cluster: &ClusterId, catalog: &mut Reconciler) {
        for network in std::mem::take(&mut self.dirty_pages) {
            let mut entries = Vec::new();
            if self.is_published {
                let page = self.addresses.page(network);
                if page.is_empty() {
                    // These may have been the last addresses of a shared range.
                    self.ranges = None;
                } else {
                    entries.push(address_index::page_entry(network, page, cluster));
                }
            }
            catalog.want(&Owner::AddressIndex(Part::Page(network)), entries);
        }
    }
}
