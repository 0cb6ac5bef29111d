//! The `HOST[:PORT][/PATH]` of a call, and the Kubernetes Service that such a host names.

use std::{net::IpAddr, str::FromStr};

use http::Uri;

#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    /// A name in lower case, or an address without brackets.
    pub host: String,
    pub port: Option<u16>,
    /// This includes the query.
    pub path: String,
    /// The host and the port as they were written, which is what a client puts into `Host`.
    pub authority: String,
}

impl FromStr for Target {
    type Err = String;

    /// A URL is taken too, as that is what people copy from an app's settings.
    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected HOST[:PORT][/PATH], such as api:8080/orders or [fd00::1]:80";
        let url = if text.split('/').next().is_some_and(|first| first.ends_with(':')) {
            text.into()
        } else {
            format!("any://{text}")
        };
        let uri: Uri = url.parse().map_err(|_| EXPECTED)?;
        let host = uri.host().filter(|host| !host.is_empty()).ok_or(EXPECTED)?;
        let authority = uri.authority().and_then(|whole| whole.as_str().rsplit('@').next()).unwrap_or_default();
        let port = match (uri.port_u16(), uri.scheme_str()) {
            (Some(0), _) => return Err(EXPECTED.into()),
            (Some(port), _) => Some(port),
            (None, _) if authority != host => return Err(EXPECTED.into()),
            (None, Some("http")) => Some(80),
            (None, Some("https")) => Some(443),
            (None, _) => None,
        };
        let path = uri.path_and_query().map_or("/", |path| path.as_str());
        Ok(Self {
            host: host.trim_matches(['[', ']']).to_ascii_lowercase(),
            port,
            path: if path.starts_with('/') { path.into() } else { format!("/{path}") },
            authority: authority.into(),
        })
    }
}

/// A Service that a host may name, and the one pod of it that the host picks, if it does.
#[derive(Debug, PartialEq)]
pub struct ServiceHost<'a> {
    pub namespace: &'a str,
    pub service: &'a str,
    pub pod: Option<&'a str>,
}

impl Target {
    pub fn address(&self) -> Option<IpAddr> {
        if self.host == "localhost" { Some([127, 0, 0, 1].into()) } else { self.host.parse().ok() }
    }

    /// The readings of the host, in the order of the search list of a pod in `own_namespace`.
    pub fn service_hosts<'a>(&'a self, own_namespace: &'a str) -> Vec<ServiceHost<'a>> {
        let host = |pod, service, namespace| ServiceHost { namespace, service, pod };
        match self.host.split('.').collect::<Vec<_>>()[..] {
            [service] => vec![host(None, service, own_namespace)],
            [first, second] => vec![host(Some(first), second, own_namespace), host(None, first, second)],
            [service, namespace, "svc", ..] => vec![host(None, service, namespace)],
            [pod, service, namespace] | [pod, service, namespace, "svc", ..] => {
                vec![host(Some(pod), service, namespace)]
            }
            _ => Vec::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parts(text: &str) -> (String, Option<u16>, String) {
        let Target { host, port, path, .. } = text.parse().unwrap();
        (host, port, path)
    }

    #[test]
    fn a_target_may_be_written_as_a_url() {
        assert_eq!(parts("API"), ("api".into(), None, "/".into()));
        assert_eq!(parts("api.shop:8080/a?next=http://b"), ("api.shop".into(), Some(8080), "/a?next=http://b".into()));
        assert_eq!(parts("https://api/a"), ("api".into(), Some(443), "/a".into()));
        assert_eq!(parts("postgres://me:secret@db:5432/shop"), ("db".into(), Some(5432), "/shop".into()));
        assert_eq!(parts("[fd00::1]:80"), ("fd00::1".into(), Some(80), "/".into()));
    }

    #[test]
    fn a_port_that_is_no_number_is_refused() {
        for text in ["", "/a", ":80", "api:http", "api:0", "api:70000", "fd00::1", "a b"] {
            assert!(text.parse::<Target>().is_err(), "{text}");
        }
    }
}
