//! Reads a caller's requests, hands each to a [`Handler`], and writes the replies.

mod driver;

use std::{
    any::Any,
    convert::Infallible,
    net::IpAddr,
    pin::{Pin, pin},
    sync::Arc,
};

use bytes::Bytes;
use futures::future::BoxFuture;
use http::{HeaderValue, Request, Response, header::TE, request::Parts};
use hyper::{
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use moorline_model::routing::access_log::AccessLog;
use tokio_util::sync::CancellationToken;

use self::driver::{Driver, EMPTY_LINE, End};
use super::{
    CONNECTION_WINDOW, MAX_HEAD_BYTES, MAX_HEADERS, SEND_BUFFER, STREAM_WINDOW,
    access_log::Logged,
    caller::Caller,
    detect::Version,
    gathered_writes::GatheredWrites,
    grpc_bridge,
    in_flight::InFlight,
    message,
    pool::Lease,
    refusal::{Reason, Refusal},
    request_body::RequestBody,
    response_body::ResponseBody,
    shared_socket::SharedSocket,
    watchdog::Watchdog,
};
use crate::{
    metrics::traffic::Tally,
    metrics::{METRICS, Meter, Peer},
    net::{
        relay::{self, Remote},
        socket::Socket,
    },
};

/// An HTTP/2 caller waits with further streams until one of these has ended.
const MAX_CONCURRENT_STREAMS: u32 = 1024;

/// Decides what becomes of each request of one connection.
pub trait Handler: Send + Sync {
    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>>;

    /// The access log while it is on, with the address of this connection's caller.
    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)>;

    /// Where a request counts that is refused before this handler has seen it.
    fn tally(&self) -> Option<Tally> {
        None
    }
}

/// A request that waits for its answer.
pub struct Exchange {
    pub head: Arc<Parts>,
    pub body: RequestBody,
    pub in_flight: Arc<InFlight>,
}

/// What must last until a response has ended.
pub struct Reply {
    pub lease: Lease,
    pub watchdog: Watchdog,
    /// The request's places under the handler's own limits.
    pub _permits: Option<Box<dyn Any + Send + Sync>>,
}

/// Serves the connection until it ends. Once `draining` is cancelled, it ends as soon as its requests have.
pub async fn serve(
    socket: Socket,
    version: Version,
    handler: Arc<dyn Handler>,
    peer: Peer<'_>,
    draining: &CancellationToken,
) {
    let meter = METRICS.opened(peer);
    let socket = SharedSocket::new(socket);
    let caller = Caller::new(METRICS.request_meter(peer), draining.child_token());
    let mut driver = Driver::new(&socket, &caller, &meter, version);

    // hyper's state is on the heap, so that an idle connection need not have room for it.
    if version == Version::Http2 {
        let end = Box::pin(serve_http_2(&mut driver, &socket, &handler, &caller)).await;
        return driver.finish(end).await;
    }
    socket.state().http_1_caller = Some(caller.clone());
    let end = loop {
        match Box::pin(serve_http_1(&mut driver, &socket, &handler, &caller)).await {
            End::Idle => {}
            end => break end,
        }
        if let Some(end) = driver.await_request().await {
            break end;
        }
    };

    let upgrade = caller.state().upgrade.take();
    match upgrade {
        Some(reply) if end.is_orderly() => {
            drop(driver);
            let Some(socket) = socket.take() else { return };
            Box::pin(tunnel(socket, reply, peer, &meter)).await;
        }
        _ => driver.finish(end).await,
    }
}

async fn serve_http_2(
    driver: &mut Driver<'_>,
    socket: &SharedSocket,
    handler: &Arc<dyn Handler>,
    caller: &Arc<Caller>,
) -> End {
    let (handler, caller) = (handler.clone(), caller.clone());
    let service = service_fn(move |request| Box::pin(answer(request, handler.clone(), caller.clone())));
    let connection = http2::Builder::new(TokioExecutor::new())
        .auto_date_header(false)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .max_concurrent_streams(MAX_CONCURRENT_STREAMS)
        .max_pending_accept_reset_streams(MAX_CONCURRENT_STREAMS as usize)
        .max_header_list_size(MAX_HEAD_BYTES as u32)
        .max_send_buf_size(SEND_BUFFER)
        .serve_connection(TokioIo::new(GatheredWrites::new(socket.clone())), service);
    let mut connection = pin!(connection);
    let end = driver.run(|context, must_close| {
        if must_close {
            connection.as_mut().graceful_shutdown();
        }
        connection.as_mut().poll(context)
    });
    end.await
}

