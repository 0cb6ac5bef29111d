//! A hard limit on the connections to each server. The pool has none: it dials whenever no connection is idle.

use std::{
    io::{self, IoSlice},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http::Uri;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper_util::{
    client::legacy::connect::{Connected, Connection, HttpConnector},
    rt::TokioIo,
};
use tokio::{
    net::TcpStream,
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tower::Service;

#[derive(Clone)]
pub(crate) struct Limited {
    tcp: HttpConnector,
    /// This is empty where there is no limit.
    limits: Arc<[ServerLimit]>,
}

struct ServerLimit {
    server: Uri,
    room: Arc<Semaphore>,
}

impl Limited {
    pub fn new(tcp: HttpConnector, servers: &[Uri], limit: Option<usize>) -> Self {
        let mut limits = Vec::new();
        if let Some(limit) = limit {
            for server in servers {
                limits.push(ServerLimit { server: server.clone(), room: Arc::new(Semaphore::new(limit)) });
            }
        }
        Self { tcp, limits: limits.into() }
    }
}

type Failure = <HttpConnector as Service<Uri>>::Error;

impl Service<Uri> for Limited {
    type Response = Counted;
    type Error = Failure;
    type Future = Pin<Box<dyn Future<Output = Result<Counted, Failure>> + Send>>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Failure>> {
        self.tcp.poll_ready(context)
    }

    fn call(&mut self, to: Uri) -> Self::Future {
        let limit = self.limits.iter().find(|limit| limit.server.authority() == to.authority());
        let room = limit.map(|limit| limit.room.clone());
        let dial = self.tcp.call(to);
        Box::pin(async move {
            let permit = match room {
                Some(room) => room.acquire_owned().await.ok(),
                None => None,
            };
            Ok(Counted { stream: dial.await?, _permit: permit })
        })
    }
}

/// A connection that gives its permit back when it closes.
pub(crate) struct Counted {
    stream: TokioIo<TcpStream>,
    _permit: Option<OwnedSemaphorePermit>,
}

impl Connection for Counted {
    fn connected(&self) -> Connected {
        self.stream.connected()
    }
}

impl Read for Counted {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, into)
    }
}

impl Write for Counted {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(context, bytes)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write_vectored(context, parts)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
