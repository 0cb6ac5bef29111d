//! The one place where a client learns what its servers can do.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use moorline_model::{
    consul::{
        servers::{Feature, Servers},
        version::Version,
    },
    text::json::or_default,
};
use serde::Deserialize;
use tokio::time::Instant;

use super::Client;
use crate::{
    error::Error,
    message::{reply, request::Request},
};

/// After an upgrade of Consul, its new features are in use within this time.
const RELEARN_AFTER: Duration = Duration::from_secs(10 * 60);
/// This stands for servers whose version is hidden from us, and which lack the header that came in 1.9.
const OLDEST_KNOWN: Version = Version::new(1, 7, 0);

pub(crate) struct Learnt {
    servers: Arc<Servers>,
    at: Instant,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Listed {
    datacenter: String,
    #[serde(default, deserialize_with = "or_default")]
    service_meta: BTreeMap<String, String>,
}

impl Client {
    /// What the servers can do. This costs a request only the first time, and once what is known has grown old.
    pub async fn servers(&self) -> Result<Arc<Servers>, Error> {
        // The lock is held across the request, so that many callers make one.
        let mut learnt = self.shared.learnt.lock().await;
        if let Some(known) = &mut *learnt {
            if known.at.elapsed() >= RELEARN_AFTER {
                known.at = Instant::now();
                // While Consul is away, what was known stands.
                if let Ok(servers) = self.read_servers().await {
                    known.servers = servers;
                }
            }
            return Ok(known.servers.clone());
        }
        let servers = self.read_servers().await?;
        *learnt = Some(Learnt { servers: servers.clone(), at: Instant::now() });
        Ok(servers)
    }

    /// Makes the next call of [`Self::servers`] ask again.
    pub(crate) async fn forget_servers(&self) {
        *self.shared.learnt.lock().await = None;
    }

    /// Remembers that Consul has refused what its version should have.
    pub(crate) async fn note_refused(&self, feature: Feature) {
        if let Some(known) = &mut *self.shared.learnt.lock().await
            && Arc::make_mut(&mut known.servers).refused.insert(feature)
        {
            tracing::info!(?feature, "the agent at Consul's address is older than its servers; doing without");
        }
    }

    /// A service's token may not ask an agent for its version, but it may read the service `consul`.
    async fn read_servers(&self) -> Result<Arc<Servers>, Error> {
        let mut servers = Servers::default();
        let (reply, is_listed) = match self.send(&Request::get("catalog/service/consul")).await {
            Ok(reply) => (reply, true),
            // Consul itself hides the list and never refuses it, so this is a proxy that filters paths. The headers of
            // any other answer still tell something.
            Err(error) if (error.is_forbidden() || error.is_not_found()) && !error.is_unknown_token() => {
                tracing::warn!(%error, "cannot read /v1/catalog/service/consul, so the servers' version is a guess");
                (self.send(&Request::get("connect/ca/roots")).await?, false)
            }
            Err(error) => return Err(error),
        };
        if is_listed {
            for server in reply::list::<Listed>(&reply)? {
                servers.add(&server.datacenter, &server.service_meta);
            }
        }
        match reply.default_acl_policy() {
            Some(policy) => servers.deny_by_default = policy == "deny",
            None if servers.versions.is_empty() => {
                servers.versions.insert(OLDEST_KNOWN);
                // Only ACLs leave the list empty.
                servers.deny_by_default = is_listed;
            }
            None => {}
        }
        Ok(Arc::new(servers))
    }
}
