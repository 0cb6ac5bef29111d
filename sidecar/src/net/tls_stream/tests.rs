//! Our stream against rustls's buffered one, through a connection that can cut and damage what it carries.

use std::sync::Arc;

use anyhow::Result;
use rustls::{
    AlertDescription, ClientConfig, RootCertStore, ServerConfig, SupportedProtocolVersion,
    pki_types::PrivateKeyDer,
    version::{TLS12, TLS13},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};
use tokio_rustls::{TlsAcceptor, TlsConnector, TlsStream as BufferedStream};

use super::*;
use moorline_identity::ciphers::provider;

struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

/// `fragment` is the longest record that either side sends.
fn configs(version: &'static SupportedProtocolVersion, fragment: Option<usize>) -> Result<Configs> {
    let issued = rcgen::generate_simple_self_signed(["api".into()])?;
    let mut roots = RootCertStore::empty();
    roots.add(issued.cert.der().clone())?;
    let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    // The client has rustls's stock provider, and so offers more than the mesh's own choice.
    let mut client = ClientConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
        .with_protocol_versions(&[version])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let mut server = ServerConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[version])?
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key)?;
    client.max_fragment_size = fragment;
    server.ignore_client_order = true;
    Ok(Configs { client: client.into(), server: server.into() })
}

pub async fn sockets() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (near, (far, _)) = tokio::try_join!(TcpStream::connect(listener.local_addr()?), listener.accept())?;
    near.set_nodelay(true)?;
    far.set_nodelay(true)?;
    Ok((near, far))
}

/// Two sockets between which the bytes pass at most `step` at a time.
async fn connection(step: usize) -> Result<(TcpStream, TcpStream)> {
    let (near, mut left) = sockets().await?;
    let (mut right, far) = sockets().await?;
    tokio::spawn(async move { tokio::io::copy_bidirectional_with_sizes(&mut left, &mut right, step, step).await });
    Ok((near, far))
}

async fn flushed<S: Side>(socket: TcpStream, session: S) -> io::Result<TlsStream<S>> {
    let mut ours = TlsStream::handshake(socket, session).await?;
    if ours.state().protocol_version() == Some(TLS13.version) {
        ours.flush().await?;
    }
    Ok(ours)
}

async fn accepted(
    Configs { client, server }: Configs,
    (near, far): (TcpStream, TcpStream),
) -> Result<(ServerStream, BufferedStream<TcpStream>)> {
    let theirs = TlsConnector::from(client).connect("api".try_into()?, near);
    let (ours, theirs) = tokio::try_join!(flushed(far, UnbufferedServerConnection::new(server)?), theirs)?;
    Ok((ours, theirs.into()))
}

async fn dialled(
    Configs { client, server }: Configs,
    (near, far): (TcpStream, TcpStream),
) -> Result<(ClientStream, BufferedStream<TcpStream>)> {
    let ours = flushed(near, UnbufferedClientConnection::new(client, "api".try_into()?)?);
    let (ours, theirs) = tokio::try_join!(ours, TlsAcceptor::from(server).accept(far))?;
    Ok((ours, theirs.into()))
}

async fn say(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.shutdown().await
}

/// One side says all and closes its half. Only then does the other answer.
async fn converse<A, B>(mut first: A, mut second: B, length: usize) -> Result<()>
where
    A: AsyncRead + AsyncWrite + Unpin,
    B: AsyncRead + AsyncWrite + Unpin,
{
    let mut random = fastrand::Rng::with_seed(1);
    let sent: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(length).collect();
    let mut heard = Vec::new();
    let mut echo = Vec::new();
    tokio::try_join!(say(&mut first, &sent), second.read_to_end(&mut heard))?;
    tokio::try_join!(say(&mut second, &heard), first.read_to_end(&mut echo))?;
    assert!(echo == sent, "{} of {length} bytes came back", echo.len());
    Ok(())
}

