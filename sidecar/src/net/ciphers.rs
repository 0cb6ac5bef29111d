//! The key exchanges and cipher suites that the sidecar offers.

use rustls::{
    SupportedCipherSuite,
    crypto::{CryptoProvider, aws_lc_rs},
};

/// As Envoy chooses: X25519 or P-256, and AES-128-GCM first.
pub fn provider() -> CryptoProvider {
    let mut provider = aws_lc_rs::default_provider();
    // A rustls server insists on the strongest group that both ends have, at the price of a second round trip.
    provider.kx_groups = vec![aws_lc_rs::kx_group::X25519, aws_lc_rs::kx_group::SECP256R1];
    let first = fastest_aes_128_gcm();
    provider.cipher_suites.retain(|suite| suite.suite() != first.suite());
    provider.cipher_suites.insert(0, first);
    provider
}

/// AWS-LC uses vector AES only together with AVX-512. ring uses it without, as on AMD's Zen 3.
fn fastest_aes_128_gcm() -> SupportedCipherSuite {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("vaes") && !is_x86_feature_detected!("avx512f") {
        return rustls::crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256;
    }
    aws_lc_rs::cipher_suite::TLS13_AES_128_GCM_SHA256
}
