//! The HTTPS server, with a limit on everything that a client can hold.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use axum::{
    Router,
    body::{Body, Bytes, HttpBody},
    extract::State,
    http::{HeaderValue, StatusCode, header},
    response::{IntoResponse, Response},
    routing::post,
};
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::{
    server::conn::http1,
    service::{Service, service_fn},
};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::TlsAcceptor;
use tokio_util::{sync::CancellationToken, task::TaskTracker};

use crate::{admission::Admission, review::Request};

/// The API server takes objects of 3 MiB, and an update's review holds two.
const MAX_BODY: usize = 6 << 20;
const MAX_CONNECTIONS: usize = 1024;
/// For each of the handshake, the first request's head, and any body.
const STALL: Duration = Duration::from_secs(3);
/// Above the API server's 90 s, so that we never close a connection as it picks it for a review.
const IDLE: Duration = Duration::from_secs(120);
/// Time for every kube-proxy to learn that this replica is leaving.
const LINGER: Duration = Duration::from_secs(5);

/// Returns once `leaving` is cancelled and the last review is answered.
pub async fn serve(listener: TcpListener, tls: rustls::ServerConfig, admission: Admission, leaving: CancellationToken) {
    let routes = Router::new()
        .route("/mutate", post(async |State(admission), body| review(admission, Hook::Mutate, body).await))
        .route("/warn", post(async |State(admission), body| review(admission, Hook::Warn, body).await))
        .with_state(Arc::new(admission));
    let server = Server {
        tls: TlsAcceptor::from(Arc::new(tls)),
        routes,
        leaving: leaving.clone(),
        closing: CancellationToken::new(),
    };
    let (connections, room) = (TaskTracker::new(), Arc::new(Semaphore::new(MAX_CONNECTIONS)));
    let accept = async {
        while let Ok(permit) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let server = server.clone();
                    connections.spawn(async move { (server.connection(stream).await, permit) });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(Duration::from_millis(100)).await;
                }
            }
        }
    };
    tokio::select! {
        () = accept => {}
        () = async { leaving.cancelled().await; sleep(LINGER).await } => {}
    }
    drop(listener);
    server.closing.cancel();
    connections.close();
    let _ = timeout(LINGER, connections.wait()).await;
}

#[derive(Clone)]
struct Server {
    tls: TlsAcceptor,
    routes: Router,
    leaving: CancellationToken,
    closing: CancellationToken,
}

impl Server {
    async fn connection(self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let stream = match timeout(STALL, self.tls.accept(stream)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => return tracing::debug!(%error, "a TLS handshake failed"),
            Err(_) => return tracing::debug!("a TLS handshake stalled"),
        };
        let (routes, has_asked) = (TowerToHyperService::new(self.routes), AtomicBool::new(false));
        let service = service_fn(|request| {
            has_asked.store(true, Relaxed);
            let (response, leaving) = (routes.call(request), self.leaving.is_cancelled());
            async move {
                // Moves the API server to another replica between two reviews, where no request can be lost.
                let close = leaving.then_some([(header::CONNECTION, HeaderValue::from_static("close"))]);
                response.await.map(|response| (close, response).into_response())
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));
        if timeout(STALL, &mut connection).await.is_ok() || !has_asked.load(Relaxed) {
            return;
        }
        if self.closing.run_until_cancelled(&mut connection).await.is_none() {
            connection.as_mut().graceful_shutdown();
            let _ = connection.await;
        }
    }
}

#[derive(Clone, Copy)]
enum Hook {
    Mutate,
    Warn,
}

async fn read(body: Body) -> Result<Bytes, (StatusCode, String)> {
    let too_large = || (StatusCode::PAYLOAD_TOO_LARGE, format!("a review may have {} MiB at most", MAX_BODY >> 20));
    if body.size_hint().lower() > MAX_BODY as u64 {
        return Err(too_large());
    }
    match timeout(STALL, Limited::new(body, MAX_BODY).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => Err((StatusCode::BAD_REQUEST, format!("cannot read the review: {error}"))),
        Err(_) => Err((StatusCode::REQUEST_TIMEOUT, format!("the review did not arrive within {} s", STALL.as_secs()))),
    }
}

async fn review(admission: Arc<Admission>, hook: Hook, body: Body) -> Response {
    let started = Instant::now();
    let name = if let Hook::Mutate = hook { "mutate" } else { "warn" };
    let parsed =
        read(body).await.and_then(|body| Request::parse(&body).map_err(|cause| (StatusCode::BAD_REQUEST, cause)));
    let request = match parsed {
        Ok(request) => request,
        Err(refusal) => {
            admission.metrics.record(name, "malformed", started.elapsed());
            return refusal.into_response();
        }
    };
    let answer = match hook {
        Hook::Mutate => admission.mutate(&request).await,
        Hook::Warn => admission.warn(&request).await,
    };
    let outcome = match (&answer.refusal, answer.patch.is_empty(), answer.warnings.is_empty()) {
        (Some(_), ..) => "refused",
        (None, false, _) => "injected",
        (None, true, false) => "warned",
        (None, true, true) => "unchanged",
    };
    let reply = request.reply(&answer);
    admission.metrics.record(name, outcome, started.elapsed());
    ([(header::CONTENT_TYPE, "application/json")], reply).into_response()
}
