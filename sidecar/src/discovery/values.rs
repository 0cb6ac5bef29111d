//! Reads the answer to each key into the value that calls work with.

use std::{
    net::SocketAddr,
    sync::{Arc, atomic::AtomicUsize},
};

use moorline_identity::TrustBundle;
use moorline_model::{
    address_index::{Listing, Ranges},
    consul::peering::{Exports, Peering},
    routing::{
        chain::Chain,
        defaults::Defaults,
        intentions::Intention,
        mesh_entry::MeshEntry,
        terminating_gateway::{Destinations, LinkedServices},
    },
};
use moorline_stream::{
    answer::{self, Record, SliceEndpoints},
    key::{ClusterKey, ConsulKey, EntryKind, Key},
};
use serde::de::DeserializeOwned;

use super::watched::Value;

/// A list whose items take turns.
pub struct InTurns<T> {
    pub listed: T,
    /// This counts the calls.
    pub turn: AtomicUsize,
}

pub type Instances = InTurns<answer::Instances>;
pub type Endpoints = InTurns<SliceEndpoints>;

pub(super) fn parse(key: &Key, answer: &[u8], own_datacenter: &str) -> serde_json::Result<Value> {
    match key {
        Key::Cluster(ClusterKey::Ranges) => plain::<Ranges>(answer),
        Key::Cluster(ClusterKey::Address(_)) => plain::<Option<Listing>>(answer),
        Key::Cluster(ClusterKey::Endpoints(_)) => in_turns::<SliceEndpoints>(answer),
        Key::Cluster(ClusterKey::ExternalAddress(_)) => plain::<Option<SocketAddr>>(answer),
        Key::Cluster(ClusterKey::Audit(_)) => plain::<bool>(answer),
        Key::Consul(ConsulKey::Chain { .. }) => {
            Ok(Arc::new(serde_json::from_slice::<Chain>(answer)?.traffic_rules(own_datacenter)))
        }
        Key::Consul(
            ConsulKey::Instances(_)
            | ConsulKey::PreparedQuery(_)
            | ConsulKey::MeshGateways { .. }
            | ConsulKey::ImportedInstances { .. },
        ) => in_turns::<answer::Instances>(answer),
        Key::Consul(ConsulKey::Records { .. }) => plain::<Vec<Record>>(answer),
        Key::Consul(ConsulKey::ConfigEntry { kind: EntryKind::Mesh, .. }) => plain::<MeshEntry>(answer),
        Key::Consul(ConsulKey::ConfigEntry { .. }) => plain::<Defaults>(answer),
        Key::Consul(ConsulKey::LinkedServices) => plain::<LinkedServices>(answer),
        Key::Consul(ConsulKey::Destinations) => plain::<Destinations>(answer),
        Key::Consul(ConsulKey::Intentions(_)) => plain::<Vec<Intention>>(answer),
        Key::Consul(ConsulKey::Exports) => plain::<Exports>(answer),
        Key::Consul(ConsulKey::Peerings) => {
            let peerings: Vec<Peering> = serde_json::from_slice(answer)?;
            Ok(Arc::new(peerings.iter().map(TrustBundle::of).collect::<Vec<_>>()))
        }
    }
}

fn plain<T: DeserializeOwned + Send + Sync + 'static>(answer: &[u8]) -> serde_json::Result<Value> {
    Ok(Arc::new(serde_json::from_slice::<T>(answer)?))
}

fn in_turns<T: DeserializeOwned + Send + Sync + 'static>(answer: &[u8]) -> serde_json::Result<Value> {
    // Short-lived pods would otherwise all call the first instance.
    Ok(Arc::new(InTurns::<T> { listed: serde_json::from_slice(answer)?, turn: fastrand::usize(..).into() }))
}
