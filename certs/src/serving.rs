//! The certificate that the webhook presents, replaced under running connections.

use std::sync::{Arc, PoisonError, RwLock};

use rustls::{
    ServerConfig,
    crypto::aws_lc_rs,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use time::OffsetDateTime;

use crate::{
    authority::{Authority, LEAF_LIFETIME},
    provided::Provided,
};

#[derive(Debug, Default)]
pub struct Serving(RwLock<Option<Issued>>);

#[derive(Clone, Debug)]
struct Issued {
    key: Arc<CertifiedKey>,
    issuer: String,
    at: OffsetDateTime,
    expires: OffsetDateTime,
}

impl Serving {
    pub fn tls_config(self: &Arc<Self>) -> Result<ServerConfig, rustls::Error> {
        let builder = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into());
        Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(self.clone()))
    }

    fn issued(&self) -> Option<Issued> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// When the certificate expires, in Unix time. This is `None` until there is one.
    pub fn expires(&self) -> Option<i64> {
        self.issued().map(|issued| issued.expires.unix_timestamp())
    }

    pub(crate) fn adopt(&self, Provided { key, expires, .. }: Provided) {
        if self.issued().is_none_or(|old| old.key.cert != key.cert) {
            self.serve(Issued { key: key.into(), issuer: String::new(), at: OffsetDateTime::now_utc(), expires });
        }
    }

    fn serve(&self, issued: Issued) {
        tracing::info!(expires = %issued.expires, "serving a new certificate");
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = Some(issued);
    }

    /// Signs a new certificate if the CA has changed, or a third of the old one's life is left. It goes by the wall clock,
    /// so a renewal that fell into a pause of the process is made up for.
    pub(crate) fn renew(
        &self,
        authority: &Authority,
        host_names: &[String],
        now: OffsetDateTime,
    ) -> anyhow::Result<()> {
        let is_good =
            |issued: Issued| issued.issuer == authority.certificate && now - issued.at < LEAF_LIFETIME * 2 / 3;
        if !self.issued().is_some_and(is_good) {
            let key = Arc::new(authority.issue(host_names, now)?);
            let issuer = authority.certificate.clone();
            let expires = authority.expires.min(now + LEAF_LIFETIME);
            self.serve(Issued { key, issuer, at: now, expires });
        }
        Ok(())
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner).as_ref().map(|issued| issued.key.clone())
    }
}

#[cfg(test)]
mod tests {
    use time::Duration;

    use super::*;

    #[test]
    fn the_certificate_is_replaced_with_a_third_of_its_life_left() {
        let serving = Serving::default();
        let start = OffsetDateTime::now_utc();
        let authority = Authority::generate(start).unwrap();
        let on_day = |day| {
            serving.renew(&authority, &["webhook.test".into()], start + Duration::days(day)).unwrap();
            serving.issued().unwrap().key.cert.clone()
        };
        let first = on_day(0);
        assert_eq!(on_day(4), first);
        assert_ne!(on_day(5), first);
    }

    #[test]
    fn asked_every_minute_for_a_month_it_signs_seven_certificates_and_none_nears_its_end() {
        let serving = Serving::default();
        let start = OffsetDateTime::now_utc();
        let authority = Authority::generate(start).unwrap();
        let mut signed_at = std::collections::BTreeSet::new();
        for minute in 0..30 * 24 * 60 {
            let now = start + Duration::minutes(minute);
            serving.renew(&authority, &["webhook.test".into()], now).unwrap();
            let issued = serving.issued().unwrap();
            assert!(issued.expires - now > Duration::days(2));
            signed_at.insert(issued.at);
        }
        assert_eq!(signed_at.len(), 7);
    }
}
