//! The public listener: mTLS in, an intention checked, plain TCP to the app.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use anyhow::ensure;
use moorline_model::{consul::catalog::Instance, contract::redirect::Redirect, routing::intentions::Policy};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};

use crate::{
    identity,
    metrics::{Failure, METRICS, Peer},
    net::{
        connections::{self, Connections, HANDSHAKE_TIMEOUT, Slot},
        relay::{self, Remote},
    },
};

/// A sidecar speaks at once. A silent caller is waiting for the app to speak first.
const FIRST_WORD: Duration = Duration::from_millis(300);

pub struct Inbound {
    pub identity: identity::Current,
    pub policy: watch::Receiver<Policy>,
    pub registration: Instance,
    pub redirect: Option<Redirect>,
    pub connections: Arc<Connections>,
}

impl Inbound {
    pub async fn serve(self, listener: TcpListener) {
        let this = Arc::new(self);
        loop {
            let (stream, from) = connections::accept(&listener).await;
            this.connections.spawn(this.clone().connection(stream, from));
        }
    }

    async fn connection(self: Arc<Self>, mut stream: TcpStream, from: IpAddr) {
        let dialled = self.redirect.as_ref().and_then(|_| connections::original_destination(&stream));
        let port = dialled.map(|to| to.port()).filter(|port| *port != self.registration.port);
        let identity = self.identity.borrow().clone();
        let (slot, pushed_out) = self.connections.begin_handshake(from);
        if let Some(port) = port.filter(|_| self.redirect.as_ref().is_some_and(|redirect| redirect.is_permissive)) {
            // Sidecars reach the registered port through the public one.
            let is_mesh = port != self.registration.proxy.local_service_port
                && match pushed_out.run_until_cancelled(Box::pin(is_sidecar(&stream, &identity.id.trust_domain))).await
                {
                    Some(is_sidecar) => is_sidecar,
                    None => return,
                };
            if !is_mesh {
                drop((slot, identity));
                let Some(_slot) = self.admit("", from) else { return };
                return self.deliver(&mut stream, &mut None, "", Some(port)).await;
            }
        }
        let handshake = Box::pin(timeout(HANDSHAKE_TIMEOUT, pushed_out.run_until_cancelled(identity.accept(stream))));
        let (mut stream, caller) = match handshake.await {
            Ok(Some(Ok(accepted))) => accepted,
            failed => {
                METRICS.failed(Peer::STRANGER, Failure::Handshake);
                return match failed {
                    Ok(Some(Err(error))) => {
                        tracing::info!(%from, %error, "refused a caller without a valid certificate")
                    }
                    _ => tracing::debug!(%from, "a handshake stalled"),
                };
            }
        };
        drop((slot, identity));

        let (source, destination) =
            (caller.service.as_str(), self.registration.proxy.destination_service_name.as_str());
        let Some(_slot) = self.admit(source, from) else { return };
        let (mut policy, mut app) = (self.policy.clone(), None);
        let deliver = self.deliver(&mut stream, &mut app, source, port);
        let mut denial = None;
        let is_denied = |policy: &Policy| {
            denial = policy.admit(source).err();
            denial.is_some()
        };
        tokio::select! {
            // The intentions come first, both before the first byte and whenever they change. They stop changing when
            // the proxy drains.
            biased;
            Ok(()) = async { policy.wait_for(is_denied).await.map(drop) } => {}
            () = deliver => {}
        }
        if let Some(denial) = denial {
            METRICS.failed(Peer::Caller(source), Failure::Denied);
            app.iter().chain([stream.socket()]).for_each(relay::reset);
            tracing::warn!(source, destination, "denied a connection: {}", denial.reason());
        }
    }

    fn admit(&self, source: &str, from: IpAddr) -> Option<Slot> {
        let slot = self.connections.admit_inbound(from);
        if slot.is_none() {
            METRICS.failed(Peer::Caller(source), Failure::Limit);
            tracing::warn!(source, %from, "refused a connection: too many are open");
        }
        slot
    }

    /// `source` is empty for a caller outside the mesh, and `port` is `None` for the public one.
    async fn deliver(&self, caller: &mut impl Remote, app: &mut Option<TcpStream>, source: &str, port: Option<u16>) {
        match Box::pin(self.dial_app(caller.socket(), !source.is_empty(), port)).await {
            Ok(dialled) => relay::both_ways(app.insert(dialled), caller, METRICS.opened(Peer::Caller(source))).await,
            Err(error) => {
                tracing::warn!(source, error = format!("{error:#}"), "cannot deliver a connection");
                METRICS.failed(Peer::Caller(source), Failure::Unreachable);
                relay::reset(caller.socket());
            }
        }
    }

    /// Only the registered port, and only for the mesh, leads to loopback, where an app keeps what is its own.
    async fn dial_app(&self, caller: &TcpStream, is_meshed: bool, port: Option<u16>) -> anyhow::Result<TcpStream> {
        let proxy = &self.registration.proxy;
        let port = port.unwrap_or(proxy.local_service_port);
        ensure!(port != 0, "this pod has no port");
        let mut addresses = Vec::new();
        if is_meshed && port == proxy.local_service_port {
            addresses
                .push(SocketAddr::new(proxy.local_service_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into()), port));
        }
        // An upstream's listener would pass the connection on under this pod's identity.
        let is_upstream = proxy.upstreams.iter().any(|upstream| upstream.local_bind_port == port);
        if self.redirect.is_some() && !is_upstream {
            addresses.push(SocketAddr::new(caller.local_addr()?.ip().to_canonical(), port));
        }
        ensure!(!addresses.is_empty(), "port {port} is an upstream's, not the app's");
        connections::connect_to_app(&addresses).await
    }
}

/// Whether the caller opens with a TLS handshake for a server name in the mesh's `trust_domain`.
async fn is_sidecar(stream: &TcpStream, trust_domain: &str) -> bool {
    let mut first = vec![0; 2048];
    let length = timeout(FIRST_WORD, stream.peek(&mut first)).await.map_or(0, Result::unwrap_or_default);
    first.starts_with(&[0x16, 3])
        && first[..length].windows(trust_domain.len().max(1)).any(|part| part == trust_domain.as_bytes())
}
