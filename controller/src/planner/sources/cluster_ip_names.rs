//! Counts the names under which each cluster IP would be tagged, to find those that several names share.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use moorline_cluster::Name;
use moorline_model::address_index::{ConsulK8sProxy, TaggedClusterIp};

/// One pod's cluster IP, and its name in Consul.
#[derive(Clone, PartialEq)]
pub(crate) struct ClusterIpName {
    pub address: IpAddr,
    pub name: Arc<str>,
}

impl ClusterIpName {
    pub fn as_tagged(&self) -> TaggedClusterIp<'_> {
        TaggedClusterIp { address: self.address, name: &self.name }
    }
}

#[derive(Default)]
pub(crate) struct ClusterIpNames {
    /// How many of our pods have each name.
    ours: HashMap<IpAddr, BTreeMap<Arc<str>, usize>>,
    /// The Consul names of consul-k8s's pods, each with its pod's namespace.
    theirs: HashMap<IpAddr, BTreeSet<Name>>,
    /// The addresses whose set of names has changed.
    changed: Vec<IpAddr>,
}

impl ClusterIpNames {
    pub fn add(&mut self, TaggedClusterIp { address, name }: TaggedClusterIp<'_>) -> ClusterIpName {
        let names = self.ours.entry(address).or_default();
        let name = match names.get_key_value(name) {
            Some((known, _)) => known.clone(),
            None if names.is_empty() => name.into(),
            None => {
                self.changed.push(address);
                name.into()
            }
        };
        *names.entry(name.clone()).or_default() += 1;
        ClusterIpName { address, name }
    }

    pub fn remove(&mut self, ClusterIpName { address, name }: &ClusterIpName) {
        let Some(names) = self.ours.get_mut(address) else { return };
        let Some(count) = names.get_mut(name) else { return };
        *count -= 1;
        if *count > 0 {
            return;
        }
        names.remove(name);
        if names.is_empty() {
            self.ours.remove(address);
        } else {
            self.changed.push(*address);
        }
    }

    pub fn set_theirs(&mut self, their_proxies: &[ConsulK8sProxy]) {
        let mut theirs = HashMap::<IpAddr, BTreeSet<Name>>::new();
        for their_proxy in their_proxies {
            if let Some(TaggedClusterIp { address, name }) = their_proxy.tagged_cluster_ip() {
                theirs.entry(address).or_default().insert(Name::new(&their_proxy.namespace, name));
            }
        }
        for address in self.ours.keys() {
            if self.theirs.get(address) != theirs.get(address) {
                self.changed.push(*address);
            }
        }
        self.theirs = theirs;
    }

    /// Whether any other name has this address. `namespace` tells our Service from another cluster's with that address.
    pub fn is_shared(&self, TaggedClusterIp { address, name }: TaggedClusterIp<'_>, namespace: &str) -> bool {
        let mut ours = self.ours.get(&address).into_iter().flat_map(BTreeMap::keys);
        let mut theirs = self.theirs.get(&address).into_iter().flatten();
        ours.any(|other| **other != *name) || theirs.any(|other| other.namespace == namespace && other.name != name)
    }

    pub fn take_changed(&mut self) -> Vec<IpAddr> {
        std::mem::take(&mut self.changed)
    }
}
