//! Bounds the memory that slow readers can take.
//!
//! Reading a large batch is fast, but the sidecar has to keep what the receiver does not take at once. So only a few
//! connections may have such a batch under way. The others read one TLS record at a time, and only when the kernel has
//! room for it, which leaves nothing to keep. All connections do so while the kernel's buffers press on the memory limit.

use std::{
    io::{self, ErrorKind},
    task::{Context, Poll, ready},
};

use rustix::event::{self, PollFd, PollFlags, Timespec};
use socket2::SockRef;
use tokio::{
    io::Interest,
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

use super::{
    cgroup::Pressure,
    memory_guard::Buffers,
    tls_stream::{BATCH, RECORD},
};

/// The batches that all connections together may have under way. They take 16 MiB at most.
static BATCHES: Semaphore = Semaphore::const_new(128);

/// While the budget is spent, the kernel queues only this much for a receiver, where it would queue up to 4 MiB.
const SHORT_QUEUE: u32 = 2 * RECORD as u32;
/// With this value a socket follows the system's setting again.
const USUAL_QUEUE: u32 = 0;

/// Resetting a connection with no more than this to read would free next to nothing.
const SMALL_REQUEST: u64 = 4 << 10;

/// One direction's share of the budget.
#[derive(Default)]
pub struct Share {
    batch: Option<SemaphorePermit<'static>>,
    has_short_queue: bool,
}

impl Share {
    /// Gives how many bytes may be read for `receiver`. That holds until [`Self::release`].
    pub fn poll_reserve(
        &mut self,
        context: &mut Context<'_>,
        receiver: &TcpStream,
        pressure: Pressure,
    ) -> Poll<io::Result<usize>> {
        self.batch = if pressure == Pressure::Low { BATCHES.try_acquire().ok() } else { None };
        let is_spent = self.batch.is_none();
        if is_spent != self.has_short_queue {
            self.has_short_queue = is_spent;
            let _ = SockRef::from(receiver).set_tcp_notsent_lowat(if is_spent { SHORT_QUEUE } else { USUAL_QUEUE });
        }
        if !is_spent {
            return Poll::Ready(Ok(BATCH));
        }
        ready!(poll_room(context, receiver))?;
        Poll::Ready(Ok(RECORD))
    }

    /// This is called when the sidecar holds none of the bytes that it has read.
    pub fn release(&mut self) {
        self.batch = None;
    }
}

impl<const N: usize> Buffers for [&TcpStream; N] {
    fn are_stalled(&self) -> bool {
        self.iter().any(|socket| has_unsent(socket))
    }

    fn have_backlog(&self) -> bool {
        self.iter().any(|socket| rustix::io::ioctl_fionread(socket).is_ok_and(|unread| unread > SMALL_REQUEST))
    }
}

/// Whether the kernel holds bytes for which the socket's other end has no room.
fn has_unsent(socket: &TcpStream) -> bool {
    // With a mark of one byte, a socket is writable only when it has sent everything.
    let options = SockRef::from(socket);
    let Ok(usual_mark) = options.tcp_notsent_lowat() else { return false };
    let _ = options.set_tcp_notsent_lowat(1);
    let has_unsent = check_room(socket).is_err();
    let _ = options.set_tcp_notsent_lowat(usual_mark);
    has_unsent
}

/// tokio takes a socket for writable until a write fails, so the kernel is asked.
fn poll_room(context: &mut Context<'_>, socket: &TcpStream) -> Poll<io::Result<()>> {
    loop {
        ready!(socket.poll_write_ready(context))?;
        match socket.try_io(Interest::WRITABLE, || check_room(socket)) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            outcome => return Poll::Ready(outcome),
        }
    }
}

fn check_room(socket: &TcpStream) -> io::Result<()> {
    let no_wait = Timespec::default();
    match event::poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&no_wait))? {
        0 => Err(ErrorKind::WouldBlock.into()),
        _ => Ok(()),
    }
}
