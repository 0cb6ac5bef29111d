//! A Consul that keeps failing, or that answers what no real one would.

use std::time::{Duration, Instant};

use http::Response;
use moorline_consul::{
    Client, Credentials,
    catalog::{self, Health},
};
use moorline_model::{
    address_index::Page,
    consul::spiffe::SpiffeId,
    routing::intentions::{Denial, Source},
};
use moorline_tests::{Recording, Stub};
use serde_json::json;
use tokio::task::JoinSet;

use crate::{login, with_client};

/// How long the requests are counted for. It is no wait for anything.
const WINDOW: Duration = Duration::from_secs(5);

/// Lets `count` watches fail, and gives how many retries the client's budget allows in the time that this took.
async fn keep_watching(consul: Client, count: usize) -> usize {
    let started = Instant::now();
    let mut watches = JoinSet::new();
    for index in 0..count {
        let mut watch = consul.watch(Health::of_proxies(&format!("service-{index}"), ""));
        watches.spawn(async move { watch.next_good("instances", |_| Ok(())).await });
    }
    tokio::time::sleep(WINDOW).await;
    watches.shutdown().await;
    // The budget starts with 16 retries, and gains four a second.
    16 + (4.0 * started.elapsed().as_secs_f32()).ceil() as usize
}

#[test]
fn sixty_four_refused_watches_share_one_budget() {
    let stub = Stub::start(|_| Response::builder().status(403).body(b"Permission denied".to_vec()).unwrap());
    let allowed = with_client(&stub, Credentials::None, async |consul| keep_watching(consul, 64).await);
    let requests = stub.asked("/health/").len();
    assert!((65..=64 + allowed).contains(&requests), "{requests} requests");
}

#[test]
fn logins_whose_tokens_never_work_cause_no_flood() {
    let recording = Recording::of("1.16.1");
    let stub = Stub::start(move |asked| match asked.target.as_str() {
        "/v1/acl/login" => Response::new(json!({"SecretID": fastrand::u64(..).to_string()}).to_string().into()),
        _ => recording.reply("unknown-token"),
    });
    let started = Instant::now();
    let allowed = with_client(&stub, login(), async |consul| keep_watching(consul, 5).await);
    let requests = stub.asked("/health/").len();
    assert!((6..=5 + allowed).contains(&requests), "{requests} requests");

    // The first token is kept for 2 s, and each later one for twice as long as the one before.
    let allowed_logins = (started.elapsed().as_secs_f32() + 2.0).log2() as usize;
    assert!((1..=allowed_logins).contains(&stub.asked("/acl/login").len()));
}

#[test]
fn an_intention_that_cannot_be_read_denies_its_source_and_no_other() {
    let stub = Stub::start(|asked| {
        let intentions = json!({"api": [{"SourceName": "odd", "Action": 7}, {"SourceName": "*", "Action": "allow"}]});
        let answer = if asked.target.contains("/match") { intentions } else { json!({"Authorized": true}) };
        Response::new(answer.to_string().into())
    });
    let id = SpiffeId { trust_domain: "a.consul".into(), datacenter: "dc1".into(), service: "api".into() };
    let policy = with_client(&stub, Credentials::None, async |consul| consul.policy(&id).await).unwrap();
    assert_eq!(
        [policy.admit(&Source::local("odd")), policy.admit(&Source::local("web"))],
        [Err(Denial::ByIntention), Ok(())]
    );
}

#[test]
fn a_page_of_the_address_index_that_cannot_be_read_is_not_taken_for_deleted() {
    let stub = Stub::answering(json!([{"Node": {}, "Service": {"Port": 70000}}]).to_string());
    let reply = with_client(&stub, Credentials::None, async |consul| consul.send(&Health::of_service("a", "")).await);
    assert!(catalog::address_index_part::<Page>(&reply.unwrap()).is_err());
}
