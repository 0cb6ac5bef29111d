//! The public listener. It takes a caller's mTLS, checks the intentions, and delivers plaintext to the app.

mod exposed;
pub mod jwt;
mod mesh_gateway;
mod requests;

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use moorline_model::{
    consul::catalog::Instance,
    contract::{caller_address, redirect::Redirect},
    routing::{
        intentions::{Denial, Policy, Source},
        protocol::{Protocol, ProtocolMode},
    },
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};

use self::requests::Requests;
use crate::{
    guards::Guards,
    identity,
    layer_seven::{
        access_log,
        detect::{self, Detected, Version},
        pool::Pool,
        refusal::Reason,
        server,
    },
    metrics::{Failure, METRICS, NO_SERVICE, Peer},
    net::{
        connections::{self, Connections, HANDSHAKE_TIMEOUT, Slot},
        handshake,
        relay::{self, Remote},
        socket::Socket,
    },
};

/// A sidecar speaks at once. A silent caller is waiting for the app to speak first.
const CLIENT_HELLO_TIMEOUT: Duration = Duration::from_millis(300);
/// A caller that is denied has this long to send the request to which it gets that answer.
const DENIED_CALLER_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Inbound {
    pub identity: identity::Current,
    pub policy: watch::Receiver<Policy>,
    pub key_sets: watch::Receiver<jwt::KeySets>,
    pub guards: Guards,
    pub mode: ProtocolMode,
    pub registration: Instance,
    /// The address of the listeners. `None` is every address.
    pub bind_address: Option<IpAddr>,
    pub redirect: Option<Redirect>,
    pub connections: Arc<Connections>,
}

enum Caller {
    /// A sidecar that has proved to be this service's.
    InMesh { stream: Socket, source: Arc<Source> },
    /// One of our own mesh gateways, which brings the requests of cluster peers.
    MeshGateway(Socket),
    /// A caller without mTLS, which only a permissive pod lets in.
    OutsideMesh(TcpStream),
}

/// Where a connection has come from, and what it has dialled.
#[derive(Clone, Copy)]
struct Origin {
    from: IpAddr,
    pod_address: IpAddr,
    /// This is `None` for the public port.
    port: Option<u16>,
    is_meshed: bool,
}

impl Inbound {
    pub async fn serve(self, listener: TcpListener) {
        let this = Arc::new(self);
        let accept = async {
            loop {
                let (stream, from) = connections::accept(&listener).await;
                this.connections.spawn(this.clone().connection(stream, from));
            }
        };
        tokio::join!(accept, exposed::keep_listening(this.clone()));
    }

    async fn connection(self: Arc<Self>, stream: TcpStream, from: IpAddr) {
        let port = self.redirected_port(&stream);
        let Ok(local_address) = stream.local_addr() else { return };
        let origin = Origin { from, pod_address: local_address.ip().to_canonical(), port, is_meshed: true };
        if let Some(port) = port
            && !exposed::paths_on(&self, port).is_empty()
        {
            return Box::pin(exposed::serve(self, stream, from, port)).await;
        }
        // A handshake needs more memory than carrying bytes does. On the heap, that is freed once it is over.
        match Box::pin(self.authenticate(stream, from, port)).await {
            Some(Caller::InMesh { stream, source }) => self.serve_sidecar(stream, &source, origin).await,
            Some(Caller::MeshGateway(stream)) => Box::pin(mesh_gateway::serve(self, stream, origin)).await,
            Some(Caller::OutsideMesh(stream)) => {
                if let Some(_slot) = self.admit(&stream, NO_SERVICE, from) {
                    let origin = Origin { is_meshed: false, ..origin };
                    self.deliver(&mut stream.into(), &mut None, NO_SERVICE, origin).await;
                }
            }
            None => {}
        }
    }

    /// The port that the caller dialled, if the pod's rules have brought it here from another than the public one.
    fn redirected_port(&self, stream: &TcpStream) -> Option<u16> {
        let is_redirected = self.redirect.is_some();
        if !is_redirected {
            return None;
        }
        let dialled = connections::original_destination(stream)?.port();
        if dialled == self.registration.port { None } else { Some(dialled) }
    }

    /// `None` for a caller that is refused, that stalls, or that others push out.
    async fn authenticate(&self, stream: TcpStream, from: IpAddr, port: Option<u16>) -> Option<Caller> {
        let identity = self.identity.borrow().clone();
        let slot = self.connections.begin_handshake(from);
        let pushed_out = &slot.pushed_out;

        if let Some(port) = port
            && self.is_permissive_on(port)
        {
            // Sidecars reach the registered port through the public one, so whoever dials it is no sidecar.
            if port == self.registration.proxy.local_service_port {
                return Some(Caller::OutsideMesh(stream));
            }
            let is_sidecar = pushed_out.run_until_cancelled(is_sidecar(&stream, &identity.id.trust_domain)).await?;
            if !is_sidecar {
                return Some(Caller::OutsideMesh(stream));
            }
        }

        match timeout(HANDSHAKE_TIMEOUT, pushed_out.run_until_cancelled(handshake::accept(&identity, stream))).await {
            Ok(Some(Ok((stream, moorline_identity::Caller::Service(source))))) => {
                return Some(Caller::InMesh { stream: stream.into(), source: source.into() });
            }
            Ok(Some(Ok((stream, moorline_identity::Caller::MeshGateway)))) => {
                return Some(Caller::MeshGateway(stream.into()));
            }
            Ok(Some(Err(error))) => tracing::info!(%from, %error, "refused a caller without a valid certificate"),
            Ok(None) | Err(_) => tracing::debug!(%from, "a handshake stalled"),
        }
        METRICS.failed(Peer::STRANGER, Failure::Handshake);
        None
    }

