//! A proxy in front of a real Consul, which notes what passes, and can answer some requests in its place.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, Either, Full};
use hyper::{body::Incoming, server::conn::http1, service::service_fn};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioIo},
};
use tokio::{net::TcpListener, runtime::Runtime};

use crate::{consul::Consul, stub::Asked};

pub struct Front {
    pub url: String,
    proxy: Arc<Proxy>,
    _runtime: Runtime,
}

/// Gives the answer that the test has for a request, or `None` to let Consul answer.
type OwnAnswer = dyn Fn(&Asked) -> Option<Response<Vec<u8>>> + Send + Sync;

/// What the connections of one [`Front`] share.
struct Proxy {
    consul_url: String,
    client: Client<HttpConnector, Full<Bytes>>,
    own_answer: Box<OwnAnswer>,
    /// The path and query of every request so far.
    targets: Mutex<Vec<String>>,
    consuls_answers: Mutex<Vec<ConsulsAnswer>>,
}

struct ConsulsAnswer {
    target: String,
    headers: HeaderMap,
}

impl Proxy {
    async fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> anyhow::Result<Response<Either<Full<Bytes>, Incoming>>> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        let target = head.uri.to_string();
        self.targets.lock().unwrap().push(target.clone());

        let asked = Asked {
            method: head.method.to_string(),
            target: target.clone(),
            body: String::from_utf8_lossy(&body).into(),
        };
        if let Some(response) = (self.own_answer)(&asked) {
            return Ok(response.map(|body| Either::Left(Full::new(Bytes::from(body)))));
        }

        head.uri = format!("{}{target}", self.consul_url).parse()?;
        let response = self.client.request(Request::from_parts(head, Full::new(body))).await?;
        self.consuls_answers.lock().unwrap().push(ConsulsAnswer { target, headers: response.headers().clone() });
        Ok(response.map(Either::Right))
    }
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
        let proxy = Arc::new(Proxy {
            consul_url: consul.url.clone(),
            client: Client::builder(TokioExecutor::new()).build_http(),
            own_answer: Box::new(answer),
            targets: Mutex::default(),
            consuls_answers: Mutex::default(),
        });
        let shared = proxy.clone();
        let service = service_fn(move |request| shared.clone().answer(request));

        let runtime = Runtime::new().unwrap();
        let listener = runtime.block_on(TcpListener::bind(("127.0.0.1", port))).unwrap();
        runtime.spawn(async move {
            while let Ok((stream, _)) = listener.accept().await {
                tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service.clone()));
            }
        });
        Self { url: format!("http://127.0.0.1:{port}"), proxy, _runtime: runtime }
    }

    /// How many requests so far had a target with `part` in it.
    pub fn count(&self, part: &str) -> usize {
        self.proxy.targets.lock().unwrap().iter().filter(|target| target.contains(part)).count()
    }

    /// The values of a header, in Consul's answers to the requests whose target has `part` in it.
    pub fn answered_with(&self, part: &str, header: &str) -> Vec<String> {
        let mut values = Vec::new();
        for answer in self.proxy.consuls_answers.lock().unwrap().iter() {
            if answer.target.contains(part)
                && let Some(value) = answer.headers.get(header)
            {
                values.push(value.to_str().unwrap().to_owned());
            }
        }
        values
    }
}
