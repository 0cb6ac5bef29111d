//! The HTTPS server, with a limit on everything that a client can hold.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    http::{HeaderValue, header},
};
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

use crate::{
    admission::Admission,
    routes::{self, STALL},
};

/// An API server needs one connection for each review under way, so only a flood comes near this.
const MAX_CONNECTIONS: usize = 1024;
/// This is above the API server's own 90 s, so that we never close a connection as it picks it for a review.
const IDLE: Duration = Duration::from_secs(120);
/// A replica that leaves goes on accepting for this long, so that every kube-proxy has learnt of it.
const LINGER: Duration = Duration::from_secs(5);
/// `accept` fails at once while the process has no file descriptor left, and the loop must not spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Returns once `leaving` is cancelled and the last review is answered.
pub async fn serve(listener: TcpListener, tls: rustls::ServerConfig, admission: Admission, leaving: CancellationToken) {
    let server = Server {
        tls: TlsAcceptor::from(Arc::new(tls)),
        routes: routes::all(admission),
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
