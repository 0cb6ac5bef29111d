//! A caller must not be able to tell that its idle connection has been taken from hyper.

use std::time::Duration;

use anyhow::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    task::{JoinHandle, yield_now},
    time,
};

use super::*;
use crate::{layer_seven::IDLE_BUFFERS, net::tls_stream::tests::sockets};

/// Refuses each request with its path.
struct NamesThePath;

impl Handler for NamesThePath {
    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(async move { Err(Refusal::new(Reason::BadRequest, format!("<{}>", exchange.head.uri.path()))) })
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        None
    }
}

struct Served {
    client: TcpStream,
    handler: Arc<dyn Handler>,
    draining: CancellationToken,
    task: JoinHandle<()>,
}

impl Served {
    async fn start() -> Result<Self> {
        let (client, socket) = sockets().await?;
        let handler: Arc<dyn Handler> = Arc::new(NamesThePath);
        let draining = CancellationToken::new();
        let (its_handler, its_draining) = (handler.clone(), draining.clone());
        let task = tokio::spawn(async move {
            serve(socket.into(), Version::Http1, its_handler, Peer::Upstream("api"), &its_draining).await;
        });
        Ok(Self { client, handler, draining, task })
    }

    /// Sends `bytes`, and reads up to the answer for `path`.
    async fn exchange(&mut self, bytes: &str, path: &str) -> Result<()> {
        self.client.write_all(bytes.as_bytes()).await?;
        let mut answer = String::new();
        while !answer.ends_with(&format!("<{path}>\n")) {
            answer.push(self.client.read_u8().await?.into());
        }
        assert!(!answer.contains("connection: close"), "{answer}");
        Ok(())
    }

    /// Beside this test and the connection's task, only hyper holds the handler.
    fn is_with_hyper(&self) -> bool {
        Arc::strong_count(&self.handler) > 2
    }

    async fn pass(time: Duration) {
        time::pause();
        time::advance(time).await;
        time::resume();
        // The timer fires within the clock's next millisecond.
        time::sleep(Duration::ZERO).await;
        yield_now().await;
    }

    async fn stay_idle(&self) {
        for _ in 0..3 {
            Self::pass(IDLE_BUFFERS * 2).await;
        }
    }
}

#[tokio::test]
async fn an_idle_connection_gives_up_its_buffers_and_serves_on() -> Result<()> {
    let mut served = Served::start().await?;
    for path in ["/first", "/second", "/third"] {
        served.exchange(&format!("GET {path} HTTP/1.1\r\nhost: api\r\n\r\n"), path).await?;
        assert!(served.is_with_hyper());
        served.stay_idle().await;
        assert!(!served.is_with_hyper());
    }
    Ok(())
}

#[tokio::test]
async fn an_empty_line_after_a_request_leaves_the_connection_idle() -> Result<()> {
    let mut served = Served::start().await?;
    for path in ["/first", "/second"] {
        served.exchange(&format!("GET {path} HTTP/1.1\r\nhost: api\r\n\r\n\r\n"), path).await?;
        served.stay_idle().await;
        assert!(!served.is_with_hyper());
    }
    Ok(())
}

#[tokio::test]
async fn the_start_of_the_next_request_outlasts_the_idle_time() -> Result<()> {
    let mut served = Served::start().await?;
    served.exchange("GET /first HTTP/1.1\r\nhost: api\r\n\r\nGET /sec", "/first").await?;
    served.stay_idle().await;
    served.exchange("ond HTTP/1.1\r\nhost: api\r\n\r\n", "/second").await
}

#[tokio::test]
async fn an_idle_connection_ends_in_good_order_with_the_drain_or_with_its_caller() -> Result<()> {
    for is_drained in [true, false] {
        let mut served = Served::start().await?;
        served.exchange("GET / HTTP/1.1\r\nhost: api\r\n\r\n", "/").await?;
        served.stay_idle().await;
        assert!(!served.is_with_hyper());

        if is_drained {
            served.draining.cancel();
        } else {
            served.client.shutdown().await?;
        }
        assert_eq!(served.client.read_to_end(&mut Vec::new()).await?, 0);
        served.task.await?;
    }
    Ok(())
}
