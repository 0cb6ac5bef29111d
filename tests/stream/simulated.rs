//! Sidecars that have a certificate and a stream, and do nothing else. One process can run thousands.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex},
};

use bytes::Bytes;
use moorline_consul::{Client, Settings};
use moorline_identity::Current;
use moorline_model::{config::LeafSource, routing::chain::Target};
use moorline_stream::{
    client::{self, Open},
    key::{ConsulKey, Key},
    wire::{self, Subscription},
};
use moorline_tests::*;
use serde_json::Value;
use tokio::{
    runtime::{Builder, Runtime},
    sync::mpsc,
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

pub static RUNTIME: LazyLock<Runtime> =
    LazyLock::new(|| Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap());

pub fn instances_of(service: &str, datacenter: &str) -> Key {
    Key::Consul(ConsulKey::Instances(Target { datacenter: datacenter.into(), ..Target::whole(service) }))
}

pub fn chain_of(service: &str) -> Key {
    Key::Consul(ConsulKey::Chain { service: service.into(), datacenter: String::new() })
}

/// A service's certificate, which is kept current.
pub struct Identity {
    pub current: Current,
    _renewal: JoinSet<()>,
}

impl Identity {
    pub fn of(consul: &Consul, service: &str) -> Self {
        moorline_process::raise_descriptor_limit();
        RUNTIME.block_on(async {
            let settings = Settings { servers: vec![consul.url.parse().unwrap()], ..Settings::default() };
            let client = Client::new(settings).unwrap();
            let mut renewal = JoinSet::new();
            let current = moorline_identity::follow(&client, service, LeafSource::Http, &mut renewal).await.unwrap();
            Self { current, _renewal: renewal }
        })
    }

    pub fn try_to_open(&self, replica: &Server) -> Result<Open, String> {
        let address = replica.stream_address();
        RUNTIME.block_on(client::open(&address, &self.current, "simulated")).map_err(|error| format!("{error:#}"))
    }

    /// Waits until the replica serves streams.
    pub fn open(&self, replica: &Server) -> Open {
        until("the replica opens a stream", || self.try_to_open(replica).ok())
    }

    /// Opens a stream whose updates are read as they come. Each key's id is its place in `keys`.
    pub fn subscribe(&self, replica: &Server, keys: &[Key]) -> Simulated {
        let Open { requests, mut updates } = self.open(replica);
        let received = Arc::<Mutex<Received>>::default();
        let shared = received.clone();
        let reading = RUNTIME.spawn(async move {
            let end = loop {
                match updates.next().await {
                    Ok(Some(update)) if update.refusal.is_empty() => {
                        shared.lock().unwrap().answers.insert(update.id, update.answer);
                    }
                    Ok(Some(update)) => shared.lock().unwrap().refusals.push(update.refusal),
                    Ok(None) => break "in good order".to_owned(),
                    Err(error) => break error.to_string(),
                }
            };
            shared.lock().unwrap().end = Some(end);
        });
        send_keys(&requests, keys);
        Simulated { received, requests, _reading: AbortOnDropHandle::new(reading) }
    }
}

pub fn send_keys(requests: &mpsc::Sender<Subscription>, keys: &[Key]) {
    for (id, key) in keys.iter().enumerate() {
        // The replica may have ended the stream, which the updates then say.
        let _ = requests.blocking_send(Subscription { id: id as u64, key: wire::to_json(key), is_resumed: false });
    }
}

#[derive(Default)]
struct Received {
    answers: HashMap<u64, Bytes>,
    refusals: Vec<String>,
    end: Option<String>,
}

pub struct Simulated {
    received: Arc<Mutex<Received>>,
    pub requests: mpsc::Sender<Subscription>,
    _reading: AbortOnDropHandle<()>,
}

impl Simulated {
    /// The latest answer to a subscription, or null.
    pub fn answer(&self, id: usize) -> Value {
        let answer = self.received.lock().unwrap().answers.get(&(id as u64)).cloned();
        answer.map_or(Value::Null, |answer| serde_json::from_slice(&answer).unwrap())
    }

    pub fn endpoints(&self, id: usize) -> Vec<Value> {
        items(&self.answer(id)["endpoints"]).to_vec()
    }

    pub fn answer_count(&self) -> usize {
        self.received.lock().unwrap().answers.len()
    }

    pub fn refusals(&self) -> Vec<String> {
        self.received.lock().unwrap().refusals.clone()
    }

    /// Why the stream has ended, if it has.
    pub fn end(&self) -> Option<String> {
        self.received.lock().unwrap().end.clone()
    }
}
