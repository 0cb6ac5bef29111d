//! The open connections to one server.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use anyhow::bail;
use http::{Response, Version, request::Parts};
use hyper::body::Incoming;
use moorline_model::routing::protocol::Protocol;
use tokio::{sync::Notify, time::Instant};

use super::{
    CONNECTION_WINDOW, IDLE_BUFFERS, STREAM_WINDOW,
    caller::Caller,
    client::{Http1, Http2, SendError},
    message,
    refusal::Refusal,
    server::Exchange,
};
use crate::net::{memory_guard::HTTP_GUARD, socket::Socket};

/// With no more streams than this, those whose receivers stall cannot fill the connection's window and hold up the rest.
const MAX_STREAMS: usize = (CONNECTION_WINDOW / STREAM_WINDOW) as usize - 1;
/// Servers close idle connections after two seconds and more. A request that changes something cannot be repeated if
/// it meets that close, so it takes only a connection that is fresher than this.
const FRESH: Duration = Duration::from_secs(1);
/// A close that was on its way when a request was sent arrives within this time.
const ROUND_TRIP: Duration = Duration::from_millis(250);
/// A server that has answered HTTP/2 with HTTP/1 is not asked again for this long.
const WITHOUT_HTTP_2: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pool {
    state: Mutex<State>,
    /// Requests that come together wait for one new HTTP/2 connection.
    opening_http_2: tokio::sync::Mutex<()>,
    has_idle: Notify,
}

#[derive(Default)]
struct State {
    /// The last has been idle for the shortest time.
    idle: Vec<(Http1, Instant)>,
    /// These HTTP/1 connections have been idle for longer still, and hyper has no buffers for them.
    long_idle: Vec<(Socket, Instant)>,
    multiplexed: Vec<(Http2, Instant)>,
    lacks_http_2_until: Option<Instant>,
    last_failure: Option<(Instant, String)>,
}

impl State {
    /// Closes those that have been idle for `patience`, or whose server has spoken or closed.
    fn close_long_idle(&mut self, patience: Duration) {
        for (mut socket, since) in std::mem::take(&mut self.long_idle) {
            if since.elapsed() < patience && socket.is_open_and_silent() {
                self.long_idle.push((socket, since));
            } else {
                socket.close();
            }
        }
    }
}

/// One request's hold on a connection. An HTTP/1 connection goes back to its pool when this is dropped.
pub struct Lease {
    pool: Arc<Pool>,
    /// This is `None` only once the lease has ended.
    connection: Option<Connection>,
    was_idle: bool,
    is_reusable: bool,
    caller: Option<Arc<Caller>>,
}

enum Connection {
    Http1(Http1),
    Http2(Http2),
}

/// Whether a request is to travel as HTTP/2. It does if the caller or Consul says so, because an older sidecar hands the
/// bytes to the app as they come, and Consul's `http` often stands for a gRPC app too.
pub fn prefers_http_2(head: &Parts, protocol: Protocol) -> bool {
    (head.version == Version::HTTP_2 || protocol.is_http_2()) && !message::wants_tunnel(head)
}

impl Pool {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives a connection for the request, in the version that the server speaks. `dial` opens a new one.
    pub async fn lease<F>(
        self: &Arc<Self>,
        head: &Parts,
        protocol: Protocol,
        dial: impl Fn() -> F,
    ) -> anyhow::Result<Lease>
    where
        F: Future<Output = anyhow::Result<Socket>>,
    {
        let lease = |connection, was_idle| Lease {
            pool: self.clone(),
            connection: Some(connection),
            was_idle,
            is_reusable: false,
            caller: None,
        };
        if prefers_http_2(head, protocol) && !self.lacks_http_2() {
            let found = match self.multiplexed() {
                Some(open) => Some(open),
                // Dialling needs much memory, which on the heap is freed once the connection is open.
                None => Box::pin(self.open_http_2(head, &dial)).await?,
            };
            if let Some(connection) = found {
                return Ok(lease(Connection::Http2(connection), false));
            }
        }
        if let Some(connection) = self.take_idle(head.method.is_safe()) {
            return Ok(lease(Connection::Http1(connection), true));
        }
        if !head.method.is_safe() {
            // Each burst of such requests would otherwise leave its own connections behind.
            self.state().close_long_idle(Duration::ZERO);
        } else if let Some(socket) = self.take_long_idle() {
            return Ok(lease(Connection::Http1(Box::pin(Http1::open(socket)).await?), true));
        }
        let open = async { Http1::open(dial().await?).await };
        Ok(lease(Connection::Http1(Box::pin(open).await?), false))
    }

