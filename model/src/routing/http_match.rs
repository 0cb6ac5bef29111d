//! The conditions on a request, which a router's routes and an intention's permissions have in common.

use std::collections::BTreeMap;

use http::{
    HeaderName, HeaderValue,
    header::{COOKIE, HOST},
    request::Parts,
};
use regex_lite::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::Value;

use crate::text::{json::or_default, quoting::quoted};

/// The time of a match grows with the size of the compiled regex, so that is bounded.
const MAX_COMPILED_REGEX: usize = 64 << 10;

/// The default holds for every request.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct HttpMatch {
    path: Option<Test>,
    headers: Vec<HeaderMatch>,
    query: Vec<(String, Test)>,
    methods: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
struct HeaderMatch {
    field: Field,
    test: Test,
    is_inverted: bool,
}

/// A header, or one of HTTP/2's pseudo-headers, which a match can name too.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Field {
    Header(HeaderName),
    Authority,
    Method,
    Path,
    Scheme,
}

#[derive(Clone, Debug, PartialEq)]
enum Test {
    Present,
    Text { text: String, place: Place, ignores_case: bool },
    Regex(WholeRegex),
}

/// Where in a value a text must stand.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Whole,
    Start,
    End,
    Anywhere,
}

#[derive(Clone, Debug)]
struct WholeRegex(Regex);

impl PartialEq for WholeRegex {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_str() == other.0.as_str()
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct WrittenMatch {
    path_exact: String,
    path_prefix: String,
    path_regex: String,
    case_insensitive: bool,
    #[serde(deserialize_with = "or_default")]
    header: Vec<WrittenTest>,
    #[serde(deserialize_with = "or_default")]
    query_param: Vec<WrittenTest>,
    #[serde(deserialize_with = "or_default")]
    methods: Vec<String>,
    #[serde(flatten)]
    unknown: BTreeMap<String, Value>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct WrittenTest {
    name: String,
    present: bool,
    exact: String,
    prefix: String,
    suffix: String,
    contains: String,
    regex: String,
    invert: bool,
    ignore_case: bool,
    #[serde(flatten)]
    unknown: BTreeMap<String, Value>,
}

/// Passing over a condition of a newer Consul would make a match wider than it was meant.
fn refuse_unknown(fields: &BTreeMap<String, Value>) -> Result<(), String> {
    let is_set = |value: &Value| !value.is_null() && *value != false && *value != "";
    match fields.iter().find(|(_, value)| is_set(value)) {
        Some((name, _)) => Err(format!("the condition {} is unknown", quoted(name))),
        None => Ok(()),
    }
}

impl HttpMatch {
    /// `written` is the `HTTP` of a route's match or of a permission. The error says what cannot be checked.
    pub fn parse(written: &Value) -> Result<Self, String> {
        let written: WrittenMatch = or_default(written).map_err(|error| error.to_string())?;
        refuse_unknown(&written.unknown)?;

        let path = WrittenTest {
            exact: written.path_exact,
            prefix: written.path_prefix,
            regex: written.path_regex,
            ignore_case: written.case_insensitive,
            ..WrittenTest::default()
        };
        let mut parsed = Self { path: path.parse()?, methods: written.methods, ..Self::default() };
        for header in written.header {
            let test = header.parse()?.unwrap_or(Test::Present);
            parsed.headers.push(HeaderMatch { field: Field::parse(&header.name)?, test, is_inverted: header.invert });
        }
        for parameter in written.query_param {
            let test = parameter.parse()?.unwrap_or(Test::Present);
            parsed.query.push((parameter.name, test));
        }
        Ok(parsed)
    }

    pub fn holds(&self, request: &Parts) -> bool {
        self.holds_with_path(request, request.uri.path())
    }

    /// Judges `request` as if it had this path.
    pub(super) fn holds_with_path(&self, request: &Parts, path: &str) -> bool {
        self.has_method(|method| method == request.method.as_str())
            && self.has_target(request, path)
            && self.headers.iter().all(|header| header.holds(request))
    }

    /// Whether this holds for any way in which an app may read the request: a method or a host in another case, and a
    /// repeated header as one of its lines or as all joined.
    pub(super) fn may_hold(&self, request: &Parts, path: &str) -> bool {
        self.has_method(|method| method.eq_ignore_ascii_case(request.method.as_str()))
            && self.has_target(request, path)
            && self.headers.iter().all(|header| header.may_hold(request))
    }

    fn has_method(&self, is_the_requests: impl Fn(&str) -> bool) -> bool {
        self.methods.is_empty() || self.methods.iter().any(|method| is_the_requests(method))
    }

    fn has_target(&self, request: &Parts, path: &str) -> bool {
        let has_parameter = |(name, test): &(String, Test)| {
            query_parameter(request, name).is_some_and(|value| test.passes(value.as_bytes()))
        };
        // A CONNECT has no path, and goes where a request for the root would.
        let path = if path.starts_with('/') { path } else { "/" };
        self.path.as_ref().is_none_or(|test| test.passes(path.as_bytes())) && self.query.iter().all(has_parameter)
    }

    pub fn holds_always(&self) -> bool {
        let takes_any_path = match &self.path {
            Some(Test::Text { text, place: Place::Start, .. }) => text == "/",
            other => other.is_none(),
        };
        takes_any_path && self.headers.is_empty() && self.query.is_empty() && self.methods.is_empty()
    }

    /// How many bytes at the start of a matching path a `PrefixRewrite` replaces.
    pub(super) fn matched_length(&self) -> usize {
        match &self.path {
            Some(Test::Text { text, .. }) => text.len(),
            _ => "/".len(),
        }
    }
}

impl WrittenTest {
    fn parse(&self) -> Result<Option<Test>, String> {
        refuse_unknown(&self.unknown)?;
        let texts = [
            (&self.exact, Place::Whole),
            (&self.prefix, Place::Start),
            (&self.suffix, Place::End),
            (&self.contains, Place::Anywhere),
        ];
        if let Some((text, place)) = texts.into_iter().find(|(text, _)| !text.is_empty()) {
            return Ok(Some(Test::Text { text: text.clone(), place, ignores_case: self.ignore_case }));
        }
        if !self.regex.is_empty() {
            return Ok(Some(Test::Regex(WholeRegex::parse(&self.regex)?)));
        }
        Ok(self.present.then_some(Test::Present))
    }
}

/// The error says why the sidecar cannot use `pattern`.
pub fn check_regex(pattern: &str) -> Result<(), String> {
    WholeRegex::parse(pattern).map(drop)
}

impl WholeRegex {
    fn parse(pattern: &str) -> Result<Self, String> {
        let compile = |text: &str| {
            let compiled = RegexBuilder::new(text).size_limit(MAX_COMPILED_REGEX).build();
            compiled.map_err(|error| format!("the regex {} cannot be used: {error}", quoted(pattern)))
        };
        // A wrong pattern such as `a)|(b` would be a valid one inside the brackets.
        compile(pattern)?;
        Ok(Self(compile(&format!("^(?:{pattern})$"))?))
    }
}

impl Test {
    fn passes(&self, value: &[u8]) -> bool {
        match self {
            Self::Present => true,
            Self::Regex(WholeRegex(regex)) => regex.is_match(&String::from_utf8_lossy(value)),
            Self::Text { text, place, ignores_case } => {
                let text = text.as_bytes();
                let is_text = |part: &[u8]| if *ignores_case { part.eq_ignore_ascii_case(text) } else { part == text };
                let mut parts = value.windows(text.len());
                match place {
                    Place::Whole => is_text(value),
                    Place::Start => parts.next().is_some_and(is_text),
                    Place::End => parts.next_back().is_some_and(is_text),
                    Place::Anywhere => parts.any(is_text),
                }
            }
        }
    }
}

impl Field {
    pub(super) fn parse(name: &str) -> Result<Self, String> {
        Ok(match name.to_ascii_lowercase().as_str() {
            ":authority" | "host" => Self::Authority,
            ":method" => Self::Method,
            ":path" => Self::Path,
            ":scheme" => Self::Scheme,
            _ => Self::Header(name.parse().map_err(|_| format!("{} is no header's name", quoted(name)))?),
        })
    }

    fn lines<'a>(&self, request: &'a Parts) -> Vec<&'a [u8]> {
        let of_header = |name| request.headers.get_all(name).iter().map(HeaderValue::as_bytes).collect();
        let text = match self {
            Self::Header(name) => return of_header(name.clone()),
            Self::Authority => match request.uri.authority() {
                // A user's name may stand before the host.
                Some(authority) => authority.as_str().rsplit('@').next().unwrap_or_default(),
                None => return of_header(HOST),
            },
            Self::Method => request.method.as_str(),
            Self::Path => request.uri.path_and_query().map_or("", |target| target.as_str()),
            Self::Scheme => request.uri.scheme_str().unwrap_or("http"),
        };
        vec![text.as_bytes()]
    }

