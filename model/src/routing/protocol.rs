//! The protocol that Consul has for a service, and the one that a connection really speaks.

use http::Uri;
use percent_encoding::{AsciiSet, percent_encode};

/// Every HTTP/2 connection without TLS opens with these bytes.
const HTTP_2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// No method that is in use is half this long.
const MAX_METHOD: usize = 40;
/// A first line that is still open after this many bytes is taken for a long URL.
const LONG_LINE: usize = 8 << 10;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Protocol {
    #[default]
    Tcp,
    Http,
    Http2,
    Grpc,
}

impl Protocol {
    /// Gives `None` for a setting that is empty. Consul takes every name that it does not know for `tcp`.
    pub fn parse(text: &str) -> Option<Self> {
        match text.to_ascii_lowercase().as_str() {
            "" => None,
            "http" => Some(Self::Http),
            "http2" => Some(Self::Http2),
            "grpc" => Some(Self::Grpc),
            _ => Some(Self::Tcp),
        }
    }

    pub fn is_http_2(self) -> bool {
        matches!(self, Self::Http2 | Self::Grpc)
    }
}

/// The values of the annotation `moorline.dev/protocol`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ProtocolMode {
    /// The sidecar follows Consul's protocol, and carries as TCP whatever turns out not to be HTTP.
    #[default]
    Consul,
    /// The sidecar never reads HTTP.
    Tcp,
    /// The registered port takes only HTTP, so that the app can trust `x-forwarded-client-cert` there.
    HttpOnly,
}

impl ProtocolMode {
    /// The error says what was expected.
    pub fn parse(text: &str) -> Result<Self, String> {
        let mut modes = [Self::Consul, Self::Tcp, Self::HttpOnly].into_iter();
        modes.find(|mode| mode.name() == text.trim()).ok_or_else(|| r#""consul", "tcp" or "http-only""#.into())
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Consul => "consul",
            Self::Tcp => "tcp",
            Self::HttpOnly => "http-only",
        }
    }

    /// What the pod's registered port speaks, if Consul has the protocol `in_consul` for its service.
    pub fn inbound(self, in_consul: Protocol) -> Protocol {
        match (self, in_consul) {
            (Self::Tcp, _) => Protocol::Tcp,
            (Self::HttpOnly, Protocol::Tcp) => Protocol::Http,
            _ => in_consul,
        }
    }
}

/// What the first bytes of a connection are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Http1,
    Http2,
    Other,
}

impl Opening {
    /// Gives `None` while more bytes are needed.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        if bytes.starts_with(HTTP_2_PREFACE) {
            return Some(Self::Http2);
        }
        if HTTP_2_PREFACE.starts_with(bytes) {
            return None;
        }

        // Servers skip empty lines before a request.
        let blank = bytes.iter().take_while(|byte| matches!(byte, b'\r' | b'\n')).count();
        let line = &bytes[blank..];
        let method = line.iter().take_while(|byte| byte.is_ascii_uppercase() || matches!(byte, b'-' | b'_')).count();
        let is_long = bytes.len() > LONG_LINE;
        match line.get(method) {
            _ if method > MAX_METHOD => return Some(Self::Other),
            None => return is_long.then_some(Self::Other),
            Some(b' ') if method > 0 => {}
            Some(_) => return Some(Self::Other),
        }

        let Some(end) = line.iter().position(|byte| *byte == b'\n') else {
            let has_url = line[method..].starts_with(b" /") || line[method..].starts_with(b" http");
            return is_long.then_some(if has_url { Self::Http1 } else { Self::Other });
        };
        let line = line[..end].trim_ascii_end();
        let names_http_1 = line.ends_with(b" HTTP/1.1") || line.ends_with(b" HTTP/1.0");
        Some(if names_http_1 { Self::Http1 } else { Self::Other })
    }
}

/// `bytes` with the characters escaped that clients leave in a URL although they must not, as in `?q={"a":1}`. This gives
/// `None` unless `bytes` start with a request line that cannot be read without that.
pub fn with_escaped_url(bytes: &[u8]) -> Option<Vec<u8>> {
    const NOT_IN_URLS: &AsciiSet = &AsciiSet::EMPTY.add(b'"').add(b'<').add(b'>').add(b'`');
    let (line, rest) = bytes.split_at(bytes.iter().position(|byte| *byte == b'\n')?);
    if !line.iter().any(|byte| matches!(byte, b'"' | b'<' | b'>' | b'`' | 0x80..)) {
        return None;
    }
    let url = line.split(|byte| *byte == b' ').nth(1)?;
    if Opening::of(bytes) != Some(Opening::Http1) || Uri::try_from(url).is_ok() {
        return None;
    }
    Some([percent_encode(line, NOT_IN_URLS).to_string().as_bytes(), rest].concat())
}

/// Whether a server's first bytes are the SETTINGS frame, which an HTTP/2 server may send before it is spoken to.
pub fn is_http_2_settings(bytes: &[u8]) -> bool {
    // The frame's header has three bytes of length, the type 4, no flags, and the stream 0.
    matches!(bytes, [0, _, _, 4, 0, 0, 0, 0, 0, ..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn http_is_told_from_protocols_that_look_like_it() {
        for request in ["GET / HTTP/1.1\r\n", "\r\nM-SEARCH * HTTP/1.1\r\nHost", "GET /a b HTTP/1.0\n"] {
            assert_eq!(Opening::of(request.as_bytes()), Some(Opening::Http1), "{request}");
        }
        for other in
            ["\x16\x03\x01", "GET key\r\n", "OPTIONS * RTSP/1.0\r\n", "*1\r\n", "PING\r\n", "SSH-2.0-x", "ruok"]
        {
            assert_eq!(Opening::of(other.as_bytes()), Some(Opening::Other), "{other}");
        }
        assert_eq!(Opening::of(HTTP_2_PREFACE), Some(Opening::Http2));
    }

    #[test]
    fn no_part_of_an_opening_is_judged_too_soon() {
        for opening in [HTTP_2_PREFACE, b"POST /orders HTTP/1.1\r\n"] {
            assert!((0..opening.len()).all(|length| Opening::of(&opening[..length]).is_none()));
        }
    }

    #[test]
    fn a_line_without_end_is_judged_in_time() {
        let endless = |start: &str, rest: &str| Opening::of(format!("{start}{}", rest.repeat(LONG_LINE)).as_bytes());
        assert_eq!(endless("GET /", "a"), Some(Opening::Http1));
        assert_eq!([endless("SET k", "a"), endless("A", "A"), endless("\n", "\n")], [Some(Opening::Other); 3]);
    }
}
