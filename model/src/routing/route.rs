//! One route of a discovery chain: which requests it takes, what it does to them, and where it sends them.

use std::{collections::BTreeSet, time::Duration};

use http::{Uri, request::Parts};
use serde::Deserialize;
use serde_json::Value;

use super::{
    discovery_target::DiscoveryTarget,
    duration,
    header_changes::HeaderRules,
    http_match::HttpMatch,
    load_balancer::LoadBalancer,
    path,
    retry::{RetryPolicy, WrittenRetries},
};
use crate::text::json::or_default;

/// The default takes every request, and leaves it as it is.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Route {
    pub conditions: HttpMatch,
    pub prefix_rewrite: String,
    pub timeouts: Timeouts,
    pub retry: RetryPolicy,
    pub headers: HeaderRules,
    pub branches: Vec<Branch>,
}

/// One leg of a splitter, or the whole of a route without one.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Branch {
    /// What Consul calls its first target: `service`, or `subset.service`.
    pub name: String,
    /// Its share of the route's calls, from 0 to 1.
    pub share: f64,
    /// Its targets, in the order of failover.
    pub targets: Vec<DiscoveryTarget>,
    pub headers: HeaderRules,
    pub load_balancer: LoadBalancer,
}

impl Branch {
    /// The service of its first target, without a subset.
    pub fn service(&self) -> Option<String> {
        let target = self.targets.first()?;
        Some(if target.peer.is_empty() { target.instances.service.clone() } else { self.name.clone() })
    }
}

/// A limit that is not set does not apply, so that streams and long polls work.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Timeouts {
    /// This runs from the end of the request to the end of the response, retries included.
    #[serde(rename = "RequestTimeout", deserialize_with = "duration::positive")]
    pub request: Option<Duration>,
    /// This is for silence in both directions.
    #[serde(rename = "IdleTimeout", deserialize_with = "duration::positive")]
    pub idle: Option<Duration>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct WrittenDestination {
    prefix_rewrite: String,
    #[serde(flatten)]
    timeouts: Timeouts,
    #[serde(flatten)]
    retries: WrittenRetries,
}

impl Route {
    /// Reads a route's `Definition`. The route has no branches yet.
    pub(super) fn parse(definition: &Value, unmet: &mut BTreeSet<String>) -> Result<Self, String> {
        let destination = &definition["Destination"];
        let written: WrittenDestination = or_default(destination).map_err(|error| error.to_string())?;
        Ok(Self {
            conditions: HttpMatch::parse(&definition["Match"]["HTTP"])?,
            prefix_rewrite: written.prefix_rewrite,
            timeouts: written.timeouts,
            retry: RetryPolicy::parse(written.retries, unmet),
            headers: HeaderRules::parse(destination, unmet),
            branches: Vec::new(),
        })
    }

    /// The branch on which `roll` falls, which is a random number from 0 up to 1.
    pub fn branch(&self, roll: f64) -> Option<&Branch> {
        let total: f64 = self.branches.iter().map(|branch| branch.share).sum();
        let mut left = roll * total;
        for branch in &self.branches {
            left -= branch.share;
            if left < 0.0 {
                return Some(branch);
            }
        }
        // Rounding can leave a little over.
        self.branches.last()
    }

    /// The URI of a matching request after `PrefixRewrite`, or `None` if it stays as it is.
    pub fn rewritten_uri(&self, request: &Parts) -> Option<Uri> {
        if self.prefix_rewrite.is_empty() {
            return None;
        }
        let rest = request.uri.path().get(self.conditions.matched_length()..)?;
        path::replace(&request.uri, &format!("{}{rest}", self.prefix_rewrite))
    }
}
