//! The loopback endpoint that tells when the proxy is up, and the hook that waits on it.

use std::{convert::Infallible, net::Ipv4Addr, time::Duration};

use anyhow::Context;
use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use moorline_model::handoff;
use moorline_process::env;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use crate::{connections, proxy::Tasks};

const STARTUP_PATH: &str = "/graceful_startup";
/// The kubelet does nothing else for the pod while the hook runs, not even delete it.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Default)]
pub struct Lifecycle {
    /// Cancelled once every listener is up.
    pub started: CancellationToken,
}

fn port() -> anyhow::Result<u16> {
    Ok(env::parsed(handoff::env::LIFECYCLE_PORT)?.unwrap_or(handoff::LIFECYCLE_PORT))
}

impl Lifecycle {
    pub fn start(tasks: &mut Tasks) -> anyhow::Result<Self> {
        let (listener, lifecycle) = (connections::listen((Ipv4Addr::LOCALHOST, port()?).into())?, Self::default());
        let this = lifecycle.clone();
        tasks.spawn(async move {
            loop {
                let ((stream, _), this) = (connections::accept(&listener).await, this.clone());
                let service = service_fn(move |request| this.clone().answer(request));
                tokio::spawn(
                    http1::Builder::new().timer(TokioTimer::new()).serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(lifecycle)
    }

    async fn answer(self, request: Request<Incoming>) -> Result<Response<Full<Bytes>>, Infallible> {
        let mut response = Response::default();
        match request.uri().path() {
            STARTUP_PATH => self.started.cancelled().await,
            _ => *response.status_mut() = StatusCode::NOT_FOUND,
        }
        Ok(response)
    }
}

/// The sidecar's `postStart` hook.
pub async fn await_start() -> anyhow::Result<()> {
    let port = port()?;
    let ask = async || {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        stream.write_all(format!("GET {STARTUP_PATH} HTTP/1.1\r\nhost: sidecar\r\n\r\n").as_bytes()).await?;
        let mut status = [0; 12];
        stream.read_exact(&mut status).await.map(|_| status.ends_with(b" 200"))
    };
    let started = async {
        while !matches!(ask().await, Ok(true)) {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(STARTUP_TIMEOUT, started).await.ok().with_context(|| {
        format!(
            "the sidecar has not started in {} s; its log says what it waits for: kubectl logs -c {}",
            STARTUP_TIMEOUT.as_secs(),
            handoff::SIDECAR_CONTAINER
        )
    })
}
