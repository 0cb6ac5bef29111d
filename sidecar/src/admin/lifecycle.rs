//! The loopback endpoint that tells when the sidecar is up and whether it has its stream, and the hook that waits on it.

use std::{io, net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::bail;
use http::{StatusCode, request::Parts};
use moorline_model::contract::injected_pod::{SIDECAR_CONTAINER, STREAM_IS_UP, STREAM_PATH};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::SetOnce,
    time::{sleep, timeout},
};

use super::{
    questions::{self, Proxy},
    server::{self, Answer},
};
use crate::{config::Lifecycle, discovery, net::connections, tasks::BackgroundTasks};

/// The kubelet does nothing else for the pod while the hook runs, not even delete it, so the hook must give up.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);
/// The hook may start before the sidecar listens. Each pause adds to the pod's start, so it is short.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// This is set once every listener is up.
pub type Started = Arc<SetOnce<Vec<Proxy>>>;

pub fn start(lifecycle: &Lifecycle, tasks: &mut BackgroundTasks) -> anyhow::Result<Started> {
    let listener = connections::listen((Ipv4Addr::LOCALHOST, lifecycle.port).into())?;
    let started = Started::default();
    let lifecycle = lifecycle.clone();
    let shared = started.clone();
    tasks.spawn(server::serve(listener, move |request| answer(request, lifecycle.clone(), shared.clone())));
    Ok(started)
}

async fn answer(request: Parts, lifecycle: Lifecycle, started: Started) -> Answer {
    let path = request.uri.path();
    if path == lifecycle.startup_path {
        started.wait().await;
        Ok((StatusCode::OK, String::new()))
    } else if path == lifecycle.shutdown_path {
        // Jobs that were written for consul-dataplane call this when they are done. It does nothing, because the
        // kubelet ends a native sidecar after the app, and would only restart one that left sooner.
        Ok((StatusCode::OK, String::new()))
    } else if path == STREAM_PATH {
        Ok((StatusCode::OK, discovery::why_there_is_no_stream().unwrap_or_else(|| STREAM_IS_UP.into())))
    } else {
        Box::pin(questions::answer(&request.uri, started.get().map_or(&[], Vec::as_slice))).await
    }
}

/// Returns once the running sidecar's listeners are up. This is the container's `postStart` hook.
pub async fn await_start() -> anyhow::Result<()> {
    let lifecycle = Lifecycle::from_env()?;
    let started = async {
        while !matches!(has_started(&lifecycle).await, Ok(true)) {
            sleep(POLL_INTERVAL).await;
        }
    };
    if timeout(STARTUP_TIMEOUT, started).await.is_err() {
        let seconds = STARTUP_TIMEOUT.as_secs();
        bail!(
            "the sidecar has not started in {seconds} s; its log says what it waits for: kubectl logs -c \
             {SIDECAR_CONTAINER}"
        );
    }
    Ok(())
}

async fn has_started(lifecycle: &Lifecycle) -> io::Result<bool> {
    let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, lifecycle.port)).await?;
    let request = format!("GET {} HTTP/1.1\r\nhost: sidecar\r\n\r\n", lifecycle.startup_path);
    stream.write_all(request.as_bytes()).await?;

    let mut status_line = [0; "HTTP/1.1 200".len()];
    stream.read_exact(&mut status_line).await?;
    Ok(status_line.ends_with(b" 200"))
}
