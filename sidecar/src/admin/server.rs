//! A small HTTP server for the sidecar's own endpoints.

use std::{
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use http::{Request, Response, StatusCode, header, request::Parts};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::TcpListener;
use tokio_util::task::AbortOnDropHandle;

use crate::net::connections::{self, HANDSHAKE_TIMEOUT};

/// The callers prove no identity, so they get little room. There are this many places for connections that are being
/// answered, and as many for those that have not asked yet. One more pushes out the oldest of its own kind.
const MAX_CONNECTIONS: usize = 32;
/// The requests have no body, and only a few headers.
const MAX_HEAD: usize = 16 << 10;

/// A status with its body. An error closes the connection without a response.
pub type Answer = anyhow::Result<(StatusCode, String)>;

pub const NOT_FOUND: (StatusCode, String) = (StatusCode::NOT_FOUND, String::new());

struct Connection {
    has_asked: Arc<AtomicBool>,
    task: AbortOnDropHandle<hyper::Result<()>>,
}

/// An answer has no time limit of ours. It ends when its caller gives up, as the kubelet does after a probe's timeout.
pub async fn serve<F>(listener: TcpListener, answer: impl Fn(Parts) -> F + Clone + Send + 'static)
where
    F: Future<Output = Answer> + Send + 'static,
{
    let mut open = VecDeque::new();
    loop {
        let (stream, _) = connections::accept(&listener).await;
        let has_asked = Arc::new(AtomicBool::new(false));
        let answer = answer.clone();
        let asked = has_asked.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            asked.store(true, Relaxed);
            respond(answer(request.into_parts().0))
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(HANDSHAKE_TIMEOUT).keep_alive(false).max_buf_size(MAX_HEAD);
        let task = AbortOnDropHandle::new(tokio::spawn(http.serve_connection(TokioIo::new(stream), service)));
        open.push_back(Connection { has_asked, task });

        // The connection gets to read its request before a burst of others can push it out.
        tokio::task::yield_now().await;
        make_room(&mut open);
    }
}

fn make_room(open: &mut VecDeque<Connection>) {
    open.retain(|connection| !connection.task.is_finished());
    for has_asked in [false, true] {
        let is_of_this_kind = |connection: &Connection| connection.has_asked.load(Relaxed) == has_asked;
        while open.iter().filter(|connection| is_of_this_kind(connection)).count() > MAX_CONNECTIONS
            && let Some(oldest) = open.iter().position(is_of_this_kind)
        {
            open.remove(oldest);
        }
    }
}

async fn respond(answer: impl Future<Output = Answer>) -> anyhow::Result<Response<Full<Bytes>>> {
    let (status, text) = answer.await?;
    let mut response = Response::new(Full::from(text));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, header::HeaderValue::from_static("text/plain; version=0.0.4"));
    Ok(response)
}

#[cfg(test)]
mod tests {
    use tokio::{
        io::{AsyncReadExt, AsyncWriteExt},
        net::TcpStream,
    };
    use tokio_util::sync::CancellationToken;

    use super::*;

    #[tokio::test]
    async fn idle_connections_push_out_each_other_and_not_one_that_is_being_answered() -> anyhow::Result<()> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let address = listener.local_addr()?;
        let [is_asked, may_answer] = [CancellationToken::new(), CancellationToken::new()];
        let tokens = (is_asked.clone(), may_answer.clone());
        tokio::spawn(serve(listener, move |_| {
            let (is_asked, may_answer) = tokens.clone();
            async move {
                is_asked.cancel();
                may_answer.cancelled().await;
                Ok((StatusCode::OK, "alive".into()))
            }
        }));
        let mut slow = TcpStream::connect(address).await?;
        slow.write_all(b"GET / HTTP/1.1\r\n\r\n").await?;
        is_asked.cancelled().await;

        let mut idle = Vec::new();
        for _ in 0..2 * MAX_CONNECTIONS {
            idle.push(TcpStream::connect(address).await?);
        }
        assert_eq!(idle[MAX_CONNECTIONS - 1].read(&mut [0]).await?, 0);

        may_answer.cancel();
        let mut response = String::new();
        slow.read_to_string(&mut response).await?;
        assert!(response.ends_with("alive"), "{response}");
        Ok(())
    }
}
