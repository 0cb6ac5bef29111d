//! Answers that only a current Consul gives, from a stub on IPv6 loopback.

use std::{convert::Infallible, sync::mpsc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use moorline_consul::{Client, Error, Settings};
use moorline_model::catalog::{Check, ClusterId, Entry, Instance};
use serde_json::{Value, json};
use tokio::net::TcpListener;

/// Gives a client, and the target and body of each request that it sends.
async fn stub(header: (&'static str, &'static str), body: &'static str) -> (Client, mpsc::Receiver<(String, Value)>) {
    let listener = TcpListener::bind("[::1]:0").await.expect("IPv6 loopback");
    let (mut settings, (sender, requests)) = (Settings::default(), mpsc::channel());
    settings.set_address(&listener.local_addr().expect("an address").to_string()).expect("it is accepted");
    let service = service_fn(move |request: Request<Incoming>| {
        let (sender, target) = (sender.clone(), request.uri().to_string());
        async move {
            let sent = request.collect().await.expect("a body").to_bytes();
            let _ = sender.send((target, serde_json::from_slice(&sent).unwrap_or_default()));
            Ok::<_, Infallible>(
                Response::builder().header(header.0, header.1).body(Full::new(Bytes::from(body))).expect("a response"),
            )
        }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    (Client::new(settings).expect("a client"), requests)
}

#[tokio::test]
async fn mode_and_locality_go_to_a_server_that_takes_them() {
    let (consul, requests) = stub(("x-consul-index", "1"), "true").await;
    let modern = json!({"ID": "a", "Proxy": {"Mode": "direct"}, "Locality": {"Region": "eu", "Zone": "eu-1"}});
    let instance: Instance = serde_json::from_value(modern.clone()).unwrap();
    let entry = Entry { node: "n".into(), node_address: "::1".into(), instance, check: Check::default() };
    consul.register(&entry, &ClusterId::parse("c").unwrap()).await.unwrap();
    let sent = &requests.recv().unwrap().1["Service"];
    assert_eq!([&sent["Proxy"]["Mode"], &sent["Locality"]], [&modern["Proxy"]["Mode"], &modern["Locality"]]);
}

#[tokio::test]
async fn an_answer_thinned_by_acls_is_no_answer_and_an_empty_id_is_never_sent() {
    let (consul, requests) = stub(("x-consul-results-filtered-by-acls", "true"), "null").await;
    assert!(consul.deregister_service("n", "").await.is_err() && requests.try_recv().is_err());
    assert!(matches!(consul.read_node("n").await, Err(Error::Partial)));
}

#[tokio::test]
async fn intentions_are_watched_by_their_match_where_that_has_an_index() {
    let (consul, requests) = stub(("x-consul-index", "7"), r#"{"api": null}"#).await;
    let mut watch = consul.watch(consul.intention_changes("api").await.unwrap());
    for _ in 0..2 {
        watch.next().await.unwrap();
    }
    let (target, _) = requests.try_iter().last().unwrap();
    assert_eq!(target, "/v1/connect/intentions/match?by=destination&name=api&index=7&wait=300000ms");
}

#[tokio::test]
async fn a_burst_of_requests_shares_the_connections_that_are_allowed() {
    let listener = TcpListener::bind("[::1]:0").await.unwrap();
    let mut settings = Settings { max_connections: Some(3), ..Settings::default() };
    settings.set_address(&listener.local_addr().unwrap().to_string()).unwrap();
    let (consul, (accepted, connections)) = (Client::new(settings).unwrap(), mpsc::channel());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            accepted.send(()).unwrap();
            let answer = service_fn(async |_| Ok::<_, Infallible>(Response::new(Full::new(Bytes::from("true")))));
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), answer));
        }
    });
    let mut burst = tokio::task::JoinSet::new();
    for consul in std::iter::repeat_n(consul, 50) {
        burst.spawn(async move { consul.deregister_node("n").await });
    }
    assert!(burst.join_all().await.iter().all(Result::is_ok));
    assert_eq!(connections.try_iter().count(), 3);
}
