//! Makes an HTTP request of the pod's own app, as the kubelet would.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
};

use anyhow::{Context, bail};
use bytes::Bytes;
use fluent_uri::UriRef;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use moorline_model::contract::probe::{Header, HttpGet};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use super::location::{Target, parse_url};
use crate::net::connections;

/// The kubelet gives up when this many requests in a row have been redirected.
const MAX_REQUESTS: usize = 10;
/// The kubelet reads this much of a body, and waits for it.
pub const KUBELETS_BODY_LIMIT: usize = 10 << 10;

pub struct AppRequest<'a> {
    /// The pod's address, with the app's port.
    pub address: SocketAddr,
    pub get: &'a HttpGet,
    pub user_agent: &'static str,
    /// The answer's body is read until it is longer than this.
    pub body_limit: usize,
}

/// The context of an error that came after the response's head.
#[derive(Debug)]
pub struct BrokenBody;

impl std::fmt::Display for BrokenBody {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("the app's answer broke off")
    }
}

/// Tries the pod's address, as the kubelet would, and then loopback, for an app that listens only for its sidecar.
pub async fn connect(address: SocketAddr) -> anyhow::Result<TcpStream> {
    connections::connect_to_app(
        &[address, (Ipv4Addr::LOCALHOST, address.port()).into()],
        connections::HANDSHAKE_TIMEOUT,
    )
    .await
}

/// Whether the app has answered a TLS handshake with something else, such as plain HTTP.
pub fn is_no_tls(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    cause.is_some_and(|cause| matches!(cause.downcast_ref(), Some(rustls::Error::InvalidMessage(_))))
}

impl AppRequest<'_> {
    /// Follows redirects within the pod. One that leads elsewhere is the answer.
    pub async fn send(&self) -> anyhow::Result<Response<Vec<u8>>> {
        let mut target = Target::first(self.get, self.address.port());
        let mut headers = self.headers()?;
        for _ in 0..MAX_REQUESTS {
            let response = self.send_to(&target, headers.clone()).await?;
            let Some(location) = location(&response)? else { return Ok(response) };
            let Some(next) = target.follow(self.address.ip(), &location)? else { return Ok(response) };
            // A Host header of the user's lasts only through redirects that name no host.
            if location.has_scheme() {
                headers.remove(header::HOST);
            }
            target = next;
        }
        bail!("stopped after {MAX_REQUESTS} redirects")
    }

    fn headers(&self) -> anyhow::Result<HeaderMap> {
        let mut headers = HeaderMap::new();
        for Header { name, value } in &self.get.headers {
            headers.append(HeaderName::try_from(name)?, HeaderValue::try_from(value)?);
        }
        // The user can remove either default by setting it to nothing.
        for (name, default) in [(header::USER_AGENT, self.user_agent), (header::ACCEPT, "*/*")] {
            if headers.entry(&name).or_insert(HeaderValue::from_static(default)).is_empty() {
                headers.remove(name);
            }
        }
        headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        Ok(headers)
    }

    async fn send_to(&self, target: &Target, mut headers: HeaderMap) -> anyhow::Result<Response<Vec<u8>>> {
        let address = SocketAddr::new(self.address.ip(), target.port);
        headers.entry(header::HOST).or_insert(address.to_string().try_into()?);
        let mut request = Request::get(&target.path).body(Empty::new())?;
        *request.headers_mut() = headers;

        let stream = connect(address).await?;
        if !target.tls {
            return self.exchange(stream, request).await;
        }
        let connector = tokio_rustls::TlsConnector::from(moorline_identity::unchecked_client()?);
        self.exchange(connector.connect(address.ip().into(), stream).await?, request).await
    }

    async fn exchange<S>(&self, stream: S, request: Request<Empty<Bytes>>) -> anyhow::Result<Response<Vec<u8>>>
    where
        S: AsyncRead + AsyncWrite + Send + Unpin + 'static,
    {
        // Some small servers know their headers only in the spelling that Go sends.
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await?;
        let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
        let (head, body) = sender.send_request(request).await?.into_parts();
        let has_stated_end =
            head.headers.contains_key(header::CONTENT_LENGTH) || head.headers.contains_key(header::TRANSFER_ENCODING);
        Ok(Response::from_parts(head, self.read_body(body, has_stated_end).await?))
    }

    async fn read_body(&self, mut body: Incoming, has_stated_end: bool) -> anyhow::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        while bytes.len() <= self.body_limit {
            match body.frame().await {
                Some(Ok(frame)) => bytes.extend(frame.into_data().unwrap_or_default()),
                Some(Err(error)) if has_stated_end => return Err(error).context(BrokenBody),
                // Such a body ends with its connection, and many servers close that without TLS's close_notify.
                Some(Err(_)) | None => break,
            }
        }
        Ok(bytes)
    }
}

/// Where the response redirects to, if it is a redirect that Go follows.
fn location(response: &Response<Vec<u8>>) -> anyhow::Result<Option<UriRef<String>>> {
    let is_followed = matches!(
        response.status(),
        StatusCode::MOVED_PERMANENTLY
            | StatusCode::FOUND
            | StatusCode::SEE_OTHER
            | StatusCode::TEMPORARY_REDIRECT
            | StatusCode::PERMANENT_REDIRECT
    );
    match response.headers().get(header::LOCATION) {
        Some(location) if is_followed && !location.is_empty() => Ok(Some(parse_url(location.as_bytes())?)),
        _ => Ok(None),
    }
}
