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
    /// Empty without a limit.
    room: Arc<[(Uri, Arc<Semaphore>)]>,
}

impl Limited {
    pub fn new(tcp: HttpConnector, servers: &[Uri], limit: Option<usize>) -> Self {
        let room = servers.iter().filter_map(|server| Some((server.clone(), Arc::new(Semaphore::new(limit?)))));
        Self { tcp, room: room.collect() }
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
        let room = self.room.iter().find(|(server, _)| server.authority() == to.authority());
        let (room, dial) = (room.map(|(_, room)| room.clone()), self.tcp.call(to));
        Box::pin(async move {
            let _place = if let Some(room) = room { room.acquire_owned().await.ok() } else { None };
            Ok(Counted { stream: dial.await?, _place })
        })
    }
}

/// Gives its place back when it closes.
pub(crate) struct Counted {
    stream: TokioIo<TcpStream>,
    _place: Option<OwnedSemaphorePermit>,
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
