//! The tests' app.
//!
//! `lab-app serve PORT...` answers HTTP with its pod's name, and finishes its requests on SIGTERM. It answers 503
//! while `/tmp/unready` exists. `lab-app load HOST:PORT` calls on new connections until `/tmp/stop` exists, then prints
//! its counts.

use std::{path::Path, time::Duration};

use anyhow::{Context, bail, ensure};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let termination = moorline_process::termination()?;
    let requests = TaskTracker::new();
    let work = async {
        match arguments.split_first() {
            Some((verb, ports)) if verb == "serve" => {
                futures::future::try_join_all(ports.iter().map(|port| serve(port, &requests))).await?;
            }
            Some((verb, [address])) if verb == "load" => load(address).await,
            _ => bail!("usage: lab-app serve [HOST:]PORT... | load HOST:PORT"),
        }
        std::future::pending().await
    };
    tokio::select! {
        outcome = work => return outcome,
        () = termination => {}
    }
    requests.close();
    let _ = timeout(Duration::from_secs(2), requests.wait()).await;
    Ok(())
}

async fn serve(port: &str, requests: &TaskTracker) -> anyhow::Result<()> {
    let listener = TcpListener::bind(if port.contains(':') { port.into() } else { format!("0.0.0.0:{port}") }).await?;
    loop {
        requests.spawn(answer(listener.accept().await?.0));
    }
}

async fn answer(mut stream: TcpStream) -> anyhow::Result<()> {
    let (mut reader, mut head) = (BufReader::new(&mut stream), String::new());
    while !head.ends_with("\r\n\r\n") {
        ensure!(reader.read_line(&mut head).await? > 0);
    }
    // Long enough that a shutdown finds requests under way.
    sleep(Duration::from_millis(20)).await;
    let lacks_its_parts = head.starts_with("GET /probe")
        && !(head.contains("/probe?deep=1 ") && head.to_lowercase().contains("x-probe: yes"));
    let status = if Path::new("/tmp/unready").exists() || lacks_its_parts { "503 Unready" } else { "200 OK" };
    let body =
        format!("hello from {} port {}\n", std::env::var("HOSTNAME").unwrap_or_default(), stream.local_addr()?.port());
    let response = format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{body}", body.len());
    Ok(stream.write_all(response.as_bytes()).await?)
}

async fn load(address: &str) {
    let call = async || {
        let (mut stream, mut answer) = (TcpStream::connect(address).await?, String::new());
        stream.write_all(b"GET / HTTP/1.1\r\nhost: app\r\n\r\n").await?;
        stream.read_to_string(&mut answer).await?;
        answer.contains("hello from").then_some(()).with_context(|| format!("answered {answer:?}"))
    };
    let (mut good, mut failed) = (0, 0);
    while !Path::new("/tmp/stop").exists() {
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
