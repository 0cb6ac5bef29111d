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
/// An API server needs one connection for each review under way, so only a flood comes near this.
const MAX_CONNECTIONS: usize = 1024;
/// A client has this long for each of its handshake, its first request's head, and any body.
const STALL: Duration = Duration::from_secs(3);
/// This is above the API server's own 90 s, so that we never close a connection as it picks it for a review.
const IDLE: Duration = Duration::from_secs(120);
/// A replica that leaves goes on accepting for this long, so that every kube-proxy has learnt of it.
const LINGER: Duration = Duration::from_secs(5);
/// `accept` fails at once while the process has no file descriptor left, and the loop must not spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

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
    let connections = TaskTracker::new();
    let has_lingered = async {
        leaving.cancelled().await;
        sleep(LINGER).await;
    };
    tokio::select! {
        () = server.accept_all(&listener, &connections) => {}
        () = has_lingered => {}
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
    /// This is cancelled when the replica is told to stop.
    leaving: CancellationToken,
    /// This is cancelled later, when it has stopped accepting.
    closing: CancellationToken,
}

impl Server {
    async fn accept_all(&self, listener: &TcpListener, connections: &TaskTracker) {
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = room.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((stream, _)) => {
                    let server = self.clone();
                    connections.spawn(async move {
                        server.serve_connection(stream).await;
                        drop(permit);
                    });
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_PAUSE).await;
                }
            }
        }
    }

    async fn serve_connection(self, stream: TcpStream) {
        let _ = stream.set_nodelay(true);
        let stream = match timeout(STALL, self.tls.accept(stream)).await {
            Ok(Ok(stream)) => stream,
            Ok(Err(error)) => {
                tracing::debug!(%error, "a TLS handshake failed");
                return;
            }
            Err(_) => {
                tracing::debug!("a TLS handshake stalled");
                return;
            }
        };

        let routes = TowerToHyperService::new(self.routes);
        let has_asked = AtomicBool::new(false);
        let service = service_fn(|request| {
            has_asked.store(true, Relaxed);
            let is_leaving = self.leaving.is_cancelled();
            let response = routes.call(request);
            async move {
                let mut response = response.await?;
                // This moves the API server to another replica between two reviews, where no request can be lost.
                if is_leaving {
                    response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
                }
                Ok::<_, std::convert::Infallible>(response)
            }
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(IDLE);
        let mut connection = pin!(http.serve_connection(TokioIo::new(stream), service));

        // Only a client that has sent a request may keep its connection idle.
        let has_ended = timeout(STALL, &mut connection).await.is_ok();
        if has_ended || !has_asked.load(Relaxed) {
            return;
        }
        let is_closing = self.closing.run_until_cancelled(&mut connection).await.is_none();
        if is_closing {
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

impl Hook {
    fn name(self) -> &'static str {
        match self {
            Self::Mutate => "mutate",
            Self::Warn => "warn",
        }
    }
}

/// The answer to a body that is no review. axum turns the pair into a response.
type HttpError = (StatusCode, String);

async fn read_request(body: Body) -> Result<Request, HttpError> {
    let bytes = read_body(body).await?;
    Request::parse(&bytes).map_err(|cause| (StatusCode::BAD_REQUEST, cause))
}

async fn read_body(body: Body) -> Result<Bytes, HttpError> {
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
    let request = match read_request(body).await {
        Ok(request) => request,
        Err(error) => {
            admission.metrics.record(hook.name(), "malformed", started.elapsed());
            return error.into_response();
        }
    };
    let answer = match hook {
        Hook::Mutate => admission.mutate(&request).await,
        Hook::Warn => admission.warn(&request).await,
    };
    let reply = request.reply(&answer);
    admission.metrics.record(hook.name(), answer.outcome(), started.elapsed());
    match reply {
        Ok(json) => ([(header::CONTENT_TYPE, "application/json")], json).into_response(),
        Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("cannot write the reply: {error}")).into_response(),
    }
}
