//! Leader election on a Lease. It trusts only this process's own clock, so skew between nodes does no harm.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use k8s_openapi::{
    api::coordination::v1 as coordination, apimachinery::pkg::apis::meta::v1::MicroTime, jiff::Timestamp,
};
use kube::{Api, Client, ResourceExt, api::PostParams};
use moorline_process::calls;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Another replica takes over when the Lease has not changed for this long. With the time to notice, that stays within
/// the 15 s that client-go's elections take.
const DURATION: Duration = Duration::from_secs(12);
/// A leader that cannot renew stops writing after this long, which is 4 s before another replica may take over.
const RENEW_DEADLINE: Duration = Duration::from_secs(8);
/// Three renewals in a row may fail before the deadline.
const RENEW_PERIOD: Duration = Duration::from_secs(2);
/// A follower looks at the Lease this often, and so takes over within half a second of its release.
const RETRY: Duration = Duration::from_millis(500);

/// Each leader tells the next by this annotation that the installation has an address book. Consul may lose that.
const HAS_ADDRESS_BOOK: &str = "moorline.dev/address-book";

pub struct Lease {
    api: Api<coordination::Lease>,
    name: String,
    holder: String,
    observed: Option<Observed>,
    is_leading: bool,
    /// This is read from the Lease when it is taken, and written with each renewal.
    pub(crate) has_address_book: Arc<AtomicBool>,
}

/// Who has the Lease after an attempt to take or renew it.
#[derive(Debug, PartialEq)]
enum Holder {
    ThisReplica,
    Another,
}

/// A version of the Lease that is not ours, and when we first saw it.
struct Observed {
    version: Option<String>,
    since: Instant,
}

impl Lease {
    pub fn new(client: Client, namespace: &str, name: String, holder: String) -> Self {
        Self {
            api: Api::namespaced(client, namespace),
            name,
            holder,
            observed: None,
            is_leading: false,
            has_address_book: Arc::default(),
        }
    }

    /// Gives the time from which the Lease is ours.
    pub(crate) async fn acquire(&mut self) -> Instant {
        let mut was_failing = false;
        self.is_leading = false;
        loop {
            let started = Instant::now();
            match self.claim().await {
                Ok(Holder::ThisReplica) => {
                    self.is_leading = true;
                    return started;
                }
                Ok(Holder::Another) => was_failing = false,
                Err(error) if !was_failing => {
                    was_failing = true;
                    tracing::warn!(
                        error = moorline_process::describe(&*error),
                        lease = self.name,
                        "cannot take part in the election; retrying"
                    );
                }
                Err(_) => {}
            }
            sleep(RETRY).await;
        }
    }

    /// Returns when we can no longer be sure to lead.
    pub(crate) async fn hold(&mut self, mut renewed: Instant) {
        let mut pause = RENEW_PERIOD;
        loop {
            sleep(pause).await;
            let started = Instant::now();
            let Ok(outcome) = timeout_at(renewed + RENEW_DEADLINE, self.claim()).await else { return };
            match outcome {
                Ok(Holder::ThisReplica) => {
                    renewed = started;
                    pause = RENEW_PERIOD;
                }
                Ok(Holder::Another) => return,
                Err(_) => {
                    let has_time_for_a_retry = renewed.elapsed() + RETRY < RENEW_DEADLINE;
                    if !has_time_for_a_retry {
                        return;
                    }
                    pause = RETRY;
                }
            }
        }
    }

    /// Lets another replica take over at once.
    pub(crate) async fn release(&self) {
        let release = async {
            let mut lease = self.api.get(&self.name).await?;
            let spec = lease.spec.get_or_insert_default();
            if spec.holder_identity.as_ref() == Some(&self.holder) {
                spec.holder_identity = None;
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if !matches!(timeout(RENEW_PERIOD, release).await, Ok(Ok(()))) {
            tracing::debug!("the Lease is left to expire");
        }
    }

    /// Takes or renews the Lease, unless another replica has it.
    async fn claim(&mut self) -> anyhow::Result<Holder> {
        // A request lost in an outage must not delay the first one after it.
        let stored = timeout(RENEW_PERIOD, calls::kubernetes(self.api.get_opt(&self.name))).await??;
        let exists = stored.is_some();
        let mut lease = stored.unwrap_or_default();
        let had_address_book = lease.annotations_mut().remove(HAS_ADDRESS_BOOK).is_some();
        let spec = lease.spec.get_or_insert_default();
        let now = MicroTime(Timestamp::now());

        if spec.holder_identity.as_ref() != Some(&self.holder) {
            let is_held = spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty());
            let has_expired = self.unchanged_for(&lease.metadata.resource_version) >= DURATION;
            if is_held && !has_expired {
                return Ok(Holder::Another);
            }
            spec.holder_identity = Some(self.holder.clone());
            spec.acquire_time = Some(now.clone());
        }
        spec.renew_time = Some(now);
        spec.lease_duration_seconds = Some(DURATION.as_secs() as i32);
        lease.metadata.name = Some(self.name.clone());
        if !self.is_leading {
            self.has_address_book.store(had_address_book, Relaxed);
        }
        if self.has_address_book.load(Relaxed) {
            lease.annotations_mut().insert(HAS_ADDRESS_BOOK.into(), "true".into());
        }
        calls::kubernetes(self.write(&lease, exists)).await
    }

    /// For how long we have seen the Lease at this version.
    fn unchanged_for(&mut self, version: &Option<String>) -> Duration {
        match &self.observed {
            Some(observed) if observed.version == *version => observed.since.elapsed(),
            _ => {
                self.observed = Some(Observed { version: version.clone(), since: Instant::now() });
                Duration::ZERO
            }
        }
    }

    /// A conflict means that another replica has written first.
    async fn write(&self, lease: &coordination::Lease, exists: bool) -> kube::Result<Holder> {
        let params = PostParams::default();
        let written = if exists {
            self.api.replace(&self.name, &params, lease).await
        } else {
            self.api.create(&params, lease).await
        };
        match written {
            Ok(_) => Ok(Holder::ThisReplica),
            Err(kube::Error::Api(status)) if status.code == 409 => Ok(Holder::Another),
            Err(error) => Err(error),
        }
    }
}

#[cfg(test)]
mod tests;
