//! A serving certificate that cert-manager, or someone else, keeps in a Secret.

use std::collections::BTreeMap;

use anyhow::{Context, ensure};
use k8s_openapi::ByteString;
use rustls::{
    client::verify_server_name,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
    server::ParsedCertificate,
    sign::CertifiedKey,
};
use time::OffsetDateTime;

pub(crate) struct Provided {
    pub key: CertifiedKey,
    pub expires: OffsetDateTime,
    pub bundle: Option<String>,
}

impl Provided {
    /// Reads the data of a TLS Secret, whose certificate must be for one of `hosts`.
    pub fn read(data: &BTreeMap<String, ByteString>, hosts: &[String]) -> anyhow::Result<Self> {
        let field = |name: &str| data.get(name).map(|bytes| &bytes.0[..]).with_context(|| format!("it has no {name}"));
        let chain = CertificateDer::pem_slice_iter(field("tls.crt")?).collect::<Result<Vec<_>, _>>()?;
        let key = PrivateKeyDer::from_pem_slice(field("tls.key")?).ok().context("tls.key holds no private key")?;
        let leaf = chain.first().context("tls.crt holds no certificate")?;
        let parsed = ParsedCertificate::try_from(leaf)?;
        let (_, x509) = x509_parser::parse_x509_certificate(leaf)?;
        let expires = x509.validity().not_after;
        let mut names = hosts.iter().filter_map(|host| ServerName::try_from(host.as_str()).ok());
        ensure!(
            names.any(|name| verify_server_name(&parsed, &name).is_ok()),
            "tls.crt is not for {}",
            hosts.join(" or ")
        );
        Ok(Self {
            key: CertifiedKey::from_der(chain, key, &aws_lc_rs::default_provider())
                .context("tls.key is not the key of tls.crt")?,
            expires: expires.to_datetime(),
            bundle: field("ca.crt").ok().filter(|pem| !pem.is_empty()).map(|pem| String::from_utf8_lossy(pem).into()),
        })
    }
}
