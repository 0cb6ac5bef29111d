//! An upstream's local listener: plain TCP from the app, mTLS to an instance.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::{Context, anyhow};
use moorline_model::spiffe::SpiffeId;
use tokio::{
    net::{TcpListener, TcpStream},
    time::timeout,
};
use tokio_rustls::TlsStream;

use crate::{
    connections::{self, Connections, HANDSHAKE_TIMEOUT},
    discovery::{self, Endpoint, Instances},
    identity,
    metrics::{Failure, METRICS, Peer},
    relay,
};

const MAX_ATTEMPTS: usize = 3;
/// One lost SYN is sent again within this.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

pub struct Outbound {
    name: String,
    identity: identity::Current,
    instances: Instances,
    turn: AtomicUsize,
}

pub async fn serve(listener: TcpListener, outbound: Outbound, connections: Arc<Connections>) {
    let outbound = Arc::new(outbound);
    loop {
        let (app, _) = connections::accept(&listener).await;
        let Some(slot) = connections.admit_outbound() else {
            tracing::warn!(upstream = outbound.name, "refused a connection: too many are open");
            METRICS.failed(Peer::Upstream(&outbound.name), Failure::Limit);
            continue;
        };
        let outbound = outbound.clone();
        connections.spawn(async move {
            outbound.carry(app).await;
            drop(slot);
        });
    }
}

impl Outbound {
    pub fn new(name: &str, identity: identity::Current, instances: Instances) -> Self {
        // Short-lived pods would otherwise all call the first instance.
        Self { name: name.into(), identity, instances, turn: fastrand::usize(..).into() }
    }

    async fn carry(&self, mut app: TcpStream) {
        match Box::pin(self.dial_any()).await {
            Ok(mut peer) => relay::both_ways(&mut app, &mut peer, METRICS.opened(Peer::Upstream(&self.name))).await,
            Err(error) => {
                tracing::warn!(upstream = self.name, error = format!("{error:#}"), "cannot reach an upstream");
                METRICS.failed(Peer::Upstream(&self.name), Failure::Unreachable);
                relay::reset(&app);
            }
        }
    }

    /// Round robin. Nothing of the app's has been sent when an attempt fails, so the next is safe.
    async fn dial_any(&self) -> anyhow::Result<TlsStream<TcpStream>> {
        let mut instances = self.instances.clone();
        let known = timeout(CONNECT_TIMEOUT, discovery::first_answer(&mut instances)).await;
        let endpoints = known.ok().context("Consul has not listed its instances yet")?;
        let first = self.turn.fetch_add(1, Relaxed) % endpoints.len().max(1);
        let mut failure = anyhow!("Consul lists no passing instance");
        for endpoint in endpoints.iter().cycle().skip(first).take(endpoints.len().min(MAX_ATTEMPTS)) {
            match self.dial(endpoint).await {
                Ok(stream) => return Ok(stream),
                Err(error) => failure = error.context(format!("{} port {}", endpoint.host, endpoint.port)),
            }
            tracing::debug!(upstream = self.name, error = format!("{failure:#}"), "an instance failed");
        }
        Err(failure)
    }

    async fn dial(&self, endpoint: &Endpoint) -> anyhow::Result<TlsStream<TcpStream>> {
        let stream = timeout(CONNECT_TIMEOUT, TcpStream::connect((endpoint.host.as_str(), endpoint.port))).await??;
        stream.set_nodelay(true)?;
        connections::keep_alive(&stream);
        let (identity, address) = (self.identity.borrow().clone(), stream.peer_addr()?);
        let mut expected = SpiffeId { service: endpoint.service.clone(), ..identity.id.clone() };
        if !endpoint.datacenter.is_empty() {
            expected.datacenter.clone_from(&endpoint.datacenter);
        }
        let handshake = async { timeout(HANDSHAKE_TIMEOUT, identity.connect(stream, address, &expected)).await? };
        handshake.await.inspect_err(|_| METRICS.failed(Peer::Upstream(&self.name), Failure::Handshake))
    }
}
