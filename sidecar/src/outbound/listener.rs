//! Accepts the app's connections: on the local port of each upstream that the pod lists, and on the port to which a
//! transparent proxy's rules send all others.

use std::{
    net::{IpAddr, SocketAddr},
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use anyhow::Context;
use moorline_consul::Client;
use moorline_model::{
    consul::upstream::Upstream,
    contract::{injected_pod::OUTBOUND_PORT, traffic::Ends},
    routing::protocol::Protocol,
};
use tokio::net::{TcpListener, TcpStream};
use tokio_util::sync::CancellationToken;

use super::{
    Outbound, connect,
    destination::{self, Destination, ServiceDestination},
    limits::Admitted,
    outside::{Found, OutsideCall},
    requests::Requests,
};
use crate::{
    discovery::{address_index::AddressIndex, destinations::DestinationIndex},
    dns::{self, Resolver},
    layer_seven::{
        access_log,
        detect::{self, Detected},
        refusal::Reason,
        server::{self, Handler},
    },
    metrics::{
        Failure, METRICS, NO_SERVICE, Peer,
        traffic::{TRAFFIC, Tally},
    },
    net::{
        connections::{self, Connections},
        relay::{self, Carried, Remote},
        socket::Socket,
    },
    tasks::BackgroundTasks,
};

const DNS_OVER_TCP: u16 = 53;
/// A callee's sidecar that refuses a connection resets it within this time.
const REFUSAL_TIME: Duration = Duration::from_secs(2);

pub fn start_for_upstream(
    upstream: &Upstream,
    outbound: &Arc<Outbound>,
    connections: &Arc<Connections>,
    tasks: &mut BackgroundTasks,
) -> anyhow::Result<()> {
    let name = upstream.destination_name.clone();
    let listener = connections::listen(upstream.listen_address()).with_context(|| format!("upstream {name}"))?;
    if let Some(feature) = upstream.feature_of_envoy() {
        tracing::error!(upstream = name, "[needs-dataplane] refusing this upstream's connections: it needs {feature}");
    }

    let upstream = Arc::new(upstream.clone());
    let outbound = outbound.clone();
    let draining = connections.draining.clone();
    let handle = move |app| call_upstream(app, upstream.clone(), outbound.clone(), draining.clone());
    tasks.spawn(accept_calls(listener, name, connections.clone(), handle));
    Ok(())
}

async fn call_upstream(app: TcpStream, upstream: Arc<Upstream>, outbound: Arc<Outbound>, draining: CancellationToken) {
    let name = &upstream.destination_name;
    let mut app = Socket::from(app);
    let open = async { open_service(&mut app, destination::of_upstream(&upstream)?, &outbound).await };
    // Dialling needs more memory than carrying does. On the heap, that is freed once the connection is open.
    let way = Box::pin(open).await;
    carry(app, name, Ends::ToService(name.clone()), way, &outbound, &draining).await;
}

/// How one of the app's connections goes on.
enum Way {
    /// The second is its place under its upstream's limit, if that has one.
    Bytes(Socket, Option<Admitted>),
    Requests(Arc<dyn Handler>, detect::Version),
    /// The app has reset it.
    Nowhere,
}

async fn open_service(app: &mut Socket, service: ServiceDestination, outbound: &Arc<Outbound>) -> anyhow::Result<Way> {
    let protocol = outbound.protocol_of(&service).await?;
    if protocol == Protocol::Tcp {
        let admitted = outbound.admit_connection(&service)?;
        return Ok(Way::Bytes(outbound.dial_service(&service).await?, admitted));
    }
    Ok(match detect::http_or_tcp(app, outbound.dial_service(&service)).await {
        Detected::Http(version) => {
            Way::Requests(Arc::new(Requests { outbound: outbound.clone(), service, protocol }), version)
        }
        Detected::Tcp(connection) => Way::Bytes(connection?, outbound.admit_connection(&service)?),
        Detected::Gone => Way::Nowhere,
    })
}

/// The listener of a transparent proxy.
pub struct Transparent {
    pub address_index: AddressIndex,
    pub destination_index: DestinationIndex,
    pub outbound: Arc<Outbound>,
    pub consul: Client,
    pub name_server: Option<IpAddr>,
    /// This is `None` for a pod whose sidecar answers no names.
    pub resolver: Option<Arc<Resolver>>,
    pub api_server: Option<SocketAddr>,
    /// The name of this pod's node.
    pub node: String,
}

impl Transparent {
    pub fn start(self: &Arc<Self>, connections: &Arc<Connections>, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
        for listener in connections::on_loopback(OUTBOUND_PORT, connections::listen)? {
            let transparent = self.clone();
            let draining = connections.draining.clone();
            let handle = move |app| transparent.clone().call(app, draining.clone());
            tasks.spawn(accept_calls(listener, NO_SERVICE.into(), connections.clone(), handle));
        }
        Ok(())
    }

    async fn call(self: Arc<Self>, app: TcpStream, draining: CancellationToken) {
        let dialled = match connections::original_destination(&app) {
            // A connection that was dialled to this very listener would come back to it for ever.
            Some(dialled) if app.local_addr().ok() != Some(dialled) => dialled,
            _ => {
                relay::reset(&app);
                return;
            }
        };
        if let Some(resolver) = &self.resolver
            && self.is_name_server(dialled)
        {
            return Box::pin(dns::serve_tcp(resolver, app)).await;
        }

        // Both steps are on the heap, so that their memory is freed once the connection is open.
        let destination = match Box::pin(self.find_destination(dialled)).await {
            Ok(destination) => destination,
            Err(error) => {
                refuse(&app, NO_SERVICE, Ends::ToAddress(dialled), &error.context(dialled.to_string()));
                return;
            }
        };
        // Only the name is kept while the connection lasts.
        let mut name = destination.name().to_owned();
        let mut app = Socket::from(app);
        let way = Box::pin(self.open(&mut app, destination, &mut name)).await;
        let ends = if name == NO_SERVICE { Ends::ToAddress(dialled) } else { Ends::ToService(name.clone()) };
        carry(app, &name, ends, way.with_context(|| dialled.to_string()), &self.outbound, &draining).await;
    }

    /// The name server, the API server and Consul need no look-up, so that a pod reaches them whatever is away.
    pub(super) async fn find_destination(&self, dialled: SocketAddr) -> anyhow::Result<Destination> {
        if self.is_name_server(dialled) || self.api_server == Some(dialled) {
            return Ok(Destination::OutsideMesh(dialled));
        }
        tokio::select! {
            // Consul's name is resolved only while the look-up has no answer.
            biased;
            found = self.address_index.look_up(dialled) => destination::of_address(found?, &self.node),
            true = self.is_consul(dialled) => Ok(Destination::OutsideMesh(dialled)),
        }
    }

    /// `name` changes if the call turns out to be for a service behind a terminating gateway.
    async fn open(&self, app: &mut Socket, destination: Destination, name: &mut String) -> anyhow::Result<Way> {
        match destination {
            Destination::Pod(pod) => Ok(Way::Bytes(self.outbound.dial_pod(&pod).await?, None)),
            Destination::Service(service) => open_service(app, service, &self.outbound).await,
            Destination::OutsideMesh(address) => self.open_outside(app, address, name).await,
        }
    }

    async fn open_outside(&self, app: &mut Socket, address: SocketAddr, name: &mut String) -> anyhow::Result<Way> {
        if self.is_exempt(address).await {
            return Ok(Way::Bytes(connect::outside_the_mesh(address).await?, None));
        }

        let call = OutsideCall::new(&self.outbound, &self.destination_index, address);
        match call.find(app).await? {
            Found::Destination(service) => {
                *name = service.name().into();
                open_service(app, service, &self.outbound).await
            }
            Found::Requests(version) => Ok(Way::Requests(Arc::new(call), version)),
            Found::Direct(connection) => Ok(Way::Bytes(connection, None)),
            Found::Gone => Ok(Way::Nowhere),
        }
    }

    /// Every pod needs its name server, and a wait for dependencies reads from Consul.
    pub(super) async fn is_exempt(&self, address: SocketAddr) -> bool {
        self.is_name_server(address) || (!self.outbound.may_call_outside() && self.is_consul(address).await)
    }

    fn is_name_server(&self, address: SocketAddr) -> bool {
        address.port() == DNS_OVER_TCP && self.name_server == Some(address.ip())
    }

    async fn is_consul(&self, address: SocketAddr) -> bool {
        let servers: Vec<(&str, u16)> = self.consul.hosts().collect();
        for (host, port) in servers {
            if port == address.port()
                && let Ok(mut addresses) = tokio::net::lookup_host((host, port)).await
                && addresses.any(|of_server| of_server == address)
            {
                return true;
            }
        }
        false
    }
}

/// Hands each connection to `handle`, within the limit. `upstream` is [`NO_SERVICE`] for a listener that serves all of them.
async fn accept_calls<F>(
    listener: TcpListener,
    upstream: String,
    connections: Arc<Connections>,
    handle: impl Fn(TcpStream) -> F,
) where
    F: Future<Output = ()> + Send + 'static,
{
    loop {
        let (app, _) = connections::accept(&listener).await;
        let Some(slot) = connections.admit_outbound() else {
            tracing::warn!(upstream, "refused one of the app's connections: too many are open");
            METRICS.failed(Peer::Upstream(&upstream), Failure::Limit);
            let dialled = connections::original_destination(&app).filter(|_| upstream == NO_SERVICE);
            let tally = TRAFFIC.of(dialled.map_or_else(|| Ends::ToService(upstream.clone()), Ends::ToAddress));
            tally.note_connection();
            tally.note_undelivered("too many of the app's connections are open");
            relay::reset(&app);
            continue;
        };
        let call = handle(app);
        connections.spawn(async move {
            call.await;
            drop(slot);
        });
    }
}

/// Carries the connection until it ends, or resets it if it leads nowhere.
async fn carry(
    mut app: Socket,
    upstream: &str,
    ends: Ends,
    way: anyhow::Result<Way>,
    outbound: &Outbound,
    draining: &CancellationToken,
) {
    let peer = Peer::Upstream(upstream);
    match way {
        Ok(Way::Bytes(mut connection, _admitted)) => {
            let tally = TRAFFIC.of(ends);
            let is_to_a_sidecar = connection.tls().is_some();
            if let Some(log) = outbound.guards.access_log() {
                let mut carrying = Box::pin(access_log::carry_and_log(&mut app, &mut connection, peer, &log));
                return count(carrying.as_mut(), tally, is_to_a_sidecar).await;
            }
            count(pin!(relay::both_ways(&mut app, &mut connection, peer)), tally, is_to_a_sidecar).await;
        }
        // This is on the heap, so that a connection that carries bytes need not have room for it.
        Ok(Way::Requests(requests, version)) => Box::pin(server::serve(app, version, requests, peer, draining)).await,
        Ok(Way::Nowhere) => {}
        Err(error) => {
            access_log::note_refused(outbound.guards.access_log(), &app, peer, &Reason::Unreachable);
            refuse(app.socket(), upstream, ends, &error);
        }
    }
}

/// Waits for the end of `carrying`. At layer 4 a reset is all that a callee's sidecar says when it refuses a call.
async fn count(mut carrying: Pin<&mut impl Future<Output = Carried>>, tally: Tally, is_to_a_sidecar: bool) {
    tally.note_connection();
    match tokio::time::timeout(REFUSAL_TIME, carrying.as_mut()).await {
        Ok(carried) if carried.is_refused && is_to_a_sidecar => tally.note_undelivered(
            "the callee reset the connection at once, as it does when intentions deny it or its app does not listen",
        ),
        Ok(_) => tally.note_passed(),
        Err(_) => {
            tally.note_passed();
            carrying.await;
        }
    }
}

fn refuse(app: &TcpStream, upstream: &str, ends: Ends, error: &anyhow::Error) {
    let tally = TRAFFIC.of(ends);
    tally.note_connection();
    tally.note_undelivered(&format!("{error:#}"));
    tracing::warn!(upstream, error = format!("{error:#}"), "cannot reach an upstream");
    METRICS.failed(Peer::Upstream(upstream), Failure::Unreachable);
    relay::reset(app);
}
