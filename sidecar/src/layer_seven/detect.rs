//! Finds out whether a connection to an HTTP service speaks HTTP. With `proxy-defaults` of `http` many do not.

use std::{
    pin::{Pin, pin},
    time::Duration,
};

use moorline_model::routing::protocol::{Opening, is_http_2_settings};
use rustls::server::Acceptor;
use tokio::{
    io::AsyncWriteExt,
    time::{sleep, timeout},
};

use super::HEAD_TIMEOUT;
use crate::net::socket::Socket;

/// A caller that is silent for this long may be waiting for the server to speak first.
const SILENCE: Duration = Duration::from_millis(50);
/// A caller that has begun what might be HTTP, and does not go on for this long, is waiting for an answer.
const PAUSE: Duration = Duration::from_secs(1);
/// An HTTP/2 server sends far less than this before it is spoken to.
const MAX_GREETING: usize = 1 << 10;
/// Envoy reads no further for a server name either.
const MAX_CLIENT_HELLO: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq)]
pub enum Version {
    Http1,
    Http2,
}

pub enum Detected {
    Http(Version),
    /// The bytes are to be carried as they are, to this server.
    Tcp(anyhow::Result<Socket>),
    /// The caller has reset the connection.
    Gone,
}

/// `dial` opens a connection to the server. It runs only if that may be needed.
pub async fn http_or_tcp(caller: &mut Socket, dial: impl Future<Output = anyhow::Result<Socket>>) -> Detected {
    let mut dial = pin!(dial);
    let FirstWords { opening, server } = read_first_words(caller, dial.as_mut(), PAUSE).await;
    match (opening, server) {
        (Ok(Some(version)), _) => Detected::Http(version),
        (Ok(None), Some(server)) => Detected::Tcp(server),
        (Ok(None), None) => Detected::Tcp(dial.await),
        (Err(_), _) => Detected::Gone,
    }
}

pub struct FirstWords {
    /// This is `None` for a caller that does not speak HTTP.
    pub opening: std::io::Result<Option<Version>>,
    /// The outcome of the dial, if that has ended. It begins only for a caller that is silent at first.
    pub server: Option<anyhow::Result<Socket>>,
}

/// Returns when the caller has spoken, or the server has. If the dial fails, the caller has `patience` left to speak.
pub async fn read_first_words(
    caller: &mut Socket,
    mut dial: Pin<&mut impl Future<Output = anyhow::Result<Socket>>>,
    patience: Duration,
) -> FirstWords {
    let mut server = None;
    let server_goes_first = async {
        sleep(SILENCE).await;
        match server.insert(dial.as_mut().await) {
            Ok(server) => await_greeting(server).await,
            // A caller that speaks HTTP in the meantime gets a reply that names the cause.
            Err(_) => sleep(patience).await,
        }
    };
    let first_read = tokio::select! {
        biased;
        read = caller.read_ahead() => Some(read),
        () = server_goes_first => None,
    };

    let opening = match first_read {
        Some(Ok(_)) => timeout(PAUSE, read_opening(caller)).await.unwrap_or(Ok(None)),
        Some(Err(error)) => Err(error),
        None => Ok(None),
    };
    FirstWords { opening, server }
}

/// For a caller that may speak nothing else. It gives `None` if that one does.
pub async fn only_http(caller: &mut Socket) -> Option<Version> {
    timeout(HEAD_TIMEOUT, read_opening(caller)).await.ok()?.ok()?
}

/// The server that a caller names in the TLS handshake with which it has begun.
pub async fn server_name(caller: &mut Socket) -> Option<String> {
    timeout(PAUSE, read_server_name(caller)).await.ok()?
}

async fn read_server_name(caller: &mut Socket) -> Option<String> {
    let mut acceptor = Acceptor::default();
    let mut taken = 0;
    while (1..=MAX_CLIENT_HELLO).contains(&caller.ahead().len()) {
        if taken == caller.ahead().len() && caller.read_ahead().await.ok()? == 0 {
            return None;
        }
        taken += acceptor.read_tls(&mut &caller.ahead()[taken..]).ok()?;
        if let Some(accepted) = acceptor.accept().ok()? {
            return accepted.client_hello().server_name().map(String::from);
        }
    }
    None
}

async fn read_opening(caller: &mut Socket) -> std::io::Result<Option<Version>> {
    loop {
        match Opening::of(caller.ahead()) {
            Some(Opening::Http1) => return Ok(Some(Version::Http1)),
            Some(Opening::Http2) => return Ok(Some(Version::Http2)),
            Some(Opening::Other) => return Ok(None),
            None if caller.read_ahead().await? == 0 => return Ok(None),
            None => {}
        }
    }
}

/// Returns once the server has closed, or has said something that an HTTP server would not.
async fn await_greeting(server: &mut Socket) {
    // The end of a TLS handshake leaves only with the first write.
    if server.flush().await.is_err() {
        return;
    }
    while let Ok(1..) = server.read_ahead().await {
        if !is_http_2_settings(server.ahead()) || server.ahead().len() > MAX_GREETING {
            return;
        }
    }
}
