//! What lies behind terminating gateways.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::text::json::or_default;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TerminatingGatewayEntry {
    #[serde(deserialize_with = "or_default")]
    services: Vec<LinkedService>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct LinkedService {
    name: String,
}

/// The services that any terminating gateway takes calls for.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LinkedServices {
    /// `*` stands for every service.
    pub names: BTreeSet<String>,
}

impl LinkedServices {
    pub fn of(entries: Vec<TerminatingGatewayEntry>) -> Self {
        let linked = entries.into_iter().flat_map(|entry| entry.services);
        Self { names: linked.map(|service| service.name).collect() }
    }
}
