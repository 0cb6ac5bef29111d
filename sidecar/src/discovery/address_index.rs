//! Looks addresses up in the controller's address index.

use std::{net::IpAddr, sync::Arc, time::Duration};

use anyhow::{Context, bail};
use moorline_consul::{
    Client, Reply,
    catalog::{self, Health},
};
use moorline_model::{
    address_index::{self, Listing, Page, Part, Ranges, Scope},
    consul::catalog::ClusterId,
};
use tokio::time::{Instant, sleep};

use super::watches::{self, LOOKUP, Sender, Watched, Watches};

/// Each page's watch holds one of the 200 connections that Consul allows one client.
const MAX_PAGES: usize = 40;
/// A page's watch also wakes for the other pages under its service name, so it pauses this long between answers.
const PACE: Duration = Duration::from_millis(50);

pub struct AddressIndex {
    consul: Client,
    cluster: ClusterId,
    ranges: Watched<Arc<Ranges>>,
    pages: Watches<Part, Arc<Page>>,
}

impl AddressIndex {
    /// Returns once the cluster's ranges are known.
    pub async fn open(consul: Client, cluster: ClusterId) -> Self {
        let watch = consul.watch(Health::of_address_index(Part::Ranges, &cluster));
        let mut ranges = Watched::start(|sender| follow_ranges(watch, sender));
        ranges.first().await;
        Self { consul, cluster, ranges, pages: Watches::new(MAX_PAGES) }
    }

    /// This never gives [`Listing::Closed`], and gives [`Listing::OutsideMesh`] only on the address index's word.
    pub async fn look_up(&self, address: IpAddr) -> anyhow::Result<Listing> {
        let scope = self.ranges.now().map_or(Scope::Own, |ranges| ranges.scope(address));
        if scope == Scope::Outside {
            return Ok(Listing::OutsideMesh);
        }
        let part = Part::Page(address_index::page_of(address));
        let follow = |sender| follow_page(self.consul.watch(Health::of_address_index(part, &self.cluster)), sender);
        // A pod that has just started may be a moment ahead of its listing, so the call waits a little for that.
        let is_settled = |page: &Arc<Page>| match page.get(&address) {
            Some(listing) => *listing != Listing::Closed,
            None => scope == Scope::Shared,
        };
        let page = self.pages.get(&part, follow).until(Instant::now() + LOOKUP, is_settled).await;
        match page.context("Consul has not said whether this address is in the mesh")?.get(&address) {
            Some(Listing::Closed) => bail!("it is a meshed pod that is not registered yet"),
            Some(listing) => Ok(listing.clone()),
            None if scope == Scope::Shared => Ok(Listing::OutsideMesh),
            None => bail!("it is in the cluster's ranges, but Moorline's controller lists no pod or Service there"),
        }
    }
}

async fn follow_ranges(mut watch: moorline_consul::Watch, sender: Sender<Arc<Ranges>>) {
    loop {
        let listed: Option<Ranges> = watch.next_good("the cluster's ranges", catalog::address_index_part).await;
        if listed.is_none() {
            tracing::info!("waiting for Moorline's controller to write the address index");
        }
        sender.send_modify(|known| match listed {
            Some(ranges) => *known = Some(ranges.into()),
            None => {
                if let Some(known) = known {
                    Arc::make_mut(known).distrust();
                }
            }
        });
    }
}

async fn follow_page(mut watch: moorline_consul::Watch, sender: Sender<Arc<Page>>) {
    // The page is read as a list of one or none, so that it is held back like any other list that vanishes.
    let read = |reply: &Reply| catalog::address_index_part::<Page>(reply).map(Vec::from_iter);
    let mut had_any = false;
    loop {
        let page = watches::next_lasting(&mut watch, "the address index", read, had_any).await.pop();
        had_any = page.is_some();
        sender.send_replace(Some(page.unwrap_or_default().into()));
        sleep(PACE).await;
    }
}
