//! HTTP connections to an upstream or to the app.

use std::{
    error::Error,
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll, Waker},
};

use anyhow::Context as _;
use http::{Request, Response, request::Parts};
use hyper::{
    body::{Body, Incoming},
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{io::AsyncWrite, sync::oneshot, task::JoinHandle, time::timeout};

use super::{
    CONNECTION_WINDOW, MAX_HEAD_BYTES, MAX_HEADERS, SEND_BUFFER, STREAM_WINDOW,
    gathered_writes::GatheredWrites,
    message,
    refusal::{Reason, Refusal},
    request_body::{RequestBody, Upload},
    shared_socket::SharedSocket,
};
use crate::net::{connections::HANDSHAKE_TIMEOUT, socket::Socket};

const MAX_REPEATS: u32 = 3;

pub(super) struct Http1 {
    pub sender: http1::SendRequest<Upload>,
    pub half_close: Arc<HalfClose>,
    /// This ends with the socket once that no longer speaks HTTP.
    pub task: JoinHandle<Option<Socket>>,
    socket: SharedSocket,
}

#[derive(Clone)]
pub(super) struct Http2 {
    pub sender: http2::SendRequest<Upload>,
    /// Each request holds one clone of this.
    pub streams: Arc<()>,
    /// Only this knows the server's settings. Its task takes it out when it has ended.
    connection: Arc<Mutex<Option<Http2Connection>>>,
}

type Http2Connection = http2::Connection<TokioIo<GatheredWrites<SharedSocket>>, Upload, TokioExecutor>;

/// Has an HTTP/1 connection close its sending half, once its present request is written.
#[derive(Default)]
pub(super) struct HalfClose(Mutex<HalfCloseState>);

#[derive(Default)]
struct HalfCloseState {
    is_asked: bool,
    is_done: bool,
    request_being_sent: Weak<()>,
    connection: Option<Waker>,
}

/// Why a request has got no answer.
pub enum SendError {
    /// The server has not taken the request, so it is safe to send it again.
    NotTaken(hyper::Error),
    /// The server has closed an idle connection just as a request was sent that changes nothing.
    ClosedAsIdle(hyper::Error),
    /// The server may have acted on the request.
    Reset(hyper::Error),
    CallerBrokeOff,
}

impl Http1 {
    pub async fn open(socket: Socket) -> anyhow::Result<Self> {
        let socket = SharedSocket::new(socket);
        socket.state().ignores_write_errors = true;
        let (sender, mut connection) = http1::Builder::new()
            .preserve_header_case(true)
            .allow_obsolete_multiline_headers_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .max_headers(MAX_HEADERS)
            .max_buf_size(MAX_HEAD_BYTES)
            .handshake(TokioIo::new(socket.clone()))
            .await?;

        let half_close = Arc::new(HalfClose::default());
        let (asked, shared) = (half_close.clone(), socket.clone());
        let task = tokio::spawn(async move {
            let drive = |context: &mut Context<'_>| {
                let outcome = Pin::new(&mut connection).poll(context);
                asked.carry_out(context, &socket);
                outcome
            };
            let outcome = poll_fn(drive).await;
            // Taking the socket also closes it after a failure, while the pool may still hold this connection.
            let mut socket = socket.take().filter(|_| outcome.is_ok())?;
            socket.unread(&connection.into_parts().read_buf);
            Some(socket)
        });
        Ok(Self { sender, half_close, task, socket: shared })
    }

    /// Takes the socket from hyper, which frees its buffers. Gives `None` unless it is between two requests.
    pub fn into_idle_socket(self) -> Option<Socket> {
        let is_between_requests = self.sender.is_ready() && !self.socket.state().is_write_blocked;
        if is_between_requests { self.socket.take() } else { None }
    }

    pub fn send(&mut self, head: &Parts, body: &RequestBody) -> impl Future<Output = Sent> + use<> {
        let mut upload = body.upload();
        self.half_close.state().request_being_sent = Arc::downgrade(upload.is_sending.insert(Arc::new(())));
        self.sender.try_send_request(Request::from_parts(message::as_http_1(head, !upload.is_end_stream()), upload))
    }
}

