//! Passes queries on to the pod's name server.
//!
//! A socket is never closed, but kept for a later query. Where connect-init could not keep these queries out of connection
//! tracking, an app that was given a port from which the sidecar has just asked would have its query go past the sidecar.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpStream, UdpSocket},
    time::timeout,
};

use crate::{
    metrics::{NO_SERVICE, Peer},
    net::relay,
};

/// This is the largest size that resolvers commonly offer through EDNS.
pub(super) const MAX_DATAGRAM: usize = 4096;

/// glibc's and musl's resolvers have given up by then.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A DNS message starts with an id of this many bytes, which its answer repeats.
const ID_LENGTH: usize = 2;
/// The kernel ties a port to one pod of the cluster's DNS. So queries pick at random among at least this many ports.
const MIN_SOCKETS: usize = 32;

pub(super) struct NameServer {
    address: SocketAddr,
    idle: Mutex<Vec<UdpSocket>>,
}

impl NameServer {
    pub fn at(address: SocketAddr) -> Self {
        Self { address, idle: Mutex::default() }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<UdpSocket>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub async fn ask(&self, query: &[u8]) -> io::Result<Vec<u8>> {
        let socket = match self.take_idle() {
            Some(socket) => socket,
            None => self.open().await?,
        };
        let outcome = timeout(TIMEOUT, exchange(&socket, query)).await;
        self.idle().push(socket);
        outcome?
    }

    pub async fn ask_over_tcp(&self, query: &[u8]) -> io::Result<Vec<u8>> {
        let exchange = async {
            let mut stream = TcpStream::connect(self.address).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        };
        timeout(TIMEOUT, exchange).await?
    }

    /// Sends `query`, and from then on carries all bytes between the app and the name server as they come.
    pub async fn hand_over(&self, query: &[u8], app: &mut TcpStream) -> io::Result<()> {
        let mut stream = timeout(TIMEOUT, TcpStream::connect(self.address)).await??;
        write_message(&mut stream, query).await?;
        relay::both_ways(app, &mut stream, Peer::Upstream(NO_SERVICE)).await;
        Ok(())
    }

    fn take_idle(&self) -> Option<UdpSocket> {
        let mut idle = self.idle();
        if idle.len() < MIN_SOCKETS {
            return None;
        }
        let index = fastrand::usize(..idle.len());
        Some(idle.swap_remove(index))
    }

    async fn open(&self) -> io::Result<UdpSocket> {
        let any: IpAddr =
            if self.address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
        let socket = UdpSocket::bind((any, 0)).await?;
        socket.connect(self.address).await?;
        Ok(socket)
    }
}

async fn exchange(socket: &UdpSocket, query: &[u8]) -> io::Result<Vec<u8>> {
    socket.send(query).await?;
    let mut answer = Vec::with_capacity(MAX_DATAGRAM);
    loop {
        socket.recv_buf(&mut answer).await?;
        if answer.get(..ID_LENGTH) == query.get(..ID_LENGTH) {
            return Ok(answer);
        }
        // This is a late answer to an earlier query.
        answer.clear();
    }
}

/// Over TCP each message has its length in front.
pub(super) async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await?;
    Ok(message)
}

pub(super) async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn after_a_hand_over_the_app_gets_every_answer() -> anyhow::Result<()> {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await?;
        let name_server = NameServer::at(listener.local_addr()?);
        let (mut app, mut accepted) = crate::net::tls_stream::tests::sockets().await?;
        tokio::spawn(async move { name_server.hand_over(b"query", &mut accepted).await });

        let (mut server, _) = listener.accept().await?;
        assert_eq!(read_message(&mut server).await?, b"query");
        for answer in [b"one", b"two"] {
            write_message(&mut server, answer).await?;
            assert_eq!(read_message(&mut app).await?, answer);
        }
        Ok(())
    }

    #[tokio::test]
    async fn queries_in_turn_share_a_few_ports_and_each_gets_its_own_answer() {
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let name_server = NameServer::at(server.local_addr().unwrap());
        let answer_twice = async || {
            let mut query = Vec::new();
            let (_, from) = server.recv_buf_from(&mut query).await.unwrap();
            server.send_to(&query, from).await.unwrap();
            server.send_to(&query, from).await.unwrap();
            from
        };

        let mut ports = std::collections::BTreeSet::new();
        for id in 0..200_u16 {
            let query = id.to_be_bytes();
            let (answer, port) = tokio::join!(name_server.ask(&query), answer_twice());
            assert_eq!(answer.unwrap(), query);
            ports.insert(port);
        }
        assert_eq!(ports.len(), MIN_SOCKETS);
    }
}
