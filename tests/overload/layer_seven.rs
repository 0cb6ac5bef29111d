//! A sidecar that reads HTTP, under its default memory limit in a real cgroup.

use std::{
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use bytes::Bytes;
use http::Request;
use http_body_util::Full;
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_tests::*;
use serde_json::json;

/// This is the default of `sidecar-proxy-memory-limit`, in MiB.
const MEMORY_LIMIT: u64 = 128;

/// The sidecar of `api`, between a caller and an upstream that only carry bytes.
struct Scene {
    sidecar: Sidecar,
    limit: MemoryLimit,
    caller: Sidecar,
    _others: (Sidecar, HttpApp, Consul),
}

impl Scene {
    fn new() -> Self {
        moorline_process::raise_descriptor_limit();
        let consul = Consul::start();
        consul.configure("proxy-defaults", "global", json!({"Config": {"protocol": "http"}}));
        let app = HttpApp::start("app");
        let proxy = |upstream: &str| json!({"LocalServicePort": app.port, "Upstreams": [{"DestinationName": upstream, "LocalBindPort": free_port()}]});
        let at_layer_four = |service: &str| {
            Sidecar::start(&consul, service, proxy("api"), |command| {
                command.env("MOORLINE_PROTOCOL", "tcp");
            })
        };

        let mut sidecar = Sidecar::spawn(&consul, "api", proxy("peer"), |_| {});
        let limit = MemoryLimit::of_mebibytes(MEMORY_LIMIT);
        limit.restart(&mut sidecar.process);
        sidecar.process.await_log("listeners are up");
        let (caller, upstream) = (at_layer_four("web"), at_layer_four("peer"));
        let this = Self { sidecar, limit, caller, _others: (upstream, app, consul) };
        soon("it serves both ways", || this.ports().iter().all(|port| is_answered(&mut HttpClient::http_1(*port))));
        this
    }

    /// One leads into the sidecar as a caller, and one as its app.
    fn ports(&self) -> [u16; 2] {
        [self.caller.local_port, self.sidecar.local_port]
    }

    fn resets(&self) -> usize {
        self.sidecar.process.log().matches("as memory is short").count()
    }

    fn assert_still_serves(&mut self) {
        for port in self.ports() {
            soon("another request is answered", || {
                assert_eq!(self.sidecar.process.exit_code(), None, "the kernel has killed the sidecar");
                is_answered(&mut HttpClient::http_1(port))
            });
        }
        println!(
            "the sidecar's cgroup peaks at {} MiB, and it has reset {} connections",
            self.limit.peak(),
            self.resets()
        );
    }

    /// Opens that many connections on each side, and sends as much of `bytes` on each as it takes.
    fn flood(&self, count: usize, bytes: &[u8]) -> Vec<TcpStream> {
        let mut open = Vec::new();
        for _ in 0..count {
            for mut stream in self.ports().into_iter().flat_map(connect) {
                stream.set_write_timeout(Some(Duration::from_millis(20))).unwrap();
                let _ = stream.write_all(bytes);
                open.push(stream);
            }
        }
        open
    }
}

fn is_answered(client: &mut HttpClient) -> bool {
    client.send("GET", "/", &[], Vec::new()).is_ok_and(|answer| answer.status == 200)
}

#[test]
#[ignore = "needs the lab: make test-limits"]
fn a_thousand_kept_connections_on_each_side_fit_without_a_reset() {
    let mut scene = Scene::new();
    let mut kept = Vec::new();
    for port in scene.ports().repeat(1000) {
        kept.push(HttpClient::http_1(port));
        assert!(is_answered(kept.last_mut().unwrap()));
    }
    assert!(kept.iter_mut().all(is_answered));
    scene.assert_still_serves();
    assert_eq!(scene.resets(), 0);
}

#[test]
#[ignore = "needs the lab: make test-limits"]
fn a_head_that_takes_over_a_minute_gets_408_and_holds_up_nobody_meanwhile() {
    let mut scene = Scene::new();
    let slow = scene.flood(1, b"GET / HTTP/1.1\r\nhost: api\r\nx-unfinished");
    scene.assert_still_serves();
    assert_eq!(slow.len(), 2);
    for mut stream in slow {
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let mut answer = String::new();
        stream.read_to_string(&mut answer).unwrap();
        assert_has(&answer, &["HTTP/1.1 408", "idle"]);
    }
}

#[test]
#[ignore = "needs the lab: make test-limits"]
fn large_heads_that_never_end_do_not_get_the_sidecar_killed() {
    let mut scene = Scene::new();
    let _open = scene.flood(2500, format!("GET / HTTP/1.1\r\nx-long: {}", "x".repeat(60_000)).as_bytes());
    scene.sidecar.process.await_log("as memory is short");
    scene.assert_still_serves();
}

#[test]
#[ignore = "needs the lab: make test-limits"]
fn uploads_whose_answers_are_not_read_do_not_get_the_sidecar_killed() {
    let mut scene = Scene::new();
    let request = format!("POST /echo HTTP/1.1\r\nhost: a\r\ncontent-length: 900000000\r\n\r\n{}", "x".repeat(1 << 20));
    let _open = scene.flood(1000, request.as_bytes());
    scene.assert_still_serves();
}

#[test]
#[ignore = "needs the lab: make test-limits"]
fn http_2_streams_whose_answers_are_not_read_do_not_get_the_sidecar_killed() {
    let mut scene = Scene::new();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let body = Bytes::from(vec![0; 64 << 20]);
    let _unread = runtime.block_on(async {
        let mut responses = Vec::new();
        for port in scene.ports().repeat(10) {
            let stream = TokioIo::new(tokio::net::TcpStream::connect(("127.0.0.1", port)).await.unwrap());
            let mut client = http2::Builder::new(TokioExecutor::new());
            let (mut sender, connection) = client.initial_stream_window_size(1024).handshake(stream).await.unwrap();
            tokio::spawn(connection);
            for _ in 0..60 {
                responses
                    .push(sender.send_request(Request::post("http://a/echo").body(Full::new(body.clone())).unwrap()));
            }
        }
        responses
    });
    scene.sidecar.process.await_log("as memory is short");
    scene.assert_still_serves();
}
