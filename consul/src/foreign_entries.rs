//! Follows what others have put into Consul that meshed pods may call: consul-k8s's proxies, and virtual IPs.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use moorline_model::{
    address_index::{ConsulK8sProxy, ForeignEntries},
    consul::{catalog::PROXY_KIND, servers::Feature},
    contract::service_name::PROXY_SUFFIX,
    routing::terminating_gateway::LinkedServices,
};
use tokio::time::{Instant, sleep};

use crate::{
    catalog::{self, Health, Names, Node, NodeServices},
    client::{Client, watch::Watch},
    connect::gateways,
    error::Error,
    retry::Retry,
};

/// The list of names does not wake for every change of an instance, so all is read again this often.
const PERIOD: Duration = Duration::from_secs(5);
/// The pause between two rounds is at least this, and grows with the number of proxies that a round reads.
const PACE: Duration = Duration::from_millis(500);
const PACE_PER_PROXY: Duration = Duration::from_millis(1);
/// A service that went and came back between two rounds may have another virtual IP, so each is read again after this
/// time. Sidecars refuse the old one meanwhile.
const VIRTUAL_IPS_LAST: Duration = Duration::from_secs(300);
/// This many reads at once leave most of our connections to the writes.
const CONCURRENCY: usize = 8;

pub struct ForeignWatch {
    consul: Client,
    names: Watch,
    retry: Retry,
    virtual_ips: VirtualIps,
    virtual_ips_since: Instant,
    last: Option<ForeignEntries>,
}

impl ForeignWatch {
    pub fn new(consul: Client) -> Self {
        let mut names = consul.watch(catalog::names());
        names.set_wait(PERIOD);
        let retry = consul.retry();
        Self { consul, names, retry, virtual_ips: VirtualIps::new(), virtual_ips_since: Instant::now(), last: None }
    }

    pub fn has_answered(&self) -> bool {
        self.last.is_some()
    }

    /// Reads everything once more, when that is due. Gives the entries if they are not those that it gave last.
    pub async fn next_round(&mut self) -> Option<ForeignEntries> {
        if let Some(last) = &self.last {
            sleep(PACE.max(PACE_PER_PROXY * last.their_proxies.len() as u32)).await;
        }
        let names: Names = self.names.next_good("the names of services", |reply| reply.whole()?.json()).await;
        if self.virtual_ips_since.elapsed() > VIRTUAL_IPS_LAST {
            self.virtual_ips.clear();
            self.virtual_ips_since = Instant::now();
        }

        let foreign = match read(&self.consul, &names, &mut self.virtual_ips).await {
            Ok(foreign) => foreign,
            Err(error) => {
                if !self.retry.is_failing() {
                    tracing::warn!(%error, "cannot read other tools' entries from Consul; retrying");
                }
                self.retry.after(&error).await;
                return None;
            }
        };
        self.retry.note_success();
        if self.last.as_ref() == Some(&foreign) {
            return None;
        }
        self.last = Some(foreign.clone());
        Some(foreign)
    }
}

/// For each service in the mesh, its virtual IP. Old servers give none.
type VirtualIps = BTreeMap<String, Option<IpAddr>>;

async fn read(consul: &Client, names: &Names, known: &mut VirtualIps) -> Result<ForeignEntries, Error> {
    refresh(consul, names, known).await?;
    let mut virtual_ips = BTreeMap::new();
    for (name, address) in known {
        if let Some(address) = address {
            virtual_ips.insert(*address, name.clone());
        }
    }
    Ok(ForeignEntries { their_proxies: their_proxies(consul).await?, virtual_ips, imported: BTreeMap::new() })
}

/// A service keeps its virtual IP while it has instances, so each is read once.
async fn refresh(consul: &Client, names: &Names, known: &mut VirtualIps) -> Result<(), Error> {
    let mut meshed = meshed_without_a_proxy(consul).await?;
    meshed.extend(names.keys().filter_map(|name| name.strip_suffix(PROXY_SUFFIX)).map(String::from));
    known.retain(|name, _| meshed.contains(name));
    let new: Vec<String> = meshed.into_iter().filter(|name| !known.contains_key(name)).collect();
    let read_proxies = |name: String| async move {
        let proxies: Vec<Health> = catalog::list(consul.send(&Health::of_proxies(&name, "")).await?.whole()?)?;
        Ok::<_, Error>((name, proxies))
    };
    let mut answers = stream::iter(new).map(read_proxies).buffer_unordered(CONCURRENCY);
    while let Some((name, proxies)) = answers.try_next().await? {
        // A service without a proxy is asked about again in the next round.
        if !proxies.is_empty() {
            let address = proxies.iter().find_map(|proxy| proxy.service.virtual_ip_of(&name));
            known.insert(name, address);
        }
    }
    Ok(())
}

/// The services behind terminating gateways, and those that speak the mesh's TLS themselves.
async fn meshed_without_a_proxy(consul: &Client) -> Result<BTreeSet<String>, Error> {
    if !consul.servers().await?.have(Feature::FilteredNames) {
        return Ok(BTreeSet::new());
    }
    let entries = catalog::list(consul.send(&gateways::terminating_gateway_entries()).await?.whole()?)?;
    let mut names = LinkedServices::of(entries).names;
    // Consul allocates no address for what only a wildcard links.
    names.remove("*");

    let native = catalog::names().query("filter", "ServiceConnect.Native == true");
    names.extend(consul.send(&native).await?.whole()?.json::<Names>()?.into_keys());
    Ok(names)
}

/// The proxies that consul-k8s has registered, for any cluster.
pub async fn their_proxies(consul: &Client) -> Result<Vec<ConsulK8sProxy>, Error> {
    let theirs = consul.others_synthetic_nodes().await?;
    let read = |node: Node| async move {
        let request = NodeServices::request(&node.name).query("filter", format!("Kind == \"{PROXY_KIND}\""));
        let held = NodeServices::read(consul.send(&request).await?.whole()?)?;
        Ok::<Vec<ConsulK8sProxy>, Error>(held.services.iter().filter_map(ConsulK8sProxy::read).collect())
    };
    stream::iter(theirs).map(read).buffered(CONCURRENCY).try_concat().await
}
