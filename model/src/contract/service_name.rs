//! Names of Consul services.

use std::{fmt, ops::Deref};

use serde::{Deserialize, Serialize};

/// The service under which the controller tells connect-init why a pod may not start.
pub const BLOCKED_SERVICE: &str = "moorline-blocked";
/// The stem of the services that hold the address index.
pub const ADDRESS_INDEX_SERVICE: &str = "moorline-addresses";
/// The name in the certificate of the discovery stream's server. No login can yield a token for a name with a colon,
/// because Consul refuses it as a service identity, and no pod can claim one.
pub const DISCOVERY_SERVICE: &str = "moorline:discovery";
pub const PROXY_SUFFIX: &str = "-sidecar-proxy";
/// No longer name could be looked up in DNS.
const MAX_LENGTH: usize = 255;

/// Consul accepts any text as a name, but a name ends up in SPIFFE paths, SNI and ACL rules.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct ServiceName(String);

impl ServiceName {
    /// Reads a name that a pod calls. The error says what was expected.
    pub fn parse(text: &str) -> Result<Self, String> {
        let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.');
        let starts_well = text.starts_with(|c: char| c.is_ascii_alphanumeric());
        if starts_well && text.len() <= MAX_LENGTH && text.chars().all(allowed) {
            return Ok(Self(text.into()));
        }
        Err(format!("a service name: a letter or digit, then letters, digits, '-', '_' or '.', {MAX_LENGTH} at most"))
    }

    /// Reads a name that a pod is to hold, which must not be a reserved one.
    pub fn claim(text: &str) -> Result<Self, String> {
        // Consul looks names up without regard to case.
        let lower = text.to_ascii_lowercase();
        if lower == "consul"
            || lower == BLOCKED_SERVICE
            || lower.contains(ADDRESS_INDEX_SERVICE)
            || lower.ends_with(PROXY_SUFFIX)
        {
            return Err(format!(
                "a name that is not reserved (consul, {BLOCKED_SERVICE}, *{ADDRESS_INDEX_SERVICE}*, *{PROXY_SUFFIX})"
            ));
        }
        Self::parse(text)
    }
}

impl TryFrom<String> for ServiceName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text).map_err(|expected| format!("{text:?} is not {expected}"))
    }
}

impl Deref for ServiceName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for ServiceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}
