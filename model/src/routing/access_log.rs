//! The `AccessLogs` of the `proxy-defaults`: where each request or connection is logged, and in which of Envoy's formats.

use std::{
    net::IpAddr,
    time::{Duration, SystemTime},
};

use http::{HeaderMap, StatusCode, Version, request::Parts};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::http_match::Field;

/// Those of the fields of Consul's default format that the sidecar can fill.
const DEFAULT_FIELDS: [(&str, &str); 16] = [
    ("start_time", "%START_TIME%"),
    ("method", "%REQ(:METHOD)%"),
    ("path", "%REQ(X-ENVOY-ORIGINAL-PATH?:PATH)%"),
    ("protocol", "%PROTOCOL%"),
    ("authority", "%REQ(:AUTHORITY)%"),
    ("response_code", "%RESPONSE_CODE%"),
    ("response_code_details", "%RESPONSE_CODE_DETAILS%"),
    ("bytes_received", "%BYTES_RECEIVED%"),
    ("bytes_sent", "%BYTES_SENT%"),
    ("duration", "%DURATION%"),
    ("x_forwarded_for", "%REQ(X-FORWARDED-FOR)%"),
    ("user_agent", "%REQ(USER-AGENT)%"),
    ("request_id", "%REQ(X-REQUEST-ID)%"),
    ("upstream_host", "%UPSTREAM_HOST%"),
    ("upstream_cluster", "%UPSTREAM_CLUSTER%"),
    ("downstream_remote_address", "%DOWNSTREAM_REMOTE_ADDRESS%"),
];

/// The aliases are the names in consul-k8s's resource.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct AccessLogSettings {
    #[serde(rename = "Enabled", alias = "enabled")]
    is_enabled: bool,
    #[serde(rename = "Type", alias = "type")]
    kind: String,
    #[serde(rename = "Path", alias = "path")]
    path: String,
    #[serde(rename = "JSONFormat", alias = "jsonFormat")]
    json_format: String,
    #[serde(rename = "TextFormat", alias = "textFormat")]
    text_format: String,
}

#[derive(Debug, PartialEq)]
pub struct AccessLog {
    pub sink: Sink,
    format: Format,
    /// The format's operators that only Envoy knows. They are logged as absent.
    pub unknown_operators: Vec<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sink {
    Stdout,
    Stderr,
    File(String),
}

#[derive(Debug, PartialEq)]
enum Format {
    Text(Vec<Piece>),
    Object(Vec<(String, Format)>),
    Constant(Value),
}

#[derive(Debug, PartialEq)]
enum Piece {
    Literal(String),
    Operator { operator: Operator, max_length: Option<usize> },
}

#[derive(Debug, PartialEq)]
enum Operator {
    StartTime,
    Duration,
    Protocol,
    ResponseCode,
    ResponseCodeDetails,
    GrpcStatus,
    BytesReceived,
    BytesSent,
    UpstreamHost,
    UpstreamCluster,
    DownstreamAddress,
    DownstreamUri,
    /// The first of these headers that is there.
    Request(Vec<Field>),
    Response(Vec<String>),
    Unknown,
}

/// What is known of a request, or of a connection that is carried as TCP, at its end.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub start: SystemTime,
    pub duration: Duration,
    pub request: Option<&'a Parts>,
    pub response: Option<(StatusCode, &'a HeaderMap)>,
    pub grpc_status: Option<u8>,
    /// The reason for which the sidecar has answered itself, if it has.
    pub refusal: Option<&'a str>,
    /// Of a request, these count the bodies alone.
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub upstream_host: &'a str,
    pub upstream_cluster: &'a str,
    pub downstream_address: IpAddr,
    /// The identity of a caller in the mesh.
    pub downstream_uri: &'a str,
}

impl Entry<'_> {
    /// A connection that has ended just as it began, and of which only its caller's address is known.
    pub fn of_connection(downstream_address: IpAddr, start: SystemTime) -> Self {
        Self {
            start,
            duration: Duration::ZERO,
            request: None,
            response: None,
            grpc_status: None,
            refusal: None,
            bytes_received: 0,
            bytes_sent: 0,
            upstream_host: "",
            upstream_cluster: "",
            downstream_address,
            downstream_uri: "",
        }
    }
}

impl AccessLog {
    /// Gives `None` if the log is off.
    pub fn of(settings: AccessLogSettings) -> Option<Self> {
        if !settings.is_enabled {
            return None;
        }
        let written = match serde_json::from_str(&settings.json_format) {
            Ok(Value::Object(fields)) => Value::Object(fields),
            _ if !settings.text_format.is_empty() => settings.text_format.trim_end_matches('\n').into(),
            _ => DEFAULT_FIELDS.into_iter().collect(),
        };
        let sink = match settings.kind.as_str() {
            "file" => Sink::File(settings.path),
            "stderr" => Sink::Stderr,
            _ => Sink::Stdout,
        };
        let mut unknown_operators = Vec::new();
        Some(Self { sink, format: Format::parse(written, &mut unknown_operators), unknown_operators })
    }

    pub fn line(&self, entry: &Entry<'_>) -> String {
        match &self.format {
            Format::Text(pieces) => format!("{}\n", as_text(pieces, entry)),
            format => format!("{}\n", format.as_json(entry)),
        }
    }
}

impl Format {
    fn parse(written: Value, unknown: &mut Vec<String>) -> Self {
        match written {
            Value::String(text) => Self::Text(parse_pieces(&text, unknown)),
            Value::Object(fields) => {
                Self::Object(fields.into_iter().map(|(name, field)| (name, Self::parse(field, unknown))).collect())
            }
            constant => Self::Constant(constant),
        }
    }

