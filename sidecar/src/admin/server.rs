//! A small HTTP server for the sidecar's own endpoints.

use std::{collections::VecDeque, convert::Infallible, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::net::connections::{self, HANDSHAKE_TIMEOUT};

/// The callers prove no identity, so they get little room and little time. One more connection pushes out the oldest,
/// so that callers that stall cannot keep all the room.
const MAX_CONNECTIONS: usize = 32;
/// This is far longer than any sensible timeout of a probe or a scrape.
const MAX_DURATION: Duration = Duration::from_secs(60);
/// The requests have no body, and only a few headers.
const MAX_HEAD: usize = 16 << 10;

pub const NOT_FOUND: (StatusCode, String) = (StatusCode::NOT_FOUND, String::new());

/// `answer` takes a request's path, and gives the status and the body.
pub async fn serve<F>(listener: TcpListener, answer: impl Fn(String) -> F + Clone + Send + 'static)
where
    F: Future<Output = (StatusCode, String)> + Send + 'static,
{
    let mut open: VecDeque<AbortOnDropHandle<_>> = VecDeque::new();
    loop {
        let (stream, _) = connections::accept(&listener).await;
        let answer = answer.clone();
        let service = service_fn(move |request: Request<Incoming>| respond(answer(request.uri().path().into())));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT).keep_alive(false).max_buf_size(MAX_HEAD);
        let connection = tokio::time::timeout(MAX_DURATION, http.serve_connection(TokioIo::new(stream), service));
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.pop_front();
        }
        open.push_back(AbortOnDropHandle::new(tokio::spawn(connection)));
    }
}

async fn respond(answer: impl Future<Output = (StatusCode, String)>) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, text) = answer.await;
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
    Ok(response)
}
