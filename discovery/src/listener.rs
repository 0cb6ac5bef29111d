//! Takes sidecars' connections, with a limit on all that one can hold. Only a certificate of the mesh gets in.

use std::{convert::Infallible, future::ready, pin::pin, sync::Arc, time::Duration};

use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use moorline_identity::Current;
use moorline_stream::wire;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};
use tonic::{Status, body::Body};

use crate::{
    codec::{SmallBuffers, in_small_frames},
    metrics::Refusal,
    session::Sessions,
};

/// With the chart's two replicas, either one can serve this many sidecars alone.
const MAX_CONNECTIONS: u64 = 16_384;
/// This many file descriptors are left for the webhook's connections and for those to Consul.
const RESERVED_DESCRIPTORS: u64 = 1536;
/// A sidecar has this long for its handshake.
const STALL: Duration = Duration::from_secs(5);
/// Sidecars ping far more often, so this only finds those that have vanished.
const PING_AFTER: Duration = Duration::from_secs(30);
/// This bounds what a sidecar can send ahead of our reading.
const WINDOW: u32 = 64 << 10;
/// Updates wait in the outbox once the connection has this much to send. Its queue never shrinks again.
const SEND_BUFFER: usize = 2 << 10;
/// A replica that stops goes on accepting for this long, so that every kube-proxy has learnt of it.
const LINGER: Duration = Duration::from_millis(1500);
/// It then ends its streams at random over this time, so that its sidecars do not all move at once.
const SPREAD: Duration = Duration::from_secs(3);
/// `accept` fails at once while the process has no file descriptor left, and the loop must not spin.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub(crate) struct Listener {
    pub sessions: Arc<Sessions>,
    pub identity: Current,
    /// This is cancelled when the replica is told to stop.
    pub stopping: CancellationToken,
}

impl Listener {
    /// Returns once the replica is stopping, and its last stream has ended.
    pub async fn serve(self, listener: TcpListener) {
        let connections = TaskTracker::new();
        tokio::select! {
            () = self.accept_all(&listener, &connections) => {}
            () = self.after_stop(LINGER) => {}
        }
        drop(listener);
        connections.close();
        let _ = timeout(SPREAD + ACCEPT_PAUSE, connections.wait()).await;
    }

    async fn after_stop(&self, delay: Duration) {
        self.stopping.cancelled().await;
        sleep(delay).await;
    }

    async fn accept_all(&self, listener: &TcpListener, connections: &TaskTracker) {
        let descriptors = moorline_process::raise_descriptor_limit();
        let limit = descriptors.saturating_sub(RESERVED_DESCRIPTORS).max(descriptors / 4).min(MAX_CONNECTIONS);
        let room = Arc::new(Semaphore::new(limit as usize));
        loop {
            let socket = match listener.accept().await {
                Ok((socket, _)) => socket,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a sidecar's connection");
                    sleep(ACCEPT_PAUSE).await;
                    continue;
                }
            };
            // A connection past the limit is closed at once, so that its sidecar tries another replica.
            let Ok(permit) = room.clone().try_acquire_owned() else {
                self.sessions.metrics.refused(Refusal::Limit);
                continue;
            };
            let listener = self.clone();
            connections.spawn(async move {
                listener.serve_connection(socket).await;
                drop(permit);
            });
        }
    }

    async fn serve_connection(self, socket: TcpStream) {
        // A handshake needs more memory than a stream does. On the heap, that is freed once it is over.
        let (tls, service) = match Box::pin(self.authenticate(socket)).await {
            Ok(authenticated) => authenticated,
            Err(error) => {
                tracing::debug!(%error, "refused a discovery stream to a caller without a valid certificate");
                self.sessions.metrics.refused(Refusal::Handshake);
                return;
            }
        };
        let chain = tls.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let distrusted = moorline_identity::until_distrusted(self.identity.clone(), chain);

        let closing = CancellationToken::new();
        let answer = service_fn(|request| answer(self.sessions.clone(), service.clone(), request, closing.clone()));
        let mut http = http2::Builder::new(TokioExecutor::new());
        http.timer(TokioTimer::new()).keep_alive_interval(PING_AFTER).max_concurrent_streams(1);
        http.initial_stream_window_size(WINDOW).initial_connection_window_size(WINDOW).max_send_buf_size(SEND_BUFFER);
        let mut connection = pin!(http.serve_connection(TokioIo::new(tls), answer));
        tokio::select! {
            _ = &mut connection => {}
            () = distrusted => {}
            () = self.after_stop(LINGER + SPREAD.mul_f64(fastrand::f64())) => {
                closing.cancel();
                let _ = connection.await;
            }
        }
    }

    /// Gives the connection with its caller's service. It is boxed, as hyper has room for it in each of its states.
    async fn authenticate(&self, socket: TcpStream) -> anyhow::Result<(Box<TlsStream<TcpStream>>, Arc<str>)> {
        socket.set_nodelay(true)?;
        let identity = self.identity.borrow().clone();
        let tls = timeout(STALL, TlsAcceptor::from(identity.server()?).accept(socket)).await??;
        let caller = identity.peer(tls.get_ref().1)?;
        // A token of another datacenter may have no right to read this one.
        anyhow::ensure!(caller.datacenter == identity.id.datacenter, "{caller} is of another datacenter");
        Ok((Box::new(tls), caller.service.into()))
    }
}

async fn answer(
    sessions: Arc<Sessions>,
    service: Arc<str>,
    request: http::Request<Incoming>,
    closing: CancellationToken,
) -> Result<http::Response<Body>, Infallible> {
    if request.uri().path() != wire::METHOD {
        return Ok(Status::unimplemented("this replica does not have that method").into_http());
    }
    let open = tower::service_fn(move |request| {
        ready(sessions.open(service.clone(), request, closing.clone()).map(tonic::Response::new))
    });
    let mut grpc = tonic::server::Grpc::new(SmallBuffers).max_decoding_message_size(wire::MAX_REQUEST);
    Ok(grpc.streaming(open, request.map(in_small_frames)).await)
}
