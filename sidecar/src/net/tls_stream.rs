//! A TLS stream that holds no buffer at rest. rustls's buffered connection keeps 4 KiB for each, reads only that much at
//! a time and copies each byte twice more, so this drives its unbuffered one over a buffer that all streams share.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::{Buf, Bytes};
use rustls::{
    CommonState,
    client::{ClientConnectionData, UnbufferedClientConnection},
    server::{ServerConnectionData, UnbufferedServerConnection},
    unbuffered::{ConnectionState, EncodeError, EncodeTlsData, UnbufferedStatus},
};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// The most plaintext that one record holds.
pub const RECORD: usize = 16 << 10;
/// The most that one read or write carries.
pub const BATCH: usize = 8 * RECORD;
/// A record starts with its type, its version, and two bytes for the length of the rest.
const RECORD_HEADER: usize = 5;
/// A handshake's last flight of up to this size leaves together with the first data.
const FLIGHT: usize = 4 << 10;
/// This leaves room for the records' headers and tags, and for a key update.
const OVERHEAD: usize = 1 << 10;
/// The longest handshake message that rustls takes. A peer cannot make us hold more.
const MAX_INCOMPLETE: usize = 64 << 10;

thread_local! {
    static CIPHERTEXT: RefCell<Vec<u8>> = RefCell::new(vec![0; FLIGHT + BATCH + OVERHEAD]);
}

/// The caller's or the server's end of a session, which rustls gives no common type.
pub trait Side: Unpin {
    type Data;
    const IS_SERVER: bool;

    fn process<'c, 'i>(&'c mut self, records: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, Self::Data>;
    fn state(&self) -> &CommonState;
}

macro_rules! sides {
    ($($side:ty = $data:ty, $is_server:literal);+) => {$(
        impl Side for $side {
            type Data = $data;
            const IS_SERVER: bool = $is_server;

            fn process<'c, 'i>(&'c mut self, records: &'i mut [u8]) -> UnbufferedStatus<'c, 'i, $data> {
                self.process_tls_records(records)
            }

            fn state(&self) -> &CommonState {
                self
            }
        }
    )+};
}

sides!(UnbufferedClientConnection = ClientConnectionData, false; UnbufferedServerConnection = ServerConnectionData, true);

pub type ClientStream = TlsStream<UnbufferedClientConnection>;
pub type ServerStream = TlsStream<UnbufferedServerConnection>;

pub struct TlsStream<S> {
    pub socket: TcpStream,
    session: S,
    /// The start of a record or a handshake message. rustls must be shown these very bytes again.
    incomplete: Vec<u8>,
    /// Plaintext for which the reader had no room.
    unread: Vec<u8>,
    unsent: Bytes,
    health: Health,
    /// While this is set, `unsent` holds only a server's tickets. Nobody waits for those, so a flush leaves them for the
    /// first bytes, which saves a packet.
    holds_tickets: bool,
    has_sent_close_notify: bool,
}

enum Health {
    Open,
    /// The peer has sent all that it will. It may still listen.
    PeerClosed,
    Broken(rustls::Error),
}

/// How one step of the session has gone.
struct Step {
    /// How many bytes of the records it is done with.
    consumed: usize,
    outcome: Result<Next, rustls::Error>,
}

enum Next {
    Continue,
    AwaitBytes,
}

fn broken(error: &rustls::Error) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, error.clone())
}

impl<S: Side> TlsStream<S> {
    /// With TLS 1.3 the last flight is left for the first write or flush. With 1.2 the peer is waiting for it.
    pub async fn handshake(socket: TcpStream, session: S) -> io::Result<Self> {
        let mut this = Self {
            socket,
            session,
            incomplete: Vec::new(),
            unread: Vec::new(),
            unsent: Bytes::new(),
            health: Health::Open,
            holds_tickets: false,
            has_sent_close_notify: false,
        };
        // With nothing to decrypt, this makes a client produce its hello.
        this.decrypt(&mut [], &mut ReadBuf::new(&mut []));
        poll_fn(|context| {
            loop {
                match &this.health {
                    Health::Broken(error) => return Poll::Ready(Err(broken(error))),
                    _ if !this.state().is_handshaking() => return Poll::Ready(Ok(())),
                    Health::PeerClosed => return Poll::Ready(Err(ErrorKind::UnexpectedEof.into())),
                    Health::Open => {}
                }
                ready!(this.send_unsent(context))?;
                ready!(this.receive(context, &mut ReadBuf::new(&mut [])))?;
            }
        })
        .await?;
        if this.state().protocol_version() != Some(rustls::ProtocolVersion::TLSv1_3) {
            poll_fn(|context| this.send_unsent(context)).await?;
        } else {
            this.holds_tickets = S::IS_SERVER;
        }
        Ok(this)
    }

