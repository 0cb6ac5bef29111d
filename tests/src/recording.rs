//! Replies that a real Consul gave, by which CI holds what its own Consul is too old to do. The `current` suite
//! records them.

use std::{collections::BTreeMap, path::PathBuf};

use base64::{Engine, prelude::BASE64_STANDARD};
use http::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    /// What was asked, for the reader.
    pub request: String,
    pub status: u16,
    /// Consul's own, and gRPC's, whether as headers or as trailers.
    pub headers: BTreeMap<String, String>,
    pub body: Body,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Body {
    Json(Value),
    Text(String),
    Base64(String),
}

impl Recorded {
    pub fn response(&self) -> Response<Vec<u8>> {
        let mut response = Response::builder().status(self.status);
        for (name, value) in &self.headers {
            response = response.header(name, value);
        }
        let body = match &self.body {
            Body::Json(json) => json.to_string().into_bytes(),
            Body::Text(text) => text.clone().into_bytes(),
            Body::Base64(text) => BASE64_STANDARD.decode(text).unwrap(),
        };
        response.body(body).unwrap()
    }
}

/// One server's replies, each under a name.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Recording(pub BTreeMap<String, Recorded>);

impl Recording {
    pub fn file(version: &str) -> PathBuf {
        crate::process::repository().join(format!("tests/recorded/consul-{version}.json"))
    }

    pub fn of(version: &str) -> Self {
        serde_json::from_slice(&std::fs::read(Self::file(version)).expect("a recording of that version")).unwrap()
    }

    #[track_caller]
    pub fn reply(&self, name: &str) -> Response<Vec<u8>> {
        self.0.get(name).unwrap_or_else(|| panic!("no reply {name} was recorded")).response()
    }
}
