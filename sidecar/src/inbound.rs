//! The public listener. It takes a caller's mTLS, checks the intentions, and delivers plaintext to the app.

mod exposed;
pub mod jwt;
mod mesh_gateway;
mod opening;
mod requests;
mod trace;

use std::{
    io::ErrorKind,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, ensure};
use moorline_model::{
    consul::catalog::Instance,
    contract::{caller_address, redirect::Redirect, traffic::Ends},
    routing::{
        intentions::{Denial, Policy, Source},
        protocol::{Protocol, ProtocolMode},
    },
};
use tokio::{
    io::AsyncWriteExt,
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, timeout},
};

use self::{
    opening::{Opening, first_bytes, is_sidecar},
    requests::Requests,
};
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
    metrics::{
        Failure, METRICS, NO_SERVICE, Peer,
        traffic::{TRAFFIC, Tally},
    },
    net::{
        connections::{self, Connections, HANDSHAKE_TIMEOUT, Slot},
        handshake,
        relay::{self, Remote},
        socket::Socket,
    },
};

/// A caller that is denied has this long to send the request to which it gets that answer.
const DENIED_CALLER_TIMEOUT: Duration = Duration::from_secs(1);
/// A caller that leaves sooner than this, without a byte, has only tested the port, as a load balancer does.
const PORT_TEST: Duration = Duration::from_secs(1);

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

