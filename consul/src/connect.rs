//! Connect: roots, leaf certificates and intentions.

pub mod gateways;
pub mod peering;

use std::{collections::BTreeMap, time::Duration};

use moorline_model::{
    checks::layer_seven::{self, Demand},
    consul::{servers::Feature, spiffe::SpiffeId},
    routing::{
        chain::Chain,
        intentions::{Intention, Policy, Source},
    },
    text::json::or_default,
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    client::Client,
    error::Error,
    message::{item::Item, reply::Reply, request::Request},
};

/// These kinds of config entry can send a service's calls elsewhere.
pub const ROUTING_KINDS: [&str; 3] = ["service-resolver", "service-splitter", "service-router"];
/// No pod can hold this caller's name.
const NOBODY: &str = "nobody-sidecar-proxy";
/// After this many stale answers, the default counts as deny until the next refresh.
const MAX_STALE_ANSWERS: usize = 4;
/// The server's cache follows a change of the intentions within moments.
const STALE_PAUSE: Duration = Duration::from_millis(50);

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "PascalCase")]
pub struct Roots {
    #[serde(rename = "ActiveRootID")]
    pub active: String,
    pub trust_domain: String,
    #[serde(default, deserialize_with = "or_default")]
    pub roots: Vec<Root>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "PascalCase")]
pub struct Root {
    pub root_cert: String,
}

impl Roots {
    /// The agent's own endpoint would keep a blocking query open for three days for each token that asked it.
    pub fn request() -> Request {
        Request::get("connect/ca/roots")
    }
}

/// A service's certificate. This has no `Debug`, because it holds a key.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Leaf {
    #[serde(rename = "CertPEM")]
    pub chain_pem: String,
    #[serde(rename = "PrivateKeyPEM")]
    pub key_pem: String,
}

impl Leaf {
    /// The server makes the key and keeps it. See [`Client::sign`] for the better way.
    pub fn request(service: &str) -> Request {
        Request::get("agent/connect/ca/leaf").segment(service)
    }
}

#[derive(Deserialize)]
pub struct CompiledChain {
    #[serde(rename = "Chain")]
    pub chain: Chain,
}

impl CompiledChain {
    pub fn request(service: &str, datacenter: &str) -> Request {
        Request::get("discovery-chain").segment(service).query("compile-dc", datacenter)
    }
}

pub fn config_entries(kind: &str) -> Request {
    Request::get("config").segment(kind)
}

pub fn config_entry(kind: &str, name: &str) -> Request {
    config_entries(kind).segment(name)
}

/// Those among config entries, of the resource `kind`, that need Envoy.
pub fn demands(kind: &str, reply: &Reply) -> Result<Vec<Demand>, Error> {
    let entries: Vec<serde_json::Value> = crate::message::reply::list(reply)?;
    // A mesh without the entry is like one with an empty entry, which does not allow permissive pods either.
    if kind == layer_seven::MESH && entries.is_empty() {
        return Ok(Demand::all_of(kind, "", &json!({})));
    }
    Ok(entries
        .iter()
        .flat_map(|entry| Demand::all_of(kind, entry["Name"].as_str().unwrap_or_default(), entry))
        .collect())
}

/// The intentions toward `service`, best match first.
pub fn matching(service: &str) -> Request {
    Request::get("connect/intentions/match").query("by", "destination").query("name", service)
}

impl Client {
    /// The query that wakes when the intentions toward `service` change. Old servers give no index with a match,
    /// so there it is the list of all intentions.
    pub async fn intention_changes(&self, service: &str) -> Result<Request, Error> {
        let has_index = self.servers().await?.have(Feature::WatchedIntentionMatch);
        Ok(if has_index { matching(service) } else { Request::get("connect/intentions") })
    }

    /// The intentions toward `service`, what holds where none of them matches, and the JWT providers that they name.
    pub async fn policy(&self, service: &SpiffeId) -> Result<Policy, Error> {
        let policy = self.intentions_and_default(service).await?;
        let mut jwt_providers = Vec::new();
        for name in policy.named_jwt_providers() {
            match self.send(&config_entry("jwt-provider", name)).await.and_then(|reply| reply.json()) {
                Ok(provider) => jwt_providers.push(provider),
                Err(error) if error.is_transient() && !error.is_absent_config_entry() => return Err(error),
                // The rules that name it then deny. Failing here instead would keep a new deny from the sidecar.
                Err(error) => tracing::error!(provider = name, %error, "cannot read a JWT provider"),
            }
        }
        Ok(Policy { jwt_providers, ..policy })
    }

