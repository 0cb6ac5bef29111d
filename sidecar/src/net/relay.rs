//! Copies bytes both ways. A connection holds a buffer only while its reader is slower than its writer, which
//! `tokio::io::copy_bidirectional` cannot offer.
//!
//! Each nested or indirect call on the way to a system call slows small messages. So the functions that copy are inlined,
//! here and in `Socket`, and `both_ways` returns its future instead of awaiting it. For the same reason an empty `Bytes` is
//! not replaced with another: dropping one is an indirect call.

use std::{
    borrow::Borrow,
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

use super::{
    budget::Share,
    cgroup::Pressure,
    memory_guard::{GUARD, MemoryGuard, Verdict},
    tls_stream,
};
use crate::metrics::{Failure, METRICS, Meter, Peer};

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; tls_stream::BATCH]);
}

/// Makes the close of `stream` a reset, so that its other end cannot mistake a failure for a complete answer.
pub fn reset(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_linger(Some(Duration::ZERO));
}

/// The other end of one of the app's connections.
pub trait Remote: AsyncRead + AsyncWrite + Unpin {
    /// Whether a read of nothing means that the sender said it was done, and not only that the socket is.
    fn ends_with_close_notify(&self) -> bool;

    fn socket(&self) -> &TcpStream;
}

impl Remote for TcpStream {
    fn ends_with_close_notify(&self) -> bool {
        false
    }

    fn socket(&self) -> &TcpStream {
        self
    }
}

/// How many bytes a connection has carried.
pub struct Carried {
    pub from_app: u64,
    pub to_app: u64,
    /// Whether the other end has reset it before it had sent a byte.
    pub is_refused: bool,
}

/// Ends when both directions have. The end of one is passed on as a half-close.
pub fn both_ways(app: &mut impl Remote, remote: &mut impl Remote, peer: Peer<'_>) -> impl Future<Output = Carried> {
    both_ways_under(&GUARD, app, remote, peer, METRICS.opened(peer))
}

/// Does the same for a connection that has been counted already.
pub fn go_on(
    app: &mut impl Remote,
    remote: &mut impl Remote,
    peer: Peer<'_>,
    meter: &Meter,
) -> impl Future<Output = Carried> {
    both_ways_under(&GUARD, app, remote, peer, meter)
}

/// `meter` is owned when the count of the connection ends here, and borrowed when the caller keeps it.
async fn both_ways_under(
    guard: &MemoryGuard,
    app: &mut impl Remote,
    remote: &mut impl Remote,
    peer: Peer<'_>,
    meter: impl Borrow<Meter>,
) -> Carried {
    let mut place = guard.place();
    let mut outward = Direction::counting(&meter.borrow().sent);
    let mut inward = Direction::counting(&meter.borrow().received);
    let outcome = poll_fn(|context| {
        if ready!(place.poll_verdict(context, &[app.socket(), remote.socket()])) == Verdict::Reset {
            METRICS.failed(peer, Failure::Limit);
            tracing::warn!(
                peer = peer.name(),
                "reset a connection whose bytes pile up, as memory is short; raise sidecar-proxy-memory-limit"
            );
            return Poll::Ready(Err(ErrorKind::OutOfMemory.into()));
        }

        let pressure = guard.pressure();
        let sent =
            outward.poll(context, Pin::new(&mut *app), Pin::new(&mut *remote), inward.has_met_reset, pressure)?;
        let received =
            inward.poll(context, Pin::new(&mut *remote), Pin::new(&mut *app), outward.has_met_reset, pressure)?;
        if outward.has_progressed || inward.has_progressed {
            place.note_progress(context);
        }
        if sent.is_ready() && received.is_ready() { Poll::Ready(io::Result::Ok(())) } else { Poll::Pending }
    });
    let mut is_refused = false;
    if let Err(error) = outcome.await {
        is_refused = inward.total == 0 && inward.has_failed;
        tracing::debug!(%error, "a connection broke");
        reset(app.socket());
        reset(remote.socket());
    }
    Carried { from_app: outward.total, to_app: inward.total, is_refused }
}

fn is_reset<T>(outcome: &io::Result<T>) -> bool {
    outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ConnectionReset)
}

struct Direction {
    bytes: Counter,
    total: u64,
    unwritten: Bytes,
    share: Share,
    /// Whether the writer may still hold the last batch. The next is not read until it has gone.
    has_written: bool,
    /// Linux reports a reset once. If a write here took it, the other direction reads what looks like an orderly end.
    has_met_reset: bool,
    /// Whether the reader has ended with an error.
    has_failed: bool,
    /// Whether the last poll has read anything.
    has_progressed: bool,
    state: State,
}

enum State {
    Copying,
    /// The reader has ended, with this error if it has failed, and the writer is being flushed or shut down.
    Finishing(Option<io::Error>),
    Done,
}

enum ReaderEnd {
    Orderly,
    Failed(io::Error),
}

impl Direction {
    fn counting(bytes: &Counter) -> Self {
        Self {
            bytes: bytes.clone(),
            total: 0,
            unwritten: Bytes::new(),
            share: Share::default(),
            has_written: false,
            has_met_reset: false,
            has_failed: false,
            has_progressed: false,
            state: State::Copying,
        }
    }