/// Under what a caller is logged and counted.
struct Counted<'a> {
    /// This is [`NO_SERVICE`] for a caller outside the mesh.
    name: &'a str,
    tally: Tally,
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
    pub async fn serve(self: Arc<Self>, listener: TcpListener) {
        let accept = async {
            loop {
                let (stream, from) = connections::accept(&listener).await;
                self.connections.spawn(self.clone().connection(stream, from));
            }
        };
        tokio::join!(accept, exposed::keep_listening(self.clone()));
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
                let caller = self.without_mtls(from);
                if let Some(_slot) = self.admit(&stream, &caller, from) {
                    let origin = Origin { is_meshed: false, ..origin };
                    caller.tally.note_connection();
                    self.deliver(&mut stream.into(), &mut None, &caller, origin).await;
                }
            }
            None => {}
        }
    }

    pub fn service(&self) -> &str {
        &self.registration.proxy.destination_service_name
    }

    fn with_mtls<'a>(&self, source: &'a Source) -> Counted<'a> {
        let (caller, peer) = (source.service().into(), source.peer().into());
        let ends = Ends::FromService { caller, peer, service: self.service().into() };
        Counted { name: source.name(), tally: TRAFFIC.of(ends) }
    }

    fn without_mtls(&self, caller: IpAddr) -> Counted<'static> {
        Counted { name: NO_SERVICE, tally: TRAFFIC.of(Ends::FromAddress { caller, service: self.service().into() }) }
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

        let began = Instant::now();
        let mut opening = Opening::Nothing;
        let handshake = async {
            opening = Opening::of(&first_bytes(&stream).await, &identity.id.trust_domain);
            handshake::accept(&identity, stream).await
        };
        let cause = match timeout(HANDSHAKE_TIMEOUT, pushed_out.run_until_cancelled(handshake)).await {
            Ok(Some(Ok((mut stream, _)))) if opening == Opening::Trace => {
                // Under TLS 1.3 only an answer tells the other end that its certificate was accepted.
                let _ =
                    timeout(HANDSHAKE_TIMEOUT, async { stream.write_all(b"\n").await.and(stream.shutdown().await) })
                        .await;
                return None;
            }
            Ok(Some(Ok((stream, moorline_identity::Caller::Service(source))))) => {
                return Some(Caller::InMesh { stream: stream.into(), source: source.into() });
            }
            Ok(Some(Ok((stream, moorline_identity::Caller::MeshGateway)))) => {
                return Some(Caller::MeshGateway(stream.into()));
            }
            Ok(Some(Err(error))) => {
                tracing::info!(%from, %error, "refused a caller without a valid certificate");
                format!("its TLS handshake has failed: {error:#}")
            }
            Ok(None) | Err(_) => {
                tracing::debug!(%from, "a handshake stalled");
                "its TLS handshake has stalled".into()
            }
        };
        METRICS.failed(Peer::STRANGER, Failure::Handshake);

        let cause = match opening {
            Opening::Trace => return None,
            Opening::Nothing if began.elapsed() < PORT_TEST => return None,
            Opening::Nothing | Opening::Plaintext => {
                format!("it has no mTLS, which port {} needs", port.unwrap_or(self.registration.port))
            }
            Opening::Tls => cause,
        };
        let tally = self.without_mtls(from).tally;
        tally.note_connection();
        tally.note_denied(&cause);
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

    /// `port` is `None` for the public port.
    fn reads_http_on(&self, port: Option<u16>) -> bool {
        let is_registered_port = port.is_none_or(|port| port == self.registration.proxy.local_service_port);
        is_registered_port && self.protocol() != Protocol::Tcp
    }

    async fn serve_sidecar(self: Arc<Self>, mut caller: Socket, source: &Arc<Source>, origin: Origin) {
        let counted = &self.with_mtls(source);
        let Some(_slot) = self.admit(caller.socket(), counted, origin.from) else { return };
        let mut app = None;
        // The steps for HTTP are on the heap, so that a connection that carries bytes need not have room for them.
        if self.reads_http_on(origin.port) {
            match Box::pin(self.detect(&mut caller, source, origin)).await {
                Ok(Detected::Http(version)) => {
                    return Box::pin(self.serve_requests(caller, version, source, origin)).await;
                }
                Ok(Detected::Tcp(Ok(dialled))) => app = Some(dialled),
                Ok(Detected::Tcp(Err(error))) => {
                    counted.tally.note_connection();
                    return self.cannot_deliver(&caller, counted, &error);
                }
                Ok(Detected::Gone) => return,
                Err(cause) => {
                    counted.tally.note_connection();
                    return self.deny(&caller, counted, &cause);
                }
            }
        }
        counted.tally.note_connection();
        if let Err(cause) = self.guards.admit_inbound() {
            return self.deny(&caller, counted, &cause);
        }

        let denial = tokio::select! {
            // The intentions are looked at first, both before the first byte and whenever they change.
            biased;
            Some(denial) = self.await_denial(source, counted) => denial,
            () = self.deliver(&mut caller, &mut app, counted, origin) => return,
        };
        if let Some(app) = &app {
            relay::reset(app.socket());
        }
        self.deny(&caller, counted, denial.reason());
    }

    /// Returns once the intentions deny `source`. It gives `None` when they have stopped changing, as the sidecar drains.
    async fn await_denial(&self, source: &Source, counted: &Counted<'_>) -> Option<Denial> {
        let mut policy = self.policy.clone();
        let mut is_audited = false;
        loop {
            if let Err(denial) = policy.borrow_and_update().admit(source) {
                return Some(denial);
            }
            // A connection that is older than default deny would be cut by it too.
            if !is_audited && let Some(denial) = policy.borrow().would_deny(source) {
                is_audited = true;
                self.note_audited(counted, denial);
            }
            policy.changed().await.ok()?;
        }
    }

    fn note_audited(&self, caller: &Counted<'_>, denial: Denial) {
        METRICS.audited(Peer::Caller(caller.name));
        if caller.tally.note_audited() {
            let (source, destination) = (caller.name, self.service());
            tracing::warn!(source, destination, "audit mode let in a call that would be denied: {}", denial.reason());
        }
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
            tally: self.with_mtls(source).tally,
            certificate: certificate.ok().and_then(|text| text.try_into().ok()),
            pool: pool.clone(),
        };
        tokio::select! {
            () = server::serve(caller, version, Arc::new(requests), Peer::Caller(source.name()), &self.connections.draining) => {}
            never = pool.keep_only_fresh() => match never {},
        }
    }

    fn deny(&self, caller: &Socket, counted: &Counted<'_>, cause: &str) {
        let source = counted.name;
        counted.tally.note_denied(cause);
        METRICS.failed(Peer::Caller(source), Failure::Denied);
        access_log::note_refused(self.guards.access_log(), caller, Peer::Caller(source), &Reason::Denied);
        relay::reset(caller.socket());
        tracing::warn!(source, destination = self.service(), "denied a connection: {cause}");
    }

    fn cannot_deliver(&self, caller: &Socket, counted: &Counted<'_>, error: &anyhow::Error) {
        let source = counted.name;
        counted.tally.note_undelivered(&format!("{error:#}"));
        tracing::warn!(source, error = format!("{error:#}"), "cannot deliver a connection");
        METRICS.failed(Peer::Caller(source), Failure::Unreachable);
        access_log::note_refused(self.guards.access_log(), caller, Peer::Caller(source), &Reason::Unreachable);
        relay::reset(caller.socket());
    }

    fn admit(&self, caller: &TcpStream, counted: &Counted<'_>, from: IpAddr) -> Option<Slot> {
        let slot = self.connections.admit_inbound(from, self.guards.max_inbound_connections());
        if slot.is_none() {
            let source = counted.name;
            // The intentions have not been asked, so this must not count as a call that was let in.
            counted.tally.note_connection();
            counted.tally.note_denied("too many connections are open");
            METRICS.failed(Peer::Caller(source), Failure::Limit);
            tracing::warn!(source, %from, "refused a connection: too many are open");
            relay::reset(caller);
        }
        slot
    }

    /// Carries the caller's bytes. The connection to the app is left in `app`, so that a later denial can reset it.
    async fn deliver(&self, caller: &mut Socket, app: &mut Option<Socket>, counted: &Counted<'_>, origin: Origin) {
        let source = counted.name;
        let app = match app {
            Some(open) => open,
            None => match Box::pin(self.dial_app(origin)).await {
                Ok(dialled) => app.insert(dialled),
                Err(error) => return self.cannot_deliver(caller, counted, &error),
            },
        };
        counted.tally.note_passed();
        match self.guards.access_log() {
            Some(log) => Box::pin(access_log::carry_and_log(app, caller, Peer::Caller(source), &log)).await,
            None => relay::both_ways(app, caller, Peer::Caller(source)).await,
        };
    }

    /// Where the app is registered to listen.
    fn app_address(&self) -> SocketAddr {
        let proxy = &self.registration.proxy;
        let address = proxy.local_service_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into());
        SocketAddr::new(address, proxy.local_service_port)
    }

    /// Where a call is delivered, in the order of the tries. An app that listens on loopback expects no callers from
    /// outside the pod. So only a caller in the mesh gets there, and only on the registered port.
    fn app_addresses(&self, origin: Origin) -> anyhow::Result<Vec<SocketAddr>> {
        let proxy = &self.registration.proxy;
        let port = origin.port.unwrap_or(proxy.local_service_port);
        ensure!(port != 0, "this pod has no port");
        let mut addresses = Vec::new();
        if origin.is_meshed && port == proxy.local_service_port {
            addresses.push(self.app_address());
        }
        // An upstream's listener would pass the connection on under this pod's identity.
        let is_upstream = proxy.upstreams.iter().any(|upstream| upstream.local_bind_port == port);
        if self.redirect.is_some() && !is_upstream {
            addresses.push(SocketAddr::new(origin.pod_address, port));
        }
        ensure!(!addresses.is_empty(), "port {port} is an upstream's, not the app's");
        Ok(addresses)
    }

    async fn dial_app(&self, origin: Origin) -> anyhow::Result<Socket> {
        let addresses = self.app_addresses(origin)?;
        let patience = self.guards.local_connect_timeout().unwrap_or(HANDSHAKE_TIMEOUT);
        if self.redirect.as_ref().is_some_and(|redirect| redirect.keeps_caller_address)
            && let Some(&pod_address) = addresses.last().filter(|last| last.ip() == origin.pod_address)
            && let Some(app) = dial_on_behalf_of(origin.from, pod_address, patience).await?
        {
            return Ok(app.into());
        }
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
