//! Tells by a caller's first bytes what it is, and leaves those bytes to be read.

use std::time::Duration;

use moorline_model::contract::trace::SERVER_NAME_PREFIX;
use tokio::{net::TcpStream, time::timeout};

/// A TLS record begins with its type, which is 22 for a handshake, and the major version 3.
const HANDSHAKE_RECORD: [u8; 2] = [22, 3];
/// A sidecar speaks at once. A silent caller is waiting for the app to speak first.
const CLIENT_HELLO_TIMEOUT: Duration = Duration::from_millis(300);

/// What a caller's first bytes are.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Opening {
    Nothing,
    Plaintext,
    Tls,
    /// The handshake with which another sidecar tests the way for `moorline explain`.
    Trace,
}

impl Opening {
    pub fn of(first_bytes: &[u8], trust_domain: &str) -> Self {
        if first_bytes.is_empty() {
            Self::Nothing
        } else if !first_bytes.starts_with(&HANDSHAKE_RECORD) {
            Self::Plaintext
        } else if has_text(first_bytes, &format!("{SERVER_NAME_PREFIX}{trust_domain}")) {
            Self::Trace
        } else {
            Self::Tls
        }
    }
}

/// Waits for the caller's first bytes, and leaves them to be read.
pub(super) async fn first_bytes(stream: &TcpStream) -> Vec<u8> {
    // A silent caller gets no buffer, as there can be thousands of those.
    let _ = stream.readable().await;
    // A sidecar's hello has its server name within the first few hundred bytes, and any ticket after that.
    let mut first = vec![0; 2048];
    let length = stream.peek(&mut first).await.unwrap_or(0);
    first.truncate(length);
    first
}

fn has_text(bytes: &[u8], text: &str) -> bool {
    memchr::memmem::find(bytes, text.as_bytes()).is_some()
}

/// Whether the caller opens with a TLS handshake for a server name in the mesh's `trust_domain`.
pub(super) async fn is_sidecar(stream: &TcpStream, trust_domain: &str) -> bool {
    let Ok(hello) = timeout(CLIENT_HELLO_TIMEOUT, first_bytes(stream)).await else { return false };
    hello.starts_with(&HANDSHAKE_RECORD) && has_text(&hello, trust_domain)
}
