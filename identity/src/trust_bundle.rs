//! The roots of one cluster peer.

use std::sync::Arc;

use moorline_model::consul::{peering::Peering, spiffe};
use rustls::{
    RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::certificate;

#[derive(Clone)]
pub struct TrustBundle {
    pub peer: String,
    /// Consul's API gives this only in the roots themselves. Without it the peer can be called, but cannot call.
    pub trust_domain: Option<String>,
    pub(crate) roots: Arc<RootCertStore>,
}

impl TrustBundle {
    pub fn of(peering: &Peering) -> Self {
        let mut roots = RootCertStore::empty();
        let mut trust_domain = None;
        for pem in &peering.ca_pems {
            for root in CertificateDer::pem_slice_iter(pem.as_bytes()).flatten() {
                if trust_domain.is_none() {
                    trust_domain = certificate::uri_of(&root).ok().and_then(|uri| spiffe::trust_domain_of(&uri));
                }
                roots.add_parsable_certificates([root]);
            }
        }
        Self { peer: peering.name.clone(), trust_domain, roots: Arc::new(roots) }
    }
}

impl PartialEq for TrustBundle {
    fn eq(&self, other: &Self) -> bool {
        self.peer == other.peer && self.roots.roots == other.roots.roots
    }
}
