//! Mutual TLS with the mesh's peers.

use std::{net::SocketAddr, sync::Arc, time::SystemTime};

use anyhow::{Context, ensure};
use moorline_consul::connect::{Leaf, Roots};
use moorline_model::consul::spiffe::SpiffeId;
use rustls::{
    ClientConfig, CommonState, DigitallySignedStruct, Error, RootCertStore, ServerConfig, SignatureScheme,
    client::{
        UnbufferedClientConnection,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_cert_signed_by_trust_anchor,
    },
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime, pem::PemObject},
    server::{ParsedCertificate, UnbufferedServerConnection, WebPkiClientVerifier},
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

use super::certificate::Facts;
use crate::net::{
    ciphers,
    tls_stream::{ClientStream, ServerStream, TlsStream},
};

/// This is made anew when the roots or the certificate change, which also drops every resumable session.
pub struct TlsIdentity {
    pub id: SpiffeId,
    pub expires: SystemTime,
    server: Arc<ServerConfig>,
    client: Arc<ClientConfig>,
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

    /// Gives the stream with its caller.
    pub async fn accept(&self, stream: TcpStream) -> anyhow::Result<(ServerStream, SpiffeId)> {
        let stream = TlsStream::handshake(stream, UnbufferedServerConnection::new(self.server.clone())?).await?;
        let caller = self.peer(stream.state())?;
        Ok((stream, caller))
    }

    /// Gives the stream only if its other end is `expected`.
    pub async fn connect(
        &self,
        stream: TcpStream,
        address: SocketAddr,
        expected: &SpiffeId,
    ) -> anyhow::Result<ClientStream> {
        let name = ServerName::try_from(expected.server_name()).unwrap_or_else(|_| address.ip().into());
        let stream = TlsStream::handshake(stream, UnbufferedClientConnection::new(self.client.clone(), name)?).await?;
        let server = self.peer(stream.state())?;
        ensure!(server == *expected, "the server has the wrong identity: it is {server}, not {expected}");
        Ok(stream)
    }

    /// Who the other end is. This is checked after the handshake, because a resumed one skips the verifiers.
    fn peer(&self, connection: &CommonState) -> anyhow::Result<SpiffeId> {
        let Facts { id, not_after, .. } = Facts::of(connection.peer_certificates().unwrap_or_default())?;
        ensure!(id.trust_domain == self.id.trust_domain, "{id} is of another trust domain");
        ensure!(SystemTime::now() <= not_after, "the certificate of {id} has expired");
        Ok(id)
    }
}

/// This is only for probes of this pod's own app, whose certificate the kubelet would not check either.
pub fn unchecked_connector() -> anyhow::Result<TlsConnector> {
    let provider = ciphers::provider();
    let anyone = ChainVerifier { roots: None, algorithms: provider.signature_verification_algorithms };
    let client = ClientConfig::builder_with_provider(provider.into()).with_safe_default_protocol_versions()?;
    Ok(Arc::new(client.dangerous().with_custom_certificate_verifier(Arc::new(anyone)).with_no_client_auth()).into())
}

/// Consul's certificates have no DNS name. This checks the chain, and [`TlsIdentity::connect`] the identity.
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

#[cfg(test)]
pub(crate) mod tests {
    use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair, SanType};
    use rustls::HandshakeKind;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    /// The service `api` in the datacenter `dc1`, under a CA of its own.
    pub fn identity_of_api() -> anyhow::Result<TlsIdentity> {
        let mut authority = CertificateParams::default();
        let mut leaf = CertificateParams::default();
        let authority_key = KeyPair::generate()?;
        let key = KeyPair::generate()?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        leaf.subject_alt_names = vec![SanType::URI("spiffe://x.consul/ns/default/dc/dc1/svc/api".try_into()?)];
        let roots = serde_json::json!({"ActiveRootID": "", "TrustDomain": "x.consul",
            "Roots": [{"RootCert": authority.self_signed(&authority_key)?.pem()}]});
        let chain_pem = leaf.signed_by(&key, &Issuer::new(authority, authority_key))?.pem();
        TlsIdentity::new(&serde_json::from_value(roots)?, &Leaf { chain_pem, key_pem: key.serialize_pem() })
    }

    #[tokio::test]
    async fn a_handshake_takes_one_round_trip_and_the_next_resumes() -> anyhow::Result<()> {
        let identity = identity_of_api()?;
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
            let (near, (far, _)) = tokio::try_join!(TcpStream::connect(address), listener.accept())?;
            let call = async {
                let mut client = identity.connect(near, address, &identity.id).await?;
                client.flush().await?;
                Ok(client)
            };
            let (mut client, (mut server, _)) = tokio::try_join!(call, identity.accept(far))?;
            // The ticket comes with the first bytes.
            server.write_u8(0).await?;
            client.read_u8().await?;
            assert_eq!(client.state().handshake_kind(), Some(kind));
        }
        Ok(())
    }
}
