//! The `Limits` on the requests and connections to one target, and the budget for their retries.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Context;
use moorline_model::routing::upstream_config::Limits;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::layer_seven::refusal::{Reason, Refusal};

/// This many requests may always be retrying at once, and beyond that one in five. More would add to an overload.
const MIN_RETRIES: usize = 3;
const REQUESTS_PER_RETRY: usize = 5;

/// The key is an upstream's name, with that of one of its targets.
type ByTarget = HashMap<(String, String), Arc<TargetLoad>>;

#[derive(Default)]
pub struct Loads(Mutex<ByTarget>);

pub struct TargetLoad {
    limits: Limits,
    /// Each request that is being sent, waits for a connection, or is being retried, holds one clone of that.
    active: Arc<()>,
    pending: Arc<()>,
    retrying: Arc<()>,
    connections: Arc<Semaphore>,
}

/// A request's or a connection's place under its target's limits, given back on drop.
pub struct Admitted {
    _active: Arc<()>,
    _connection: Option<OwnedSemaphorePermit>,
}

impl Loads {
    fn known(&self) -> MutexGuard<'_, ByTarget> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// New limits count only the requests that come after them.
    pub fn of(&self, upstream: &str, target: &str, limits: Limits) -> Arc<TargetLoad> {
        let mut known = self.known();
        let load = known.entry((upstream.into(), target.into())).or_insert_with(|| TargetLoad::new(limits));
        if load.limits != limits {
            *load = TargetLoad::new(limits);
        }
        load.clone()
    }

    pub fn forget_unused(&self) {
        self.known().retain(|_, load| Arc::strong_count(load) > 1 || holders(&load.active) > 0);
    }
}

fn holders(of: &Arc<()>) -> usize {
    Arc::strong_count(of) - 1
}

/// Gives one more hold on `count`, unless it has `limit` already. A limit of zero is none.
fn hold(count: &Arc<()>, limit: usize, setting: &str) -> Result<Arc<()>, Refusal> {
    if limit > 0 && holders(count) >= limit {
        return Err(Refusal::new(Reason::Limit, format!("the upstream's {setting} of {limit} is reached")));
    }
    Ok(count.clone())
}

impl TargetLoad {
    fn new(limits: Limits) -> Arc<Self> {
        let connections = Arc::new(Semaphore::new(limits.max_connections.min(Semaphore::MAX_PERMITS)));
        Arc::new(Self {
            limits,
            active: Arc::default(),
            pending: Arc::default(),
            retrying: Arc::default(),
            connections,
        })
    }

    /// An HTTP/1 request takes a connection for itself, and waits for one if there are too many.
    pub async fn admit(&self, takes_connection: bool) -> Result<Admitted, Refusal> {
        let mut connection = None;
        if takes_connection && self.limits.max_connections > 0 {
            connection = self.connections.clone().try_acquire_owned().ok();
            if connection.is_none() {
                let _pending = hold(&self.pending, self.limits.max_pending_requests, "MaxPendingRequests")?;
                connection = self.connections.clone().acquire_owned().await.ok();
            }
        }
        let active = hold(&self.active, self.limits.max_concurrent_requests, "MaxConcurrentRequests")?;
        Ok(Admitted { _active: active, _connection: connection })
    }

    /// A connection that is carried as TCP does not wait for its place.
    pub fn admit_connection(&self) -> anyhow::Result<Admitted> {
        let limit = self.limits.max_connections;
        let connection = self.connections.clone().try_acquire_owned();
        let connection =
            connection.ok().with_context(|| format!("the upstream's MaxConnections of {limit} is reached"))?;
        Ok(Admitted { _active: self.active.clone(), _connection: Some(connection) })
    }

    /// Gives a place in the budget, which a request holds until its last retry has been answered.
    pub fn admit_retry(&self) -> Option<Arc<()>> {
        let budget = MIN_RETRIES.max(holders(&self.active) / REQUESTS_PER_RETRY);
        (holders(&self.retrying) < budget).then(|| self.retrying.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn three_requests_or_a_fifth_of_all_may_be_retrying() {
        for (requests, budget) in [(4, 3), (100, 20)] {
            let load = Loads::default().of("api", "api", Limits::default());
            let _admitted = futures::future::join_all((0..requests).map(|_| load.admit(false))).await;
            let mut places: Vec<_> = (0..requests).filter_map(|_| load.admit_retry()).collect();
            assert_eq!(places.len(), budget);

            places.pop();
            assert!(load.admit_retry().is_some());
        }
    }
}
