//! The CAs in the Secret, and the steps of a rotation: publish the next CA, sign with it, retire the old one.

use std::collections::BTreeMap;

use k8s_openapi::ByteString;
use time::{Duration, OffsetDateTime};

use crate::authority::{Authority, CA_LIFETIME};

/// Every API server has loaded a new `caBundle` within this time.
const SETTLE: Duration = Duration::seconds(10);
/// Every replica serves a certificate from the new CA within this time, even one whose watch has stalled.
const OVERLAP: Duration = Duration::hours(1);

pub(crate) type Data = BTreeMap<String, ByteString>;

/// The keys of the Secret are a stored format.
#[derive(Clone, PartialEq)]
pub(crate) struct Authorities {
    pub signing: Authority,
    next: Option<Authority>,
    previous: Option<String>,
}

/// What a replica knows besides the Secret. Times are its own, so clocks need not agree.
#[derive(Clone, Copy)]
pub(crate) struct Situation {
    pub now: OffsetDateTime,
    /// How long every webhook has had the present bundle.
    pub published_for: Duration,
    pub rotation_asked: bool,
}

impl Authorities {
    pub fn first(now: OffsetDateTime) -> anyhow::Result<Self> {
        Ok(Self { signing: Authority::generate(now)?, next: None, previous: None })
    }

    pub fn from_data(data: &Data) -> Option<Self> {
        let text = |key: &str| String::from_utf8(data.get(key)?.0.clone()).ok();
        let authority = |stem| Authority::parse(text(&format!("{stem}.crt"))?, text(&format!("{stem}.key"))?).ok();
        Some(Self { signing: authority("ca")?, next: authority("next"), previous: text("previous.crt") })
    }

    pub fn to_data(&self) -> Data {
        let mut data = Data::new();
        let mut put = |key: &str, pem: &str| data.insert(key.into(), ByteString(pem.into()));
        put("ca.crt", &self.signing.certificate);
        put("ca.key", &self.signing.key);
        if let Some(next) = &self.next {
            put("next.crt", &next.certificate);
            put("next.key", &next.key);
        }
        if let Some(previous) = &self.previous {
            put("previous.crt", previous);
        }
        data
    }

    /// The `caBundle`. The oldest CA comes first, so that moving on to the next one leaves it unchanged.
    pub fn bundle(&self) -> String {
        let mut bundle = self.previous.clone().unwrap_or_default();
        bundle += &self.signing.certificate;
        if let Some(next) = &self.next {
            bundle += &next.certificate;
        }
        bundle
    }

    /// The next step, if one is due.
    pub fn advance(&self, situation: Situation) -> anyhow::Result<Option<Self>> {
        let Situation { now, published_for, rotation_asked } = situation;
        let signing = self.signing.clone();
        Ok(match &self.next {
            Some(next) if published_for >= SETTLE || signing.expires <= now => {
                Some(Self { signing: next.clone(), next: None, previous: Some(signing.certificate) })
            }
            Some(_) => None,
            None if rotation_asked || signing.expires - now < CA_LIFETIME / 3 => {
                Some(Self { next: Some(Authority::generate(now)?), ..self.clone() })
            }
            None if self.previous.is_some() && published_for >= OVERLAP => {
                Some(Self { signing, next: None, previous: None })
            }
            None => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ca_signs_only_after_it_was_published_and_stays_trusted_after_it_signed() {
        let start = OffsetDateTime::now_utc();
        let step = |from: &Authorities, days, published_for| {
            let situation = Situation { now: start + Duration::days(days), published_for, rotation_asked: false };
            from.advance(situation).unwrap().map(|next| Authorities::from_data(&next.to_data()).unwrap())
        };
        let first = Authorities::first(start).unwrap();
        assert!(step(&first, 200, OVERLAP).is_none());

        let both = step(&first, 250, OVERLAP).unwrap();
        assert!(both.signing == first.signing && both.bundle().matches("BEGIN").count() == 2);
        assert!(step(&both, 250, SETTLE / 2).is_none());

        let switched = step(&both, 250, SETTLE).unwrap();
        assert!(switched.signing != first.signing && switched.bundle() == both.bundle());
        assert!(step(&switched, 250, SETTLE).is_none());

        assert_eq!(step(&switched, 250, OVERLAP).unwrap().bundle(), switched.signing.certificate);
    }

    #[test]
    fn the_first_releases_secret_is_read_whole_and_still_signs() {
        let frozen = include_str!("../../tests/released/0ab53bc/kubernetes/ca-secret.json");
        let data = serde_json::from_str::<k8s_openapi::api::core::v1::Secret>(frozen).unwrap().data.unwrap();
        let authorities = Authorities::from_data(&data).unwrap();
        assert_eq!(authorities.to_data(), data);
        assert_eq!(authorities.bundle().matches("BEGIN CERTIFICATE").count(), 3);
        authorities.signing.issue(&["moorline.moorline.svc".into()], OffsetDateTime::now_utc()).unwrap();
    }

    #[test]
    fn a_key_that_does_not_fit_is_no_ca() {
        let new = || Authorities::first(OffsetDateTime::now_utc()).unwrap().to_data();
        let mut data = new();
        data.insert("ca.key".into(), new()["ca.key"].clone());
        assert!(Authorities::from_data(&data).is_none());
    }
}
