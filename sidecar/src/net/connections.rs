//! Listeners, and the limits on the connections that they accept.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::Context;
use moorline_model::contract::caller_address::Source;
use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// This holds for inbound and for outbound connections, each on their own. Both together fit the default memory limit.
pub const MAX_CONNECTIONS: usize = 4096;
/// The last quarter of the inbound room is kept for callers that hold fewer than this.
const FAIR_SHARE: usize = 32;
/// Callers that have not proved an identity yet. One more pushes out the oldest from the address that has most.
const MAX_HANDSHAKES: usize = 256;
/// This is Envoy's connect timeout in Consul's mesh.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// These keep a connection to a peer that has vanished from being held for ever.
const KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10));

/// An `accept` that fails for want of descriptors fails again at once, so this pause keeps the loop from spinning.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let bind = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        socket.set_reuse_address(true)?;
        // Each accepted socket inherits these two, which saves it four system calls.
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into())?;
        socket.listen(MAX_CONNECTIONS as i32)?;
        TcpListener::from_std(socket.into())
    };
    bind().with_context(|| format!("cannot listen on {address}"))
}

/// Listens on `bind_address`, or else on every address, with IPv6 where the kernel has it.
pub fn listen_publicly(bind_address: Option<IpAddr>, port: u16) -> anyhow::Result<TcpListener> {
    if let Some(address) = bind_address {
        return listen(SocketAddr::new(address, port));
    }
    listen((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| listen((Ipv4Addr::UNSPECIFIED, port).into()))
}

/// Binds `port` on the loopback address of each family that the pod has.
pub fn on_loopback<T>(port: u16, bind: impl Fn(SocketAddr) -> anyhow::Result<T>) -> anyhow::Result<Vec<T>> {
    let mut bound = vec![bind((Ipv4Addr::LOCALHOST, port).into())?];
    if let Ok(on_ipv6) = bind((Ipv6Addr::LOCALHOST, port).into()) {
        bound.push(on_ipv6);
    }
    Ok(bound)
}

/// Where a redirected connection was going.
pub fn original_destination(stream: &TcpStream) -> Option<SocketAddr> {
    let socket = SockRef::from(stream);
    let is_ipv4 = stream.local_addr().ok()?.ip().to_canonical().is_ipv4();
    let destination = if is_ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() };
    destination.ok()?.as_socket()
}

/// Connects to the app at the first of `addresses` where it listens.
pub async fn connect_to_app(addresses: &[SocketAddr], patience: Duration) -> anyhow::Result<TcpStream> {
    let connect = async { tokio::time::timeout(patience, TcpStream::connect(addresses)).await? };
    let app = connect.await.with_context(|| format!("the app does not answer on {addresses:?}"))?;
    app.set_nodelay(true)?;
    Ok(app)
}

/// Connects to the app at the pod's `address`, so that it sees the caller for which `source` stands.
pub async fn connect_to_app_from(
    source: Source,
    address: SocketAddr,
    patience: Duration,
) -> std::io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
    let options = SockRef::from(&socket);
    if address.is_ipv4() {
        options.set_ttl_v4(source.time_to_live.into())?;
    } else {
        options.set_unicast_hops_v6(source.time_to_live.into())?;
        // With IPv6 a local route alone does not let a socket bind to an address.
        options.set_freebind_v6(true)?;
    }
    socket.set_nodelay(true)?;
    socket.bind(SocketAddr::new(source.address, 0))?;
    tokio::time::timeout(patience, socket.connect(address)).await?
}

/// Gives the next connection and its caller. It outlasts errors, such as running out of file descriptors.
pub async fn accept(listener: &TcpListener) -> (TcpStream, IpAddr) {
    let mut was_failing = false;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => return (stream, peer.ip().to_canonical()),
            Err(error) if !was_failing => {
                was_failing = true;
                tracing::warn!(%error, "cannot accept a connection")
            }
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

pub fn keep_alive(stream: &TcpStream) {
    let _ = SockRef::from(stream).set_tcp_keepalive(&KEEPALIVE);
}

#[derive(Default)]
pub struct Connections {
    /// This is cancelled when the drain begins.
    pub draining: CancellationToken,
    tasks: TaskTracker,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    handshakes: BTreeMap<Handshake, CancellationToken>,
    handshakes_begun: u64,
    inbound: usize,
    by_caller: HashMap<IpAddr, usize>,
    outbound: usize,
}

/// These sort by caller, and then from the oldest to the newest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Handshake {
    caller: IpAddr,
    number: u64,
}

impl Counts {
    /// Ends the oldest handshake of the caller that has the most.
    fn push_out_a_handshake(&mut self) {
        let handshakes: Vec<Handshake> = self.handshakes.keys().copied().collect();
        let by_caller = handshakes.chunk_by(|left, right| left.caller == right.caller);
        let of_busiest_caller = by_caller.max_by_key(|held| (held.len(), Reverse(held[0].number)));
        if let Some([oldest, ..]) = of_busiest_caller
            && let Some(token) = self.handshakes.remove(oldest)
        {
            token.cancel();
        }
    }
}

