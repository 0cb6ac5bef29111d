//! The last stage of a call: opens a connection, and sees that its other end is who it should be.

use std::{io, net::SocketAddr, time::Duration};

use anyhow::Context;
use moorline_identity::TlsIdentity;
use moorline_model::{
    consul::spiffe::SpiffeId,
    contract::trace::{Attempt, SERVER_NAME_PREFIX},
    registration::port_map::DialPort,
};
use moorline_stream::answer::Host;
use rustls::pki_types::ServerName;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{Instant, timeout},
};

use super::balance::{Candidate, PeerServer};
use crate::{
    identity,
    metrics::{Failure, METRICS, Peer},
    net::{
        connections::{self, HANDSHAKE_TIMEOUT},
        handshake,
        socket::Socket,
        tls_stream::ClientStream,
    },
};

/// Linux sends a lost SYN again after a second, so this outlasts one loss.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// The app sees its connection as made, so its own timeout for that no longer applies.
const PASS_THROUGH_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn outside_the_mesh(address: SocketAddr) -> anyhow::Result<Socket> {
    let stream = timeout(PASS_THROUGH_TIMEOUT, TcpStream::connect(address)).await??;
    set_socket_options(&stream)?;
    Ok(stream.into())
}

pub async fn to_instance(candidate: &Candidate<'_>, identity: &identity::Current) -> anyhow::Result<Socket> {
    let port = candidate.port.number();
    let began = Instant::now();
    let patience = candidate.connect_timeout.unwrap_or(CONNECT_TIMEOUT);
    let stream =
        open(candidate.host, port, patience).await.with_context(|| format!("{} port {port}", candidate.host))?;
    set_socket_options(&stream)?;
    let address = stream.peer_addr()?;

    let needs_mtls = match candidate.port {
        DialPort::Mesh(_) => true,
        // A connection within this pod meets no redirect, so it reaches the app itself and not a sidecar.
        DialPort::Redirected(_) => stream.local_addr()?.ip() != address.ip(),
        DialPort::Plaintext(_) => false,
    };
    if !needs_mtls {
        return Ok(stream.into());
    }

    let identity = identity.borrow().clone();
    let patience = candidate.connect_timeout.map_or(HANDSHAKE_TIMEOUT, |whole| whole.saturating_sub(began.elapsed()));
    let handshake = async { timeout(patience, shake_hands(stream, address, candidate, &identity)).await? };
    match handshake.await {
        Ok(stream) => Ok(stream.into()),
        Err(error) => {
            METRICS.failed(Peer::Upstream(candidate.service), Failure::Handshake);
            Err(error.context(address.to_string()))
        }
    }
}

/// Shakes hands with an instance's sidecar, under a server name that keeps it from dialling its app.
pub async fn try_handshake(host: &Host, port: u16, service: &str, identity: &identity::Current) -> Attempt {
    let stream = match open(host, port, CONNECT_TIMEOUT).await {
        Ok(stream) => stream,
        Err(error) => return Attempt::NoConnection(error.to_string()),
    };
    let identity = identity.borrow().clone();
    let expected = SpiffeId { service: service.into(), ..identity.id.clone() };
    let handshake = async {
        let name = ServerName::try_from(format!("{SERVER_NAME_PREFIX}{}", expected.trust_domain))?;
        let mut stream = handshake::connect(&identity, stream, name, &expected).await?;
        stream.flush().await?;
        stream.read_u8().await.context("it has not accepted this pod's certificate")
    };
    match timeout(HANDSHAKE_TIMEOUT, handshake).await {
        Ok(Ok(_)) => Attempt::Succeeded,
        Ok(Err(error)) => Attempt::NoHandshake(format!("{error:#}")),
        Err(_) => Attempt::NoHandshake("it does not answer".into()),
    }
}