impl Http2 {
    /// Gives `None` if the server answers in something other than HTTP/2.
    pub async fn open(socket: Socket) -> anyhow::Result<Option<Self>> {
        let socket = SharedSocket::new(socket);
        let (waiting, first_byte) = oneshot::channel();
        socket.state().first_byte = Some(waiting);
        socket.state().ignores_write_errors = true;
        let (sender, connection) = http2::Builder::new(TokioExecutor::new())
            .initial_stream_window_size(STREAM_WINDOW)
            .initial_connection_window_size(CONNECTION_WINDOW)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buf_size(SEND_BUFFER)
            .handshake(TokioIo::new(GatheredWrites::new(socket)))
            .await?;
        let connection = Arc::new(Mutex::new(Some(connection)));
        let of_task = connection.clone();
        tokio::spawn(poll_fn(move |context| {
            let mut open = of_task.lock().unwrap_or_else(PoisonError::into_inner);
            open.take_if(|connection| Pin::new(connection).poll(context).is_ready());
            if open.is_some() { Poll::Pending } else { Poll::Ready(()) }
        }));

        let first_byte = timeout(HANDSHAKE_TIMEOUT, first_byte).await.context("it does not answer in HTTP/2")?;
        // A server opens with its SETTINGS, a frame whose length starts with a zero.
        let is_http_2 = first_byte.ok().context("it has closed the connection")? == 0;
        Ok(is_http_2.then(|| Self { sender, streams: Arc::new(()), connection }))
    }

    /// How many streams the server takes at once.
    pub fn servers_limit(&self) -> usize {
        let connection = self.connection.lock().unwrap_or_else(PoisonError::into_inner);
        connection.as_ref().map_or(0, Http2Connection::current_max_send_streams)
    }

    pub fn send(&mut self, head: &Parts, body: &RequestBody) -> impl Future<Output = Sent> + use<> {
        self.sender.try_send_request(Request::from_parts(message::as_http_2(head), body.upload()))
    }
}

pub(super) type Sent = Result<Response<Incoming>, TrySendError<Request<Upload>>>;

impl HalfClose {
    fn state(&self) -> MutexGuard<'_, HalfCloseState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn ask(&self) {
        let mut state = self.state();
        state.is_asked = true;
        if let Some(connection) = state.connection.take() {
            connection.wake();
        }
    }

    pub fn is_asked(&self) -> bool {
        self.state().is_asked
    }

    /// The connection's task calls this after hyper has written all that it can.
    fn carry_out(&self, context: &mut Context<'_>, socket: &SharedSocket) {
        let mut state = self.state();
        if !state.is_asked {
            state.connection.get_or_insert_with(|| context.waker().clone());
            return;
        }
        let is_written = state.request_being_sent.strong_count() == 0 && !socket.state().is_write_blocked;
        if is_written
            && !state.is_done
            && let Ok(socket) = socket.state().socket()
        {
            state.is_done = socket.poll_shutdown(context).is_ready();
        }
    }
}

impl SendError {
    pub(super) fn of(error: TrySendError<Request<Upload>>, body: &RequestBody, may_be_closed_as_idle: bool) -> Self {
        let is_unsent = error.message().is_some();
        let error = error.into_error();
        // After a GOAWAY, h2 gives its error only to the streams that the server has not taken.
        let is_refused = error.source().and_then(|cause| cause.downcast_ref::<h2::Error>()).is_some_and(|error| {
            error.is_remote() && (error.is_go_away() || error.reason() == Some(h2::Reason::REFUSED_STREAM))
        });
        if body.has_failed() {
            Self::CallerBrokeOff
        } else if is_unsent || is_refused {
            Self::NotTaken(error)
        } else if may_be_closed_as_idle && !error.is_parse() {
            Self::ClosedAsIdle(error)
        } else {
            Self::Reset(error)
        }
    }

    /// Whether the request is sent again whatever its route says, if that has happened `repeats` times already.
    pub fn is_repeated_after(&self, repeats: u32) -> bool {
        match self {
            Self::NotTaken(_) => repeats < MAX_REPEATS,
            // The request may instead have crashed the server, so it gets only one more chance to.
            Self::ClosedAsIdle(_) => repeats == 0,
            Self::Reset(_) | Self::CallerBrokeOff => false,
        }
    }

    /// `server` is what to call the other end.
    pub fn into_refusal(self, server: &str) -> Refusal {
        match self {
            Self::CallerBrokeOff => Refusal::new(Reason::BadRequest, "its body is incomplete or wrongly framed"),
            Self::NotTaken(error) | Self::ClosedAsIdle(error) | Self::Reset(error) => {
                Refusal::new(Reason::Reset, format!("{server} gave no answer: {:#}", anyhow::Error::new(error)))
            }
        }
    }
}
