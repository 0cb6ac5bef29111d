//! The paths that a config entry's `Expose` opens to callers without a certificate, each on a port of the sidecar's.

use std::{
    collections::{BTreeSet, HashMap},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use futures::future::BoxFuture;
use http::{Method, Response, StatusCode};
use hyper::body::Incoming;
use moorline_model::{
    consul::expose::ExposedPath,
    routing::{
        access_log::AccessLog,
        protocol::{Protocol, ProtocolMode},
    },
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::Semaphore,
};
use tokio_util::task::AbortOnDropHandle;

use super::Inbound;
use crate::{
    layer_seven::{
        detect, message,
        pool::Pool,
        refusal::{Reason, Refusal},
        server::{self, Exchange, Handler, Reply},
        watchdog::Watchdog,
    },
    metrics::{Failure, METRICS, NO_SERVICE, Peer},
    net::{connections, relay, socket::Socket},
};

/// Anyone can open these connections, so they have a limit of their own, and take no room from the mesh's callers.
static PLACES: Semaphore = Semaphore::const_new(256);
/// A port that was taken is tried again after this time.
const RETRY_PAUSE: Duration = Duration::from_secs(5);

/// A pod that its annotations keep strict, or at layer 4, exposes nothing. Nor does the app's own port get taken.
fn paths(inbound: &Inbound) -> Vec<ExposedPath> {
    let is_strict = inbound.redirect.as_ref().is_some_and(|redirect| redirect.is_strict);
    if is_strict || inbound.mode == ProtocolMode::Tcp {
        return Vec::new();
    }
    let mut paths = inbound.guards.exposed_paths();
    paths.retain(|path| ![0, inbound.registration.proxy.local_service_port].contains(&path.listener_port));
    paths
}

pub(super) fn paths_on(inbound: &Inbound, port: u16) -> Vec<ExposedPath> {
    let mut paths = paths(inbound);
    paths.retain(|path| path.listener_port == port);
    paths
}

/// Keeps a listener open on each port that the entries name.
pub(super) async fn keep_listening(inbound: Arc<Inbound>) {
    let mut guards = inbound.guards.clone();
    let mut listeners = HashMap::new();
    let mut failed = BTreeSet::new();
    loop {
        let ports: BTreeSet<u16> = paths(&inbound).iter().map(|path| path.listener_port).collect();
        listeners.retain(|port, _| ports.contains(port));
        let failed_before = std::mem::take(&mut failed);
        for port in ports {
            if listeners.contains_key(&port) {
                continue;
            }
            match connections::listen_publicly(inbound.bind_address, port) {
                Ok(listener) => {
                    let task = tokio::spawn(accept_all(inbound.clone(), listener, port));
                    listeners.insert(port, AbortOnDropHandle::new(task));
                }
                Err(error) => {
                    if !failed_before.contains(&port) {
                        tracing::error!(error = format!("{error:#}"), "cannot expose a path on port {port}; retrying");
                    }
                    failed.insert(port);
                }
            }
        }
        tokio::select! {
            () = guards.defaults_changed() => {}
            () = tokio::time::sleep(RETRY_PAUSE), if !failed.is_empty() => {}
        }
    }
}

async fn accept_all(inbound: Arc<Inbound>, listener: TcpListener, port: u16) {
    loop {
        let (stream, from) = connections::accept(&listener).await;
        inbound.connections.spawn(serve(inbound.clone(), stream, from, port));
    }
}

pub(super) async fn serve(inbound: Arc<Inbound>, stream: TcpStream, from: IpAddr, port: u16) {
    let Ok(_place) = PLACES.try_acquire() else {
        METRICS.failed(Peer::Caller(NO_SERVICE), Failure::Limit);
        return relay::reset(&stream);
    };
    let mut caller = Socket::from(stream);
    let draining = inbound.connections.draining.clone();
    let Some(version) = draining.run_until_cancelled(detect::only_http(&mut caller)).await.flatten() else { return };
    let requests = ExposedRequests { inbound, from, port };
    server::serve(caller, version, Arc::new(requests), Peer::Caller(NO_SERVICE), &draining).await;
}

struct ExposedRequests {
    inbound: Arc<Inbound>,
    from: IpAddr,
    port: u16,
}

impl ExposedRequests {
    async fn forward(&self, mut exchange: Exchange) -> Result<(Response<Incoming>, Reply), Refusal> {
        exchange.in_flight.count_in(self.inbound.without_mtls(self.from).tally);
        let head = Arc::make_mut(&mut exchange.head);
        let found = paths_on(&self.inbound, self.port).into_iter().find(|exposed| exposed.path == head.uri.path());
        let Some(exposed) = found.filter(|_| head.method != Method::CONNECT) else {
            return Err(Refusal::new(Reason::NotFound, "its path is not exposed"));
        };
        // An upgraded connection could carry requests for other paths.
        message::decline_upgrade(head);
        message::remove_every_spelling(&mut head.headers, message::CLIENT_CERTIFICATE);

        // Each path may lead to another port, so no connection is kept.
        let pool = Arc::new(Pool::default());
        let protocol = Protocol::parse(&exposed.protocol).unwrap_or(Protocol::Http);
        let dial = || self.dial_app(exposed.local_path_port);
        let (response, lease) = pool.deliver(&exchange, protocol, dial, "the app").await?;
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(Refusal::new(Reason::Reset, "the app has switched to a protocol that was not offered"));
        }
        Ok((response, Reply { lease, watchdog: Watchdog::default(), _permits: None }))
    }

    async fn dial_app(&self, port: u16) -> anyhow::Result<Socket> {
        let proxy = &self.inbound.registration.proxy;
        // An upstream's listener would pass the request on under this pod's identity.
        let is_upstream = proxy.upstreams.iter().any(|upstream| upstream.local_bind_port == port);
        ensure!(
            !is_upstream && paths_on(&self.inbound, port).is_empty(),
            "port {port} is the sidecar's, not the app's"
        );
        let address = self.inbound.app_address().ip();
        Ok(connections::connect_to_app(&[SocketAddr::new(address, port)], connections::HANDSHAKE_TIMEOUT).await?.into())
    }
}

impl Handler for ExposedRequests {
    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(self.forward(exchange))
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        Some((self.inbound.guards.access_log()?, self.from))
    }
}
