//! One request, from its head until both its bodies have ended. It holds its room in memory, and is counted at its end.

use std::sync::{
    Arc, Mutex, MutexGuard, PoisonError,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use http::{HeaderMap, StatusCode, request::Parts};
use tokio::{sync::SetOnce, time::Instant};
use tokio_util::task::AbortOnDropHandle;

use super::{
    access_log::Logged,
    caller::Caller,
    message,
    refusal::{ERROR_HEADER, Reason, Refusal},
};
use crate::metrics::{Peer, RequestOutcome, traffic::Tally};

/// All requests in flight may take this much together, which is room for about 4,000 small ones.
const ROOM: usize = 32 << 20;
/// About this much is needed to carry a request, beside two copies of its head.
const BASE_COST: usize = 8 << 10;
/// The last quarter of the room is kept for connections that have fewer requests than this.
const FAIR_SHARE: usize = 32;

static ROOM_TAKEN: AtomicUsize = AtomicUsize::new(0);

pub struct InFlight {
    pub(super) caller: Arc<Caller>,
    pub(super) request_has_ended: Arc<SetOnce<()>>,
    started: Instant,
    /// This is `None` for a request that has found no room.
    room: Option<usize>,
    state: Mutex<State>,
}

struct State {
    last_activity: Instant,
    outcome: RequestOutcome,
    /// This is `None` until the handler has named it, and again once the request has been counted as failed.
    tally: Option<Tally>,
    logged: Option<Box<Logged>>,
    is_cut: bool,
    task: Option<AbortOnDropHandle<()>>,
}

impl InFlight {
    pub(super) fn begin(caller: &Arc<Caller>, head: &Parts, logged: Option<Logged>) -> Arc<Self> {
        let mut of_caller = caller.state();
        let limit = if of_caller.requests_in_flight < FAIR_SHARE { ROOM } else { ROOM / 4 * 3 };
        of_caller.requests_in_flight += 1;
        of_caller.requests_begun += 1;

        let cost = BASE_COST + 2 * message::size_of_head(head);
        let taken = ROOM_TAKEN.fetch_update(Relaxed, Relaxed, |taken| (taken + cost <= limit).then_some(taken + cost));
        let started = Instant::now();
        Arc::new(Self {
            caller: caller.clone(),
            request_has_ended: Arc::default(),
            started,
            room: taken.is_ok().then_some(cost),
            state: Mutex::new(State {
                last_activity: started,
                outcome: RequestOutcome::default(),
                tally: None,
                logged: logged.map(Box::new),
                is_cut: false,
                task: None,
            }),
        })
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn has_room(&self) -> bool {
        self.room.is_some()
    }

    /// Has the connection close once it has answered the requests that it has.
    pub fn close_connection(&self) {
        self.caller.closing.cancel();
    }

    /// `note` runs only while the access log is on.
    pub fn log(&self, note: impl FnOnce(&mut Logged)) {
        if let Some(logged) = &mut self.state().logged {
            note(logged);
        }
    }

    /// Counts the request, and later its outcome.
    pub fn count_in(&self, tally: Tally) {
        tally.note_request();
        self.state().tally = Some(tally);
    }

    pub(super) fn note_refusal(&self, refusal: &Refusal) {
        match (self.state().tally.take(), &refusal.reason) {
            (Some(tally), Reason::Denied | Reason::NotFound) => tally.note_denied(refusal.detail()),
            (None, _) | (_, Reason::Redirect(_)) => {}
            (Some(tally), _) => tally.note_undelivered(refusal.detail()),
        }
        refusal.report(self.caller.meter.peer());
        self.log(|logged| logged.refusal = Some(refusal.reason.name()));
    }

    /// Has nothing more of either body passed on.
    pub(super) fn cut(&self, refusal: &Refusal) {
        self.note_refusal(refusal);
        self.state().is_cut = true;
    }

    pub(super) fn is_cut(&self) -> bool {
        self.state().is_cut
    }

    /// Runs `task` until the request has ended.
    pub(super) fn run_beside(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.state().task = Some(AbortOnDropHandle::new(tokio::spawn(task)));
    }

    pub fn note_target(&self, name: &str) {
        self.state().outcome.target = name.into();
    }

    pub(super) fn note_response(&self, status: StatusCode, headers: &HeaderMap) {
        self.state().outcome.status = Some(status);
        self.note_who_has_answered(status, headers);
        self.log(|logged| logged.response_headers = headers.clone());
        self.note_trailers(headers);
        self.note_activity();
    }

    fn note_who_has_answered(&self, status: StatusCode, headers: &HeaderMap) {
        let state = &mut *self.state();
        let Some(tally) = &state.tally else { return };
        // An app may hand on the header that its own sidecar has given it, which says nothing of this request.
        let is_from_an_app = matches!(self.caller.meter.peer(), Peer::Caller(_));
        let header = headers.get(ERROR_HEADER).and_then(|value| value.to_str().ok()).filter(|_| !is_from_an_app);
        match header.and_then(|text| text.strip_prefix("inbound ")) {
            None if !is_from_an_app && is_denial_by_envoy(status, headers) => {
                tally.note_denied("the callee's Envoy has denied it")
            }
            None => return tally.note_passed(),
            Some("denied") => tally.note_denied("the callee's sidecar has denied it"),
            Some(reason) => tally.note_undelivered(&format!("the callee's sidecar has answered: {reason}")),
        }
        state.tally = None;
    }

    pub(super) fn note_trailers(&self, trailers: &HeaderMap) {
        if let Some(grpc_status) = message::grpc_status(trailers) {
            self.state().outcome.grpc_status = Some(grpc_status);
        }
    }

    pub(super) fn note_activity(&self) {
        self.state().last_activity = Instant::now();
    }

    pub(super) fn last_activity(&self) -> Instant {
        self.state().last_activity
    }
}

/// Envoy answers a request that its intentions deny with this text, and without the time that it adds to an app's answer.
fn is_denial_by_envoy(status: StatusCode, headers: &HeaderMap) -> bool {
    const TEXT: &str = "RBAC: access denied";
    let has = |name: &str, value: &str| headers.get(name).is_some_and(|found| found == value);
    let is_that_text = status == StatusCode::FORBIDDEN && has("content-length", &TEXT.len().to_string());
    (is_that_text || has("grpc-message", TEXT))
        && has("server", "envoy")
        && !headers.contains_key("x-envoy-upstream-service-time")
}

impl Drop for InFlight {
    fn drop(&mut self) {
        ROOM_TAKEN.fetch_sub(self.room.unwrap_or(0), Relaxed);
        self.caller.state().requests_in_flight -= 1;
        let outcome = std::mem::take(&mut self.state().outcome);
        if let Some(tally) = &self.state().tally
            && outcome.is_server_error()
        {
            tally.note_error_of_app();
        }
        let (meter, duration) = (&self.caller.meter, self.started.elapsed());
        self.log(|logged| logged.write(&outcome, matches!(meter.peer(), Peer::Caller(_)), duration));
        meter.count(outcome, duration);
    }
}

/// Tells a body's connection whether its receiver keeps it waiting. Those connections go first when memory is short.
pub(super) struct Flow {
    pub in_flight: Arc<InFlight>,
    is_blocked: bool,
}

impl Flow {
    pub fn new(in_flight: Arc<InFlight>) -> Self {
        Self { in_flight, is_blocked: false }
    }

    pub fn note_receiver_asks(&mut self) {
        if std::mem::take(&mut self.is_blocked) {
            self.in_flight.caller.state().blocked_bodies -= 1;
        }
    }

    pub fn note_frame_passed_on(&mut self) {
        self.in_flight.note_activity();
        if !std::mem::replace(&mut self.is_blocked, true) {
            self.in_flight.caller.state().blocked_bodies += 1;
        }
    }
}

impl Drop for Flow {
    fn drop(&mut self) {
        self.note_receiver_asks();
    }
}