    /// The intentions toward `service` and the default, for a token that may only read that service. Beside an intention
    /// from `*`, the default is not known, and that intention's verdict stands in for it.
    pub async fn policy_for_a_reader(&self, service: &str) -> Result<Policy, Error> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Checked {
            allowed: bool,
        }
        let check = Request::get("connect/intentions/check").query("source", NOBODY).query("destination", service);
        let intentions = intentions(&self.send(&matching(service)).await?)?;
        let checked: Checked = self.send(&check).await?.json()?;
        Ok(Policy { intentions, allow_by_default: checked.allowed, ..Policy::default() })
    }

    async fn intentions_and_default(&self, service: &SpiffeId) -> Result<Policy, Error> {
        let nobody = SpiffeId { service: NOBODY.into(), ..service.clone() };
        let question = authorization(&service.service, &nobody.to_string());
        let matches = matching(&service.service);
        let mut stale_answers = 0;
        loop {
            let (matches, answer) = tokio::try_join!(self.send(&matches), self.send(&question))?;
            let intentions = intentions(&matches)?;
            let answer: Authorization = answer.json()?;
            if answer.is_by_default() {
                return Ok(Policy { intentions, allow_by_default: answer.authorized, ..Policy::default() });
            }
            // A wildcard intention has answered, which says nothing of the default. But the answer comes from the server's
            // cache, so that intention may be gone already.
            let has_wildcard = intentions.iter().any(|intention| intention.covers(&Source::local(&nobody.service)));
            if has_wildcard || stale_answers == MAX_STALE_ANSWERS {
                // Beside a wildcard, the default decides about requests that no permission matches. It also decides
                // about callers in cluster peers, and which destinations a caller is given.
                let is_needed = intentions.iter().any(Intention::judges_requests)
                    || self.servers().await?.have(Feature::Destinations);
                let allow_by_default = is_needed && self.allows_past_wildcards(service, &nobody).await?;
                return Ok(Policy { intentions, allow_by_default, ..Policy::default() });
            }
            stale_answers += 1;
            tokio::time::sleep(STALE_PAUSE).await;
        }
    }

    /// A wildcard covers only the callers in its own namespace, so the default decides about one in another.
    async fn allows_past_wildcards(&self, service: &SpiffeId, nobody: &SpiffeId) -> Result<bool, Error> {
        let elsewhere = nobody.to_string().replace("/ns/default/", "/ns/moorline-nowhere/");
        match self.send(&authorization(&service.service, &elsewhere)).await {
            Ok(reply) => reply.json().map(|answer: Authorization| answer.is_by_default() && answer.authorized),
            Err(Error::Status { .. }) => Ok(false),
            Err(error) => Err(error),
        }
    }
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Authorization {
    authorized: bool,
    #[serde(default)]
    reason: String,
}

impl Authorization {
    fn is_by_default(&self) -> bool {
        !self.reason.starts_with("Matched")
    }
}

/// Only this call honours `default_intention_policy`.
fn authorization(service: &str, caller_uri: &str) -> Request {
    Request::post("agent/connect/authorize", &json!({"Target": service, "ClientCertURI": caller_uri}))
}

fn intentions(reply: &Reply) -> Result<Vec<Intention>, Error> {
    let by_name: BTreeMap<String, Option<Vec<Item<Intention>>>> = reply.whole()?.json()?;
    let only = by_name.into_values().next().ok_or_else(|| Error::Decode("no intentions for the name asked".into()))?;
    let intention = |item| match item {
        Item::Readable(intention) => intention,
        // Skipping it could let in a caller that it denies.
        Item::Unreadable(json) => Intention::denying(
            json["SourceName"].as_str().unwrap_or("*"),
            json["SourcePeer"].as_str().unwrap_or_default(),
        ),
    };
    Ok(only.into_iter().flatten().map(intention).collect())
}