    /// Sends a request that has no other server to go to. `server` is what to call that one in a refusal.
    pub async fn deliver<F>(
        self: &Arc<Self>,
        exchange: &Exchange,
        protocol: Protocol,
        dial: impl Fn() -> F,
        server: &str,
    ) -> Result<(Response<Incoming>, Lease), Refusal>
    where
        F: Future<Output = anyhow::Result<Socket>>,
    {
        let mut repeats = 0;
        loop {
            let lease = self.lease(&exchange.head, protocol, &dial).await;
            let mut lease = lease.map_err(|error| Refusal::unreachable(&error))?;
            match lease.send(exchange).await {
                Ok(response) => return Ok((response, lease)),
                Err(error) if error.is_repeated_after(repeats) && exchange.body.rewind() => repeats += 1,
                Err(error) => return Err(error.into_refusal(server)),
            }
        }
    }

    fn lacks_http_2(&self) -> bool {
        self.state().lacks_http_2_until.is_some_and(|until| Instant::now() < until)
    }

    fn multiplexed(&self) -> Option<Http2> {
        let mut state = self.state();
        state.multiplexed.retain(|(connection, _)| !connection.sender.is_closed());
        let has_room =
            |connection: &Http2| Arc::strong_count(&connection.streams) <= MAX_STREAMS.min(connection.servers_limit());
        let (connection, last_used) = state.multiplexed.iter_mut().find(|(connection, _)| has_room(connection))?;
        *last_used = Instant::now();
        Some(connection.clone())
    }

    /// Gives `None` if the request is to travel as HTTP/1.1 instead.
    async fn open_http_2<F>(&self, head: &Parts, dial: &impl Fn() -> F) -> anyhow::Result<Option<Http2>>
    where
        F: Future<Output = anyhow::Result<Socket>>,
    {
        let began = Instant::now();
        let _turn = self.opening_http_2.lock().await;
        if self.lacks_http_2() {
            return Ok(None);
        }
        if let Some(opened_meanwhile) = self.multiplexed() {
            return Ok(Some(opened_meanwhile));
        }
        // Without this, each waiting request would take a whole connect timeout of its own.
        if let Some((failed_at, cause)) = &self.state().last_failure
            && *failed_at > began
        {
            bail!("{cause}");
        }

        let note_failure =
            |error: &anyhow::Error| self.state().last_failure = Some((Instant::now(), format!("{error:#}")));
        let socket = dial().await.inspect_err(note_failure)?;
        match Http2::open(socket).await {
            Ok(Some(connection)) => {
                self.state().multiplexed.push((connection.clone(), Instant::now()));
                Ok(Some(connection))
            }
            Ok(None) => {
                self.state().lacks_http_2_until = Some(Instant::now() + WITHOUT_HTTP_2);
                Ok(None)
            }
            // Some HTTP/1 servers close without a word. Nothing is learnt from that, as a server that is starting does too.
            Err(_) if !message::is_grpc(&head.headers) => Ok(None),
            Err(error) => Err(error).inspect_err(note_failure),
        }
    }

    fn take_idle(&self, may_arrive_twice: bool) -> Option<Http1> {
        let mut state = self.state();
        loop {
            let (connection, idle_since) = state.idle.pop()?;
            if connection.sender.is_ready() && (may_arrive_twice || idle_since.elapsed() < FRESH) {
                return Some(connection);
            }
        }
    }

    fn take_long_idle(&self) -> Option<Socket> {
        let mut state = self.state();
        loop {
            let (mut socket, _) = state.long_idle.pop()?;
            if socket.is_open_and_silent() {
                return Some(socket);
            }
        }
    }

    fn give_back(self: &Arc<Self>, mut connection: Http1) {
        if connection.half_close.is_asked() || connection.sender.is_closed() || !HTTP_GUARD.has_room() {
            return;
        }
        if connection.sender.is_ready() {
            return self.keep(connection);
        }
        // The request may still be on its way, or the connection's task has yet to see the end of the response.
        let pool = self.clone();
        tokio::spawn(async move {
            if connection.sender.ready().await.is_ok() {
                pool.keep(connection);
            }
        });
    }

    fn keep(&self, connection: Http1) {
        self.state().idle.push((connection, Instant::now()));
        self.has_idle.notify_one();
    }

    /// Closes each HTTP/1 connection once it is no longer fresh. To the app a new one costs little, and an idle one can take
    /// up one of its few workers.
    pub async fn keep_only_fresh(&self) -> Infallible {
        loop {
            self.has_idle.notified().await;
            tokio::time::sleep(FRESH).await;
            self.state().idle.retain(|(_, since)| since.elapsed() < FRESH);
        }
    }

