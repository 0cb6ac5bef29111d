//! Cluster peers, and the services that they have exported to us.

use std::{collections::BTreeMap, net::IpAddr};

use moorline_model::{
    consul::peering::{ExportedServicesEntry, Exports, ImportedService, Peering},
    contract::service_name::PROXY_SUFFIX,
};

use serde_json::Value;

use crate::{
    catalog::{self, Health, Summary},
    client::Client,
    connect::{self, ROUTING_KINDS},
    error::Error,
    message::{reply::Reply, request::Request},
};

const NEEDS_MESH_READ: &str = "the token needs mesh = \"read\". The controller's should have that, and a sidecar then \
    gets this answer from its discovery stream";

/// This needs `peering:read`, which a service's own token lacks.
pub fn peerings() -> Request {
    Request::get("peerings")
}

/// Those in the reply to [`peerings`] that neither side has deleted.
pub fn lasting_peerings(reply: &Reply) -> Result<Vec<Peering>, Error> {
    let mut peerings: Vec<Peering> = catalog::list(reply)?;
    peerings.retain(|peering| !peering.has_ended());
    Ok(peerings)
}

/// The entries look like proxies of the service, but they are the peer's mesh gateways.
pub fn imported_proxies(service: &str, peer: &str) -> Request {
    Health::of_proxies(service, "").query("peer", peer)
}

/// This needs `mesh:read`, which a service's own token lacks.
pub fn exported_services() -> Request {
    connect::config_entries("exported-services")
}

impl Client {
    /// `entries` is the reply to [`exported_services`].
    pub async fn exports(&self, entries: &Reply) -> Result<Exports, Error> {
        let lacks_the_right = |_| Error::Local(NEEDS_MESH_READ.into());
        let entries: Vec<ExportedServicesEntry> = catalog::list(entries.whole().map_err(lacks_the_right)?)?;
        if entries.is_empty() {
            return Ok(Exports::default());
        }
        let mut routing = Vec::new();
        for kind in ROUTING_KINDS {
            routing.extend(catalog::list::<Value>(&self.send(&connect::config_entries(kind)).await?)?);
        }
        Ok(Exports::of(&entries, &routing))
    }

    /// The virtual IPs of all that peers have exported to us. Those that are `known` are not read again.
    pub async fn imported_virtual_ips(
        &self,
        known: &BTreeMap<IpAddr, ImportedService>,
    ) -> Result<BTreeMap<IpAddr, ImportedService>, Error> {
        let known: BTreeMap<&ImportedService, IpAddr> = known.iter().map(|(address, one)| (one, *address)).collect();
        let mut found = BTreeMap::new();
        for Peering { name: peer, .. } in lasting_peerings(&self.send(&peerings()).await?)? {
            // The catalog's own list of names ignores `peer`.
            let summaries: Vec<Summary> = catalog::list(&self.send(&Summary::request().query("peer", &peer)).await?)?;
            for service in summaries.iter().filter_map(|summary| summary.name.strip_suffix(PROXY_SUFFIX)) {
                let imported = ImportedService { service: service.into(), peer: peer.clone() };
                let address = match known.get(&imported) {
                    Some(address) => Some(*address),
                    None => self.virtual_ip_of(&imported).await?,
                };
                if let Some(address) = address {
                    found.insert(address, imported);
                }
            }
        }
        Ok(found)
    }

    async fn virtual_ip_of(
        &self,
        ImportedService { service, peer }: &ImportedService,
    ) -> Result<Option<IpAddr>, Error> {
        let proxies: Vec<Health> = catalog::list(&self.send(&imported_proxies(service, peer)).await?)?;
        Ok(proxies.iter().find_map(|proxy| proxy.service.virtual_ip_of(service)))
    }
}
