//! Gathers what the access log says of one request, and writes its line.

use std::{
    fs::File,
    io::{self, Write},
    net::IpAddr,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, SystemTime},
};

use http::{HeaderMap, request::Parts};
use moorline_model::routing::access_log::{AccessLog, Entry, Sink};

use crate::metrics::RequestOutcome;

static IS_FAILING: AtomicBool = AtomicBool::new(false);

/// A request has one of these only while the log is on.
pub struct Logged {
    log: Arc<AccessLog>,
    downstream_address: IpAddr,
    pub request: Arc<Parts>,
    pub response_headers: HeaderMap,
    pub refusal: Option<&'static str>,
    pub bytes_received: u64,
    pub bytes_sent: u64,
    pub upstream_host: String,
}

impl Logged {
    pub(super) fn new(log: Arc<AccessLog>, downstream_address: IpAddr, request: &Parts) -> Self {
        Self {
            log,
            downstream_address,
            request: Arc::new(request.clone()),
            response_headers: HeaderMap::new(),
            refusal: None,
            bytes_received: 0,
            bytes_sent: 0,
            upstream_host: String::new(),
        }
    }

    pub(super) fn write(&self, outcome: &RequestOutcome, is_inbound: bool, duration: Duration) {
        let line = self.log.line(&Entry {
            start: SystemTime::now() - duration,
            duration,
            request: &self.request,
            response: outcome.status.map(|status| (status, &self.response_headers)),
            grpc_status: outcome.grpc_status,
            refusal: self.refusal,
            bytes_received: self.bytes_received,
            bytes_sent: self.bytes_sent,
            upstream_host: &self.upstream_host,
            // Consul gives the app this name in Envoy.
            upstream_cluster: if is_inbound { "local_app" } else { &outcome.target },
            downstream_address: self.downstream_address,
        });
        let written = match &self.log.sink {
            Sink::Stdout => io::stdout().write_all(line.as_bytes()),
            Sink::Stderr => io::stderr().write_all(line.as_bytes()),
            // The file is opened for each line, so that it can be rotated at any time.
            Sink::File(path) => File::options()
                .create(true)
                .append(true)
                .open(path)
                .and_then(|mut file| file.write_all(line.as_bytes())),
        };
        let was_failing = IS_FAILING.swap(written.is_err(), Relaxed);
        if let Err(error) = written
            && !was_failing
        {
            tracing::error!(%error, sink = ?self.log.sink, "cannot write the access log; a file needs a volume of the sidecar's");
        }
    }
}
