//! How to reach Consul, and the `CONSUL_*` variables that say so.

use std::{collections::BTreeMap, path::PathBuf};

use anyhow::{Context, bail};
use http::Uri;
use moorline_model::{
    consul::catalog::meta, contract::injected_pod::env as names, registration::startup::OwnPod, text::value,
};
use moorline_process::env;

/// This is the port that Consul's manual suggests for `ports.grpc`, and that consul-k8s's chart uses.
const DEFAULT_GRPC_PORT: u16 = 8502;

/// This has no `Debug`, because it holds secrets.
#[derive(Clone, Default)]
pub struct Settings {
    pub servers: Vec<Uri>,
    pub grpc_port: u16,
    pub tls: Tls,
    pub credentials: Credentials,
    /// The most connections to each server. Past it, a request waits for one.
    pub max_connections: Option<usize>,
}

#[derive(Clone, Default)]
pub struct Tls {
    /// When this is empty, the system's roots are trusted.
    pub ca_pem: String,
    pub server_name: Option<String>,
    pub client: Option<ClientCertificate>,
}

/// The files of a client certificate and its key.
#[derive(Clone)]
pub struct ClientCertificate {
    pub certificate: PathBuf,
    pub key: PathBuf,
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
    /// The file is read for each request, so that a rotated Secret takes effect.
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
            (Some(certificate), Some(key)) => {
                Some(ClientCertificate { certificate: certificate.into(), key: key.into() })
            }
            (None, None) => None,
            _ => bail!("set both {} and {}, or neither", names::CONSUL_CLIENT_CERT, names::CONSUL_CLIENT_KEY),
        };
        Ok(Self {
            servers: parse_servers(&address, secure)?,
            grpc_port: env::parsed(names::CONSUL_GRPC_PORT)?.unwrap_or(DEFAULT_GRPC_PORT),
            tls: Tls { ca_pem: ca_certificates()?, server_name: env::optional(names::CONSUL_SERVER_NAME), client },
            credentials: credentials()?,
            max_connections: None,
        })
    }

    pub(crate) fn uses_tls(&self) -> bool {
        self.servers.iter().any(|server| server.scheme_str() == Some("https"))
    }

    /// Replaces the servers with those of a comma list of URLs.
    pub fn set_address(&mut self, address: &str) -> anyhow::Result<()> {
        self.servers = parse_servers(address, false)?;
        Ok(())
    }
}

fn parse_servers(address: &str, secure: bool) -> anyhow::Result<Vec<Uri>> {
    let servers: Option<Vec<Uri>> = value::list(address).map(|item| parse_server(item, secure)).collect();
    match servers {
        Some(servers) if !servers.is_empty() => Ok(servers),
        // The address is not echoed, because a mistaken one may hold a password.
        _ => bail!(
            "Consul's address must be URLs with only a host and a port, such as https://consul.example:8501 or \
             http://[::1]:8500, with commas between them"
        ),
    }
}

/// `secure` decides the scheme of an address that names none.
fn parse_server(address: &str, secure: bool) -> Option<Uri> {
    let scheme = if secure { "https" } else { "http" };
    let url = if address.contains("://") { address.to_owned() } else { format!("{scheme}://{address}") };
    let uri: Uri = url.parse().ok()?;
    let host = uri.host().filter(|host| !host.is_empty())?;
    let authority = uri.authority()?.as_str();

    let is_http = matches!(uri.scheme_str()?, "http" | "https");
    let has_only_host_and_port = authority == host || authority == format!("{host}:{}", uri.port_u16()?);
    let has_no_path = uri.path_and_query().is_none_or(|rest| rest == "/");
    (is_http && has_only_host_and_port && has_no_path).then_some(uri)
}

fn ca_certificates() -> anyhow::Result<String> {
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
    if let Some(path) = env::optional("CONSUL_HTTP_TOKEN_FILE") {
        Ok(Credentials::TokenFile(path.into()))
    } else if let Some(token) = env::optional("CONSUL_HTTP_TOKEN") {
        Ok(Credentials::Token(token))
    } else {
        Ok(Credentials::None)
    }
}

/// The key of a login's meta that holds `namespace/name`.
pub(crate) const POD: &str = "pod";

/// What a login says of itself, so that the controller can remove its token when the pod is gone.
pub fn login_meta(pod: &OwnPod, cluster: Option<String>) -> BTreeMap<String, String> {
    let mut meta = BTreeMap::new();
    meta.insert(POD.into(), format!("{}/{}", pod.namespace, pod.name));
    meta.insert(meta::POD_UID.into(), pod.uid.clone());
    if let Some(cluster) = cluster {
        meta.insert(meta::CLUSTER.into(), cluster);
    }
    meta
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_take_several_servers_and_ipv6() {
        let servers = parse_servers("a:8501, http://[::1]:8500/,https://c", true).unwrap();
        let printed: Vec<String> = servers.iter().map(ToString::to_string).collect();
        assert_eq!(printed, ["https://a:8501/", "http://[::1]:8500/", "https://c/"]);
    }

    #[test]
    fn an_address_with_more_than_a_host_and_a_port_is_refused() {
        for bad in ["", "ftp://a", "http://a/ui", "http://u:p@a:1", "::1:8500", "http://a:99999", "a b"] {
            assert!(parse_servers(bad, false).is_err(), "{bad}");
        }
    }
}
