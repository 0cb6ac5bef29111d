//! The replies that a sidecar gives itself. Each says which side has refused, and why.

use bytes::Bytes;
use http::{
    HeaderValue, Response, StatusCode, Uri,
    header::{CONTENT_TYPE, LOCATION},
};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::metrics::{Failure, METRICS, NO_SERVICE, Peer};

pub const ERROR_HEADER: &str = "moorline-error";
/// gRPC has these bytes of its message escaped, beside those that are not ASCII.
const ESCAPED_IN_GRPC: &AsciiSet = &CONTROLS.add(b'%');

#[derive(Debug)]
pub struct Refusal {
    pub reason: Reason,
    detail: String,
}

#[derive(Debug, PartialEq)]
pub enum Reason {
    BadRequest,
    Denied,
    Idle,
    Limit,
    NotFound,
    Redirect(Uri),
    Reset,
    Timeout,
    Unreachable,
    Unsupported,
}

impl Reason {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::BadRequest => "bad-request",
            Self::Denied => "denied",
            Self::Idle => "idle",
            Self::Limit => "limit",
            Self::NotFound => "not-found",
            Self::Redirect(_) => "redirect",
            Self::Reset => "reset",
            Self::Timeout => "timeout",
            Self::Unreachable => "unreachable",
            Self::Unsupported => "unsupported",
        }
    }

    fn status(&self) -> StatusCode {
        match self {
            Self::BadRequest => StatusCode::BAD_REQUEST,
            Self::Denied => StatusCode::FORBIDDEN,
            Self::Idle => StatusCode::REQUEST_TIMEOUT,
            Self::NotFound => StatusCode::NOT_FOUND,
            Self::Redirect(_) => StatusCode::TEMPORARY_REDIRECT,
            Self::Timeout => StatusCode::GATEWAY_TIMEOUT,
            Self::Limit | Self::Reset | Self::Unreachable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Unsupported => StatusCode::NOT_IMPLEMENTED,
        }
    }

    fn grpc_status(&self) -> u16 {
        const PERMISSION_DENIED: u16 = 7;
        const UNIMPLEMENTED: u16 = 12;
        const INTERNAL: u16 = 13;
        const UNAVAILABLE: u16 = 14;
        match self {
            Self::Denied => PERMISSION_DENIED,
            Self::NotFound | Self::Unsupported => UNIMPLEMENTED,
            Self::BadRequest | Self::Redirect(_) => INTERNAL,
            Self::Idle | Self::Limit | Self::Reset | Self::Timeout | Self::Unreachable => UNAVAILABLE,
        }
    }
}

impl Refusal {
    pub fn new(reason: Reason, detail: impl Into<String>) -> Self {
        Self { reason, detail: detail.into() }
    }

    pub fn unreachable(error: &anyhow::Error) -> Self {
        Self::new(Reason::Unreachable, format!("{error:#}"))
    }

    pub fn detail(&self) -> &str {
        &self.detail
    }

    /// Names the caller whose request a gateway has brought.
    pub fn on_behalf_of(self, caller: &str) -> Self {
        Self { detail: format!("it is from {caller}, and {}", self.detail), ..self }
    }

    /// Logs the refusal, and counts it beside the connections that fail for the same cause.
    pub(super) fn report(&self, peer: Peer<'_>) {
        match self.reason {
            Reason::Denied => METRICS.failed(peer, Failure::Denied),
            Reason::Limit => METRICS.failed(peer, Failure::Limit),
            Reason::Unreachable => METRICS.failed(peer, Failure::Unreachable),
            _ => {}
        }
        let reason = self.reason.name();
        match peer {
            Peer::Caller(source) => tracing::warn!(source, reason, "refused a request: {}", self.detail),
            Peer::Upstream(upstream) => tracing::warn!(upstream, reason, "a request failed: {}", self.detail),
        }
    }

    pub(super) fn reply(&self, peer: Peer<'_>, is_grpc: bool) -> Response<Bytes> {
        let detail = &self.detail;
        let text = match peer {
            Peer::Caller(NO_SERVICE) => format!("the callee's sidecar refused this request: {detail}"),
            Peer::Upstream(NO_SERVICE) => format!("the caller's sidecar gave up this request: {detail}"),
            Peer::Caller(source) => format!("the callee's sidecar refused this request of {source}: {detail}"),
            Peer::Upstream(upstream) => format!("the caller's sidecar gave up this request to {upstream}: {detail}"),
        };
        let mut headers = vec![(ERROR_HEADER, format!("{} {}", peer.direction(), self.reason.name()))];
        let mut response = Response::new(Bytes::new());
        if is_grpc {
            headers.push((CONTENT_TYPE.as_str(), "application/grpc".into()));
            headers.push(("grpc-status", self.reason.grpc_status().to_string()));
            headers.push(("grpc-message", utf8_percent_encode(&text, ESCAPED_IN_GRPC).to_string()));
        } else {
            headers.push((CONTENT_TYPE.as_str(), "text/plain; charset=utf-8".into()));
            if let Reason::Redirect(uri) = &self.reason {
                headers.push((LOCATION.as_str(), uri.path_and_query().map(ToString::to_string).unwrap_or_default()));
            }
            *response.status_mut() = self.reason.status();
            *response.body_mut() = format!("{text}\n").into();
        }
        for (name, value) in headers {
            if let Ok(value) = HeaderValue::try_from(value) {
                response.headers_mut().insert(name, value);
            }
        }
        response
    }
}