    #[inline(always)]
    fn poll(
        &mut self,
        context: &mut Context<'_>,
        from: Pin<&mut impl Remote>,
        mut to: Pin<&mut impl Remote>,
        is_reader_reset: bool,
        pressure: Pressure,
    ) -> Poll<io::Result<()>> {
        self.has_progressed = false;
        if let State::Copying = self.state {
            let copied = ready!(self.copy(context, from, to.as_mut(), is_reader_reset, pressure));
            self.unwritten = Bytes::new();
            self.share.release();
            self.has_met_reset = is_reset(&copied);
            self.state = match copied {
                Ok(ReaderEnd::Orderly) => State::Finishing(None),
                Ok(ReaderEnd::Failed(error)) => State::Finishing(Some(error)),
                // A writer that fails has closed, but its last answer may still be on its way in the other direction.
                Err(_) => State::Done,
            };
        }
        if let State::Finishing(error) = &mut self.state {
            let finished = ready!(if error.is_some() { to.poll_flush(context) } else { to.poll_shutdown(context) });
            self.has_met_reset = is_reset(&finished);
            let readers_error = error.take();
            self.state = State::Done;
            if let Some(error) = readers_error {
                self.has_failed = true;
                return Poll::Ready(Err(error));
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Copies until the reader ends. An error is the writer's.
    #[inline(always)]
    fn copy(
        &mut self,
        context: &mut Context<'_>,
        mut from: Pin<&mut impl Remote>,
        mut to: Pin<&mut impl Remote>,
        is_reader_reset: bool,
        pressure: Pressure,
    ) -> Poll<io::Result<ReaderEnd>> {
        // A socket that just ends has ended in order, unless the other direction has taken its reset.
        let end_of_socket =
            || if is_reader_reset { ReaderEnd::Failed(ErrorKind::ConnectionReset.into()) } else { ReaderEnd::Orderly };
        SCRATCH.with_borrow_mut(|scratch| {
            loop {
                ready!(tls_stream::drain(context, to.as_mut(), &mut self.unwritten))?;
                if self.has_written {
                    ready!(to.as_mut().poll_flush(context))?;
                    self.has_written = false;
                    self.share.release();
                }
                let allowed = ready!(self.share.poll_reserve(context, to.socket(), pressure))?;
                let mut buffer = ReadBuf::new(&mut scratch[..allowed]);
                match from.as_mut().poll_read(context, &mut buffer) {
                    Poll::Pending => {
                        self.share.release();
                        ready!(to.poll_flush(context))?;
                        return Poll::Pending;
                    }
                    // Envoy and others may close without TLS's close_notify.
                    Poll::Ready(Err(error)) if error.kind() == ErrorKind::UnexpectedEof => {
                        return Poll::Ready(Ok(end_of_socket()));
                    }
                    Poll::Ready(Err(error)) => return Poll::Ready(Ok(ReaderEnd::Failed(error))),
                    Poll::Ready(Ok(())) if buffer.filled().is_empty() => {
                        let end = if from.ends_with_close_notify() { ReaderEnd::Orderly } else { end_of_socket() };
                        return Poll::Ready(Ok(end));
                    }
                    Poll::Ready(Ok(())) => {}
                }

                let read = buffer.filled();
                self.bytes.inc_by(read.len() as u64);
                self.total += read.len() as u64;
                let written = match to.as_mut().poll_write(context, read)? {
                    Poll::Ready(written) => written,
                    Poll::Pending => 0,
                };
                if written < read.len() {
                    self.unwritten = Bytes::copy_from_slice(&read[written..]);
                }
                self.has_written = true;
                self.has_progressed = true;
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};

    use super::*;
    use crate::net::{cgroup::tests::FakeCgroup, tls_stream::tests::sockets};

    #[tokio::test]
    async fn near_the_memory_limit_a_stalled_connection_is_reset_and_an_idle_one_goes_on() -> anyhow::Result<()> {
        let fake = FakeCgroup::new();
        let guard: &'static MemoryGuard = Box::leak(MemoryGuard::new(Some(fake.cgroup())).into());
        tokio::spawn(guard.run());
        let relayed = async || {
            let (app, mut near) = sockets().await?;
            let (mut far, caller) = sockets().await?;
            tokio::spawn(async move {
                both_ways_under(guard, &mut near, &mut far, Peer::STRANGER, METRICS.opened(Peer::STRANGER)).await
            });
            anyhow::Ok((app, caller))
        };
        let (mut idle_app, mut idle_caller) = relayed().await?;
        idle_app.write_u8(1).await?;
        idle_caller.read_u8().await?;

        let (mut app, mut deaf_caller) = relayed().await?;
        fake.set_mebibytes(8, 0, 95);
        assert!(tokio::io::copy(&mut tokio::io::repeat(0), &mut app).await.is_err());
        assert!(is_reset(&deaf_caller.read_to_end(&mut Vec::new()).await));

        idle_app.write_u8(2).await?;
        assert_eq!(idle_caller.read_u8().await?, 2);
        Ok(())
    }

    #[tokio::test]
    async fn a_reset_that_a_write_meets_first_still_reaches_the_app() -> anyhow::Result<()> {
        let (mut app, mut near) = sockets().await?;
        let (mut far, mut peer) = sockets().await?;
        app.write_all(b"more").await?;
        peer.write_all(b"half").await?;
        reset(&peer);
        drop(peer);
        tokio::try_join!(near.readable(), far.ready(Interest::ERROR))?;
        both_ways(&mut near, &mut far, Peer::STRANGER).await;
        drop(near);
        assert!(is_reset(&app.read_to_end(&mut Vec::new()).await));
        Ok(())
    }
}
