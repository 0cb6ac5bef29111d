//! The `service-defaults` and `proxy-defaults` entries.

use serde::Deserialize;

/// What the sidecar reads of a `service-defaults` entry or of the `proxy-defaults`.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Defaults {
    #[serde(rename = "MutualTLSMode")]
    mutual_tls_mode: String,
}

impl Defaults {
    /// Whether Consul lets callers without a certificate reach the registered port. The service's own entry goes first.
    pub fn are_permissive(of_service: &Self, of_all_proxies: &Self) -> bool {
        let deciding = if of_service.mutual_tls_mode.is_empty() { of_all_proxies } else { of_service };
        deciding.mutual_tls_mode == "permissive"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_services_own_mode_goes_before_that_of_all_proxies() {
        let mode = |text: &str| Defaults { mutual_tls_mode: text.into() };
        assert!(Defaults::are_permissive(&mode(""), &mode("permissive")));
        assert!(!Defaults::are_permissive(&mode("strict"), &mode("permissive")));
        assert!(!Defaults::are_permissive(&mode(""), &mode("")));
    }
}