    /// Its lines with commas between them, or `None` if the request has none.
    pub(super) fn value(&self, request: &Parts) -> Option<Vec<u8>> {
        let lines = self.lines(request);
        if lines.is_empty() { None } else { Some(lines.join(&b',')) }
    }
}

impl HeaderMatch {
    /// As in Envoy, each line of a repeated header is tested on its own.
    fn holds(&self, request: &Parts) -> bool {
        let lines = self.field.lines(request);
        if lines.is_empty() {
            // An absent header passes no test of its value, not even an inverted one.
            return self.test == Test::Present && self.is_inverted;
        }
        lines.iter().any(|line| self.test.passes(line)) != self.is_inverted
    }

    fn may_hold(&self, request: &Parts) -> bool {
        let lines = self.field.lines(request);
        if lines.is_empty() {
            return self.holds(request);
        }
        let holds_for = |value: &[u8]| self.test.passes(value) != self.is_inverted;
        let joined = lines.join(&b',');
        lines.iter().any(|line| holds_for(line))
            || (lines.len() > 1 && holds_for(&joined))
            || (self.field == Field::Authority && holds_for(&joined.to_ascii_lowercase()))
    }
}

/// The value of a cookie, without its quotes.
pub(super) fn cookie<'a>(request: &'a Parts, name: &str) -> Option<&'a [u8]> {
    for line in request.headers.get_all(COOKIE) {
        for pair in line.as_bytes().split(|byte| *byte == b';') {
            if let Some([b'=', value @ ..]) = pair.trim_ascii().strip_prefix(name.as_bytes()) {
                return Some(if let [b'"', inner @ .., b'"'] = value { inner } else { value });
            }
        }
    }
    None
}

/// The first value of a parameter, as it is written.
pub(super) fn query_parameter<'a>(request: &'a Parts, name: &str) -> Option<&'a str> {
    for pair in request.uri.query()?.split('&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        if key == name {
            return Some(value);
        }
    }
    None
}
