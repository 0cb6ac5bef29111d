//! Which addresses are the cluster's.

use std::net::IpAddr;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

/// Of each kind, so that both fit an entry's meta.
const MAX_RANGES: usize = 256;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Ranges {
    /// Hold only pods and Services.
    own: Vec<IpNet>,
    /// Hold pods that lie in no known range, and perhaps other hosts.
    shared: Vec<IpNet>,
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
            own = IpNet::aggregate(&declared).into_iter().take(MAX_RANGES).collect();
        }
        let around = |address: IpAddr| IpNet::new(address, if address.is_ipv4() { 16 } else { 48 }).ok();
        let strays = listed.filter(|address| !own.iter().any(|range| range.contains(address)));
        let mut shared: Vec<IpNet> = strays.filter_map(around).map(|range| range.trunc()).collect();
        shared.dedup();
        shared = IpNet::aggregate(&shared);
        while shared.len() > MAX_RANGES {
            shared = IpNet::aggregate(&shared.iter().map(|range| range.supernet().unwrap_or(*range)).collect());
        }
        Self { own, shared }
    }

    /// The smallest range of each family that holds all `cluster_ips`, for an API server that does not tell its
    /// Service range. It lies within that range, and soon fills it, as the addresses are drawn at random.
    pub fn spanning(cluster_ips: impl Iterator<Item = IpAddr>) -> Vec<IpNet> {
        let mut families: [Option<IpNet>; 2] = [None; 2];
        for address in cluster_ips {
            let range = families[usize::from(address.is_ipv6())].get_or_insert(address.into());
            while let Some(wider) = range.supernet().filter(|_| !range.contains(&address)) {
                *range = wider;
            }
        }
        families.into_iter().flatten().collect()
    }

    pub fn scope(&self, address: IpAddr) -> Scope {
        let holds = |ranges: &[IpNet]| ranges.iter().any(|range| range.contains(&address));
        match (holds(&self.own), holds(&self.shared)) {
            (true, _) => Scope::Own,
            (_, true) => Scope::Shared,
            _ => Scope::Outside,
        }
    }

    /// For when the address index has gone from Consul, so that what it lacks says nothing.
    pub fn distrust(&mut self) {
        self.own.append(&mut self.shared);
    }
}
