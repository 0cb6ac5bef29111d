//! The loopback endpoint that tells when the proxy is up, and the hook that waits on it.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::Context;
use http::StatusCode;
use moorline_model::contract::injected_pod;
use moorline_process::env;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::endpoint;
use crate::{net::connections, tasks::BackgroundTasks};

/// The kubelet does nothing else for the pod while the hook runs, not even delete it.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

fn port() -> anyhow::Result<u16> {
    Ok(env::parsed(injected_pod::env::LIFECYCLE_PORT)?.unwrap_or(injected_pod::LIFECYCLE_PORT))
}

fn startup_path() -> String {
    env::optional(injected_pod::env::STARTUP_PATH).unwrap_or_else(|| injected_pod::STARTUP_PATH.into())
}

/// Gives the token to cancel once every listener is up.
pub fn start(tasks: &mut BackgroundTasks) -> anyhow::Result<CancellationToken> {
    let (listener, started) = (connections::listen((Ipv4Addr::LOCALHOST, port()?).into())?, CancellationToken::new());
    let token = started.clone();
    tasks.spawn(endpoint::serve(listener, move |path| answer(path, token.clone())));
    Ok(started)
}

/// Jobs that were written for consul-dataplane call the shutdown path when they are done. It does nothing: the kubelet
/// ends a native sidecar after the app, and would only restart one that left sooner.
async fn answer(path: String, started: CancellationToken) -> (StatusCode, String) {
    if path == startup_path() {
        started.cancelled().await;
    } else if path != env::optional(injected_pod::env::SHUTDOWN_PATH).as_deref().unwrap_or(injected_pod::SHUTDOWN_PATH)
    {
        return endpoint::NOT_FOUND;
    }
    (StatusCode::OK, String::new())
}

/// The sidecar's `postStart` hook.
pub async fn await_start() -> anyhow::Result<()> {
    let port = port()?;
    let ask = async || {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
        stream.write_all(format!("GET {} HTTP/1.1\r\nhost: sidecar\r\n\r\n", startup_path()).as_bytes()).await?;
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
            injected_pod::SIDECAR_CONTAINER
        )
    })
}