    /// The pod's annotation holds for every port. Consul's mode holds only for the registered one, as it does in Envoy.
    fn is_permissive_on(&self, port: u16) -> bool {
        let Some(redirect) = &self.redirect else { return false };
        let is_registered = port == self.registration.proxy.local_service_port;
        redirect.is_permissive || (!redirect.is_strict && is_registered && self.guards.are_permissive())
    }

    /// What the registered port speaks.
    fn protocol(&self) -> Protocol {
        let registered =
            self.registration.proxy.config.get("protocol").and_then(|value| Protocol::parse(value.as_str()?));
        self.mode.inbound(registered.unwrap_or_else(|| self.guards.own_protocol()))
    }

    async fn serve_sidecar(self: Arc<Self>, mut caller: Socket, source: &Arc<Source>, origin: Origin) {
        let name = source.name();
        let Some(_slot) = self.admit(caller.socket(), name, origin.from) else { return };
        let is_registered_port = origin.port.is_none_or(|port| port == self.registration.proxy.local_service_port);
        let mut app = None;
        // The steps for HTTP are on the heap, so that a connection that carries bytes need not have room for them.
        if is_registered_port && self.protocol() != Protocol::Tcp {
            match Box::pin(self.detect(&mut caller, source, origin)).await {
                Ok(Detected::Http(version)) => {
                    return Box::pin(self.serve_requests(caller, version, source, origin)).await;
                }
                Ok(Detected::Tcp(Ok(dialled))) => app = Some(dialled),
                Ok(Detected::Tcp(Err(error))) => return self.cannot_deliver(&caller, name, &error),
                Ok(Detected::Gone) => return,
                Err(cause) => return self.deny(&caller, name, &cause),
            }
        }
        if let Err(cause) = self.guards.admit_inbound() {
            return self.deny(&caller, name, &cause);
        }

        let denial = tokio::select! {
            // The intentions are looked at first, both before the first byte and whenever they change.
            biased;
            Some(denial) = await_denial(self.policy.clone(), source) => denial,
            () = self.deliver(&mut caller, &mut app, name, origin) => return,
        };
        if let Some(app) = &app {
            relay::reset(app.socket());
        }
        self.deny(&caller, name, denial.reason());
    }

    /// The app is dialled only for a caller that may send it any bytes. For any other, the error says why it may not.
    async fn detect(&self, caller: &mut Socket, source: &Source, origin: Origin) -> Result<Detected, String> {
        let verdict = self.policy.borrow().admit(source);
        let (cause, may_make_requests) = match (verdict, self.guards.admit_inbound()) {
            (_, Err(cause)) => (cause, false),
            (Err(denial), _) => (denial.reason().into(), denial == Denial::NeedsLayerSeven),
            _ if self.mode == ProtocolMode::HttpOnly => {
                ("it is not HTTP, and this pod takes nothing else".into(), true)
            }
            _ => return Ok(detect::http_or_tcp(caller, self.dial_app(origin)).await),
        };
        let detect = self.connections.draining.run_until_cancelled(detect::only_http(caller));
        let found =
            if may_make_requests { detect.await } else { timeout(DENIED_CALLER_TIMEOUT, detect).await.ok().flatten() };
        found.flatten().map(Detected::Http).ok_or(cause)
    }

    async fn serve_requests(self: &Arc<Self>, caller: Socket, version: Version, source: &Arc<Source>, origin: Origin) {
        let chain = caller.tls().and_then(|tls| tls.peer_certificates()).unwrap_or_default();
        let certificate = moorline_identity::forwarded_client_certificate(&self.identity.borrow().id, chain);
        let pool = Arc::new(Pool::default());
        let requests = Requests {
            inbound: self.clone(),
            origin,
            source: source.clone(),
            certificate: certificate.ok().and_then(|text| text.try_into().ok()),
            pool: pool.clone(),
        };
        tokio::select! {
            () = server::serve(caller, version, Arc::new(requests), Peer::Caller(source.name()), &self.connections.draining) => {}
            never = pool.keep_only_fresh() => match never {},
        }
    }

    fn deny(&self, caller: &Socket, source: &str, cause: &str) {
        METRICS.failed(Peer::Caller(source), Failure::Denied);
        access_log::note_refused(self.guards.access_log(), caller, Peer::Caller(source), &Reason::Denied);
        relay::reset(caller.socket());
        let destination = self.registration.proxy.destination_service_name.as_str();
        tracing::warn!(source, destination, "denied a connection: {cause}");
    }