/// A connection's place under a limit, given back on drop.
pub struct Slot {
    connections: Arc<Connections>,
    held: Held,
}

/// The place of a caller that has not proved its identity yet.
pub struct HandshakeSlot {
    /// This is cancelled when a newer handshake takes the place.
    pub pushed_out: CancellationToken,
    _slot: Slot,
}

enum Held {
    Handshake(Handshake),
    Inbound(IpAddr),
    Outbound,
}

impl Connections {
    pub fn new() -> Arc<Self> {
        // Each connection takes two file descriptors.
        moorline_process::raise_descriptor_limit();
        Arc::default()
    }

    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn spawn(&self, connection: impl Future<Output = ()> + Send + 'static) {
        self.tasks.spawn(connection);
    }

    pub fn begin_handshake(self: &Arc<Self>, caller: IpAddr) -> HandshakeSlot {
        let mut counts = self.counts();
        counts.handshakes_begun += 1;
        let handshake = Handshake { caller, number: counts.handshakes_begun };
        let token = CancellationToken::new();
        counts.handshakes.insert(handshake, token.clone());
        if counts.handshakes.len() > MAX_HANDSHAKES {
            counts.push_out_a_handshake();
        }
        let slot = Slot { connections: self.clone(), held: Held::Handshake(handshake) };
        HandshakeSlot { pushed_out: token, _slot: slot }
    }

    /// `of_service` is Consul's `MaxInboundConnections`, for which zero is no limit.
    pub fn admit_inbound(self: &Arc<Self>, caller: IpAddr, of_service: usize) -> Option<Slot> {
        let mut counts = self.counts();
        let held_by_caller = counts.by_caller.get(&caller).copied().unwrap_or(0);
        let limit = if held_by_caller < FAIR_SHARE { MAX_CONNECTIONS } else { MAX_CONNECTIONS / 4 * 3 };
        if counts.inbound >= limit || (1..=counts.inbound).contains(&of_service) {
            return None;
        }
        counts.inbound += 1;
        counts.by_caller.insert(caller, held_by_caller + 1);
        Some(Slot { connections: self.clone(), held: Held::Inbound(caller) })
    }

    pub fn admit_outbound(self: &Arc<Self>) -> Option<Slot> {
        let mut counts = self.counts();
        if counts.outbound >= MAX_CONNECTIONS {
            return None;
        }
        counts.outbound += 1;
        Some(Slot { connections: self.clone(), held: Held::Outbound })
    }

    /// Returns as soon as no connection is left, or after `patience`.
    pub async fn drain(&self, patience: Duration) {
        self.counts().handshakes.values().for_each(CancellationToken::cancel);
        self.draining.cancel();
        self.tasks.close();
        if tokio::time::timeout(patience, self.tasks.wait()).await.is_err() {
            tracing::info!(connections = self.tasks.len(), "closing the connections that are still open");
        }
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let mut counts = self.connections.counts();
        match self.held {
            Held::Handshake(handshake) => {
                counts.handshakes.remove(&handshake);
            }
            Held::Outbound => counts.outbound -= 1,
            Held::Inbound(caller) => {
                counts.inbound -= 1;
                if let Some(held) = counts.by_caller.get_mut(&caller) {
                    *held -= 1;
                    if *held == 0 {
                        counts.by_caller.remove(&caller);
                    }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_accepted_socket_has_the_listeners_options() -> anyhow::Result<()> {
        let listener = listen((Ipv4Addr::LOCALHOST, 0).into())?;
        let _caller = TcpStream::connect(listener.local_addr()?).await?;
        let (stream, _) = accept(&listener).await;
        let socket = SockRef::from(&stream);
        assert!(socket.tcp_nodelay()? && socket.keepalive()?);
        assert_eq!(socket.tcp_keepalive_time()?, Duration::from_secs(60));
        Ok(())
    }

    #[test]
    fn a_flood_of_handshakes_pushes_out_only_its_own() {
        let connections = Arc::<Connections>::default();
        let honest = connections.begin_handshake([10, 0, 0, 2].into());
        let flood: Vec<_> = (0..1000).map(|_| connections.begin_handshake([10, 0, 0, 1].into())).collect();
        assert!(!honest.pushed_out.is_cancelled());
        assert_eq!(flood.iter().filter(|slot| !slot.pushed_out.is_cancelled()).count(), MAX_HANDSHAKES - 1);
    }

    #[test]
    fn one_caller_cannot_take_all_the_room() {
        let connections = Arc::<Connections>::default();
        let greedy = IpAddr::from([10, 0, 0, 1]);
        let other = IpAddr::from([10, 0, 0, 2]);
        let flood: Vec<Slot> = std::iter::from_fn(|| connections.admit_inbound(greedy, 0)).collect();
        assert_eq!(flood.len(), 3072);
        assert!(connections.admit_inbound(other, 0).is_some());
        drop(flood);
        assert!(connections.counts().by_caller.is_empty() && connections.admit_inbound(greedy, 0).is_some());
    }
}
