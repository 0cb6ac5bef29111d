//! How a request to Consul can fail, and what each failure means to a caller.

use http::StatusCode;
use moorline_model::checks::mismatch;

/// How Consul, its Raft library and Go's network code say that a server is away, busy or without a leader.
/// Consul answers 500 to bad input too, so only this text tells the two apart.
const OUTAGE_PHRASES: [&str; 27] = [
    "No cluster leader",
    "No known Consul servers",
    "No path to datacenter",
    "Remote DC has no server currently reachable",
    "Not ready to serve consistent reads",
    "Raft leader not found",
    "node is not the leader",
    "leadership lost",
    "leadership transfer in progress",
    "raft is already shutdown",
    "snapshot restored while committing log",
    "timed out enqueuing operation",
    "rate limit exceeded",
    "Rate limit reached",
    "CA is uninitialized",
    "rpc error getting client",
    "rpc error: shutdown",
    "lead thread didn't get connection",
    "connection refused",
    "connection reset by peer",
    "connection is shut down",
    "broken pipe",
    "session shutdown",
    "stream closed",
    "i/o timeout",
    "i/o deadline reached",
    "context deadline exceeded",
];

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{server}: {cause}")]
    Transport { server: String, cause: String },
    #[error("Consul answered {}: {body}", status.as_u16())]
    Status { status: StatusCode, body: String },
    #[error("the login failed: {0}")]
    Login(Box<Error>),
    #[error("Consul hid part of its answer; the token needs read on every node and service")]
    Partial,
    #[error("cannot understand Consul's answer: {0}")]
    Decode(String),
    #[error("{0}")]
    Local(String),
}

impl Error {
    /// Whether the same request may succeed later, or on another server, with nothing changed.
    pub fn is_transient(&self) -> bool {
        match self {
            Self::Transport { .. } => true,
            Self::Login(cause) => cause.is_transient(),
            Self::Status { status: StatusCode::INTERNAL_SERVER_ERROR, body } => {
                let lost_its_connection = body == "EOF" || body.ends_with(": EOF") || body.ends_with("unexpected EOF");
                lost_its_connection || OUTAGE_PHRASES.iter().any(|phrase| self.says(phrase))
            }
            Self::Status { status, .. } => matches!(status.as_u16(), 429 | 502..=504),
            Self::Partial | Self::Decode(_) | Self::Local(_) => false,
        }
    }

    pub fn is_refused_login(&self) -> bool {
        matches!(self, Self::Login(cause) if !cause.is_transient())
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Status { status: StatusCode::FORBIDDEN, .. })
    }

    pub fn needs_mesh_write(&self) -> bool {
        self.is_forbidden() && self.says(mismatch::MESH_WRITE)
    }

    /// Whether the servers have ACLs switched off, so that there is nothing to log in to.
    pub(crate) fn is_without_acls(&self) -> bool {
        match self {
            Self::Login(cause) => cause.is_without_acls(),
            _ => self.says("ACL support disabled"),
        }
    }

    /// Whether nothing on the gRPC port signs certificates, as opposed to a server that would not sign this one.
    pub fn is_without_grpc(&self) -> bool {
        matches!(self, Self::Transport { .. } | Self::Status { status: StatusCode::NOT_IMPLEMENTED, .. })
    }

    /// The field of a registration that the agent does not know.
    pub(crate) fn unknown_field(&self) -> Option<&str> {
        let Self::Status { status: StatusCode::BAD_REQUEST, body } = self else { return None };
        let (_, rest) = body.split_once("unknown field \"")?;
        rest.split('"').next()
    }

    /// An old server lacks some kinds of config entry.
    pub fn is_unknown_kind(&self) -> bool {
        self.says("invalid config entry kind")
    }

    /// Old servers answer 400 or 500 for an entry that is not there, so only this text tells.
    pub fn is_absent_config_entry(&self) -> bool {
        self.is_unknown_kind() || self.says("Config entry not found")
    }

    /// Whether Consul's own words have `phrase` in them. What it quotes is a user's name, and does not count.
    pub(crate) fn says(&self, phrase: &str) -> bool {
        let Self::Status { body, .. } = self else { return false };
        let mut outside_quotes = body.split('"').step_by(2);
        outside_quotes.any(|words| words.contains(phrase))
    }

    /// Whether the connection was lost, or a proxy on the way gave up on it.
    pub(crate) fn is_cut_connection(&self) -> bool {
        match self {
            Self::Transport { .. } => true,
            Self::Status { status, .. } => matches!(*status, StatusCode::BAD_GATEWAY | StatusCode::GATEWAY_TIMEOUT),
            _ => false,
        }
    }

    pub(crate) fn is_not_found(&self) -> bool {
        matches!(self, Self::Status { status: StatusCode::NOT_FOUND, .. })
    }

    pub fn is_unknown_token(&self) -> bool {
        self.says("ACL not found")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn answer(status: u16, body: &str) -> Error {
        Error::Status { status: StatusCode::from_u16(status).unwrap(), body: body.into() }
    }

    #[test]
    fn an_outage_is_worth_another_try() {
        for (status, body) in [
            (500, "No cluster leader"),
            (500, "No known Consul servers"),
            (500, "rpc error making call: No path to datacenter"),
            (500, "Remote DC has no server currently reachable"),
            (500, "rpc error making call: EOF"),
            (500, "raft apply failed: leadership lost while committing log"),
            (429, ""),
            (503, ""),
        ] {
            assert!(answer(status, body).is_transient(), "{status} {body}");
        }
    }

    #[test]
    fn a_rejection_is_no_outage_whatever_name_it_has_in_it() {
        for (status, body) in [
            (500, "Port must be set for a Connect proxy"),
            (500, "Unknown service ID 'drafts-thereof' for check ID 'timeout'"),
            (500, "raft apply failed: failed inserting node: Node name connection is reserved"),
            (500, r#"Couldn't load metadata pair ("No cluster leader", "x")"#),
            (400, "unknown field"),
            (403, "Permission denied"),
        ] {
            assert!(!answer(status, body).is_transient(), "{status} {body}");
        }
    }

    #[test]
    fn a_quoted_name_cannot_pass_for_a_lost_token() {
        assert!(answer(403, "rpc error making call: ACL not found").is_unknown_token());
        assert!(!answer(403, r#"Permission denied: lacks 'service:read' on "ACL not found""#).is_unknown_token());
    }
}
