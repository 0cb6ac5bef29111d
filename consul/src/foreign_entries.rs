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
    message::reply::Reply,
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
    native: NativeServices,
    last: Option<ForeignEntries>,
}

/// The services that speak the mesh's TLS themselves. To find them, Consul puts a filter to every instance that it has.
#[derive(Default)]
struct NativeServices {
    names: BTreeSet<String>,
    /// The index of the catalog's services when they were read. They are not read again while that stands.
    index: Option<u64>,
}

impl NativeServices {
    async fn refresh(&mut self, consul: &Client, index: Option<u64>) -> Result<(), Error> {
        if (index.is_some() && index == self.index) || !consul.servers().await?.have(Feature::FilteredNames) {
            return Ok(());
        }
        let request = catalog::names().query("filter", "ServiceConnect.Native == true");
        *self = Self { names: consul.send(&request).await?.whole()?.json::<Names>()?.into_keys().collect(), index };
        Ok(())
    }
}

impl ForeignWatch {
    pub fn new(consul: Client) -> Self {
        let mut names = consul.watch(catalog::names());
        names.set_wait(PERIOD);
        let retry = consul.retry();
        Self {
            consul,
            names,
            retry,
            virtual_ips: VirtualIps::new(),
            virtual_ips_since: Instant::now(),
            native: NativeServices::default(),
            last: None,
        }
    }

    pub fn has_answered(&self) -> bool {
        self.last.is_some()
    }

    /// Reads everything once more, when that is due. Gives the entries if they are not those that it gave last.
    pub async fn next_round(&mut self) -> Option<ForeignEntries> {
        if let Some(last) = &self.last {
            sleep(PACE.max(PACE_PER_PROXY * last.their_proxies.len() as u32)).await;
        }
        let with_index = |reply: &Reply| Ok((reply.whole()?.json()?, reply.position().map(|position| position.index)));
        let (names, index): (Names, _) = self.names.next_good("the names of services", with_index).await;
        if self.virtual_ips_since.elapsed() > VIRTUAL_IPS_LAST {
            self.virtual_ips.clear();
            self.native.index = None;
            self.virtual_ips_since = Instant::now();
        }

        let foreign = match self.read(&names, index).await {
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

    async fn read(&mut self, names: &Names, index: Option<u64>) -> Result<ForeignEntries, Error> {
        let consul = &self.consul;
        self.native.refresh(consul, index).await?;
        let mut meshed = behind_terminating_gateways(consul).await?;
        meshed.extend(self.native.names.iter().cloned());
        meshed.extend(names.keys().filter_map(|name| name.strip_suffix(PROXY_SUFFIX)).map(String::from));
        refresh(consul, meshed, &mut self.virtual_ips).await?;

        let mut virtual_ips = BTreeMap::new();
        for (name, address) in &self.virtual_ips {
            if let Some(address) = address {
                virtual_ips.insert(*address, name.clone());
            }
        }
        Ok(ForeignEntries { their_proxies: their_proxies(consul).await?, virtual_ips, imported: BTreeMap::new() })
    }
}

/// For each service in the mesh, its virtual IP. Old servers give none.
type VirtualIps = BTreeMap<String, Option<IpAddr>>;

/// A service keeps its virtual IP while it has instances, so each is read once.
async fn refresh(consul: &Client, meshed: BTreeSet<String>, known: &mut VirtualIps) -> Result<(), Error> {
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

async fn behind_terminating_gateways(consul: &Client) -> Result<BTreeSet<String>, Error> {
    if !consul.servers().await?.have(Feature::FilteredNames) {
        return Ok(BTreeSet::new());
    }
    let entries = catalog::list(consul.send(&gateways::terminating_gateway_entries()).await?.whole()?)?;
    let mut names = LinkedServices::of(entries).names;
    // Consul allocates no address for what only a wildcard links.
    names.remove("*");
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
