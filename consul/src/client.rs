//! Sends a request to whichever server answers, with a token.

mod login;
mod servers;
mod wait_limit;
pub(crate) mod watch;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use http::{HeaderValue, Uri};
use login::Session;
use moorline_model::text::quoting::truncate;
use moorline_process::calls;
use servers::Learnt;
use tokio::{sync::Mutex, time::Instant};

use crate::{
    error::Error,
    message::{reply::Reply, request::Request},
    retry::{Budget, Retry},
    settings::{Credentials, Settings},
    transport::{Pools, Response, Transport},
};

/// This much of an error's body holds Consul's own words, and keeps a proxy's whole page out of the log.
const MAX_ERROR_BODY: usize = 400;
/// Consul has no distances from a node that does not exist, so it leaves the order as it is.
const NO_NODE: &str = "moorline";
/// This is hyper's own default for how long a connection is kept unused.
const LONG_IDLE: Duration = Duration::from_secs(90);

#[derive(Clone)]
pub struct Client {
    pub(crate) shared: Arc<Shared>,
    transport: Arc<dyn Transport>,
    retries: Arc<Budget>,
}

/// What clients have in common even when each has connections of its own.
pub(crate) struct Shared {
    pub settings: Settings,
    /// The index of the server that is tried first.
    current: AtomicUsize,
    pub session: Mutex<Option<Session>>,
    /// Whether any request has succeeded with the token of the present login.
    pub token_has_worked: AtomicBool,
    pub learnt: Mutex<Option<Learnt>>,
}

/// Turns a request into a blocking query. An index means something only to the server that gave it.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    pub server: usize,
    pub index: u64,
    pub wait: Duration,
}

impl Client {
    pub fn new(settings: Settings) -> anyhow::Result<Self> {
        let pools = Pools::new(&settings, settings.max_connections, LONG_IDLE)?;
        Self::with_transport(settings, pools)
    }

    pub fn with_transport(settings: Settings, transport: impl Transport + 'static) -> anyhow::Result<Self> {
        anyhow::ensure!(!settings.servers.is_empty(), "no address for Consul");
        let shared = Shared {
            settings,
            current: AtomicUsize::default(),
            session: Mutex::default(),
            token_has_worked: AtomicBool::default(),
            learnt: Mutex::default(),
        };
        Ok(Self { shared: Arc::new(shared), transport: Arc::new(transport), retries: Arc::default() })
    }

    /// A client with the same login, but with connections and a budget for retries of its own, so that neither client's
    /// load holds up the other. It closes a connection that has been idle for `idle_time`.
    pub fn with_own_connections(&self, max_connections: usize, idle_time: Duration) -> anyhow::Result<Self> {
        let pools = Pools::new(&self.shared.settings, Some(max_connections), idle_time)?;
        Ok(Self { shared: self.shared.clone(), transport: Arc::new(pools), retries: Arc::default() })
    }

    /// The back-off for a loop that tries something again until Consul takes it.
    pub fn retry(&self) -> Retry {
        Retry::within(self.retries.clone())
    }

    /// Waits until this client may make one more retry. This is for a caller that keeps its own back-off.
    pub async fn await_retry_budget(&self) {
        self.retries.spend().await;
    }

    pub(crate) fn note_success(&self) {
        self.shared.token_has_worked.store(true, Relaxed);
        self.retries.note_success();
    }

    pub fn address(&self) -> String {
        self.shared.settings.servers.iter().map(origin).collect::<Vec<_>>().join(", ")
    }

    /// The host and the port of each server.
    pub fn hosts(&self) -> impl Iterator<Item = (&str, u16)> {
        self.shared.settings.servers.iter().map(|uri| {
            let usual = if uri.scheme_str() == Some("https") { 443 } else { 80 };
            (uri.host().unwrap_or_default().trim_matches(['[', ']']), uri.port_u16().unwrap_or(usual))
        })
    }

    pub async fn send(&self, request: &Request) -> Result<Reply, Error> {
        self.send_blocking(request, None).await
    }

    /// A token that Consul has lost is replaced by a new login, and the request is then sent again.
    pub(crate) async fn send_blocking(&self, request: &Request, block: Option<Block>) -> Result<Reply, Error> {
        let mut retry = self.retry();
        loop {
            let token = self.token().await?;
            let error = match self.send_as(request, token.as_deref(), block).await {
                Ok(reply) => {
                    self.note_success();
                    return Ok(reply);
                }
                Err(error) => error,
            };
            if !error.is_unknown_token() || !self.replace_token(token.as_deref()).await {
                return Err(error);
            }
            retry.after(&error).await;
        }
    }

    pub(crate) async fn token(&self) -> Result<Option<String>, Error> {
        match &self.shared.settings.credentials {
            Credentials::None => Ok(None),
            Credentials::Token(token) => Ok(Some(token.trim().into())),
            Credentials::TokenFile(path) => read_secret(path).map(Some),
            Credentials::Login { method, bearer_file, meta } => {
                self.logged_in(method, bearer_file, meta).await.map(Some)
            }
        }
    }

