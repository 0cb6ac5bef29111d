//! How to reach Consul, and the `CONSUL_*` variables that say so.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, bail};
use http::Uri;
use moorline_model::{
    consul::catalog::meta, contract::injected_pod::env as names, registration::startup::OwnPod, text::value,
};
use moorline_process::env;

/// No `Debug`: it holds secrets.
#[derive(Clone, Default)]
pub struct Settings {
    pub servers: Vec<Uri>,
    pub grpc_port: u16,
    pub tls: Tls,
    pub credentials: Credentials,
    /// To each server. Past it, a request waits for a connection.
    pub max_connections: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Tls {
    /// Empty for the system's roots.
    pub ca_pem: String,
    pub server_name: Option<String>,
    /// The files of a client certificate and its key.
    pub client: Option<(PathBuf, PathBuf)>,
}

impl Tls {
    /// The certificates in `ca_pem`, without whatever else was in their files.
    pub fn certificates_only(&self) -> String {
        const BEGIN: &str = "-----BEGIN CERTIFICATE-----";
        const END: &str = "-----END CERTIFICATE-----";
        let bodies = self.ca_pem.split(BEGIN).skip(1).filter_map(|rest| rest.split_once(END));
        bodies.map(|(body, _)| format!("{BEGIN}{body}{END}\n")).collect()
    }
}

#[derive(Clone, Default)]
pub enum Credentials {
    #[default]
    None,
    Token(String),
    /// Read for each request, so that a rotated Secret takes effect.
    TokenFile(PathBuf),
    Login {
        method: String,
        bearer_file: PathBuf,
        meta: BTreeMap<String, String>,
    },
}

impl Settings {
    pub fn from_env() -> anyhow::Result<Self> {
        let secure = env::optional("CONSUL_HTTP_SSL").is_some_and(|text| value::boolean(&text) == Ok(true));
        let address = env::optional(names::CONSUL_ADDRESS).unwrap_or_else(|| "127.0.0.1:8500".into());
        if env::optional("CONSUL_HTTP_SSL_VERIFY").is_some_and(|text| value::boolean(&text) == Ok(false)) {
            bail!(
                "CONSUL_HTTP_SSL_VERIFY=false is not supported; set CONSUL_CACERT and CONSUL_TLS_SERVER_NAME instead"
            );
        }
        let client = match (env::optional(names::CONSUL_CLIENT_CERT), env::optional(names::CONSUL_CLIENT_KEY)) {
            (Some(certificate), Some(key)) => Some((certificate.into(), key.into())),
            (None, None) => None,
            _ => bail!("set both {} and {}, or neither", names::CONSUL_CLIENT_CERT, names::CONSUL_CLIENT_KEY),
        };
        Ok(Self {
            servers: parse_servers(&address, secure)?,
            grpc_port: env::parsed(names::CONSUL_GRPC_PORT)?.unwrap_or(8502),
            tls: Tls { ca_pem: authorities()?, server_name: env::optional(names::CONSUL_SERVER_NAME), client },
            credentials: credentials()?,
            max_connections: None,
        })
    }

    /// Replaces the servers with those of a comma list of URLs.
    pub fn set_address(&mut self, address: &str) -> anyhow::Result<()> {
        self.servers = parse_servers(address, false)?;
        Ok(())
    }
}

fn parse_servers(address: &str, secure: bool) -> anyhow::Result<Vec<Uri>> {
    let parse = |item: &str| {
        let scheme = if secure { "https" } else { "http" };
        let url = if item.contains("://") { item.to_owned() } else { format!("{scheme}://{item}") };
        let uri: Uri = url.parse().ok()?;
        let (authority, host) = (uri.authority()?.as_str(), uri.host().filter(|host| !host.is_empty())?);
        let is_plain = authority == host || authority == format!("{host}:{}", uri.port_u16()?);
        let is_bare = uri.path_and_query().is_none_or(|rest| rest == "/");
        (matches!(uri.scheme_str()?, "http" | "https") && is_plain && is_bare).then_some(uri)
    };
    // The address is not echoed: a mistaken one may hold a password.
    value::list(address).map(parse).collect::<Option<Vec<_>>>().filter(|servers| !servers.is_empty()).context(
        "Consul's address must be URLs with only a host and a port, such as https://consul.example:8501 or \
         http://[::1]:8500, with commas between them",
    )
}

fn authorities() -> anyhow::Result<String> {
    let mut files: Vec<PathBuf> = env::optional("CONSUL_CACERT").into_iter().map(PathBuf::from).collect();
    if let Some(directory) = env::optional("CONSUL_CAPATH") {
        let entries =
            std::fs::read_dir(&directory).with_context(|| format!("cannot list CONSUL_CAPATH, {directory}"))?;
        files.extend(entries.flatten().map(|entry| entry.path()).filter(|path| path.is_file()));
    }
    let mut pem = env::optional(names::CONSUL_CA_PEM).unwrap_or_default();
    for file in files {
        let text = std::fs::read_to_string(&file)
            .with_context(|| format!("cannot read Consul's CA from {}", file.display()))?;
        pem = format!("{}\n{text}", pem.trim_end());
    }
    Ok(pem)
}

fn credentials() -> anyhow::Result<Credentials> {
    if let Some(method) = env::optional(names::CONSUL_AUTH_METHOD) {
        let meta = login_meta(&env::own_pod()?, env::optional(names::CLUSTER));
        return Ok(Credentials::Login { method, bearer_file: env::required(names::CONSUL_BEARER_FILE)?.into(), meta });
    }
    let file = env::optional("CONSUL_HTTP_TOKEN_FILE").map(|path| Credentials::TokenFile(path.into()));
    Ok(file.or(env::optional("CONSUL_HTTP_TOKEN").map(Credentials::Token)).unwrap_or_default())
}

pub(crate) const POD: &str = "pod";

/// What a login says of itself, so that the controller can remove its token when the pod is gone.
pub fn login_meta(pod: &OwnPod, cluster: Option<String>) -> BTreeMap<String, String> {
    let own = [(POD.into(), format!("{}/{}", pod.namespace, pod.name)), (meta::POD_UID.into(), pod.uid.clone())];
    own.into_iter().chain(cluster.map(|cluster| (meta::CLUSTER.into(), cluster))).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_several_servers_and_ipv6() {
        let servers = parse_servers("a:8501, http://[::1]:8500/,https://c", true).unwrap();
        let printed: Vec<String> = servers.iter().map(ToString::to_string).collect();
        assert_eq!(printed, ["https://a:8501/", "http://[::1]:8500/", "https://c/"]);
        for bad in ["", "ftp://a", "http://a/ui", "http://u:p@a:1", "::1:8500", "http://a:99999", "a b"] {
            assert!(parse_servers(bad, false).is_err(), "{bad}");
        }
    }
}
