//! Reads what others have put into Consul: entries for the address index, and traffic rules that need Envoy.

use std::time::Duration;

use moorline_consul::{Client, catalog::NodeServices, connect, foreign_entries::ForeignWatch};
use moorline_model::{address_index, consul::catalog::ClusterId, resources::Kind};
use tokio::{sync::mpsc, time::sleep};

use super::catalog::WriteBackpressure;
use crate::planner::Input;

/// A watch pauses this long between two answers, so that a burst of changes costs few reads.
const PACE: Duration = Duration::from_millis(500);
/// A server that lacks a kind of config entry gets it only by an upgrade.
const UNTIL_UPGRADED: Duration = Duration::from_secs(600);

pub(crate) async fn run(
    consul: Client,
    cluster: ClusterId,
    inputs: mpsc::Sender<Input>,
    backpressure: WriteBackpressure,
) {
    // The planner leaves the address book alone until it has the foreign entries, so this must come before them.
    if has_address_book(&consul, &cluster).await {
        let _ = inputs.send(Input::AddressBookFound).await;
    }
    let mut watch = ForeignWatch::new(consul);
    loop {
        if let Some(foreign) = watch.next_round().await {
            let _ = inputs.send(Input::ForeignEntries(foreign)).await;
        }
        // The address index waits for the first read.
        if watch.has_answered() {
            backpressure.until_off().await;
        }
    }
}

async fn has_address_book(consul: &Client, cluster: &ClusterId) -> bool {
    let mut watch = consul.watch(NodeServices::request(&address_index::node_name(cluster)));
    let held = watch.next_good("the address book", |reply| NodeServices::read(reply.whole()?)).await;
    !held.services.is_empty()
}

/// Watches one kind of config entry for what only Envoy can do.
pub(crate) async fn demands(consul: Client, entry_kind: Kind, inputs: mpsc::Sender<Input>) {
    let kind = entry_kind.name();
    let mut watch = consul.watch(connect::config_entries(entry_kind.in_consul()));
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
