//! The `connect-service-upstreams` grammar.

use std::net::{IpAddr, Ipv4Addr};

use super::port;
use crate::{
    consul::upstream::{DestinationType, Upstream},
    contract::{keys, service_name::ServiceName},
    kubernetes::Pod,
    text::{quoting, value},
};

/// Each upstream holds blocking queries open, and Consul allows one client 200 connections.
pub const MAX_UPSTREAMS: usize = 64;
const FORMS: &str =
    "name:port, name:port:datacenter, name.svc[.datacenter.dc|.peer.peer]:port or prepared_query:name:port";

/// An upstream, with its target as the user wrote it.
#[derive(Clone, Debug, PartialEq)]
pub struct Declared {
    target: String,
    /// Whether its local port is given by a container port's name, which is then declared for it and not for the app.
    pub names_its_port: bool,
    pub upstream: Upstream,
}

impl Declared {
    /// The variables that tell the app where this upstream listens.
    pub fn variables(&self) -> Vec<(String, String)> {
        if self.upstream.destination_type == DestinationType::PreparedQuery {
            return Vec::new();
        }
        let stem = self.target.to_ascii_uppercase().replace('-', "_");
        let address = self.upstream.listen_address();
        let host = if address.ip().is_unspecified() { Ipv4Addr::LOCALHOST.into() } else { address.ip() };
        vec![
            (format!("{stem}_CONNECT_SERVICE_HOST"), host.to_string()),
            (format!("{stem}_CONNECT_SERVICE_PORT"), address.port().to_string()),
        ]
    }
}

/// Reads the whole annotation. The error names every bad item.
pub fn parse(text: &str, pod: &Pod) -> Result<Vec<Declared>, String> {
    if value::list(text).count() > MAX_UPSTREAMS {
        return Err(format!("at most {MAX_UPSTREAMS} upstreams"));
    }
    let mut declared: Vec<Declared> = Vec::new();
    let mut problems = Vec::new();
    for item in value::list(text) {
        let taken = |new: &Declared| declared.iter().any(|old| collide(&old.upstream, &new.upstream));
        match parse_item(item, pod) {
            Ok(new) if taken(&new) => problems.push(format!("a local port of its own in {}", quoting::quoted(item))),
            Ok(new) => declared.push(new),
            Err(Problem { what, expected }) => {
                problems.push(format!("{expected} in {} ({what})", quoting::quoted(item)));
            }
        }
    }
    if problems.is_empty() { Ok(declared) } else { Err(problems.join(", and ")) }
}

/// The upstreams that a pod lists. A pod whose annotation is bad has none.
pub fn of(pod: &Pod) -> Vec<Declared> {
    let text = pod.metadata.annotation(keys::UPSTREAMS).unwrap_or_default();
    parse(text, pod).unwrap_or_default()
}

fn collide(left: &Upstream, right: &Upstream) -> bool {
    let left = left.listen_address();
    let right = right.listen_address();
    let share_an_address = left.ip() == right.ip() || left.ip().is_unspecified() || right.ip().is_unspecified();
    left.port() == right.port() && share_an_address
}

struct Problem {
    /// The phrase that consul-k8s's users search for.
    what: &'static str,
    expected: String,
}

fn malformed(expected: impl Into<String>) -> Problem {
    Problem { what: "upstream structured incorrectly", expected: expected.into() }
}

fn parse_item(item: &str, pod: &Pod) -> Result<Declared, Problem> {
    let mut parts = item.splitn(3, ':').map(str::trim);
    let (Some(target), Some(second)) = (parts.next(), parts.next()) else { return Err(malformed(FORMS)) };
    let extra = parts.next().unwrap_or_default();
    let mut upstream = Upstream::default();
    let (name, port) = if target == "prepared_query" {
        upstream.destination_type = DestinationType::PreparedQuery;
        (second, extra)
    } else {
        (parse_target(target, &mut upstream)?, second)
    };
    upstream.destination_name = ServiceName::parse(name).map_err(malformed)?.to_string();
    upstream.local_bind_port = port::parse(port, pod).map_err(|expected| {
        let hint = if port.contains(char::is_whitespace) { "a comma between upstreams, and " } else { "" };
        Problem { what: "invalid upstream local bind port", expected: format!("{hint}{expected}") }
    })?;
    if upstream.destination_type == DestinationType::Service {
        let is_labelled = name != target;
        parse_extra(extra, is_labelled, &mut upstream)?;
    }
    Ok(Declared { target: target.into(), names_its_port: pod.port_named(port).is_some(), upstream })
}

