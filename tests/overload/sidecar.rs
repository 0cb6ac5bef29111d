//! A sidecar with as many connections as it admits, of which neither end reads.

use std::{
    io::ErrorKind,
    net::{Ipv4Addr, SocketAddr},
    time::Duration,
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

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// The two ends of one connection through the sidecar.
type Ends = [Box<dyn Stream>; 2];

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
}

impl Scene {
    async fn new(consul: &Consul) -> Self {
        let app = socket(Ipv4Addr::LOCALHOST).listen(128).unwrap();
        let upstream = socket(Ipv4Addr::LOCALHOST).listen(128).unwrap();
        register_proxy(consul, "peer", upstream.local_addr().unwrap().port(), json!({}));
        let proxy = json!({"LocalServicePort": app.local_addr().unwrap().port(),
            "Upstreams": [{"DestinationName": "peer", "LocalBindPort": free_port()}]});
        let sidecar = Sidecar::start(consul, "api", proxy, |_| {});

        let client = Client::new(Settings { servers: vec![consul.url.parse().unwrap()], ..Settings::default() });
        let mut renewal = JoinSet::new();
        let identity = moorline_identity::follow(&client.unwrap(), "peer", LeafSource::Http, &mut renewal).await;
        Self { sidecar, app, upstream, identity: identity.unwrap(), _renewal: renewal }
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

async fn write_both_ways(ends: &mut Ends) {
    for end in ends {
        let write = async { end.write_all(&[7; PAYLOAD]).await.and(end.flush().await) };
        timeout(Duration::from_secs(60), write).await.expect("the kernel takes it").unwrap();
    }
}

async fn assert_both_arrive(ends: &mut Ends) {
    for end in ends {
        let mut received = vec![0; PAYLOAD];
        timeout(Duration::from_secs(60), end.read_exact(&mut received)).await.expect("it arrives").unwrap();
        assert!(received == [7; PAYLOAD]);
    }
}

#[tokio::test]
#[ignore = "needs the lab: make test"]
async fn connections_that_are_stalled_both_ways_fit_the_memory_limit_and_leave_room_for_a_healthy_caller() {
    assert!(moorline_process::raise_descriptor_limit() > 4 * LIMIT as u64 + 100, "raise the hard limit of ulimit -n");
    let consul = Consul::start();
    let scene = Scene::new(&consul).await;

    let mut stalled = Vec::new();
    for number in 0..LIMIT - 1 {
        let caller = Ipv4Addr::new(127, 2, 0, 1 + (number / FAIR_SHARE) as u8);
        for mut ends in [scene.inbound(caller).await, scene.outbound().await] {
            write_both_ways(&mut ends).await;
            stalled.push(ends);
        }
    }

    // These stall too, until their ends read.
    let mut healthy = [scene.inbound(Ipv4Addr::new(127, 2, 1, 1)).await, scene.outbound().await];
    for ends in &mut healthy {
        write_both_ways(ends).await;
        assert_both_arrive(ends).await;
    }
    let peak = scene.sidecar.process.peak_memory();
    println!("with {} stalled connections the sidecar peaks at {peak} MiB", stalled.len());
    assert!(peak < MEMORY_LIMIT);

    let mut one_too_many = scene.dial(Ipv4Addr::new(127, 2, 1, 2)).await.unwrap();
    assert_eq!(one_too_many.read(&mut [0]).await.unwrap_err().kind(), ErrorKind::ConnectionReset);
}
