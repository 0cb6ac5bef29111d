//! Mutual TLS with the mesh's peers.

use std::{sync::Arc, time::SystemTime};

use anyhow::{Context, ensure};
use moorline_consul::connect::{Leaf, Roots};
use moorline_model::{
    consul::spiffe::{self, SpiffeId},
    routing::{
        intentions::Source,
        mesh_entry::{MeshTls, TlsLimits},
    },
};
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

use crate::{
    certificate::{self, Facts},
    ciphers, forwarded,
    sessions::{Instance, Sessions},
    trust_bundle::TrustBundle,
};

const UNMET_OUTGOING_LIMITS: &str = "[needs-dataplane] this sidecar cannot meet the mesh entry's outgoing TLS limits";

/// This is made anew when the roots or the certificate change, which also drops every resumable session.
pub struct TlsIdentity {
    pub id: SpiffeId,
    pub expires: SystemTime,
    keys: Arc<Keys>,
    limits: MeshTls,
    /// The cluster peers that may call.
    peers: Vec<TrustBundle>,
    /// Each is `None` under limits that cannot be met.
    server: Option<Arc<ServerConfig>>,
    client: Option<Arc<ClientConfig>>,
    sessions: Sessions,
}

#[derive(Debug, PartialEq)]
pub enum Caller {
    Service(Source),
    /// One of our own, which has ended the TLS of a cluster peer's HTTP requests.
    MeshGateway,
}

struct Keys {
    roots: Arc<RootCertStore>,
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

impl Keys {
    /// No ALPN is set, because Consul's own proxy offers only h2, even for plain TCP, and would be refused.
    fn server(&self, peers: &[TrustBundle], limits: &TlsLimits) -> anyhow::Result<Option<Arc<ServerConfig>>> {
        let Some(provider) = ciphers::within(limits) else { return Ok(None) };
        let mut roots = RootCertStore::clone(&self.roots);
        roots.roots.extend(peers.iter().flat_map(|peer| peer.roots.roots.clone()));
        let callers = WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone()).build()?;
        let mut server = ServerConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&ciphers::versions_of(&provider))?
            .with_client_cert_verifier(callers)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        // Callers hold these tickets. A cache of sessions here would be too small for a service with many callers.
        server.ticketer = crypto::aws_lc_rs::Ticketer::new()?;
        // A resumption uses up one ticket, so a second would only be made and stored.
        server.send_tls13_tickets = 1;
        Ok(Some(server.into()))
    }

    fn client(&self, roots: &Arc<RootCertStore>, limits: &TlsLimits) -> anyhow::Result<Option<Arc<ClientConfig>>> {
        let Some(provider) = ciphers::within(limits) else { return Ok(None) };
        let client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&ciphers::versions_of(&provider))?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(ChainVerifier::new(roots)))
            .with_client_auth_cert(self.chain.clone(), self.key.clone_key())?;
        Ok(Some(client.into()))
    }
}

impl TlsIdentity {
    pub fn new(roots: &Roots, leaf: &Leaf) -> anyhow::Result<Self> {
        let mut store = RootCertStore::empty();
        for root in &roots.roots {
            store.add_parsable_certificates(CertificateDer::pem_slice_iter(root.root_cert.as_bytes()).flatten());
        }
        let chain = CertificateDer::pem_slice_iter(leaf.chain_pem.as_bytes()).collect::<Result<Vec<_>, _>>()?;
        let key = PrivateKeyDer::from_pem_slice(leaf.key_pem.as_bytes()).ok().context("no private key")?;
        Self::of(Arc::new(Keys { roots: Arc::new(store), chain, key }), &MeshTls::default(), Vec::new())
    }

    /// The same identity, held to the versions and suites that the `mesh` entry allows, and open to `peers`.
    pub fn within(&self, limits: &MeshTls, peers: Vec<TrustBundle>) -> anyhow::Result<Self> {
        Self::of(self.keys.clone(), limits, peers)
    }

