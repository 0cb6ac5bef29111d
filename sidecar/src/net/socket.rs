//! One end of a connection, with or without TLS, from which bytes can be read ahead.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, Waker, ready},
};

use bytes::{Buf, Bytes};
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use super::{
    relay::Remote,
    tls_stream::{BATCH, ClientStream, RECORD, ServerStream},
};

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; BATCH]);
}

pub struct Socket {
    stream: Stream,
    /// The next read gets these first.
    ahead: Bytes,
}

enum Stream {
    Plaintext(TcpStream),
    ToUpstream(Box<ClientStream>),
    FromCaller(Box<ServerStream>),
}

/// Runs `$call` on whichever kind of stream this is. A trait object would cost an indirect call for each read and write.
macro_rules! on_stream {
    ($socket:expr, $stream:ident => $call:expr) => {
        match &mut $socket.stream {
            Stream::Plaintext($stream) => $call,
            Stream::ToUpstream($stream) => $call,
            Stream::FromCaller($stream) => $call,
        }
    };
}

impl From<TcpStream> for Socket {
    fn from(stream: TcpStream) -> Self {
        Self { stream: Stream::Plaintext(stream), ahead: Bytes::new() }
    }
}

impl From<ClientStream> for Socket {
    fn from(stream: ClientStream) -> Self {
        Self { stream: Stream::ToUpstream(Box::new(stream)), ahead: Bytes::new() }
    }
}

impl From<ServerStream> for Socket {
    fn from(stream: ServerStream) -> Self {
        Self { stream: Stream::FromCaller(Box::new(stream)), ahead: Bytes::new() }
    }
}

impl Socket {
    /// What the other end has told of itself in TLS.
    pub fn tls(&self) -> Option<&rustls::CommonState> {
        match &self.stream {
            Stream::Plaintext(_) => None,
            Stream::ToUpstream(stream) => Some(stream.state()),
            Stream::FromCaller(stream) => Some(stream.state()),
        }
    }

    /// The bytes that have been read ahead.
    pub fn ahead(&self) -> &[u8] {
        &self.ahead
    }

    pub fn replace_ahead(&mut self, bytes: Vec<u8>) {
        self.ahead = bytes.into();
    }

    /// Gives bytes back that were read but not used.
    pub fn unread(&mut self, bytes: &[u8]) {
        self.ahead = [bytes, &self.ahead].concat().into();
    }

    /// Adds to [`Self::ahead`], and gives how many bytes have come. That is none at the end.
    pub async fn read_ahead(&mut self) -> io::Result<usize> {
        poll_fn(|context| self.poll_read_ahead(context, RECORD)).await
    }

    /// For a socket that nobody reads. If it is not, it must not be used further.
    pub fn is_open_and_silent(&mut self) -> bool {
        self.ahead.is_empty() && self.poll_read_ahead(&mut Context::from_waker(Waker::noop()), RECORD).is_pending()
    }

    /// Sends TLS's close_notify if that needs no wait.
    pub fn close(mut self) {
        let _ = Pin::new(&mut self).poll_shutdown(&mut Context::from_waker(Waker::noop()));
    }

    pub fn poll_read_ahead(&mut self, context: &mut Context<'_>, at_most: usize) -> Poll<io::Result<usize>> {
        SCRATCH.with_borrow_mut(|scratch| {
            let mut buffer = ReadBuf::new(&mut scratch[..at_most]);
            match ready!(on_stream!(self, stream => Pin::new(stream).poll_read(context, &mut buffer))) {
                // Envoy and others may close without TLS's close_notify.
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {}
                outcome => outcome?,
            }
            self.ahead = [&self.ahead, buffer.filled()].concat().into();
            Poll::Ready(Ok(buffer.filled().len()))
        })
    }
}

impl Remote for Socket {
    fn ends_with_close_notify(&self) -> bool {
        self.tls().is_some()
    }

    fn socket(&self) -> &TcpStream {
        match &self.stream {
            Stream::Plaintext(stream) => stream,
            Stream::ToUpstream(stream) => &stream.socket,
            Stream::FromCaller(stream) => &stream.socket,
        }
    }
}

impl AsyncRead for Socket {
    #[inline(always)]
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if self.ahead.is_empty() {
            return on_stream!(self, stream => Pin::new(stream).poll_read(context, into));
        }
        let fitting = into.remaining().min(self.ahead.len());
        into.put_slice(&self.ahead[..fitting]);
        self.ahead.advance(fitting);
        if self.ahead.is_empty() {
            // This frees the buffer.
            self.ahead = Bytes::new();
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Socket {
    #[inline(always)]
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        on_stream!(self, stream => Pin::new(stream).poll_write(context, data))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => Pin::new(stream).poll_flush(context))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        on_stream!(self, stream => Pin::new(stream).poll_shutdown(context))
    }
}
