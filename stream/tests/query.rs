//! Reads from servers that lag, or that have lost their data. The lab cannot make those on demand.

#![allow(clippy::unwrap_used)]

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use moorline_consul::{Client, Response, Settings, Transport};
use moorline_model::routing::chain::Target;
use moorline_stream::{
    answer::Instances,
    key::ConsulKey,
    query::{Query, Reader},
};
use serde_json::{Value, json};

/// What one server has of the service.
#[derive(Clone, Copy, Default)]
struct Held {
    index: u64,
    instances: u16,
}

/// A follower answers stale reads, and the leader all others.
#[derive(Clone, Default)]
struct Servers {
    follower: Arc<Mutex<Held>>,
    leader: Arc<Mutex<Option<Held>>>,
}

impl Servers {
    fn hold(&self, follower: Held, leader: Option<Held>) {
        *self.follower.lock().unwrap() = follower;
        *self.leader.lock().unwrap() = leader;
    }

    fn query(&self) -> Query {
        let mut settings = Settings::default();
        settings.set_address("consul.test:8500").unwrap();
        let consul = Client::with_transport(settings, self.clone()).unwrap();
        let reader = Reader { consul, cluster: None, own_datacenter: "dc1".into(), services_with_defaults: None };
        Query::new(reader.into(), ConsulKey::Instances(Target::whole("api")))
    }

    fn answer(&self, request: &http::Request<Bytes>) -> Result<Response, String> {
        let is_stale = request.uri().query().is_some_and(|query| query.contains("stale"));
        let held = if is_stale { Some(*self.follower.lock().unwrap()) } else { *self.leader.lock().unwrap() };
        let held = held.ok_or("No cluster leader")?;
        let instance = |port| json!({"Node": {"Node": "vm", "Address": "10.0.0.1"}, "Service": {"Port": port}});
        let listed: Vec<Value> = (0..held.instances).map(instance).collect();
        let mut response = Response { body: json!(listed).to_string().into(), ..Response::default() };
        response.headers.insert("x-consul-index", held.index.into());
        Ok(response)
    }
}

impl Transport for Servers {
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>> {
        Box::pin(std::future::ready(self.answer(&request)))
    }
}

/// How many instances a new answer has.
async fn read(query: &mut Query) -> Option<usize> {
    let answer = query.read(None, &|_| true).await.ok()??;
    Some(serde_json::from_slice::<Instances>(&answer).unwrap().endpoints.len())
}

#[tokio::test(start_paused = true)]
async fn a_follower_answers_without_a_leader_but_cannot_take_callers_back_in_time() {
    let servers = Servers::default();
    let mut query = servers.query();
    let now = Held { index: 10, instances: 2 };
    let earlier = Held { index: 9, instances: 1 };
    servers.hold(now, None);
    assert_eq!(read(&mut query).await, Some(2));

    servers.hold(earlier, None);
    assert_eq!(read(&mut query).await, None);
    servers.hold(earlier, Some(now));
    assert_eq!(read(&mut query).await, None);

    // A snapshot has been restored.
    servers.hold(earlier, Some(earlier));
    assert_eq!(read(&mut query).await, Some(1));
}

#[tokio::test(start_paused = true)]
async fn instances_that_vanish_with_consuls_data_are_kept_for_ten_seconds_and_others_not_at_all() {
    let servers = Servers::default();
    let hold = |index, instances| servers.hold(Held { index, instances }, Some(Held { index, instances }));
    let mut query = servers.query();
    hold(10, 2);
    read(&mut query).await;
    hold(11, 0);
    assert_eq!(read(&mut query).await, Some(0));

    hold(12, 2);
    read(&mut query).await;
    hold(1, 0);
    assert_eq!(read(&mut query).await, None);
    tokio::time::advance(Duration::from_secs(9)).await;
    assert_eq!(read(&mut query).await, None);
    tokio::time::advance(Duration::from_secs(2)).await;
    assert_eq!(read(&mut query).await, Some(0));
}

#[tokio::test(start_paused = true)]
async fn a_query_that_takes_over_from_a_stream_does_not_believe_an_empty_list_at_once() {
    let servers = Servers::default();
    let mut query = servers.query().after_another_reader();
    assert_eq!(read(&mut query).await, None);
    tokio::time::advance(Duration::from_secs(11)).await;
    assert_eq!(read(&mut query).await, Some(0));
}