    fn of(keys: Arc<Keys>, limits: &MeshTls, peers: Vec<TrustBundle>) -> anyhow::Result<Self> {
        let Facts { id, not_after: expires, .. } = Facts::of(&keys.chain)?;
        Ok(Self {
            id,
            expires,
            server: keys.server(&peers, &limits.incoming)?,
            client: keys.client(&keys.roots, &limits.outgoing)?,
            sessions: Sessions::default(),
            limits: limits.clone(),
            peers,
            keys,
        })
    }

    /// This checks only a caller's chain, so [`Self::caller`] must follow every handshake.
    pub fn server(&self) -> anyhow::Result<Arc<ServerConfig>> {
        self.server.clone().context("[needs-dataplane] this sidecar cannot meet the mesh entry's incoming TLS limits")
    }

    /// This checks only a server's chain, so [`Self::peer`] must follow every handshake.
    pub fn client(&self) -> anyhow::Result<Arc<ClientConfig>> {
        self.client.clone().context(UNMET_OUTGOING_LIMITS)
    }

    /// Does what [`Self::client`] does, with the sessions that this instance can resume.
    pub fn client_for(&self, instance: &Instance) -> anyhow::Result<Arc<ClientConfig>> {
        self.sessions.config_for(instance, &self.keys.roots, || self.client())
    }

    /// This checks only a server's chain, under the peer's roots alone. [`server_in_peer`] must follow every handshake.
    pub fn client_in_peer(&self, instance: &Instance, peer: &TrustBundle) -> anyhow::Result<Arc<ClientConfig>> {
        let new_config = || self.keys.client(&peer.roots, &self.limits.outgoing)?.context(UNMET_OUTGOING_LIMITS);
        self.sessions.config_for(instance, &peer.roots, new_config)
    }

