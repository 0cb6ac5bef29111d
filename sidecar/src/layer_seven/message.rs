//! What changes in a request or a response as it passes from one connection to the next.

use http::{
    HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, Version,
    header::{CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, HOST, TE, TRANSFER_ENCODING, UPGRADE},
    request::Parts,
    uri::{Authority, Scheme},
};

use super::refusal::{Reason, Refusal};

pub const CLIENT_CERTIFICATE: &str = "x-forwarded-client-cert";
const HTTP_2_SETTINGS: HeaderName = HeaderName::from_static("http2-settings");
/// hyper frames each hop by `Transfer-Encoding`, so that one stays. It may also name a compression.
const HOP_BY_HOP: [HeaderName; 4] =
    [CONNECTION, UPGRADE, HeaderName::from_static("keep-alive"), HeaderName::from_static("proxy-connection")];
/// `Connection` cannot have these removed.
const NEEDED_ON_EVERY_HOP: [HeaderName; 4] = [CONTENT_LENGTH, HOST, TE, TRANSFER_ENCODING];
/// After a switch to a protocol whose name starts like this, the connection carries further requests.
const CARRIERS_OF_REQUESTS: [&str; 3] = ["h2", "http", "tls"];
/// About this much memory goes to each header, beside its name and value.
const HEADER_OVERHEAD: usize = 64;

/// The items of a header that is a list, in lower case.
fn items(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    let mut items = Vec::new();
    for line in headers.get_all(name) {
        let line = String::from_utf8_lossy(line.as_bytes());
        items.extend(line.split(',').map(|item| item.trim().to_ascii_lowercase()));
    }
    items
}

fn remove_hop_by_hop(headers: &mut HeaderMap) {
    for item in items(headers, CONNECTION) {
        if let Ok(name) = HeaderName::try_from(item)
            && !NEEDED_ON_EVERY_HOP.contains(&name)
        {
            headers.remove(name);
        }
    }
    for name in HOP_BY_HOP {
        headers.remove(name);
    }
}

