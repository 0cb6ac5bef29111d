use http::StatusCode;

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
    pub fn is_passing(&self) -> bool {
        // Consul answers 500 to bad input too, so only the text tells.
        const PASSING: [&str; 9] = [
            "no cluster leader",
            "leadership",
            "not the leader",
            "not ready",
            "raft",
            "connection",
            "timeout",
            "eof",
            "rate limit",
        ];
        match self {
            Self::Transport { .. } => true,
            Self::Login(cause) => cause.is_passing(),
            Self::Status { status, body } if *status == StatusCode::INTERNAL_SERVER_ERROR => {
                let body = body.to_ascii_lowercase();
                PASSING.iter().any(|sign| body.contains(sign))
            }
            Self::Status { status, .. } => matches!(status.as_u16(), 429 | 502..=504),
            Self::Partial | Self::Decode(_) | Self::Local(_) => false,
        }
    }

    pub fn is_refused_login(&self) -> bool {
        matches!(self, Self::Login(cause) if !cause.is_passing())
    }

    pub fn is_forbidden(&self) -> bool {
        matches!(self, Self::Status { status: StatusCode::FORBIDDEN, .. })
    }

    /// An old server lacks some kinds of config entry.
    pub fn is_unknown_kind(&self) -> bool {
        self.says("invalid config entry kind")
    }

    pub(crate) fn says(&self, text: &str) -> bool {
        matches!(self, Self::Status { body, .. } if body.contains(text))
    }

    pub(crate) fn is_unknown_token(&self) -> bool {
        self.says("ACL not found")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rejected_entry_is_told_from_an_outage() {
        let passing = |(status, body): (u16, &str)| {
            Error::Status { status: StatusCode::from_u16(status).unwrap(), body: body.into() }.is_passing()
        };
        let outages = [(500, "No cluster leader"), (500, "rpc error making call: EOF"), (429, ""), (503, "")];
        assert_eq!(outages.map(passing), [true; 4]);
        let rejections =
            [(500, "Port must be set for a Connect proxy"), (400, "unknown field"), (403, "Permission denied")];
        assert_eq!(rejections.map(passing), [false; 3]);
    }
}
