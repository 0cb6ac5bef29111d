//! Runs a caller's connection, and watches it for what hyper does not: memory, slow heads, idleness, a half-close and the
//! drain.

use std::{
    future::poll_fn,
    pin::{Pin, pin},
    task::{Context, Poll, ready},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    time::{Sleep, sleep, timeout},
};

use crate::{
    layer_seven::{
        HEAD_TIMEOUT, IDLE_BUFFERS, caller::Caller, detect::Version, refusal::ERROR_HEADER, shared_socket::SharedSocket,
    },
    metrics::{Failure, METRICS, Meter, Peer},
    net::{
        memory_guard::{Buffers, HTTP_GUARD, Place, Verdict},
        relay::{self, Remote},
        tls_stream::RECORD,
    },
};

/// A close with bytes unread is a reset, which can overtake the last response. So those are read first, for as long as
/// they keep coming, but no longer than this.
const LINGER: Duration = Duration::from_secs(1);
const LINGER_PAUSE: Duration = Duration::from_millis(100);
/// HTTP/2 and a queue have no half-close. There a caller that has closed its sending half counts as gone once it has been
/// sent nothing for this long, which leaves time to dial an instance.
const HALF_CLOSED_PATIENCE: Duration = Duration::from_secs(5);
/// Some clients send an empty line after a body, which begins no head.
pub const EMPTY_LINE: &[u8] = b"\r\n";

pub struct Driver<'a> {
    socket: &'a SharedSocket,
    caller: &'a Caller,
    meter: &'a Meter,
    version: Version,
    place: Place<'static>,
    /// These are as the last poll has left them.
    bytes_read: u64,
    bytes_written: u64,
    requests_begun: u64,
    was_idle: bool,
    bytes_of_head: u64,
    /// This runs while part of a head has come.
    head_deadline: Option<Pin<Box<Sleep>>>,
    half_closed_deadline: Option<Pin<Box<Sleep>>>,
    /// This runs while hyper has an HTTP/1 connection. Beside it is how many requests had begun when it was set.
    idle_check: Option<(Pin<Box<Sleep>>, u64)>,
}

pub enum End {
    Orderly,
    /// hyper has let go of an idle connection, which stays open. [`Driver::await_request`] goes on with it.
    Idle,
    /// hyper has answered with the proper status.
    BadRequest,
    SlowHead,
    MemoryIsShort,
    Broken,
}

impl End {
    pub fn is_orderly(&self) -> bool {
        matches!(self, Self::Orderly)
    }
}

impl<'a> Driver<'a> {
    pub fn new(socket: &'a SharedSocket, caller: &'a Caller, meter: &'a Meter, version: Version) -> Self {
        Self {
            socket,
            caller,
            meter,
            version,
            place: HTTP_GUARD.place(),
            bytes_read: 0,
            bytes_written: 0,
            requests_begun: 0,
            was_idle: true,
            bytes_of_head: 0,
            head_deadline: None,
            half_closed_deadline: None,
            idle_check: None,
        }
    }