async fn open(host: &Host, port: u16, patience: Duration) -> io::Result<TcpStream> {
    match host {
        Host::Address(address) => timeout(patience, TcpStream::connect((*address, port))).await?,
        Host::Name(name) => timeout(patience, TcpStream::connect((name.as_str(), port))).await?,
    }
}

fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // The app's own keep-alives end at this sidecar.
    connections::keep_alive(stream);
    Ok(())
}

async fn shake_hands(
    stream: TcpStream,
    address: SocketAddr,
    candidate: &Candidate<'_>,
    identity: &TlsIdentity,
) -> anyhow::Result<ClientStream> {
    let mut expected = SpiffeId { service: candidate.service.into(), ..identity.id.clone() };
    if !candidate.datacenter.is_empty() {
        expected.datacenter = candidate.datacenter.into();
    }
    let sni = if candidate.sni.is_empty() { expected.server_name() } else { candidate.sni.into() };
    let name = ServerName::try_from(sni).unwrap_or_else(|_| address.ip().into());
    if let Some(PeerServer { trust_bundle, spiffe_ids }) = candidate.peer_server {
        return handshake::connect_to_peer(identity, stream, name, trust_bundle, spiffe_ids).await;
    }
    handshake::connect(identity, stream, name, &expected).await
}

#[cfg(test)]
mod tests {
    use std::{net::Ipv4Addr, sync::Arc};

    use tokio::{io::AsyncReadExt, net::TcpListener, sync::watch};

    use super::*;

    /// Dials a sidecar of the service `api`, while expecting `service` in `datacenter` there.
    async fn dial_api(service: &str, datacenter: &str, port: fn(u16) -> DialPort) -> anyhow::Result<Socket> {
        let api = Arc::new(handshake::tests::identity_of_api()?);
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let host = Host::Address(Ipv4Addr::LOCALHOST.into());
        let candidate = Candidate { datacenter, ..Candidate::at(service, &host, port(listener.local_addr()?.port())) };

        let (_, own_identity) = watch::channel(api.clone());
        tokio::spawn(async move { handshake::accept(&api, listener.accept().await?.0).await });
        to_instance(&candidate, &own_identity).await
    }

    #[tokio::test]
    async fn an_instance_must_prove_the_service_and_the_datacenter_that_were_called() {
        assert!(dial_api("api", "", DialPort::Mesh).await.unwrap().tls().is_some());

        for (service, datacenter) in [("billing", ""), ("api", "west")] {
            let error = dial_api(service, datacenter, DialPort::Mesh).await.err().expect("a refusal");
            assert!(format!("{error:#}").contains("the server has the wrong identity"), "{error:#}");
        }
    }

    #[tokio::test]
    async fn a_connect_timeout_takes_the_place_of_the_usual_time_for_a_handshake() {
        let silent = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let host = Host::Address(Ipv4Addr::LOCALHOST.into());
        let mut candidate = Candidate::at("api", &host, DialPort::Mesh(silent.local_addr().unwrap().port()));
        candidate.connect_timeout = Some(10 * HANDSHAKE_TIMEOUT);
        let (_, identity) = watch::channel(Arc::new(handshake::tests::identity_of_api().unwrap()));

        let began = Instant::now();
        let stop_the_clock = async {
            let (mut accepted, _) = silent.accept().await.unwrap();
            accepted.read_u8().await.unwrap();
            tokio::time::pause();
            accepted
        };
        let (outcome, _accepted) = tokio::join!(to_instance(&candidate, &identity), stop_the_clock);
        assert!(outcome.is_err() && began.elapsed() >= 10 * HANDSHAKE_TIMEOUT);
    }

    #[tokio::test]
    async fn an_excluded_port_and_this_pods_own_app_are_called_without_mtls() {
        assert!(dial_api("api", "", DialPort::Plaintext).await.unwrap().tls().is_none());
        assert!(dial_api("api", "", DialPort::Redirected).await.unwrap().tls().is_none());
    }
}
