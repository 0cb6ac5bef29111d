//! Mutual TLS with the mesh's peers.

use anyhow::ensure;
use moorline_identity::{Caller, Instance, TlsIdentity, TrustBundle};
use moorline_model::consul::spiffe::SpiffeId;
use rustls::{client::UnbufferedClientConnection, pki_types::ServerName, server::UnbufferedServerConnection};
use tokio::net::TcpStream;

use super::tls_stream::{ClientStream, ServerStream, TlsStream};

/// Gives the stream with its caller.
pub async fn accept(identity: &TlsIdentity, stream: TcpStream) -> anyhow::Result<(ServerStream, Caller)> {
    let stream = TlsStream::handshake(stream, UnbufferedServerConnection::new(identity.server()?)?).await?;
    let caller = identity.caller(stream.state())?;
    Ok((stream, caller))
}

/// Gives the stream only if its other end is `expected`.
pub async fn connect(
    identity: &TlsIdentity,
    stream: TcpStream,
    name: ServerName<'static>,
    expected: &SpiffeId,
) -> anyhow::Result<ClientStream> {
    let instance = Instance { address: stream.peer_addr()?, name };
    let session = UnbufferedClientConnection::new(identity.client_for(&instance)?, instance.name)?;
    let stream = TlsStream::handshake(stream, session).await?;
    let server = identity.peer(stream.state())?;
    ensure!(server == *expected, "the server has the wrong identity: it is {server}, not {expected}");
    Ok(stream)
}

/// Gives the stream only if the peer's roots vouch for its other end as one of `expected`.
pub async fn connect_to_peer(
    identity: &TlsIdentity,
    stream: TcpStream,
    name: ServerName<'static>,
    peer: &TrustBundle,
    expected: &[String],
) -> anyhow::Result<ClientStream> {
    let instance = Instance { address: stream.peer_addr()?, name };
    let session = UnbufferedClientConnection::new(identity.client_in_peer(&instance, peer)?, instance.name)?;
    let stream = TlsStream::handshake(stream, session).await?;
    let server = moorline_identity::server_in_peer(stream.state(), peer)?;
    ensure!(expected.contains(&server), "the server has the wrong identity: it is {server}, not one of {expected:?}");
    Ok(stream)
}

#[cfg(test)]
pub(crate) mod tests {
    use std::sync::Arc;

