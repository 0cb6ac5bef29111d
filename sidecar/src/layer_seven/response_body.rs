//! A response's body, which holds all that its request needs until it has ended.

use std::{
    pin::Pin,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{
    BodyError,
    in_flight::{Flow, InFlight},
    request_body::length_of,
    server::Reply,
    watchdog::Watchdog,
};

pub(super) struct ResponseBody {
    content: Content,
    flow: Flow,
}

enum Content {
    /// The sidecar's own reply. It is empty once it has been sent.
    Text(Bytes),
    Upstream(Arc<Shared>),
}

/// This is `None` inside once the response has been cut.
struct Shared(Mutex<Option<Streaming>>);

struct Streaming {
    body: Incoming,
    reply: Reply,
    receiver: Option<Waker>,
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, Option<Streaming>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ResponseBody {
    pub fn text(text: Bytes, in_flight: Arc<InFlight>) -> Self {
        in_flight.log(|logged| logged.bytes_sent = text.len() as u64);
        Self { content: Content::Text(text), flow: Flow::new(in_flight) }
    }

    pub fn from_upstream(body: Incoming, mut reply: Reply, in_flight: Arc<InFlight>) -> Self {
        // A body is polled only while its receiver reads. A timeout must hold also when that stalls, and a denial also for
        // an upload that outlasts its response. Only then does the watchdog need a task of its own.
        let needs_task = reply.watchdog.has_timeouts() || !in_flight.request_has_ended.initialized();
        let watchdog = needs_task.then(|| std::mem::take(&mut reply.watchdog));
        let shared = Arc::new(Shared(Mutex::new(Some(Streaming { body, reply, receiver: None }))));
        if let Some(watchdog) = watchdog {
            in_flight.run_beside(cut_when_told(watchdog, Arc::downgrade(&shared), Arc::downgrade(&in_flight)));
        }
        Self { content: Content::Upstream(shared), flow: Flow::new(in_flight) }
    }
}

async fn cut_when_told(watchdog: Watchdog, response: Weak<Shared>, in_flight: Weak<InFlight>) {
    let refusal = watchdog.await;
    if let Some(in_flight) = in_flight.upgrade() {
        in_flight.cut(&refusal);
    }
    if let Some(response) = response.upgrade()
        && let Some(Streaming { receiver: Some(receiver), .. }) = response.lock().take()
    {
        receiver.wake();
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { content, flow } = self.get_mut();
        let mut streaming = match content {
            Content::Text(text) if text.is_empty() => return Poll::Ready(None),
            Content::Text(text) => return Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
            Content::Upstream(shared) => shared.lock(),
        };
        if let Some(Streaming { reply, .. }) = &mut *streaming
            && let Poll::Ready(refusal) = Pin::new(&mut reply.watchdog).poll(context)
        {
            flow.in_flight.cut(&refusal);
            *streaming = None;
        }
        // The status has been sent, so only a reset can still tell the caller that the body is not whole.
        let Some(Streaming { body, receiver, .. }) = &mut *streaming else {
            return Poll::Ready(Some(Err("the sidecar has ended the response".into())));
        };

        receiver.get_or_insert_with(|| context.waker().clone());
        flow.note_receiver_asks();
        let frame = ready!(Pin::new(body).poll_frame(context));
        if let Some(Ok(frame)) = &frame {
            flow.note_frame_passed_on();
            flow.in_flight.log(|logged| logged.bytes_sent += length_of(frame) as u64);
            if let Some(trailers) = frame.trailers_ref() {
                flow.in_flight.note_trailers(trailers);
            }
        }
        Poll::Ready(frame.map(|frame| frame.map_err(BodyError::from)))
    }

    fn is_end_stream(&self) -> bool {
        match &self.content {
            Content::Text(text) => text.is_empty(),
            Content::Upstream(shared) => shared.lock().as_ref().is_some_and(|streaming| streaming.body.is_end_stream()),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Text(text) => SizeHint::with_exact(text.len() as u64),
            Content::Upstream(shared) => {
                shared.lock().as_ref().map(|streaming| streaming.body.size_hint()).unwrap_or_default()
            }
        }
    }
}
