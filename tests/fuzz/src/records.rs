//! The sidecar's TLS stream, fed with records that are cut anywhere, and may be damaged.

use std::{
    io::Write,
    sync::{Arc, LazyLock},
};

use anyhow::Result;
use moorline_identity::ciphers::provider;
use moorline_sidecar::tls_stream::TlsStream;
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, SupportedProtocolVersion,
    pki_types::PrivateKeyDer,
    server::UnbufferedServerConnection,
    version::{TLS12, TLS13},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    runtime::{Builder, Runtime},
};
use tokio_rustls::TlsConnector;

/// These keep one run short, however small the input wants its pieces.
const MAX_STEPS: usize = 16;
const MAX_PIECES: usize = 200;

static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_current_thread().enable_all().build().expect("a runtime"));
static CONFIGS: LazyLock<[Configs; 2]> = LazyLock::new(|| [&TLS13, &TLS12].map(|one| configs(one).expect("configs")));

struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

/// What the caller has said, and the bytes that stand for it.
#[derive(Default)]
struct Speech {
    plaintext: Vec<u8>,
    wire: Vec<u8>,
    is_damaged: bool,
}

/// The first byte chooses the version of TLS, or that the rest is sent in place of a handshake. Otherwise the next two
/// bytes size the pieces and the reader's buffer, and each further three are a step of the caller's.
pub fn deliver(input: &[u8]) {
    let [mode, rest @ ..] = input else { return };
    let configs = &CONFIGS[usize::from(mode % 2)];
    let outcome = match rest {
        [piece, room, steps @ ..] if *mode < 128 => {
            RUNTIME.block_on(converse(configs, size(*piece), size(*room), steps))
        }
        _ => RUNTIME.block_on(refuse_handshake(configs, rest)),
    };
    outcome.expect("loopback works");
}

/// Spreads a byte over the sizes from 1 to about 130,000, which is a whole batch.
fn size(byte: u8) -> usize {
    1 + 2 * usize::from(byte).pow(2)
}

async fn refuse_handshake(configs: &Configs, bytes: &[u8]) -> Result<()> {
    let (mut near, far) = sockets().await?;
    near.write_all(bytes).await?;
    near.shutdown().await?;
    assert!(TlsStream::handshake(far, UnbufferedServerConnection::new(configs.server.clone())?).await.is_err());
    Ok(())
}

async fn converse(configs: &Configs, piece: usize, room: usize, steps: &[u8]) -> Result<()> {
    let (near, far) = sockets().await?;
    let accept = TlsStream::handshake(far, UnbufferedServerConnection::new(configs.server.clone())?);
    let connect = TlsConnector::from(configs.client.clone()).connect("api".try_into()?, near);
    let (mut ours, theirs) = tokio::try_join!(accept, connect)?;
    let (mut socket, session) = theirs.into_inner();
    let Speech { plaintext, wire, is_damaged } = speak(session, steps)?;

    let send = async {
        for piece in wire.chunks(piece.max(wire.len() / MAX_PIECES)) {
            socket.write_all(piece).await?;
            tokio::task::yield_now().await;
        }
        socket.shutdown().await
    };
    let mut heard = Vec::new();
    let mut buffer = vec![0; room.max(plaintext.len() / MAX_PIECES)];
    let listen = async {
        loop {
            match ours.read(&mut buffer).await {
                Ok(0) => return true,
                Ok(length) => heard.extend(&buffer[..length]),
                Err(_) => return false,
            }
        }
    };
    let has_ended_in_order = tokio::select! {
        has_ended_in_order = listen => has_ended_in_order,
        Err(error) = send => return Err(error.into()),
    };

    assert!(plaintext.starts_with(&heard), "bytes arrived that were never sent");
    assert!(has_ended_in_order || is_damaged, "a sound stream broke");
    assert!(!has_ended_in_order || heard == plaintext, "a part was taken for the whole");
    Ok(())
}

fn speak(mut session: ClientConnection, steps: &[u8]) -> Result<Speech> {
    let mut speech = Speech::default();
    session.set_buffer_limit(None);
    for &[kind, high, low] in steps.as_chunks().0.iter().take(MAX_STEPS) {
        let number = usize::from(u16::from_be_bytes([high, low]));
        let position = speech.wire.len().saturating_sub(number);
        match kind % 8 {
            0 => {
                // Only TLS 1.3 can change its keys.
                let _ = session.refresh_traffic_keys();
            }
            1 => {
                speech.wire.insert(position, kind);
                speech.is_damaged = true;
            }
            2 => {
                speech.wire.truncate(position);
                speech.is_damaged = true;
            }
            _ => {
                let words: Vec<u8> = (0..=u8::MAX).cycle().skip(kind.into()).take(number).collect();
                session.writer().write_all(&words)?;
                speech.plaintext.extend(words);
            }
        }
        take_records(&mut session, &mut speech.wire)?;
    }
    session.send_close_notify();
    take_records(&mut session, &mut speech.wire)?;
    Ok(speech)
}

fn take_records(session: &mut ClientConnection, wire: &mut Vec<u8>) -> Result<()> {
    while session.wants_write() {
        session.write_tls(wire)?;
    }
    Ok(())
}

async fn sockets() -> Result<(TcpStream, TcpStream)> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let (near, (far, _)) = tokio::try_join!(TcpStream::connect(listener.local_addr()?), listener.accept())?;
    for socket in [&near, &far] {
        socket.set_nodelay(true)?;
        // A socket that is closed in order keeps its port for a minute, and the fuzzer would run out of them.
        socket.set_zero_linger()?;
    }
    Ok((near, far))
}

fn configs(version: &'static SupportedProtocolVersion) -> Result<Configs> {
    let issued = rcgen::generate_simple_self_signed(["api".into()])?;
    let mut roots = RootCertStore::empty();
    roots.add(issued.cert.der().clone())?;
    let key = PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    let client = ClientConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[version])?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let server = ServerConfig::builder_with_provider(provider().into())
        .with_protocol_versions(&[version])?
        .with_no_client_auth()
        .with_single_cert(vec![issued.cert.der().clone()], key)?;
    Ok(Configs { client: client.into(), server: server.into() })
}