    /// Does what [`Self::run`] does, and also ends once the connection has been idle for a while.
    pub async fn run_until_idle(
        &mut self,
        poll_connection: impl FnMut(&mut Context<'_>, bool) -> Poll<hyper::Result<()>>,
    ) -> End {
        self.idle_check = Some((Box::pin(sleep(IDLE_BUFFERS)), self.requests_begun));
        let end = self.run(poll_connection).await;
        self.idle_check = None;
        end
    }

    /// Watches a connection that hyper does not have. Gives `None` once there is something for hyper to read.
    pub async fn await_request(&mut self) -> Option<End> {
        let socket = self.socket;
        let mut read = None;
        let end = self.run(|context, must_close| {
            if !must_close {
                read = Some(ready!(socket.poll_readable(context)));
            }
            Poll::Ready(Ok(()))
        });
        let end = end.await;
        match read {
            Some(Ok(())) => None,
            Some(Err(_)) => Some(End::Broken),
            None => Some(end),
        }
    }

    /// `poll_connection` is told once that the connection is to take no further request.
    pub async fn run(
        &mut self,
        mut poll_connection: impl FnMut(&mut Context<'_>, bool) -> Poll<hyper::Result<()>>,
    ) -> End {
        let mut closing = pin!(self.caller.closing.cancelled());
        let mut is_closing = false;
        let mut is_new = true;
        poll_fn(|context| {
            // A connection has its buffers from the start, so the guard must be able to free them from the start.
            if std::mem::take(&mut is_new) {
                self.place.note_progress(context);
            }
            if ready!(self.place.poll_verdict(context, &Held(self.socket, self.caller))) == Verdict::Reset {
                return Poll::Ready(End::MemoryIsShort);
            }
            // A request that has come already is taken before the connection closes.
            let mut outcome = poll_connection(context, false);
            if outcome.is_pending() && !is_closing && closing.as_mut().poll(context).is_ready() {
                is_closing = true;
                outcome = poll_connection(context, true);
            }
            let read = self.count_bytes(context);
            if outcome.is_pending() && !is_closing && self.poll_idle(context).is_ready() {
                // hyper ends at once only if it is between two requests. Otherwise it closes after the present one.
                is_closing = true;
                outcome = poll_connection(context, true);
                if let Poll::Ready(Ok(())) = outcome {
                    return Poll::Ready(End::Idle);
                }
            }

            match outcome {
                Poll::Ready(Ok(())) => Poll::Ready(End::Orderly),
                Poll::Ready(Err(error)) => {
                    tracing::debug!(peer = self.caller.meter.peer().name(), %error, "an HTTP connection broke");
                    Poll::Ready(if error.is_parse() { End::BadRequest } else { End::Broken })
                }
                Poll::Pending if self.version == Version::Http2 => Poll::Pending,
                Poll::Pending if self.poll_head_deadline(context, read).is_ready() => Poll::Ready(End::SlowHead),
                Poll::Pending => self.poll_caller_gone(context).map(|()| End::Broken),
            }
        })
        .await
    }

    /// Gives how much has been read since the last call.
    fn count_bytes(&mut self, context: &Context<'_>) -> u64 {
        let state = self.socket.state();
        let read = state.bytes_read - std::mem::replace(&mut self.bytes_read, state.bytes_read);
        let written = state.bytes_written - std::mem::replace(&mut self.bytes_written, state.bytes_written);
        if read + written > 0 {
            let is_the_app = matches!(self.caller.meter.peer(), Peer::Upstream(_));
            let (sent, received) = if is_the_app { (read, written) } else { (written, read) };
            self.meter.sent.inc_by(sent);
            self.meter.received.inc_by(received);
            self.place.note_progress(context);
            self.half_closed_deadline = None;
        }
        read
    }

    /// Looks at the connection now and then, as setting a timer for each request would slow every one of them.
    fn poll_idle(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let Some((timer, begun_before)) = &mut self.idle_check else { return Poll::Pending };
        loop {
            ready!(timer.as_mut().poll(context));
            let (in_flight, begun) = {
                let caller = self.caller.state();
                (caller.requests_in_flight, caller.requests_begun)
            };
            let is_between_requests =
                in_flight == 0 && self.head_deadline.is_none() && !self.socket.state().is_write_blocked;
            if is_between_requests && begun == *begun_before {
                return Poll::Ready(());
            }
            *begun_before = begun;
            timer.set(sleep(IDLE_BUFFERS));
        }
    }

    /// hyper's own timeout would also close a connection that is only idle.
    fn poll_head_deadline(&mut self, context: &mut Context<'_>, read: u64) -> Poll<()> {
        let state = self.caller.state();
        let is_idle = state.requests_in_flight == 0;
        let was_idle = std::mem::replace(&mut self.was_idle, is_idle);
        if std::mem::replace(&mut self.requests_begun, state.requests_begun) != state.requests_begun {
            self.bytes_of_head = 0;
            self.head_deadline = None;
        } else if was_idle && is_idle {
            self.bytes_of_head += read;
        }
        if self.bytes_of_head > EMPTY_LINE.len() as u64 {
            self.head_deadline.get_or_insert_with(|| Box::pin(sleep(HEAD_TIMEOUT)));
        }
        match &mut self.head_deadline {
            Some(deadline) => deadline.as_mut().poll(context),
            None => Poll::Pending,
        }
    }

    /// hyper does not read while it waits for an answer, so it would see neither a half-close nor a reset.
    fn poll_caller_gone(&mut self, context: &mut Context<'_>) -> Poll<()> {
        let mut caller = self.caller.state();
        if caller.requests_in_flight == 0 {
            return Poll::Pending;
        }
        if caller.has_half_closed() {
            if caller.can_pass_on_half_close() || caller.blocked_bodies > 0 {
                self.half_closed_deadline = None;
                return Poll::Pending;
            }
            let deadline = self.half_closed_deadline.get_or_insert_with(|| Box::pin(sleep(HALF_CLOSED_PATIENCE)));
            return deadline.as_mut().poll(context);
        }
        let mut state = self.socket.state();
        let Some(socket) = state.socket.as_mut().filter(|socket| socket.ahead().is_empty()) else {
            return Poll::Pending;
        };
        match ready!(socket.poll_read_ahead(context, RECORD)) {
            Ok(0) => caller.note_half_close(),
            Ok(_) => {}
            Err(_) => return Poll::Ready(()),
        }
        // hyper may be waiting for just these bytes, or for their end.
        context.waker().wake_by_ref();
        Poll::Pending
    }

    pub async fn finish(self, end: End) {
        let Some(mut socket) = self.socket.take() else { return };
        let peer = self.caller.meter.peer();
        let last_words = match end {
            End::Orderly | End::Idle | End::BadRequest => String::new(),
            End::SlowHead => {
                let text = format!("the request's head has not come whole within {HEAD_TIMEOUT:?}\n");
                let (direction, length) = (peer.direction(), text.len());
                format!(
                    "HTTP/1.1 408 Request Timeout\r\nconnection: close\r\n{ERROR_HEADER}: {direction} idle\r\n\
                     content-length: {length}\r\n\r\n{text}"
                )
            }
            End::MemoryIsShort => {
                METRICS.failed(peer, Failure::Limit);
                tracing::warn!(
                    peer = peer.name(),
                    "reset an idle or stalled HTTP connection, as memory is short; raise sidecar-proxy-memory-limit"
                );
                return relay::reset(socket.socket());
            }
            End::Broken => return relay::reset(socket.socket()),
        };

        let close = async {
            socket.write_all(last_words.as_bytes()).await?;
            socket.shutdown().await?;
            let mut unwanted = vec![0; RECORD];
            while timeout(LINGER_PAUSE, socket.read(&mut unwanted)).await?? > 0 {}
            std::io::Result::Ok(())
        };
        let _ = timeout(LINGER, close).await;
    }
}

/// What the kernel and hyper hold for a connection.
struct Held<'a>(&'a SharedSocket, &'a Caller);

impl Buffers for Held<'_> {
    /// An idle connection counts too, as it may hold hyper's buffers and perhaps part of a head.
    fn are_stalled(&self) -> bool {
        let Self(socket, caller) = self;
        let caller = caller.state();
        caller.requests_in_flight == 0
            || caller.blocked_bodies > 0
            || socket.state().socket.as_ref().is_some_and(|socket| [socket.socket()].are_stalled())
    }

    fn have_backlog(&self) -> bool {
        let Self(socket, _) = self;
        socket.state().socket.as_ref().is_some_and(|socket| [socket.socket()].have_backlog())
    }
}
