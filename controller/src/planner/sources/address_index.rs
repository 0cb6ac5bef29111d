//! Keeps the address index: a listing for each pod's and each Service's address.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    net::IpAddr,
    sync::Arc,
};

use ipnet::IpNet;
use moorline_cluster::{Change, ServiceIndex};
use moorline_model::{
    address_index::{self, ConsulK8sProxy, ListedPod, Listing, Page, Part, Ranges, Scope, cluster_ip::Assignment},
    config::Config,
    consul::catalog::ClusterId,
    kubernetes::{Node, Pod, Service, ServiceCidr},
};

use super::assignments::{Assignments, VirtualIpChange};
use crate::planner::{
    Name,
    catalog::{Owner, Reconciler},
    name_of,
};

/// Where Consul allocates its virtual IPs.
const VIRTUAL_RANGE: &str = "240.0.0.0/4";

/// What others have put into Consul that meshed pods may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForeignEntries {
    pub their_proxies: Vec<ConsulK8sProxy>,
    pub virtual_ips: BTreeMap<IpAddr, String>,
}

/// One copy serves all the maps that hold a pod.
type Uid = Arc<str>;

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

pub(crate) struct AddressIndex {
    cluster: ClusterId,
    is_default: bool,
    configured: Vec<IpNet>,
    state: State,
}

#[derive(Default)]
struct State {
    /// By UID, each with the names of the Services that select it.
    pods: HashMap<Uid, (Arc<Pod>, Vec<Name>)>,
    members: HashMap<Name, BTreeSet<Uid>>,
    redirected: HashSet<Uid>,
    service_ranges: BTreeMap<String, Vec<IpNet>>,
    has_service_ranges: bool,
    foreign: Option<ForeignEntries>,
    their_proxies_by_pod: HashMap<Name, Vec<ConsulK8sProxy>>,
    their_proxies_by_service: HashMap<Name, Vec<ConsulK8sProxy>>,
    /// An address has two holders for a moment when it is reused. The flag: whether this one is leaving.
    listings: BTreeMap<IpAddr, Vec<(Holder, bool, Listing)>>,
    held: HashMap<Holder, Vec<IpAddr>>,
    dirty: BTreeSet<Holder>,
    dirty_pages: BTreeSet<IpNet>,
    /// `None` when they may have changed.
    ranges: Option<Ranges>,
    is_published: bool,
    assignments: Assignments,
}

impl AddressIndex {
    pub fn new(config: &Config, cluster: ClusterId) -> Self {
        let inject = &config.connect_inject;
        let (is_default, configured) = (
            inject.enabled && inject.transparent_proxy.default_enabled,
            inject.transparent_proxy.cluster_ranges.clone(),
        );
        Self { cluster, is_default, configured, state: State::default() }
    }

    pub fn pod_changed(&mut self, change: &Change<Arc<Pod>>) {
        let state = &mut self.state;
        match change {
            Change::Put(pod) if !pod.has_ended() => {
                let uid = pod.metadata.uid.as_str();
                let uid = state.pods.get_key_value(uid).map_or_else(|| uid.into(), |(known, _)| known.clone());
                if pod.has_layer_four_sidecar() && pod.is_redirected() {
                    state.redirected.insert(uid.clone());
                }
                state.pods.entry(uid.clone()).or_default().0 = pod.clone();
                state.dirty.insert(Holder::Pod { uid });
            }
            Change::Put(pod) | Change::Gone(pod) => state.forget(&pod.metadata.uid),
            Change::Listed(uids) => {
                let gone: Vec<Uid> = state.pods.keys().filter(|uid| !uids.contains(&***uid)).cloned().collect();
                gone.iter().for_each(|uid| state.forget(uid));
            }
        }
    }

    /// `touched` are Services as they were and as they are.
    pub fn services_changed(&mut self, touched: &[Service]) {
        let state = &mut self.state;
        state.dirty.extend(touched.iter().map(name_of).map(Holder::service));
        // Until then every pod is dirty anyway.
        if !state.held.is_empty() {
            state.revisit_pods(|pod| touched.iter().any(|service| service.selects(&pod.metadata)));
        }
        state.ranges = None;
    }

    pub fn nodes_changed(&mut self) {
        self.state.ranges = None;
    }

    pub fn service_range_changed(&mut self, change: Change<ServiceCidr>) {
        let state = &mut self.state;
        match change {
            Change::Put(range) => drop(state.service_ranges.insert(range.metadata.uid, range.spec.cidrs)),
            Change::Gone(range) => drop(state.service_ranges.remove(&range.metadata.uid)),
            Change::Listed(uids) => {
                state.service_ranges.retain(|uid, _| uids.contains(uid));
                state.has_service_ranges = true;
            }
        }
        state.ranges = None;
    }

