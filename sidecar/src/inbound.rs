//! The public listener. It takes a caller's mTLS, checks the intentions, and delivers plaintext to the app.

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
    routing::intentions::{Denial, Policy},
};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};

use crate::{
    guards::Guards,
    identity,
    metrics::{Failure, METRICS, NO_SERVICE, Peer},
    net::{
        connections::{self, Connections, HANDSHAKE_TIMEOUT, Slot},
        handshake,
        relay::{self, Remote},
        tls_stream::ServerStream,
    },
};

/// A sidecar speaks at once. A silent caller is waiting for the app to speak first.
const CLIENT_HELLO_TIMEOUT: Duration = Duration::from_millis(300);

pub struct Inbound {
    pub identity: identity::Current,
    pub policy: watch::Receiver<Policy>,
    pub guards: Guards,
    pub registration: Instance,
    pub redirect: Option<Redirect>,
    pub connections: Arc<Connections>,
}

enum Caller {
    /// A sidecar that has proved to be this service's.
    InMesh { stream: Box<ServerStream>, service: String },
    /// A caller without mTLS, which only a permissive pod lets in.
    OutsideMesh(TcpStream),
}

impl Inbound {
    pub async fn serve(self, listener: TcpListener) {
        let this = Arc::new(self);
        loop {
            let (stream, from) = connections::accept(&listener).await;
            this.connections.spawn(this.clone().connection(stream, from));
        }
    }

    async fn connection(self: Arc<Self>, stream: TcpStream, from: IpAddr) {
        let port = self.redirected_port(&stream);
        // A handshake needs more memory than carrying bytes does. On the heap, that is freed once it is over.
        match Box::pin(self.authenticate(stream, from, port)).await {
            Some(Caller::InMesh { mut stream, service }) => self.serve_sidecar(&mut stream, &service, from, port).await,
            Some(Caller::OutsideMesh(mut stream)) => {
                if let Some(_slot) = self.admit(&stream, None, from) {
                    self.deliver(&mut stream, &mut None, None, port).await;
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
            Ok(Some(Ok((stream, id)))) => {
                return Some(Caller::InMesh { stream: Box::new(stream), service: id.service });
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

    /// Delivers the connection for as long as the intentions allow `source` to call.
    async fn serve_sidecar(&self, stream: &mut ServerStream, source: &str, from: IpAddr, port: Option<u16>) {
        let Some(_slot) = self.admit(stream.socket(), Some(source), from) else { return };
        let mut app = None;
        let denial = tokio::select! {
            // The intentions are looked at first, both before the first byte and whenever they change.
            biased;
            Some(denial) = await_denial(self.policy.clone(), source) => denial,
            () = self.deliver(stream, &mut app, Some(source), port) => return,
        };

        METRICS.failed(Peer::Caller(source), Failure::Denied);
        if let Some(app) = &app {
            relay::reset(app);
        }
        relay::reset(stream.socket());
        let destination = self.registration.proxy.destination_service_name.as_str();
        tracing::warn!(source, destination, "denied a connection: {}", denial.reason());
    }

    /// `source` is the caller's service, or `None` for a caller outside the mesh.
    fn admit(&self, caller: &TcpStream, source: Option<&str>, from: IpAddr) -> Option<Slot> {
        let source = source.unwrap_or(NO_SERVICE);
        let slot = self.connections.admit_inbound(from);
        if slot.is_none() {
            METRICS.failed(Peer::Caller(source), Failure::Limit);
            tracing::warn!(source, %from, "refused a connection: too many are open");
            relay::reset(caller);
        }
        slot
    }

    /// `source` is `None` for a caller outside the mesh, and `port` is `None` for the public one. The connection to the app
    /// is left in `app`, so that a later denial can reset it.
    async fn deliver(
        &self,
        caller: &mut impl Remote,
        app: &mut Option<TcpStream>,
        source: Option<&str>,
        port: Option<u16>,
    ) {
        let is_meshed = source.is_some();
        let source = source.unwrap_or(NO_SERVICE);
        match Box::pin(self.dial_app(caller.socket(), is_meshed, port)).await {
            Ok(dialled) => relay::both_ways(app.insert(dialled), caller, Peer::Caller(source)).await,
            Err(error) => {
                tracing::warn!(source, error = format!("{error:#}"), "cannot deliver a connection");
                METRICS.failed(Peer::Caller(source), Failure::Unreachable);
                relay::reset(caller.socket());
            }
        }
    }

    /// An app that listens on loopback expects no callers from outside the pod. So only a caller in the mesh gets there, and
    /// only on the registered port.
    async fn dial_app(&self, caller: &TcpStream, is_meshed: bool, port: Option<u16>) -> anyhow::Result<TcpStream> {
        let proxy = &self.registration.proxy;
        let port = port.unwrap_or(proxy.local_service_port);
        ensure!(port != 0, "this pod has no port");
        let mut addresses = Vec::new();
        if is_meshed && port == proxy.local_service_port {
            let local_address = proxy.local_service_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into());
            addresses.push(SocketAddr::new(local_address, port));
        }
        // An upstream's listener would pass the connection on under this pod's identity.
        let is_upstream = proxy.upstreams.iter().any(|upstream| upstream.local_bind_port == port);
        if let Some(redirect) = &self.redirect
            && !is_upstream
        {
            let pod_address = SocketAddr::new(caller.local_addr()?.ip().to_canonical(), port);
            if redirect.keeps_caller_address
                && let Some(app) = dial_on_behalf_of(caller, pod_address).await?
            {
                return Ok(app);
            }
            addresses.push(pod_address);
        }
        ensure!(!addresses.is_empty(), "port {port} is an upstream's, not the app's");
        connections::connect_to_app(&addresses).await
    }
}

/// Gives `None` where the app cannot see the caller's address, as when it listens only on loopback.
async fn dial_on_behalf_of(caller: &TcpStream, pod_address: SocketAddr) -> anyhow::Result<Option<TcpStream>> {
    let Some(source) = caller_address::source_for(caller.peer_addr()?.ip().to_canonical()) else { return Ok(None) };
    match connections::connect_to_app_from(source, pod_address).await {
        Ok(app) => Ok(Some(app)),
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(None),
        Err(error) => Err(error).with_context(|| format!("the app does not answer on {pod_address}")),
    }
}

/// Returns once the intentions deny `source`. It gives `None` when they have stopped changing, as the sidecar drains.
async fn await_denial(mut policy: watch::Receiver<Policy>, source: &str) -> Option<Denial> {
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
