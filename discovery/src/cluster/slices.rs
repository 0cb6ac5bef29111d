//! The cluster's EndpointSlices, by their Services.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use moorline_cluster::{Change, Name};
use moorline_model::kubernetes::{EndpointSlice, Meta, Reference};

#[derive(Default)]
pub(super) struct Slices {
    by_uid: HashMap<String, Filed>,
    by_service: HashMap<Name, BTreeSet<String>>,
    /// The UIDs of the slices that no selector has made, by the addresses in them. Nothing else ties them to pods.
    by_address: HashMap<IpAddr, BTreeSet<String>>,
    are_listed: bool,
}

struct Filed {
    service: Name,
    slice: EndpointSlice,
}

impl Slices {
    pub fn are_listed(&self) -> bool {
        self.are_listed
    }

    pub fn of(&self, service: &Name) -> Vec<&EndpointSlice> {
        let uids = self.by_service.get(service).into_iter().flatten();
        uids.filter_map(|uid| self.by_uid.get(uid)).map(|filed| &filed.slice).collect()
    }

    /// The Services that have `address` in a slice that no selector has made.
    pub fn written_by_hand_with(&self, address: IpAddr) -> impl Iterator<Item = &Name> {
        let uids = self.by_address.get(&address).into_iter().flatten();
        uids.filter_map(|uid| self.by_uid.get(uid)).map(|filed| &filed.service)
    }

    /// Gives the Services whose slices have changed.
    pub fn apply(&mut self, change: Change<EndpointSlice>) -> Vec<Name> {
        let mut touched = Vec::new();
        match change {
            Change::Put(slice) => {
                touched.extend(self.remove(&slice.metadata.uid));
                touched.extend(self.insert(slice));
            }
            Change::Gone(slice) => touched.extend(self.remove(&slice.metadata.uid)),
            Change::Listed(uids) => {
                self.are_listed = true;
                let gone: Vec<String> = self.by_uid.keys().filter(|uid| !uids.contains(*uid)).cloned().collect();
                for uid in gone {
                    touched.extend(self.remove(&uid));
                }
            }
        }
        touched
    }

    fn insert(&mut self, mut slice: EndpointSlice) -> Option<Name> {
        let service = Name::new(&slice.metadata.namespace, slice.service()?);
        let uid = slice.metadata.uid.clone();
        if !slice.follows_a_selector() {
            for address in slice.endpoints.iter().filter_map(|endpoint| endpoint.address()) {
                self.by_address.entry(address).or_default().insert(uid.clone());
            }
        }
        // What a slice says of its pods is never believed, so it need not take memory.
        slice.metadata = Meta::default();
        for endpoint in &mut slice.endpoints {
            endpoint.target_ref = Reference::default();
            endpoint.addresses.shrink_to_fit();
        }
        slice.endpoints.shrink_to_fit();

        self.by_service.entry(service.clone()).or_default().insert(uid.clone());
        self.by_uid.insert(uid, Filed { service: service.clone(), slice });
        Some(service)
    }

    fn remove(&mut self, uid: &str) -> Option<Name> {
        let Filed { service, slice } = self.by_uid.remove(uid)?;
        unfile(&mut self.by_service, &service, uid);
        for address in slice.endpoints.iter().filter_map(|endpoint| endpoint.address()) {
            unfile(&mut self.by_address, &address, uid);
        }
        Some(service)
    }
}

fn unfile<K: Eq + std::hash::Hash>(index: &mut HashMap<K, BTreeSet<String>>, key: &K, uid: &str) {
    let Some(uids) = index.get_mut(key) else { return };
    uids.remove(uid);
    if uids.is_empty() {
        index.remove(key);
    }
}
