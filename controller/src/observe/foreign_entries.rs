//! Reads what others have put into Consul: entries for the address index, and traffic rules that need Envoy.

use std::{collections::BTreeMap, net::IpAddr, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use moorline_consul::{
    Client, Error,
    catalog::{self, Health, Names, Node, NodeServices},
    connect,
};
use moorline_model::{
    address_index::ConsulK8sProxy,
    checks::layer_seven::EntryKind,
    consul::catalog::{PROXY_KIND, tagged},
    contract::service_name::PROXY_SUFFIX,
};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep},
};

use super::catalog::WriteBackpressure;
use crate::planner::{ForeignEntries, Input};

/// The list of names does not wake for every change of an instance, so all is read again this often.
const PERIOD: Duration = Duration::from_secs(5);
/// The pause between two rounds is at least this, and grows with the number of proxies that a round reads.
const PACE: Duration = Duration::from_millis(500);
const PACE_PER_PROXY: Duration = Duration::from_millis(1);
/// A server that lacks a kind of config entry gets it only by an upgrade.
const UNTIL_UPGRADED: Duration = Duration::from_secs(600);
/// A service that went and came back between two rounds may have another virtual IP, so each is read again after this
/// time. Sidecars refuse the old one meanwhile.
const VIRTUAL_IPS_LAST: Duration = Duration::from_secs(300);
/// This many reads at once leave most of our connections to the writes.
const CONCURRENCY: usize = 8;

pub(crate) async fn run(consul: Client, inputs: mpsc::Sender<Input>, backpressure: WriteBackpressure) {
    let mut watch = consul.watch(catalog::names());
    watch.set_wait(PERIOD);
    let mut retry = consul.retry();
    let mut virtual_ips = BTreeMap::new();
    let mut virtual_ips_since = Instant::now();
    let mut told = None;
    loop {
        let names: Names = watch.next_good("the names of services", |reply| reply.whole()?.json()).await;
        if virtual_ips_since.elapsed() > VIRTUAL_IPS_LAST {
            virtual_ips.clear();
            virtual_ips_since = Instant::now();
        }
        match read(&consul, &names, &mut virtual_ips).await {
            Ok(foreign) => {
                retry.note_success();
                if told.as_ref() != Some(&foreign) {
                    told = Some(foreign.clone());
                    let _ = inputs.send(Input::ForeignEntries(foreign)).await;
                }
            }
            Err(error) => {
                if !retry.is_failing() {
                    tracing::warn!(%error, "cannot read other tools' entries from Consul; retrying");
                }
                retry.after(&error).await;
            }
        }
        let proxies = told.as_ref().map_or(0, |foreign| foreign.their_proxies.len());
        sleep(PACE.max(PACE_PER_PROXY * proxies as u32)).await;
        // The address index waits for the first read.
        if told.is_some() {
            backpressure.until_off().await;
        }
    }
}

/// Watches one kind of config entry for what only Envoy can do.
pub(crate) async fn demands(consul: Client, entry_kind: EntryKind, inputs: mpsc::Sender<Input>) {
    let kind = entry_kind.custom_resource.kind;
    let mut watch = consul.watch(connect::config_entries(entry_kind.in_consul));
    let mut told = Vec::new();
    loop {
        match watch.next().await.and_then(|reply| connect::demands(kind, &reply)) {
            Ok(demands) if demands != told => {
                told.clone_from(&demands);
                let _ = inputs.send(Input::Demands { kind, demands }).await;
            }
            Err(error) if error.is_unknown_kind() => sleep(UNTIL_UPGRADED).await,
            // The other watches log an outage.
            _ => {}
        }
        sleep(PACE).await;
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
    Ok(ForeignEntries { their_proxies: their_proxies(consul).await?, virtual_ips })
}

/// A service keeps its virtual IP while it has instances, so each is read once.
async fn refresh(consul: &Client, names: &Names, known: &mut VirtualIps) -> Result<(), Error> {
    known.retain(|name, _| names.contains_key(&format!("{name}{PROXY_SUFFIX}")));
    let meshed = names.keys().filter_map(|name| name.strip_suffix(PROXY_SUFFIX));
    let new: Vec<String> = meshed.filter(|name| !known.contains_key(*name)).map(String::from).collect();
    let read_proxies = |name: String| async move {
        let proxies: Vec<Health> = catalog::list(consul.send(&Health::of_proxies(&name, "")).await?.whole()?)?;
        Ok::<_, Error>((name, proxies))
    };
    let mut answers = stream::iter(new).map(read_proxies).buffer_unordered(CONCURRENCY);
    while let Some((name, proxies)) = answers.try_next().await? {
        // A service without a proxy is asked about again in the next round.
        if !proxies.is_empty() {
            let tagged = proxies.iter().find_map(|proxy| proxy.service.tagged_address(tagged::VIRTUAL_IP));
            known.insert(name, tagged.map(|address| address.ip()));
        }
    }
    Ok(())
}

async fn their_proxies(consul: &Client) -> Result<Vec<ConsulK8sProxy>, Error> {
    let theirs = consul.others_synthetic_nodes().await?;
    let read = |node: Node| async move {
        let request = NodeServices::request(&node.name).query("filter", format!("Kind == \"{PROXY_KIND}\""));
        let held = NodeServices::read(consul.send(&request).await?.whole()?)?;
        Ok::<Vec<ConsulK8sProxy>, Error>(held.services.iter().filter_map(ConsulK8sProxy::read).collect())
    };
    stream::iter(theirs).map(read).buffered(CONCURRENCY).try_concat().await
}