    pub fn foreign_entries_changed(&mut self, foreign: ForeignEntries) {
        let state = &mut self.state;
        let group = |name: fn(&ConsulK8sProxy) -> &String| {
            let mut groups = HashMap::<Name, Vec<ConsulK8sProxy>>::new();
            for one in &foreign.their_proxies {
                groups.entry((one.namespace.clone(), name(one).clone())).or_default().push(one.clone());
            }
            groups
        };
        let before = std::mem::replace(&mut state.their_proxies_by_pod, group(|one| &one.pod));
        let changed = state.pods.iter().filter(|(_, (pod, _))| {
            let name = (pod.metadata.namespace.clone(), pod.metadata.name.clone());
            before.get(&name) != state.their_proxies_by_pod.get(&name)
        });
        state.dirty.extend(changed.map(|(uid, _)| Holder::Pod { uid: uid.clone() }));
        let before = std::mem::replace(&mut state.their_proxies_by_service, group(|one| &one.service));
        state
            .dirty
            .extend(before.into_keys().chain(state.their_proxies_by_service.keys().cloned()).map(Holder::service));
        state.dirty.insert(Holder::Virtual);
        (state.foreign, state.ranges) = (Some(foreign), None);
    }

    pub fn take_virtual_ip_changes(&mut self) -> Vec<VirtualIpChange> {
        self.state.assignments.take_changes()
    }

    pub fn is_complete(&self) -> bool {
        self.state.foreign.is_some() && self.state.has_service_ranges
    }

    pub fn plan(&mut self, services: &ServiceIndex, nodes: &BTreeMap<String, Node>, catalog: &mut Reconciler) {
        let is_complete = self.is_complete();
        let (state, cluster) = (&mut self.state, &self.cluster);
        catalog.hold_node(&address_index::node_name(cluster), !is_complete);
        if !is_complete {
            return;
        }
        // Pods sort first, and make their Services dirty.
        while let Some(holder) = state.dirty.pop_first() {
            let listings = state.listings_of(&holder, services);
            state.set(holder, listings);
        }
        let is_wanted = self.is_default || !state.redirected.is_empty();
        if std::mem::replace(&mut state.is_published, is_wanted) != is_wanted {
            state.dirty_pages.extend(state.listings.keys().copied().map(address_index::page_of));
            state.ranges = None;
        }
        for network in std::mem::take(&mut state.dirty_pages) {
            let page = Some(state.page(network)).filter(|page| is_wanted && !page.is_empty());
            if page.is_none() && is_wanted {
                state.ranges = None;
            }
            catalog.want(
                &Owner::AddressIndex(Part::Page(network)),
                Vec::from_iter(page.map(|page| address_index::page_entry(network, page, cluster))),
            );
        }
        if state.ranges.is_none() {
            let ranges = state.work_out_ranges(&self.configured, services, nodes);
            catalog.want(
                &Owner::AddressIndex(Part::Ranges),
                Vec::from_iter(is_wanted.then(|| address_index::ranges_entry(&ranges, cluster))),
            );
            state.ranges = Some(ranges);
        }
    }
}

impl State {
    fn revisit_pods(&mut self, is_affected: impl Fn(&Pod) -> bool) {
        let affected = self.pods.iter().filter(|(_, (pod, _))| is_affected(pod));
        self.dirty.extend(affected.map(|(uid, _)| Holder::Pod { uid: uid.clone() }));
    }

    fn forget(&mut self, uid: &str) {
        let Some((_, services)) = self.pods.remove(uid) else { return };
        self.redirected.remove(uid);
        self.leave(uid, services);
        self.dirty.insert(Holder::Pod { uid: uid.into() });
    }

    fn leave(&mut self, uid: &str, services: Vec<Name>) {
        for name in services {
            if self.members.get_mut(&name).is_some_and(|members| members.remove(uid) && members.is_empty()) {
                self.members.remove(&name);
            }
            self.dirty.insert(Holder::service(name));
        }
    }

    fn listed_pod<'a>(&'a self, pod: &'a Pod, selecting: &[Name], services: &ServiceIndex) -> ListedPod<'a> {
        let counting =
            selecting.iter().filter_map(|name| services.get(&name.0, &name.1)).filter(|one| !one.is_ignored());
        let name = || (pod.metadata.namespace.clone(), pod.metadata.name.clone());
        let their_proxies =
            Some(&self.their_proxies_by_pod).filter(|all| !all.is_empty()).and_then(|all| all.get(&name()));
        ListedPod {
            pod,
            has_one_service: counting.count() == 1,
            their_proxies: their_proxies.map_or(&[], Vec::as_slice),
        }
    }

