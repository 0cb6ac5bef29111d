//! A resolver's `LoadBalancer`: how a request finds its instance.

use std::{net::IpAddr, time::Duration};

use http::{HeaderValue, request::Parts};
use serde::Deserialize;
use twox_hash::XxHash64;

use super::{
    duration,
    http_match::{Field, cookie, query_parameter},
};
use crate::text::json::or_default;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct LoadBalancer {
    pub policy: BalancingPolicy,
    #[serde(deserialize_with = "or_default")]
    least_request_config: LeastRequestConfig,
    #[serde(deserialize_with = "or_default")]
    pub(super) hash_policies: Vec<HashPolicy>,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "snake_case")]
pub enum BalancingPolicy {
    #[default]
    #[serde(alias = "")]
    RoundRobin,
    Random,
    LeastRequest,
    /// Both of Consul's policies promise the same: equal keys meet one instance, and few keys move when instances change.
    #[serde(rename = "ring_hash", alias = "maglev")]
    Hash,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
struct LeastRequestConfig {
    choice_count: usize,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct HashPolicy {
    field: String,
    field_value: String,
    cookie_config: Option<CookieConfig>,
    #[serde(rename = "SourceIP")]
    source_ip: bool,
    terminal: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
struct CookieConfig {
    session: bool,
    #[serde(rename = "TTL", deserialize_with = "duration::positive")]
    time_to_live: Option<Duration>,
    path: String,
}

#[derive(Debug, Default, PartialEq)]
pub struct RequestHash {
    /// This is `None` for a request that has none of the fields.
    pub value: Option<u64>,
    /// The `Set-Cookie` headers for the cookies that the request lacked.
    pub new_cookies: Vec<HeaderValue>,
}

impl LoadBalancer {
    /// Among how many instances `least_request` picks.
    pub fn choice_count(&self) -> usize {
        self.least_request_config.choice_count.max(2)
    }

    /// `source` is the calling pod's address. `random` becomes the value of a cookie that is missing.
    pub fn hash(&self, request: &Parts, source: IpAddr, random: u64) -> RequestHash {
        let mut hash = RequestHash::default();
        if self.policy != BalancingPolicy::Hash {
            return hash;
        }
        for policy in &self.hash_policies {
            let mut key = policy.key(request, source);
            let new_value = format!("{random:016x}");
            if key.is_none()
                && let Some(cookie) = policy.new_cookie(&new_value)
            {
                hash.new_cookies.push(cookie);
                key = Some(new_value.into_bytes());
            }
            if let Some(key) = key {
                hash.value = Some(XxHash64::oneshot(hash.value.unwrap_or(0), &key));
            }
            if policy.terminal && hash.value.is_some() {
                break;
            }
        }
        hash
    }
}

/// The instance with the highest score gets the request. This is weighted rendezvous hashing, which needs no table, and
/// on which all sidecars agree.
pub fn score(request_hash: u64, instance: &[u8], weight: u32) -> f64 {
    let from_0_to_1 = XxHash64::oneshot(request_hash, instance) as f64 / u64::MAX as f64;
    f64::from(weight) / -from_0_to_1.ln()
}

impl HashPolicy {
    fn key(&self, request: &Parts, source: IpAddr) -> Option<Vec<u8>> {
        if self.source_ip {
            return Some(source.to_string().into_bytes());
        }
        match self.field.as_str() {
            "header" => Field::parse(&self.field_value).ok()?.value(request),
            "query_parameter" => Some(query_parameter(request, &self.field_value)?.into()),
            "cookie" => Some(cookie(request, &self.field_value)?.into()),
            _ => None,
        }
    }

    fn new_cookie(&self, value: &str) -> Option<HeaderValue> {
        let config = self.cookie_config.as_ref()?;
        let mut text = format!("{}=\"{value}\"", self.field_value);
        match config.time_to_live {
            Some(time_to_live) => text += &format!("; Max-Age={}", time_to_live.as_secs()),
            None if config.session => {}
            None => return None,
        }
        if !config.path.is_empty() {
            text += &format!("; Path={}", config.path);
        }
        HeaderValue::try_from(text + "; HttpOnly").ok()
    }
}
