//! Carries out the kubelet's probes. Anyone can reach their ports, so nothing of a request is passed on, and of the
//! app's answer only its status.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
};

use anyhow::{bail, ensure};
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, StatusCode, Uri, header};
use http_body_util::{BodyExt, Empty, Full, Limited};
use hyper::client::conn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_consul::grpc;
use moorline_model::contract::probe::{Action, Header, Probe};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use super::server;
use crate::{config::Config, net::connections, tasks::BackgroundTasks};

/// The kubelet follows as many.
const MAX_REDIRECTS: usize = 10;
/// An answer of gRPC's health service is a few bytes long.
const MAX_GRPC_ANSWER: usize = 1024;
/// This is the value of `SERVING` in gRPC's health service.
const SERVING: i32 = 1;
const UNSAFE_IN_A_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

#[derive(Clone, PartialEq, prost::Message)]
struct HealthRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct HealthResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub fn start(config: &Config, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let pod = config.pod_address;
    for probe in &config.probes {
        let listener = connections::listen_publicly(config.bind_address, probe.listener)?;
        let probe = Arc::new(probe.clone());
        tasks.spawn(server::serve(listener, move |_| answer(probe.clone(), pod)));
    }
    Ok(())
}

async fn answer(probe: Arc<Probe>, pod: IpAddr) -> (StatusCode, String) {
    let address = SocketAddr::new(pod, probe.port);
    let outcome = match &probe.action {
        Action::Tcp => connect(address).await.map(|_| StatusCode::OK),
        Action::Http { tls, path, headers } => by_http(address, *tls, path, headers).await,
        Action::Grpc { service } => by_grpc(address, service).await,
    };
    let status = outcome.unwrap_or_else(|error| {
        tracing::info!(port = probe.port, error = format!("{error:#}"), "a probe failed");
        StatusCode::SERVICE_UNAVAILABLE
    });
    (status, String::new())
}

/// Tries the pod's address, as the kubelet would, and then loopback, for an app that listens only for its sidecar.
async fn connect(address: SocketAddr) -> anyhow::Result<TcpStream> {
    connections::connect_to_app(&[address, (Ipv4Addr::LOCALHOST, address.port()).into()]).await
}

fn header_map(address: SocketAddr, headers: &[Header]) -> anyhow::Result<HeaderMap> {
    let mut map = HeaderMap::new();
    for Header { name, value } in headers {
        map.append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
    }
    map.entry(header::HOST).or_insert(address.to_string().try_into()?);
    map.entry(header::USER_AGENT).or_insert(HeaderValue::from_static("kube-probe/moorline"));
    map.entry(header::ACCEPT).or_insert(HeaderValue::from_static("*/*"));
    Ok(map)
}

async fn by_http(mut address: SocketAddr, mut tls: bool, path: &str, headers: &[Header]) -> anyhow::Result<StatusCode> {
    let mut path = utf8_percent_encode(path, UNSAFE_IN_A_PATH).to_string();
    for _ in 0..MAX_REDIRECTS {
        let stream = connect(address).await?;
        let mut request = Request::get(&path).body(Empty::new())?;
        *request.headers_mut() = header_map(address, headers)?;
        let head = if tls {
            let connector = tokio_rustls::TlsConnector::from(moorline_identity::unchecked_client()?);
            get(connector.connect(address.ip().into(), stream).await?, request).await?
        } else {
            get(stream, request).await?
        };
        if !head.status.is_redirection() {
            return Ok(if head.status.is_success() { StatusCode::OK } else { head.status });
        }
        // A redirect that the kubelet would not follow counts as a success.
        let Some(next) = head.headers.get(header::LOCATION).and_then(|to| Uri::try_from(to.as_bytes()).ok()) else {
            return Ok(StatusCode::OK);
        };
        if let Some(host) = next.host() {
            if host.trim_matches(['[', ']']).parse() != Ok(address.ip()) {
                return Ok(StatusCode::OK);
            }
            tls = next.scheme_str() == Some("https");
            address.set_port(next.port_u16().unwrap_or(if tls { 443 } else { 80 }));
        }
        path = next.path_and_query().map_or("/", |path| path.as_str()).into();
    }
    bail!("more than {MAX_REDIRECTS} redirects")
}

async fn get<S>(stream: S, request: Request<Empty<Bytes>>) -> anyhow::Result<http::response::Parts>
where
    S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
{
    let (mut sender, connection) = conn::http1::handshake(TokioIo::new(stream)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    Ok(sender.send_request(request).await?.into_parts().0)
}

async fn by_grpc(address: SocketAddr, service: &str) -> anyhow::Result<StatusCode> {
    let (mut sender, connection) =
        conn::http2::handshake(TokioExecutor::new(), TokioIo::new(connect(address).await?)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers")
        .body(Full::new(grpc::frame(&HealthRequest { service: service.into() })))?;
    let response = sender.send_request(request).await?;
    let body =
        Limited::new(response.into_body(), MAX_GRPC_ANSWER).collect().await.map_err(anyhow::Error::from_boxed)?;
    let grpc_status = body.trailers().and_then(|trailers| trailers.get("grpc-status"));
    ensure!(grpc_status.is_some_and(|status| status == "0"), "the app is not serving");
    let health: HealthResponse = grpc::unframe(&body.to_bytes())?;
    ensure!(health.status == SERVING, "the app is not serving");
    Ok(StatusCode::OK)
}
