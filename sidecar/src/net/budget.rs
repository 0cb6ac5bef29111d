//! Bounds the memory that slow readers can take.
//!
//! Reading a large batch is fast, but the sidecar has to keep what the receiver does not take at once. So only a few
//! connections may have such a batch under way. The others read one TLS record at a time, and only when the kernel has
//! room for it, which leaves nothing to keep.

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

use super::tls_stream::{BATCH, RECORD};

/// The batches that all connections together may have under way. They take 16 MiB at most.
static BATCHES: Semaphore = Semaphore::const_new(128);

/// While the budget is spent, the kernel queues only this much for a receiver, where it would queue up to 4 MiB.
const SHORT_QUEUE: u32 = 2 * RECORD as u32;
/// With this value a socket follows the system's setting again.
const USUAL_QUEUE: u32 = 0;

/// One direction's share of the budget.
#[derive(Default)]
pub struct Share {
    batch: Option<SemaphorePermit<'static>>,
    has_short_queue: bool,
}

impl Share {
    /// Gives how many bytes may be read for `receiver`. That holds until [`Self::release`].
    pub fn poll_reserve(&mut self, context: &mut Context<'_>, receiver: &TcpStream) -> Poll<io::Result<usize>> {
        self.batch = BATCHES.try_acquire().ok();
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

/// tokio takes a socket for writable until a write fails, so the kernel is asked.
fn poll_room(context: &mut Context<'_>, socket: &TcpStream) -> Poll<io::Result<()>> {
    let ask_the_kernel = || {
        let no_wait = Timespec::default();
        match event::poll(&mut [PollFd::new(socket, PollFlags::OUT)], Some(&no_wait))? {
            0 => Err(io::Error::from(ErrorKind::WouldBlock)),
            _ => Ok(()),
        }
    };
    loop {
        ready!(socket.poll_write_ready(context))?;
        match socket.try_io(Interest::WRITABLE, ask_the_kernel) {
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => {}
            outcome => return Poll::Ready(outcome),
        }
    }
}
