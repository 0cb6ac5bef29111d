//! An app that speaks HTTP/1.1 and HTTP/2, and answers with what it has seen, as JSON.
//!
//! A request's headers steer it. `x-status` is the status to give, and `x-grpc-status` that of gRPC. With `x-fail-times: N`
//! only the first N requests with the same `x-id` get those. `x-hold` keeps the answer back until [`HttpApp::release`].
//! The path `/echo` sends the body back as it comes, and an upgrade echoes bytes.

use std::{
    collections::{BTreeMap, HashMap},
    convert::Infallible,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Either, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};
use tokio_util::sync::CancellationToken;

use crate::process::free_port;

type Body = Either<Full<Bytes>, Incoming>;

pub struct HttpApp {
    pub port: u16,
    state: Arc<State>,
    _runtime: Runtime,
}

#[derive(Default)]
struct State {
    name: String,
    is_failing: AtomicBool,
    requests: AtomicUsize,
    /// Each request that is being held has one clone of this.
    held: Arc<()>,
    released: CancellationToken,
    tries: Mutex<HashMap<String, usize>>,
}

impl HttpApp {
    pub fn start(name: &str) -> Self {
        Self::start_with(name, auto::Builder::new(TokioExecutor::new()))
    }

    pub fn only_http_1(name: &str) -> Self {
        Self::start_with(name, auto::Builder::new(TokioExecutor::new()).http1_only())
    }

    pub fn only_http_2(name: &str) -> Self {
        Self::start_with(name, auto::Builder::new(TokioExecutor::new()).http2_only())
    }

    fn start_with(name: &str, server: auto::Builder<TokioExecutor>) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let port = free_port();
        let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        let state = Arc::new(State { name: name.into(), ..State::default() });
        let shared = state.clone();
        runtime.spawn(async move {
            while let Ok((stream, from)) = listener.accept().await {
                stream.set_nodelay(true).ok();
                let (server, state) = (server.clone(), shared.clone());
                let service = service_fn(move |request| state.clone().answer(request, from));
                tokio::spawn(async move {
                    let io = TokioIo::new(stream);
                    // Only the server without upgrades can be held to one version.
                    if server.is_http1_available() && server.is_http2_available() {
                        server.serve_connection_with_upgrades(io, service).await.ok()
                    } else {
                        server.serve_connection(io, service).await.ok()
                    }
                });
            }
        });
        Self { port, state, _runtime: runtime }
    }

    /// While this is on, every answer is a 500.
    pub fn set_failing(&self, is_failing: bool) {
        self.state.is_failing.store(is_failing, Relaxed);
    }

    pub fn requests(&self) -> usize {
        self.state.requests.load(Relaxed)
    }

    /// How many requests are waiting for [`Self::release`].
    pub fn held(&self) -> usize {
        Arc::strong_count(&self.state.held) - 1
    }

    pub fn release(&self) {
        self.state.released.cancel();
    }
}

impl State {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
        from: SocketAddr,
    ) -> Result<Response<Body>, Infallible> {
        self.requests.fetch_add(1, Relaxed);
        if request.headers().contains_key("upgrade") || request.method() == "CONNECT" {
            return Ok(switch_to_echo(request));
        }
        if request.uri().path() == "/echo" {
            return Ok(Response::new(Either::Right(request.into_body())));
        }

        let (head, body) = request.into_parts();
        let body = body.collect().await.map(|body| body.to_bytes());
        let headers = as_text(&head.headers);
        if headers.contains_key("x-hold") {
            let _held = self.held.clone();
            self.released.cancelled().await;
        }

        let mut tries = self.tries.lock().unwrap();
        let try_number = tries.entry(headers.get("x-id").cloned().unwrap_or_default()).or_default();
        *try_number += 1;
        let mut response = Response::builder().header("x-case-of-app", "yes");
        if headers.get("x-fail-times").is_none_or(|times| *try_number <= times.parse().unwrap()) {
            response = response.status(headers.get("x-status").map_or("200", String::as_str));
            if let Some(status) = headers.get("x-grpc-status") {
                response = response.header("content-type", "application/grpc").header("grpc-status", status);
            }
        }
        if self.is_failing.load(Relaxed) {
            response = response.status(500);
        }
        let seen = json!({
            "app": self.name,
            "method": head.method.as_str(),
            "path": head.uri.path_and_query().map(|path| path.as_str()),
            "host": head.uri.authority().map(|authority| authority.as_str()).or(headers.get("host").map(String::as_str)),
            "version": format!("{:?}", head.version),
            "headers": headers,
            "length": body.ok().map(|body| body.len()),
            "try": *try_number,
            "connection": from.port(),
        });
        Ok(response.body(Either::Left(Full::new(seen.to_string().into()))).unwrap())
    }
}

fn switch_to_echo(request: Request<Incoming>) -> Response<Body> {
    let mut response = Response::builder();
    if let Some(protocol) = request.headers().get("upgrade") {
        response = response.status(101).header("connection", "upgrade").header("upgrade", protocol);
    }
    tokio::spawn(async move {
        let (mut from, mut to) = tokio::io::split(TokioIo::new(hyper::upgrade::on(request).await.ok()?));
        tokio::io::copy(&mut from, &mut to).await.ok()
    });
    response.body(Either::Left(Full::default())).unwrap()
}

/// The lines of a repeated header are joined by `|`.
pub(crate) fn as_text(headers: &HeaderMap) -> BTreeMap<String, String> {
    let mut joined = BTreeMap::new();
    for name in headers.keys() {
        let lines: Vec<_> = headers.get_all(name).iter().map(|line| String::from_utf8_lossy(line.as_bytes())).collect();
        joined.insert(name.to_string(), lines.join("|"));
    }
    joined
}
