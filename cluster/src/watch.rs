//! A watch as a stream of changes that never ends and never fails.

use std::collections::HashSet;

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use kube::{
    Client, Resource, ResourceExt,
    runtime::watcher::{self, Event},
};
use moorline_model::kubernetes::workload;
use moorline_process::{Backoff, calls, describe};
use serde_json::{Value, json};

use crate::object::{Object, api, json_api};

#[derive(Clone, Debug)]
pub enum Change<T> {
    Put(T),
    Gone(T),
    /// A complete list has been given as `Put`s, with these UIDs. Whatever else was known is gone.
    Listed(HashSet<String>),
}

impl<T> Change<T> {
    pub fn map<U>(self, convert: impl FnOnce(T) -> U) -> Change<U> {
        match self {
            Self::Put(object) => Change::Put(convert(object)),
            Self::Gone(object) => Change::Gone(convert(object)),
            Self::Listed(uids) => Change::Listed(uids),
        }
    }
}

pub fn changes<T: Object>(client: &Client) -> impl Stream<Item = Change<T>> + Send + use<T> {
    changes_in(client, None)
}

pub fn changes_in<T: Object>(
    client: &Client,
    namespace: Option<&str>,
) -> impl Stream<Item = Change<T>> + Send + use<T> {
    changes_matching(client, namespace, watcher::Config::default())
}

/// The changes of the objects that have all these labels, in any namespace.
pub(crate) fn changes_labelled<T: Object>(
    client: &Client,
    labels: &[(&str, &str)],
) -> impl Stream<Item = Change<T>> + Send + use<T> {
    let pairs: Vec<String> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    changes_matching(client, None, watcher::Config::default().labels(&pairs.join(",")))
}

fn changes_matching<T: Object>(
    client: &Client,
    namespace: Option<&str>,
    selection: watcher::Config,
) -> impl Stream<Item = Change<T>> + Send + use<T> {
    let client = if T::Full::plural(&()) == "pods" { crate::protobuf::pod_client(client) } else { client.clone() };
    let events = watcher::watcher(api::<T>(&client, namespace), selection);
    let events = events.map_ok(|event| convert(event, |item| (item.object.meta().uid.clone(), item.object)));
    follow(events.boxed(), T::Full::plural(&()).into_owned())
}

/// The changes of the objects of any kind, in any namespace, as whole JSON. `fields` and `labels` are selectors.
pub fn json_changes(
    client: &Client,
    api: workload::Api,
    fields: &str,
    labels: &str,
) -> BoxStream<'static, Change<Value>> {
    json_changes_in(client, api, None, fields, labels)
}

pub fn json_changes_in(
    client: &Client,
    api: workload::Api,
    namespace: Option<&str>,
    fields: &str,
    labels: &str,
) -> BoxStream<'static, Change<Value>> {
    let selection = watcher::Config::default().fields(fields).labels(labels);
    let events = watcher::watcher(json_api(client, api, namespace), selection);
    let events = events.map_ok(|event| convert(event, |object| (object.uid().unwrap_or_default(), json!(object))));
    follow(events.boxed(), api.resource.into()).boxed()
}

/// An object with its UID.
type Item<T> = (String, T);

fn convert<K, T>(event: Event<K>, to_item: impl Fn(K) -> Item<T>) -> Event<Item<T>> {
    match event {
        Event::Init => Event::Init,
        Event::InitApply(object) => Event::InitApply(to_item(object)),
        Event::InitDone => Event::InitDone,
        Event::Apply(object) => Event::Apply(to_item(object)),
        Event::Delete(object) => Event::Delete(to_item(object)),
    }
}

fn follow<T: Send>(
    events: BoxStream<'static, watcher::Result<Event<Item<T>>>>,
    plural: String,
) -> impl Stream<Item = Change<T>> + Send {
    stream::unfold(Follower { events, plural, listed: HashSet::new() }, |mut follower| async move {
        let change = follower.next_change().await?;
        Some((change, follower))
    })
}

struct Follower<T> {
    events: BoxStream<'static, watcher::Result<Event<Item<T>>>>,
    plural: String,
    /// The UIDs of the list that is under way.
    listed: HashSet<String>,
}

impl<T> Follower<T> {
    async fn next_change(&mut self) -> Option<Change<T>> {
        let mut outage: Option<Backoff> = None;
        loop {
            match self.events.next().await? {
                Ok(Event::Init) => self.listed.clear(),
                Ok(Event::InitApply((uid, object))) => {
                    self.listed.insert(uid);
                    return Some(Change::Put(object));
                }
                Ok(Event::InitDone) => return Some(Change::Listed(std::mem::take(&mut self.listed))),
                Ok(Event::Apply((_, object))) => return Some(Change::Put(object)),
                Ok(Event::Delete((_, object))) => return Some(Change::Gone(object)),
                Err(error) => {
                    calls::count_error(calls::KUBERNETES);
                    if outage.is_none() {
                        tracing::warn!(error = describe(&error), "cannot watch {}; retrying", self.plural);
                    }
                    outage.get_or_insert_default().wait().await;
                }
            }
        }
    }
}

/// Whether the API server has this kind, and lets us list it. Waits out an outage.
pub async fn is_served<T: Object>(client: &Client) -> bool {
    let mut backoff = Backoff::default();
    loop {
        match api::<T>(client, None).list(&kube::api::ListParams::default().limit(1)).await {
            Ok(_) => return true,
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => return false,
            Err(_) => backoff.wait().await,
        }
    }
}
