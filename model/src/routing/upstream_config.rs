//! What a caller's `service-defaults` say about its upstreams.

use std::time::Duration;

use serde::Deserialize;

use super::{duration, protocol::Protocol};
use crate::{
    consul::upstream::{GatewayMode, MeshGateway},
    text::json::or_default,
};

/// These are Envoy's defaults.
const MAX_FAILURES: u32 = 5;
const BASE_EJECTION_TIME: Duration = Duration::from_secs(30);
const MAX_EJECTION_TIME: Duration = Duration::from_secs(300);
const MAX_EJECTION_PERCENT: u32 = 10;
pub const INTERVAL: Duration = Duration::from_secs(10);
const MIN_INSTANCES_TO_COMPARE: usize = 5;
const MIN_REQUESTS_TO_COMPARE: u32 = 100;
const STANDARD_DEVIATIONS: f64 = 1.9;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct UpstreamConfigs {
    #[serde(deserialize_with = "or_default")]
    defaults: UpstreamConfig,
    #[serde(deserialize_with = "or_default")]
    overrides: Vec<UpstreamConfig>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
struct UpstreamConfig {
    name: String,
    peer: String,
    protocol: String,
    connect_timeout_ms: u64,
    limits: Option<Limits>,
    passive_health_check: Option<PassiveHealthCheck>,
    #[serde(deserialize_with = "or_default")]
    mesh_gateway: MeshGateway,
}

/// What holds for the calls to one upstream.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct UpstreamSettings {
    /// This goes before the protocol that the upstream itself has.
    pub protocol: Option<Protocol>,
    /// So does this, before its resolver's.
    pub connect_timeout: Option<Duration>,
    pub limits: Limits,
    pub passive_health_check: PassiveHealthCheck,
    /// This goes before the mode that the upstream itself has.
    pub mesh_gateway: Option<GatewayMode>,
}

/// Each holds for one target. Zero is no limit.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct Limits {
    #[serde(deserialize_with = "or_default")]
    pub max_connections: usize,
    #[serde(deserialize_with = "or_default")]
    pub max_pending_requests: usize,
    #[serde(deserialize_with = "or_default")]
    pub max_concurrent_requests: usize,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct PassiveHealthCheck {
    max_failures: u32,
    #[serde(deserialize_with = "duration::positive")]
    interval: Option<Duration>,
    enforcing_consecutive5xx: Option<u32>,
    max_ejection_percent: Option<u32>,
    #[serde(deserialize_with = "duration::positive")]
    base_ejection_time: Option<Duration>,
}

impl UpstreamConfigs {
    pub(super) fn of(&self, upstream: &str, peer: &str) -> UpstreamSettings {
        let defaults = &self.defaults;
        let own = self.overrides.iter().find(|config| config.name == upstream && config.peer == peer);
        let own = own.unwrap_or(defaults);
        let connect_timeout_ms = [own.connect_timeout_ms, defaults.connect_timeout_ms].into_iter().find(|set| *set > 0);
        UpstreamSettings {
            connect_timeout: connect_timeout_ms.map(Duration::from_millis),
            protocol: Protocol::parse(&own.protocol).or(Protocol::parse(&defaults.protocol)),
            limits: own.limits.or(defaults.limits).unwrap_or_default(),
            passive_health_check: own.passive_health_check.or(defaults.passive_health_check).unwrap_or_default(),
            mesh_gateway: own.mesh_gateway.mode().or(defaults.mesh_gateway.mode()),
        }
    }
}

impl PassiveHealthCheck {
    /// After this many failures in a row an instance may be ejected.
    pub fn max_failures(&self) -> u32 {
        if self.max_failures == 0 { MAX_FAILURES } else { self.max_failures }
    }

    /// Whether one more of a target's instances is ejected. `roll` is a random number from 0 to 99.
    pub fn ejects(&self, already_ejected: usize, instances: usize, roll: u32) -> bool {
        self.has_room(already_ejected, instances) && roll < self.enforcing_consecutive5xx.unwrap_or(100)
    }

    /// Whether `MaxEjectionPercent` allows one more.
    pub fn has_room(&self, already_ejected: usize, instances: usize) -> bool {
        let max_percent = self.max_ejection_percent.unwrap_or(MAX_EJECTION_PERCENT) as usize;
        already_ejected * 100 < max_percent * instances
    }

    /// `ejections` counts this one too.
    pub fn ejection_time(&self, ejections: u32) -> Duration {
        let base = self.base_ejection_time.unwrap_or(BASE_EJECTION_TIME);
        base.saturating_mul(ejections).min(MAX_EJECTION_TIME.max(base))
    }

    /// Each `Interval` for which an instance has been back takes one ejection off its count.
    pub fn ejections_forgiven(&self, back_for: Duration) -> u32 {
        back_for.div_duration_f64(self.interval.unwrap_or(INTERVAL)) as u32
    }
}

/// How an instance's requests have gone in one interval.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    pub successes: u32,
    pub failures: u32,
}

impl Tally {
    /// Gives `None` for too few requests to judge by.
    pub fn success_rate(self) -> Option<f64> {
        let requests = self.successes.saturating_add(self.failures);
        (requests >= MIN_REQUESTS_TO_COMPARE).then(|| f64::from(self.successes) / f64::from(requests))
    }
}

/// An instance whose success rate is below this is ejected. It is `None` for too few instances to compare.
pub fn lowest_usual_success_rate(rates: &[f64]) -> Option<f64> {
    if rates.len() < MIN_INSTANCES_TO_COMPARE {
        return None;
    }
    let count = rates.len() as f64;
    let mean = rates.iter().sum::<f64>() / count;
    let variance = rates.iter().map(|rate| (rate - mean).powi(2)).sum::<f64>() / count;
    Some(mean - STANDARD_DEVIATIONS * variance.sqrt())
}
