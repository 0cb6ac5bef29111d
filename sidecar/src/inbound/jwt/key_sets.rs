//! The keys of the JWT providers, read from their entries, from files or from their servers, and kept current.

use std::{collections::HashMap, fs::File, io::Read, sync::Arc, time::Duration};

use anyhow::{Context, anyhow, ensure};
use base64::{
    Engine,
    prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD},
};
use bytes::Bytes;
use http::Uri;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_rustls::HttpsConnectorBuilder;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use jsonwebtoken::{DecodingKey, jwk::Jwk};
use moorline_model::routing::{
    intentions::Policy,
    jwt::{JwtProvider, KeySet, RemoteKeySet},
};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde::Deserialize;
use serde_json::Value;
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use super::Key;
use crate::tasks::BackgroundTasks;

/// These two hold where a provider's entry does not say.
const CACHE_DURATION: Duration = Duration::from_secs(300);
const FETCH_TIMEOUT: Duration = Duration::from_secs(5);
/// A key set that could not be read is tried again after this long, as is a file, and none is read more often.
const PAUSE: Duration = Duration::from_secs(2);
const MAX_KEY_SET: usize = 1 << 20;

/// By their providers' names.
#[derive(Clone, Default)]
pub struct KeySets(HashMap<String, Cached>);

#[derive(Clone)]
struct Cached {
    source: KeySet,
    /// This is `None` until the set has been read. Through later failures the last keys stand.
    keys: Option<Arc<[Key]>>,
    read_at: Instant,
    is_failing: bool,
}

impl KeySets {
    /// The keys of a source that the entry no longer names do not count.
    pub(super) fn keys_of(&self, provider: &JwtProvider) -> Option<&[Key]> {
        self.0.get(&provider.name).filter(|cached| cached.source == provider.key_set)?.keys.as_deref()
    }

    /// Whether each of these providers' keys have been asked for, with whatever outcome.
    pub fn has_tried(&self, providers: &[JwtProvider]) -> bool {
        let has_tried =
            |provider: &JwtProvider| self.0.get(&provider.name).is_some_and(|known| known.source == provider.key_set);
        providers.iter().all(has_tried)
    }

    /// The sets of `providers`, of which those that are due have been read again.
    async fn refreshed(&self, providers: &[JwtProvider]) -> Self {
        let refresh = async |provider: &JwtProvider| {
            let known = self.0.get(&provider.name).filter(|cached| cached.source == provider.key_set);
            let cached = match known {
                Some(cached) if !cached.is_due() => cached.clone(),
                _ => Cached::read(provider, known).await,
            };
            (provider.name.clone(), cached)
        };
        Self(futures::future::join_all(providers.iter().map(refresh)).await.into_iter().collect())
    }
}

/// Returns once each provider's keys have been asked for. This runs beside the intentions, so that a slow server of keys
/// cannot hold up a deny.
pub async fn follow(mut policy: watch::Receiver<Policy>, tasks: &mut BackgroundTasks) -> watch::Receiver<KeySets> {
    let providers = policy.borrow_and_update().jwt_providers.clone();
    let mut known = KeySets::default().refreshed(&providers).await;
    let (sender, key_sets) = watch::channel(known.clone());
    tasks.spawn(async move {
        loop {
            tokio::select! {
                Ok(()) = policy.changed() => {}
                () = sleep(PAUSE), if !known.0.is_empty() => {}
                else => return std::future::pending().await,
            }
            let providers = policy.borrow_and_update().jwt_providers.clone();
            known = known.refreshed(&providers).await;
            sender.send_replace(known.clone());
        }
    });
    key_sets
}

impl Cached {
    fn is_due(&self) -> bool {
        let duration = self.source.remote.as_ref().and_then(|remote| remote.cache_duration);
        let is_in_a_file = self.source.local.as_ref().is_some_and(|local| !local.filename.is_empty());
        self.read_at.elapsed()
            >= if self.is_failing || is_in_a_file { PAUSE } else { duration.unwrap_or(CACHE_DURATION) }
    }

    async fn read(provider: &JwtProvider, known: Option<&Self>) -> Self {
        let outcome = read_source(&provider.key_set).await.and_then(|json| parse(&json));
        if let Err(error) = &outcome
            && !known.is_some_and(|known| known.is_failing)
        {
            tracing::error!(
                provider = provider.name,
                error = format!("{error:#}"),
                "cannot read a JWT provider's keys; retrying"
            );
        }
        Self {
            source: provider.key_set.clone(),
            is_failing: outcome.is_err(),
            keys: outcome.ok().or_else(|| known?.keys.clone()),
            read_at: Instant::now(),
        }
    }
}

