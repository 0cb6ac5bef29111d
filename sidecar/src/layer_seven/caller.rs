//! What a caller's connection and the requests on it know of each other.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio_util::sync::CancellationToken;

use super::{client::HalfClose, server::Reply};
use crate::metrics::RequestMeter;

pub(super) struct Caller {
    pub meter: RequestMeter,
    /// Once this is cancelled, the connection takes no new request, and closes when it has answered those that it has.
    pub closing: CancellationToken,
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    pub requests_in_flight: usize,
    pub requests_begun: u64,
    /// The bodies whose receiver has yet to ask for more.
    pub blocked_bodies: usize,
    /// The reply after which the connection no longer speaks HTTP.
    pub upgrade: Option<Reply>,
    has_half_closed: bool,
    /// The connection that has the present request of an HTTP/1 caller.
    upstream: Option<Arc<HalfClose>>,
}

impl Caller {
    pub fn new(meter: RequestMeter, closing: CancellationToken) -> Arc<Self> {
        Arc::new(Self { meter, closing, state: Mutex::default() })
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// A caller that has closed its sending half may be gone, or may be waiting for its answer. Only the app can decide what
/// to make of that, so the half-close is passed on to it.
impl State {
    pub fn has_half_closed(&self) -> bool {
        self.has_half_closed
    }

    pub fn can_pass_on_half_close(&self) -> bool {
        self.upstream.is_some()
    }

    pub fn note_half_close(&mut self) {
        self.has_half_closed = true;
        if let Some(upstream) = &self.upstream {
            upstream.ask();
        }
    }

    pub fn set_upstream(&mut self, upstream: &Arc<HalfClose>) {
        if self.has_half_closed {
            upstream.ask();
        }
        self.upstream = Some(upstream.clone());
    }

    pub fn forget_upstream(&mut self, upstream: &Arc<HalfClose>) {
        self.upstream.take_if(|present| Arc::ptr_eq(present, upstream));
    }
}
