//! Reads the answer to one key from Consul, again and again. Its caller decides when.

mod reading;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use moorline_consul::{Client, Error, Position, Reply, Request};
use moorline_model::consul::catalog::ClusterId;
use reading::Reading;
use tokio::time::Instant;

use crate::key::ConsulKey;

/// Instances that vanish all at once were most likely lost by Consul, and their owner puts them back within this time.
const VANISHED_GRACE: Duration = Duration::from_secs(10);
/// Consul's work for an answer is mostly in writing its JSON. So past this size its index is asked for first.
const LARGE_REPLY: usize = 32 << 10;

/// What all queries of one process share.
pub struct Reader {
    pub consul: Client,
    /// Without it, this cluster's pods cannot be told from those of other clusters on the same Consul.
    pub cluster: Option<ClusterId>,
    pub own_datacenter: String,
}

/// Says whether the pod with this UID still runs.
pub type PodExists<'a> = dyn Fn(&str) -> bool + Send + Sync + 'a;

pub struct Query {
    reader: Arc<Reader>,
    key: ConsulKey,
    /// The last answer that was given out.
    given: Option<Reading>,
    /// This is of Consul's last reply, which is newer than `given` while an empty one is held back.
    position: Option<Position>,
    is_large: bool,
    vanished: Option<Vanished>,
}

#[derive(Clone, Copy)]
struct Vanished {
    at: Instant,
    /// Whether Consul's index has fallen too, as it does when Consul has lost its data.
    with_all_data: bool,
}

impl Query {
    pub fn new(reader: Arc<Reader>, key: ConsulKey) -> Self {
        Self { reader, key, given: None, position: None, is_large: false, vanished: None }
    }

    /// Whether Consul can hold this query until its answer changes.
    pub fn can_block(&self) -> bool {
        self.position.is_some() && !matches!(self.key, ConsulKey::PreparedQuery(_)) && !self.is_holding_back()
    }

    /// Whether the answer may change with time alone, so that it must be read again though Consul stays the same.
    pub fn is_holding_back(&self) -> bool {
        self.vanished.is_some()
    }

    /// Gives the answer if it has changed. With a `wait`, this blocks for up to that long until it has.
    pub async fn read(&mut self, wait: Option<Duration>, pod_exists: &PodExists<'_>) -> Result<Option<Bytes>, Error> {
        if wait.is_none() && self.is_surely_unchanged().await? {
            return Ok(None);
        }
        let request = reading::request(&self.key);
        let mut reply = self.send(&request.clone().stale(), wait).await?;
        // Any server may answer, so that calls need no leader. But only the leader is believed when it goes back in time.
        if self.goes_back(reply.as_ref()) {
            reply = self.send(&request, None).await?;
        }

        let went_back = self.goes_back(reply.as_ref());
        self.position = reply.as_ref().and_then(Reply::position);
        self.is_large = reply.as_ref().is_some_and(|reply| reply.size() > LARGE_REPLY);
        let reading = match &reply {
            Some(reply) => Reading::of(&self.key, reply, &self.reader)?,
            None => Reading::of_absent_entry(),
        };
        if self.holds_back(&reading, went_back, pod_exists) {
            return Ok(None);
        }

        self.vanished = None;
        let has_changed = self.given.as_ref().is_none_or(|given| given.answer != reading.answer);
        if !has_changed {
            return Ok(None);
        }
        Ok(Some(self.given.insert(reading).answer.clone()))
    }

    /// Gives `None` for a config entry that is not there.
    async fn send(&self, request: &Request, wait: Option<Duration>) -> Result<Option<Reply>, Error> {
        let consul = &self.reader.consul;
        let outcome = match (self.position, wait) {
            (Some(since), Some(wait)) => consul.send_when_changed(request, since, wait).await,
            _ => consul.send(request).await,
        };
        match outcome {
            Ok(reply) => Ok(Some(reply)),
            Err(error) if error.is_absent_config_entry() => Ok(None),
            Err(error) => Err(error),
        }
    }

    async fn is_surely_unchanged(&self) -> Result<bool, Error> {
        let (Some(last), Some(request)) = (self.position, reading::request_for_the_index(&self.key)) else {
            return Ok(false);
        };
        if !self.is_large {
            return Ok(false);
        }
        let now = self.reader.consul.send(&request.stale()).await?.position();
        Ok(now.is_some_and(|now| now.index == last.index))
    }

    fn goes_back(&self, reply: Option<&Reply>) -> bool {
        let Some(last) = self.position else { return false };
        match reply {
            Some(reply) => reply.position().is_some_and(|now| now.index < last.index),
            None => true,
        }
    }

    /// Whether callers should go on with the last instances, though Consul now lists none.
    fn holds_back(&mut self, reading: &Reading, went_back: bool, pod_exists: &PodExists<'_>) -> bool {
        let Some(given) = &self.given else { return false };
        if given.is_empty || !reading.is_empty {
            return false;
        }
        let vanished = *self.vanished.get_or_insert(Vanished { at: Instant::now(), with_all_data: went_back });
        let controller_puts_back = given.our_pods.iter().any(|uid| uid.as_deref().is_none_or(pod_exists));
        (vanished.with_all_data || controller_puts_back) && vanished.at.elapsed() < VANISHED_GRACE
    }
}
