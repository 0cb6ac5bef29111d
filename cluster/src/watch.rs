//! A watch as a stream of changes that never ends and never fails.

use std::collections::HashSet;

use futures::{
    Stream, StreamExt,
    stream::{self, BoxStream},
};
use kube::{
    Client, Resource,
    runtime::watcher::{self, Event},
};
use moorline_process::{Backoff, calls, describe};

use crate::object::{Object, Trimmed, api};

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
    let events = watcher::watcher(api::<T>(&client, namespace), selection).boxed();
    stream::unfold(Follower { events, listed: HashSet::new() }, |mut follower| async move {
        let change = follower.next_change().await?;
        Some((change, follower))
    })
}

struct Follower<T> {
    events: BoxStream<'static, watcher::Result<Event<Trimmed<T>>>>,
    /// The UIDs of the list that is under way.
    listed: HashSet<String>,
}

impl<T: Object> Follower<T> {
    async fn next_change(&mut self) -> Option<Change<T>> {
        let mut outage: Option<Backoff> = None;
        loop {
            match self.events.next().await? {
                Ok(Event::Init) => self.listed.clear(),
                Ok(Event::InitApply(item)) => {
                    self.listed.insert(item.object.meta().uid.clone());
                    return Some(Change::Put(item.object));
                }
                Ok(Event::InitDone) => return Some(Change::Listed(std::mem::take(&mut self.listed))),
                Ok(Event::Apply(item)) => return Some(Change::Put(item.object)),
                Ok(Event::Delete(item)) => return Some(Change::Gone(item.object)),
                Err(error) => {
                    calls::count_error(calls::KUBERNETES);
                    if outage.is_none() {
                        tracing::warn!(error = describe(&error), "cannot watch {}; retrying", T::Full::plural(&()));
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
