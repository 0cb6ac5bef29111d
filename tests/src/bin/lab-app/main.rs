//! The tests' app.
//!
//! - `serve PORT...` answers HTTP with its pod's name, and finishes its requests on SIGTERM. It answers 503 while
//!   `/tmp/unready` exists. A port may be `HOST:PORT`, `tls:PORT`, or `grpc:PORT` for gRPC's health service.
//! - `load HOST:PORT` calls on new connections until `/tmp/stop` exists or it gets SIGTERM, then prints its counts.
//! - `load-grpc HOST:PORT` does the same with calls to gRPC's health service, all on one connection.
//! - `fetch-tls HOST:PORT` makes one HTTPS request, whatever the certificate, and prints the answer.
//! - `flood HOST:PORT COUNT` opens that many connections, and says nothing on them.
//! - `resolve NAME COUNT` looks a name up that many times through the C library, and prints how many addresses each gave.

mod load;
mod serve;

use std::time::Duration;

use anyhow::{Context, bail};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serve::serve;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::{sleep, timeout},
};
use tokio_rustls::TlsConnector;
use tokio_util::task::TaskTracker;

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let termination = moorline_process::termination()?;
    // A flood needs more descriptors than the soft limit allows.
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?;
    let requests = TaskTracker::new();
    let work = async {
        match arguments.split_first() {
            Some((verb, ports)) if verb == "serve" => {
                futures::future::try_join_all(ports.iter().map(|port| serve(port, &requests))).await?;
            }
            Some((verb, [address])) if verb == "load" => {
                requests.spawn(load::of_http(address.clone(), requests.clone()));
            }
            Some((verb, [address])) if verb == "load-grpc" => {
                requests.spawn(load::of_grpc(address.clone(), requests.clone()));
            }
            Some((verb, [address])) if verb == "fetch-tls" => return fetch_tls(address).await,
            Some((verb, [address, count])) if verb == "flood" => flood(address, count.parse()?).await?,
            Some((verb, [name, count])) if verb == "resolve" => return resolve(name, count.parse()?).await,
            _ => bail!(
                "usage: lab-app serve PORT... | load[-grpc] HOST:PORT | fetch-tls HOST:PORT | flood HOST:PORT COUNT | resolve NAME COUNT"
            ),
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

async fn resolve(name: &str, count: usize) -> anyhow::Result<()> {
    for _ in 0..count {
        match tokio::net::lookup_host((name, 0)).await {
            Ok(addresses) => println!("{}", addresses.count()),
            Err(error) => println!("{error}"),
        }
    }
    Ok(())
}

/// BusyBox's `wget` has no cipher suite in common with `serve`.
async fn fetch_tls(address: &str) -> anyhow::Result<()> {
    let connector = TlsConnector::from(moorline_identity::unchecked_client()?);
    let mut stream = connector.connect("app".try_into()?, TcpStream::connect(address).await?).await?;
    stream.write_all(b"GET / HTTP/1.1\r\nhost: app\r\n\r\n").await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    println!("{answer}");
    Ok(())
}

async fn flood(address: &str, count: usize) -> anyhow::Result<()> {
    let address = tokio::net::lookup_host(address).await?.next().context("no address")?;
    let mut held = Vec::new();
    for _ in 0..count {
        held.extend(TcpStream::connect(address).await);
        sleep(Duration::from_millis(2)).await;
    }
    println!("holding {}", held.len());
    std::future::pending().await
}
