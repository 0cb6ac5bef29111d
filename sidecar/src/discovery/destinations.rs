//! Looks up the addresses outside the mesh that this pod is to call through a terminating gateway.

use std::{sync::Arc, time::Duration};

use moorline_model::routing::{
    intentions::{Intention, Policy, Source},
    terminating_gateway::{Destination, Destinations, LinkedServices},
};
use moorline_stream::key::{ConsulKey, Key};
use tokio::{sync::watch, time::Instant};

use super::{Discovery, Keep, watched::LOOKUP};

/// A sidecar that cannot learn the destinations starts without them after this time.
const PRELOAD_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub struct DestinationIndex {
    pub discovery: Discovery,
    pub own_service: String,
    /// This tells what holds where no intention matches.
    pub own_policy: watch::Receiver<Policy>,
}

/// Reads the destinations before the app's first call.
pub async fn preload(discovery: &Discovery) {
    await_known(discovery, Instant::now() + PRELOAD_WAIT).await;
}

/// Gives `None` in a mesh without terminating gateways, whose sidecars so never ask for the destinations.
async fn await_known(discovery: &Discovery, deadline: Instant) -> Option<(Arc<LinkedServices>, Arc<Destinations>)> {
    let subscriptions = &discovery.subscriptions;
    let mut linked = subscriptions.get::<LinkedServices>(Key::Consul(ConsulKey::LinkedServices), Keep::Always);
    let linked = linked.known_by(deadline).await.filter(|linked| !linked.names.is_empty())?;
    let mut destinations = subscriptions.get::<Destinations>(Key::Consul(ConsulKey::Destinations), Keep::Always);
    Some((linked, destinations.known_by(deadline).await?))
}

impl DestinationIndex {
    /// The destinations on `port` that a gateway is linked to. This does not wait, as calls outside the mesh must work
    /// whatever is away.
    pub async fn on_port(&self, port: u16) -> Vec<Destination> {
        let Some((linked, destinations)) = await_known(&self.discovery, Instant::now()).await else {
            return Vec::new();
        };
        let is_wanted = |destination: &&Destination| destination.port == port && linked.has(&destination.name);
        destinations.listed.iter().filter(is_wanted).cloned().collect()
    }

    /// The first of `matching` that the intentions give this pod. As with Envoy, the others are no destinations to it.
    pub async fn first_allowed<'a>(&self, matching: Vec<&'a Destination>) -> Option<&'a Destination> {
        for destination in matching {
            let key = Key::Consul(ConsulKey::Intentions(destination.name.clone()));
            let mut watched = self.discovery.subscriptions.get::<Vec<Intention>>(key, Keep::WhileUsed);
            // The gateway knows the intentions, and decides in our place.
            let Some(intentions) = watched.known_by(Instant::now() + LOOKUP).await else { return Some(destination) };
            let allow_by_default = self.own_policy.borrow().allow_by_default;
            let policy = Policy { intentions: intentions.to_vec(), allow_by_default, ..Policy::default() };
            if policy.may_admit(&Source::local(&self.own_service)) {
                return Some(destination);
            }
        }
        None
    }
}
