//! `lab-app load` and `load-grpc`: call without a pause, and count what fails. `requests` is closed on SIGTERM.

use std::{path::Path, time::Duration};

use anyhow::ensure;
use bytes::Bytes;
use http::Request;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http2::{self, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

pub async fn of_http(address: String, requests: TaskTracker) {
    repeat(|| get(&address), requests).await;
}

pub async fn of_grpc(address: String, requests: TaskTracker) -> anyhow::Result<()> {
    let stream = TokioIo::new(TcpStream::connect(&address).await?);
    let (sender, connection) = http2::handshake(TokioExecutor::new(), stream).await?;
    tokio::spawn(connection);
    repeat(|| check_health(sender.clone()), requests).await;
    Ok(())
}

async fn get(address: &str) -> anyhow::Result<()> {
    let mut stream = TcpStream::connect(address).await?;
    let mut answer = String::new();
    stream.write_all(b"GET / HTTP/1.1\r\nhost: app\r\n\r\n").await?;
    stream.read_to_string(&mut answer).await?;
    ensure!(answer.contains("hello from"), "answered {answer:?}");
    Ok(())
}

async fn check_health(mut sender: SendRequest<Full<Bytes>>) -> anyhow::Result<()> {
    let empty_message = Full::new(Bytes::from_static(&[0; 5]));
    let request = Request::post("http://app/grpc.health.v1.Health/Check").header("content-type", "application/grpc");
    let (head, body) = sender.send_request(request.header("te", "trailers").body(empty_message)?).await?.into_parts();
    let body = body.collect().await?;
    let status = body.trailers().and_then(|trailers| trailers.get("grpc-status"));
    ensure!(status.is_some_and(|status| status == "0"), "answered {:?}", head.headers);
    Ok(())
}

async fn repeat<F: Future<Output = anyhow::Result<()>>>(call: impl Fn() -> F, requests: TaskTracker) {
    let mut good = 0;
    let mut failed = 0;
    while !Path::new("/tmp/stop").exists() && !requests.is_closed() {
        match timeout(Duration::from_secs(10), call()).await.unwrap_or_else(|elapsed| Err(elapsed.into())) {
            Ok(()) if good == 0 => {
                good = 1;
                println!("flowing");
            }
            Ok(()) => good += 1,
            Err(error) => {
                failed += 1;
                println!("after {good}: {error}");
            }
        }
        sleep(Duration::from_millis(10)).await;
    }
    println!("good={good} failed={failed}");
}
