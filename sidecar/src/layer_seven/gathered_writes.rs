//! Sends the HTTP/2 frames that are ready at the same time in one write.
//!
//! h2 writes a request's head before another task hands it the body, and it writes each larger frame in two parts. Every
//! write costs both ends a system call.

use std::{
    io,
    pin::Pin,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::net::tls_stream::{RECORD, drain};

/// This has room for a frame of the usual greatest size, and for the small ones around it.
const MAX_GATHERED: usize = 2 * RECORD;
/// A flush lets other tasks go first at most this often, or a steady trickle of small frames would hold all of them back.
/// A gRPC request needs two such turns: one after its head, and one after its message.
const MAX_YIELDS: u8 = 4;

pub(super) struct GatheredWrites<S> {
    socket: S,
    /// This has no buffer while it is empty.
    gathered: Vec<u8>,
    has_grown_since_flush: bool,
    /// How often a flush has let other tasks go first since the last bytes were sent.
    yields: u8,
}

impl<S: AsyncWrite + Unpin> GatheredWrites<S> {
    pub fn new(socket: S) -> Self {
        Self { socket, gathered: Vec::new(), has_grown_since_flush: false, yields: 0 }
    }

    /// Bytes that fill a TLS record are worth a write of their own, so they wait for no others.
    fn should_gather_more(&self) -> bool {
        self.has_grown_since_flush && self.gathered.len() < RECORD && self.yields < MAX_YIELDS
    }

    fn send_gathered(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut unsent = Bytes::from(std::mem::take(&mut self.gathered));
        let outcome = drain(context, Pin::new(&mut self.socket), &mut unsent);
        self.gathered = unsent.into();
        ready!(outcome)?;
        self.has_grown_since_flush = false;
        self.yields = 0;
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for GatheredWrites<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        if self.gathered.len() + data.len() > MAX_GATHERED {
            ready!(self.send_gathered(context))?;
        }
        let taken = data.len().min(MAX_GATHERED);
        self.gathered.reserve_exact(taken);
        self.gathered.extend_from_slice(&data[..taken]);
        self.has_grown_since_flush = true;
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.should_gather_more() {
            self.has_grown_since_flush = false;
            self.yields += 1;
            // This waits for no time and no bytes. It only lets the tasks that are ready run first, and add their frames.
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        ready!(self.send_gathered(context))?;
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.send_gathered(context))?;
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for GatheredWrites<S> {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, into)
    }
}

#[cfg(test)]
mod tests {
    use std::{
        convert::Infallible,
        sync::{
            Arc,
            atomic::{AtomicUsize, Ordering::Relaxed},
        },
    };

    use anyhow::Result;
    use futures::FutureExt;
    use http::{HeaderMap, Request, Response};
    use http_body_util::{BodyExt, Full};
    use hyper::{body::Incoming, client, server, service::service_fn};
    use hyper_util::rt::{TokioExecutor, TokioIo};
    use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, duplex, join, split};
    use tokio_util::io::InspectWriter;

    use super::*;

    /// Gives the socket, and a count of the writes that reach it.
    fn counted(socket: DuplexStream) -> (GatheredWrites<impl AsyncRead + AsyncWrite + Unpin>, Arc<AtomicUsize>) {
        let writes = Arc::new(AtomicUsize::new(0));
        let count = writes.clone();
        let (reader, writer) = split(socket);
        let writer = InspectWriter::new(writer, move |_: &[u8]| {
            count.fetch_add(1, Relaxed);
        });
        (GatheredWrites::new(join(reader, writer)), writes)
    }

    async fn echo_with_trailers(
        request: Request<Incoming>,
    ) -> Result<Response<impl hyper::body::Body<Data = Bytes, Error = Infallible>>> {
        let message = request.into_body().collect().await?.to_bytes();
        let trailers = HeaderMap::from_iter([("grpc-status".parse()?, 0.into())]);
        Ok(Response::new(Full::new(message).with_trailers(std::future::ready(Some(Ok(trailers))))))
    }

    #[tokio::test]
    async fn a_call_takes_one_write_each_way() -> Result<()> {
        let (near, far) = duplex(1 << 20);
        let (near, callers_writes) = counted(near);
        let (far, servers_writes) = counted(far);
        let server = server::conn::http2::Builder::new(TokioExecutor::new());
        tokio::spawn(server.serve_connection(TokioIo::new(far), service_fn(echo_with_trailers)));
        let (mut sender, connection) = client::conn::http2::handshake(TokioExecutor::new(), TokioIo::new(near)).await?;
        tokio::spawn(connection);

        let mut call = async |size: usize| -> Result<[usize; 2]> {
            let message = Bytes::from(vec![7; size]);
            let response = sender.send_request(Request::post("http://api/").body(Full::new(message.clone()))?).await?;
            assert_eq!(response.into_body().collect().await?.to_bytes(), message);
            Ok([callers_writes.swap(0, Relaxed), servers_writes.swap(0, Relaxed)])
        };
        // The first call's writes include the exchange of settings.
        call(5).await?;
        for size in [5, 500, 4 << 10, 15 << 10] {
            assert_eq!(call(size).await?, [1, 1], "with {size} bytes");
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_trickle_of_small_frames_holds_none_back_for_long() -> Result<()> {
        let (near, _far) = duplex(1 << 20);
        let (mut near, writes) = counted(near);
        for _ in 0..3 * (MAX_YIELDS + 1) {
            near.write_all(&[7; 30]).await?;
            near.flush().now_or_never().transpose()?;
        }
        assert_eq!(writes.load(Relaxed), 3);
        Ok(())
    }

    #[tokio::test]
    async fn a_large_frame_leaves_at_once_and_in_one_write() -> Result<()> {
        let (near, _far) = duplex(1 << 20);
        let (mut near, writes) = counted(near);
        near.write_all(&[7; 9]).await?;
        near.write_all(&[7; RECORD]).await?;
        near.flush().now_or_never().expect("no yield")?;
        assert_eq!(writes.load(Relaxed), 1);
        Ok(())
    }

    #[tokio::test]
    async fn a_stalled_reader_holds_the_writer_up_and_later_gets_every_byte() -> Result<()> {
        const IN_THE_SOCKET: usize = 100;
        let (near, mut far) = duplex(IN_THE_SOCKET);
        let mut near = GatheredWrites::new(near);
        let sent: Vec<u8> = (0..5 * MAX_GATHERED).map(|index| (index % 251) as u8).collect();

        let mut taken = 0;
        while let Some(written) = near.write(&sent[taken..taken + 1000]).now_or_never() {
            taken += written?;
        }
        assert!(taken <= MAX_GATHERED + IN_THE_SOCKET, "it took {taken} bytes");
        assert!(near.gathered.capacity() <= MAX_GATHERED);

        let send_the_rest = async {
            near.write_all(&sent[taken..]).await?;
            near.shutdown().await
        };
        let mut received = Vec::new();
        tokio::try_join!(send_the_rest, far.read_to_end(&mut received))?;
        assert!(received == sent);
        assert_eq!(near.gathered.capacity(), 0);
        Ok(())
    }
}
