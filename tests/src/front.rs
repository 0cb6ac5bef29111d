//! A proxy before a real Consul, which notes what passes, and can answer some requests in its place.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Either, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::Client,
    rt::{TokioExecutor, TokioIo},
};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{consul::Consul, stub::Asked};

pub struct Front {
    pub url: String,
    targets: Arc<Mutex<Vec<String>>>,
    /// The target of each request that Consul has answered, with the answer's headers.
    answered: Arc<Mutex<Vec<(String, HeaderMap)>>>,
    _runtime: Runtime,
}

impl Front {
    pub fn start(consul: &Consul, port: u16) -> Self {
        Self::answering(consul, port, |_| None)
    }

    /// Consul gets the requests for which `answer` has none.
    pub fn answering(
        consul: &Consul,
        port: u16,
        answer: impl Fn(&Asked) -> Option<Response<Vec<u8>>> + Send + Sync + 'static,
    ) -> Self {
        let targets = Arc::<Mutex<Vec<_>>>::default();
        let answered = Arc::<Mutex<Vec<_>>>::default();
        let client = Client::builder(TokioExecutor::new()).build_http();
        let shared = Arc::new((consul.url.clone(), client, answer, targets.clone(), answered.clone()));
        let forward = service_fn(move |request: Request<Incoming>| {
            let shared = shared.clone();
            async move {
                let (consul_url, client, answer, targets, answered) = &*shared;
                let (mut head, body) = request.into_parts();
                let target = head.uri.to_string();
                let body = body.collect().await?.to_bytes();
                targets.lock().unwrap().push(target.clone());
                let text = String::from_utf8_lossy(&body).into();
                if let Some(own) =
                    answer(&Asked { method: head.method.to_string(), target: target.clone(), body: text })
                {
                    return Ok(own.map(|body| Either::Left(Full::new(Bytes::from(body)))));
                }
                head.uri = format!("{consul_url}{target}").parse()?;
                let response = client.request(Request::from_parts(head, Full::new(body))).await?;
                answered.lock().unwrap().push((target, response.headers().clone()));
                anyhow::Ok(response.map(Either::Right))
            }
        });

        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), forward.clone()));
            }
        });
        Self { url: format!("http://127.0.0.1:{port}"), targets, answered, _runtime: runtime }
    }

    /// How many requests so far had a target with `part` in it.
    pub fn count(&self, part: &str) -> usize {
        self.targets.lock().unwrap().iter().filter(|target| target.contains(part)).count()
    }

    /// The values of a header, in Consul's answers to those requests.
    pub fn answered_with(&self, part: &str, header: &str) -> Vec<String> {
        let answered = self.answered.lock().unwrap();
        let headers = answered.iter().filter(|(target, _)| target.contains(part)).map(|(_, headers)| headers);
        headers.filter_map(|headers| Some(headers.get(header)?.to_str().ok()?.to_owned())).collect()
    }
}
