//! A stand-in for Consul's HTTP API, for the faults and the versions that the lab cannot give.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, runtime::Runtime};

/// One request that a stub has had.
#[derive(Clone, Debug)]
pub struct Asked {
    pub method: String,
    /// The path and the query.
    pub target: String,
    pub body: String,
}

pub struct Stub {
    pub url: String,
    asked: Arc<Mutex<Vec<Asked>>>,
    _runtime: Runtime,
}

impl Stub {
    /// Gives every request the same body.
    pub fn answering(body: String) -> Self {
        Self::start(move |_| Response::new(body.clone()))
    }

    pub fn start(answer: impl Fn(&Asked) -> Response<String> + Send + Sync + 'static) -> Self {
        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let asked = Arc::<Mutex<Vec<Asked>>>::default();

        let (answer, log) = (Arc::new(answer), asked.clone());
        let service = service_fn(move |request: Request<Incoming>| {
            let (answer, log) = (answer.clone(), log.clone());
            async move {
                let (method, target) = (request.method().to_string(), request.uri().to_string());
                let body = request.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                let request = Asked { method, target, body: String::from_utf8_lossy(&body).into() };
                log.lock().unwrap().push(request.clone());
                Ok::<_, Infallible>(answer(&request).map(|body| Full::new(Bytes::from(body))))
            }
        });
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        Self { url, asked, _runtime: runtime }
    }

    /// The requests so far whose target has `part` in it.
    pub fn asked(&self, part: &str) -> Vec<Asked> {
        self.asked.lock().unwrap().iter().filter(|asked| asked.target.contains(part)).cloned().collect()
    }
}
