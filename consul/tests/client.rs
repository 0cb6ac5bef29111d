//! The client, against a stub on IPv6 loopback.

use std::{convert::Infallible, sync::mpsc};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Request, Response, body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use moorline_consul::{Client, Error, Settings};
use serde_json::Value;
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

/// Gives a client, and the target and body of each request that it sends.
async fn stub(header: (&'static str, &'static str), body: &'static str) -> (Client, mpsc::Receiver<(String, Value)>) {
    let listener = TcpListener::bind("[::1]:0").await.expect("IPv6 loopback");
    let mut settings = Settings::default();
    let (sender, requests) = mpsc::channel();
    settings.set_address(&listener.local_addr().expect("an address").to_string()).expect("it is accepted");
    let service = service_fn(move |request: Request<Incoming>| {
        let sender = sender.clone();
        let target = request.uri().to_string();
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
async fn an_answer_that_acls_have_thinned_out_is_an_error() {
    let (consul, _requests) = stub(("x-consul-results-filtered-by-acls", "true"), "null").await;
    assert!(matches!(consul.read_node("n").await, Err(Error::Partial)));
}

#[tokio::test]
async fn a_deregistration_with_an_empty_id_is_never_sent() {
    let (consul, requests) = stub(("x-consul-index", "1"), "true").await;
    assert!(consul.deregister_service("n", "").await.is_err());
    assert!(requests.try_recv().is_err());
}

#[tokio::test]
async fn a_burst_of_requests_shares_the_connections_that_are_allowed() {
    let listener = TcpListener::bind("[::1]:0").await.unwrap();
    let mut settings = Settings { max_connections: Some(3), ..Settings::default() };
    settings.set_address(&listener.local_addr().unwrap().to_string()).unwrap();
    let consul = Client::new(settings).unwrap();
    let (accepted, connections) = mpsc::channel();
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

#[tokio::test]
async fn a_blocking_query_that_nobody_awaits_any_more_keeps_its_connection_until_consul_answers() {
    let listener = TcpListener::bind("[::1]:0").await.unwrap();
    let mut settings = Settings { max_connections: Some(1), ..Settings::default() };
    settings.set_address(&listener.local_addr().unwrap().to_string()).unwrap();
    let consul = Client::new(settings).unwrap();

    let is_blocking = CancellationToken::new();
    let may_answer = CancellationToken::new();
    let (has_blocked, release) = (is_blocking.clone(), may_answer.clone());
    let answer = service_fn(move |request: Request<Incoming>| {
        let (has_blocked, release) = (has_blocked.clone(), release.clone());
        async move {
            if request.uri().query().is_some() {
                has_blocked.cancel();
                release.cancelled().await;
            }
            Response::builder().header("x-consul-index", "7").body(Full::new(Bytes::from("true")))
        }
    });
    // This server takes one connection only, so the last request is answered only if the first connection was kept.
    tokio::spawn(async move {
        let (stream, _) = listener.accept().await.unwrap();
        drop(listener);
        http1::Builder::new().serve_connection(TokioIo::new(stream), answer).await
    });

    let mut watch = consul.watch(moorline_consul::catalog::names());
    watch.next().await.unwrap();
    assert!(is_blocking.run_until_cancelled(watch.next()).await.is_none());
    tokio::task::yield_now().await;
    may_answer.cancel();
    consul.deregister_node("n").await.unwrap();
}
