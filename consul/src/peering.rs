//! Cluster peers, and the services that they have exported to us.

use moorline_model::consul::peering::Peering;

use crate::{
    catalog::{self, Health},
    error::Error,
    message::{reply::Reply, request::Request},
};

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
