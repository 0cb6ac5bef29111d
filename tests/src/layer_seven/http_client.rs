//! One kept HTTP connection. It is never opened again, so a test sees when it ends.

use std::{collections::BTreeMap, sync::LazyLock, time::Duration};

use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::{http1, http2};
use hyper_util::rt::{TokioExecutor, TokioIo};
use serde_json::Value;
use tokio::{net::TcpStream, runtime::Runtime};

use super::http_app::as_text;

const PATIENCE: Duration = Duration::from_secs(60);

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

pub struct HttpClient(Sender);

enum Sender {
    Http1(http1::SendRequest<Full<Bytes>>),
    Http2(http2::SendRequest<Full<Bytes>>),
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: BTreeMap<String, String>,
    pub body: String,
    /// What an `HttpApp` has seen, or null if the answer is not one's.
    pub seen: Value,
}

impl Answer {
    /// The header's value, which is empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    /// The name of the app that has answered, which is empty if none has.
    pub fn app(&self) -> String {
        self.seen["app"].as_str().unwrap_or_default().into()
    }
}

async fn connect(port: u16) -> std::io::Result<TokioIo<TcpStream>> {
    let stream = TcpStream::connect(("127.0.0.1", port)).await?;
    stream.set_nodelay(true)?;
    Ok(TokioIo::new(stream))
}

impl HttpClient {
    pub fn http_1(port: u16) -> Self {
        Self::try_http_1(port).expect("a connection")
    }

    /// Gives `None` if the connection is refused, or is reset at once.
    pub fn try_http_1(port: u16) -> Option<Self> {
        let (sender, connection) =
            RUNTIME.block_on(async { http1::handshake(connect(port).await.ok()?).await.ok() })?;
        RUNTIME.spawn(connection);
        Some(Self(Sender::Http1(sender)))
    }

    pub fn http_2(port: u16) -> Self {
        let handshake = async { http2::handshake(TokioExecutor::new(), connect(port).await.unwrap()).await.unwrap() };
        let (sender, connection) = RUNTIME.block_on(handshake);
        RUNTIME.spawn(connection);
        Self(Sender::Http2(sender))
    }

    /// Another handle on an HTTP/2 connection.
    pub fn share(&self) -> Self {
        let Sender::Http2(sender) = &self.0 else { panic!("only HTTP/2 carries requests side by side") };
        Self(Sender::Http2(sender.clone()))
    }

    #[track_caller]
    pub fn get(&mut self, path: &str) -> Answer {
        self.get_with(path, &[])
    }

    #[track_caller]
    pub fn get_with(&mut self, path: &str, headers: &[(&str, &str)]) -> Answer {
        self.send("GET", path, headers, Vec::new()).expect("an answer")
    }

    pub fn send(
        &mut self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: Vec<u8>,
    ) -> anyhow::Result<Answer> {
        let mut request = match self.0 {
            Sender::Http1(_) => Request::builder().uri(path).header("host", "shop.test"),
            Sender::Http2(_) => Request::builder().uri(format!("http://shop.test{path}")),
        };
        for (name, value) in headers {
            request = request.header(*name, *value);
        }
        let request = request.method(method).body(Full::new(body.into()))?;
        let exchange = async {
            let response = match &mut self.0 {
                Sender::Http1(sender) => {
                    sender.ready().await?;
                    sender.send_request(request).await?
                }
                Sender::Http2(sender) => sender.send_request(request).await?,
            };
            let (head, body) = response.into_parts();
            let body = String::from_utf8_lossy(&body.collect().await?.to_bytes()).into_owned();
            let seen = serde_json::from_str(&body).unwrap_or_default();
            Ok(Answer { status: head.status.as_u16(), headers: as_text(&head.headers), body, seen })
        };
        RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, exchange).await? })
    }
}