    /// Whether a peer's chain leads to one of the roots, and is valid now.
    pub(crate) fn trusts(&self, chain: &[CertificateDer<'_>]) -> bool {
        leads_to(&self.keys.roots, chain)
    }

    /// Who has called. Each trust domain is verified under its own roots, or a cluster peer could sign our identities.
    pub fn caller(&self, connection: &CommonState) -> anyhow::Result<Caller> {
        let chain = connection.peer_certificates().unwrap_or_default();
        let uri = certificate::uri_of(chain.first().context("no certificate")?)?;
        if spiffe::trust_domain_of(&uri).as_ref() != Some(&self.id.trust_domain) {
            let source = self.source_in_peers(&uri, |peer| leads_to(&peer.roots, chain));
            return source.map(Caller::Service).with_context(|| {
                format!("{uri:?} is of another trust domain, and no service of a peer that may call")
            });
        }

        // Without peers, the handshake has known no other roots.
        let is_ours = if self.peers.is_empty() { still_leads_to(&self.keys.roots, chain) } else { self.trusts(chain) };
        ensure!(is_ours, "our own roots have not signed {uri:?}");
        if spiffe::is_mesh_gateway(&uri) {
            return Ok(Caller::MeshGateway);
        }
        let id = SpiffeId::parse(&uri).with_context(|| format!("{uri:?} is not the identity of a Consul service"))?;
        Ok(Caller::Service(Source::local(&id.service)))
    }

    /// The caller that [`Caller::MeshGateway`] names in this `x-forwarded-client-cert`, if it is a peer's that may call.
    pub fn caller_behind_gateway(&self, header: &str) -> Option<Source> {
        self.source_in_peers(forwarded::caller_uri(header)?, |_| true)
    }

    fn source_in_peers(&self, uri: &str, has_signed: impl Fn(&TrustBundle) -> bool) -> Option<Source> {
        let id = SpiffeId::parse(uri)?;
        let is_its_peer =
            |peer: &&TrustBundle| peer.trust_domain.as_ref() == Some(&id.trust_domain) && has_signed(peer);
        Source::in_peers(&id.service, self.peers.iter().filter(is_its_peer).map(|peer| peer.peer.clone()).collect())
    }

    /// Who the other end is. This is checked after the handshake, because a resumed one skips the verifiers.
    pub fn peer(&self, connection: &CommonState) -> anyhow::Result<SpiffeId> {
        let chain = connection.peer_certificates().unwrap_or_default();
        let Facts { id, not_after, .. } = Facts::of(chain)?;
        ensure!(id.trust_domain == self.id.trust_domain, "{id} is of another trust domain");
        ensure!(SystemTime::now() <= not_after, "the certificate of {id} has expired");
        ensure!(still_leads_to(&self.keys.roots, chain), "a certificate above that of {id} has expired");
        Ok(id)
    }
}

fn leads_to(roots: &Arc<RootCertStore>, chain: &[CertificateDer<'_>]) -> bool {
    let Some((leaf, intermediates)) = chain.split_first() else { return false };
    ChainVerifier::new(roots).verify_chain(leaf, intermediates, UnixTime::now()).is_ok()
}

/// For a chain that was verified under `roots`, perhaps before its session was resumed. An intermediate may have expired
/// since, and only then are the signatures checked again.
fn still_leads_to(roots: &Arc<RootCertStore>, chain: &[CertificateDer<'_>]) -> bool {
    chain.iter().skip(1).all(certificate::is_unexpired) || leads_to(roots, chain)
}

/// The identity of a server in a cluster peer.
pub fn server_in_peer(connection: &CommonState, peer: &TrustBundle) -> anyhow::Result<String> {
    let uri = other_ends_uri(connection)?;
    let chain = connection.peer_certificates().unwrap_or_default();
    ensure!(still_leads_to(&peer.roots, chain), "a certificate above that of {uri} has expired");
    Ok(uri)
}

/// The identity that the other end has shown, which may be a service's or a mesh gateway's.
pub fn other_ends_uri(connection: &CommonState) -> anyhow::Result<String> {
    certificate::uri_of(connection.peer_certificates().and_then(<[_]>::first).context("no certificate")?)
}

/// Consul's certificates have no DNS name. This checks the chain, and [`TlsIdentity::peer`] the identity.
#[derive(Debug)]
struct ChainVerifier {
    roots: Arc<RootCertStore>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl ChainVerifier {
    fn new(roots: &Arc<RootCertStore>) -> Self {
        Self { roots: roots.clone(), algorithms: ciphers::provider().signature_verification_algorithms }
    }

    fn verify_chain(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<(), Error> {
        let leaf = ParsedCertificate::try_from(leaf)?;
        verify_server_cert_signed_by_trust_anchor(&leaf, &self.roots, intermediates, now, self.algorithms.all)
    }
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
        self.verify_chain(leaf, intermediates, now)?;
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
mod tests {
    use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

    use super::*;

    fn authority(name: &str, last_year: i32) -> CertificateParams {
        let mut authority = CertificateParams::default();
        authority.distinguished_name.push(DnType::CommonName, name);
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.not_after = rcgen::date_time_ymd(last_year, 1, 1);
        authority
    }

    #[test]
    fn a_resumed_chain_ends_with_an_intermediate_that_it_needs() -> anyhow::Result<()> {
        let root = CertifiedIssuer::self_signed(authority("root", 4000), KeyPair::generate()?)?;
        let valid = CertifiedIssuer::signed_by(authority("valid", 4000), KeyPair::generate()?, &root)?;
        let expired = CertifiedIssuer::signed_by(authority("expired", 2000), KeyPair::generate()?, &root)?;
        let mut roots = RootCertStore::empty();
        roots.add(root.der().clone())?;
        let roots = Arc::new(roots);

        for (signer, intermediate, is_trusted) in
            [(&valid, &valid, true), (&expired, &expired, false), (&root, &expired, true)]
        {
            let leaf = CertificateParams::default().signed_by(&KeyPair::generate()?, signer)?;
            assert_eq!(still_leads_to(&roots, &[leaf.der().clone(), intermediate.der().clone()]), is_trusted);
        }
        Ok(())
    }
}
