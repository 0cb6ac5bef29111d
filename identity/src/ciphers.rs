//! The key exchanges and cipher suites that the sidecar offers.

use std::sync::Arc;

use moorline_model::routing::mesh_entry::TlsLimits;
use rustls::{
    SupportedCipherSuite, SupportedProtocolVersion,
    crypto::{CryptoProvider, aws_lc_rs},
};

/// Offers what Envoy does: X25519 or P-256, and AES-128-GCM first.
pub fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    // A rustls server insists on the strongest group that both ends have, at the price of a second round trip.
    provider.kx_groups = vec![aws_lc_rs::kx_group::X25519, aws_lc_rs::kx_group::SECP256R1];
    let first = aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256;
    provider.cipher_suites.retain(|suite| suite.suite() != first.suite());
    provider.cipher_suites.insert(0, first);
    provider
}

/// Offers only what `limits` allow. Gives `None` if that is nothing.
pub(crate) fn within(limits: &TlsLimits) -> Option<Arc<CryptoProvider>> {
    if !limits.can_be_met() {
        return None;
    }
    let mut provider = provider();
    provider.cipher_suites.retain(|suite| match suite {
        SupportedCipherSuite::Tls13(_) => limits.allows_tls_13(),
        SupportedCipherSuite::Tls12(_) => limits.allows_tls_12_suite(suite.suite().as_str().unwrap_or_default()),
    });
    Some(provider.into())
}

/// The versions of TLS for which `provider` has a suite.
pub(crate) fn versions_of(provider: &CryptoProvider) -> Vec<&'static SupportedProtocolVersion> {
    let has_a_suite = |version| provider.cipher_suites.iter().any(|suite| suite.version() == version);
    rustls::ALL_VERSIONS.iter().copied().filter(|version| has_a_suite(*version)).collect()
}
