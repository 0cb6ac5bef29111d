//! Reads the answer to one key from Consul, again and again. Its caller decides when.

mod entry;
mod reading;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use entry::EntryQuery;
pub use entry::{ServicesWithDefaults, request_for_the_index as request_for_the_index_of_config_entries};
use moorline_consul::{Client, Error, Position, Reply, Request};
use moorline_model::consul::catalog::ClusterId;
use reading::Reading;
use tokio::time::Instant;

use crate::key::ConsulKey;

/// Instances that vanish all at once were most likely lost by Consul, and their owner puts them back within this time.
const VANISHED_GRACE: Duration = Duration::from_secs(10);
/// Consul's work for an answer is mostly in writing its JSON. So past this size its index is asked for first.
const LARGE_REPLY: usize = 32 << 10;
/// The query for the names of mesh gateways does not wake for a change of their health, so it blocks no longer than this.
const GATEWAY_WAIT: Duration = Duration::from_secs(3);

/// What all queries of one process share.
pub struct Reader {
    pub consul: Client,
    /// Without it, this cluster's pods cannot be told from those of other clusters on the same Consul.
    pub cluster: Option<ClusterId>,
    pub own_datacenter: String,
    /// A sidecar has none, as its few services are not worth the list of all.
    pub services_with_defaults: Option<ServicesWithDefaults>,
}

/// Says whether the pod with this UID still runs.
pub type PodExists<'a> = dyn Fn(&str) -> bool + Send + Sync + 'a;

pub struct Query {
    reader: Arc<Reader>,
    key: ConsulKey,
    /// A query for a config entry is left to this, and needs none of the fields below.
    entry: Option<EntryQuery>,
    /// The last answer that was given out.
    given: Option<Reading>,
    /// This is of Consul's last reply, which is newer than `given` while an empty one is held back.
    position: Option<Position>,
    is_large: bool,
    vanished: Option<Vanished>,
    /// Whether callers have an answer from before this query.
    follows_another_reader: bool,
}

#[derive(Clone, Copy)]
struct Vanished {
    at: Instant,
    /// Whether Consul's index has fallen too, as it does when Consul has lost its data.
    with_all_data: bool,
}

impl Query {
    pub fn new(reader: Arc<Reader>, key: ConsulKey) -> Self {
        let entry = key.is_of_config_entries().then(EntryQuery::default);
        Self {
            reader,
            key,
            entry,
            given: None,
            position: None,
            is_large: false,
            vanished: None,
            follows_another_reader: false,
        }
    }

    /// This query cannot see whether Consul has lost its data since that reader's last answer, so it assumes so.
    #[must_use]
    pub fn after_another_reader(self) -> Self {
        Self { follows_another_reader: true, ..self }
    }

    /// Whether Consul can hold this query until its answer changes.
    pub fn can_block(&self) -> bool {
        if let Some(entry) = &self.entry {
            return entry.can_block();
        }
        self.position.is_some() && !matches!(self.key, ConsulKey::PreparedQuery(_)) && !self.is_holding_back()
    }

    /// Whether the answer may change with time alone, so that it must be read again though Consul stays the same.
    pub fn is_holding_back(&self) -> bool {
        self.vanished.is_some()
    }

    /// Gives the answer if it has changed. With a `wait`, this blocks for up to that long until it has.
    pub async fn read(&mut self, wait: Option<Duration>, pod_exists: &PodExists<'_>) -> Result<Option<Bytes>, Error> {
        if let Some(entry) = &mut self.entry {
            return entry.read(&self.key, &self.reader, wait).await;
        }
        if wait.is_none() && self.is_surely_unchanged().await? {
            return Ok(None);
        }
        let request = reading::request(&self.key);
        let wait = match self.key {
            ConsulKey::MeshGateways { .. } => wait.map(|wait| wait.min(GATEWAY_WAIT)),
            _ => wait,
        };
        let mut reply = self.send(&request.clone().stale(), wait).await?;
        // Any server may answer, so that calls need no leader. But only the leader is believed when it goes back in time.
        if self.goes_back(&reply) {
            reply = self.send(&request, None).await?;
        }

        let went_back = self.goes_back(&reply);
        self.position = reply.position();
        self.is_large = reply.size() > LARGE_REPLY;
        let reading = Reading::of(&self.key, &reply, &self.reader).await?;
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

    async fn send(&self, request: &Request, wait: Option<Duration>) -> Result<Reply, Error> {
        let consul = &self.reader.consul;
        match (self.position, wait) {
            (Some(since), Some(wait)) => consul.send_when_changed(request, since, wait).await,
            _ => consul.send(request).await,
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

    fn goes_back(&self, reply: &Reply) -> bool {
        match (self.position, reply.position()) {
            (Some(last), Some(now)) => now.index < last.index,
            _ => false,
        }
    }

    /// Whether callers should go on with the last instances, though Consul now lists none.
    fn holds_back(&mut self, reading: &Reading, went_back: bool, pod_exists: &PodExists<'_>) -> bool {
        let had_instances = self.given.as_ref().map_or(self.follows_another_reader, |given| !given.is_empty);
        if !had_instances || !reading.is_empty {
            return false;
        }
        let vanished = *self.vanished.get_or_insert(Vanished { at: Instant::now(), with_all_data: went_back });
        let may_come_back = match &self.given {
            Some(given) => given.our_pods.iter().any(|uid| uid.as_deref().is_none_or(pod_exists)),
            None => true,
        };
        let is_likely_lost = vanished.with_all_data || (may_come_back && self.lists_every_instance());
        is_likely_lost && vanished.at.elapsed() < VANISHED_GRACE
    }

    /// A prepared query and a subset also turn empty when their instances are only unready, or no longer match.
    fn lists_every_instance(&self) -> bool {
        match &self.key {
            ConsulKey::PreparedQuery(_) => false,
            ConsulKey::Instances(target) => target.subset.filter.is_empty(),
            _ => true,
        }
    }
}
