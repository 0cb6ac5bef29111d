//! Watches for consul-k8s's controller, by its pods and by its Lease.

use std::{
    collections::{BTreeMap, HashSet},
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use k8s_openapi::jiff::Timestamp;
use kube::{Client, ResourceExt, api::ListParams};
use moorline_cluster::{Change, json_api, json_changes};
use moorline_model::{
    kubernetes::workload::{self, Api},
    resources::{Kind, consul_k8s, definition},
};
use moorline_process::{Backoff, calls};
use serde_json::{Value, json};
use tokio::{
    sync::watch,
    task::JoinSet,
    time::{Instant, timeout},
};

use super::definitions;

const LEASES: Api = Api { api_version: "coordination.k8s.io/v1", kind: "Lease", resource: "leases" };
/// A Lease expires without a change, so the signs are looked at this often.
const TICK: Duration = Duration::from_millis(500);

#[derive(Clone, PartialEq)]
enum State {
    NotKnownYet,
    /// This holds the words for what shows it.
    Running(String),
    Stopped,
}

pub(super) struct TheirController {
    state: watch::Receiver<State>,
    _task: JoinSet<()>,
}

impl TheirController {
    /// It is looked for in `usual_namespaces`, and in those that its definitions and its webhooks name.
    pub fn watch(kubernetes: &Client, usual_namespaces: [String; 2]) -> Self {
        let (sender, state) = watch::channel(State::NotKnownYet);
        let signs = Signs {
            kubernetes: kubernetes.clone(),
            namespaces: usual_namespaces.into(),
            by_uid: BTreeMap::new(),
            strangers: HashSet::new(),
            listed: HashSet::new(),
        };
        let mut task = JoinSet::new();
        task.spawn(signs.follow(sender));
        Self { state, _task: task }
    }

    /// What shows that it runs, or `None` if it does not.
    pub async fn sign(&mut self) -> Option<String> {
        match self.until(|state| *state != State::NotKnownYet).await {
            State::Running(sign) => Some(sign),
            _ => None,
        }
    }

    pub async fn until_stopped(&mut self) {
        self.until(|state| *state == State::Stopped).await;
    }

    pub async fn until_running(&mut self) {
        self.until(|state| *state != State::Stopped).await;
    }

    async fn until(&mut self, holds: impl Fn(&State) -> bool) -> State {
        self.state.wait_for(holds).await.expect("the watch never ends").clone()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Source {
    Pod,
    Lease,
}

struct Sign {
    source: Source,
    words: String,
    /// A pod counts for as long as it is there.
    expires: Option<Instant>,
}

struct Signs {
    kubernetes: Client,
    /// Any tenant could make such a pod or Lease, and so keep a new deny from Consul. Only these namespaces count.
    namespaces: HashSet<String>,
    by_uid: BTreeMap<String, Sign>,
    /// The UIDs of those that have been found to be in other namespaces.
    strangers: HashSet<String>,
    listed: HashSet<Source>,
}

impl Signs {
    async fn follow(mut self, state: watch::Sender<State>) {
        let mut changes = self.changes();
        loop {
            if let Ok(Some((source, change))) = timeout(TICK, changes.next()).await {
                self.apply(source, change).await;
            }
            let now = self.state();
            if *state.borrow() != now {
                state.send_replace(now);
            }
        }
    }

    fn changes(&self) -> BoxStream<'static, (Source, Change<Value>)> {
        let pods = json_changes(&self.kubernetes, workload::Kind::Pod.api(), "", consul_k8s::POD_SELECTOR);
        let leases = json_changes(&self.kubernetes, LEASES, &format!("metadata.name={}", consul_k8s::LEASE), "");
        stream::select(pods.map(|change| (Source::Pod, change)), leases.map(|change| (Source::Lease, change))).boxed()
    }

    fn state(&self) -> State {
        let holds = |sign: &&Sign| sign.expires.is_none_or(|expires| Instant::now() < expires);
        match self.by_uid.values().find(holds) {
            Some(sign) => State::Running(sign.words.clone()),
            None if self.listed.contains(&Source::Pod) && self.listed.contains(&Source::Lease) => State::Stopped,
            None => State::NotKnownYet,
        }
    }

    async fn apply(&mut self, source: Source, change: Change<Value>) {
        let field = |object: &Value, name: &str| object["metadata"][name].as_str().unwrap_or_default().to_owned();
        match change {
            Change::Put(object) if !matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) => {
                let (uid, namespace) = (field(&object, "uid"), field(&object, "namespace"));
                if !self.counts(&uid, &namespace).await {
                    return;
                }
                let path = format!("{namespace}/{}", field(&object, "name"));
                let sign = match source {
                    Source::Pod => Sign { source, words: format!("its pod {path}"), expires: None },
                    Source::Lease => {
                        let expires = Instant::now() + consul_k8s::lease_lasts(&object, Timestamp::now());
                        Sign { source, words: format!("its Lease {path}"), expires: Some(expires) }
                    }
                };
                self.by_uid.insert(uid, sign);
            }
            Change::Put(object) | Change::Gone(object) => {
                self.by_uid.remove(&field(&object, "uid"));
                self.strangers.remove(&field(&object, "uid"));
            }
            Change::Listed(uids) => {
                self.listed.insert(source);
                self.by_uid.retain(|uid, sign| sign.source != source || uids.contains(uid));
            }
        }
    }

    async fn counts(&mut self, uid: &str, namespace: &str) -> bool {
        let mut backoff = Backoff::default();
        while !self.namespaces.contains(namespace) && !self.strangers.contains(uid) {
            match self.namespaces_of_their_release().await {
                Ok(theirs) if theirs.iter().any(|own| own == namespace) => self.namespaces.extend(theirs),
                Ok(_) => {
                    self.strangers.insert(uid.into());
                }
                Err(error) => {
                    tracing::warn!(error = moorline_process::describe(&*error), "cannot look for consul-k8s; retrying");
                    backoff.wait().await;
                }
            }
        }
        self.namespaces.contains(namespace)
    }

    /// These are named by cluster-wide objects, which no tenant can write.
    async fn namespaces_of_their_release(&self) -> anyhow::Result<Vec<String>> {
        let mut namespaces = Vec::new();
        let webhooks = json_api(&self.kubernetes, workload::Api::MUTATING_WEBHOOKS, None);
        for configuration in calls::kubernetes(webhooks.list(&ListParams::default())).await? {
            namespaces.extend(consul_k8s::namespaces_of_webhooks(&json!(configuration)).into_iter().map(String::from));
        }
        if let Some(installed) = definitions::get(&self.kubernetes, Kind::ServiceIntentions).await? {
            namespaces.extend(installed.annotations().get(definition::RELEASE_NAMESPACE).cloned());
        }
        Ok(namespaces)
    }
}
