//! An answer of the HTTP API.

use std::{fmt, marker::PhantomData};

use bytes::Bytes;
use http::HeaderMap;
use serde::{
    Deserializer,
    de::{DeserializeOwned, SeqAccess, Visitor},
};

use super::item::Item;
use crate::error::Error;

pub struct Reply {
    pub(crate) headers: HeaderMap,
    pub(crate) server: usize,
    pub(crate) body: Bytes,
}

/// The server that gave an answer, and that answer's index.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub(crate) server: usize,
    pub index: u64,
}

impl Reply {
    pub fn json<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_slice(&self.body).map_err(undecodable)
    }

    /// Hands over the readable items of a list one by one, so that a long one is never held whole.
    pub fn each<T: DeserializeOwned>(&self, take: impl FnMut(T)) -> Result<(), Error> {
        let mut json = serde_json::Deserializer::from_slice(&self.body);
        json.deserialize_any(Each { take, item: PhantomData }).and_then(|()| json.end()).map_err(undecodable)
    }

    /// Fails if ACLs have hidden a part of the answer. A reader that draws conclusions from what is absent needs this.
    pub fn whole(&self) -> Result<&Self, Error> {
        if self.headers.contains_key("x-consul-results-filtered-by-acls") { Err(Error::Partial) } else { Ok(self) }
    }

    pub fn position(&self) -> Option<Position> {
        let index: u64 = self.headers.get("x-consul-index")?.to_str().ok()?.parse().ok()?;
        // With an index of 0, Consul would not block.
        Some(Position { server: self.server, index: index.max(1) })
    }

    /// The length of the body, in bytes.
    pub fn size(&self) -> usize {
        self.body.len()
    }

    /// Servers send this header from 1.9 on.
    pub(crate) fn default_acl_policy(&self) -> Option<&str> {
        self.headers.get("x-consul-default-acl-policy")?.to_str().ok()
    }
}

/// serde's own text may quote a value, and some answers hold keys.
fn undecodable(error: serde_json::Error) -> Error {
    Error::Decode(format!("{:?} error at byte {}; is this Consul's HTTP API?", error.classify(), error.column()))
}

struct Each<T, F> {
    take: F,
    item: PhantomData<T>,
}

impl<'de, T: DeserializeOwned, F: FnMut(T)> Visitor<'de> for Each<T, F> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("a list")
    }

    /// Consul writes an empty list as null.
    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<(), A::Error> {
        while let Some(item) = items.next_element::<Item<T>>()? {
            if let Item::Readable(item) = item {
                (self.take)(item);
            }
        }
        Ok(())
    }
}

/// The readable items of a JSON list, which Consul may have written as null.
pub fn list<T: serde::de::DeserializeOwned>(reply: &Reply) -> Result<Vec<T>, Error> {
    let mut items = Vec::new();
    reply.each(|item| items.push(item))?;
    Ok(items)
}
