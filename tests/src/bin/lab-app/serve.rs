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

fn is_unready() -> bool {
    Path::new("/tmp/unready").exists()
}

pub async fn serve(port: &str, requests: &TaskTracker) -> anyhow::Result<()> {
    let (kind, address) = port.split_once(':').filter(|(kind, _)| ["tls", "grpc"].contains(kind)).unwrap_or(("", port));
    let listener =
        TcpListener::bind(if address.contains(':') { address.into() } else { format!("[::]:{address}") }).await?;
    let port = listener.local_addr()?.port();
    let tls = acceptor()?;
    loop {
        let (stream, _) = listener.accept().await?;
        let tls = tls.clone();
        match kind {
            "tls" => drop(requests.spawn(async move { answer(tls.accept(stream).await?, port).await })),
            "grpc" => {
                let server = http2::Builder::new(TokioExecutor::new());
                tokio::spawn(server.serve_connection(TokioIo::new(stream), service_fn(health)));
            }
            _ => drop(requests.spawn(answer(stream, port))),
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
    // Long enough that a shutdown finds requests under way.
    sleep(Duration::from_millis(20)).await;
    let lacks_its_parts = head.starts_with("GET /probe")
        && !(head.contains("/probe?deep=1 ") && head.to_lowercase().contains("x-probe: yes"));
    let status = if is_unready() || lacks_its_parts { "503 Unready" } else { "200 OK" };
    let body = format!("hello from {} port {port}\n", std::env::var("HOSTNAME").unwrap_or_default());
    let response = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    stream.write_all(response.as_bytes()).await?;
    Ok(stream.shutdown().await?)
}

/// Only the service `deep` is ever `SERVING`.
async fn health(
    request: Request<Incoming>,
) -> anyhow::Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>> {
    let is_known = request.into_body().collect().await?.to_bytes().ends_with(b"\x0a\x04deep");
    let message = Bytes::from(vec![0, 0, 0, 0, 2, 0x08, if is_known && !is_unready() { 1 } else { 2 }]);
    let trailers = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), HeaderValue::from(0))]);
    let body = Full::new(message).with_trailers(async { Some(Ok(trailers)) });
    Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
}
