//! One sidecar's stream.

use std::{
    collections::HashMap,
    pin::Pin,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use futures::{Stream, stream};
use moorline_stream::{
    key::Key,
    wire::{self, Subscription, Update},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tonic::{Request, Status, Streaming};

use crate::{
    hub::{Hub, OverLimit, Subscriber, outbox::Outbox},
    metrics::{Metrics, Refusal},
};

pub(crate) type Updates = Pin<Box<dyn Stream<Item = Result<Update, Status>> + Send>>;

/// All open streams.
pub(crate) struct Sessions {
    hub: Arc<Hub>,
    pub metrics: Metrics,
    next_stream: AtomicU64,
    callers: Mutex<HashMap<u64, Caller>>,
}

#[derive(Clone)]
pub(crate) struct Caller {
    /// The service in the sidecar's certificate.
    pub service: Arc<str>,
    /// This is only the sidecar's own word.
    pub pod_uid: String,
}

impl Sessions {
    pub fn new(hub: Arc<Hub>, metrics: Metrics) -> Arc<Self> {
        Arc::new(Self { hub, metrics, next_stream: AtomicU64::new(0), callers: Mutex::default() })
    }

    pub fn callers(&self) -> MutexGuard<'_, HashMap<u64, Caller>> {
        self.callers.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Serves a sidecar of `service`. The stream ends in good order when `closing` is cancelled.
    pub fn open(
        self: &Arc<Self>,
        service: Arc<str>,
        request: Request<Streaming<Subscription>>,
        closing: CancellationToken,
    ) -> Result<Updates, Status> {
        if !self.hub.cluster().is_complete() {
            self.metrics.refused(Refusal::NotReady);
            return Err(Status::unavailable("not known yet: this replica has not read the cluster and Consul"));
        }
        let pod_uid = request.metadata().get(wire::POD_UID_HEADER).and_then(|value| value.to_str().ok());
        let stream = self.next_stream.fetch_add(1, Relaxed);
        self.callers().insert(stream, Caller { service: service.clone(), pod_uid: pod_uid.unwrap_or_default().into() });

        let outbox = Arc::new(Outbox::default());
        let subscriber = Subscriber { stream, service, outbox: outbox.clone() };
        let session = Session { sessions: self.clone(), subscriber, keys: HashMap::new() };
        // A task of its own reads the requests, as the updates stand still while the sidecar does not read them.
        let reading = AbortOnDropHandle::new(tokio::spawn(session.read_all(request.into_inner())));
        let sending = Sending { outbox, reading, closing, metrics: self.metrics.clone() };
        Ok(Box::pin(stream::try_unfold(sending, Sending::next)))
    }
}

struct Sending {
    outbox: Arc<Outbox>,
    reading: AbortOnDropHandle<Status>,
    closing: CancellationToken,
    metrics: Metrics,
}

impl Sending {
    async fn next(mut self) -> Result<Option<(Update, Self)>, Status> {
        let update = tokio::select! {
            biased;
            () = self.closing.cancelled() => return Ok(None),
            ended = &mut self.reading => return Err(ended.unwrap_or_else(|error| Status::internal(error.to_string()))),
            update = self.outbox.next() => update,
        };
        self.metrics.updates.inc();
        Ok(Some((update, self)))
    }
}

/// Dropping this ends all of the stream's subscriptions.
struct Session {
    sessions: Arc<Sessions>,
    subscriber: Subscriber,
    /// The key of each subscription, or `None` for one that was refused.
    keys: HashMap<u64, Option<Arc<Key>>>,
}

impl Session {
    /// Gives the reason for which the stream ends.
    async fn read_all(mut self, mut requests: Streaming<Subscription>) -> Status {
        loop {
            let subscription = match requests.message().await {
                Ok(Some(subscription)) => subscription,
                Ok(None) => return Status::cancelled("the sidecar has closed its side of the stream"),
                Err(status) => return status,
            };
            self.end(subscription.id);
            if !subscription.key.is_empty() {
                if self.keys.len() >= wire::MAX_SUBSCRIPTIONS {
                    self.sessions.metrics.refused(Refusal::Limit);
                    let limit = wire::MAX_SUBSCRIPTIONS;
                    return Status::resource_exhausted(format!("a stream may have {limit} subscriptions at most"));
                }
                let key = self.begin(&subscription);
                self.keys.insert(subscription.id, key);
            }
            // Many requests can arrive in one read, and other streams must get their turn between them.
            tokio::task::consume_budget().await;
        }
    }

    fn begin(&self, subscription: &Subscription) -> Option<Arc<Key>> {
        let refuse = |refusal, reason| {
            self.sessions.metrics.refused(refusal);
            self.subscriber.outbox.put_refusal(subscription.id, reason);
            None
        };
        let key = match serde_json::from_slice(&subscription.key) {
            Ok(Key::Consul(key)) if key.name().is_empty() => return refuse(Refusal::UnknownKey, "the key has no name"),
            Ok(key) => key,
            Err(_) => return refuse(Refusal::UnknownKey, "this replica does not know the key"),
        };
        match self.sessions.hub.subscribe(&self.subscriber, subscription.id, key, !subscription.is_resumed) {
            Ok(key) => Some(key),
            Err(OverLimit) => refuse(Refusal::Limit, "this service's sidecars have asked the replica for too much"),
        }
    }

    fn end(&mut self, id: u64) {
        if let Some(Some(key)) = self.keys.remove(&id) {
            self.sessions.hub.unsubscribe(&self.subscriber, id, &key);
        }
        self.subscriber.outbox.withdraw(id);
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for (id, key) in &self.keys {
            if let Some(key) = key {
                self.sessions.hub.unsubscribe(&self.subscriber, *id, key);
            }
        }
        self.sessions.callers().remove(&self.subscriber.stream);
    }
}
