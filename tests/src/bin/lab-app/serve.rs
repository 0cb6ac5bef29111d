//! `lab-app serve`: answers HTTP, HTTPS or gRPC's health service on a port.

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::ensure;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpListener,
    time::sleep,
};
use tokio_rustls::{TlsAcceptor, rustls};
use tokio_util::task::TaskTracker;

enum Protocol {
    Http,
    Https,
    Grpc,
}

fn is_unready() -> bool {
    Path::new("/tmp/unready").exists()
}

/// `argument` is `[tls:|grpc:][HOST:]PORT`.
pub async fn serve(argument: &str, requests: &TaskTracker) -> anyhow::Result<()> {
    let (protocol, address) = match argument.split_once(':') {
        Some(("tls", address)) => (Protocol::Https, address),
        Some(("grpc", address)) => (Protocol::Grpc, address),
        _ => (Protocol::Http, argument),
    };
    let address = if address.contains(':') { address.to_owned() } else { format!("[::]:{address}") };
    let listener = TcpListener::bind(address).await?;
    let port = listener.local_addr()?.port();
    let tls = acceptor()?;

    loop {
        let (stream, _) = listener.accept().await?;
        match protocol {
            Protocol::Http => {
                requests.spawn(answer(stream, port));
            }
            Protocol::Https => {
                let tls = tls.clone();
                requests.spawn(async move { answer(tls.accept(stream).await?, port).await });
            }
            Protocol::Grpc => {
                let server = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service_fn(health)));
            }
        }
    }
}

fn acceptor() -> anyhow::Result<TlsAcceptor> {
    let made = rcgen::generate_simple_self_signed(["app".into()])?;
    let settings = rustls::ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into());
    let settings = settings.with_safe_default_protocol_versions()?.with_no_client_auth();
    Ok(Arc::new(settings.with_single_cert(vec![made.cert.into()], made.signing_key.into())?).into())
}

async fn answer(mut stream: impl AsyncRead + AsyncWrite + Unpin, port: u16) -> anyhow::Result<()> {
    let mut reader = BufReader::with_capacity(512, &mut stream);
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        ensure!(reader.read_line(&mut head).await? > 0);
    }
    // The answer takes long enough that a shutdown finds requests under way.
    sleep(Duration::from_millis(20)).await;

    // A probe of `/probe` passes only if its query and its header have come through the sidecar.
    let has_query_and_header = head.contains("/probe?deep=1 ") && head.to_lowercase().contains("x-probe: yes");
    let is_damaged_probe = head.starts_with("GET /probe") && !has_query_and_header;
    let status = if is_unready() || is_damaged_probe { "503 Unready" } else { "200 OK" };
    let body = format!("hello from {} port {port}\n", std::env::var("HOSTNAME").unwrap_or_default());
    let response = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes()).await?;
    Ok(stream.shutdown().await?)
}

/// Only the service `deep` is ever `SERVING`.
async fn health(
    request: Request<Incoming>,
) -> anyhow::Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>> {
    const SERVING: u8 = 1;
    const NOT_SERVING: u8 = 2;

    // In protobuf, this is a string of four bytes in field 1.
    let asks_for_deep = request.into_body().collect().await?.to_bytes().ends_with(b"\x0a\x04deep");
    let status = if asks_for_deep && !is_unready() { SERVING } else { NOT_SERVING };
    // This is gRPC's frame for an uncompressed message of two bytes, which is a number in field 1.
    let message = Bytes::from(vec![0, 0, 0, 0, 2, 0x08, status]);
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), HeaderValue::from(0))]);
    let body = Full::new(message).with_trailers(async { Some(Ok(trailers)) });
    Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
}
