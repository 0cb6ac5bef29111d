//! Works out a listing for each pod's and each Service's address, and does no I/O.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
};

use ipnet::IpNet;
use moorline_model::{
    address_index::{ConsulK8sProxy, ForeignEntries, ListedPod, Listing, Page, Ranges, cluster_ip::Assignment},
    config::Config,
    kubernetes::{Node, Pod, Service, ServiceCidr},
};

use crate::{index::ServiceIndex, name::Name, watch::Change};

/// Where Consul allocates its virtual IPs.
pub const VIRTUAL_RANGE: IpNet = IpNet::new_assert(IpAddr::V4(Ipv4Addr::new(240, 0, 0, 0)), 4);

/// What [`Addresses::update`] has worked out anew. The result may be the same as before.
pub enum Renewed<'a> {
    /// The listing of this address, which may also have come or gone.
    Address(IpAddr),
    Pod(&'a Listing),
    Service {
        service: &'a Service,
        listing: &'a Listing,
        assignment: &'a Assignment<'a>,
    },
    /// The Service of this name no longer has this cluster IP.
    Released {
        address: IpAddr,
        service: &'a Name,
    },
}

type Observer<'a> = dyn FnMut(Renewed<'_>) + 'a;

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
pub struct Addresses {
    pods: HashMap<Uid, TrackedPod>,
    /// The pods that each Service selects.
    members: HashMap<Name, BTreeSet<Uid>>,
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
}

impl Addresses {
    pub fn pod_changed(&mut self, change: &Change<Arc<Pod>>) {
        match change {
            Change::Put(pod) if !pod.has_ended() => {
                let uid: Uid = match self.pods.get_key_value(pod.metadata.uid.as_str()) {
                    Some((known, _)) => known.clone(),
                    None => pod.metadata.uid.as_str().into(),
                };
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
    }

    pub fn is_complete(&self) -> bool {
        self.foreign.is_some() && self.has_service_ranges
    }

    /// Works out anew what the changes so far have touched, and tells `observer` of each.
    pub fn update(&mut self, services: &ServiceIndex, observer: &mut Observer<'_>) {
        // Pods sort first, and make their Services dirty.
        while let Some(holder) = self.dirty.pop_first() {
            self.renew_claims(holder, services, observer);
        }
    }

    fn forget(&mut self, uid: &str) {
        let Some(tracked) = self.pods.remove(uid) else { return };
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

    fn renew_claims(&mut self, holder: Holder, services: &ServiceIndex, observer: &mut Observer<'_>) {
        let former_addresses = self.withdraw_claims(&holder);
        match &holder {
            Holder::Pod { uid } => self.claim_for_pod(uid, services, observer),
            Holder::Service(name) => self.claim_for_service(name, &former_addresses, services, observer),
            Holder::Virtual => {
                let mut listings = Vec::new();
                if let Some(ForeignEntries { virtual_ips, imported, .. }) = &self.foreign {
                    for (address, name) in virtual_ips {
                        listings.push((*address, Listing::Virtual(name.clone())));
                    }
                    for (address, service) in imported {
                        listings.push((*address, Listing::Imported(service.clone().into())));
                    }
                }
                for (address, listing) in listings {
                    self.add_claim(address, Claim { holder: Holder::Virtual, is_leaving: false, listing });
                }
            }
        }
        for address in former_addresses.iter().chain(self.addresses.get(&holder).into_iter().flatten()) {
            observer(Renewed::Address(*address));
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
        }
        addresses
    }

    fn add_claim(&mut self, address: IpAddr, claim: Claim) {
        // Nearly all of these lists have one item, and a new `Vec` would take room for four.
        self.addresses.entry(claim.holder.clone()).or_insert_with(|| Vec::with_capacity(1)).push(address);
        self.claims.entry(address).or_insert_with(|| Vec::with_capacity(1)).push(claim);
    }

    fn claim_for_pod(&mut self, uid: &Uid, services: &ServiceIndex, observer: &mut Observer<'_>) {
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
        observer(Renewed::Pod(&listing));
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        for address in pod.addresses() {
            self.add_claim(
                address,
                Claim { holder: Holder::Pod { uid: uid.clone() }, is_leaving, listing: listing.clone() },
            );
        }
    }

    fn claim_for_service(
        &mut self,
        name: &Name,
        former_addresses: &[IpAddr],
        services: &ServiceIndex,
        observer: &mut Observer<'_>,
    ) {
        let service = services.get(&name.namespace, &name.name);
        for &former in former_addresses {
            if !service.is_some_and(|service| service.cluster_ips().any(|own| own == former)) {
                observer(Renewed::Released { address: former, service: name });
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
        observer(Renewed::Service { service, listing: &listing, assignment: &assignment });
        for address in service.cluster_ips() {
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

    pub fn all(&self) -> impl Iterator<Item = IpAddr> {
        self.claims.keys().copied()
    }

    pub fn listing(&self, address: IpAddr) -> Option<&Listing> {
        Some(&self.claim(address)?.listing)
    }

    /// The Service whose cluster IP this is.
    pub fn service_at(&self, address: IpAddr) -> Option<&Name> {
        match &self.claim(address)?.holder {
            Holder::Service(name) => Some(name),
            Holder::Pod { .. } | Holder::Virtual => None,
        }
    }

    pub fn pod_at(&self, address: IpAddr) -> Option<&Pod> {
        match &self.claim(address)?.holder {
            Holder::Pod { uid } => self.pod(uid),
            Holder::Service(_) | Holder::Virtual => None,
        }
    }

    /// A pod that has ended is not here.
    pub fn pod(&self, uid: &str) -> Option<&Pod> {
        Some(&self.pods.get(uid)?.pod)
    }

    pub fn selects_any_pod(&self, service: &Name) -> bool {
        self.members.contains_key(service)
    }

    fn claim(&self, address: IpAddr) -> Option<&Claim> {
        self.claims.get(&address)?.iter().max_by_key(|claim| claim.priority())
    }

    pub fn page(&self, network: IpNet) -> Page {
        let mut page = Page::new();
        for (address, claims) in self.claims.range(network.network()..=network.broadcast()) {
            if let Some(claim) = claims.iter().max_by_key(|claim| claim.priority()) {
                page.insert(*address, claim.listing.clone());
            }
        }
        page
    }

    /// This goes through every address.
    pub fn ranges<'a>(
        &self,
        config: &Config,
        services: &ServiceIndex,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Ranges {
        let mut declared: Vec<IpNet> = self.service_ranges.values().flatten().copied().collect();
        if declared.is_empty() {
            declared = Ranges::spanning(services.iter().flat_map(Service::cluster_ips));
        }
        declared.extend(&config.connect_inject.transparent_proxy.cluster_ranges);
        if self.addresses.contains_key(&Holder::Virtual) {
            declared.push(VIRTUAL_RANGE);
        }
        let of_nodes = nodes.flat_map(|node| node.spec.pod_cidrs.iter().copied()).collect();
        let mut ranges = Ranges::new(declared, of_nodes, self.all());
        ranges.leave_out(&config.connect_inject.transparent_proxy.outside_ranges);
        ranges
    }
}
