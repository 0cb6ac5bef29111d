//! The two ways to get a leaf certificate, and to renew it.

use std::time::{Duration, SystemTime};

use moorline_consul::{
    Client, Error, Request,
    catalog::{self, Node},
    connect::{Leaf, Roots},
};
use moorline_model::{consul::spiffe::SpiffeId, contract::service_name::DISCOVERY_SERVICE};
use rcgen::{CertificateParams, DistinguishedName, KeyPair, PKCS_ECDSA_P256_SHA256, SanType};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::{sync::watch, time::sleep};

use crate::certificate::Facts;

/// Consul signs about 50 certificates a second, so after a rotation the proxies spread out over this long.
const ROTATION_SPREAD: Duration = Duration::from_secs(30);

/// When the old root is gone at once, calls fail until the renewal, so this only keeps the loop from spinning.
const FORCED_ROTATION_PAUSE: Duration = Duration::from_millis(100);
/// A sidecar renews at a random point in this part of its certificate's life, so that pods which started together do not
/// all ask together.
const RENEW_FROM: f64 = 0.6;
const RENEW_BY: f64 = 0.8;
/// Consul renews a certificate that it keeps by 90 % of its life, so past this share its query has gone quiet.
const OVERDUE_FROM: f64 = 0.92;
/// A timer stands still while a machine is suspended, so the wall clock is looked at this often.
const CLOCK_CHECK: Duration = Duration::from_secs(60);
/// This keeps a certificate that is due on arrival from making a loop spin.
const SHORTEST_PAUSE: Duration = Duration::from_secs(1);

/// Keeps one service's certificate current.
pub struct Renewal {
    pub consul: Client,
    pub service: String,
    /// Certificates expire by the wall clock. Tests put one here that follows Tokio's paused clock.
    pub wall_clock: fn() -> SystemTime,
    pub sender: watch::Sender<Option<Leaf>>,
}

struct Signed {
    leaf: Leaf,
    renew_at: SystemTime,
}

fn facts(leaf: &Leaf) -> anyhow::Result<Facts> {
    Facts::of(&CertificateDer::pem_slice_iter(leaf.chain_pem.as_bytes()).collect::<Result<Vec<_>, _>>()?)
}

impl Renewal {
    /// This is for old servers, which make the key themselves, and renew the certificate under a blocking query.
    pub async fn fetch_from_server(self) {
        loop {
            let mut watch = self.consul.watch(Leaf::request(&self.service));
            watch.set_wait(CLOCK_CHECK);
            loop {
                let leaf = watch.next_good("this service's certificate", |reply| reply.json::<Leaf>()).await;
                let is_overdue = facts(&leaf).is_ok_and(|facts| facts.aged(OVERDUE_FROM) <= (self.wall_clock)());
                if self.sender.borrow().as_ref() != Some(&leaf) {
                    self.sender.send_replace(Some(leaf));
                }
                // A blocking query can go quiet for good, so near the end of the certificate's life we ask afresh.
                if is_overdue {
                    break;
                }
            }
            sleep(SHORTEST_PAUSE).await;
        }
    }

    /// Makes a new key for each certificate. No key ever leaves this process.
    pub async fn sign_own_keys(self, mut roots: watch::Receiver<Roots>) {
        let mut retry = self.consul.retry();
        let mut reported_cause = None;
        loop {
            let signed_under = roots.borrow_and_update().clone();
            let Signed { leaf, renew_at } = match sign(&self.consul, &self.service, &signed_under.trust_domain).await {
                Ok(signed) => signed,
                Err(error) => {
                    let error = error.downcast().unwrap_or_else(|other| Error::Local(format!("{other:#}")));
                    let cause = self.explain(&error).await;
                    if reported_cause.as_ref() != Some(&cause) {
                        tracing::warn!(cause, "Consul did not sign this service's certificate over gRPC; retrying");
                        reported_cause = Some(cause);
                    }
                    retry.after(&error).await;
                    continue;
                }
            };
            tracing::info!("Consul has signed this sidecar's own key");
            retry.note_success();
            reported_cause = None;
            self.sender.send_replace(Some(leaf));

            tokio::select! {
                () = self.until(renew_at) => {}
                () = after_rotation(&mut roots, &signed_under) => {}
            }
        }
    }

    async fn explain(&self, error: &Error) -> String {
        // A replica reports a wrong port once, in its own check of Consul.
        if error.is_without_grpc()
            && self.service != DISCOVERY_SERVICE
            && let Ok(servers) = self.consul.servers().await
        {
            return self.consul.no_grpc(&servers, error).one_line();
        }
        error.to_string()
    }

    /// Waits until `moment`, but at least for the shortest pause.
    async fn until(&self, moment: SystemTime) {
        sleep(SHORTEST_PAUSE).await;
        while let Ok(left) = moment.duration_since((self.wall_clock)())
            && !left.is_zero()
        {
            sleep(left.min(CLOCK_CHECK)).await;
        }
    }
}

/// Returns when it is this sidecar's turn to renew after the CA has changed.
async fn after_rotation(roots: &mut watch::Receiver<Roots>, signed_under: &Roots) {
    let old_root_stays = match roots.wait_for(|roots| roots.active != signed_under.active).await {
        Ok(rotated) => rotated.roots.iter().any(|root| signed_under.roots.contains(root)),
        Err(_) => false,
    };
    sleep(if old_root_stays { ROTATION_SPREAD.mul_f64(fastrand::f64()) } else { FORCED_ROTATION_PAUSE }).await;
}

async fn own_datacenter(consul: &Client, service: &str) -> anyhow::Result<String> {
    if let Some(datacenter) = &consul.servers().await?.datacenter {
        return Ok(datacenter.clone());
    }
    // A narrow token may not see the servers, but it sees its own entries or some node.
    for request in [Request::get("catalog/service").segment(service), Request::get("catalog/nodes")] {
        let nodes: Vec<Node> = catalog::list(&consul.send(&request).await?)?;
        if let Some(node) = nodes.into_iter().next() {
            return Ok(node.datacenter);
        }
    }
    anyhow::bail!("Consul lists no node to tell the datacenter by")
}

async fn sign(consul: &Client, service: &str, trust_domain: &str) -> anyhow::Result<Signed> {
    let datacenter = own_datacenter(consul, service).await?;
    let id = SpiffeId { trust_domain: trust_domain.into(), datacenter, service: service.into() };

    // Envoy refuses a server whose key is on any other curve, such as rcgen's default.
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = vec![SanType::URI(id.to_string().try_into()?)];
    let chain_pem = consul.sign(&params.serialize_request(&key)?.pem()?).await?;
    let leaf = Leaf { chain_pem, key_pem: key.serialize_pem() };
    let renew_at = facts(&leaf)?.aged(RENEW_FROM + (RENEW_BY - RENEW_FROM) * fastrand::f64());
    Ok(Signed { leaf, renew_at })
}

#[cfg(test)]
mod tests;
