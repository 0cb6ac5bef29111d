//! Keeps the address index: a listing for each pod's and each Service's address.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use moorline_cluster::{Change, ServiceIndex};
use moorline_model::{
    address_index::{self, ConsulK8sProxy, ListedPod, Listing, Page, Part, Ranges, Scope, cluster_ip::Assignment},
    consul::catalog::ClusterId,
    kubernetes::{Pod, Service, ServiceCidr},
};

use super::assignments::{Assignments, VirtualIpChange};
use crate::planner::{
    Name, Surroundings,
    catalog::{Owner, Reconciler},
};

/// Where Consul allocates its virtual IPs.
const VIRTUAL_RANGE: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(240, 0, 0, 0)), 4);

/// What others have put into Consul that meshed pods may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForeignEntries {
    pub their_proxies: Vec<ConsulK8sProxy>,
    pub virtual_ips: BTreeMap<IpAddr, String>,
}

/// One copy serves all the maps that hold a pod.
type Uid = Arc<str>;

/// What an address belongs to.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Holder {
    Pod { uid: Uid },
    Service(Box<Name>),
    Virtual,
}

impl Holder {
    fn service(name: Name) -> Self {
        Self::Service(name.into())
    }
}

/// What one holder says of one of its addresses.
struct Claim {
    holder: Holder,
    /// Whether the holder is a terminating pod.
    is_leaving: bool,
    listing: Listing,
}

/// Which of several claims to one address counts. The fields are compared in their order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Priority<'a> {
    stays: bool,
    keeps_calls_in_the_mesh: bool,
    /// This only makes the choice the same on every replica.
    holder: &'a Holder,
}

impl Claim {
    fn priority(&self) -> Priority<'_> {
        Priority {
            stays: !self.is_leaving,
            keeps_calls_in_the_mesh: self.listing != Listing::OutsideMesh,
            holder: &self.holder,
        }
    }
}

#[derive(Default)]
struct TrackedPod {
    pod: Arc<Pod>,
    /// The Services with a cluster IP that select it.
    selecting: Vec<Name>,
}

#[derive(Default)]
pub(crate) struct AddressIndex {
    pods: HashMap<Uid, TrackedPod>,
    /// The pods that each Service selects.
    members: HashMap<Name, BTreeSet<Uid>>,
    /// The pods whose sidecars read the address index.
    redirected: HashSet<Uid>,
    /// The ranges of each ServiceCIDR, by its UID.
    service_ranges: BTreeMap<String, Vec<IpNet>>,
    has_service_ranges: bool,
    foreign: Option<ForeignEntries>,
    their_proxies_by_pod: HashMap<Name, Vec<ConsulK8sProxy>>,
    their_proxies_by_service: HashMap<Name, Vec<ConsulK8sProxy>>,
    /// An address has two claims for a moment when it is reused.
    claims: BTreeMap<IpAddr, Vec<Claim>>,
    addresses: HashMap<Holder, Vec<IpAddr>>,
    dirty: BTreeSet<Holder>,
    dirty_pages: BTreeSet<IpNet>,
    /// This is `None` when the ranges may have changed.
    ranges: Option<Ranges>,
    is_published: bool,
    assignments: Assignments,
}

impl AddressIndex {
    pub fn pod_changed(&mut self, change: &Change<Arc<Pod>>) {
        match change {
            Change::Put(pod) if !pod.has_ended() => {
                let uid: Uid = match self.pods.get_key_value(pod.metadata.uid.as_str()) {
                    Some((known, _)) => known.clone(),
                    None => pod.metadata.uid.as_str().into(),
                };
                if pod.has_layer_four_sidecar() && pod.is_redirected() {
                    self.redirected.insert(uid.clone());
                }
                self.pods.entry(uid.clone()).or_default().pod = pod.clone();
                self.dirty.insert(Holder::Pod { uid });
            }
            Change::Put(pod) | Change::Gone(pod) => self.forget(&pod.metadata.uid),
            Change::Listed(uids) => {
                let gone: Vec<Uid> = self.pods.keys().filter(|uid| !uids.contains(uid.as_ref())).cloned().collect();
                for uid in gone {
                    self.forget(&uid);
                }
            }
        }
    }

    /// `touched` are Services as they were and as they are.
    pub fn services_changed(&mut self, touched: &[Service]) {
        for service in touched {
            self.dirty.insert(Holder::service(Name::of(&service.metadata)));
        }
        // Before the first plan, every pod is dirty anyway.
        if !self.addresses.is_empty() {
            for (uid, TrackedPod { pod, .. }) in &self.pods {
                if touched.iter().any(|service| service.selects(&pod.metadata)) {
                    self.dirty.insert(Holder::Pod { uid: uid.clone() });
                }
            }
        }
        self.ranges = None;
    }

    pub fn nodes_changed(&mut self) {
        self.ranges = None;
    }

