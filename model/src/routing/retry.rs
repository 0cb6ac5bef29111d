//! When a route has a request tried again.

use std::{collections::BTreeSet, time::Duration};

use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use crate::text::{json::or_default, quoting::quoted};

const FIRST_WAIT: Duration = Duration::from_millis(25);
const LONGEST_WAIT: Duration = Duration::from_millis(250);

/// The default never retries.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct RetryPolicy {
    pub retries: u32,
    conditions: Vec<Condition>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Condition {
    ConnectFailure,
    RefusedStream,
    Reset,
    ServerError,
    GatewayError,
    RateLimited,
    Status(u16),
    GrpcStatus(&'static str),
}

/// How one try has ended.
#[derive(Clone, Copy)]
pub enum Outcome<'a> {
    ConnectFailure,
    RefusedStream,
    /// The request may have arrived, but no answer came.
    Reset,
    Answer(StatusCode, &'a HeaderMap),
}

/// The fields of a route's destination that are about retries.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub(super) struct WrittenRetries {
    num_retries: u32,
    retry_on_connect_failure: bool,
    #[serde(deserialize_with = "or_default")]
    retry_on_status_codes: Vec<u16>,
    #[serde(deserialize_with = "or_default")]
    retry_on: Vec<String>,
}

impl RetryPolicy {
    pub(super) fn parse(written: WrittenRetries, unmet: &mut BTreeSet<String>) -> Self {
        let mut conditions: Vec<Condition> = written.retry_on_status_codes.into_iter().map(Condition::Status).collect();
        if written.retry_on_connect_failure {
            conditions.push(Condition::ConnectFailure);
        }
        for name in &written.retry_on {
            match Condition::parse(name) {
                Some(condition) => conditions.push(condition),
                None => {
                    unmet.insert(format!("the unknown retry condition {}, which is left out", quoted(name)));
                }
            }
        }
        let retries = if conditions.is_empty() { 0 } else { written.num_retries.max(1) };
        Self { retries, conditions }
    }

    pub fn covers(&self, outcome: Outcome<'_>) -> bool {
        self.conditions.iter().any(|condition| condition.covers(outcome))
    }
}

/// The wait before a retry is a random part of this. `retries_made` is 0 before the first.
pub fn longest_wait(retries_made: u32) -> Duration {
    FIRST_WAIT.saturating_mul(2u32.saturating_pow(retries_made)).min(LONGEST_WAIT)
}

impl Condition {
    fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "connect-failure" => Self::ConnectFailure,
            "refused-stream" => Self::RefusedStream,
            "reset" => Self::Reset,
            "5xx" => Self::ServerError,
            "gateway-error" => Self::GatewayError,
            "envoy-ratelimited" => Self::RateLimited,
            "retriable-4xx" => Self::Status(409),
            "cancelled" => Self::GrpcStatus("1"),
            "deadline-exceeded" => Self::GrpcStatus("4"),
            "resource-exhausted" => Self::GrpcStatus("8"),
            "internal" => Self::GrpcStatus("13"),
            "unavailable" => Self::GrpcStatus("14"),
            _ => return None,
        })
    }

    fn covers(self, outcome: Outcome<'_>) -> bool {
        let Outcome::Answer(status, headers) = outcome else {
            return match self {
                Self::ConnectFailure => matches!(outcome, Outcome::ConnectFailure),
                Self::RefusedStream => matches!(outcome, Outcome::RefusedStream),
                Self::Reset | Self::ServerError | Self::GatewayError => true,
                Self::RateLimited | Self::Status(_) | Self::GrpcStatus(_) => false,
            };
        };
        match self {
            Self::ServerError => status.is_server_error(),
            Self::GatewayError => (502..=504).contains(&status.as_u16()),
            Self::RateLimited => headers.contains_key("x-envoy-ratelimited"),
            Self::Status(code) => status == code,
            Self::GrpcStatus(code) => headers.get("grpc-status").is_some_and(|value| value == code),
            Self::ConnectFailure | Self::RefusedStream | Self::Reset => false,
        }
    }
}
