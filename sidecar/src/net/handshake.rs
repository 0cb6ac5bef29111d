//! Mutual TLS with the mesh's peers.

use anyhow::ensure;
use moorline_identity::{Caller, TlsIdentity, TrustBundle};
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
    let stream = TlsStream::handshake(stream, UnbufferedClientConnection::new(identity.client()?, name)?).await?;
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
    let stream =
        TlsStream::handshake(stream, UnbufferedClientConnection::new(identity.client_of(peer)?, name)?).await?;
    let server = moorline_identity::server_uri(stream.state())?;
    ensure!(expected.contains(&server), "the server has the wrong identity: it is {server}, not one of {expected:?}");
    Ok(stream)
}

#[cfg(test)]
pub(crate) mod tests {
    use moorline_consul::connect::Leaf;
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
                let mut client = connect(&identity, near, address.ip().into(), &identity.id).await?;
                client.flush().await?;
                Ok(client)
            };
            let (mut client, (mut server, _)) = tokio::try_join!(call, accept(&identity, far))?;
            // The ticket comes with the first bytes.
            server.write_u8(0).await?;
            client.read_u8().await?;
            assert_eq!(client.state().handshake_kind(), Some(kind));
        }
        Ok(())
    }
}
