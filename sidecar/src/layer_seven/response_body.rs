//! A response's body, which holds all that its request needs until it has ended.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};

use super::{
    BodyError,
    in_flight::{Flow, InFlight},
    request_body::length_of,
    server::Reply,
};

pub(super) struct ResponseBody {
    content: Content,
    flow: Flow,
}

enum Content {
    /// The sidecar's own reply. It is empty once it has been sent.
    Text(Bytes),
    Upstream(Incoming, Box<Reply>),
}

impl ResponseBody {
    pub fn text(text: Bytes, in_flight: Arc<InFlight>) -> Self {
        in_flight.log(|logged| logged.bytes_sent = text.len() as u64);
        Self { content: Content::Text(text), flow: Flow::new(in_flight) }
    }

    pub fn from_upstream(body: Incoming, reply: Reply, in_flight: Arc<InFlight>) -> Self {
        Self { content: Content::Upstream(body, Box::new(reply)), flow: Flow::new(in_flight) }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = BodyError;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, BodyError>>> {
        let Self { content, flow } = self.get_mut();
        let (body, reply) = match content {
            Content::Text(text) if text.is_empty() => return Poll::Ready(None),
            Content::Text(text) => return Poll::Ready(Some(Ok(Frame::data(std::mem::take(text))))),
            Content::Upstream(body, reply) => (body, reply),
        };
        // The status has been sent, so only a reset can still tell the caller that the body is not whole.
        if let Poll::Ready(refusal) = Pin::new(&mut reply.watchdog).poll(context) {
            flow.in_flight.note_refusal(&refusal);
            return Poll::Ready(Some(Err("the sidecar has ended the response".into())));
        }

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
            Content::Upstream(body, _) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.content {
            Content::Text(text) => SizeHint::with_exact(text.len() as u64),
            Content::Upstream(body, _) => body.size_hint(),
        }
    }
}
