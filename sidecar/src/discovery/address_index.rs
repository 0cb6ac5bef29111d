//! Looks up what stands behind the address that the app has dialled.

use std::{
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, bail};
use moorline_model::address_index::{Listing, Ranges, Scope};
use moorline_stream::{
    key::{ClusterKey, Key},
    wire,
};
use tokio::time::Instant;

use super::{
    Discovery, Keep,
    watched::{LOOKUP, Watched},
};
use crate::tasks::BackgroundTasks;

/// A sidecar that cannot learn the ranges starts without them after this time, as its listed upstreams need none.
const RANGES_WAIT: Duration = Duration::from_secs(5);

pub struct AddressIndex {
    discovery: Discovery,
    ranges: Watched<Ranges>,
}

/// What the app has dialled.
pub struct Found {
    /// This is a Service's cluster IP and port if the app has dialled one of its external addresses.
    pub address: SocketAddr,
    /// This is never [`Listing::Closed`].
    pub listing: Listing,
    pub is_external_address: bool,
}

impl AddressIndex {
    /// `file` keeps the ranges from one run of the sidecar to the next.
    pub fn open(discovery: Discovery, file: PathBuf, tasks: &mut BackgroundTasks) -> Self {
        let key = Key::Cluster(ClusterKey::Ranges);
        let ranges = discovery.subscriptions.get(key.clone(), Keep::Always);
        if let Ok(saved) = std::fs::read(&file) {
            discovery.subscriptions.restore(&key, &saved);
        }
        tasks.spawn(keep_saving(ranges.clone(), file));
        Self { discovery, ranges }
    }

    pub async fn await_ranges(&self) {
        if self.ranges.clone().known_by(Instant::now() + RANGES_WAIT).await.is_none() {
            tracing::error!("without a discovery stream or an address book, only the listed upstreams can be called");
        }
    }

    /// This finds an address to be outside the mesh only on the address index's word.
    pub async fn look_up(&self, dialled: SocketAddr) -> anyhow::Result<Found> {
        let deadline = Instant::now() + LOOKUP;
        let ranges = self.ranges.clone().known_by(deadline).await;
        let ranges =
            ranges.context("no discovery stream or address book has said which addresses are the cluster's")?;

        let listing = self.listing_of(dialled.ip(), ranges.scope(dialled.ip()), deadline).await?;
        // Any tenant can write `externalIPs`, so those never take the place of what is in the mesh at an address.
        if listing == Listing::OutsideMesh
            && ranges.may_be_external_address(dialled)
            && let Some(cluster_ip) = self.cluster_ip_behind(dialled, deadline).await
        {
            let behind = self.listing_of(cluster_ip.ip(), ranges.scope(cluster_ip.ip()), deadline).await?;
            // Whatever is not meshed stays kube-proxy's business, at the address that the app has dialled.
            if behind != Listing::OutsideMesh {
                return Ok(Found { address: cluster_ip, listing: behind, is_external_address: true });
            }
        }
        Ok(Found { address: dialled, listing, is_external_address: false })
    }

    async fn cluster_ip_behind(&self, dialled: SocketAddr, deadline: Instant) -> Option<SocketAddr> {
        let subscriptions = &self.discovery.subscriptions;
        let key = Key::Cluster(ClusterKey::ExternalAddress(dialled));
        let mut watched = subscriptions.get::<Option<SocketAddr>>(key, Keep::WhileUsed);
        // Only a stream can answer, and most addresses that get here are other hosts, whose calls must not wait.
        let deadline = if subscriptions.is_falling_back() { Instant::now() } else { deadline };
        *watched.known_by(deadline).await?
    }

    async fn listing_of(&self, address: IpAddr, scope: Scope, deadline: Instant) -> anyhow::Result<Listing> {
        if scope == Scope::Outside {
            return Ok(Listing::OutsideMesh);
        }
        // A pod that has just started may be a moment ahead of its listing, so the call waits a little for that.
        let is_settled = |listing: &Option<Listing>| match listing {
            Some(listing) => *listing != Listing::Closed,
            None => scope == Scope::Shared,
        };
        let mut watched = self.discovery.subscriptions.get(Key::Cluster(ClusterKey::Address(address)), Keep::WhileUsed);
        let listing = watched.until(deadline, is_settled).await;
        match &*listing.context("no discovery stream or address book has said whether this address is in the mesh")? {
            Some(Listing::Closed) => bail!("it is a meshed pod that is not registered yet"),
            Some(listing) => Ok(listing.clone()),
            None if scope == Scope::Shared => Ok(Listing::OutsideMesh),
            None => bail!("it is in the cluster's ranges, but Moorline's controller lists no pod or Service there"),
        }
    }
}

async fn keep_saving(mut ranges: Watched<Ranges>, file: PathBuf) {
    let mut saved = None;
    loop {
        let now = ranges.now();
        if let Some(changed) = now.as_deref().filter(|now| saved.as_deref() != Some(*now))
            && let Err(error) = save(changed, &file)
        {
            tracing::debug!(%error, "cannot save the cluster's ranges");
        }
        saved = now;
        ranges.changed().await;
    }
}

/// The file is replaced whole, so that a crash cannot leave half of it.
fn save(ranges: &Ranges, file: &Path) -> std::io::Result<()> {
    let unfinished = file.with_extension("new");
    std::fs::write(&unfinished, wire::to_json(ranges))?;
    std::fs::rename(unfinished, file)
}