    pub fn service_range_changed(&mut self, change: Change<ServiceCidr>) {
        match change {
            Change::Put(range) => {
                self.service_ranges.insert(range.metadata.uid, range.spec.cidrs);
            }
            Change::Gone(range) => {
                self.service_ranges.remove(&range.metadata.uid);
            }
            Change::Listed(uids) => {
                self.service_ranges.retain(|uid, _| uids.contains(uid));
                self.has_service_ranges = true;
            }
        }
        self.ranges = None;
    }

    pub fn foreign_entries_changed(&mut self, foreign: ForeignEntries) {
        let mut by_pod = HashMap::<Name, Vec<ConsulK8sProxy>>::new();
        let mut by_service = HashMap::<Name, Vec<ConsulK8sProxy>>::new();
        for proxy in &foreign.their_proxies {
            by_pod.entry(Name::new(&proxy.namespace, &proxy.pod)).or_default().push(proxy.clone());
            by_service.entry(Name::new(&proxy.namespace, &proxy.service)).or_default().push(proxy.clone());
        }

        for (uid, TrackedPod { pod, .. }) in &self.pods {
            let name = Name::of(&pod.metadata);
            if by_pod.get(&name) != self.their_proxies_by_pod.get(&name) {
                self.dirty.insert(Holder::Pod { uid: uid.clone() });
            }
        }
        for name in self.their_proxies_by_service.keys().chain(by_service.keys()) {
            self.dirty.insert(Holder::service(name.clone()));
        }
        self.dirty.insert(Holder::Virtual);

        self.their_proxies_by_pod = by_pod;
        self.their_proxies_by_service = by_service;
        self.foreign = Some(foreign);
        self.ranges = None;
    }

    pub fn take_virtual_ip_changes(&mut self) -> Vec<VirtualIpChange> {
        self.assignments.take_changes()
    }

    pub fn is_complete(&self) -> bool {
        self.foreign.is_some() && self.has_service_ranges
    }

    pub fn plan(&mut self, surroundings: Surroundings<'_>, catalog: &mut Reconciler) {
        let Surroundings { config, cluster, view, .. } = surroundings;
        catalog.pause_node(&address_index::node_name(cluster), !self.is_complete());
        if !self.is_complete() {
            return;
        }
        // Pods sort first, and make their Services dirty.
        while let Some(holder) = self.dirty.pop_first() {
            self.renew_claims(holder, &view.services);
        }

        // A cluster in which no pod is redirected, or is about to be, needs no address index.
        let inject = &config.connect_inject;
        let is_needed = (inject.enabled && inject.transparent_proxy.default_enabled) || !self.redirected.is_empty();
        if self.is_published != is_needed {
            self.is_published = is_needed;
            self.dirty_pages.extend(self.claims.keys().copied().map(address_index::page_of));
            self.ranges = None;
        }
        self.plan_pages(cluster, catalog);
        if self.ranges.is_none() {
            let ranges = self.work_out_ranges(surroundings);
            let entries = if is_needed { vec![address_index::ranges_entry(&ranges, cluster)] } else { Vec::new() };
            catalog.want(&Owner::AddressIndex(Part::Ranges), entries);
            self.ranges = Some(ranges);
        }
    }