    pub fn state(&self) -> &CommonState {
        self.session.state()
    }

    /// One read from the socket.
    fn receive(&mut self, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        CIPHERTEXT.with_borrow_mut(|buffer| {
            let held = self.incomplete.len();
            // A reader with room for only one record gets no more than that, so that nothing has to be kept for it.
            let has_little_room = (1..=RECORD).contains(&into.remaining());
            let limit = if has_little_room { end_of_record(&self.incomplete) } else { BATCH };
            let mut read = ReadBuf::new(&mut buffer[held..limit]);
            ready!(Pin::new(&mut self.socket).poll_read(context, &mut read))?;
            let end = held + read.filled().len();
            if end == held {
                let cut = || io::Error::new(ErrorKind::InvalidData, "the peer closed in the middle of a record");
                return Poll::Ready(Err(if held == 0 { ErrorKind::UnexpectedEof.into() } else { cut() }));
            }
            buffer[..held].copy_from_slice(&self.incomplete);
            self.decrypt(&mut buffer[..end], into);
            if matches!(self.health, Health::Broken(_)) {
                // This sends the alert that says why, if the socket takes it.
                let _ = self.send_unsent(context);
            }
            Poll::Ready(Ok(()))
        })
    }

    /// Takes every complete record, and keeps the rest.
    fn decrypt(&mut self, mut records: &mut [u8], into: &mut ReadBuf<'_>) {
        let failure = loop {
            let Step { consumed, outcome } = self.step(records, into);
            records = &mut records[consumed..];
            match outcome {
                Ok(Next::Continue) => {}
                Ok(Next::AwaitBytes) if matches!(self.health, Health::PeerClosed) => {
                    self.incomplete = Vec::new();
                    return;
                }
                Ok(Next::AwaitBytes) if records.len() <= MAX_INCOMPLETE => {
                    self.incomplete = records.to_vec();
                    return;
                }
                Ok(Next::AwaitBytes) => break rustls::InvalidMessage::HandshakePayloadTooLarge.into(),
                Err(error) => break error,
            }
        };
        // rustls has queued the alert that tells the peer why.
        while self.session.state().wants_write()
            && let Ok(ConnectionState::EncodeTlsData(alert)) = self.session.process(records).state
        {
            let _ = append(alert, &mut self.unsent);
        }
        self.health = Health::Broken(failure);
    }

    /// Does the one thing that rustls asks for next.
    fn step(&mut self, records: &mut [u8], into: &mut ReadBuf<'_>) -> Step {
        let UnbufferedStatus { discard: mut consumed, state } = self.session.process(records);
        let outcome = match state {
            Ok(ConnectionState::ReadTraffic(mut traffic)) => match traffic.next_record() {
                Some(Ok(record)) => {
                    consumed += record.discard;
                    let (fitting, rest) = record.payload.split_at(record.payload.len().min(into.remaining()));
                    into.put_slice(fitting);
                    self.unread.extend_from_slice(rest);
                    Ok(Next::Continue)
                }
                Some(Err(error)) => Err(error),
                None => Ok(Next::Continue),
            },
            Ok(ConnectionState::EncodeTlsData(data)) => append(data, &mut self.unsent).map(|()| Next::Continue),
            // The bytes are in `unsent` by now, and leave with the next write.
            Ok(ConnectionState::TransmitTlsData(queued)) => {
                queued.done();
                Ok(Next::Continue)
            }
            Ok(ConnectionState::PeerClosed) => {
                self.health = Health::PeerClosed;
                Ok(Next::Continue)
            }
            Ok(_) => Ok(Next::AwaitBytes),
            Err(error) => Err(error),
        };
        Step { consumed, outcome }
    }

