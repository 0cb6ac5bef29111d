//! Verifies the tokens in a request, for the providers that the intentions name.

mod key_sets;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderName, HeaderValue, request::Parts};
use jsonwebtoken::{AlgorithmFamily, DecodingKey};
use moorline_model::routing::{
    intentions::Policy,
    jwt::{JwtProvider, Shown, Tokens},
};
use serde_json::Value;
use tokio::{sync::watch, time::timeout};

pub use self::key_sets::{KeySets, follow};
use crate::layer_seven::message;

/// A request waits this long for the keys of a provider that the intentions have just begun to name.
const FIRST_READ: Duration = Duration::from_secs(2);

struct Key {
    id: Option<String>,
    /// The only algorithm for which the key may be used, if its set names one.
    algorithm: Option<String>,
    key: DecodingKey,
}

pub async fn await_first_read(policy: &watch::Receiver<Policy>, key_sets: &watch::Receiver<KeySets>) {
    let has_tried = |known: &KeySets| known.has_tried(&policy.borrow().jwt_providers);
    if !has_tried(&key_sets.borrow()) {
        let _ = Box::pin(timeout(FIRST_READ, key_sets.clone().wait_for(has_tried))).await;
    }
}

/// Gives what the request's tokens prove. It removes those that the app is not to see, and hands their payloads on.
pub fn verify(providers: &[JwtProvider], key_sets: &KeySets, head: &mut Parts) -> Tokens {
    let mut tokens = Tokens::new();
    let mut hidden_headers = Vec::new();
    let mut payloads = Vec::new();
    for provider in providers {
        let Some(keys) = key_sets.keys_of(provider) else { continue };
        let mut shown = Shown::NoValidToken;
        for offered in provider.tokens_in(head) {
            if let Some((payload, claims)) = valid_claims(offered.token, provider, keys) {
                shown = Shown::Claims(claims);
                hidden_headers.extend(offered.hidden_header);
                payloads.extend(payload_header(provider, payload));
                break;
            }
        }
        tokens.insert(provider.name.clone(), shown);
    }

    for name in hidden_headers {
        head.headers.remove(name);
    }
    // The app trusts these, so a caller's own must go, whether or not it has a token.
    for provider in providers {
        message::remove_every_spelling(&mut head.headers, &provider.forwarding.header_name);
    }
    head.headers.extend(payloads);
    tokens
}

/// Gives a valid token's payload as it is written, and as claims.
fn valid_claims<'a>(token: &'a str, provider: &JwtProvider, keys: &[Key]) -> Option<(&'a str, Value)> {
    let (signed, signature) = token.rsplit_once('.')?;
    let (_, payload) = signed.split_once('.')?;
    let claims = serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    if !provider.accepts(&claims, SystemTime::now().duration_since(UNIX_EPOCH).ok()?.as_secs_f64()) {
        return None;
    }

    let header = jsonwebtoken::decode_header(token).ok()?;
    let has_signed = |key: &Key| {
        // The caller chooses the algorithm, and must not be able to use a public key as a shared secret.
        let is_of_family = AlgorithmFamily::algorithms(&key.key.family()).contains(&header.alg);
        is_of_family
            && (key.id.is_none() || header.kid.is_none() || key.id == header.kid)
            && key.algorithm.as_ref().is_none_or(|name| name.parse().ok() == Some(header.alg))
            && jsonwebtoken::crypto::verify(signature, signed.as_bytes(), &key.key, header.alg).unwrap_or(false)
    };
    keys.iter().any(has_signed).then_some((payload, claims))
}

fn payload_header(provider: &JwtProvider, payload: &str) -> Option<(HeaderName, HeaderValue)> {
    let mut value = payload.to_owned();
    while provider.forwarding.pad_forward_payload_header && !value.len().is_multiple_of(4) {
        value.push('=');
    }
    Some((provider.forwarding.header_name.parse().ok()?, value.try_into().ok()?))
}
