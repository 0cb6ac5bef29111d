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

/// The list of names does not wake for every change of an instance.
const PERIOD: Duration = Duration::from_secs(5);
const PACE: Duration = Duration::from_millis(500);
const PACE_PER_PROXY: Duration = Duration::from_millis(1);
const UNTIL_UPGRADED: Duration = Duration::from_secs(600);
/// A service that went and came back between two surveys may have another. Sidecars refuse the old one meanwhile.
const VIRTUAL_IPS_LAST: Duration = Duration::from_secs(300);
const CONCURRENCY: usize = 8;

pub(crate) async fn run(consul: Client, inputs: mpsc::Sender<Input>, backpressure: WriteBackpressure) {
    let mut watch = consul.watch(catalog::names());
    watch.set_wait(PERIOD);
    let (mut virtual_ips, mut told, mut retry) = (BTreeMap::new(), None, consul.retry());
    let mut read_at = Instant::now();
    loop {
        let names: Names = watch.next_good("the names of services", |reply| reply.whole()?.json()).await;
        if read_at.elapsed() > VIRTUAL_IPS_LAST {
            (virtual_ips, read_at) = (BTreeMap::new(), Instant::now());
        }
        let foreign = async {
            refresh(&consul, &names, &mut virtual_ips).await?;
            let by_address = virtual_ips.iter().filter_map(|(name, address)| Some(((*address)?, name.clone())));
            Ok::<_, Error>(ForeignEntries {
                their_proxies: their_proxies(&consul).await?,
                virtual_ips: by_address.collect(),
            })
        };
        match foreign.await {
            Ok(foreign) => {
                retry.note_success();
                if told.as_ref() != Some(&foreign) {
                    let _ = inputs.send(Input::ForeignEntries(told.insert(foreign).clone())).await;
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
            backpressure.over().await;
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

/// A service keeps its virtual IP while it has instances, so each is read once.
async fn refresh(consul: &Client, names: &Names, known: &mut BTreeMap<String, Option<IpAddr>>) -> Result<(), Error> {
    known.retain(|name, _| names.contains_key(&format!("{name}{PROXY_SUFFIX}")));
    let meshed = names.keys().filter_map(|name| name.strip_suffix(PROXY_SUFFIX));
    let new: Vec<String> = meshed.filter(|name| !known.contains_key(*name)).map(String::from).collect();
    let read = |name: String| async move {
        let proxies: Vec<Health> = catalog::list(consul.send(&Health::of_proxies(&name, "")).await?.whole()?)?;
        let address = proxies.iter().find_map(|proxy| proxy.service.tagged_address(tagged::VIRTUAL_IP));
        Ok::<_, Error>((!proxies.is_empty()).then(|| (name, address.map(|address| address.ip()))))
    };
    let mut found = stream::iter(new).map(read).buffer_unordered(CONCURRENCY);
    while let Some(found) = found.try_next().await? {
        known.extend(found);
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