    /// Closes the connections that no request has taken for `patience`, and says whether any is left.
    pub fn close_idle(&self, patience: Duration) -> bool {
        let mut state = self.state();
        for (connection, since) in std::mem::take(&mut state.idle) {
            if since.elapsed() >= IDLE_BUFFERS.min(patience) {
                state.long_idle.extend(connection.into_idle_socket().map(|socket| (socket, since)));
            } else if !connection.sender.is_closed() {
                state.idle.push((connection, since));
            }
        }
        state.close_long_idle(patience);
        let is_in_use = |connection: &Http2| Arc::strong_count(&connection.streams) > 1;
        state.multiplexed.retain(|(connection, last_used)| is_in_use(connection) || last_used.elapsed() < patience);
        !state.idle.is_empty() || !state.long_idle.is_empty() || !state.multiplexed.is_empty()
    }
}

impl Lease {
    pub async fn send(&mut self, exchange: &Exchange) -> Result<Response<Incoming>, SendError> {
        let Exchange { head, body, in_flight } = exchange;
        let began = Instant::now();
        let sent = match &mut self.connection {
            Some(Connection::Http1(connection)) => {
                let sending = connection.send(head, body);
                in_flight.caller.state().set_upstream(&connection.half_close);
                self.caller = Some(in_flight.caller.clone());
                sending.await
            }
            Some(Connection::Http2(connection)) => connection.send(head, body).await,
            None => return Err(SendError::CallerBrokeOff),
        };
        // hyper would speak HTTP/1.0 from now on, in which a body of unknown length is lost.
        self.is_reusable = sent.as_ref().is_ok_and(|response| response.version() != Version::HTTP_10);
        sent.map_err(|error| {
            if self.was_idle {
                // The others have been idle for even longer.
                let mut state = self.pool.state();
                state.idle.clear();
                state.close_long_idle(Duration::ZERO);
            }
            SendError::of(error, body, self.was_idle && head.method.is_safe() && began.elapsed() < ROUND_TRIP)
        })
    }

    /// The socket of a connection whose server has agreed to an upgrade.
    pub(super) async fn into_socket(mut self) -> Option<Socket> {
        match self.connection.take()? {
            Connection::Http1(connection) => connection.task.await.ok()?,
            Connection::Http2(_) => None,
        }
    }

    /// A tunnel passes its caller's half-close on by itself, after the bytes that came before it.
    pub(super) fn stop_following_caller(&mut self) {
        if let (Some(caller), Some(Connection::Http1(connection))) = (self.caller.take(), &self.connection) {
            caller.state().forget_upstream(&connection.half_close);
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.stop_following_caller();
        if self.is_reusable
            && let Some(Connection::Http1(connection)) = self.connection.take()
        {
            self.pool.give_back(connection);
        }
    }
}

#[cfg(test)]
mod tests {
    use http::{Method, Request};
    use tokio::{io::AsyncWriteExt, net::TcpStream, task::yield_now};

    use super::*;
    use crate::net::{relay::Remote, tls_stream::tests::sockets};

    const PATIENCE: Duration = Duration::from_secs(60);

    /// A pool with one connection that hyper no longer has, and the server's end of that.
    async fn with_a_long_idle_connection() -> anyhow::Result<(Arc<Pool>, TcpStream)> {
        let (near, server) = sockets().await?;
        let mut connection = Http1::open(near.into()).await?;
        connection.sender.ready().await?;
        let pool = Arc::new(Pool::default());
        pool.state().idle.push((connection, Instant::now() - IDLE_BUFFERS));
        assert!(pool.close_idle(PATIENCE));
        assert_eq!(pool.state().long_idle.len(), 1);
        // hyper's task now ends, which must leave the socket open.
        yield_now().await;
        Ok((pool, server))
    }

    async fn finds_a_connection(pool: &Arc<Pool>, method: Method) -> bool {
        let (head, ()) = Request::builder().method(method).body(()).expect("a request").into_parts();
        pool.lease(&head, Protocol::Http, async || bail!("no new connection")).await.is_ok()
    }

    #[tokio::test]
    async fn a_long_idle_connection_serves_only_a_request_that_may_be_repeated() -> anyhow::Result<()> {
        for (method, is_served) in [(Method::GET, true), (Method::POST, false)] {
            let (pool, _server) = with_a_long_idle_connection().await?;
            assert_eq!(finds_a_connection(&pool, method).await, is_served);
            assert!(pool.state().long_idle.is_empty(), "one that is passed over must not pile up");
        }
        Ok(())
    }

    #[tokio::test]
    async fn a_long_idle_connection_is_dropped_once_its_server_has_spoken_or_closed() -> anyhow::Result<()> {
        for last_words in ["HTTP/1.1 408 Request Timeout\r\n\r\n", ""] {
            let (pool, mut server) = with_a_long_idle_connection().await?;
            server.write_all(last_words.as_bytes()).await?;
            server.shutdown().await?;
            let (socket, since) = pool.state().long_idle.remove(0);
            socket.socket().readable().await?;
            pool.state().long_idle.push((socket, since));
            assert!(!finds_a_connection(&pool, Method::GET).await);
        }
        Ok(())
    }
}
