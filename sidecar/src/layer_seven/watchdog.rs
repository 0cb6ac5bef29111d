//! What can end a request from outside: its timeouts, and an intention that has changed.

use std::{
    future::pending,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use moorline_model::routing::route::Timeouts;
use tokio::{sync::SetOnce, time::sleep};

use super::{
    in_flight::InFlight,
    refusal::{Reason, Refusal},
};

/// As a future, this gives the cause once the request must end.
#[derive(Default)]
pub struct Watchdog {
    timeout: Option<BoxFuture<'static, Refusal>>,
    pub denial: Option<BoxFuture<'static, Refusal>>,
}

impl Watchdog {
    pub fn new(timeouts: Timeouts, in_flight: &Arc<InFlight>) -> Self {
        let mut watchdog = Self::default();
        if timeouts != Timeouts::default() {
            let (request_has_ended, in_flight) = (in_flight.request_has_ended.clone(), Arc::downgrade(in_flight));
            watchdog.timeout = Some(Box::pin(async move {
                tokio::select! {
                    refusal = await_request_timeout(timeouts.request, &request_has_ended) => refusal,
                    refusal = await_idle_timeout(timeouts.idle, &in_flight) => refusal,
                }
            }));
        }
        watchdog
    }

    pub(super) fn has_timeouts(&self) -> bool {
        self.timeout.is_some()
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

async fn await_request_timeout(limit: Option<Duration>, request_has_ended: &SetOnce<()>) -> Refusal {
    let Some(limit) = limit else { return pending().await };
    request_has_ended.wait().await;
    sleep(limit).await;
    Refusal::new(Reason::Timeout, format!("the answer took longer than the request timeout of {limit:?}"))
}

async fn await_idle_timeout(limit: Option<Duration>, in_flight: &Weak<InFlight>) -> Refusal {
    let Some(limit) = limit else { return pending().await };
    while let Some(request) = in_flight.upgrade() {
        let Some(left) = limit.checked_sub(request.last_activity().elapsed()) else {
            // Once the request is whole, it is the server that has been silent.
            let reason = if request.request_has_ended.initialized() { Reason::Timeout } else { Reason::Idle };
            return Refusal::new(reason, format!("nothing was sent for the idle timeout of {limit:?}"));
        };
        // The watchdog must not keep its request from ending.
        drop(request);
        sleep(left).await;
    }
    pending().await
}
