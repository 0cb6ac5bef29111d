//! Turns watches on Kubernetes and on Consul into inputs.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    net::IpAddr,
    time::Duration,
};

use futures::{StreamExt, stream};
use moorline_cluster::{Change, Object, changes, is_served};
use moorline_consul::{
    Client, Error, catalog,
    connect::{self, CompiledChain, ROUTING_KINDS},
    foreign_entries::ForeignWatch,
};
use moorline_model::{
    config::Config,
    consul::{peering::ImportedService, servers::Feature},
    kubernetes::ServiceCidr,
};
use serde::Deserialize;
use tokio::{
    sync::mpsc::Sender,
    task::JoinSet,
    time::{Instant, sleep},
};

use super::{Input, RoutedServices};

/// A burst of changes to config entries is read as one.
const PACE: Duration = Duration::from_secs(1);
/// Consul's table of virtual IPs cannot be watched, so the routed services are read again this often.
const PERIOD: Duration = Duration::from_secs(60);
/// What cluster peers have exported is listed this often.
const IMPORTS_PERIOD: Duration = Duration::from_secs(5);
/// This many chains are read at once, which leaves most connections to what sidecars wait for.
const CONCURRENCY: usize = 4;

pub(crate) fn watch_kubernetes(
    client: &kube::Client,
    config: &Config,
    inputs: &Sender<Input>,
    tasks: &mut JoinSet<()>,
) {
    if config.connect_inject.allow_audit {
        tasks.spawn(forward(client.clone(), Input::Namespace, inputs.clone()));
    }
    tasks.spawn(forward(client.clone(), Input::Pod, inputs.clone()));
    tasks.spawn(forward(client.clone(), Input::Service, inputs.clone()));
    tasks.spawn(forward(client.clone(), Input::Slice, inputs.clone()));
    tasks.spawn(forward(client.clone(), Input::Node, inputs.clone()));
    tasks.spawn(forward_service_ranges(client.clone(), inputs.clone()));
}

async fn forward<T: Object>(client: kube::Client, wrap: fn(Box<Change<T>>) -> Input, inputs: Sender<Input>) {
    let mut changes = changes::<T>(&client).boxed();
    while let Some(change) = changes.next().await {
        let _ = inputs.send(wrap(change.into())).await;
    }
}

/// Kubernetes has ServiceCIDRs from 1.33 on. Before that, there are none to list.
async fn forward_service_ranges(client: kube::Client, inputs: Sender<Input>) {
    if is_served::<ServiceCidr>(&client).await {
        forward(client, Input::ServiceRange, inputs).await;
    } else {
        let _ = inputs.send(Input::ServiceRange(Change::Listed(HashSet::new()).into())).await;
        std::future::pending().await
    }
}

pub(crate) async fn watch_foreign_entries(consul: Client, inputs: Sender<Input>) {
    let mut watch = ForeignWatch::new(consul);
    loop {
        if let Some(foreign) = watch.next_round().await {
            let _ = inputs.send(Input::ForeignEntries(foreign)).await;
        }
    }
}

pub(crate) async fn watch_imported_services(consul: Client, inputs: Sender<Input>) {
    let mut retry = consul.retry();
    let mut told = None;
    let mut known = BTreeMap::new();
    let mut known_since = Instant::now();
    loop {
        // A service that went and came back between two rounds may have another virtual IP.
        if known_since.elapsed() > PERIOD {
            known.clear();
            known_since = Instant::now();
        }
        match read_imported_services(&consul, &known).await {
            Ok(imported) => {
                retry.note_success();
                known = imported;
                if told.as_ref() != Some(&known) {
                    told = Some(known.clone());
                    let _ = inputs.send(Input::ImportedServices(known.clone())).await;
                }
                sleep(IMPORTS_PERIOD).await;
            }
            // Peering may be switched off, or the token may be from before it was needed.
            Err(error) if !error.is_transient() => {
                tracing::debug!(%error, "cannot read what cluster peers have exported");
                sleep(PERIOD).await;
            }
            Err(error) => retry.after(&error).await,
        }
    }
}

async fn read_imported_services(
    consul: &Client,
    known: &BTreeMap<IpAddr, ImportedService>,
) -> Result<BTreeMap<IpAddr, ImportedService>, Error> {
    if !consul.servers().await?.have(Feature::Peering) {
        return Ok(BTreeMap::new());
    }
    consul.imported_virtual_ips(known).await
}

/// `config_entries` changes whenever a config entry of any kind may have.
pub(crate) async fn watch_routed_services<T>(
    consul: Client,
    mut config_entries: tokio::sync::watch::Receiver<T>,
    inputs: Sender<Input>,
) {
    let mut retry = consul.retry();
    let mut told: Option<RoutedServices> = None;
    let mut must_read_chains = true;
    loop {
        config_entries.mark_unchanged();
        let known = if must_read_chains { None } else { told.as_ref() };
        match read_routed_services(&consul, known).await {
            Ok(routed) => {
                retry.note_success();
                if told.as_ref() != Some(&routed) {
                    told = Some(routed.clone());
                    let _ = inputs.send(Input::RoutedServices(routed)).await;
                }
                sleep(PACE).await;
                must_read_chains = tokio::time::timeout(PERIOD, config_entries.changed()).await.is_err();
            }
            Err(error) => {
                if !retry.is_failing() {
                    tracing::warn!(%error, "cannot read which services have traffic rules; retrying");
                }
                retry.after(&error).await;
            }
        }
    }
}

/// While the names are those that are `known`, their chains are not read again.
async fn read_routed_services(consul: &Client, known: Option<&RoutedServices>) -> Result<RoutedServices, Error> {
    let names = read_routed_names(consul).await?;
    if let Some(known) = known
        && known.names == names
    {
        return Ok(known.clone());
    }
    let mut routed = RoutedServices { names: names.clone(), ..RoutedServices::default() };
    if !consul.servers().await?.have(Feature::ManualVirtualIps) {
        return Ok(routed);
    }

    let read_chain = async |name: String| {
        let reply = consul.send(&CompiledChain::request(&name, "")).await;
        (name, reply.and_then(|reply| reply.json::<CompiledChain>()))
    };
    let mut chains = stream::iter(names).map(read_chain).buffered(CONCURRENCY).boxed();
    while let Some((name, outcome)) = chains.next().await {
        match outcome {
            Ok(CompiledChain { chain }) => {
                routed.virtual_ips.extend(chain.virtual_ips().into_iter().map(|address| (address, name.clone())));
                routed.cluster_ips.extend(chain.cluster_ips().into_iter().map(|address| (address, name.clone())));
            }
            Err(error) if error.is_transient() => return Err(error),
            // One service's broken chain must not hide the others.
            Err(error) => tracing::debug!(%error, service = name, "cannot read a service's virtual IPs"),
        }
    }
    Ok(routed)
}

async fn read_routed_names(consul: &Client) -> Result<BTreeSet<String>, Error> {
    #[derive(Deserialize)]
    struct Entry {
        #[serde(rename = "Name")]
        name: String,
    }
    let mut names = BTreeSet::new();
    for kind in ROUTING_KINDS {
        let entries: Vec<Entry> = catalog::list(&consul.send(&connect::config_entries(kind)).await?)?;
        names.extend(entries.into_iter().map(|entry| entry.name));
    }
    Ok(names)
}
