//! Where a probe or a hook goes, at first and after each `Location` header.

use std::net::{IpAddr, SocketAddr};

use anyhow::Context;
use fluent_uri::{Uri, UriRef};
use moorline_model::contract::probe::HttpGet;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

/// Go takes these in a URL, though the standard does not.
const NOT_IN_A_URL: &AsciiSet =
    &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'\\').add(b'^').add(b'`').add(b'{').add(b'|').add(b'}');
/// These may stand only around an IPv6 address.
const NOT_AFTER_THE_HOST: &AsciiSet = &NOT_IN_A_URL.add(b'[').add(b']');

/// Where one request goes.
pub struct Target {
    pub tls: bool,
    pub port: u16,
    /// The path, with any query.
    pub path: String,
}

pub fn parse_url(text: &[u8]) -> anyhow::Result<UriRef<String>> {
    let has_ipv6_host = text.windows(3).any(|part| part == b"//[");
    let escaped = percent_encode(text, if has_ipv6_host { NOT_IN_A_URL } else { NOT_AFTER_THE_HOST }).to_string();
    UriRef::parse(escaped).map_err(|(error, text)| anyhow::anyhow!("{text:?} is no URL: {error}"))
}

impl Target {
    pub fn first(get: &HttpGet, port: u16) -> Self {
        let without_fragment = get.path.split('#').next().unwrap_or_default();
        Self { tls: get.tls, port, path: percent_encode(without_fragment.as_bytes(), NOT_IN_A_URL).to_string() }
    }

    /// Gives `None` for a location on another host than `pod`.
    pub fn follow(&self, pod: IpAddr, location: &UriRef<String>) -> anyhow::Result<Option<Self>> {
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