async fn read_source(source: &KeySet) -> anyhow::Result<Vec<u8>> {
    match (&source.local, &source.remote) {
        (Some(local), _) if local.filename.is_empty() => Ok(BASE64_STANDARD.decode(&local.in_base64)?),
        (Some(local), _) => read_file(&local.filename).context(local.filename.clone()),
        (None, Some(remote)) => {
            let limit = if remote.request_timeout_ms == 0 {
                FETCH_TIMEOUT
            } else {
                Duration::from_millis(remote.request_timeout_ms)
            };
            let fetch = async { timeout(limit, Box::pin(fetch(remote))).await? };
            fetch.await.context(remote.uri.clone())
        }
        (None, None) => Err(anyhow!("its entry has no JSONWebKeySet")),
    }
}

fn read_file(path: &str) -> anyhow::Result<Vec<u8>> {
    let mut json = Vec::new();
    File::open(path)?.take(MAX_KEY_SET as u64 + 1).read_to_end(&mut json)?;
    ensure!(json.len() <= MAX_KEY_SET, "it is larger than 1 MiB");
    Ok(json)
}

async fn fetch(remote: &RemoteKeySet) -> anyhow::Result<Vec<u8>> {
    let uri: Uri = remote.uri.parse()?;
    let roots = roots_for(remote)?;
    ensure!(
        uri.scheme_str() == Some("http") || !roots.is_empty(),
        "there is no CA to check its server with: set JWKSCluster.TLSCertificates.TrustedCA in the provider's entry"
    );
    let tls = ClientConfig::builder_with_provider(moorline_identity::ciphers::provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connector = HttpsConnectorBuilder::new().with_tls_config(tls).https_or_http().enable_http1().build();
    let response = Client::builder(TokioExecutor::new()).build::<_, Empty<Bytes>>(connector).get(uri).await?;
    ensure!(response.status().is_success(), "it has answered {}", response.status());
    let body = Limited::new(response.into_body(), MAX_KEY_SET).collect().await.map_err(anyhow::Error::from_boxed)?;
    Ok(body.to_bytes().into())
}

fn roots_for(remote: &RemoteKeySet) -> anyhow::Result<RootCertStore> {
    let ca = remote.trusted_ca()?;
    let mut roots = RootCertStore::empty();
    let pem = if !ca.filename.is_empty() {
        std::fs::read(&ca.filename).context(ca.filename)?
    } else if !ca.environment_variable.is_empty() {
        std::env::var(&ca.environment_variable).context(ca.environment_variable)?.into_bytes()
    } else if !ca.inline_bytes.is_empty() {
        BASE64_STANDARD.decode(ca.inline_bytes)?
    } else if !ca.inline_string.is_empty() {
        ca.inline_string.into_bytes()
    } else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(&pem).flatten());
    Ok(roots)
}

/// A set may also hold keys of other kinds, or for encryption, which are passed over.
fn parse(json: &[u8]) -> anyhow::Result<Arc<[Key]>> {
    #[derive(Deserialize)]
    struct Written {
        keys: Vec<Value>,
    }
    let mut keys = Vec::new();
    for mut written in serde_json::from_slice::<Written>(json).context("it is no JSON web key set")?.keys {
        remove_leading_zeros(&mut written);
        let text = |name: &str| written[name].as_str().map(String::from);
        if let Ok(jwk) = Jwk::deserialize(&written)
            && let Ok(key) = DecodingKey::from_jwk(&jwk)
            && written["use"] != "enc"
        {
            keys.push(Key { id: text("kid"), algorithm: text("alg"), key });
        }
    }
    ensure!(!keys.is_empty(), "it has no key for signatures that this sidecar can use");
    Ok(keys.into())
}

/// Java writes the modulus of an RSA key with a zero in front, which the library would refuse at every signature.
fn remove_leading_zeros(key: &mut Value) {
    let Some(Value::String(modulus)) = key.get_mut("n") else { return };
    if let Ok(bytes) = BASE64_URL_SAFE_NO_PAD.decode(modulus.trim_end_matches('=')) {
        let zeros = bytes.iter().take_while(|byte| **byte == 0).count();
        *modulus = BASE64_URL_SAFE_NO_PAD.encode(&bytes[zeros..]);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_modulus_loses_its_leading_zeros_and_its_padding() {
        let mut key = json!({"kty": "RSA", "n": "AP8AAQ=="});
        remove_leading_zeros(&mut key);
        assert_eq!(key["n"], BASE64_URL_SAFE_NO_PAD.encode([0xff, 0, 1]));
    }
}
