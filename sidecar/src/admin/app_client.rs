//! Makes an HTTP request of the pod's own app, as the kubelet would.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use anyhow::{Context, bail};
use bytes::Bytes;
use fluent_uri::{Uri, UriRef};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, Empty};
use hyper::{body::Incoming, client::conn::http1};
use hyper_util::rt::TokioIo;
use moorline_model::contract::probe::{Header, HttpGet};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpStream,
};
use tokio_util::task::AbortOnDropHandle;

use crate::net::connections;

/// The kubelet gives up when this many requests in a row have been redirected.
const MAX_REQUESTS: usize = 10;
/// The kubelet reads this much of a body, and waits for it.
pub const KUBELETS_BODY_LIMIT: usize = 10 << 10;
/// Go takes these in a URL, though the standard does not.
const NOT_IN_A_URL: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
/// These may stand only around an IPv6 address.
const NOT_AFTER_THE_HOST: &AsciiSet = &NOT_IN_A_URL.add(b'[').add(b']');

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

/// Where one request goes.
struct Target {
    tls: bool,
    port: u16,
    /// The path, with any query.
    path: String,
}

/// Tries the pod's address, as the kubelet would, and then loopback, for an app that listens only for its sidecar.
pub async fn connect(address: SocketAddr) -> anyhow::Result<TcpStream> {
    connections::connect_to_app(&[address, (Ipv4Addr::LOCALHOST, address.port()).into()]).await
}

/// Whether the app has answered a TLS handshake with something else, such as plain HTTP.
pub fn is_no_tls(error: &anyhow::Error) -> bool {
    let cause = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    cause.is_some_and(|cause| matches!(cause.downcast_ref(), Some(rustls::Error::InvalidMessage(_))))
}

impl AppRequest<'_> {
    /// Follows redirects within the pod. One that leads elsewhere is the answer.
    pub async fn send(&self) -> anyhow::Result<Response<Vec<u8>>> {
        let without_fragment = self.get.path.split('#').next().unwrap_or_default();
        let path = percent_encode(without_fragment.as_bytes(), NOT_IN_A_URL).to_string();
        let mut target = Target { tls: self.get.tls, port: self.address.port(), path };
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

fn parse_url(text: &[u8]) -> anyhow::Result<UriRef<String>> {
    let has_ipv6_host = text.windows(3).any(|part| part == b"//[");
    let escaped = percent_encode(text, if has_ipv6_host { NOT_IN_A_URL } else { NOT_AFTER_THE_HOST }).to_string();
    UriRef::parse(escaped).map_err(|(error, text)| anyhow::anyhow!("{text:?} is no URL: {error}"))
}

impl Target {
    /// Gives `None` for a location on another host than `pod`.
    fn follow(&self, pod: IpAddr, location: &UriRef<String>) -> anyhow::Result<Option<Self>> {
        let scheme = if self.tls { "https" } else { "http" };
        let path = percent_encode(self.path.as_bytes(), NOT_AFTER_THE_HOST);
        let base = format!("{scheme}://{}{path}", SocketAddr::new(pod, self.port));
        let url = location.resolve_against(&Uri::parse(base.as_str())?)?;

        let Some(authority) = url.authority() else { return Ok(None) };
        if authority.host().trim_matches(['[', ']']).parse() != Ok(pod) {
            return Ok(None);
        }
        let tls = url.scheme().as_str().eq_ignore_ascii_case("https");
        let port =
            authority.port_to_u16().ok().context("a redirect has a bad port")?.unwrap_or(if tls { 443 } else { 80 });
        let mut path = if url.path().is_empty() { "/".to_owned() } else { url.path().to_string() };
        if let Some(query) = url.query() {
            path = format!("{path}?{query}");
        }
        Ok(Some(Self { tls, port, path }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn follow(pod: &str, location: &str) -> Option<String> {
        let from = Target { tls: false, port: 8080, path: "/a/health?deep=1".into() };
        let next = from.follow(pod.parse().unwrap(), &parse_url(location.as_bytes()).unwrap()).unwrap()?;
        Some(format!("{} {} {}", if next.tls { "https" } else { "http" }, next.port, next.path))
    }

    #[test]
    fn a_location_is_resolved_against_the_last_request() {
        for (location, expected) in [
            ("state", "http 8080 /a/state"),
            ("../b/./c#top", "http 8080 /b/c"),
            ("?deep=2", "http 8080 /a/health?deep=2"),
            ("/log in?ids[]=1", "http 8080 /log%20in?ids%5B%5D=1"),
            ("//10.0.0.7:9090/x", "http 9090 /x"),
            ("HTTPS://10.0.0.7", "https 443 /"),
        ] {
            assert_eq!(follow("10.0.0.7", location).as_deref(), Some(expected), "{location}");
        }
        assert_eq!(follow("fd00::7", "http://[fd00::7]:81/x").as_deref(), Some("http 81 /x"));
    }

    #[test]
    fn a_location_on_another_host_is_not_followed() {
        for location in ["http://localhost:8080/", "//10.0.0.8/", "mailto:nobody"] {
            assert_eq!(follow("10.0.0.7", location), None, "{location}");
        }
    }
}
