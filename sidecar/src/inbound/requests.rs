//! The HTTP requests of one caller. Each is held against the intentions before it goes to the app.

use std::{future::pending, net::IpAddr, sync::Arc};

use futures::future::BoxFuture;
use http::{HeaderValue, Method, Response, StatusCode, request::Parts};
use hyper::body::Incoming;
use moorline_model::routing::{
    access_log::AccessLog,
    intentions::{Denial, Policy, Source},
    jwt::Tokens,
    mesh_entry::MeshHttp,
    path::{Normalization, Rejection},
    protocol::{Protocol, ProtocolMode},
};
use tokio::sync::watch;

use super::{Counted, Inbound, Origin, jwt};
use crate::layer_seven::{
    message::{self, CLIENT_CERTIFICATE},
    pool::Pool,
    refusal::{Reason, Refusal},
    server::{Exchange, Handler, Reply},
    watchdog::Watchdog,
};
use crate::metrics::traffic::Tally;

pub struct Requests {
    pub inbound: Arc<Inbound>,
    pub origin: Origin,
    pub source: Arc<Source>,
    pub tally: Tally,
    /// The value of `x-forwarded-client-cert` for this caller.
    pub certificate: Option<HeaderValue>,
    /// The connections to the app are this caller's alone, as they may bear its address.
    pub pool: Arc<Pool>,
}

impl Handler for Requests {
    fn tally(&self) -> Option<Tally> {
        Some(self.tally.clone())
    }

    fn handle(&self, mut exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(async move {
            let mut policy = self.inbound.policy.clone();
            jwt::await_first_read(&policy, &self.inbound.key_sets).await;
            exchange.in_flight.log(|logged| logged.downstream_uri = self.caller_uri().unwrap_or_default().into());
            exchange.in_flight.count_in(self.tally.clone());
            let tokens = self.admit(&mut exchange, &policy.borrow_and_update())?;
            let caller = Counted { name: self.source.name(), tally: self.tally.clone() };
            let would_deny = policy.borrow().would_deny_request(&self.source, &exchange.head, &tokens);
            if let Some(denial) = would_deny {
                self.inbound.note_audited(&caller, denial);
            }
            exchange.in_flight.log(|logged| {
                logged.request = exchange.head.clone();
                logged.upstream_host = self.inbound.app_address().to_string();
            });

            let mut watchdog = Watchdog::new(self.inbound.guards.local_timeouts(), &exchange.in_flight);
            watchdog.denial = Some(Box::pin(await_denial(
                self.inbound.clone(),
                policy,
                self.source.clone(),
                would_deny.is_none().then_some(caller.tally),
                exchange.head.clone(),
                tokens,
            )));
            let dial = || self.inbound.dial_app(self.origin);
            let (response, lease) = tokio::select! {
                biased;
                answered = self.pool.deliver(&exchange, self.inbound.protocol(), dial, "the app") => answered?,
                refusal = &mut watchdog => return Err(refusal),
            };

            // The app has agreed to a protocol that was not offered to it.
            let opens_hidden_way = response.status() == StatusCode::SWITCHING_PROTOCOLS
                && (!message::wants_tunnel(&exchange.head)
                    || message::upgrade_carries_requests(response.headers()) && !hides_requests(&exchange.head));
            if opens_hidden_way {
                return Err(Refusal::new(Reason::Reset, "the app has switched to a protocol that was not offered"));
            }
            Ok((response, Reply { lease, watchdog, _permits: None }))
        })
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        Some((self.inbound.guards.access_log()?, self.origin.from))
    }
}

impl Requests {
    fn caller_uri(&self) -> Option<&str> {
        moorline_identity::caller_uri(self.certificate.as_ref()?.to_str().ok()?)
    }

    /// Makes the request what the app is to see, and refuses it if that is not allowed.
    fn admit(&self, exchange: &mut Exchange, policy: &Policy) -> Result<Tokens, Refusal> {
        let of_connection = match policy.admit(&self.source) {
            Err(denial) if denial != Denial::NeedsLayerSeven => Err(denial.reason().to_owned()),
            _ => self.inbound.guards.admit_inbound(),
        };
        if let Err(cause) = of_connection {
            // A caller that may make no request must not take the room of those that may.
            exchange.in_flight.close_connection();
            return Err(Refusal::new(Reason::Denied, cause));
        }

        let head = Arc::make_mut(&mut exchange.head);
        let tokens = self.inbound.prepare(head, &self.source, self.certificate.as_ref(), policy)?;
        policy.admit_request(&self.source, head, &tokens).map_err(denied)?;
        Ok(tokens)
    }
}