/// Leaves the socket open, with all that hyper has not used of what it has read.
async fn serve_http_1(
    driver: &mut Driver<'_>,
    socket: &SharedSocket,
    handler: &Arc<dyn Handler>,
    caller: &Arc<Caller>,
) -> End {
    let (handler, caller) = (handler.clone(), caller.clone());
    let service = service_fn(move |request| Box::pin(answer(request, handler.clone(), caller.clone())));
    let mut connection = http1::Builder::new()
        .auto_date_header(false)
        .half_close(true)
        .header_read_timeout(None)
        .preserve_header_case(true)
        .max_headers(MAX_HEADERS)
        .max_header_size(MAX_HEAD_BYTES)
        .max_buf_size(MAX_HEAD_BYTES)
        .serve_connection(TokioIo::new(socket.clone()), service);
    let end = driver.run_until_idle(|context, must_close| {
        if must_close {
            Pin::new(&mut connection).graceful_shutdown();
        }
        connection.poll_without_shutdown(context)
    });
    let end = end.await;
    let unused = connection.into_parts().read_buf;
    match end {
        // hyper's next state would take an empty line for the start of a request, and wait for the rest.
        End::Idle => socket.unread(unused.strip_prefix(EMPTY_LINE).unwrap_or(&unused)),
        _ => socket.unread(&unused),
    }
    end
}

async fn answer(
    request: Request<Incoming>,
    handler: Arc<dyn Handler>,
    caller: Arc<Caller>,
) -> Result<Response<ResponseBody>, Infallible> {
    let (head, body) = request.into_parts();
    let is_grpc = message::is_grpc(&head.headers);
    let logged = handler.access_log().map(|(log, address)| Logged::new(log, address, &head));
    let in_flight = InFlight::begin(&caller, &head, logged);
    let response = match pass_on(head, body, &*handler, &in_flight).await {
        Ok(response) => response,
        Err(refusal) => {
            in_flight.note_refusal(&refusal);
            refusal.reply(caller.meter.peer(), is_grpc).map(|text| ResponseBody::text(text, in_flight.clone()))
        }
    };
    in_flight.note_response(response.status(), response.headers());
    Ok(response)
}

async fn pass_on(
    mut head: Parts,
    body: Incoming,
    handler: &dyn Handler,
    in_flight: &Arc<InFlight>,
) -> Result<Response<ResponseBody>, Refusal> {
    if !in_flight.has_room() {
        if let Some(tally) = handler.tally() {
            in_flight.count_in(tally);
        }
        return Err(Refusal::new(Reason::Limit, "it has too many requests in flight"));
    }
    message::accept_request(&mut head)?;
    let (method, version) = (head.method.clone(), head.version);
    let wants_tunnel = message::wants_tunnel(&head);
    let needs_bridge = grpc_bridge::is_needed_by(&head);
    if needs_bridge {
        // gRPC servers refuse a request without this.
        head.headers.insert(TE, HeaderValue::from_static("trailers"));
    }

    let body = RequestBody::new(body, in_flight);
    let (response, mut reply) =
        handler.handle(Exchange { head: Arc::new(head), body, in_flight: in_flight.clone() }).await?;
    let (mut head, body) = response.into_parts();
    let is_from_http_2 = head.version == http::Version::HTTP_2;
    message::accept_response(&mut head, version);
    if needs_bridge && is_from_http_2 {
        let body = ResponseBody::from_upstream(body, reply, in_flight.clone());
        let whole = Box::pin(grpc_bridge::gather(&mut head, body)).await?;
        return Ok(Response::from_parts(head, ResponseBody::text(whole, in_flight.clone())));
    }
    if !message::opens_tunnel(&method, head.status) {
        return Ok(Response::from_parts(head, ResponseBody::from_upstream(body, reply, in_flight.clone())));
    }

    if !wants_tunnel {
        return Err(Refusal::new(Reason::Reset, "the server has switched protocols without being asked"));
    }
    reply.watchdog.stop_timeouts();
    reply.lease.stop_following_caller();
    in_flight.caller.state().upgrade = Some(reply);
    Ok(Response::from_parts(head, ResponseBody::text(Bytes::new(), in_flight.clone())))
}

/// Carries the bytes of an upgraded connection, for as long as its request would still be allowed.
async fn tunnel(mut caller: Socket, reply: Reply, peer: Peer<'_>, meter: &Meter) {
    let Some(mut server) = reply.lease.into_socket().await else { return relay::reset(caller.socket()) };
    let (app, remote) = match peer {
        Peer::Caller(_) => (&mut server, &mut caller),
        Peer::Upstream(_) => (&mut caller, &mut server),
    };
    tokio::select! {
        biased;
        refusal = reply.watchdog => refusal.report(peer),
        _ = relay::go_on(app, remote, peer, meter) => return,
    }
    relay::reset(caller.socket());
    relay::reset(server.socket());
}

#[cfg(test)]
mod tests;
