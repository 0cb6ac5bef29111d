//! The key exchanges and cipher suites that the sidecar offers.

use rustls::crypto::{CryptoProvider, aws_lc_rs};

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
