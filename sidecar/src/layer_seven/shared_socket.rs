//! A socket that hyper reads and writes, while the sidecar can still look at it, end it, or take it back.

use std::{
    io::{self, ErrorKind},
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, ready},
};

use moorline_model::routing::protocol::with_escaped_url;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    sync::oneshot,
};

use super::caller::Caller;
use crate::net::{
    memory_guard::HTTP_GUARD,
    socket::Socket,
    tls_stream::{BATCH, RECORD},
};

#[derive(Clone)]
pub(super) struct SharedSocket(Arc<Mutex<State>>);

#[derive(Default)]
pub(super) struct State {
    /// This is `None` once it has been taken back.
    pub socket: Option<Socket>,
    pub bytes_read: u64,
    pub bytes_written: u64,
    pub is_write_blocked: bool,
    /// A server may answer and close before it has read the whole request. That answer must still be read.
    pub ignores_write_errors: bool,
    /// This is set on the connection of an HTTP/1 caller.
    pub http_1_caller: Option<Arc<Caller>>,
    /// This gets the first byte that is read.
    pub first_byte: Option<oneshot::Sender<u8>>,
}

impl SharedSocket {
    pub fn new(socket: Socket) -> Self {
        Self(Arc::new(Mutex::new(State { socket: Some(socket), ..State::default() })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn take(&self) -> Option<Socket> {
        self.state().socket.take()
    }

    /// Is ready once a read would give bytes or the end.
    pub fn poll_readable(&self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let mut socket = state.socket()?;
        if socket.ahead().is_empty() {
            ready!(socket.poll_read_ahead(context, RECORD))?;
        }
        Poll::Ready(Ok(()))
    }

    /// Gives back bytes that hyper has read but not used.
    pub fn unread(&self, bytes: &[u8]) {
        if let Some(socket) = &mut self.state().socket {
            socket.unread(bytes);
        }
    }
}

impl State {
    pub fn socket(&mut self) -> io::Result<Pin<&mut Socket>> {
        self.socket.as_mut().map(Pin::new).ok_or_else(|| ErrorKind::NotConnected.into())
    }

    fn after_write<T>(&mut self, outcome: Poll<io::Result<T>>, if_ignored: T) -> Poll<io::Result<T>> {
        self.is_write_blocked = outcome.is_pending();
        match outcome {
            Poll::Ready(Err(_)) if self.ignores_write_errors => Poll::Ready(Ok(if_ignored)),
            outcome => outcome,
        }
    }
}

impl AsyncRead for SharedSocket {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let expects_request = state.http_1_caller.as_ref().is_some_and(|caller| caller.state().requests_in_flight == 0);
        let mut socket = state.socket()?;
        // Into hyper's small buffers TLS is read record by record, which takes three system calls for each.
        if (expects_request || socket.tls().is_some()) && socket.ahead().is_empty() {
            let at_most = if HTTP_GUARD.has_room() { BATCH } else { RECORD };
            if ready!(socket.poll_read_ahead(context, at_most))? == 0 {
                return Poll::Ready(Ok(()));
            }
        }
        if expects_request && let Some(escaped) = with_escaped_url(socket.ahead()) {
            socket.replace_ahead(escaped);
        }
        let before = into.filled().len();
        ready!(socket.poll_read(context, into))?;

        let read = &into.filled()[before..];
        state.bytes_read += read.len() as u64;
        if let Some(&byte) = read.first()
            && let Some(waiting) = state.first_byte.take()
        {
            let _ = waiting.send(byte);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SharedSocket {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut state = self.state();
        let outcome = state.socket()?.poll_write(context, data);
        if let Poll::Ready(Ok(written)) = outcome {
            state.bytes_written += written as u64;
        }
        state.after_write(outcome, data.len())
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let outcome = state.socket()?.poll_flush(context);
        state.after_write(outcome, ())
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut state = self.state();
        let outcome = state.socket()?.poll_shutdown(context);
        state.after_write(outcome, ())
    }
}
