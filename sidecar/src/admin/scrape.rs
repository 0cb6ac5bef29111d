//! The port that Prometheus scrapes: the proxy's metrics, after the app's where that is asked for.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use http::StatusCode;
use http_body_util::{BodyExt, Empty, Limited};
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use moorline_model::contract::scrape::{Location, Scrape};

use super::server;
use crate::{config::Config, metrics::METRICS, net::connections, tasks::BackgroundTasks};

/// This is within Prometheus's default of 10 s, so that a stuck app does not take the sidecar's metrics along.
const APP_TIMEOUT: Duration = Duration::from_secs(5);
/// The app's metrics are held whole, and must leave room under the sidecar's memory limit.
const MAX_APP_METRICS: usize = 4 << 20;

pub fn start(config: &Config, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let Some(scrape) = config.scrape.clone() else { return Ok(()) };
    let listener = connections::listen_publicly(config.bind_address, scrape.own.port)?;
    tasks.spawn(server::serve(listener, move |path| answer(path, scrape.clone())));
    Ok(())
}

async fn answer(path: String, scrape: Scrape) -> (StatusCode, String) {
    if path != scrape.own.path {
        return server::NOT_FOUND;
    }
    let Some(app) = &scrape.app else { return (StatusCode::OK, METRICS.render()) };
    let fetched = match tokio::time::timeout(APP_TIMEOUT, fetch(app)).await {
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
    (StatusCode::OK, format!("{of_app}\nmoorline_sidecar_app_metrics_up {is_up}\n{}", METRICS.render()))
}

async fn fetch(app: &Location) -> anyhow::Result<String> {
    let url = format!("http://{}:{}{}", Ipv4Addr::LOCALHOST, app.port, app.path);
    let response = Client::builder(TokioExecutor::new()).build_http::<Empty<Bytes>>().get(url.parse()?).await?;
    ensure!(response.status().is_success(), "{url} answered {}", response.status());
    let body = Limited::new(response.into_body(), MAX_APP_METRICS).collect().await.map_err(|error| anyhow!(error))?;
    Ok(String::from_utf8(body.to_bytes().into())?)
}
