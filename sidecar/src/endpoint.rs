//! The proxy's own small HTTP endpoints.

use std::{convert::Infallible, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, sync::Semaphore};

use crate::connections::{self, HANDSHAKE_TIMEOUT};

/// Their callers prove no identity, so they get little room and little time.
const MAX_CONNECTIONS: usize = 16;
const MAX_DURATION: Duration = Duration::from_secs(60);

/// `answer` takes a path, and gives the text to send, or `None` for a path that it does not know.
pub async fn serve<F>(listener: TcpListener, answer: impl Fn(String) -> F + Clone + Send + 'static)
where
    F: Future<Output = Option<String>> + Send + 'static,
{
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    while let Ok(permit) = room.clone().acquire_owned().await {
        let ((stream, _), answer) = (connections::accept(&listener).await, answer.clone());
        let service = service_fn(move |request: Request<Incoming>| respond(answer(request.uri().path().into())));
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT).keep_alive(false);
        let connection = http.serve_connection(TokioIo::new(stream), service);
        tokio::spawn(async move { (tokio::time::timeout(MAX_DURATION, connection).await, permit) });
    }
}

async fn respond(text: impl Future<Output = Option<String>>) -> Result<Response<Full<Bytes>>, Infallible> {
    let text = text.await;
    let status = if text.is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND };
    let mut response = Response::new(Full::from(text.unwrap_or_default()));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
    Ok(response)
}
