//! The public listener: mTLS in, an intention checked, plain TCP to the app.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{Context, ensure};
use moorline_model::{catalog::Proxy, intentions::Policy};
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::timeout,
};

use crate::{
    connections::{self, Connections, HANDSHAKE_TIMEOUT},
    identity,
    metrics::{Failure, METRICS, Peer},
    relay,
};

pub struct Inbound {
    pub identity: identity::Current,
    pub policy: watch::Receiver<Policy>,
    pub proxy: Proxy,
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

    async fn connection(self: Arc<Self>, stream: TcpStream, from: IpAddr) {
        let identity = self.identity.borrow().clone();
        let (slot, pushed_out) = self.connections.begin_handshake();
        connections::keep_alive(&stream);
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

        let (source, destination) = (caller.service.as_str(), self.proxy.destination_service_name.as_str());
        let Some(_slot) = self.connections.admit_inbound(from) else {
            METRICS.failed(Peer::Caller(source), Failure::Limit);
            return tracing::warn!(source, %from, "refused a connection: too many are open");
        };
        let (mut policy, mut app) = (self.policy.clone(), None);
        let deliver = async {
            match self.dial_app().await {
                Ok(dialled) => {
                    relay::both_ways(app.insert(dialled), &mut stream, METRICS.opened(Peer::Caller(source))).await
                }
                Err(error) => {
                    tracing::warn!(source, error = format!("{error:#}"), "cannot deliver a connection");
                    METRICS.failed(Peer::Caller(source), Failure::Unreachable);
                    relay::reset(stream.get_ref().0);
                }
            }
        };
        let mut denial = None;
        let is_denied = |policy: &Policy| {
            denial = policy.admit(source).err();
            denial.is_some()
        };
        tokio::select! {
            // The intentions come first, both before the first byte and whenever they change.
            biased;
            _ = async { policy.wait_for(is_denied).await.map(drop) } => {}
            () = deliver => {}
        }
        if let Some(denial) = denial {
            METRICS.failed(Peer::Caller(source), Failure::Denied);
            app.iter().chain([stream.get_ref().0]).for_each(relay::reset);
            tracing::warn!(source, destination, "denied a connection: {}", denial.reason());
        }
    }

    async fn dial_app(&self) -> anyhow::Result<TcpStream> {
        ensure!(self.proxy.local_service_port != 0, "this pod has no port");
        let host = self.proxy.local_service_address.parse().unwrap_or(Ipv4Addr::LOCALHOST.into());
        let address = SocketAddr::new(host, self.proxy.local_service_port);
        let app = timeout(HANDSHAKE_TIMEOUT, TcpStream::connect(address)).await.map_err(std::io::Error::from).flatten();
        let app = app.with_context(|| format!("the app does not answer on {address}"))?;
        app.set_nodelay(true)?;
        Ok(app)
    }
}
