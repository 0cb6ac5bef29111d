//! What an app can notice of its callers' connections being pooled.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use hyper::{server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};

use super::*;

const EMPTY_ANSWER: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

#[test]
#[ignore = "needs the lab: make test"]
fn a_request_that_changes_something_is_not_sent_twice_and_another_at_most_twice() {
    let mesh = Mesh::start();
    let crashes = Arc::new(AtomicUsize::new(0));
    let counted = crashes.clone();
    let _api = mesh.callee(raw_app(move |mut stream| {
        loop {
            let head = read_head(&mut stream);
            if head.contains("/crash") {
                counted.fetch_add(1, Relaxed);
            }
            if !head.contains("/fine") || stream.write_all(EMPTY_ANSWER).is_err() {
                return;
            }
        }
    }));
    let web = mesh.caller();
    let mut client = web.http_1();
    for (method, most) in [("POST", 1), ("DELETE", 1), ("GET", 2)] {
        assert_eq!(client.get("/fine").status, 200);
        assert_eq!(client.send(method, "/crash", &[], Vec::new()).unwrap().header("moorline-error"), "inbound reset");
        assert!((1..=most).contains(&crashes.swap(0, Relaxed)), "{method}");
    }
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_idle_connection_to_the_app_is_closed_while_its_caller_stays() {
    let mesh = Mesh::start();
    let (app, api) = mesh.instance("api");
    let web = mesh.caller();
    let mut client = web.http_1();
    let first = client.get("/").seen["connection"].clone();
    soon("the app's worker is free again", || api.sidecar.process.connections_to(app.port) == 0);
    assert_ne!(client.get("/").seen["connection"], first);
    assert_eq!(client.get_with("/", &[("connection", "close")]).seen["headers"]["connection"], "close");
}

#[test]
#[ignore = "needs the lab: make test"]
fn a_body_is_not_lost_on_a_connection_that_was_answered_in_http_1_0() {
    let mesh = Mesh::start();
    let _api = mesh.callee(raw_app(|mut stream| {
        while let Some(line) = read_head(&mut stream).lines().next() {
            let head = format!("HTTP/1.0 200 OK\r\nconnection: keep-alive\r\ncontent-length: {}\r\n\r\n", line.len());
            let _ = stream.write_all([&head, line].concat().as_bytes());
        }
    }));
    let web = mesh.caller();
    let mut client = web.http_1();
    assert_eq!([client.get("/").body, client.get("/").body], ["GET / HTTP/1.1", "GET / HTTP/1.1"]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_http_2_get_keeps_its_body_on_the_way_to_an_http_1_app() {
    let mesh = Mesh::start();
    let app = HttpApp::only_http_1("api");
    let _api = mesh.callee(app.port);
    let web = mesh.caller();
    // From a pipe curl sends a body of unknown length.
    let mut curl = std::process::Command::new("curl");
    curl.args(["-sS", "--noproxy", "*", "--http2-prior-knowledge", "-XGET", "-T-"]);
    assert_has(&output(curl.arg(format!("127.0.0.1:{}", web.local_port())), "query").printed, &[r#""length":5"#]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn an_apps_limit_on_streams_holds_for_each_connection_and_not_for_all_callers_together() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let listener = runtime.block_on(tokio::net::TcpListener::bind(("127.0.0.1", free_port()))).unwrap();
    let mesh = Mesh::start();
    let _api = mesh.callee(listener.local_addr().unwrap().port());
    let web = mesh.caller();

    // No request is answered before all five have come.
    let all_have_come = Arc::new(tokio::sync::Barrier::new(5));
    let service = service_fn(move |_| {
        let all_have_come = all_have_come.clone();
        async move {
            all_have_come.wait().await;
            anyhow::Ok(Response::new(String::new()))
        }
    });
    runtime.spawn(async move {
        let mut server = http2::Builder::new(TokioExecutor::new());
        server.max_concurrent_streams(2);
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(server.serve_connection(TokioIo::new(stream), service.clone()));
        }
    });
    let calls = [(); 5].map(|()| web.http_2()).map(|mut client| std::thread::spawn(move || client.get("/").status));
    assert_eq!(calls.map(|call| call.join().unwrap()), [200; 5]);
}

#[test]
#[ignore = "needs the lab: make test"]
fn connections_past_the_services_limit_are_closed() {
    let mesh = Mesh::start();
    mesh.configure_newer("service-defaults", "api", json!({"Protocol": "http", "MaxInboundConnections": 2}));
    let _api = mesh.instance("api");
    let web = mesh.caller_in_mode("tcp");
    let mut kept = [web.http_1(), web.http_1()];
    assert!(kept.iter_mut().all(|client| client.get("/").status == 200));
    assert!(web.http_1().send("GET", "/", &[], Vec::new()).is_err());
    drop(kept);
    soon("there is room again", || web.http_1().send("GET", "/", &[], Vec::new()).is_ok());
}
