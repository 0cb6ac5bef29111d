//! One CA, and the certificates that it signs.

use anyhow::{Context, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
    PublicKeyData,
};
use rustls::{crypto::aws_lc_rs, sign::CertifiedKey};
use time::{Duration, OffsetDateTime};

/// A CA is replaced when a third of this is left, so a rotation has four months in which to succeed.
pub(crate) const CA_LIFETIME: Duration = Duration::days(365);
/// A replica signs its own certificate and needs nobody for that, so the life can be short.
pub(crate) const LEAF_LIFETIME: Duration = Duration::days(7);
/// A certificate is valid from this long ago, for an API server whose clock is behind ours.
const BACKDATE: Duration = Duration::hours(1);

#[derive(Clone, PartialEq)]
pub(crate) struct Authority {
    pub certificate: String,
    pub key: String,
    pub expires: OffsetDateTime,
}

impl Authority {
    pub fn generate(now: OffsetDateTime) -> anyhow::Result<Self> {
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::default();
        params
            .distinguished_name
            .push(DnType::CommonName, format!("Moorline webhook CA {}", now.unix_timestamp_nanos()));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        params.not_before = now - BACKDATE;
        params.not_after = now + CA_LIFETIME;
        Self::parse(params.self_signed(&key)?.pem(), key.serialize_pem())
    }

    pub fn parse(certificate: String, key: String) -> anyhow::Result<Self> {
        let (_, pem) = x509_parser::pem::parse_x509_pem(certificate.as_bytes()).ok().context("no PEM certificate")?;
        let parsed = pem.parse_x509()?;
        let fits = KeyPair::from_pem(&key)?.subject_public_key_info() == parsed.public_key().raw;
        ensure!(fits && parsed.is_ca(), "not a CA certificate with its key");
        Ok(Self { expires: parsed.validity().not_after.to_datetime(), certificate, key })
    }

    pub fn issue(&self, host_names: &[String], now: OffsetDateTime) -> anyhow::Result<CertifiedKey> {
        let issuer = Issuer::from_ca_cert_pem(&self.certificate, KeyPair::from_pem(&self.key)?)?;
        let key = KeyPair::generate()?;
        let mut params = CertificateParams::new(host_names)?;
        params.distinguished_name.push(DnType::CommonName, "Moorline webhook");
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        params.use_authority_key_identifier_extension = true;
        params.not_before = now - BACKDATE;
        params.not_after = now + LEAF_LIFETIME;
        let chain = vec![params.signed_by(&key, &issuer)?.der().clone()];
        Ok(CertifiedKey::from_der(chain, key.into(), &aws_lc_rs::default_provider())?)
    }
}
