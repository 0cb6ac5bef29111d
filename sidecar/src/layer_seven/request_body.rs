//! A request's body. It is streamed, and its start is kept, so that a retry can send it again.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{
    BodyError,
    in_flight::{Flow, InFlight},
    message,
};

/// This much is kept of a request whose route has retries.
const KEPT_FOR_RETRIES: usize = 1 << 20;
/// This much is kept of any other, for the case that its connection closes before the server has taken it.
const KEPT_ALWAYS: usize = 16 << 10;
/// All requests together keep no more than this.
const KEPT_IN_ALL: usize = 16 << 20;
/// About this much memory goes to each frame, beside its data.
const FRAME_OVERHEAD: usize = 128;

static KEPT: AtomicUsize = AtomicUsize::new(0);

/// This is `None` inside for a request without a body.
pub struct RequestBody(Option<Arc<Mutex<Source>>>);

struct Source {
    incoming: Incoming,
    size: SizeHint,
    flow: Flow,
    has_ended: bool,
    has_failed: bool,
    /// Only the try with this number may read.
    present_try: u32,
    kept: VecDeque<Frame<Bytes>>,
    /// How many of the kept frames the present try has sent.
    sent: usize,
    kept_bytes: usize,
    /// This is `None` once the body cannot be sent again.
    limit: Option<usize>,
}

/// The body as one try sends it.
pub(super) struct Upload {
    source: Option<Arc<Mutex<Source>>>,
    number: u32,
    /// hyper drops a body once it has sent it, which the other holder of this can tell.
    pub is_sending: Option<Arc<()>>,
}

fn lock(source: &Mutex<Source>) -> MutexGuard<'_, Source> {
    source.lock().unwrap_or_else(PoisonError::into_inner)
}

impl RequestBody {
    pub(super) fn new(incoming: Incoming, in_flight: &Arc<InFlight>) -> Self {
        if incoming.is_end_stream() {
            let _ = in_flight.request_has_ended.set(());
            return Self(None);
        }
        Self(Some(Arc::new(Mutex::new(Source {
            size: incoming.size_hint(),
            incoming,
            flow: Flow::new(in_flight.clone()),
            has_ended: false,
            has_failed: false,
            present_try: 0,
            kept: VecDeque::new(),
            sent: 0,
            kept_bytes: 0,
            limit: Some(KEPT_ALWAYS),
        }))))
    }

    fn source(&self) -> Option<MutexGuard<'_, Source>> {
        self.0.as_deref().map(lock)
    }

    /// This is called before the first try.
    pub fn keep_for_retries(&self) {
        if let Some(mut source) = self.source() {
            source.limit = Some(KEPT_FOR_RETRIES);
        }
    }

    /// Takes the body from the present try, so that another can send it. It does not if part of it is no longer there.
    pub fn rewind(&self) -> bool {
        let Some(mut source) = self.source() else { return true };
        if source.limit.is_none() || source.has_failed {
            return false;
        }
        source.present_try += 1;
        source.sent = 0;
        true
    }

    /// Whether the caller has broken the body off, or has framed it wrongly.
    pub(super) fn has_failed(&self) -> bool {
        self.source().is_some_and(|source| source.has_failed)
    }

    pub(super) fn upload(&self) -> Upload {
        let number = self.source().map_or(0, |source| source.present_try);
        Upload { source: self.0.clone(), number, is_sending: None }
    }
}

/// No try can follow, so the last one alone needs the body.
impl Drop for RequestBody {
    fn drop(&mut self) {
        if let Some(mut source) = self.source() {
            source.stop_keeping();
        }
    }
}

impl Source {
    fn poll_frame(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        if let Some(frame) = self.kept.get(self.sent).map(copy_of) {
            self.sent += 1;
            if self.limit.is_none() {
                self.stop_keeping();
            }
            return Poll::Ready(Some(Ok(frame)));
        }
        if self.has_ended {
            return Poll::Ready(None);
        }

        self.flow.note_receiver_asks();
        let mut frame = match ready!(Pin::new(&mut self.incoming).poll_frame(context)) {
            Some(Ok(frame)) => frame,
            Some(Err(error)) => {
                self.has_failed = true;
                return Poll::Ready(Some(Err(error.into())));
            }
            None => {
                self.note_end();
                return Poll::Ready(None);
            }
        };
        self.flow.note_frame_passed_on();
        self.flow.in_flight.log(|logged| logged.bytes_received += length_of(&frame) as u64);
        if let Some(trailers) = frame.trailers_mut() {
            message::remove_every_spelling(trailers, message::CLIENT_CERTIFICATE);
        }
        if frame.is_trailers() || self.incoming.is_end_stream() {
            self.note_end();
        }
        self.keep(&frame);
        Poll::Ready(Some(Ok(frame)))
    }

    fn note_end(&mut self) {
        self.has_ended = true;
        self.flow.note_receiver_asks();
        let _ = self.flow.in_flight.request_has_ended.set(());
    }

    fn keep(&mut self, frame: &Frame<Bytes>) {
        let Some(limit) = self.limit else { return };
        let cost = length_of(frame) + FRAME_OVERHEAD;
        // The frames' overhead has room of its own, so that a body of just the limit is kept too.
        let is_within_limit = self.size.lower() <= limit as u64 && self.kept_bytes + cost <= limit + limit / 16;
        if !is_within_limit || KEPT.load(Relaxed) + cost > KEPT_IN_ALL {
            return self.stop_keeping();
        }
        KEPT.fetch_add(cost, Relaxed);
        self.kept_bytes += cost;
        // The data is copied, because a small part of hyper's buffer would keep the whole of it in memory.
        self.kept.push_back(copy_of(frame).map_data(|data| Bytes::copy_from_slice(&data)));
        self.sent += 1;
    }

    /// Frees what the present try has sent already.
    fn stop_keeping(&mut self) {
        self.limit = None;
        self.kept.drain(..std::mem::take(&mut self.sent));
        if self.kept.is_empty() {
            KEPT.fetch_sub(std::mem::take(&mut self.kept_bytes), Relaxed);
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        KEPT.fetch_sub(self.kept_bytes, Relaxed);
    }
}

pub(super) fn length_of(frame: &Frame<Bytes>) -> usize {
    frame.data_ref().map_or(0, Bytes::len)
}

fn copy_of(frame: &Frame<Bytes>) -> Frame<Bytes> {
    match frame.trailers_ref() {
        Some(trailers) => Frame::trailers(trailers.clone()),
        None => Frame::data(frame.data_ref().cloned().unwrap_or_default()),
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Some(mut source) = self.source.as_deref().map(lock) else { return Poll::Ready(None) };
        if source.present_try != self.number {
            return Poll::Ready(Some(Err("a retry has taken the body".into())));
        }
        if source.flow.in_flight.is_cut() {
            return Poll::Ready(Some(Err("the sidecar has ended the request".into())));
        }
        source.poll_frame(context)
    }

    fn is_end_stream(&self) -> bool {
        let Some(source) = self.source.as_deref().map(lock) else { return true };
        source.present_try == self.number && source.has_ended && source.sent == source.kept.len()
    }

    /// hyper asks this only before the first frame.
    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Some(source) => lock(source).size,
            None => SizeHint::with_exact(0),
        }
    }
}