/// Leaves a caller's request with only what is meant for the app, so that rules judge what the app will see.
pub(super) fn accept_request(head: &mut Parts) -> Result<(), Refusal> {
    if head.headers.get_all(HOST).iter().count() > 1 {
        return Err(Refusal::new(Reason::BadRequest, "it has several Host headers"));
    }
    if head.method == Method::CONNECT && head.version == Version::HTTP_2 {
        return Err(Refusal::new(Reason::Unsupported, "CONNECT is carried only over HTTP/1.1"));
    }
    // `GET secret.txt` would be judged as a request for the root of a host, and served by some apps as one for a file.
    let is_bare_host = head.uri.scheme().is_none() && head.uri.authority().is_some();
    if (is_bare_host && head.method != Method::CONNECT) || (head.uri.path() == "*" && head.method != Method::OPTIONS) {
        return Err(Refusal::new(Reason::BadRequest, "its path does not start with a slash"));
    }
    if head.version != Version::HTTP_2 {
        // A URI's own host goes before the header.
        if let Some(host) = host_of(&head.uri) {
            head.headers.insert(HOST, host);
        }
    } else if head.uri.authority().is_some() {
        head.headers.remove(HOST);
    }

    let mut offer = Vec::new();
    if head.version == Version::HTTP_11 && head.headers.contains_key(UPGRADE) {
        let is_meant = items(&head.headers, CONNECTION).iter().any(|item| item == "upgrade");
        for name in [UPGRADE, HTTP_2_SETTINGS].into_iter().filter(|_| is_meant) {
            offer.extend(head.headers.get_all(&name).iter().map(|line| (name.clone(), line.clone())));
        }
    }
    let asks_to_close = items(&head.headers, CONNECTION).iter().any(|item| item == "close");
    remove_hop_by_hop(&mut head.headers);
    // An app that serves one connection at a time counts on this.
    if asks_to_close {
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
    if !offer.is_empty() {
        head.headers.extend(offer);
        let listed = if head.headers.contains_key(HTTP_2_SETTINGS) { "Upgrade, HTTP2-Settings" } else { "Upgrade" };
        head.headers.insert(CONNECTION, HeaderValue::from_static(listed));
    }

    if items(&head.headers, TE).iter().any(|item| item == "trailers") {
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    } else {
        head.headers.remove(TE);
    }
    // hyper says "100 Continue" when the body is first read, which is once the request has found its way.
    head.headers.remove(http::header::EXPECT);
    Ok(())
}

fn host_of(uri: &Uri) -> Option<HeaderValue> {
    let without_user = uri.authority()?.as_str().rsplit('@').next()?;
    HeaderValue::from_str(without_user).ok()
}

/// Whether the request asks for its connection to stop speaking HTTP/1.1.
pub fn wants_tunnel(head: &Parts) -> bool {
    head.method == Method::CONNECT || head.headers.contains_key(UPGRADE)
}

/// Whether the `Upgrade` header names a protocol such as `h2c`, in which requests would pass that no rule sees.
pub fn upgrade_carries_requests(headers: &HeaderMap) -> bool {
    items(headers, UPGRADE).iter().any(|item| CARRIERS_OF_REQUESTS.iter().any(|start| item.starts_with(start)))
}

/// An upgrade is only an offer, so the request is then served as HTTP/1.1. Java's client makes it with every request.
pub fn decline_upgrade(head: &mut Parts) {
    remove_hop_by_hop(&mut head.headers);
}

/// Some frameworks take `_` in a header's name for `-`, so those spellings go too.
pub fn remove_every_spelling(headers: &mut HeaderMap, wanted: &str) {
    let plain = |name: &str| name.to_ascii_lowercase().replace('_', "-");
    let is_alike = |name: &&HeaderName| name.as_str().len() == wanted.len() && plain(name.as_str()) == plain(wanted);
    let found: Vec<HeaderName> = headers.keys().filter(is_alike).cloned().collect();
    for name in found {
        headers.remove(name);
    }
}

pub(super) fn as_http_1(head: &Parts, has_body: bool) -> Parts {
    let mut head = head.clone();
    if head.version != Version::HTTP_2 {
        return head;
    }
    head.version = Version::HTTP_11;
    // Without this hyper would take a GET for one without a body.
    if has_body && !head.headers.contains_key(CONTENT_LENGTH) {
        head.headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    if let Some(host) = host_of(&head.uri) {
        head.headers.insert(HOST, host);
    }
    head.uri = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();

    let cookies: Vec<&[u8]> = head.headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        head.headers.insert(COOKIE, joined);
    }
    head
}

pub(super) fn as_http_2(head: &Parts) -> Parts {
    let mut head = head.clone();
    head.version = Version::HTTP_2;
    let host = head.headers.remove(HOST).and_then(|host| Authority::try_from(host.as_bytes()).ok());
    if head.uri.scheme().is_none() {
        let mut uri = head.uri.clone().into_parts();
        uri.scheme = Some(Scheme::HTTP);
        uri.authority = host.or(uri.authority).or(Some(Authority::from_static("localhost")));
        head.uri = Uri::from_parts(uri).unwrap_or(head.uri);
    }
    head
}

/// Whether, after this answer to a request with `method`, the connection no longer speaks HTTP/1.1.
pub(super) fn opens_tunnel(method: &Method, status: StatusCode) -> bool {
    status == StatusCode::SWITCHING_PROTOCOLS || (method == Method::CONNECT && status.is_success())
}

pub(super) fn accept_response(head: &mut http::response::Parts, callers_version: Version) {
    // hyper answers in the caller's own version, if that is another.
    let version = std::mem::replace(&mut head.version, Version::HTTP_11);
    if head.status == StatusCode::SWITCHING_PROTOCOLS {
        return;
    }
    let options = items(&head.headers, CONNECTION);
    let says = |option: &str| options.iter().any(|item| item == option);
    let required_upgrade = head.headers.get(UPGRADE).filter(|_| head.status == StatusCode::UPGRADE_REQUIRED).cloned();
    remove_hop_by_hop(&mut head.headers);
    head.headers.extend(required_upgrade.map(|protocol| (UPGRADE, protocol)));
    if items(&head.headers, TRANSFER_ENCODING) == ["identity"] {
        head.headers.remove(TRANSFER_ENCODING);
    }
    // A simple client of a server that always closes reads until it does.
    if says("close") || (version == Version::HTTP_10 && !says("keep-alive")) {
        // To an HTTP/1.1 response hyper would add the `keep-alive` for which an HTTP/1.0 caller has asked.
        head.version = callers_version.min(Version::HTTP_11);
        head.headers.insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

pub(super) fn is_grpc(headers: &HeaderMap) -> bool {
    let content_type = headers.get(CONTENT_TYPE).map_or(&[][..], HeaderValue::as_bytes);
    matches!(content_type.strip_prefix(b"application/grpc"), Some([] | [b'+' | b';', ..]))
}

pub fn grpc_status(headers: &HeaderMap) -> Option<u8> {
    headers.get("grpc-status")?.to_str().ok()?.parse().ok()
}

pub(super) fn size_of_head(head: &Parts) -> usize {
    let of_headers = head.headers.iter().map(|(name, value)| name.as_str().len() + value.len() + HEADER_OVERHEAD);
    of_headers.sum::<usize>() + head.uri.path_and_query().map_or(0, |target| target.as_str().len())
}