    fn cannot_deliver(&self, caller: &Socket, source: &str, error: &anyhow::Error) {
        tracing::warn!(source, error = format!("{error:#}"), "cannot deliver a connection");
        METRICS.failed(Peer::Caller(source), Failure::Unreachable);
        access_log::note_refused(self.guards.access_log(), caller, Peer::Caller(source), &Reason::Unreachable);
        relay::reset(caller.socket());
    }

    /// `source` is the caller's service, or [`NO_SERVICE`] for a caller outside the mesh.
    fn admit(&self, caller: &TcpStream, source: &str, from: IpAddr) -> Option<Slot> {
        let slot = self.connections.admit_inbound(from, self.guards.max_inbound_connections());
        if slot.is_none() {
            METRICS.failed(Peer::Caller(source), Failure::Limit);
            tracing::warn!(source, %from, "refused a connection: too many are open");
            relay::reset(caller);
        }
        slot
    }

    /// Carries the caller's bytes. The connection to the app is left in `app`, so that a later denial can reset it.
    async fn deliver(&self, caller: &mut Socket, app: &mut Option<Socket>, source: &str, origin: Origin) {
        let app = match app {
            Some(open) => open,
            None => match Box::pin(self.dial_app(origin)).await {
                Ok(dialled) => app.insert(dialled),
                Err(error) => return self.cannot_deliver(caller, source, &error),
            },
        };
        if let Some(log) = self.guards.access_log() {
            return Box::pin(access_log::carry_and_log(app, caller, Peer::Caller(source), &log)).await;
        }
        relay::both_ways(app, caller, Peer::Caller(source)).await;
    }

    /// Where the app is registered to listen.
    fn app_address(&self) -> SocketAddr {
        let proxy = &self.registration.proxy;
        let address = proxy.local_service_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into());
        SocketAddr::new(address, proxy.local_service_port)
    }

    /// An app that listens on loopback expects no callers from outside the pod. So only a caller in the mesh gets there, and
    /// only on the registered port.
    async fn dial_app(&self, origin: Origin) -> anyhow::Result<Socket> {
        let proxy = &self.registration.proxy;
        let port = origin.port.unwrap_or(proxy.local_service_port);
        ensure!(port != 0, "this pod has no port");
        let patience = self.guards.local_connect_timeout().unwrap_or(HANDSHAKE_TIMEOUT);
        let mut addresses = Vec::new();
        if origin.is_meshed && port == proxy.local_service_port {
            addresses.push(self.app_address());
        }
        // An upstream's listener would pass the connection on under this pod's identity.
        let is_upstream = proxy.upstreams.iter().any(|upstream| upstream.local_bind_port == port);
        if let Some(redirect) = &self.redirect
            && !is_upstream
        {
            let pod_address = SocketAddr::new(origin.pod_address, port);
            if redirect.keeps_caller_address
                && let Some(app) = dial_on_behalf_of(origin.from, pod_address, patience).await?
            {
                return Ok(app.into());
            }
            addresses.push(pod_address);
        }
        ensure!(!addresses.is_empty(), "port {port} is an upstream's, not the app's");
        Ok(connections::connect_to_app(&addresses, patience).await?.into())
    }
}

/// Gives `None` where the app cannot see the caller's address, as when it listens only on loopback.
async fn dial_on_behalf_of(
    caller: IpAddr,
    pod_address: SocketAddr,
    patience: Duration,
) -> anyhow::Result<Option<TcpStream>> {
    let Some(source) = caller_address::source_for(caller) else { return Ok(None) };
    match connections::connect_to_app_from(source, pod_address, patience).await {
        Ok(app) => Ok(Some(app)),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error).with_context(|| format!("the app does not answer on {pod_address}")),
    }
}

/// Returns once the intentions deny `source`. It gives `None` when they have stopped changing, as the sidecar drains.
async fn await_denial(mut policy: watch::Receiver<Policy>, source: &Source) -> Option<Denial> {
    let denying = policy.wait_for(|policy| policy.admit(source).is_err()).await.ok()?;
    denying.admit(source).err()
}

/// Whether the caller opens with a TLS handshake for a server name in the mesh's `trust_domain`.
async fn is_sidecar(stream: &TcpStream, trust_domain: &str) -> bool {
    // A TLS record begins with its type, which is 22 for a handshake, and the major version 3.
    const HANDSHAKE_RECORD: [u8; 2] = [22, 3];
    // A sidecar's hello is a few hundred bytes long.
    let mut first = vec![0; 2048];
    let Ok(Ok(length)) = timeout(CLIENT_HELLO_TIMEOUT, stream.peek(&mut first)).await else { return false };
    let hello = &first[..length];
    let names_the_mesh = hello.windows(trust_domain.len().max(1)).any(|part| part == trust_domain.as_bytes());
    hello.starts_with(&HANDSHAKE_RECORD) && names_the_mesh
}
