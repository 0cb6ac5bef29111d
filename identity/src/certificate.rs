//! Reads what Moorline needs from a certificate.

use std::time::{Duration, SystemTime};

use anyhow::Context;
use moorline_model::consul::spiffe::SpiffeId;
use rustls::pki_types::CertificateDer;
use x509_parser::{certificate::X509Certificate, extensions::GeneralName, time::ASN1Time};

pub struct Facts {
    pub id: SpiffeId,
    pub subject: String,
    pub not_before: SystemTime,
    pub not_after: SystemTime,
}

impl Facts {
    pub fn of(chain: &[CertificateDer<'_>]) -> anyhow::Result<Self> {
        let (_, leaf) = x509_parser::parse_x509_certificate(chain.first().context("no certificate")?)?;
        let uri = only_uri(&leaf)?;
        let id = SpiffeId::parse(uri).with_context(|| format!("{uri:?} is not the identity of a Consul service"))?;
        Ok(Self {
            id,
            subject: leaf.subject().to_string(),
            not_before: time(leaf.validity().not_before),
            not_after: time(leaf.validity().not_after),
        })
    }

    /// The moment at which `share` of its life is over.
    pub fn aged(&self, share: f64) -> SystemTime {
        self.not_before + self.not_after.duration_since(self.not_before).unwrap_or_default().mul_f64(share)
    }
}

/// The identity in a certificate that is valid now, which may be a gateway's or a CA's.
pub fn uri_of(certificate: &CertificateDer<'_>) -> anyhow::Result<String> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate)?;
    let uri = only_uri(&parsed)?;
    anyhow::ensure!(SystemTime::now() <= time(parsed.validity().not_after), "the certificate of {uri} has expired");
    Ok(uri.into())
}

pub fn is_unexpired(certificate: &CertificateDer<'_>) -> bool {
    x509_parser::parse_x509_certificate(certificate)
        .is_ok_and(|(_, parsed)| SystemTime::now() <= time(parsed.validity().not_after))
}

fn only_uri<'a>(certificate: &X509Certificate<'a>) -> anyhow::Result<&'a str> {
    let mut uris = Vec::new();
    if let Some(extension) = certificate.subject_alternative_name()? {
        for name in &extension.value.general_names {
            if let GeneralName::URI(uri) = name {
                uris.push(*uri);
            }
        }
    }
    let [uri] = uris[..] else { anyhow::bail!("the certificate must have exactly one URI") };
    Ok(uri)
}

fn time(time: ASN1Time) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(time.timestamp().try_into().unwrap_or(0))
}
