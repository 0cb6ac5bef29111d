//! The port that Prometheus scrapes: the proxy's metrics, after the app's where that is asked for.

use std::{
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use anyhow::ensure;
use http::{StatusCode, request::Parts};
use moorline_model::contract::{
    probe::HttpGet,
    scrape::{Location, Scrape},
};

use super::{
    app_client::AppRequest,
    server::{self, Answer},
};
use crate::{config::Config, metrics::METRICS, net::connections, tasks::BackgroundTasks};

/// This is within Prometheus's default of 10 s, so that a stuck app does not take the sidecar's metrics along.
const APP_TIMEOUT: Duration = Duration::from_secs(5);
/// The app's metrics are held whole, and must leave room under the sidecar's memory limit.
const MAX_APP_METRICS: usize = 4 << 20;

pub fn start(config: &Config, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let Some(scrape) = config.scrape.clone() else { return Ok(()) };
    let listener = connections::listen_publicly(config.bind_address, scrape.own.port)?;
    let pod = config.pod_address;
    tasks.spawn(server::serve(listener, move |request| answer(request, scrape.clone(), pod)));
    Ok(())
}

async fn answer(request: Parts, scrape: Scrape, pod: IpAddr) -> Answer {
    if request.uri.path() != scrape.own.path {
        return Ok(server::NOT_FOUND);
    }
    let Some(app) = &scrape.app else { return Ok((StatusCode::OK, METRICS.render())) };
    let fetched = match tokio::time::timeout(APP_TIMEOUT, fetch(app, pod)).await {
        Ok(fetched) => fetched,
        Err(elapsed) => Err(elapsed.into()),
    };
    let is_up = u8::from(fetched.is_ok());
    let of_app = fetched.unwrap_or_else(|error| {
        tracing::warn!(error = format!("{error:#}"), "cannot read the app's metrics");
        String::new()
    });
    // Prometheus would read nothing after the app's own end mark.
    let of_app = of_app.trim_end().trim_end_matches("# EOF");
    Ok((StatusCode::OK, format!("{of_app}\nmoorline_sidecar_app_metrics_up {is_up}\n{}", METRICS.render())))
}

async fn fetch(app: &Location, pod: IpAddr) -> anyhow::Result<String> {
    let Location { port, path, tls } = app;
    let get = &HttpGet { tls: *tls, path: path.clone(), headers: Vec::new() };
    let address = SocketAddr::new(pod, *port);
    let response =
        AppRequest { address, get, user_agent: "moorline-sidecar", body_limit: MAX_APP_METRICS }.send().await?;
    ensure!(response.status().is_success(), "{path} on port {port} answered {}", response.status());
    ensure!(
        response.body().len() <= MAX_APP_METRICS,
        "they are over {} MiB, which is the limit",
        MAX_APP_METRICS >> 20
    );
    Ok(String::from_utf8(response.into_body())?)
}
