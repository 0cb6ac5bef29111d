//! The `mesh` entry, which guards every sidecar beside its intentions.

use serde::Deserialize;

use super::path::Normalization;
use crate::text::json::or_default;

/// The suites of TLS 1.2 that the sidecar has for its own kind of key.
const TLS_12_SUITES: [&str; 3] = [
    "TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256",
    "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384",
    "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
];

/// The default is what holds where Consul has no such entry. The aliases are the names in consul-k8s's resource.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct MeshEntry {
    #[serde(rename = "TransparentProxy", alias = "transparentProxy", deserialize_with = "or_default")]
    transparent_proxy: TransparentProxy,
    #[serde(rename = "AllowEnablingPermissiveMutualTLS", alias = "allowEnablingPermissiveMutualTLS")]
    pub allows_permissive: bool,
    #[serde(rename = "TLS", alias = "tls", deserialize_with = "or_default")]
    pub tls: MeshTls,
    #[serde(rename = "HTTP", alias = "http", deserialize_with = "or_default")]
    pub http: MeshHttp,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct MeshHttp {
    #[serde(rename = "SanitizeXForwardedClientCert", alias = "sanitizeXForwardedClientCert")]
    pub sanitizes_client_certificate: bool,
    #[serde(rename = "Incoming", alias = "incoming", deserialize_with = "or_default")]
    pub incoming: IncomingHttp,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct IncomingHttp {
    #[serde(rename = "RequestNormalization", alias = "requestNormalization", deserialize_with = "or_default")]
    pub normalization: Normalization,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
struct TransparentProxy {
    #[serde(rename = "MeshDestinationsOnly", alias = "meshDestinationsOnly")]
    mesh_destinations_only: bool,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct MeshTls {
    #[serde(rename = "Incoming", alias = "incoming", deserialize_with = "or_default")]
    pub incoming: TlsLimits,
    #[serde(rename = "Outgoing", alias = "outgoing", deserialize_with = "or_default")]
    pub outgoing: TlsLimits,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct TlsLimits {
    #[serde(rename = "TLSMinVersion", alias = "tlsMinVersion")]
    min_version: TlsVersion,
    #[serde(rename = "TLSMaxVersion", alias = "tlsMaxVersion")]
    max_version: TlsVersion,
    /// These limit only TLS 1.2, and an empty list does not.
    #[serde(rename = "CipherSuites", alias = "cipherSuites", deserialize_with = "or_default")]
    cipher_suites: Vec<String>,
}

/// The versions are in rising order.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, PartialOrd)]
enum TlsVersion {
    #[default]
    #[serde(rename = "TLS_AUTO", alias = "")]
    Auto,
    #[serde(rename = "TLSv1_0", alias = "TLSv1_1")]
    Older,
    #[serde(rename = "TLSv1_2")]
    Tls12,
    #[serde(rename = "TLSv1_3")]
    Tls13,
    #[serde(other)]
    Newer,
}

impl MeshEntry {
    /// The stricter of this entry and the pod's own setting wins.
    pub fn allows_calls_outside(&self, pod_calls_only_the_mesh: bool) -> bool {
        !self.transparent_proxy.mesh_destinations_only && !pod_calls_only_the_mesh
    }
}

impl TlsLimits {
    fn allows(&self, version: TlsVersion) -> bool {
        self.min_version <= version && (self.max_version == TlsVersion::Auto || version <= self.max_version)
    }

    pub fn allows_tls_13(&self) -> bool {
        self.allows(TlsVersion::Tls13)
    }

    /// `name` is the suite's name at IANA, as in Consul.
    pub fn allows_tls_12_suite(&self, name: &str) -> bool {
        let is_listed = self.cipher_suites.is_empty() || self.cipher_suites.iter().any(|listed| listed == name);
        self.allows(TlsVersion::Tls12) && is_listed
    }

    /// Whether the sidecar has any version and suite within these limits.
    pub fn can_be_met(&self) -> bool {
        self.allows_tls_13() || TLS_12_SUITES.iter().any(|name| self.allows_tls_12_suite(name))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn limits(limits: Value) -> TlsLimits {
        serde_json::from_value(limits).unwrap()
    }

    #[test]
    fn a_minimum_of_tls_13_leaves_no_suite_of_tls_12() {
        let limits = limits(json!({"TLSMinVersion": "TLSv1_3"}));
        assert!(limits.allows_tls_13() && !limits.allows_tls_12_suite(TLS_12_SUITES[0]));
    }

    #[test]
    fn limits_that_leave_only_old_versions_old_suites_or_an_unknown_version_cannot_be_met() {
        let only_cbc = ["TLS_ECDHE_ECDSA_WITH_AES_128_CBC_SHA"];
        assert!(limits(json!({"TLSMinVersion": "TLSv1_0", "CipherSuites": only_cbc})).can_be_met());
        assert!(!limits(json!({"TLSMaxVersion": "TLSv1_2", "CipherSuites": only_cbc})).can_be_met());
        assert!(!limits(json!({"TLSMaxVersion": "TLSv1_1"})).can_be_met());
        assert!(!limits(json!({"TLSMinVersion": "TLSv1_4"})).can_be_met());
    }
}
