//! A sidecar under its default memory limit, in a real cgroup, with receivers that do not read.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
    time::{Duration, Instant},
};

use moorline_consul::{Client, Settings};
use moorline_identity::Current;
use moorline_model::config::LeafSource;
use moorline_tests::*;
use serde_json::json;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpSocket, TcpStream},
    task::JoinSet,
    time::timeout,
};
use tokio_rustls::{TlsAcceptor, TlsConnector};

/// The sidecar admits this many in each direction.
const LIMIT: usize = 4096;
/// The last quarter of the inbound room is kept for callers that hold fewer than this.
const FAIR_SHARE: usize = 32;
/// This is the default of `sidecar-proxy-memory-limit`, in MiB.
const MEMORY_LIMIT: u64 = 128;
/// This is more than the kernel's buffers take for a reader that has stalled, and less than one batch of the sidecar's.
const PAYLOAD: usize = 72 << 10;
/// The sidecar never resets a connection for a request of this size.
const SMALL_REQUEST: usize = 1 << 10;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

/// The two ends of one connection through the sidecar.
type Ends = [Box<dyn Stream>; 2];

#[derive(Clone, Copy)]
enum Direction {
    Inbound,
    Outbound,
}

/// With loopback's huge segments the kernel would buffer megabytes for each connection, and hide a stall.
fn socket(address: Ipv4Addr) -> TcpSocket {
    let socket = TcpSocket::new_v4().unwrap();
    SockRef::from(&socket).set_tcp_mss(536).unwrap();
    socket.set_recv_buffer_size(4096).unwrap();
    socket.set_send_buffer_size(2 * PAYLOAD as u32).unwrap();
    socket.set_nodelay(true).unwrap();
    socket.bind((address, 0).into()).unwrap();
    socket
}

fn on_loopback(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

/// The sidecar of `api`. The test plays its app, its callers, and its upstream `peer`.
struct Scene {
    sidecar: Sidecar,
    app: TcpListener,
    upstream: TcpListener,
    identity: Current,
    _renewal: JoinSet<()>,
    limit: MemoryLimit,
}

impl Scene {
    async fn new(consul: &Consul) -> Self {
        let app = socket(Ipv4Addr::LOCALHOST).listen(128).unwrap();
        let upstream = socket(Ipv4Addr::LOCALHOST).listen(128).unwrap();
        register_proxy(consul, "peer", upstream.local_addr().unwrap().port(), json!({}));
        let proxy = json!({"LocalServicePort": app.local_addr().unwrap().port(),
            "Upstreams": [{"DestinationName": "peer", "LocalBindPort": free_port()}]});
        let mut sidecar = Sidecar::spawn(consul, "api", proxy, |_| {});
        let limit = MemoryLimit::of_mebibytes(MEMORY_LIMIT);
        limit.restart(&mut sidecar.process);
        sidecar.process.await_log("listeners are up");

        let client = Client::new(Settings { servers: vec![consul.url.parse().unwrap()], ..Settings::default() });
        let mut renewal = JoinSet::new();
        let identity = moorline_identity::follow(&client.unwrap(), "peer", LeafSource::Http, &mut renewal).await;
        Self { sidecar, app, upstream, identity: identity.unwrap(), _renewal: renewal, limit }
    }

    /// The healthy connections stall too, until their ends read.
    async fn assert_serves_both_ways(&mut self) -> [Ends; 2] {
        let mut healthy = [self.healthy(Direction::Inbound).await, self.healthy(Direction::Outbound).await];
        for ends in &mut healthy {
            exchange(ends, PAYLOAD).await.unwrap();
        }
        self.report();
        healthy
    }

    /// A small request passes at once. A large one may be reset until the sidecar has caught up with the flood.
    async fn assert_serves_during_a_flood(&mut self, direction: Direction) {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let mut ends = self.healthy(direction).await;
            exchange(&mut ends, SMALL_REQUEST).await.unwrap();
            let Err(error) = exchange(&mut ends, PAYLOAD).await else { return };
            assert!(Instant::now() < deadline, "a large request still fails: {error}");
        }
    }

    fn report(&self) {
        let resets = self.sidecar.process.log().matches("as memory is short").count();
        println!("the sidecar's cgroup peaks at {} MiB, and it has reset {resets} connections", self.limit.peak());
    }

    async fn healthy(&mut self, direction: Direction) -> Ends {
        assert_eq!(self.sidecar.process.exit_code(), None, "the kernel has killed the sidecar");
        match direction {
            Direction::Inbound => self.inbound(Ipv4Addr::new(127, 2, 1, 1)).await,
            Direction::Outbound => self.outbound().await,
        }
    }

    async fn dial(&self, from: Ipv4Addr) -> std::io::Result<impl Stream + use<>> {
        let connector = TlsConnector::from(self.identity.borrow().client().unwrap());
        let stream = socket(from).connect(on_loopback(self.sidecar.port)).await?;
        connector.connect(Ipv4Addr::LOCALHOST.into(), stream).await
    }

    async fn inbound(&self, from: Ipv4Addr) -> Ends {
        let caller = self.dial(from).await.unwrap();
        [Box::new(caller), Box::new(accept(&self.app).await)]
    }

    async fn outbound(&self) -> Ends {
        let acceptor = TlsAcceptor::from(self.identity.borrow().server().unwrap());
        let app = socket(Ipv4Addr::LOCALHOST).connect(on_loopback(self.sidecar.local_port)).await.unwrap();
        [Box::new(app), Box::new(acceptor.accept(accept(&self.upstream).await).await.unwrap())]
    }
}