    use moorline_consul::connect::Leaf;
    use moorline_identity::ciphers;
    use moorline_model::routing::{intentions::Source, mesh_entry::MeshTls};
    use rcgen::{BasicConstraints, CertificateParams, IsCa, Issuer, KeyPair, SanType};
    use rustls::{
        ClientConfig, HandshakeKind,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
        sign::{CertifiedKey, SingleCertAndKey},
    };
    use serde_json::json;
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpListener,
    };

    use super::*;

    struct Authority {
        issuer: Issuer<'static, KeyPair>,
        root_pem: String,
    }

    impl Authority {
        fn of(trust_domain: &str) -> anyhow::Result<Self> {
            let mut root = CertificateParams::default();
            let key = KeyPair::generate()?;
            root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
            root.subject_alt_names = vec![SanType::URI(format!("spiffe://{trust_domain}").try_into()?)];
            Ok(Self { root_pem: root.self_signed(&key)?.pem(), issuer: Issuer::new(root, key) })
        }

        fn sign(&self, uri: &str) -> anyhow::Result<Leaf> {
            let mut leaf = CertificateParams::default();
            let key = KeyPair::generate()?;
            leaf.subject_alt_names = vec![SanType::URI(uri.try_into()?)];
            Ok(Leaf { chain_pem: leaf.signed_by(&key, &self.issuer)?.pem(), key_pem: key.serialize_pem() })
        }

        fn identity_of_api(&self) -> anyhow::Result<TlsIdentity> {
            let roots = json!({"ActiveRootID": "", "TrustDomain": "x.consul", "Roots": [{"RootCert": self.root_pem}]});
            TlsIdentity::new(
                &serde_json::from_value(roots)?,
                &self.sign("spiffe://x.consul/ns/default/dc/dc1/svc/api")?,
            )
        }

        fn as_peer(&self, name: &str) -> anyhow::Result<TrustBundle> {
            Ok(TrustBundle::of(&serde_json::from_value(json!({"Name": name, "PeerCAPems": [self.root_pem]}))?))
        }
    }

    /// The service `api` in the datacenter `dc1`, under a CA of its own.
    pub fn identity_of_api() -> anyhow::Result<TlsIdentity> {
        Authority::of("x.consul")?.identity_of_api()
    }

    /// Who `server` takes a caller with this certificate to be, if it lets that one in.
    async fn caller_with(leaf: Leaf, server: &TlsIdentity) -> anyhow::Result<Option<Caller>> {
        let key = ciphers::provider()
            .key_provider
            .load_private_key(PrivateKeyDer::from_pem_slice(leaf.key_pem.as_bytes())?)?;
        let certified = CertifiedKey::new(vec![CertificateDer::from_pem_slice(leaf.chain_pem.as_bytes())?], key);
        let mut client = ClientConfig::clone(&*moorline_identity::unchecked_client()?);
        client.client_auth_cert_resolver = Arc::new(SingleCertAndKey::from(certified));

        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let (near, (far, _)) = tokio::try_join!(TcpStream::connect(listener.local_addr()?), listener.accept())?;
        let call = async {
            let connection = UnbufferedClientConnection::new(client.into(), "api".try_into()?)?;
            let mut stream: ClientStream = TlsStream::handshake(near, connection).await?;
            stream.flush().await?;
            anyhow::Ok(stream)
        };
        let (_client, accepted) = tokio::join!(call, accept(server, far));
        Ok(accepted.ok().map(|(_, caller)| caller))
    }

    #[tokio::test]
    async fn each_trust_domain_is_believed_only_under_its_own_roots() -> anyhow::Result<()> {
        let (ours, shop, bank) =
            (Authority::of("x.consul")?, Authority::of("shop.consul")?, Authority::of("bank.consul")?);
        let api =
            ours.identity_of_api()?.within(&MeshTls::default(), vec![shop.as_peer("shop")?, bank.as_peer("bank")?])?;
        let web_of = |trust_domain: &str| format!("spiffe://{trust_domain}/ns/default/dc/dc1/svc/web");
        let gateway_of = |trust_domain: &str| format!("spiffe://{trust_domain}/gateway/mesh/dc/dc1");
        let in_the_shop = Source::in_peers("web", vec!["shop".into()]);

        for (signer, uri, expected) in [
            (&ours, web_of("x.consul"), Some(Caller::Service(Source::local("web")))),
            (&ours, gateway_of("x.consul"), Some(Caller::MeshGateway)),
            (&shop, web_of("shop.consul"), in_the_shop.clone().map(Caller::Service)),
            (&shop, web_of("x.consul"), None),
            (&shop, web_of("bank.consul"), None),
            (&shop, gateway_of("x.consul"), None),
            (&shop, gateway_of("shop.consul"), None),
            (&ours, web_of("shop.consul"), None),
        ] {
            assert_eq!(caller_with(signer.sign(&uri)?, &api).await?, expected, "{uri}");
        }

        let named = |trust_domain| api.caller_behind_gateway(&format!("By=gateway;URI={}", web_of(trust_domain)));
        assert_eq!([named("shop.consul"), named("x.consul"), named("other.consul")], [in_the_shop, None, None]);
        Ok(())
    }

    /// One replica's sidecar.
    struct Replica {
        identity: TlsIdentity,
        listener: TcpListener,
    }

    impl Replica {
        async fn under(authority: &Authority) -> anyhow::Result<Self> {
            Ok(Self { identity: authority.identity_of_api()?, listener: TcpListener::bind("127.0.0.1:0").await? })
        }

        /// Makes one call under the name that all replicas share. `peer` is set if this replica is in a cluster peer.
        async fn handshake(&self, caller: &TlsIdentity, peer: Option<&TrustBundle>) -> anyhow::Result<HandshakeKind> {
            let address = self.listener.local_addr()?;
            let (near, (far, _)) = tokio::try_join!(TcpStream::connect(address), self.listener.accept())?;
            let (name, expected) = ("api".try_into()?, &self.identity.id);
            let call = async {
                let mut client = match peer {
                    Some(peer) => connect_to_peer(caller, near, name, peer, &[expected.to_string()]).await?,
                    None => connect(caller, near, name, expected).await?,
                };
                client.flush().await?;
                Ok(client)
            };
            let (mut client, (mut server, seen)) = tokio::try_join!(call, accept(&self.identity, far))?;
            assert_eq!(seen, Caller::Service(Source::local("api")));
            // The ticket comes with the first bytes.
            server.write_u8(0).await?;
            client.read_u8().await?;
            Ok(client.state().handshake_kind().expect("the handshake is over"))
        }
    }

    #[tokio::test]
    async fn calls_that_take_turns_among_replicas_resume_after_one_round_trip_with_each() -> anyhow::Result<()> {
        let authority = Authority::of("x.consul")?;
        let replicas =
            [Replica::under(&authority).await?, Replica::under(&authority).await?, Replica::under(&authority).await?];
        for peer in [None, Some(authority.as_peer("shop")?)] {
            let caller = authority.identity_of_api()?;
            for kind in [HandshakeKind::Full, HandshakeKind::Resumed, HandshakeKind::Resumed] {
                for replica in &replicas {
                    assert_eq!(replica.handshake(&caller, peer.as_ref()).await?, kind);
                }
            }
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_replica_resumes_the_sessions_of_hundreds_of_callers() -> anyhow::Result<()> {
        let authority = Authority::of("x.consul")?;
        let replica = Replica::under(&authority).await?;
        let callers = (0..300).map(|_| authority.identity_of_api()).collect::<anyhow::Result<Vec<_>>>()?;
        for kind in [HandshakeKind::Full, HandshakeKind::Resumed] {
            for caller in &callers {
                assert_eq!(replica.handshake(caller, None).await?, kind);
            }
        }
        Ok(())
    }

    #[tokio::test]
    async fn no_ticket_outlives_the_roots_that_let_its_caller_in() -> anyhow::Result<()> {
        let (old, new) = (Authority::of("x.consul")?, Authority::of("x.consul")?);
        let mut replica = Replica::under(&old).await?;
        let caller = old.identity_of_api()?;
        replica.handshake(&caller, None).await?;

        // The caller still trusts the replica's certificate, but the replica has dropped the caller's root.
        let leaf = old.sign(&replica.identity.id.to_string())?;
        let roots = json!({"ActiveRootID": "", "TrustDomain": "x.consul", "Roots": [{"RootCert": new.root_pem}]});
        replica.identity = TlsIdentity::new(&serde_json::from_value(roots)?, &leaf)?;
        assert!(replica.handshake(&caller, None).await.is_err());
        Ok(())
    }
}
