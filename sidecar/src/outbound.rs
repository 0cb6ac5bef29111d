//! Chooses an instance for one of the app's connections, and dials it.

pub mod transparent;
pub mod upstream;

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context, anyhow};
use moorline_model::{
    consul::{catalog::Status, spiffe::SpiffeId},
    registration::port_map::DialPort,
    routing::chain::Target,
};
use tokio::{
    net::{TcpListener, TcpStream},
    time::{Instant, timeout},
};

use crate::{
    discovery::{Discovery, Endpoint, Host, Instances, watches::LOOKUP},
    identity,
    metrics::{Failure, METRICS, Peer},
    net::{
        connections::{self, Connections, HANDSHAKE_TIMEOUT},
        relay,
        tls_stream::ClientStream,
    },
};

const MAX_ATTEMPTS: usize = 3;
/// One lost SYN is sent again within this.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);

pub enum Link {
    Mesh(Box<ClientStream>),
    Plaintext(TcpStream),
}

/// A way to one instance.
pub struct Candidate<'a> {
    pub service: &'a str,
    pub datacenter: &'a str,
    pub host: &'a Host,
    pub dial_port: DialPort,
}

/// Which instances of a target may take a connection.
pub trait Choice: Sync {
    fn dial_port(&self, target: &Target, endpoint: &Endpoint) -> Option<DialPort>;

    fn includes_unready(&self) -> bool {
        false
    }
}

/// The registered port of any instance.
pub struct AnyInstance;

impl Choice for AnyInstance {
    fn dial_port(&self, _: &Target, endpoint: &Endpoint) -> Option<DialPort> {
        Some(DialPort::Mesh(endpoint.listener.public))
    }
}

pub struct Outbound {
    pub identity: identity::Current,
    pub discovery: Discovery,
}

/// Hands each connection of `listener` to `carry`, within the limit. `upstream` is empty where it serves all.
pub async fn serve<F>(
    listener: TcpListener,
    upstream: String,
    connections: Arc<Connections>,
    carry: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        let (app, _) = connections::accept(&listener).await;
        let Some(slot) = connections.admit_outbound() else {
            tracing::warn!(upstream, "refused one of the app's connections: too many are open");
            METRICS.failed(Peer::Upstream(&upstream), Failure::Limit);
            relay::reset(&app);
            continue;
        };
        let carried = carry(app);
        connections.spawn(async move {
            carried.await;
            drop(slot);
        });
    }
}

/// `upstream` is empty for a destination outside the mesh.
pub async fn carry(mut app: TcpStream, upstream: &str, link: anyhow::Result<Link>) {
    let peer = Peer::Upstream(upstream);
    match link {
        Ok(Link::Mesh(mut stream)) => relay::both_ways(&mut app, &mut *stream, METRICS.opened(peer)).await,
        Ok(Link::Plaintext(mut stream)) => relay::both_ways(&mut app, &mut stream, METRICS.opened(peer)).await,
        Err(error) => {
            tracing::warn!(upstream, error = format!("{error:#}"), "cannot reach an upstream");
            METRICS.failed(peer, Failure::Unreachable);
            relay::reset(&app);
        }
    }
}

/// The best instances that `choice` admits, from the one whose turn it is, with their rank.
fn candidates<'a>(sets: &'a [(&Target, Arc<Instances>)], choice: &impl Choice) -> (Option<Status>, Vec<Candidate<'a>>) {
    let admitted = sets.iter().flat_map(|(target, instances)| {
        instances.endpoints.iter().filter_map(move |endpoint| {
            let rank = endpoint.rank.or(choice.includes_unready().then_some(Status::Passing))?;
            let (service, datacenter, dial_port) =
                (&instances.service, &instances.datacenter, choice.dial_port(target, endpoint)?);
            Some((rank, Candidate { service, datacenter, host: &endpoint.host, dial_port }))
        })
    });
    let (mut best, mut candidates) = (None, Vec::new());
    for (rank, candidate) in admitted {
        if best.is_none_or(|best| rank < best) {
            best = Some(rank);
            candidates.clear();
        }
        candidates.extend((best == Some(rank)).then_some(candidate));
    }
    let turn = sets.first().map_or(0, |(_, instances)| instances.turn.fetch_add(1, Relaxed));
    let first = turn % candidates.len().max(1);
    candidates.rotate_left(first);
    (best, candidates)
}

