//! The two ways to get a leaf certificate.

use std::time::{Duration, SystemTime};

use moorline_consul::{
    Client, Error, Request,
    catalog::{self, Node},
    connect::{Leaf, Roots},
};
use moorline_model::consul::spiffe::SpiffeId;
use rcgen::{CertificateParams, DistinguishedName, KeyPair, PKCS_ECDSA_P256_SHA256, SanType};
use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::{sync::watch, time::sleep};

use super::certificate::Facts;

/// Consul signs about 50 certificates a second, so after a rotation the proxies spread out over this long.
const ROTATION_SPREAD: Duration = Duration::from_secs(30);

fn facts(leaf: &Leaf) -> anyhow::Result<Facts> {
    Facts::of(&CertificateDer::pem_slice_iter(leaf.chain_pem.as_bytes()).collect::<Result<Vec<_>, _>>()?)
}

/// By the wall clock, which unlike a timer runs on while a machine is suspended. Never at once, so that a
/// certificate which is already due cannot make a loop spin.
async fn until(moment: SystemTime) {
    sleep(Duration::from_secs(1)).await;
    while let Ok(left) = moment.duration_since(SystemTime::now()) {
        sleep(left.min(Duration::from_secs(60))).await;
    }
}

/// For old servers, which make the key and renew the certificate under a blocking query.
pub async fn fetch_from_server(consul: Client, service: String, sender: watch::Sender<Option<Leaf>>) {
    let mut watch = consul.watch(Leaf::request(&service));
    loop {
        // A blocking query can go quiet for good, so near the end of the certificate's life we ask afresh.
        let overdue = sender.borrow().as_ref().and_then(|leaf| facts(leaf).ok()).map(|facts| facts.aged(0.92));
        tokio::select! {
            leaf = watch.next_good("this service's certificate", |reply| reply.json::<Leaf>()) => {
                sender.send_if_modified(|old| old.replace(leaf) != *old);
            }
            () = until(overdue.unwrap_or_else(SystemTime::now)), if overdue.is_some() => watch = consul.watch(Leaf::request(&service)),
        }
    }
}

/// The key never leaves this process.
pub async fn sign_own_keys(
    consul: Client,
    service: String,
    mut roots: watch::Receiver<Roots>,
    sender: watch::Sender<Option<Leaf>>,
) {
    let (mut retry, mut reported) = (consul.retry(), None);
    loop {
        let under = roots.borrow_and_update().clone();
        let (leaf, renew_at) = match sign(&consul, &service, &under.trust_domain).await {
            Ok(signed) => signed,
            Err(error) => {
                let error = error.downcast().unwrap_or_else(|other| Error::Local(format!("{other:#}")));
                let cause = explain(&consul, &error).await;
                if reported.as_ref() != Some(&cause) {
                    tracing::warn!(cause, "Consul did not sign this service's certificate over gRPC; retrying");
                    reported = Some(cause);
                }
                retry.after(&error).await;
                continue;
            }
        };
        tracing::info!("Consul has signed this sidecar's own key");
        retry.note_success();
        reported = None;
        sender.send_replace(Some(leaf));
        let rotation = async {
            let is_still_trusted = |roots: &Roots| roots.roots.iter().any(|root| under.roots.contains(root));
            let spread =
                roots.wait_for(|roots| roots.active != under.active).await.is_ok_and(|roots| is_still_trusted(&roots));
            sleep(if spread { ROTATION_SPREAD.mul_f64(fastrand::f64()) } else { Duration::from_millis(100) }).await;
        };
        tokio::select! {
            () = until(renew_at) => {}
            () = rotation => {}
        }
    }
}

async fn explain(consul: &Client, error: &Error) -> String {
    match consul.servers().await {
        Ok(servers) if error.is_without_grpc() => consul.no_grpc(&servers, error).one_line(),
        _ => error.to_string(),
    }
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

async fn sign(consul: &Client, service: &str, trust_domain: &str) -> anyhow::Result<(Leaf, SystemTime)> {
    let datacenter = own_datacenter(consul, service).await?;
    let id = SpiffeId { trust_domain: trust_domain.into(), datacenter, service: service.into() };

    // Envoy refuses a server whose key is on any other curve, such as rcgen's default.
    let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.subject_alt_names = vec![SanType::URI(id.to_string().try_into()?)];
    let chain_pem = consul.sign(&params.serialize_request(&key)?.pem()?).await?;
    let leaf = Leaf { chain_pem, key_pem: key.serialize_pem() };
    let renew_at = facts(&leaf)?.aged(0.6 + 0.2 * fastrand::f64());
    Ok((leaf, renew_at))
}
