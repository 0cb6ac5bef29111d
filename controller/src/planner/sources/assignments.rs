//! Remembers which service each cluster IP was last assigned to, so that only changes go to Consul's table.

use std::{
    collections::HashMap,
    net::{IpAddr, Ipv4Addr},
};

use moorline_model::address_index::cluster_ip::Assignment;

#[derive(Clone, Debug, PartialEq)]
pub enum VirtualIpChange {
    Assign { address: Ipv4Addr, service: String },
    Withdraw { address: Ipv4Addr, service: String },
}

struct Assigned {
    service: String,
    /// Consul drops the row of a service that has no instance and no config entry, so it is written again when pods
    /// come back.
    has_pods: bool,
}

#[derive(Default)]
pub(crate) struct Assignments {
    assigned: HashMap<Ipv4Addr, Assigned>,
    changes: Vec<VirtualIpChange>,
}

impl Assignments {
    pub fn set(&mut self, cluster_ip: IpAddr, assignment: &Assignment<'_>) {
        // Consul's table takes no IPv6 address.
        let IpAddr::V4(address) = cluster_ip else { return };
        match *assignment {
            Assignment::To(service) => {
                let before = self.assigned.insert(address, Assigned { service: service.into(), has_pods: true });
                if !before.is_some_and(|before| before.has_pods && before.service == service) {
                    self.changes.push(VirtualIpChange::Assign { address, service: service.into() });
                }
            }
            Assignment::Withdrawn => {
                if let Some(Assigned { service, .. }) = self.assigned.remove(&address) {
                    self.changes.push(VirtualIpChange::Withdraw { address, service });
                }
            }
            Assignment::Unchanged => {
                if let Some(assigned) = self.assigned.get_mut(&address) {
                    assigned.has_pods = false;
                }
            }
        }
    }

    /// The Service `name` no longer has this address. If an earlier leader assigned it, that was most likely to the
    /// service of the same name.
    pub fn release(&mut self, cluster_ip: IpAddr, name: &str) {
        let IpAddr::V4(address) = cluster_ip else { return };
        let service = match self.assigned.remove(&address) {
            Some(assigned) => assigned.service,
            None => name.into(),
        };
        self.changes.push(VirtualIpChange::Withdraw { address, service });
    }

    pub fn take_changes(&mut self) -> Vec<VirtualIpChange> {
        std::mem::take(&mut self.changes)
    }
}