impl Outbound {
    /// As the service's traffic rules say.
    pub async fn by_rules(&self, service: &str, datacenter: &str, choice: &impl Choice) -> anyhow::Result<Link> {
        let plan = self.discovery.plan(service, datacenter).until(Instant::now() + LOOKUP, |_| true).await;
        let plan = plan.context("Consul has not given its traffic rules yet")?;
        let (mut failure, mut last_resort) = (None, None);
        for target in plan.branch(fastrand::f64()) {
            let Some(instances) = self.discovery.instances(target).until(Instant::now() + LOOKUP, |_| true).await
            else {
                failure = Some(self.discovery.unlisted(target, "Consul has not listed its instances yet"));
                continue;
            };
            if instances.endpoints.is_empty() {
                failure.get_or_insert_with(|| self.discovery.unlisted(target, "Consul lists no passing instance"));
                continue;
            }
            let set = [(target, instances)];
            match candidates(&set, choice) {
                (None, _) => {}
                (Some(Status::Critical), _) => drop(last_resort.get_or_insert(set.clone())),
                (_, candidates) => match self.dial_any(&candidates).await {
                    Ok(link) => return Ok(link),
                    Err(error) => failure = Some(error),
                },
            }
        }
        let failure = || failure.unwrap_or_else(|| anyhow!("Consul lists no passing instance"));
        self.among(&last_resort.ok_or_else(failure)?, choice).await
    }

    pub async fn among(&self, sets: &[(&Target, Arc<Instances>)], choice: &impl Choice) -> anyhow::Result<Link> {
        self.dial_any(&candidates(sets, choice).1).await
    }

    /// Nothing of the app's has been sent when an attempt fails, so the next is safe.
    pub async fn dial_any(&self, candidates: &[Candidate<'_>]) -> anyhow::Result<Link> {
        let mut failure = None;
        for candidate in candidates.iter().take(MAX_ATTEMPTS) {
            match self.dial(candidate).await {
                Ok(link) => return Ok(link),
                Err(error) => {
                    tracing::debug!(upstream = candidate.service, error = format!("{error:#}"), "an instance failed");
                    failure = Some(error);
                }
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("Consul lists no passing instance for this port")))
    }

    async fn dial(&self, candidate: &Candidate<'_>) -> anyhow::Result<Link> {
        let (DialPort::Mesh(port) | DialPort::Redirected(port) | DialPort::Plaintext(port)) = candidate.dial_port;
        let connect = async {
            match candidate.host {
                Host::Address(address) => TcpStream::connect((*address, port)).await,
                Host::Name(name) => TcpStream::connect((name.as_str(), port)).await,
            }
        };
        let stream = timeout(CONNECT_TIMEOUT, connect).await.map_err(std::io::Error::from).flatten();
        let stream = stream.with_context(|| format!("{} port {port}", candidate.host))?;
        stream.set_nodelay(true)?;
        connections::keep_alive(&stream);
        let address = stream.peer_addr()?;
        match candidate.dial_port {
            DialPort::Plaintext(_) => return Ok(Link::Plaintext(stream)),
            // A connection within this pod meets no redirect, and is with the app itself.
            DialPort::Redirected(_) if stream.local_addr()?.ip() == address.ip() => return Ok(Link::Plaintext(stream)),
            DialPort::Mesh(_) | DialPort::Redirected(_) => {}
        }
        let identity = self.identity.borrow().clone();
        let mut expected = SpiffeId { service: candidate.service.into(), ..identity.id.clone() };
        if !candidate.datacenter.is_empty() {
            expected.datacenter = candidate.datacenter.into();
        }
        let handshake = async { timeout(HANDSHAKE_TIMEOUT, identity.connect(stream, address, &expected)).await? };
        let outcome =
            handshake.await.inspect_err(|_| METRICS.failed(Peer::Upstream(candidate.service), Failure::Handshake));
        Ok(Link::Mesh(outcome.with_context(|| address.to_string())?.into()))
    }
}
