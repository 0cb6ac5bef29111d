//! Logins on a paused clock, against a Consul in memory that has nothing but tokens.

use std::{
    collections::BTreeMap,
    io::Write,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::StatusCode;
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};

use crate::{
    client::Client,
    message::request::Request,
    settings::{Credentials, Settings},
    transport::{Response, Transport},
};

const ROUND_TRIP: Duration = Duration::from_millis(5);
const TEN_MINUTES: Duration = Duration::from_secs(600);

#[derive(Default)]
struct State {
    /// The time of each attempt to log in.
    logins: Vec<Instant>,
    /// Each token, with the time from which it is known.
    tokens: BTreeMap<String, Instant>,
    /// How long a new token takes to reach the server that answers.
    lag: Duration,
    refuses_logins: bool,
}

#[derive(Clone, Default)]
struct Consul(Arc<Mutex<State>>);

impl Consul {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap()
    }

    fn answer(&self, request: &http::Request<Bytes>) -> (StatusCode, String) {
        let mut state = self.state();
        if request.uri().path() == "/v1/acl/login" {
            state.logins.push(Instant::now());
            if state.refuses_logins {
                return (StatusCode::FORBIDDEN, "Permission denied".into());
            }
            let token = format!("token-{}", state.logins.len());
            let known_from = Instant::now() + state.lag;
            state.tokens.insert(token.clone(), known_from);
            return (StatusCode::OK, json!({"SecretID": token}).to_string());
        }

        let token = request.headers()["x-consul-token"].to_str().unwrap();
        let is_known = state.tokens.get(token).is_some_and(|known_from| *known_from <= Instant::now());
        // A login's token is local, so no other datacenter knows it.
        let is_for_elsewhere = request.uri().query().is_some_and(|query| query.contains("dc="));
        if is_known && !is_for_elsewhere {
            (StatusCode::OK, "{}".into())
        } else {
            (StatusCode::FORBIDDEN, "ACL not found".into())
        }
    }
}

impl Transport for Consul {
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>> {
        Box::pin(async move {
            sleep(ROUND_TRIP).await;
            let (status, body) = self.answer(&request);
            Ok(Response { status, body: body.into(), ..Response::default() })
        })
    }
}

/// A pod that logs in, and keeps asking Consul as a sidecar does.
struct Pod {
    client: Client,
    watches: JoinSet<()>,
    _bearer_file: NamedTempFile,
}

impl Pod {
    fn of(consul: &Consul) -> Self {
        let mut bearer_file = NamedTempFile::new().unwrap();
        bearer_file.write_all(b"the account's token").unwrap();
        let credentials = Credentials::Login {
            method: "moorline".into(),
            bearer_file: bearer_file.path().into(),
            meta: BTreeMap::new(),
        };
        let mut settings = Settings { credentials, ..Settings::default() };
        settings.set_address("consul.test:8500").unwrap();
        let client = Client::with_transport(settings, consul.clone()).unwrap();
        Self { client, watches: JoinSet::new(), _bearer_file: bearer_file }
    }

    fn start_watches(&mut self, count: usize, request: &Request) {
        for _ in 0..count {
            let mut watch = self.client.watch(request.clone());
            self.watches.spawn(async move {
                loop {
                    let _ = watch.next().await;
                }
            });
        }
    }
}

fn services() -> Request {
    Request::get("catalog/services")
}

#[tokio::test(start_paused = true)]
async fn fifty_watches_share_one_login() {
    let consul = Consul::default();
    let mut pod = Pod::of(&consul);
    pod.start_watches(50, &services());

    sleep(TEN_MINUTES).await;

    assert_eq!(consul.state().logins.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_deleted_token_costs_one_login_within_a_second() {
    let consul = Consul::default();
    let mut pod = Pod::of(&consul);
    pod.start_watches(50, &services());
    sleep(Duration::from_secs(60)).await;

    consul.state().tokens.clear();
    let deleted_at = Instant::now();
    sleep(TEN_MINUTES).await;

    let logins = consul.state().logins.clone();
    assert_eq!(logins.len(), 2);
    assert!(logins[1] - deleted_at < Duration::from_secs(1), "{:?}", logins[1] - deleted_at);
}

#[tokio::test(start_paused = true)]
async fn a_follower_that_lags_is_waited_for_without_another_login() {
    let consul = Consul::default();
    consul.state().lag = Duration::from_secs(1);
    let pod = Pod::of(&consul);

    pod.client.send(&services()).await.map(drop).unwrap();

    assert_eq!(consul.state().logins.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn another_datacenter_that_never_knows_the_token_causes_no_login() {
    let consul = Consul::default();
    let mut pod = Pod::of(&consul);
    pod.start_watches(1, &services());
    pod.start_watches(5, &services().query("dc", "west"));

    sleep(TEN_MINUTES).await;

    assert_eq!(consul.state().logins.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn logins_whose_tokens_never_work_slow_down_to_one_a_minute() {
    let consul = Consul::default();
    consul.state().lag = Duration::from_secs(24 * 3600);
    let mut pod = Pod::of(&consul);
    pod.start_watches(50, &services());
    sleep(TEN_MINUTES).await;
    consul.state().logins.clear();

    sleep(TEN_MINUTES).await;

    let logins = consul.state().logins.len();
    assert!((8..=10).contains(&logins), "{logins} logins in ten minutes");
}

#[tokio::test(start_paused = true)]
async fn a_refused_login_is_tried_again_every_fifteen_to_thirty_seconds() {
    let consul = Consul::default();
    consul.state().refuses_logins = true;
    let mut pod = Pod::of(&consul);
    pod.start_watches(1, &services());
    sleep(TEN_MINUTES).await;
    consul.state().logins.clear();

    sleep(TEN_MINUTES).await;

    let logins = consul.state().logins.len();
    assert!((19..=41).contains(&logins), "{logins} logins in ten minutes");
}
