//! The answer to each key that is about the cluster.

use std::net::{IpAddr, SocketAddr};

use bytes::Bytes;
use moorline_cluster::Name;
use moorline_model::{
    address_index::{
        Listing, Scope, ServiceListing, WholeService,
        kube_proxy::{self, Caller},
    },
    annotations::settings,
    kubernetes::{Node, Service},
    registration::port_map::DialPort,
};
use moorline_stream::{
    answer::{Host, MeshedPod, SliceEndpoint, SliceEndpoints},
    key::{ClusterKey, EndpointsKey},
    wire,
};

use super::{Cluster, LastPods};

impl Cluster {
    pub fn answer(&self, key: &ClusterKey) -> Bytes {
        match key {
            ClusterKey::Ranges => wire::to_json(&self.ranges),
            ClusterKey::Address(address) => wire::to_json(&self.listing(*address)),
            ClusterKey::Endpoints(key) => wire::to_json(&self.endpoints(key)),
            ClusterKey::ExternalAddress(dialled) => wire::to_json(&self.cluster_ip_behind(*dialled)),
            ClusterKey::Audit(uid) => wire::to_json(&self.is_audited(uid)),
        }
    }

    fn is_audited(&self, uid: &str) -> bool {
        let Some(pod) = self.pod(uid) else { return false };
        settings::is_audited(pod, self.view.namespaces.get(&pod.metadata.namespace), &self.config)
    }

    fn service_at(&self, address: IpAddr) -> Option<(&Name, &Service)> {
        let name = self.addresses.service_at(address)?;
        Some((name, self.view.services.get(&name.namespace, &name.name)?))
    }

    /// What the address book would say, with what only a replica knows: the slices, and Services without pods.
    pub(super) fn listing(&self, address: IpAddr) -> Option<Listing> {
        let by_pods = self.addresses.listing(address)?.clone();
        let Some((name, service)) = self.service_at(address) else { return Some(by_pods) };
        let slices = self.slices.of(name);

        let mut listing = match by_pods {
            Listing::Service(listing) => *listing,
            _ if self.addresses.selects_any_pod(name) => return Some(Listing::OutsideMesh),
            _ => ServiceListing::without_names(service),
        };
        let mut endpoints = slices.iter().flat_map(|slice| &slice.endpoints).filter_map(|endpoint| endpoint.address());
        let has_own_endpoints = service.selector().is_none() && endpoints.clone().next().is_some();
        if listing.main.is_none() && listing.names.is_empty() && !has_own_endpoints {
            listing.main = self.stands_for_without_pods(name, service);
        }

        let leads_into_the_mesh = listing.main.is_some()
            || matches!(self.addresses.listing(address), Some(Listing::Service(_)))
            || endpoints.any(|endpoint| self.addresses.listing(endpoint).is_some_and(Listing::is_meshed_pod));
        if !leads_into_the_mesh {
            return Some(Listing::OutsideMesh);
        }
        listing.has_slices = true;
        listing.depends_on_node = kube_proxy::depends_on_node(service, &slices);
        Some(Listing::Service(listing.into()))
    }

    fn stands_for_without_pods(&self, name: &Name, service: &Service) -> Option<WholeService> {
        let last = match self.last_pods.get(name) {
            Some(LastPods::OutsideMesh) => return None,
            Some(LastPods::Meshed(last)) => Some(last),
            None => None,
        };
        let routed = self.routed.as_ref()?;
        let name_in_table = service.cluster_ips().find_map(|address| routed.cluster_ips.get(&address));
        let has_traffic_rules = routed.names.contains(&name.name) && !self.belongs_to_another_namespace(name);
        WholeService::without_pods(service, last, name_in_table.map(String::as_str), has_traffic_rules)
    }

    /// Whether the Consul service with this Service's name is evidently another team's.
    fn belongs_to_another_namespace(&self, name: &Name) -> bool {
        if let Some(owners) = self.config.consul.owners_of(&name.name) {
            return !owners.contains(&name.namespace);
        }
        self.last_pods.iter().any(|(other, last)| {
            matches!(last, LastPods::Meshed(main) if main.name == name.name) && other.namespace != name.namespace
        })
    }

    fn endpoints(&self, key: &EndpointsKey) -> SliceEndpoints {
        let address = key.cluster_ip.ip();
        // What is behind a Service outside the mesh is no sidecar's business.
        let (Some((name, service)), Some(Listing::Service(_))) = (self.service_at(address), self.listing(address))
        else {
            return SliceEndpoints::default();
        };
        let zone = self.nodes.get(&key.node).and_then(Node::zone);
        let caller = Caller { node: &key.node, zone, dials_external_address: key.dials_external_address };
        let choice = kube_proxy::choose(service, &self.slices.of(name), key.cluster_ip, caller);

        let first_addresses = |ruled_out: Vec<IpAddr>| {
            ruled_out.into_iter().filter_map(|address| self.first_address_of_meshed_pod(address)).collect()
        };
        SliceEndpoints {
            endpoints: choice.chosen.into_iter().filter_map(|address| self.endpoint_at(address)).collect(),
            ruled_out: choice.ruled_out.map(first_addresses),
            are_terminating: choice.are_terminating,
        }
    }

    /// Gives `None` for an endpoint that cannot be called safely, such as one in the cluster's ranges that is unknown.
    fn endpoint_at(&self, address: SocketAddr) -> Option<SliceEndpoint> {
        let host = Host::Address(address.ip());
        let is_outside_the_mesh = match self.addresses.listing(address.ip()) {
            Some(listing) => *listing == Listing::OutsideMesh,
            None => self.ranges.scope(address.ip()) != Scope::Own,
        };
        if is_outside_the_mesh {
            return Some(SliceEndpoint { host, port: DialPort::Plaintext(address.port()), pod: None });
        }
        let (service, port) = self.addresses.listing(address.ip())?.pod_dial_port(address.port())?;
        let pod = MeshedPod { service: service.into(), first_address: self.first_address_of_meshed_pod(address.ip())? };
        Some(SliceEndpoint { host, port, pod: Some(pod) })
    }

    fn first_address_of_meshed_pod(&self, address: IpAddr) -> Option<IpAddr> {
        if !self.addresses.listing(address)?.is_meshed_pod() {
            return None;
        }
        self.addresses.pod_at(address)?.address()
    }

    /// An address that two Services claim stands for neither, so that no tenant can take over another's calls.
    fn cluster_ip_behind(&self, dialled: SocketAddr) -> Option<SocketAddr> {
        let mut found = None;
        for external in self.external.values().flatten() {
            if external.port != dialled.port() || external.cluster_ip.is_ipv4() != dialled.is_ipv4() {
                continue;
            }
            let has_the_address = match external.address {
                Some(address) => address == dialled.ip(),
                None => self.nodes.values().any(|node| node.has_address(dialled.ip())),
            };
            if !has_the_address {
                continue;
            }
            if found.is_some_and(|other| other != external.cluster_ip) {
                return None;
            }
            found = Some(external.cluster_ip);
        }
        found
    }
}
