//! Looks up what Consul lists for one target: its instances, and the gateways on the way to them.

use std::sync::Arc;

use anyhow::Context;
use moorline_identity::TrustBundle;
use moorline_model::routing::discovery_target::DiscoveryTarget;
use tokio::time::Instant;

use super::balance::{Call, PeerServer};
use crate::discovery::{Discovery, values::Instances, watched::LOOKUP};

/// The instances that Consul lists for one target.
#[derive(Clone)]
pub struct Pool<'a> {
    pub target: &'a DiscoveryTarget,
    pub instances: Arc<Instances>,
    /// These are dialled in place of the instances, as long as one of those could take the call.
    pub mesh_gateways: Option<Arc<Instances>>,
    /// The roots of the target's peer, if it has one.
    pub trust_bundle: Option<TrustBundle>,
}

impl<'a> Pool<'a> {
    pub fn direct(target: &'a DiscoveryTarget, instances: Arc<Instances>) -> Self {
        Self { target, instances, mesh_gateways: None, trust_bundle: None }
    }

    pub fn peer_server(&self) -> Option<PeerServer<'_>> {
        let spiffe_ids = &self.instances.listed.peer_meta.as_ref()?.spiffe_ids;
        Some(PeerServer { trust_bundle: self.trust_bundle.as_ref()?, spiffe_ids })
    }

    pub fn sni(&self) -> &str {
        let of_peer = self.instances.listed.peer_meta.as_ref().and_then(|meta| meta.snis.first());
        of_peer.unwrap_or(&self.target.sni)
    }

    /// The list whose items are dialled.
    pub fn dialled(&self) -> &Instances {
        self.mesh_gateways.as_ref().unwrap_or(&self.instances)
    }
}

/// Why a target cannot take a call.
pub enum Unlisted {
    Unknown(anyhow::Error),
    /// This is the usual cause of a failover, so any other target's failure says more.
    Empty(anyhow::Error),
}

/// Asks for the gateways of later targets now, so that a failover also works while Consul or every replica is away.
pub fn prepare_failover(targets: &[DiscoveryTarget], call: &Call, discovery: &Discovery) {
    for target in targets.iter().skip(1) {
        if let Some(datacenter) = target.gateway_datacenter(call.mesh_gateway) {
            discovery.mesh_gateways(datacenter);
        }
    }
}

pub async fn of_target<'a>(
    target: &'a DiscoveryTarget,
    call: &Call,
    discovery: &Discovery,
) -> Result<Pool<'a>, Unlisted> {
    let deadline = Instant::now() + LOOKUP;
    let datacenter = &target.instances.datacenter;
    let Some(instances) = discovery.instances(target).known_by(deadline).await else {
        return Err(Unlisted::Unknown(discovery.unlisted(datacenter, "Consul has not listed its instances yet")));
    };
    if !target.peer.is_empty() && instances.listed.peer_meta.is_none() {
        let cause = format!("the peer {} has not exported it, or has no mesh gateway", target.peer);
        return Err(Unlisted::Empty(anyhow::Error::msg(cause)));
    }
    if instances.listed.endpoints.is_empty() {
        return Err(Unlisted::Empty(discovery.unlisted(datacenter, "Consul lists no passing instance")));
    }

    let mut pool = Pool::direct(target, instances);
    if let Some(datacenter) = target.gateway_datacenter(call.mesh_gateway) {
        pool.mesh_gateways = Some(mesh_gateways(datacenter, discovery).await.map_err(Unlisted::Unknown)?);
    }
    if !target.peer.is_empty() {
        pool.trust_bundle = Some(trust_bundle(&target.peer, discovery).await.map_err(Unlisted::Unknown)?);
    }
    Ok(pool)
}

async fn trust_bundle(peer: &str, discovery: &Discovery) -> anyhow::Result<TrustBundle> {
    let bundles = discovery.trust_bundles().known_by(Instant::now() + LOOKUP).await;
    let bundles = bundles.context("the peers' roots are not known; under ACLs they need a discovery stream, and peering = \"read\" for the controller")?;
    let found = bundles.iter().find(|bundle| bundle.peer == peer);
    found.cloned().with_context(|| format!("Consul has no peering named {peer}"))
}

/// A call that is meant for a gateway never goes past it, as the instances' addresses may be others' on this network.
async fn mesh_gateways(datacenter: &str, discovery: &Discovery) -> anyhow::Result<Arc<Instances>> {
    let place = if datacenter.is_empty() { "this datacenter" } else { datacenter };
    match discovery.mesh_gateways(datacenter).known_by(Instant::now() + LOOKUP).await {
        Some(gateways) if gateways.listed.has_healthy_endpoint() => Ok(gateways),
        Some(_) => Err(discovery.unlisted(datacenter, &format!("Consul lists no passing mesh gateway in {place}"))),
        None => Err(discovery.unlisted(datacenter, &format!("Consul has not listed the mesh gateways of {place} yet"))),
    }
}