/// Reads a bare name, or consul-k8s's labelled form, such as `db.svc.west.dc`. Gives the service's name.
fn parse_target<'a>(target: &'a str, upstream: &mut Upstream) -> Result<&'a str, Problem> {
    match target.split('.').collect::<Vec<_>>()[..] {
        [name, "svc"] => Ok(name),
        [name, "svc", datacenter, "dc"] => {
            set_datacenter(datacenter, upstream)?;
            Ok(name)
        }
        [name, "svc", peer, "peer"] => {
            upstream.destination_peer = word(peer, "a peer's name")?;
            Ok(name)
        }
        [_, "svc", ..] => Err(malformed(format!("{FORMS}, without Consul Enterprise's namespaces and partitions"))),
        _ => Ok(target),
    }
}

/// Reads what follows the local port: a bare word, options in the form of a URL's query, or both with a `?` between.
/// The word is a port's name after a labelled target, and a datacenter after any other.
fn parse_extra(extra: &str, is_labelled: bool, upstream: &mut Upstream) -> Result<(), Problem> {
    let (bare, query) = match extra.split_once('?') {
        Some(both) => both,
        None if extra.contains(['=', '&']) => ("", extra),
        None => (extra, ""),
    };
    let query = query.replace(';', "&");
    let mut seen = Vec::new();
    for (key, text) in form_urlencoded::parse(query.as_bytes()).filter(|(_, text)| !text.is_empty()) {
        let key = key.replace(['_', '-'], "").to_ascii_lowercase();
        // Of an option that is given twice, the first counts.
        if !seen.contains(&key) {
            apply_option(&key, &text, upstream)?;
            seen.push(key);
        }
    }
    match bare {
        "" => {}
        port if is_labelled => upstream.destination_port = word(port, "a port's name")?,
        datacenter if upstream.datacenter.is_empty() => set_datacenter(datacenter, upstream)?,
        _ => {}
    }
    Ok(())
}

fn apply_option(key: &str, text: &str, upstream: &mut Upstream) -> Result<(), Problem> {
    match key {
        "datacenter" | "dc" => set_datacenter(text, upstream)?,
        "destinationport" | "port" => upstream.destination_port = word(text, "a port's name")?,
        "localbindaddress" => {
            let address: IpAddr = text.parse().map_err(|_| malformed("an IP address as local_bind_address"))?;
            upstream.local_bind_address = address.to_string();
        }
        "meshgatewaymode" if matches!(text, "none" | "local" | "remote") => upstream.mesh_gateway.mode = text.into(),
        "meshgatewaymode" => {
            return Err(Problem {
                what: "invalid upstream mesh gateway mode",
                expected: "none, local or remote".into(),
            });
        }
        _ => {
            let expected = "datacenter, destination_port, local_bind_address or mesh_gateway_mode".into();
            return Err(Problem { what: "unsupported upstream option", expected });
        }
    }
    Ok(())
}

fn set_datacenter(name: &str, upstream: &mut Upstream) -> Result<(), Problem> {
    if !upstream.datacenter.is_empty() && upstream.datacenter != name {
        return Err(malformed("one datacenter"));
    }
    upstream.datacenter = word(name, "a datacenter's name")?;
    Ok(())
}

fn word(text: &str, expected: &str) -> Result<String, Problem> {
    ServiceName::parse(text).map(|name| name.to_string()).map_err(|_| malformed(expected))
}
