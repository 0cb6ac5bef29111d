//! Follows the roots of the cluster peers to which a service is exported.

use std::future::pending;

use moorline_identity::TrustBundle;
use moorline_model::consul::peering::Exports;
use moorline_stream::key::{ConsulKey, Key};

use super::{Discovery, Keep, watched::Watched};

pub struct CallingPeers {
    discovery: Discovery,
    service: String,
    exports: Watched<Exports>,
    /// These are asked for once anything is exported, as a new route can then bring a peer's calls at any moment.
    trust_bundles: Option<Watched<Vec<TrustBundle>>>,
}

impl CallingPeers {
    pub fn subscribe(discovery: &Discovery, service: &str) -> Self {
        let exports = discovery.subscriptions.get(Key::Consul(ConsulKey::Exports), Keep::Always);
        Self { discovery: discovery.clone(), service: service.into(), exports, trust_bundles: None }
    }

    /// A peer is left out for as long as anything about it is unknown.
    pub fn now(&mut self) -> Vec<TrustBundle> {
        let exports = self.exports.now().unwrap_or_default();
        if exports.is_empty() {
            return Vec::new();
        }
        let peers = exports.peers_of(&self.service);
        let bundles = self.trust_bundles.get_or_insert_with(|| self.discovery.trust_bundles());
        let bundles = bundles.now().unwrap_or_default();
        bundles.iter().filter(|bundle| peers.contains(bundle.peer.as_str())).cloned().collect()
    }

    /// Returns when [`Self::now`] may have changed.
    pub async fn changed(&mut self) {
        let of_bundles = async {
            match &mut self.trust_bundles {
                Some(bundles) => bundles.changed().await,
                None => pending().await,
            }
        };
        tokio::select! {
            () = self.exports.changed() => {}
            () = of_bundles => {}
        }
    }
}
