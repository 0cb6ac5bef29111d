//! The socket under a TLS connection. rustls asks for 4 KiB at a time, so this reads ahead, and holds a buffer only
//! until rustls has taken it.

use std::{
    cell::Cell,
    io::{self, IoSlice},
    ops::Range,
    pin::Pin,
    task::{Context, Poll},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

/// A little over four TLS records.
const READ_AHEAD: usize = 65 << 10;

thread_local! {
    /// The buffer that no connection holds, if there is one.
    static SPARE: Cell<Option<Box<[u8]>>> = const { Cell::new(None) };
}

pub type Secured = tokio_rustls::TlsStream<Wire>;

pub struct Wire {
    pub socket: TcpStream,
    /// A buffer, and its part that rustls has yet to take.
    ahead: Option<(Box<[u8]>, Range<usize>)>,
}

impl From<TcpStream> for Wire {
    fn from(socket: TcpStream) -> Self {
        Self { socket, ahead: None }
    }
}

impl AsyncRead for Wire {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut buffer, mut unread) =
            self.ahead.take().unwrap_or_else(|| (SPARE.take().unwrap_or_else(|| vec![0; READ_AHEAD].into()), 0..0));
        let mut outcome = Poll::Ready(Ok(()));
        if unread.is_empty() {
            let mut read = ReadBuf::new(&mut buffer);
            outcome = Pin::new(&mut self.socket).poll_read(context, &mut read);
            unread = 0..read.filled().len();
        }
        let end = unread.end.min(unread.start + into.remaining());
        into.put_slice(&buffer[unread.start..end]);
        if end < unread.end {
            self.ahead = Some((buffer, end..unread.end));
        } else {
            SPARE.set(Some(buffer));
        }
        outcome
    }
}

impl AsyncWrite for Wire {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