    /// Encrypts `data`, or else the close_notify. Gives the length of the records.
    fn encrypt(&mut self, data: Option<&[u8]>, into: &mut [u8]) -> io::Result<usize> {
        if let Health::Broken(error) = &self.health {
            return Err(broken(error));
        }
        // `decrypt` has left nothing else for the session to do.
        let Ok(ConnectionState::WriteTraffic(mut traffic)) = self.session.process(&mut self.incomplete).state else {
            return Err(ErrorKind::BrokenPipe.into());
        };
        match data {
            Some(data) => traffic.encrypt(data, into),
            None => traffic.queue_close_notify(into),
        }
        .map_err(io::Error::other)
    }

    /// Sends `data`, or else the close_notify, after what is unsent. What the socket does not take is kept.
    fn send(&mut self, context: &mut Context<'_>, data: Option<&[u8]>) -> Poll<io::Result<()>> {
        self.holds_tickets = false;
        if self.unsent.len() > FLIGHT {
            ready!(self.send_unsent(context))?;
        }
        CIPHERTEXT.with_borrow_mut(|buffer| {
            let (before, into) = buffer.split_at_mut(self.unsent.len());
            before.copy_from_slice(&self.unsent);
            let end = before.len() + self.encrypt(data, into)?;
            let sent = match Pin::new(&mut self.socket).poll_write(context, &buffer[..end])? {
                Poll::Ready(sent) => sent,
                Poll::Pending => 0,
            };
            // Usually nothing was left over before and nothing is now. Dropping even an empty `Bytes` is an indirect call.
            if sent < end || !self.unsent.is_empty() {
                self.unsent = Bytes::copy_from_slice(&buffer[sent..end]);
            }
            Poll::Ready(Ok(()))
        })
    }

    fn send_unsent(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        drain(context, Pin::new(&mut self.socket), &mut self.unsent)
    }
}

/// The length of the record that begins with `start`, or of its header while that is incomplete.
fn end_of_record(start: &[u8]) -> usize {
    let [_, _, _, high, low, ..] = *start else { return RECORD_HEADER };
    let end = RECORD_HEADER + usize::from(u16::from_be_bytes([high, low]));
    // A handshake message can span several records, and then `start` holds more than the first.
    if end > start.len() { end } else { BATCH }
}

/// Writes all of `bytes`, and frees their buffer.
pub fn drain(context: &mut Context<'_>, mut to: Pin<&mut impl AsyncWrite>, bytes: &mut Bytes) -> Poll<io::Result<()>> {
    // This spares the usual case the indirect call that replacing `bytes` costs.
    if bytes.is_empty() {
        return Poll::Ready(Ok(()));
    }
    while !bytes.is_empty() {
        match ready!(to.as_mut().poll_write(context, bytes))? {
            0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
            written => bytes.advance(written),
        }
    }
    *bytes = Bytes::new();
    Poll::Ready(Ok(()))
}

fn append<Data>(mut data: EncodeTlsData<'_, Data>, unsent: &mut Bytes) -> Result<(), rustls::Error> {
    let mut all = Vec::from(std::mem::take(unsent));
    let start = all.len();
    if let Err(EncodeError::InsufficientSize(needed)) = data.encode(&mut []) {
        all.resize(start + needed.required_size, 0);
        data.encode(&mut all[start..]).map_err(|error| rustls::Error::General(error.to_string()))?;
    }
    *unsent = all.into();
    Ok(())
}

impl<S: Side> AsyncRead for TlsStream<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = into.remaining();
        if !self.unread.is_empty() {
            let fitting = room.min(self.unread.len());
            let rest = self.unread.split_off(fitting);
            into.put_slice(&std::mem::replace(&mut self.unread, rest));
        }
        // What came before a failure is passed on first.
        while room > 0 && into.remaining() == room {
            match &self.health {
                Health::Open => ready!(self.receive(context, into))?,
                Health::PeerClosed => break,
                Health::Broken(error) => return Poll::Ready(Err(broken(error))),
            }
        }
        Poll::Ready(Ok(()))
    }
}

impl<S: Side> AsyncWrite for TlsStream<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let data = &data[..data.len().min(BATCH)];
        self.send(context, Some(data)).map_ok(|()| data.len())
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.holds_tickets { Poll::Ready(Ok(())) } else { self.send_unsent(context) }
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !self.has_sent_close_notify {
            // The cork makes one packet of the close_notify and the FIN.
            let _ = SockRef::from(&self.socket).set_tcp_cork(true);
            ready!(self.send(context, None))?;
            self.has_sent_close_notify = true;
        }
        ready!(self.send_unsent(context))?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

#[cfg(test)]
pub(crate) mod tests;
