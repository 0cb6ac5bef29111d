//! Passes queries on to the pod's name server.
//!
//! The kernel remembers a UDP exchange for up to two minutes, and applies the redirection's rules only to its first
//! packet. If the app were given a port from which the sidecar has just asked, its query would go past the sidecar. So a
//! socket is never closed, but kept for a later query.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::{net::UdpSocket, time::timeout};

use super::MAX_DATAGRAM;

/// glibc's and musl's resolvers have given up by then.
const TIMEOUT: Duration = Duration::from_secs(5);
/// A DNS message starts with an id of this many bytes, which its answer repeats.
const ID_LENGTH: usize = 2;

pub(super) struct NameServer {
    address: SocketAddr,
    /// There are as many sockets as there have ever been queries at once.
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
        let kept = self.idle().pop();
        let socket = match kept {
            Some(socket) => socket,
            None => self.open().await?,
        };
        let outcome = timeout(TIMEOUT, exchange(&socket, query)).await;
        self.idle().push(socket);
        outcome?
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

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn queries_in_turn_share_one_port_and_each_gets_its_own_answer() {
        let server = UdpSocket::bind("127.0.0.1:0").await.unwrap();
        let name_server = NameServer::at(server.local_addr().unwrap());
        let answer_twice = async || {
            let mut query = Vec::new();
            let (_, from) = server.recv_buf_from(&mut query).await.unwrap();
            server.send_to(&query, from).await.unwrap();
            server.send_to(&query, from).await.unwrap();
            from
        };

        let (first, first_port) = tokio::join!(name_server.ask(b"01 first"), answer_twice());
        let (second, second_port) = tokio::join!(name_server.ask(b"02 second"), answer_twice());

        assert_eq!((first.unwrap(), second.unwrap()), (b"01 first".into(), b"02 second".into()));
        assert_eq!(first_port, second_port);
    }
}
