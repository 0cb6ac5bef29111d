//! Builds a request's path and query, so that users' text stays text in both.

use bytes::Bytes;
use http::Method;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::Serialize;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_').remove(b'.');

/// A request to the HTTP API. Whatever text goes into its path or query stays text.
#[derive(Clone, Debug)]
pub struct Request {
    pub(crate) method: Method,
    path: String,
    query: Vec<(&'static str, String)>,
    pub(crate) body: Bytes,
    /// Whether Consul answers it from a stream when it blocks.
    pub(crate) is_streamed: bool,
}

impl Request {
    pub fn new(method: Method, path: &'static str) -> Self {
        Self { method, path: format!("/v1/{path}"), query: Vec::new(), body: Bytes::new(), is_streamed: false }
    }

    pub fn get(path: &'static str) -> Self {
        Self::new(Method::GET, path)
    }

    pub fn put(path: &'static str, body: &impl Serialize) -> Self {
        // Writing to memory cannot fail. If it did, Consul would refuse the empty body.
        Self { body: serde_json::to_vec(body).unwrap_or_default().into(), ..Self::new(Method::PUT, path) }
    }

    pub fn post(path: &'static str, body: &impl Serialize) -> Self {
        Self { method: Method::POST, ..Self::put(path, body) }
    }

    #[must_use]
    pub(crate) fn streamed(self) -> Self {
        Self { is_streamed: true, ..self }
    }

    /// Lets any server answer, also while there is no leader. The answer may then be out of date.
    #[must_use]
    pub fn stale(self) -> Self {
        self.query("stale", "true")
    }

    #[must_use]
    pub fn segment(mut self, text: &str) -> Self {
        self.path = format!("{}/{}", self.path, utf8_percent_encode(text, ESCAPED));
        self
    }

    /// Adds a parameter, unless `text` is empty.
    #[must_use]
    pub fn query(mut self, key: &'static str, text: impl Into<String>) -> Self {
        let text = text.into();
        if !text.is_empty() {
            self.query.push((key, text));
        }
        self
    }

    pub(crate) fn target(&self) -> String {
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(&self.query).finish();
        if query.is_empty() { self.path.clone() } else { format!("{}?{query}", self.path) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_cannot_leave_its_segment_or_parameter() {
        let request = Request::get("health/connect").segment("a/../b?x").query("dc", "w&token=1").query("ns", "");
        assert_eq!(request.target(), "/v1/health/connect/a%2F..%2Fb%3Fx?dc=w%26token%3D1");
    }
}
