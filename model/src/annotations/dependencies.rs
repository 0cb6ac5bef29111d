//! What a pod waits for before it starts.

use std::fmt;

use http::Uri;
use serde::{Deserialize, Serialize};

use super::settings::{self, Reader};
use crate::{
    consul::catalog::MAX_META_VALUE,
    contract::{keys, service_name::ServiceName},
    finding::{Code, Finding},
    kubernetes::Pod,
    text::{
        quoting::{self, quoted},
        value,
    },
};

/// The waiting container holds a connection open for each.
const MAX_DEPENDENCIES: usize = 16;
/// This is half of a Deployment's default progress deadline, so that the cause shows before the rollout fails.
const DEFAULT_TIMEOUT_SECONDS: u16 = 300;

/// With 16 dependencies, the finding then still fits the 4,096 bytes of a termination message.
const MAX_CAUSE: usize = 180;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Dependency {
    Service { name: ServiceName, instances: u16 },
    Tcp { host: String, port: u16 },
    Http { host: String, port: u16, path: String },
}

/// The waiting container reads this from its environment, as JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Dependencies {
    pub all: Vec<Dependency>,
    pub timeout_seconds: u16,
    pub starts_anyway: bool,
}

impl Dependency {
    fn parse(item: &str) -> Option<Self> {
        if item.contains("://") { Self::parse_url(item) } else { Self::parse_service(item) }
    }

    fn parse_service(item: &str) -> Option<Self> {
        let (name, count) = item.split_once(">=").unwrap_or((item, "1"));
        let name = ServiceName::parse(name.trim()).ok()?;
        Some(Self::Service { name, instances: positive_number(count.trim())? })
    }

    fn parse_url(item: &str) -> Option<Self> {
        let uri: Uri = item.parse().ok()?;
        let host = uri.host()?;
        // `Uri` drops a fragment in silence.
        if host.is_empty() || item.contains('#') {
            return None;
        }
        // Only a port may stand beside the host, and never a password.
        let port = match uri.authority()?.as_str().strip_prefix(host)? {
            "" => None,
            rest => Some(positive_number(rest.strip_prefix(':')?)?),
        };
        let path = uri.path_and_query()?.as_str();
        match uri.scheme_str()? {
            "tcp" if path == "/" => Some(Self::Tcp { host: host.into(), port: port? }),
            "http" => Some(Self::Http { host: host.into(), port: port.unwrap_or(80), path: path.into() }),
            _ => None,
        }
    }
}

fn positive_number(text: &str) -> Option<u16> {
    text.parse().ok().filter(|number| *number > 0)
}

impl fmt::Display for Dependency {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Service { name, instances: 1 } => name.fmt(formatter),
            Self::Service { name, instances } => write!(formatter, "{name}>={instances}"),
            Self::Tcp { host, port } => write!(formatter, "tcp://{host}:{port}"),
            Self::Http { host, port: 80, path } => write!(formatter, "http://{host}{path}"),
            Self::Http { host, port, path } => write!(formatter, "http://{host}:{port}{path}"),
        }
    }
}

impl From<Dependency> for String {
    fn from(dependency: Dependency) -> Self {
        dependency.to_string()
    }
}

impl TryFrom<String> for Dependency {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        Self::parse(&text)
            .ok_or_else(|| format!("NAME, NAME>=COUNT, tcp://HOST:PORT or http://HOST/PATH, not {}", quoted(&text)))
    }
}

fn listed(all: &[Dependency]) -> String {
    all.iter().map(Dependency::to_string).collect::<Vec<_>>().join(",")
}

fn parse(text: &str) -> Result<Vec<Dependency>, String> {
    let mut all = Vec::new();
    for item in value::list(text).take(MAX_DEPENDENCIES + 1) {
        all.push(Dependency::try_from(item.to_owned())?);
    }
    if all.len() > MAX_DEPENDENCIES || listed(&all).len() > MAX_META_VALUE {
        return Err(format!("at most {MAX_DEPENDENCIES} dependencies, of {MAX_META_VALUE} bytes together"));
    }
    Ok(all)
}

/// The pod's dependencies, for its meta in Consul.
pub(crate) fn published(pod: &Pod) -> Option<String> {
    let all = parse(pod.metadata.annotation(keys::DEPENDS_ON)?).ok()?;
    if all.is_empty() { None } else { Some(listed(&all)) }
}

fn starts_anyway(action: &str) -> Result<bool, String> {
    match action.trim() {
        "start" => Ok(true),
        "fail" => Ok(false),
        _ => Err(r#""fail" or "start""#.into()),
    }
}

impl Reader<'_> {
    pub(crate) fn dependencies(&mut self) -> Option<Dependencies> {
        let all = self.annotation(keys::DEPENDS_ON, parse)?;
        if all.is_empty() {
            return None;
        }
        let timeout_seconds =
            self.annotation(keys::DEPENDS_TIMEOUT, settings::seconds).unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        let starts_anyway = self.annotation(keys::DEPENDS_ACTION, starts_anyway).unwrap_or(false);
        Some(Dependencies { all, timeout_seconds, starts_anyway })
    }
}

/// Why a dependency is not met.
#[derive(Clone, Debug, PartialEq)]
pub enum Lack {
    NotAskedYet,
    Instances { passing: usize, registered: usize },
    NotAllowed(String),
    ConsulAway(String),
    NoAnswer(String),
}

impl fmt::Display for Lack {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NotAskedYet => formatter.write_str("no answer yet"),
            Self::Instances { registered: 0, .. } => formatter.write_str("not ready: Consul lists no instance"),
            Self::Instances { passing, registered } => {
                write!(formatter, "not ready: {passing} of {registered} instances passing")
            }
            Self::NotAllowed(cause) => write!(formatter, "not allowed to see it: {cause}"),
            Self::ConsulAway(cause) => write!(formatter, "cannot read from Consul: {cause}"),
            Self::NoAnswer(cause) => write!(formatter, "not ready: {cause}"),
        }
    }
}

pub fn still_missing(lacks: &[(&Dependency, Lack)], seconds: u64) -> Finding {
    let mut message = format!("after {seconds} s this pod's dependencies are still missing:");
    for (dependency, lack) in lacks {
        message += &format!("\n  {dependency}  {}", quoting::truncate(&lack.to_string(), MAX_CAUSE));
    }
    let fix = if lacks.iter().any(|(_, lack)| matches!(lack, Lack::NotAllowed(_))) {
        "run the pod under a ServiceAccount of its own, which can log in to Consul and read every service".into()
    } else {
        format!(
            "start them, wait longer with {}, or start without them:\n  {}: start",
            keys::DEPENDS_TIMEOUT,
            keys::DEPENDS_ACTION
        )
    };
    Finding::new(Code::DependencyMissing, message, fix)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_form_reads_back_as_it_is_published() {
        let all =
            parse("db, search >= 2,\n tcp://config.infra:8888, http://auth:80/healthz?a=b, tcp://[::1]:5,http://a")
                .unwrap();
        assert_eq!(
            listed(&all),
            "db,search>=2,tcp://config.infra:8888,http://auth/healthz?a=b,tcp://[::1]:5,http://a/"
        );
        assert_eq!(parse(&listed(&all)).unwrap(), all);
    }

    #[test]
    fn a_malformed_dependency_is_named_in_the_error() {
        for bad in [
            "db>=0",
            "db>2",
            "a b",
            "tcp://db",
            "tcp://db:1/x",
            "https://a/",
            "http://u:p@a/",
            "http://a:99999/",
            "http://a/b c",
        ] {
            assert!(parse(bad).unwrap_err().contains(bad), "{bad}");
        }
    }
}
