//! Mutual TLS with the mesh's peers.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Context, ensure};
use moorline_consul::connect::{Leaf, Roots};
use moorline_model::consul::spiffe::SpiffeId;
use rustls::{
    ClientConfig, CommonState, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, WebPkiClientVerifier},
};

use crate::{certificate::Facts, ciphers};

/// This is made anew when the roots or the certificate change, which also drops every resumable session.
pub struct TlsIdentity {
    pub id: SpiffeId,
    pub expires: SystemTime,
    /// Both configurations check only the peer's chain, so [`Self::peer`] must follow every handshake.
    pub server: Arc<ServerConfig>,
    pub client: Arc<ClientConfig>,
}

impl TlsIdentity {
    pub fn new(roots: &Roots, leaf: &Leaf) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        for root in &roots.roots {
            store.add_parsable_certificates(CertificateDer::pem_slice_iter(root.root_cert.as_bytes()).flatten());
        }
        let chain = CertificateDer::pem_slice_iter(leaf.chain_pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let key = PrivateKeyDer::from_pem_slice(leaf.key_pem.as_bytes()).ok().context("no private key")?;
        let Facts { id, not_after: expires, .. } = Facts::of(&chain)?;
        let store = Arc::new(store);
        let provider = Arc::new(ciphers::provider());

        // No ALPN is set, because Consul's own proxy offers only h2, even for plain TCP, and would be refused.
        let callers = WebPkiClientVerifier::builder_with_provider(store.clone(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(callers)
            .with_single_cert(chain.clone(), key.clone_key())?;
        // A resumption uses up one ticket, so a second would only be made and stored.
        server.send_tls13_tickets = 1;
        let servers = ChainVerifier { roots: Some(store), algorithms: provider.signature_verification_algorithms };
        let client = ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(servers))
            .with_client_auth_cert(chain, key)?;
        Ok(Self { id, expires, server: server.into(), client: client.into() })
    }

    /// Who the other end is. This is checked after the handshake, because a resumed one skips the verifiers.
    pub fn peer(&self, connection: &CommonState) -> anyhow::Result<SpiffeId> {
        let Facts { id, not_after, .. } = Facts::of(connection.peer_certificates().unwrap_or_default())?;
        ensure!(id.trust_domain == self.id.trust_domain, "{id} is of another trust domain");
        ensure!(SystemTime::now() <= not_after, "the certificate of {id} has expired");
        Ok(id)
    }
}

/// This is only for probes of this pod's own app, whose certificate the kubelet would not check either.
pub fn unchecked_client() -> anyhow::Result<Arc<ClientConfig>> {
    let provider = ciphers::provider();
    let anyone = ChainVerifier { roots: None, algorithms: provider.signature_verification_algorithms };
    let client = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(client.dangerous().with_custom_certificate_verifier(Arc::new(anyone)).with_no_client_auth()))
}

/// Consul's certificates have no DNS name. This checks the chain, and [`TlsIdentity::peer`] the identity.
#[derive(Debug)]
struct ChainVerifier {
    /// With `None`, any certificate is trusted.
    roots: Option<Arc<RootCertStore>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ServerCertVerifier for ChainVerifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if let Some(roots) = &self.roots {
            let leaf = ParsedCertificate::try_from(leaf)?;
            verify_server_cert_signed_by_trust_anchor(&leaf, roots, intermediates, now, self.algorithms.all)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, leaf, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        leaf: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, leaf, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