async fn accept(listener: &TcpListener) -> TcpStream {
    timeout(Duration::from_secs(60), listener.accept()).await.expect("the sidecar connects").unwrap().0
}

async fn write_both_ways(ends: &mut Ends, size: usize) -> std::io::Result<()> {
    for end in ends {
        let write = async { end.write_all(&vec![7; size]).await.and(end.flush().await) };
        timeout(Duration::from_secs(60), write).await.expect("the kernel takes it")?;
    }
    Ok(())
}

/// Each address holds no more than its fair share.
fn caller(number: usize) -> Ipv4Addr {
    Ipv4Addr::new(127, 2, 0, 1 + (number / FAIR_SHARE) as u8)
}

fn allow_many_sockets() {
    assert!(moorline_process::raise_descriptor_limit() > 4 * LIMIT as u64 + 100, "raise the hard limit of ulimit -n");
}

async fn exchange(ends: &mut Ends, size: usize) -> std::io::Result<()> {
    write_both_ways(ends, size).await?;
    for end in ends {
        let mut received = vec![0; size];
        timeout(Duration::from_secs(60), end.read_exact(&mut received)).await.expect("it arrives")?;
        assert!(received == vec![7; size]);
    }
    Ok(())
}

#[tokio::test]
#[ignore = "needs the lab: make test"]
async fn at_its_limit_a_sidecar_resets_one_more_caller_and_outlives_a_stall_of_all_the_others() {
    allow_many_sockets();
    let consul = Consul::start();
    let mut scene = Scene::new(&consul).await;

    let mut connections = Vec::new();
    for number in 0..LIMIT - 1 {
        connections.push(scene.inbound(caller(number)).await);
        connections.push(scene.outbound().await);
    }
    let last = scene.assert_serves_both_ways().await;
    let mut one_too_many = scene.dial(Ipv4Addr::new(127, 2, 1, 2)).await.unwrap();
    assert_eq!(one_too_many.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
    drop(last);

    for ends in &mut connections {
        // The sidecar may have to reset it.
        let _ = write_both_ways(ends, PAYLOAD).await;
    }
    scene.assert_serves_during_a_flood(Direction::Inbound).await;
    scene.assert_serves_during_a_flood(Direction::Outbound).await;
    scene.report();
}

#[tokio::test]
#[ignore = "needs the lab: make test"]
async fn callers_that_do_not_read_their_replies_cost_an_idle_connection_nothing() {
    allow_many_sockets();
    let consul = Consul::start();
    let mut scene = Scene::new(&consul).await;
    let mut idle = scene.assert_serves_both_ways().await;

    let mut deaf_callers = Vec::new();
    let mut replies = JoinSet::new();
    for number in 0..2500 {
        let [deaf_caller, mut app] = scene.inbound(caller(number)).await;
        deaf_callers.push(deaf_caller);
        replies.spawn(async move { tokio::io::copy(&mut tokio::io::repeat(7), &mut app).await });
    }

    scene.assert_serves_both_ways().await;
    for ends in &mut idle {
        exchange(ends, PAYLOAD).await.unwrap();
    }
}
