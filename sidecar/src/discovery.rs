//! The local copy of the mesh: what stands behind addresses, and the traffic rules and instances of what this pod calls.
//!
//! The first use of anything adds it to `subscriptions`. A replica's `stream` keeps those current, and without one
//! `fallback` reads Consul. The `intentions` always come from Consul itself, so that a deny needs none of our replicas.

pub mod address_index;
pub mod destinations;
mod fallback;
pub mod intentions;
pub mod peers;
mod stream;
mod subscriptions;
pub mod values;
pub mod watched;

use std::sync::Arc;

use anyhow::anyhow;
use moorline_consul::Client;
use moorline_identity::{Current, TrustBundle};
use moorline_model::{
    checks::mismatch::TokenSource,
    identity::acl,
    routing::{chain::TrafficRules, defaults::Defaults, discovery_target::DiscoveryTarget, mesh_entry::MeshEntry},
};
use moorline_stream::{
    answer::Record,
    key::{ClusterKey, ConsulKey, EndpointsKey, EntryKind, Key},
};
pub use stream::why_there_is_no_stream;
pub use subscriptions::Keep;
use subscriptions::Subscriptions;
use values::{Endpoints, Instances};
use watched::Watched;

use crate::{config::Config, tasks::BackgroundTasks};

#[derive(Clone)]
pub struct Discovery {
    subscriptions: Arc<Subscriptions>,
    own_datacenter: Arc<str>,
    has_token: bool,
}

impl Discovery {
    /// The stream proves `identity`, which may be any of the pod's.
    pub fn start(
        config: &Config,
        consul: &Client,
        identity: Current,
        tasks: &mut BackgroundTasks,
    ) -> anyhow::Result<Self> {
        let own_datacenter = identity.borrow().id.datacenter.clone();
        let subscriptions = Arc::new(Subscriptions::new(own_datacenter.clone()));
        tasks.spawn(stream::keep_open(config.stream.clone(), identity, subscriptions.clone()));

        let fallback = fallback::Fallback::new(consul, config.cluster.clone(), &own_datacenter, subscriptions.clone())?;
        // If its reads outlived the tasks, they would log in to Consul again after the sidecar's logout.
        tasks.spawn(fallback.run());
        Ok(Self {
            subscriptions,
            own_datacenter: own_datacenter.into(),
            has_token: consul.token_source() != TokenSource::None,
        })
    }

    pub fn traffic_rules(&self, service: &str, datacenter: &str, keep: Keep) -> Watched<TrafficRules> {
        let key = ConsulKey::Chain { service: service.into(), datacenter: datacenter.into() };
        self.subscriptions.get(Key::Consul(key), keep)
    }

    pub fn instances(&self, target: &DiscoveryTarget) -> Watched<Instances> {
        self.subscriptions.get(Key::Consul(ConsulKey::instances_of(target)), Keep::WhileUsed)
    }

    pub fn trust_bundles(&self) -> Watched<Vec<TrustBundle>> {
        self.subscriptions.get(Key::Consul(ConsulKey::Peerings), Keep::Always)
    }

    /// An empty datacenter is our own.
    pub fn mesh_gateways(&self, datacenter: &str) -> Watched<Instances> {
        let key = ConsulKey::MeshGateways { datacenter: datacenter.into() };
        self.subscriptions.get(Key::Consul(key), Keep::WhileUsed)
    }

    /// Only a listed upstream can be a prepared query.
    pub fn prepared_query(&self, name: &str) -> Watched<Instances> {
        self.subscriptions.get(Key::Consul(ConsulKey::PreparedQuery(name.into())), Keep::Always)
    }

    pub fn records(&self, service: &str, datacenter: &str) -> Watched<Vec<Record>> {
        let key = ConsulKey::Records { service: service.into(), datacenter: datacenter.into() };
        self.subscriptions.get(Key::Consul(key), Keep::WhileUsed)
    }

    pub fn endpoints(&self, key: &EndpointsKey) -> Watched<Endpoints> {
        self.subscriptions.get(Key::Cluster(ClusterKey::Endpoints(key.clone())), Keep::WhileUsed)
    }

    pub fn is_audited(&self, pod_uid: &str) -> Watched<bool> {
        self.subscriptions.get(Key::Cluster(ClusterKey::Audit(pod_uid.into())), Keep::Always)
    }

    pub fn mesh_entry(&self) -> Watched<MeshEntry> {
        self.config_entry(EntryKind::Mesh, "mesh", Keep::Always)
    }

    pub fn proxy_defaults(&self) -> Watched<Defaults> {
        self.config_entry(EntryKind::ProxyDefaults, "global", Keep::Always)
    }

    pub fn service_defaults(&self, service: &str, keep: Keep) -> Watched<Defaults> {
        self.config_entry(EntryKind::ServiceDefaults, service, keep)
    }

    fn config_entry<T>(&self, kind: EntryKind, name: &str, keep: Keep) -> Watched<T> {
        self.subscriptions.get(Key::Consul(ConsulKey::ConfigEntry { kind, name: name.into() }), keep)
    }

    /// Says why nothing is listed in `datacenter`, and names the policy where ACLs may be the cause. Another
    /// datacenter refuses a token that may not read the service, and lists nothing to one that may not read nodes.
    pub fn unlisted(&self, datacenter: &str, what_happened: &str) -> anyhow::Error {
        let is_elsewhere = !datacenter.is_empty() && *datacenter != *self.own_datacenter;
        if is_elsewhere && self.has_token {
            anyhow!("{what_happened}; {}", acl::anonymous_policy_hint(datacenter))
        } else {
            anyhow!("{what_happened}")
        }
    }
}
