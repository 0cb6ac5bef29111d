//! Copies bytes both ways. A connection holds a buffer only while its reader is slower than its writer, which
//! `tokio::io::copy_bidirectional` cannot offer.

use std::{
    cell::RefCell,
    future::poll_fn,
    io::{self, ErrorKind},
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use prometheus_client::metrics::counter::Counter;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};

use crate::{
    metrics::Meter,
    wire::{self, Secured, Side},
};

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; wire::BATCH]);
}

/// Makes the close of `stream` a reset, so that its other end cannot mistake a failure for a complete answer.
pub fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// The other end of one of the app's connections.
pub trait Remote: AsyncRead + AsyncWrite + Unpin {
    fn socket(&self) -> &TcpStream;
}

impl Remote for TcpStream {
    fn socket(&self) -> &TcpStream {
        self
    }
}

impl<S: Side> Remote for Secured<S> {
    fn socket(&self) -> &TcpStream {
        &self.socket
    }
}

/// Ends when both directions have. The end of one is passed on as a half-close.
pub async fn both_ways(app: &mut TcpStream, peer: &mut impl Remote, meter: Meter) {
    let (mut outward, mut inward) = (Direction::counting(&meter.sent), Direction::counting(&meter.received));
    let outcome = poll_fn(|context| {
        let outward = outward.poll(context, Pin::new(&mut *app), Pin::new(&mut *peer))?;
        let inward = inward.poll(context, Pin::new(&mut *peer), Pin::new(&mut *app))?;
        if outward.is_ready() && inward.is_ready() { Poll::Ready(io::Result::Ok(())) } else { Poll::Pending }
    });
    if let Err(error) = outcome.await {
        tracing::debug!(%error, "a connection broke");
        reset(app);
        reset(peer.socket());
    }
}

struct Direction {
    bytes: Counter,
    unwritten: Bytes,
    /// Whether the writer may still hold the last batch. The next is not read until it has gone.
    has_written: bool,
    state: State,
}

enum State {
    Copying,
    /// With the reader's error, if that is what ended it.
    Finishing(Option<io::Error>),
    Done,
}

impl Direction {
    fn counting(bytes: &Counter) -> Self {
        Self { bytes: bytes.clone(), unwritten: Bytes::new(), has_written: false, state: State::Copying }
    }

    fn poll(
        &mut self,
        context: &mut Context<'_>,
        from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<()>> {
        // A writer that fails has closed, but its last answer may still be on its way in the other direction.
        if let State::Copying = self.state {
            self.state = ready!(self.copy(context, from, to.as_mut())).map_or(State::Done, State::Finishing);
        }
        if let State::Finishing(error) = &mut self.state {
            let _ = ready!(if error.is_some() { to.poll_flush(context) } else { to.poll_shutdown(context) });
            let outcome = error.take().map_or(Ok(()), Err);
            self.state = State::Done;
            return Poll::Ready(outcome);
        }
        Poll::Ready(Ok(()))
    }

    /// `Ok` when the reader has ended, with its error if any; `Err` when the writer has failed.
    fn copy(
        &mut self,
        context: &mut Context<'_>,
        mut from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<Option<io::Error>>> {
        SCRATCH.with_borrow_mut(|scratch| {
            loop {
                ready!(wire::drain(context, to.as_mut(), &mut self.unwritten))?;
                if self.has_written {
                    ready!(to.as_mut().poll_flush(context))?;
                    self.has_written = false;
                }
                let mut buffer = ReadBuf::new(scratch);
                match from.as_mut().poll_read(context, &mut buffer) {
                    Poll::Pending => {
                        ready!(to.poll_flush(context))?;
                        return Poll::Pending;
                    }
                    // Envoy and others may close without TLS's farewell.
                    Poll::Ready(Err(error)) => {
                        return Poll::Ready(Ok((error.kind() != ErrorKind::UnexpectedEof).then_some(error)));
                    }
                    Poll::Ready(Ok(())) if buffer.filled().is_empty() => return Poll::Ready(Ok(None)),
                    Poll::Ready(Ok(())) => _ = self.bytes.inc_by(buffer.filled().len() as u64),
                }
                let written = if let Poll::Ready(written) = to.as_mut().poll_write(context, buffer.filled())? {
                    written
                } else {
                    0
                };
                (self.unwritten, self.has_written) = (Bytes::copy_from_slice(&buffer.filled()[written..]), true);
            }
        })
    }
}