    pub(crate) async fn send_as(
        &self,
        request: &Request,
        token: Option<&str>,
        block: Option<Block>,
    ) -> Result<Reply, Error> {
        self.on_any_server(|server| {
            let block = block.filter(|block| block.server == server);
            self.exchange(server, request, token, block)
        })
        .await
    }

    /// Tries each server once, from the one that answered last.
    pub(crate) async fn on_any_server<T, F>(&self, attempt: impl Fn(usize) -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        let count = self.shared.settings.servers.len();
        let mut server = self.shared.current.load(Relaxed);
        for _ in 1..count {
            match attempt(server).await {
                Err(error) if error.is_transient() => {
                    tracing::debug!(%error, "trying the next Consul server");
                    let next = (server + 1) % count;
                    // Of many requests that fail together, only the first moves on.
                    let _ = self.shared.current.compare_exchange(server, next, Relaxed, Relaxed);
                    server = next;
                }
                outcome => return outcome,
            }
        }
        attempt(server).await
    }

    async fn exchange(
        &self,
        server: usize,
        request: &Request,
        token: Option<&str>,
        block: Option<Block>,
    ) -> Result<Reply, Error> {
        let mut request = request.clone();
        let mut patience = calls::TIMEOUT;
        if let Some(Block { index, wait, .. }) = block {
            request = request.query("index", index.to_string()).query("wait", format!("{}ms", wait.as_millis()));
            // Consul keeps a token's stream for 20 minutes, and after a logout fills its log with attempts to reopen it.
            // Sorting by distance makes it answer without a stream, and `stale` lets any server do so, as it would have.
            if request.is_streamed && matches!(self.shared.settings.credentials, Credentials::Login { .. }) {
                request = request.query("near", NO_NODE).query("stale", "true");
            }
            // Consul adds up to a sixteenth as jitter.
            patience += wait + wait / 16;
        }
        let origin = origin(&self.shared.settings.servers[server]);
        let head = http::Request::builder().method(&request.method).uri(format!("{origin}{}", request.target()));
        let started = Instant::now();
        let response = if block.is_some() {
            self.round_trip_to_its_end(origin, head, token, patience).await
        } else {
            let response = self.round_trip(&origin, head, token, request.body, patience).await;
            calls::record(calls::CONSUL, started.elapsed());
            response
        };
        let outcome = response.and_then(|response| to_reply(response, server));
        // Most services have no config entry, and asking for one is no fault.
        if outcome.as_ref().is_err_and(|error| !error.is_absent_config_entry()) {
            calls::count_error(calls::CONSUL);
        }
        outcome
    }

    /// Consul holds a blocking query, and counts its connection, even after its client has hung up. So the query runs on
    /// when its caller loses interest, and its connection counts toward our own limit for just as long.
    async fn round_trip_to_its_end(
        &self,
        origin: String,
        head: http::request::Builder,
        token: Option<&str>,
        patience: Duration,
    ) -> Result<Response, Error> {
        let client = self.clone();
        let token = token.map(String::from);
        let query = async move { client.round_trip(&origin, head, token.as_deref(), Bytes::new(), patience).await };
        tokio::spawn(query).await.map_err(|error| Error::Local(error.to_string()))?
    }

    /// Sends one request to the server at `origin`, and waits at most `patience` for the whole answer.
    pub(crate) async fn round_trip(
        &self,
        origin: &str,
        mut head: http::request::Builder,
        token: Option<&str>,
        body: Bytes,
        patience: Duration,
    ) -> Result<Response, Error> {
        if let Some(token) = token {
            let mut value = HeaderValue::from_str(token)
                .map_err(|_| Error::Local("the Consul token is not one line of text".into()))?;
            value.set_sensitive(true);
            head = head.header("x-consul-token", value);
        }
        let request = head.body(body).map_err(|error| Error::Local(error.to_string()))?;
        let cause = match tokio::time::timeout(patience, self.transport.send(request)).await {
            Ok(Ok(response)) => return Ok(response),
            Ok(Err(cause)) => cause,
            Err(_) => format!("no answer in {} s", patience.as_secs()),
        };
        Err(Error::Transport { server: origin.into(), cause })
    }
}

fn to_reply(response: Response, server: usize) -> Result<Reply, Error> {
    let Response { status, headers, body, .. } = response;
    if !status.is_success() {
        let body = truncate(String::from_utf8_lossy(&body).trim(), MAX_ERROR_BODY).into();
        return Err(Error::Status { status, body });
    }
    Ok(Reply { headers, server, body })
}

fn origin(server: &Uri) -> String {
    server.to_string().trim_end_matches('/').into()
}

pub(crate) fn read_secret(path: &std::path::Path) -> Result<String, Error> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(text.trim().into()),
        Err(error) => Err(Error::Local(format!("cannot read {}: {error}", path.display()))),
    }
}
