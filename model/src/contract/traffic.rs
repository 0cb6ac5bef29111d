//! What a sidecar has counted since its start. The command line reads this from sidecars of any age, so its JSON is a
//! stored format.

use std::{
    net::{IpAddr, SocketAddr},
    ops::AddAssign,
};

use serde::{Deserialize, Serialize};

/// This is on the lifecycle port, which listens on loopback. From outside the pod only a port-forward leads there.
pub const PATH: &str = "/moorline/traffic";
/// The recent counts cover this many whole minutes, and the one that has begun.
pub const RECENT_MINUTES: u64 = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Traffic {
    /// How long the sidecar has run.
    pub seconds: u64,
    /// The span of the recent counts.
    pub recent_seconds: u64,
    pub is_audited: bool,
    /// Whether it has seen more services or addresses than it has room for.
    pub is_incomplete: bool,
    pub calls: Vec<Calls>,
}

/// The two ends of some calls, as one sidecar sees them.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Ends {
    /// A caller that has proved its name. `peer` is its cluster peer, and is empty for our own cluster.
    FromService {
        caller: String,
        peer: String,
        service: String,
    },
    /// A caller without mTLS.
    FromAddress {
        caller: IpAddr,
        service: String,
    },
    ToService(String),
    /// A destination outside the mesh, or one of which the sidecar could not tell.
    ToAddress(SocketAddr),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Calls {
    pub ends: Ends,
    pub total: Counts,
    pub recent: Counts,
    pub last_failure: Option<Failure>,
}

/// Each call is one of the first two. The other three count some of those calls again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    /// The connections that were not read as HTTP.
    pub connections: u64,
    pub requests: u64,
    /// The calls that a sidecar could not deliver, and the requests that the app answered with a server error.
    pub errors: u64,
    pub denied: u64,
    /// The calls that only audit mode has let in.
    pub audited: u64,
}

/// A call that a sidecar has refused, or could not deliver.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Failure {
    pub cause: String,
    pub is_denial: bool,
    pub seconds_ago: u64,
    /// Whether a call has passed between the failure before this one and this one.
    pub has_passed_before: bool,
    pub has_passed_since: bool,
    /// Whether it was a denial, and the intentions have since been changed to allow all calls of that caller.
    pub is_allowed_now: bool,
}

impl Counts {
    pub fn calls(&self) -> u64 {
        self.connections.saturating_add(self.requests)
    }

    pub fn has_let_any_in(&self) -> bool {
        self.calls() > self.denied
    }
}

impl AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        self.connections = self.connections.saturating_add(other.connections);
        self.requests = self.requests.saturating_add(other.requests);
        self.errors = self.errors.saturating_add(other.errors);
        self.denied = self.denied.saturating_add(other.denied);
        self.audited = self.audited.saturating_add(other.audited);
    }
}
