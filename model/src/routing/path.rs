//! Normalises a request before an intention is matched, so that the app reads the very path that was allowed.

use http::{HeaderName, Uri, request::Parts};
use percent_encoding::percent_decode_str;
use serde::Deserialize;

/// The `mesh` entry's `HTTP.Incoming.RequestNormalization`. Its `InsecureDisablePathNormalization` is not obeyed,
/// because a deny must hold.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default)]
pub struct Normalization {
    #[serde(rename = "MergeSlashes", alias = "mergeSlashes")]
    merges_slashes: bool,
    #[serde(rename = "PathWithEscapedSlashesAction", alias = "pathWithEscapedSlashesAction")]
    escaped_slashes: EscapedSlashes,
    #[serde(rename = "HeadersWithUnderscoresAction", alias = "headersWithUnderscoresAction")]
    underscores: Underscores,
}

/// An action of a newer Consul counts as the strictest.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum EscapedSlashes {
    #[default]
    #[serde(alias = "", alias = "IMPLEMENTATION_SPECIFIC_DEFAULT")]
    KeepUnchanged,
    UnescapeAndRedirect,
    UnescapeAndForward,
    #[serde(other)]
    RejectRequest,
}

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
enum Underscores {
    #[default]
    #[serde(alias = "")]
    Allow,
    DropHeader,
    #[serde(other)]
    RejectRequest,
}

/// Why a request does not go on to the app.
#[derive(Debug, PartialEq)]
pub enum Rejection {
    BadRequest(&'static str),
    RedirectTo(Uri),
}

impl Normalization {
    /// Whether the `mesh` entry asks for more than the default, which then holds also where no permission does.
    pub fn is_set(&self) -> bool {
        *self != Self::default()
    }

    pub fn apply(&self, request: &mut Parts) -> Result<(), Rejection> {
        self.apply_to_headers(request)?;
        let path = request.uri.path();
        // `OPTIONS *` and a CONNECT have no path.
        if path == "*" || path.is_empty() {
            return Ok(());
        }
        if !path.starts_with('/') {
            return Err(Rejection::BadRequest("its path does not start with a slash"));
        }

        let keeps_slashes = self.escaped_slashes == EscapedSlashes::KeepUnchanged;
        let kept = decode(path, is_unreserved)?;
        let unescaped = if keeps_slashes { kept.clone() } else { decode(&kept, is_slash)? };
        let had_escaped_slash = unescaped != kept;
        if had_escaped_slash && self.escaped_slashes == EscapedSlashes::RejectRequest {
            return Err(Rejection::BadRequest("its path has an escaped slash, which the mesh entry forbids"));
        }

        let is_redirected = had_escaped_slash && self.escaped_slashes == EscapedSlashes::UnescapeAndRedirect;
        // A browser would take a location that starts with two slashes for another host.
        let normal = resolve_segments(&unescaped, self.merges_slashes || is_redirected);
        if normal != path {
            request.uri = replace(&request.uri, &normal).ok_or(Rejection::BadRequest("its path is not valid"))?;
        }
        if is_redirected { Err(Rejection::RedirectTo(request.uri.clone())) } else { Ok(()) }
    }

    fn apply_to_headers(&self, request: &mut Parts) -> Result<(), Rejection> {
        if self.underscores == Underscores::Allow {
            return Ok(());
        }
        let names = request.headers.keys();
        let with_underscore: Vec<HeaderName> = names.filter(|name| name.as_str().contains('_')).cloned().collect();
        if self.underscores == Underscores::RejectRequest && !with_underscore.is_empty() {
            return Err(Rejection::BadRequest("a header's name has an underscore, which the mesh entry forbids"));
        }
        for name in with_underscore {
            request.headers.remove(name);
        }
        Ok(())
    }
}

/// A normalised path as the most lenient apps read it: wholly decoded, without `;parameters`, and with slashes merged.
/// This gives `None` if that brings out a `..`, as apps differ in where that leads.
pub(super) fn lenient_reading(path: &str) -> Option<String> {
    let decoded = percent_decode_str(path).decode_utf8_lossy();
    let mut segments = Vec::new();
    for segment in decoded.split(['/', '\\']) {
        segments.push(segment.split(';').next().unwrap_or_default());
    }
    if segments.contains(&"..") { None } else { Some(resolve_segments(&segments.join("/"), true)) }
}

/// `uri` with another path, or `None` if that is not a valid one.
pub(super) fn replace(uri: &Uri, path: &str) -> Option<Uri> {
    let mut parts = uri.clone().into_parts();
    let path_and_query = match uri.query() {
        Some(query) => format!("{path}?{query}"),
        None => path.to_owned(),
    };
    parts.path_and_query = Some(path_and_query.parse().ok()?);
    Uri::from_parts(parts).ok()
}

fn is_unreserved(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_' | b'~')
}

fn is_slash(byte: u8) -> bool {
    matches!(byte, b'/' | b'\\')
}

/// Decodes the escapes of those bytes that `is_wanted`, and leaves the others as they are.
fn decode(path: &str, is_wanted: fn(u8) -> bool) -> Result<String, Rejection> {
    let mut pieces = path.split('%');
    let mut decoded = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let digits = piece.get(..2).filter(|digits| digits.bytes().all(|digit| digit.is_ascii_hexdigit()));
        match digits.and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(0) => return Err(Rejection::BadRequest("its path has an escaped zero byte")),
            Some(byte) if is_wanted(byte) => {
                decoded.push(byte.into());
                decoded.push_str(&piece[2..]);
            }
            Some(_) => {
                decoded.push('%');
                decoded.push_str(piece);
            }
            // Left alone, the first sign of `%%32%65` would form a new escape with what is decoded after it.
            None => {
                decoded.push_str("%25");
                decoded.push_str(piece);
            }
        }
    }
    Ok(decoded)
}

/// Resolves `.` and `..`, and takes a backslash for a slash.
fn resolve_segments(path: &str, merges_slashes: bool) -> String {
    let mut kept = Vec::new();
    let mut ends_with_slash = false;
    for segment in path.split(['/', '\\']).skip(1) {
        ends_with_slash = true;
        match segment {
            "." => {}
            "" if merges_slashes => {}
            ".." => {
                kept.pop();
            }
            _ => {
                kept.push(segment);
                ends_with_slash = false;
            }
        }
    }
    if ends_with_slash {
        kept.push("");
    }
    format!("/{}", kept.join("/"))
}
