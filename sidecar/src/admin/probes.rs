//! Carries out the kubelet's probes. Anyone can reach their ports, so nothing of a request is passed on, and of the
//! app's answer only its status.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use anyhow::ensure;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_consul::grpc;
use moorline_model::contract::probe::{Action, HttpGet, Probe};
use tokio_util::task::AbortOnDropHandle;

use super::{
    app_client::{AppRequest, KUBELETS_BODY_LIMIT, connect},
    server::{self, Answer},
};
use crate::{config::Config, net::connections, tasks::BackgroundTasks};

/// An answer of gRPC's health service is a few bytes long.
const MAX_GRPC_ANSWER: usize = 1024;
/// This is the value of `SERVING` in gRPC's health service.
const SERVING: i32 = 1;

#[derive(Clone, PartialEq, prost::Message)]
struct HealthRequest {
    #[prost(string, tag = "1")]
    service: String,
}

#[derive(Clone, PartialEq, prost::Message)]
struct HealthResponse {
    #[prost(int32, tag = "1")]
    status: i32,
}

pub fn start(config: &Config, tasks: &mut BackgroundTasks) -> anyhow::Result<()> {
    let pod = config.pod_address;
    for probe in &config.probes {
        let listener = connections::listen_publicly(config.bind_address, probe.listener)?;
        let probe = Arc::new(probe.clone());
        tasks.spawn(server::serve(listener, move |_| answer(probe.clone(), pod)));
    }
    Ok(())
}

async fn answer(probe: Arc<Probe>, pod: IpAddr) -> Answer {
    let address = SocketAddr::new(pod, probe.port);
    let outcome = match &probe.action {
        Action::Tcp => connect(address).await.map(|_| StatusCode::OK),
        Action::Http(get) => by_http(address, get).await,
        Action::Grpc { service } => by_grpc(address, service).await,
    };
    let status = outcome.unwrap_or_else(|error| {
        tracing::info!(port = probe.port, error = format!("{error:#}"), "a probe failed");
        StatusCode::SERVICE_UNAVAILABLE
    });
    Ok((status, String::new()))
}

async fn by_http(address: SocketAddr, get: &HttpGet) -> anyhow::Result<StatusCode> {
    let request = AppRequest { address, get, user_agent: "kube-probe/moorline", body_limit: KUBELETS_BODY_LIMIT };
    let status = request.send().await?.status();
    ensure!(!status.is_informational(), "the app answered {status}");
    // A redirect that the kubelet does not follow counts as a success.
    Ok(if status.is_success() || status.is_redirection() { StatusCode::OK } else { status })
}

async fn by_grpc(address: SocketAddr, service: &str) -> anyhow::Result<StatusCode> {
    let (mut sender, connection) =
        conn::http2::handshake(TokioExecutor::new(), TokioIo::new(connect(address).await?)).await?;
    let _connection = AbortOnDropHandle::new(tokio::spawn(connection));
    let request = Request::post(format!("http://{address}/grpc.health.v1.Health/Check"))
        .header(header::CONTENT_TYPE, "application/grpc")
        .header(header::TE, "trailers")
        .body(Full::new(grpc::frame(&HealthRequest { service: service.into() })))?;
    let response = sender.send_request(request).await?;
    let body =
        Limited::new(response.into_body(), MAX_GRPC_ANSWER).collect().await.map_err(anyhow::Error::from_boxed)?;
    let grpc_status = body.trailers().and_then(|trailers| trailers.get("grpc-status"));
    ensure!(grpc_status.is_some_and(|status| status == "0"), "the app is not serving");
    let health: HealthResponse = grpc::unframe(&body.to_bytes())?;
    ensure!(health.status == SERVING, "the app is not serving");
    Ok(StatusCode::OK)
}
