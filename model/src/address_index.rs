//! The address index: what stands behind each address of the cluster. Replicas answer sidecars from it. For sidecars
//! without a discovery stream, the leader can also keep it in Consul's catalog, in pages, as the address book.

pub mod cluster_ip;
pub mod kube_proxy;
mod listing;
mod ranges;

use std::{collections::BTreeMap, net::IpAddr};

use ipnet::IpNet;
pub use listing::{ConsulK8sProxy, ListedPod, Listing, ServiceListing, TaggedClusterIp, WholeService};
pub use ranges::{Ranges, Scope};
use serde::Serialize;

use crate::{
    consul::{
        catalog::{self, Check, ClusterId, Entry, Instance, MAX_META_PAIRS, meta},
        peering::ImportedService,
    },
    contract::service_name::ADDRESS_INDEX_SERVICE,
};

/// A page is 32 addresses, so that it fits an entry's meta.
const PAGE_BITS: u8 = 5;
/// A blocking query wakes for every change under a service name, so the pages are spread over this many names. The
/// number is prime, so that ranges of any size spread evenly.
const SERVICE_NAMES: u128 = 31;
/// The other four pairs of an entry's meta are kept for the cluster's mark.
const MAX_CHUNKS: usize = MAX_META_PAIRS - 4;

pub type Page = BTreeMap<IpAddr, Listing>;

/// What others have put into Consul that meshed pods may call.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ForeignEntries {
    pub their_proxies: Vec<ConsulK8sProxy>,
    pub virtual_ips: BTreeMap<IpAddr, String>,
    /// The virtual IPs of cluster peers' services. The leader, who writes the address book, knows none.
    pub imported: BTreeMap<IpAddr, ImportedService>,
}

/// What one entry of the address index holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Part {
    Page(IpNet),
    Ranges,
}

pub fn page_of(address: IpAddr) -> IpNet {
    let host = IpNet::from(address);
    IpNet::new(address, host.max_prefix_len() - PAGE_BITS).unwrap_or(host).trunc()
}

pub fn node_name(cluster: &ClusterId) -> String {
    cluster.node_name("k8s-addresses")
}

impl Part {
    /// The Consul service under which this part is listed.
    pub fn service(self) -> String {
        let number = match self {
            Self::Ranges => return ADDRESS_INDEX_SERVICE.into(),
            Self::Page(IpNet::V4(page)) => page.addr().to_bits().into(),
            Self::Page(IpNet::V6(page)) => page.addr().to_bits(),
        };
        format!("{ADDRESS_INDEX_SERVICE}-{}", (number >> PAGE_BITS) % SERVICE_NAMES)
    }

    /// The ranges sort last, and so are written after the pages when Consul has lost both.
    pub fn id(self, cluster: &ClusterId) -> String {
        match self {
            Self::Page(page) => format!("page-{cluster}-{}", page.addr()),
            Self::Ranges => format!("ranges-{cluster}"),
        }
    }

    fn entry(self, content: &impl Serialize, cluster: &ClusterId) -> Entry {
        let mut meta = cluster.mark();
        meta.extend(catalog::spread(meta::ADDRESS_INDEX, content));
        let instance = Instance { id: self.id(cluster), service: self.service(), meta, ..Instance::default() };
        let check = Check::readiness("addresses", &instance, None);
        Entry { node: node_name(cluster), node_address: "127.0.0.1".into(), instance, check }
    }
}

/// Where the listings outgrow the entry, the longest are closed. Calls to those addresses are then refused, and never
/// sent without mTLS.
pub fn page_entry(network: IpNet, mut page: Page, cluster: &ClusterId) -> Entry {
    while catalog::spread(meta::ADDRESS_INDEX, &page).len() > MAX_CHUNKS {
        if let Some(longest) = page.values_mut().max_by_key(|listing| json_length(listing)) {
            *longest = Listing::Closed;
        }
    }
    Part::Page(network).entry(&page, cluster)
}

fn json_length(listing: &Listing) -> usize {
    serde_json::to_string(listing).unwrap_or_default().len()
}

pub fn ranges_entry(ranges: &Ranges, cluster: &ClusterId) -> Entry {
    Part::Ranges.entry(ranges, cluster)
}

/// Reads a [`Page`] or the [`Ranges`] from their entry.
pub fn read<T: serde::de::DeserializeOwned>(instance: &Instance) -> Option<T> {
    instance.gather(meta::ADDRESS_INDEX)
}
