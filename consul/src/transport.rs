//! Connections to Consul.

mod limit;

use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use limit::Limited;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};

use crate::settings::{Settings, Tls};

pub(crate) type Pool = Client<HttpsConnector<Limited>, Full<Bytes>>;

/// A burst opens more connections than it uses, and idle ones count toward Consul's limit too.
const MAX_IDLE: usize = 48;
/// A connection keeps the buffer that its largest answer needed, which would be 400 KiB.
const MAX_BUFFER: usize = 16 << 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A blocking query is silent for minutes, so only probes can show that its server has vanished.
const PROBE_AFTER: Duration = Duration::from_secs(10);

/// One pool for the HTTP API, and one for gRPC.
pub(crate) fn pools(settings: &Settings) -> anyhow::Result<(Pool, Pool)> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(PROBE_AFTER));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_keepalive_retries(Some(3));

    let is_secure = settings.servers.iter().any(|server| server.scheme_str() == Some("https"));
    let mut https = HttpsConnectorBuilder::new().with_tls_config(tls_config(&settings.tls, is_secure)?).https_or_http();
    if let Some(name) = &settings.tls.server_name {
        let name = ServerName::try_from(name.clone()).with_context(|| format!("{name:?} is no TLS server name"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    let connector =
        https.enable_all_versions().wrap_connector(Limited::new(tcp, &settings.servers, settings.max_connections));

    let mut builder = Client::builder(TokioExecutor::new());
    builder.timer(TokioTimer::new()).pool_timer(TokioTimer::new());
    let api = builder
        .clone()
        .pool_max_idle_per_host(MAX_IDLE)
        .http1_max_buf_size(MAX_BUFFER)
        .http2_keep_alive_interval(PROBE_AFTER)
        .http2_keep_alive_timeout(PROBE_AFTER)
        .build(connector.clone());
    Ok((api, builder.http2_only(true).pool_max_idle_per_host(0).build(connector)))
}

fn tls_config(tls: &Tls, is_used: bool) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    if !tls.ca_pem.trim().is_empty() {
        roots.add_parsable_certificates(CertificateDer::pem_slice_iter(tls.ca_pem.as_bytes()).flatten());
    } else if is_used {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    }
    ensure!(
        !is_used || !roots.is_empty(),
        "no CA certificate for Consul's HTTPS: give one in PEM, by the chart value consul.tls.caCert or by \
         CONSUL_CACERT"
    );
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots);
    let Some((certificate, key)) = &tls.client else { return Ok(builder.with_no_client_auth()) };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("cannot read a client certificate from {}", certificate.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a key from {}", key.display()))?;
    builder.with_client_auth_cert(chain, key).context("the client certificate for Consul does not fit its key")
}
