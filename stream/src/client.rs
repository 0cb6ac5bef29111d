//! Opens a stream to a replica.

use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use futures::future::BoxFuture;
use http::uri::{PathAndQuery, Uri};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use moorline_identity::Current;
use moorline_model::{consul::spiffe::SpiffeId, contract::service_name::DISCOVERY_SERVICE};
use tokio::{net::TcpStream, sync::mpsc, time::timeout};
use tokio_rustls::{TlsConnector, client::TlsStream};
use tokio_util::task::AbortOnDropHandle;
use tonic_prost::ProstCodec;

use crate::wire::{self, Subscription, Update};

/// Linux sends a lost SYN again after a second, so this outlasts one loss.
const CONNECT_TIMEOUT: Duration = Duration::from_millis(1500);
/// When every sidecar comes back at once, a replica may take this long to get to one of them.
const OPENING_TIMEOUT: Duration = Duration::from_secs(10);
/// A stream is silent while nothing changes, so only a ping can show that its replica has frozen or vanished.
const PING_AFTER: Duration = Duration::from_secs(5);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

/// This many requests can wait for the connection.
const QUEUE: usize = 64;

/// The two directions of an open stream.
pub struct Open {
    pub requests: mpsc::Sender<Subscription>,
    pub updates: Updates,
}

/// Dropping this closes the stream's connection.
pub struct Updates {
    messages: tonic::Streaming<Update>,
    distrusted: BoxFuture<'static, ()>,
    _connection: AbortOnDropHandle<()>,
}

impl Updates {
    /// Gives `None` when the replica has ended the stream in good order, as it does when it stops.
    pub async fn next(&mut self) -> anyhow::Result<Option<Update>> {
        tokio::select! {
            message = self.messages.message() => message.map_err(|status| anyhow!("{}", status.message())),
            () = &mut self.distrusted => bail!("the replica's certificate is no longer valid"),
        }
    }
}

/// `address` is a host with a port.
pub async fn open(address: &str, identity: &Current, pod_uid: &str) -> anyhow::Result<Open> {
    let connecting = timeout(CONNECT_TIMEOUT, TcpStream::connect(address));
    let socket = connecting.await.ok().context("no answer; a NetworkPolicy may shut this port")??;
    socket.set_nodelay(true)?;
    let opening = async {
        let tls = shake_hands(socket, identity).await?;
        call(tls, identity, pod_uid).await
    };
    timeout(OPENING_TIMEOUT, opening).await.ok().context("the replica does not answer")?
}

async fn shake_hands(socket: TcpStream, identity: &Current) -> anyhow::Result<TlsStream<TcpStream>> {
    let identity = identity.borrow().clone();
    let name = socket.peer_addr()?.ip().into();
    let tls = TlsConnector::from(identity.client()?).connect(name, socket).await?;

    let server = identity.peer(tls.get_ref().1)?;
    let expected = SpiffeId { service: DISCOVERY_SERVICE.into(), ..identity.id.clone() };
    ensure!(server == expected, "the server has the wrong identity: it is {server}, not {expected}");
    Ok(tls)
}

async fn call(tls: TlsStream<TcpStream>, identity: &Current, pod_uid: &str) -> anyhow::Result<Open> {
    let chain = tls.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
    let distrusted = moorline_identity::until_distrusted(identity.clone(), chain);

    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder.timer(TokioTimer::new()).keep_alive_interval(PING_AFTER).keep_alive_timeout(PING_TIMEOUT);
    let (sender, connection) = builder.handshake(TokioIo::new(tls)).await?;
    let connection = AbortOnDropHandle::new(tokio::spawn(async move { drop(connection.await) }));

    let service = tower::service_fn(move |request| sender.clone().send_request(request));
    let origin = Uri::from_static("https://moorline");
    let mut grpc = tonic::client::Grpc::with_origin(service, origin).max_decoding_message_size(wire::MAX_UPDATE);
    let (requests, mut queued) = mpsc::channel(QUEUE);
    let mut request = tonic::Request::new(futures::stream::poll_fn(move |context| queued.poll_recv(context)));
    request.metadata_mut().insert(wire::POD_UID_HEADER, pod_uid.parse()?);
    let method = PathAndQuery::from_static(wire::METHOD);
    match grpc.streaming(request, method, ProstCodec::default()).await {
        Ok(response) => {
            let messages = response.into_inner();
            Ok(Open {
                requests,
                updates: Updates { messages, distrusted: Box::pin(distrusted), _connection: connection },
            })
        }
        Err(status) => bail!("{}", status.message()),
    }
}