#[tokio::test]
async fn every_byte_arrives_however_it_is_cut_and_each_half_closes_alone() -> Result<()> {
    // The last is more than the sockets hold, so writes are refused in part.
    for (fragment, step, length) in [(Some(32), 3, 500), (None, 1000, 100_000), (None, 70_000, 12 << 20)] {
        for version in [&TLS13, &TLS12] {
            let (ours, theirs) = accepted(configs(version, fragment)?, connection(step).await?).await?;
            converse(theirs, ours, length).await?;
            // Only the caller's records can be short here, and ours never are.
            let (ours, theirs) = dialled(configs(version, None)?, connection(step).await?).await?;
            converse(ours, theirs, length).await?;
        }
    }
    Ok(())
}

#[tokio::test]
async fn a_stream_at_rest_holds_no_buffer() -> Result<()> {
    let (mut ours, mut theirs) = accepted(configs(&TLS13, None)?, sockets().await?).await?;
    theirs.write_u32(7).await?;
    ours.read_u32().await?;
    ours.write_u32(7).await?;
    theirs.read_u32().await?;
    assert_eq!(ours.incomplete.capacity() + ours.unread.capacity() + ours.unsent.len(), 0);
    Ok(())
}

#[tokio::test]
async fn a_peer_may_change_its_keys() -> Result<()> {
    let (mut ours, mut theirs) = accepted(configs(&TLS13, None)?, sockets().await?).await?;
    for round in 0..3 {
        let BufferedStream::Client(client) = &mut theirs else { unreachable!() };
        client.get_mut().1.refresh_traffic_keys()?;
        theirs.write_u32(round).await?;
        assert_eq!(ours.read_u32().await?, round);
        ours.write_u32(round).await?;
        assert_eq!(theirs.read_u32().await?, round);
    }
    Ok(())
}

#[tokio::test]
async fn a_forged_record_ends_the_stream_after_the_true_ones() -> Result<()> {
    let (mut ours, mut theirs) = accepted(configs(&TLS13, None)?, sockets().await?).await?;
    theirs.write_all(b"true").await?;
    theirs.get_mut().0.write_all(&[&[23, 3, 3, 0, 30][..], &[7; 30]].concat()).await?;
    theirs.write_all(b"late").await?;
    let mut heard = Vec::new();
    assert_eq!(ours.read_to_end(&mut heard).await.unwrap_err().kind(), ErrorKind::InvalidData);
    assert_eq!(heard, b"true");
    assert!(ours.read_u8().await.is_err() && ours.write_u8(0).await.is_err());
    let told = theirs.read_u8().await.unwrap_err().downcast::<rustls::Error>()?;
    assert_eq!(told, rustls::Error::AlertReceived(AlertDescription::BadRecordMac));
    Ok(())
}

#[tokio::test]
async fn a_close_inside_a_record_is_told_from_one_between_two() -> Result<()> {
    for (tail, kind) in [(&[][..], ErrorKind::UnexpectedEof), (&[23, 3, 3, 0, 30, 7], ErrorKind::InvalidData)] {
        let (mut ours, mut theirs) = accepted(configs(&TLS13, None)?, sockets().await?).await?;
        say(theirs.get_mut().0, tail).await?;
        assert_eq!(ours.read_u8().await.unwrap_err().kind(), kind);
    }
    Ok(())
}

#[tokio::test]
async fn a_handshake_that_never_ends_is_cut_off_at_the_limit() -> Result<()> {
    let (mut near, far) = sockets().await?;
    // A hello of 60,000 bytes, one to a record.
    let hello = [1, 0, 0xea, 0x60].into_iter().chain([0; 20_000]);
    let records: Vec<u8> = hello.flat_map(|byte| [22, 3, 3, 0, 1, byte]).collect();
    let session = UnbufferedServerConnection::new(configs(&TLS13, None)?.server)?;
    let (outcome, _) = tokio::join!(TlsStream::handshake(far, session), say(&mut near, &records));
    let cause = outcome.err().map(io::Error::downcast::<rustls::Error>).transpose()?;
    assert_eq!(cause, Some(rustls::InvalidMessage::HandshakePayloadTooLarge.into()));
    Ok(())
}
