//! Answers for Consul's services from the catalog, over UDP and TCP, and passes every other query on to the pod's name
//! server.

mod name_server;
mod reply;
mod resolver;

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::Context;
use moorline_model::contract::injected_pod::DNS_PORT;
use name_server::{MAX_DATAGRAM, read_message, write_message};
pub use resolver::Resolver;
use resolver::Transport;
use simple_dns::{Packet, QTYPE};
use tokio::{
    net::{TcpStream, UdpSocket},
    sync::Semaphore,
    time::timeout,
};

use crate::{net::connections, tasks::BackgroundTasks};

/// Each forwarded query holds a socket and a buffer. Past this many, a query is dropped, and its client asks again.
const MAX_QUERIES: usize = 512;
/// Name servers close an idle connection too. CoreDNS does after 8 s.
const IDLE: Duration = Duration::from_secs(30);

pub fn listen_on_udp(resolver: &Arc<Resolver>, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let bind = |address| bind(address).with_context(|| format!("cannot listen for DNS on {address}"));
    for socket in connections::on_loopback(DNS_PORT, bind)? {
        tasks.spawn(serve_udp(resolver.clone(), socket.into()));
    }
    Ok(())
}

fn bind(address: SocketAddr) -> std::io::Result<UdpSocket> {
    let socket = std::net::UdpSocket::bind(address)?;
    socket.set_nonblocking(true)?;
    UdpSocket::from_std(socket)
}

async fn serve_udp(resolver: Arc<Resolver>, socket: Arc<UdpSocket>) {
    let room = Arc::new(Semaphore::new(MAX_QUERIES));
    let mut buffer = vec![0; MAX_DATAGRAM];
    loop {
        let Ok((length, from)) = socket.recv_from(&mut buffer).await else { continue };
        let Ok(permit) = room.clone().try_acquire_owned() else { continue };
        let query = buffer[..length].to_vec();
        let resolver = resolver.clone();
        let socket = socket.clone();
        tokio::spawn(async move {
            if let Some(answer) = resolver.answer(&query, Transport::Udp).await {
                let _ = socket.send_to(&answer, from).await;
            }
            drop(permit);
        });
    }
}

/// Serves a connection that the app has dialled to its name server, as it does after a truncated answer.
pub async fn serve_tcp(resolver: &Resolver, mut app: TcpStream) {
    while let Ok(Ok(query)) = timeout(IDLE, read_message(&mut app)).await {
        if is_zone_transfer(&query) {
            if let Err(error) = resolver.name_server.hand_over(&query, &mut app).await {
                tracing::debug!(%error, "the name server did not answer");
            }
            return;
        }
        let Some(answer) = resolver.answer(&query, Transport::Tcp).await else { return };
        if !matches!(timeout(IDLE, write_message(&mut app, &answer)).await, Ok(Ok(()))) {
            return;
        }
    }
}

/// A zone transfer is the one query that has many answers.
fn is_zone_transfer(query: &[u8]) -> bool {
    let Ok(query) = Packet::parse(query) else { return false };
    query.questions.iter().any(|question| matches!(question.qtype, QTYPE::AXFR | QTYPE::IXFR))
}