    fn listings_of(&mut self, holder: &Holder, services: &ServiceIndex) -> Vec<(IpAddr, bool, Listing)> {
        match holder {
            Holder::Pod { uid } => {
                let Some((pod, selecting)) = self.pods.get_mut(uid) else { return Vec::new() };
                let addressed = services.selecting(&pod.metadata).into_iter().filter(|service| !service.is_headless());
                let (pod, now): (_, Vec<Name>) = (pod.clone(), addressed.map(name_of).collect());
                let before = std::mem::replace(selecting, now.clone());
                self.leave(uid, before);
                for name in now {
                    self.members.entry(name.clone()).or_default().insert(uid.clone());
                    self.dirty.insert(Holder::service(name));
                }
                let (listing, is_leaving) =
                    (Listing::of_pod(self.listed_pod(&pod, &[], services)), pod.metadata.deletion_timestamp.is_some());
                pod.addresses().filter(|_| !pod.spec.host_network).map(|at| (at, is_leaving, listing.clone())).collect()
            }
            Holder::Service(name) => {
                let service = services.get(&name.0, &name.1);
                for &former in self.held.get(holder).into_iter().flatten() {
                    if !service.is_some_and(|service| service.cluster_ips().any(|own| own == former)) {
                        self.assignments.release(former, &name.1);
                    }
                }
                let Some(service) = service else { return Vec::new() };
                let members = self.members.get(&**name).into_iter().flatten().filter_map(|uid| self.pods.get(uid));
                let selected: Vec<ListedPod<'_>> =
                    members.map(|(pod, selecting)| self.listed_pod(pod, selecting, services)).collect();
                let their_proxies = self.their_proxies_by_service.get(&**name).map_or(&[][..], Vec::as_slice);
                let listing = Listing::of_service(service, &selected, their_proxies);
                let assignment = Assignment::of(&listing, &selected);
                for address in service.cluster_ips() {
                    self.assignments.set(address, &assignment);
                }
                service.cluster_ips().map(|at| (at, false, listing.clone())).collect()
            }
            Holder::Virtual => {
                let all = self.foreign.iter().flat_map(|foreign| &foreign.virtual_ips);
                all.map(|(at, name)| (*at, false, Listing::Virtual(name.clone()))).collect()
            }
        }
    }

    fn set(&mut self, holder: Holder, listings: Vec<(IpAddr, bool, Listing)>) {
        for address in self.held.remove(&holder).into_iter().flatten() {
            let Some(holders) = self.listings.get_mut(&address) else { continue };
            holders.retain(|(other, ..)| *other != holder);
            if holders.is_empty() {
                self.listings.remove(&address);
            }
            self.dirty_pages.insert(address_index::page_of(address));
        }
        for (address, is_leaving, listing) in listings {
            self.ranges.take_if(|ranges| ranges.scope(address) == Scope::Outside);
            self.held.entry(holder.clone()).or_insert_with(|| Vec::with_capacity(1)).push(address);
            self.listings.entry(address).or_insert_with(|| Vec::with_capacity(1)).push((
                holder.clone(),
                is_leaving,
                listing,
            ));
            self.dirty_pages.insert(address_index::page_of(address));
        }
    }

    fn page(&self, network: IpNet) -> Page {
        let listed = self.listings.range(network.network()..=network.broadcast()).filter_map(|(address, holders)| {
            let likeliest = holders
                .iter()
                .max_by_key(|(holder, is_leaving, listing)| (!is_leaving, *listing != Listing::OutsideMesh, holder));
            Some((*address, likeliest?.2.clone()))
        });
        listed.collect()
    }

    fn work_out_ranges(&self, configured: &[IpNet], services: &ServiceIndex, nodes: &BTreeMap<String, Node>) -> Ranges {
        let mut declared: Vec<IpNet> = self.service_ranges.values().flatten().copied().collect();
        if declared.is_empty() {
            declared = Ranges::spanning(services.iter().flat_map(Service::cluster_ips));
        }
        declared.extend(configured);
        declared.extend(VIRTUAL_RANGE.parse::<IpNet>().ok().filter(|_| self.held.contains_key(&Holder::Virtual)));
        let of_nodes = nodes.values().flat_map(|node| node.spec.pod_cidrs.iter().copied()).collect();
        Ranges::new(declared, of_nodes, self.listings.keys().copied())
    }
}
