//! Carries requests to Consul, over pooled connections.

mod limit;

use std::time::Duration;

use anyhow::{Context, ensure};
use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderMap, StatusCode};
use http_body_util::{BodyExt, Full};
use hyper_rustls::{FixedServerNameResolver, HttpsConnector, HttpsConnectorBuilder};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use limit::Limited;
use moorline_process::describe;
use rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, ServerName, pem::PemObject},
};

use crate::settings::{ClientCertificate, Settings, Tls};

/// Sends a request, and reads the whole answer. Tests put a Consul in memory here, which works on a paused clock.
pub trait Transport: Send + Sync {
    /// The error says why no answer came.
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>>;
}

#[derive(Default)]
pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub trailers: HeaderMap,
}

type Pool = Client<HttpsConnector<Limited>, Full<Bytes>>;

/// The connections to the servers. gRPC has a pool of its own, as it needs HTTP/2 also without TLS.
pub(crate) struct Pools {
    api: Pool,
    grpc: Pool,
}

/// The longest answer that we ask for is the list of all checks. This leaves room for 300,000 of 800 bytes each.
const MAX_BODY: usize = 256 << 20;

/// A burst opens more connections than it uses, and idle ones count toward Consul's limit too.
const MAX_IDLE: usize = 48;
/// A connection keeps the buffer that its largest answer needed, which would be 400 KiB.
const MAX_BUFFER: usize = 16 << 10;
/// This outlasts one lost SYN, which Linux sends again after a second. Then the next server gets its turn.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// A blocking query is silent for minutes, so only TCP keepalives can show that its server has vanished.
const KEEPALIVE_AFTER: Duration = Duration::from_secs(10);

impl Pools {
    pub fn new(settings: &Settings, max_connections: Option<usize>, idle_time: Duration) -> anyhow::Result<Self> {
        let connector = connector(settings, max_connections)?;
        let mut builder = Client::builder(TokioExecutor::new());
        builder.timer(TokioTimer::new()).pool_timer(TokioTimer::new());
        let api = builder
            .clone()
            .pool_max_idle_per_host(MAX_IDLE)
            .pool_idle_timeout(idle_time)
            .http1_max_buf_size(MAX_BUFFER)
            .http2_keep_alive_interval(KEEPALIVE_AFTER)
            .http2_keep_alive_timeout(KEEPALIVE_AFTER)
            .build(connector.clone());
        // A certificate is signed once in days, so no connection is kept for that.
        let grpc = builder.http2_only(true).pool_max_idle_per_host(0).build(connector);
        Ok(Self { api, grpc })
    }
}

impl Transport for Pools {
    fn send(&self, request: http::Request<Bytes>) -> BoxFuture<'_, Result<Response, String>> {
        let is_grpc = request.headers().get(http::header::CONTENT_TYPE).is_some_and(|kind| kind == "application/grpc");
        let pool = if is_grpc { &self.grpc } else { &self.api };
        Box::pin(send_through(pool, request))
    }
}

async fn send_through(pool: &Pool, request: http::Request<Bytes>) -> Result<Response, String> {
    let response = pool.request(request.map(Full::new)).await.map_err(|error| describe(&error))?;
    let (head, frames) = response.into_parts();
    let mut frames = http_body_util::Limited::new(frames, MAX_BODY);
    let mut body = Vec::new();
    let mut trailers = HeaderMap::new();
    // Each frame is copied as it comes, because collecting them first would hold a large answer twice.
    while let Some(frame) = frames.frame().await {
        match frame.map_err(|error| describe(&*error))?.into_data() {
            Ok(data) => body.extend_from_slice(&data),
            Err(other) => trailers.extend(other.into_trailers().unwrap_or_default()),
        }
    }
    Ok(Response { status: head.status, headers: head.headers, body: body.into(), trailers })
}

fn connector(settings: &Settings, max_connections: Option<usize>) -> anyhow::Result<HttpsConnector<Limited>> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE_AFTER));
    tcp.set_keepalive_interval(Some(Duration::from_secs(1)));
    tcp.set_keepalive_retries(Some(3));

    let mut https =
        HttpsConnectorBuilder::new().with_tls_config(tls_config(&settings.tls, settings.uses_tls())?).https_or_http();
    if let Some(name) = &settings.tls.server_name {
        let name = ServerName::try_from(name.clone()).with_context(|| format!("{name:?} is no TLS server name"))?;
        https = https.with_server_name_resolver(FixedServerNameResolver::new(name));
    }
    Ok(https.enable_all_versions().wrap_connector(Limited::new(tcp, &settings.servers, max_connections)))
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
    let Some(ClientCertificate { certificate, key }) = &tls.client else { return Ok(builder.with_no_client_auth()) };
    let chain = CertificateDer::pem_file_iter(certificate).and_then(Iterator::collect);
    let chain = chain.with_context(|| format!("cannot read a client certificate from {}", certificate.display()))?;
    let key = PrivateKeyDer::from_pem_file(key).with_context(|| format!("cannot read a key from {}", key.display()))?;
    builder.with_client_auth_cert(chain, key).context("the client certificate for Consul does not fit its key")
}
