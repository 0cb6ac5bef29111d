//! A stand-in for Consul, for the faults and the versions that the lab cannot give.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, service::service_fn};
use hyper_util::{
    rt::{TokioExecutor, TokioIo},
    server::conn::auto,
};
use tokio::{net::TcpListener, runtime::Runtime};

/// One request that a stub has had.
#[derive(Clone, Debug)]
pub struct Asked {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub body: String,
}

/// A server that answers Consul's HTTP API and its gRPC on one port.
pub struct Stub {
    pub url: String,
    pub port: u16,
    asked: Arc<Mutex<Vec<Asked>>>,
    _runtime: Runtime,
}

impl Stub {
    /// Gives every request the same body.
    pub fn answering(body: String) -> Self {
        Self::start(move |_| Response::new(body.clone().into()))
    }

    pub fn start(answer: impl Fn(&Asked) -> Response<Vec<u8>> + Send + Sync + 'static) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let port = listener.local_addr().unwrap().port();
        let asked = Arc::<Mutex<Vec<Asked>>>::default();

        let answer = Arc::new(answer);
        let log = asked.clone();
        let service = service_fn(move |request: Request<Incoming>| {
            let answer = answer.clone();
            let log = log.clone();
            async move {
                let method = request.method().to_string();
                let target = request.uri().path_and_query().map(ToString::to_string).unwrap_or_default();
                let body = request.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                let request = Asked { method, target, body: String::from_utf8_lossy(&body).into() };
                log.lock().unwrap().push(request.clone());

                let mut response = answer(&request);
                let trailers = take_trailers(&mut response).map(Ok::<_, Infallible>);
                Ok::<_, Infallible>(response.map(|body| Full::new(Bytes::from(body)).with_trailers(async { trailers })))
            }
        });
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                let server = auto::Builder::new(TokioExecutor::new());
                let service = service.clone();
                tokio::spawn(async move { server.serve_connection(TokioIo::new(stream), service).await.ok() });
            }
        });
        Self { url: format!("http://127.0.0.1:{port}"), port, asked, _runtime: runtime }
    }

    /// The requests so far whose target has `part` in it.
    pub fn asked(&self, part: &str) -> Vec<Asked> {
        self.asked.lock().unwrap().iter().filter(|asked| asked.target.contains(part)).cloned().collect()
    }
}

/// gRPC puts its status after a message, and among the headers where there is none.
fn take_trailers(response: &mut Response<Vec<u8>>) -> Option<HeaderMap> {
    if response.body().is_empty() {
        return None;
    }
    let status = response.headers_mut().remove("grpc-status")?;
    Some(HeaderMap::from_iter([("grpc-status".parse().unwrap(), status)]))
}