    /// A field that is one operator keeps that one's type.
    fn as_json(&self, entry: &Entry<'_>) -> Value {
        match self {
            Self::Text(pieces) if pieces.len() == 1 => pieces[0].value(entry),
            Self::Text(pieces) => as_text(pieces, entry).into(),
            Self::Object(fields) => {
                fields.iter().map(|(name, field)| (name.clone(), field.as_json(entry))).collect::<Map<_, _>>().into()
            }
            Self::Constant(value) => value.clone(),
        }
    }
}

/// An operator is written `%NAME%`, `%NAME(argument)%` or `%NAME(argument):length%`. Two percent signs stand for one.
fn parse_pieces(mut text: &str, unknown: &mut Vec<String>) -> Vec<Piece> {
    let mut pieces = Vec::new();
    while let Some((literal, rest)) = text.split_once('%') {
        // The argument of START_TIME has percent signs of its own.
        let has_argument =
            rest.trim_start_matches(|letter: char| letter.is_ascii_uppercase() || letter == '_').starts_with('(');
        let after_argument = if has_argument { rest.find(')').unwrap_or(0) } else { 0 };
        let Some(length) = rest[after_argument..].find('%') else { break };
        let (written, rest) = rest.split_at(after_argument + length);
        if !literal.is_empty() {
            pieces.push(Piece::Literal(literal.into()));
        }
        let piece = Piece::parse(written);
        if matches!(piece, Piece::Operator { operator: Operator::Unknown, .. }) {
            unknown.push(format!("%{written}%"));
        }
        pieces.push(piece);
        text = &rest[1..];
    }
    if !text.is_empty() {
        pieces.push(Piece::Literal(text.into()));
    }
    pieces
}

fn as_text(pieces: &[Piece], entry: &Entry<'_>) -> String {
    let mut text = String::new();
    for piece in pieces {
        match piece.value(entry) {
            Value::String(part) => text += &part,
            Value::Null => text += "-",
            number => text += &number.to_string(),
        }
    }
    text
}

impl Piece {
    fn parse(written: &str) -> Self {
        if written.is_empty() {
            return Self::Literal("%".into());
        }
        let (name, rest) = written.split_once('(').unwrap_or((written, ""));
        let (argument, length) = rest.rsplit_once(')').unwrap_or_default();
        let operator = match (name, argument) {
            ("REQ", _) => Operator::Request(argument.split('?').filter_map(|name| Field::parse(name).ok()).collect()),
            ("RESP", _) => Operator::Response(argument.split('?').map(String::from).collect()),
            ("START_TIME", "") => Operator::StartTime,
            ("DURATION", "") => Operator::Duration,
            ("PROTOCOL", "") => Operator::Protocol,
            ("RESPONSE_CODE", "") => Operator::ResponseCode,
            ("RESPONSE_CODE_DETAILS", "") => Operator::ResponseCodeDetails,
            ("GRPC_STATUS_NUMBER", "") => Operator::GrpcStatus,
            ("BYTES_RECEIVED", "") => Operator::BytesReceived,
            ("BYTES_SENT", "") => Operator::BytesSent,
            ("UPSTREAM_HOST", "") => Operator::UpstreamHost,
            ("UPSTREAM_CLUSTER", "") => Operator::UpstreamCluster,
            ("DOWNSTREAM_REMOTE_ADDRESS" | "DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT", "") => Operator::DownstreamAddress,
            ("DOWNSTREAM_PEER_URI_SAN", "") => Operator::DownstreamUri,
            _ => Operator::Unknown,
        };
        Self::Operator { operator, max_length: length.strip_prefix(':').and_then(|length| length.parse().ok()) }
    }

    fn value(&self, entry: &Entry<'_>) -> Value {
        match self {
            Self::Literal(text) => text.as_str().into(),
            Self::Operator { operator, max_length } => match (operator.value(entry), max_length) {
                (Value::String(text), Some(length)) => text.chars().take(*length).collect::<String>().into(),
                (value, _) => value,
            },
        }
    }
}

impl Operator {
    fn value(&self, entry: &Entry<'_>) -> Value {
        let unless_empty = |text: &str| if text.is_empty() { Value::Null } else { text.into() };
        let lossy = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        match self {
            Self::StartTime => jiff::Timestamp::try_from(entry.start).ok().map(|time| format!("{time:.3}")).into(),
            Self::Duration => (entry.duration.as_millis() as u64).into(),
            Self::Protocol => match entry.request.map(|request| request.version) {
                Some(Version::HTTP_2) => "HTTP/2".into(),
                version => version.map(|version| format!("{version:?}")).into(),
            },
            Self::ResponseCode => entry.response.map_or(0, |(status, _)| status.as_u16()).into(),
            Self::ResponseCodeDetails => entry.refusal.or(entry.response.map(|_| "via_upstream")).into(),
            Self::GrpcStatus => entry.grpc_status.into(),
            Self::BytesReceived => entry.bytes_received.into(),
            Self::BytesSent => entry.bytes_sent.into(),
            Self::UpstreamHost => unless_empty(entry.upstream_host),
            Self::UpstreamCluster => unless_empty(entry.upstream_cluster),
            Self::DownstreamAddress => entry.downstream_address.to_string().into(),
            Self::DownstreamUri => unless_empty(entry.downstream_uri),
            Self::Request(fields) => fields.iter().find_map(|field| Some(lossy(&field.value(entry.request?)?))).into(),
            Self::Response(names) => {
                names.iter().find_map(|name| Some(lossy(entry.response?.1.get(name)?.as_bytes()))).into()
            }
            Self::Unknown => Value::Null,
        }
    }
}
