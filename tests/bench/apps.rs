//! Apps that answer at once, so that the proxies before them are what is measured.

use std::convert::Infallible;

use http::{HeaderMap, HeaderValue, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_tests::*;
use serde_json::json;
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{peers::haproxy, stage::Stage};

const ANSWER_AT_ONCE: &str = " mode http\n http-request return status 200 content-type text/plain string ok";

pub fn http(stage: &Stage, port: u16) -> Process {
    haproxy::start(stage, 1, &format!(" bind 127.0.0.1:{port}\n{ANSWER_AT_ONCE}"))
}

/// Services whose instances are all in one HAProxy, which shares no memory with either kind of sidecar.
pub struct Callees {
    /// Each service's name, with the ports of its instances.
    pub services: Vec<(String, Vec<u16>)>,
    _process: Process,
}

impl Callees {
    pub fn start(stage: &Stage, services: usize, replicas: usize) -> Self {
        let mut section = ANSWER_AT_ONCE.to_owned();
        let mut started = Vec::new();
        for index in 0..services {
            let service = format!("service-{index}");
            stage.speak(&service, "http");
            let tls = haproxy::mutual_tls(&stage.certificate(&service));
            let ports: Vec<u16> = (0..replicas).map(|_| free_port()).collect();
            for port in &ports {
                register_proxy(&stage.consul, &service, *port, json!({}));
                section += &format!("\n bind 127.0.0.1:{port} {tls}");
            }
            started.push((service, ports));
        }
        let process = haproxy::start(stage, 1, &section);
        soon("the callees listen", || started.iter().flat_map(|(_, ports)| ports).all(|port| connect(*port).is_ok()));
        Self { services: started, _process: process }
    }
}

/// Answers every call with its own message, and gives its port.
pub fn grpc(runtime: &Runtime) -> u16 {
    let answer = async |request: Request<Incoming>| {
        let message = request.into_body().collect().await?.to_bytes();
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, HeaderValue::from(0))]);
        let body = Full::new(message).with_trailers(async { Some(Ok::<_, Infallible>(trailers)) });
        anyhow::Ok(Response::builder().header("content-type", "application/grpc").body(body)?)
    };
    let port = free_port();
    let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), service_fn(answer)),
            );
        }
    });
    port
}