impl Inbound {
    /// Makes the request what the intentions judge and the app sees, and gives its valid tokens.
    pub(super) fn prepare(
        &self,
        head: &mut Parts,
        source: &Source,
        certificate: Option<&HeaderValue>,
        policy: &Policy,
    ) -> Result<Tokens, Refusal> {
        let is_judged = policy.judges_requests_of(source);
        let must_see_all = is_judged || self.mode == ProtocolMode::HttpOnly;
        if must_see_all && head.method == Method::CONNECT {
            return Err(Refusal::new(Reason::Denied, "CONNECT would carry requests that this sidecar cannot check"));
        }
        if must_see_all && message::upgrade_carries_requests(&head.headers) {
            message::decline_upgrade(head);
        }

        let mesh = self.guards.mesh();
        if is_judged || mesh.http.incoming.normalization.is_set() {
            mesh.http.incoming.normalization.apply(head).map_err(refusal_for)?;
        }
        self.name_the_caller(head, certificate, &mesh.http);
        Ok(jwt::verify(&policy.jwt_providers, &self.key_sets.borrow(), head))
    }

    fn name_the_caller(&self, head: &mut Parts, certificate: Option<&HeaderValue>, settings: &MeshHttp) {
        message::remove_every_spelling(&mut head.headers, CLIENT_CERTIFICATE);
        // Envoy gives a gRPC app no such header either, and gRPC servers have little room for metadata.
        let is_wanted = !settings.sanitizes_client_certificate && self.protocol() != Protocol::Grpc;
        if is_wanted && let Some(certificate) = certificate {
            head.headers.insert(CLIENT_CERTIFICATE, certificate.clone());
        }
    }
}

/// Whether the request asks for a tunnel in which further requests can pass.
fn hides_requests(head: &Parts) -> bool {
    head.method == Method::CONNECT || message::upgrade_carries_requests(&head.headers)
}

fn denied(denial: Denial) -> Refusal {
    Refusal::new(Reason::Denied, denial.reason())
}

fn refusal_for(rejection: Rejection) -> Refusal {
    match rejection {
        Rejection::BadRequest(cause) => Refusal::new(Reason::BadRequest, cause),
        Rejection::RedirectTo(uri) => Refusal::new(Reason::Redirect(uri), "its path has an escaped slash"),
    }
}

/// Returns once the intentions have changed so that they deny a request that they had allowed. `unaudited` is the
/// request's tally, unless it has been counted as audited already.
async fn await_denial(
    inbound: Arc<Inbound>,
    mut policy: watch::Receiver<Policy>,
    source: Arc<Source>,
    mut unaudited: Option<Tally>,
    head: Arc<Parts>,
    mut tokens: Tokens,
) -> Refusal {
    while policy.changed().await.is_ok() {
        let mut verdict = judge_again(&policy.borrow_and_update(), &source, &head, &tokens);
        // The request may well have a token of a provider that was not named when it began.
        if verdict == Err(Denial::NoKeys) {
            jwt::await_first_read(&policy, &inbound.key_sets).await;
            let policy = policy.borrow_and_update();
            for (provider, shown) in
                jwt::verify(&policy.jwt_providers, &inbound.key_sets.borrow(), &mut Parts::clone(&head))
            {
                tokens.entry(provider).or_insert(shown);
            }
            verdict = judge_again(&policy, &source, &head, &tokens);
        }
        if let Err(denial) = verdict {
            return denied(denial);
        }
        if let Some(denial) = policy.borrow().would_deny_request(&source, &head, &tokens)
            && let Some(tally) = unaudited.take()
        {
            inbound.note_audited(&Counted { name: source.name(), tally }, denial);
        }
    }
    // The intentions stop changing when the sidecar drains.
    pending().await
}

fn judge_again(policy: &Policy, source: &Source, head: &Parts, tokens: &Tokens) -> Result<(), Denial> {
    // The path is still as the caller has written it if there were no permissions then.
    let mut normal = head.clone();
    let can_be_checked = !hides_requests(head) && Normalization::default().apply(&mut normal).is_ok();
    if can_be_checked { policy.admit_request(source, &normal, tokens) } else { policy.admit(source) }
}