    fn plan_pages(&mut self, cluster: &ClusterId, catalog: &mut Reconciler) {
        for network in std::mem::take(&mut self.dirty_pages) {
            let mut entries = Vec::new();
            if self.is_published {
                let page = self.page(network);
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

    fn forget(&mut self, uid: &str) {
        let Some(tracked) = self.pods.remove(uid) else { return };
        self.redirected.remove(uid);
        self.leave(uid, tracked.selecting);
        self.dirty.insert(Holder::Pod { uid: uid.into() });
    }

    /// Takes the pod out of the members of these Services.
    fn leave(&mut self, uid: &str, services: Vec<Name>) {
        for name in services {
            if let Some(members) = self.members.get_mut(&name) {
                members.remove(uid);
                if members.is_empty() {
                    self.members.remove(&name);
                }
            }
            self.dirty.insert(Holder::service(name));
        }
    }

    fn renew_claims(&mut self, holder: Holder, services: &ServiceIndex) {
        let former_addresses = self.withdraw_claims(&holder);
        match &holder {
            Holder::Pod { uid } => self.claim_for_pod(uid, services),
            Holder::Service(name) => self.claim_for_service(name, &former_addresses, services),
            Holder::Virtual => {
                let virtual_ips = self.foreign.as_ref().map(|foreign| foreign.virtual_ips.clone()).unwrap_or_default();
                for (address, name) in virtual_ips {
                    self.add_claim(
                        address,
                        Claim { holder: Holder::Virtual, is_leaving: false, listing: Listing::Virtual(name) },
                    );
                }
            }
        }
    }

    /// Gives the addresses that the holder had.
    fn withdraw_claims(&mut self, holder: &Holder) -> Vec<IpAddr> {
        let addresses = self.addresses.remove(holder).unwrap_or_default();
        for address in &addresses {
            let Some(claims) = self.claims.get_mut(address) else { continue };
            claims.retain(|claim| claim.holder != *holder);
            if claims.is_empty() {
                self.claims.remove(address);
            }
            self.dirty_pages.insert(address_index::page_of(*address));
        }
        addresses
    }

    fn add_claim(&mut self, address: IpAddr, claim: Claim) {
        if self.ranges.as_ref().is_some_and(|ranges| ranges.scope(address) == Scope::Outside) {
            self.ranges = None;
        }
        // Nearly all of these lists have one item, and a new `Vec` would take room for four.
        self.addresses.entry(claim.holder.clone()).or_insert_with(|| Vec::with_capacity(1)).push(address);
        self.claims.entry(address).or_insert_with(|| Vec::with_capacity(1)).push(claim);
        self.dirty_pages.insert(address_index::page_of(address));
    }

    fn claim_for_pod(&mut self, uid: &Uid, services: &ServiceIndex) {
        let Some(tracked) = self.pods.get_mut(uid) else { return };
        let pod = tracked.pod.clone();
        let with_cluster_ip = services.selecting(&pod.metadata).into_iter().filter(|service| !service.is_headless());
        let selecting: Vec<Name> = with_cluster_ip.map(|service| Name::of(&service.metadata)).collect();
        let selected_before = std::mem::replace(&mut tracked.selecting, selecting.clone());
        self.leave(uid, selected_before);
        for name in selecting {
            self.members.entry(name.clone()).or_default().insert(uid.clone());
            self.dirty.insert(Holder::service(name));
        }

        // Such a pod's address is its node's.
        if pod.spec.host_network {
            return;
        }
        let listing = Listing::of_pod(self.listed_pod(&pod, &[], services));
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        for address in pod.addresses() {
            self.add_claim(
                address,
                Claim { holder: Holder::Pod { uid: uid.clone() }, is_leaving, listing: listing.clone() },
            );
        }
    }

    fn claim_for_service(&mut self, name: &Name, former_addresses: &[IpAddr], services: &ServiceIndex) {
        let service = services.get(&name.namespace, &name.name);
        for &former in former_addresses {
            if !service.is_some_and(|service| service.cluster_ips().any(|own| own == former)) {
                self.assignments.release(former, &name.name);
            }
        }
        let Some(service) = service else { return };

        let mut selected = Vec::new();
        for uid in self.members.get(name).into_iter().flatten() {
            if let Some(TrackedPod { pod, selecting }) = self.pods.get(uid) {
                selected.push(self.listed_pod(pod, selecting, services));
            }
        }
        let their_proxies = self.their_proxies_by_service.get(name).map_or(&[][..], Vec::as_slice);
        let listing = Listing::of_service(service, &selected, their_proxies);
        let assignment = Assignment::of(&listing, &selected);
        for address in service.cluster_ips() {
            self.assignments.set(address, &assignment);
            self.add_claim(
                address,
                Claim { holder: Holder::service(name.clone()), is_leaving: false, listing: listing.clone() },
            );
        }
    }

    fn listed_pod<'a>(&'a self, pod: &'a Pod, selecting: &[Name], services: &ServiceIndex) -> ListedPod<'a> {
        let selecting = selecting.iter().filter_map(|name| services.get(&name.namespace, &name.name));
        let has_one_service = selecting.filter(|service| !service.is_ignored()).count() == 1;
        let mut their_proxies: &[ConsulK8sProxy] = &[];
        // Most clusters have no pod of consul-k8s's, and are spared making the name.
        if !self.their_proxies_by_pod.is_empty()
            && let Some(found) = self.their_proxies_by_pod.get(&Name::of(&pod.metadata))
        {
            their_proxies = found;
        }
        ListedPod { pod, has_one_service, their_proxies }
    }

    fn page(&self, network: IpNet) -> Page {
        let mut page = Page::new();
        for (address, claims) in self.claims.range(network.network()..=network.broadcast()) {
            if let Some(claim) = claims.iter().max_by_key(|claim| claim.priority()) {
                page.insert(*address, claim.listing.clone());
            }
        }
        page
    }

    fn work_out_ranges(&self, Surroundings { config, view, nodes, .. }: Surroundings<'_>) -> Ranges {
        let mut declared: Vec<IpNet> = self.service_ranges.values().flatten().copied().collect();
        if declared.is_empty() {
            declared = Ranges::spanning(view.services.iter().flat_map(Service::cluster_ips));
        }
        declared.extend(&config.connect_inject.transparent_proxy.cluster_ranges);
        if self.addresses.contains_key(&Holder::Virtual) {
            declared.push(VIRTUAL_RANGE);
        }
        let of_nodes = nodes.values().flat_map(|node| node.spec.pod_cidrs.iter().copied()).collect();
        Ranges::new(declared, of_nodes, self.claims.keys().copied())
    }
}
