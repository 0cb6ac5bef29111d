//! How Envoys learn which service a cluster IP stands for: from a tagged address on each instance, and from Consul's
//! table of virtual IPs, which outlives the instances.

use std::net::Ipv4Addr;

use super::{ListedPod, Listing, TaggedClusterIp};
use crate::consul::catalog::{Entry, tagged};

/// Consul refuses more than this many for one service.
pub const MAX_MANUAL_VIRTUAL_IPS: usize = 8;

/// The cluster IP with which a pod's entries are tagged, and the name that they give it.
pub fn tagged_on(entries: &[Entry]) -> Option<TaggedClusterIp<'_>> {
    let service = entries.iter().map(|entry| &entry.instance).find(|instance| !instance.is_proxy())?;
    let tagged = service.tagged_address(tagged::CLUSTER_IP)?;
    Some(TaggedClusterIp { address: tagged.ip(), name: &service.service })
}

/// The pods of a Service that selects several names get no tagged address, because Envoy rejects its whole outbound
/// listener when two of its upstreams have one address.
pub fn remove_tagged_address(entries: &mut [Entry]) {
    for entry in entries {
        entry.instance.tagged_addresses.remove(tagged::CLUSTER_IP);
    }
}

/// What Consul's table should say of a Service's cluster IP.
#[derive(Debug, PartialEq)]
pub enum Assignment<'a> {
    To(&'a str),
    /// Its pods are outside the mesh now, so Envoys must let calls pass through to them.
    Withdrawn,
    /// With no pods, or with several names, it keeps the name that it had. That is what lets calls fail over.
    Unchanged,
}

impl<'a> Assignment<'a> {
    pub fn of(listing: &'a Listing, selected: &[ListedPod<'_>]) -> Self {
        let has_our_tagged_address = selected.iter().any(|one| one.pod.is_injected_by_us() && one.pod.is_redirected());
        match listing {
            Listing::Service(service) if has_our_tagged_address => match &service.main {
                Some(main) => Self::To(&main.name),
                None => Self::Unchanged,
            },
            Listing::OutsideMesh if !selected.is_empty() => Self::Withdrawn,
            _ => Self::Unchanged,
        }
    }
}

/// A service's manual virtual IPs with `address` added or removed; `None` if they are right as they are. The others
/// stay, as they may be other clusters'.
pub fn edited(manual: &[String], address: Ipv4Addr, is_assigned: bool) -> Option<Vec<String>> {
    let address = address.to_string();
    if manual.contains(&address) == is_assigned {
        return None;
    }
    let mut edited: Vec<String> = manual.iter().filter(|other| **other != address).cloned().collect();
    if is_assigned {
        edited.push(address);
    }
    Some(edited)
}
