//! What can end a request from outside: its timeouts, and an intention that has changed.

use std::{
    future::pending,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use moorline_model::routing::route::Timeouts;
use tokio::time::sleep;

use super::{
    in_flight::InFlight,
    refusal::{Reason, Refusal},
};

/// As a future, this gives the cause once the request must end.
pub struct Watchdog {
    timeout: Option<BoxFuture<'static, Refusal>>,
    pub denial: Option<BoxFuture<'static, Refusal>>,
}

impl Watchdog {
    pub fn new(timeouts: Timeouts, in_flight: &Arc<InFlight>) -> Self {
        let mut watchdog = Self { timeout: None, denial: None };
        if timeouts != Timeouts::default() {
            let in_flight = in_flight.clone();
            watchdog.timeout = Some(Box::pin(async move {
                tokio::select! {
                    refusal = await_request_timeout(timeouts.request, &in_flight) => refusal,
                    refusal = await_idle_timeout(timeouts.idle, &in_flight) => refusal,
                }
            }));
        }
        watchdog
    }

    /// A connection that has been upgraded lasts for as long as its ends want.
    pub(super) fn stop_timeouts(&mut self) {
        self.timeout = None;
    }
}

impl Future for Watchdog {
    type Output = Refusal;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Refusal> {
        let Self { timeout, denial } = self.get_mut();
        for cause in [denial, timeout] {
            if let Some(future) = cause
                && let Poll::Ready(refusal) = future.as_mut().poll(context)
            {
                *cause = None;
                return Poll::Ready(refusal);
            }
        }
        Poll::Pending
    }
}

async fn await_request_timeout(limit: Option<Duration>, in_flight: &InFlight) -> Refusal {
    let Some(limit) = limit else { return pending().await };
    in_flight.request_has_ended.wait().await;
    sleep(limit).await;
    Refusal::new(Reason::Timeout, format!("the answer took longer than the request timeout of {limit:?}"))
}

async fn await_idle_timeout(limit: Option<Duration>, in_flight: &InFlight) -> Refusal {
    let Some(limit) = limit else { return pending().await };
    while let Some(left) = limit.checked_sub(in_flight.last_activity().elapsed()) {
        sleep(left).await;
    }
    // Once the request is whole, it is the server that has been silent.
    let reason = if in_flight.request_has_ended.initialized() { Reason::Timeout } else { Reason::Idle };
    Refusal::new(reason, format!("nothing was sent for the idle timeout of {limit:?}"))
}
