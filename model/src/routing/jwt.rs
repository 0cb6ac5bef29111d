//! An intention's JWT rules, and the `jwt-provider` entries that they name.

use std::{collections::BTreeMap, time::Duration};

use http::{HeaderName, header::AUTHORIZATION, request::Parts};
use serde::Deserialize;
use serde_json::Value;

use super::{
    duration,
    http_match::{cookie, query_parameter},
};
use crate::text::json::{items, or_default};

/// Each token costs the check of a signature, so a request's further ones are passed over.
const MAX_TOKENS: usize = 4;

/// By a provider's name, what a request has shown. A provider is missing here while its keys are not known.
pub type Tokens = BTreeMap<String, Shown>;

#[derive(Clone, Debug, PartialEq)]
pub enum Shown {
    NoValidToken,
    Claims(Value),
}

/// The `JWT` of a `service-intentions` entry or of a permission.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct JwtRule {
    #[serde(deserialize_with = "or_default")]
    providers: Vec<NamedProvider>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct NamedProvider {
    name: String,
    #[serde(deserialize_with = "or_default")]
    verify_claims: Vec<Claim>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Claim {
    #[serde(deserialize_with = "or_default")]
    path: Vec<String>,
    value: String,
}

impl JwtRule {
    pub fn providers(&self) -> impl Iterator<Item = &str> {
        self.providers.iter().map(|provider| provider.name.as_str())
    }

    /// One provider is enough. This gives `None` if the answer hangs on one whose keys are not known.
    pub fn holds(&self, tokens: &Tokens) -> Option<bool> {
        let mut holds = Some(self.providers.is_empty());
        for provider in &self.providers {
            match tokens.get(&provider.name) {
                Some(Shown::Claims(claims)) if provider.verify_claims.iter().all(|claim| claim.is_in(claims)) => {
                    return Some(true);
                }
                Some(_) => {}
                None => holds = None,
            }
        }
        holds
    }
}

impl Claim {
    fn is_in(&self, claims: &Value) -> bool {
        let mut found = claims;
        for name in &self.path {
            found = &found[name];
        }
        found.as_str() == Some(&self.value)
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct JwtProvider {
    pub name: String,
    #[serde(rename = "JSONWebKeySet", deserialize_with = "or_default")]
    pub key_set: KeySet,
    #[serde(deserialize_with = "or_default")]
    pub forwarding: Forwarding,
    issuer: String,
    #[serde(deserialize_with = "or_default")]
    audiences: Vec<String>,
    #[serde(deserialize_with = "or_default")]
    locations: Vec<Location>,
    clock_skew_seconds: f64,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct KeySet {
    pub local: Option<LocalKeySet>,
    pub remote: Option<RemoteKeySet>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct LocalKeySet {
    #[serde(rename = "JWKS")]
    pub in_base64: String,
    pub filename: String,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct RemoteKeySet {
    #[serde(rename = "URI")]
    pub uri: String,
    pub request_timeout_ms: u64,
    #[serde(deserialize_with = "duration::positive")]
    pub cache_duration: Option<Duration>,
    #[serde(rename = "JWKSCluster")]
    cluster: Value,
}

/// The CA of a remote key set's server. At most one field is set.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct TrustedCa {
    pub filename: String,
    pub environment_variable: String,
    pub inline_string: String,
    /// This is in base64.
    pub inline_bytes: String,
}

impl RemoteKeySet {
    pub fn trusted_ca(&self) -> Result<TrustedCa, serde_json::Error> {
        or_default(&self.cluster["TLSCertificates"]["TrustedCA"])
    }
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
pub struct Forwarding {
    /// The app gets a valid token's payload in this header. It is empty for none.
    pub header_name: String,
    pub pad_forward_payload_header: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
struct Location {
    header: Option<Place>,
    query_param: Option<Place>,
    cookie: Option<Place>,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, rename_all = "PascalCase")]
struct Place {
    name: String,
    /// Only a header has these two.
    value_prefix: String,
    forward: bool,
}

/// A token that has yet to be verified.
pub struct Offered<'a> {
    pub token: &'a str,
    /// The header that the app is not to see if the token is valid.
    pub hidden_header: Option<HeaderName>,
}

impl JwtProvider {
    pub fn tokens_in<'a>(&self, request: &'a Parts) -> Vec<Offered<'a>> {
        let mut offered = Vec::new();
        let mut offer = |token: Option<&'a str>, hidden_header| {
            offered.extend(token.map(|token| Offered { token: token.trim(), hidden_header }));
        };
        let in_header =
            |name: &HeaderName, prefix: &str| request.headers.get(name)?.to_str().ok()?.strip_prefix(prefix);
        if self.locations.is_empty() {
            offer(in_header(&AUTHORIZATION, "Bearer "), Some(AUTHORIZATION));
            offer(query_parameter(request, "access_token"), None);
        }
        for location in &self.locations {
            if let Some(header) = &location.header
                && let Ok(name) = HeaderName::try_from(&header.name)
            {
                offer(in_header(&name, &header.value_prefix), (!header.forward).then_some(name));
            } else if let Some(parameter) = &location.query_param {
                offer(query_parameter(request, &parameter.name), None);
            } else if let Some(place) = &location.cookie {
                offer(cookie(request, &place.name).and_then(|value| str::from_utf8(value).ok()), None);
            }
        }
        offered.truncate(MAX_TOKENS);
        offered
    }

    /// Whether the claims of a token with a valid signature are this provider's, and hold at `now`, in seconds since 1970.
    pub fn accepts(&self, claims: &Value, now: f64) -> bool {
        let is_for = |audience: &String| {
            let mut named = items(&claims["aud"]).iter().chain([&claims["aud"]]).filter_map(Value::as_str);
            named.any(|one| bare_audience(one) == bare_audience(audience))
        };
        // A time that is there but is no number makes the token invalid.
        let holds = |name: &str, test: &dyn Fn(f64) -> bool| {
            claims.get(name).is_none_or(|time| time.as_f64().is_some_and(test))
        };
        claims.is_object()
            && claims["iss"].as_str().unwrap_or_default() == self.issuer
            && (self.audiences.is_empty() || self.audiences.iter().any(is_for))
            && holds("exp", &|expiry| now <= expiry + self.clock_skew_seconds)
            && holds("nbf", &|start| start - self.clock_skew_seconds <= now)
    }
}

/// Envoy compares audiences without a URL's scheme and last slash.
fn bare_audience(audience: &str) -> &str {
    let rest = audience.strip_prefix("https://").or(audience.strip_prefix("http://")).unwrap_or(audience);
    rest.strip_suffix('/').unwrap_or(rest)
}
