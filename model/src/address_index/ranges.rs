//! Which addresses are the cluster's.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::kube_proxy::ExternalAddress;
use crate::text::json::is_default;

/// With at most this many ranges of each kind, they fit an entry's meta.
const MAX_RANGES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranges {
    /// These hold only pods and Services.
    own: Vec<IpNet>,
    /// These hold pods that lie in no known range, and perhaps other hosts.
    shared: Vec<IpNet>,
    /// The operator has said that these hold no pod and no Service, even where they lie in one of the others.
    #[serde(skip_serializing_if = "is_default")]
    outside: Vec<IpNet>,
    /// The node ports and the external addresses of Services in the mesh. The address book has neither.
    #[serde(skip_serializing_if = "is_default")]
    node_ports: BTreeSet<u16>,
    #[serde(skip_serializing_if = "is_default")]
    external: BTreeSet<IpAddr>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    /// An address that the address index lacks is refused.
    Own,
    /// An address that the address index lacks is another host's. A meshed pod is in the address index before it listens.
    Shared,
    Outside,
}

impl Ranges {
    /// `declared` are the ranges of Services and those in the chart; `listed` are all addresses in the address index.
    pub fn new(declared: Vec<IpNet>, of_nodes: Vec<IpNet>, listed: impl Iterator<Item = IpAddr>) -> Self {
        let mut own = IpNet::aggregate(&[declared.clone(), of_nodes].concat());
        if own.len() > MAX_RANGES {
            own = IpNet::aggregate(&declared);
            own.truncate(MAX_RANGES);
        }

        let mut shared = Vec::new();
        for address in listed {
            if !contains(&own, address) {
                shared.push(likely_network_of(address));
            }
        }
        shared.dedup();
        shared = IpNet::aggregate(&shared);
        while shared.len() > MAX_RANGES {
            let doubled = shared.iter().map(|range| range.supernet().unwrap_or(*range)).collect();
            shared = IpNet::aggregate(&doubled);
        }
        Self { own, shared, ..Self::default() }
    }

    pub fn leave_out(&mut self, outside: &[IpNet]) {
        self.outside = IpNet::aggregate(&outside.to_vec());
        self.outside.truncate(MAX_RANGES);
    }

    pub fn add_external(&mut self, external: &ExternalAddress) {
        match external.address {
            Some(address) => self.external.insert(address),
            None => self.node_ports.insert(external.port),
        };
    }

    /// Whether `dialled` may be an external address of a Service in the mesh.
    pub fn may_be_external_address(&self, dialled: SocketAddr) -> bool {
        let address = dialled.ip();
        if contains(&self.own, address) || contains(&self.outside, address) {
            return false;
        }
        self.node_ports.contains(&dialled.port()) || self.external.contains(&address)
    }

    /// Adds to the address book's ranges what only a stream has said.
    pub fn keep_external_addresses_of(&mut self, earlier: &Self) {
        self.node_ports.clone_from(&earlier.node_ports);
        self.external.clone_from(&earlier.external);
    }

    /// Whether these ranges must be worked out again now that the address index lists `address`.
    pub fn lack(&self, address: IpAddr) -> bool {
        !contains(&self.own, address) && !contains(&self.shared, address)
    }

    /// The smallest range of each family that holds all `cluster_ips`, for an API server that does not tell its
    /// Service range. It lies within that range, and soon fills it, as the addresses are drawn at random.
    pub fn spanning(cluster_ips: impl Iterator<Item = IpAddr>) -> Vec<IpNet> {
        let mut ipv4 = None;
        let mut ipv6 = None;
        for address in cluster_ips {
            let of_family = if address.is_ipv4() { &mut ipv4 } else { &mut ipv6 };
            let range: &mut IpNet = of_family.get_or_insert(address.into());
            while !range.contains(&address)
                && let Some(wider) = range.supernet()
            {
                *range = wider;
            }
        }
        ipv4.into_iter().chain(ipv6).collect()
    }

    pub fn scope(&self, address: IpAddr) -> Scope {
        if contains(&self.outside, address) {
            Scope::Outside
        } else if contains(&self.own, address) {
            Scope::Own
        } else if contains(&self.shared, address) {
            Scope::Shared
        } else {
            Scope::Outside
        }
    }
}

fn contains(ranges: &[IpNet], address: IpAddr) -> bool {
    ranges.iter().any(|range| range.contains(&address))
}

/// Pods in no known range mostly have addresses of a cloud's network, which is usually a /16, or a /48 in IPv6.
fn likely_network_of(address: IpAddr) -> IpNet {
    let prefix_length = if address.is_ipv4() { 16 } else { 48 };
    IpNet::new(address, prefix_length).unwrap_or(address.into()).trunc()
}
