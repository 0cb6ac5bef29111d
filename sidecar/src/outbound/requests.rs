//! The HTTP requests on one of the app's connections. Each is routed, balanced and retried on its own.

use std::{
    net::IpAddr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::Context;
use futures::future::BoxFuture;
use http::{HeaderName, HeaderValue, Response, header::SET_COOKIE, request::Parts};
use hyper::body::Incoming;
use moorline_model::contract::traffic::Ends;
use moorline_model::routing::{
    access_log::AccessLog,
    chain::TrafficRules,
    protocol::Protocol,
    retry::{self, Outcome},
    route::{Branch, Route},
    upstream_config::UpstreamSettings,
};

use super::{
    Dialer, Outbound,
    balance::Candidate,
    connect,
    destination::ServiceDestination,
    instances::{Busy, Instance, Preference},
    limits::TargetLoad,
    route,
};
use crate::layer_seven::{
    client::SendError,
    message,
    pool::{self, Lease},
    refusal::{Reason, Refusal},
    server::{Exchange, Handler, Reply},
    watchdog::Watchdog,
};
use crate::metrics::traffic::{TRAFFIC, Tally};

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const FORWARDED_PROTOCOL: HeaderName = HeaderName::from_static("x-forwarded-proto");
/// Apps that ran behind Envoy read the path before a rewrite from this header.
const ORIGINAL_PATH: HeaderName = HeaderName::from_static("x-envoy-original-path");
const GRPC_UNAVAILABLE: u8 = 14;

pub struct Requests {
    pub outbound: Arc<Outbound>,
    pub service: ServiceDestination,
    pub protocol: Protocol,
}

/// All that is settled about one request before its first try.
struct Plan<'a> {
    outbound: &'a Outbound,
    service: &'a ServiceDestination,
    protocol: Protocol,
    exchange: &'a Exchange,
    route: &'a Route,
    branch: &'a Branch,
    settings: UpstreamSettings,
    hash: Option<u64>,
    load: Arc<TargetLoad>,
    /// The instance of the latest try, and how many its target has.
    last_tried: Mutex<Option<(Arc<Instance>, usize)>>,
}

struct Answer {
    response: Response<Incoming>,
    lease: Lease,
    busy: Busy,
}

enum Failure {
    Unreachable(anyhow::Error),
    NoAnswer(SendError),
}

impl Handler for Requests {
    fn tally(&self) -> Option<Tally> {
        Some(TRAFFIC.of(Ends::ToService(self.service.name().into())))
    }

    fn handle(&self, exchange: Exchange) -> BoxFuture<'_, Result<(Response<Incoming>, Reply), Refusal>> {
        Box::pin(self.forward(exchange))
    }

    fn access_log(&self) -> Option<(Arc<AccessLog>, IpAddr)> {
        Some((self.outbound.guards.access_log()?, self.outbound.pod_address))
    }
}

impl Requests {
    pub async fn forward(&self, mut exchange: Exchange) -> Result<(Response<Incoming>, Reply), Refusal> {
        let Self { outbound, service, protocol } = self;
        let rules = route::traffic_rules(service, &outbound.discovery).await;
        let chosen = match &rules {
            Ok(rules) => choose(rules, &exchange.head).map_err(|error| Refusal::unreachable(&error)),
            Err(error) => Err(Refusal::unreachable(error)),
        };
        let callee = chosen.as_ref().ok().and_then(|(_, _, branch)| branch.service());
        exchange.in_flight.count_in(TRAFFIC.of(Ends::ToService(callee.unwrap_or_else(|| service.name().into()))));
        outbound.guards.admit_outbound().map_err(|cause| Refusal::new(Reason::Denied, cause))?;
        let (rules, route, branch) = chosen?;
        exchange.in_flight.note_target(&branch.name);

        let head = Arc::make_mut(&mut exchange.head);
        prepare(head, rules, route, branch);
        let hash = branch.load_balancer.hash(head, outbound.pod_address, fastrand::u64(..));
        let takes_connection = !pool::prefers_http_2(head, *protocol);
        exchange.in_flight.log(|logged| logged.request = exchange.head.clone());
        if route.retry.retries > 0 {
            exchange.body.keep_for_retries();
        }

        let settings = outbound.guards.upstream(service.name(), service.peer());
        let plan = Plan {
            outbound,
            service,
            protocol: *protocol,
            exchange: &exchange,
            route,
            branch,
            settings,
            hash: hash.value,
            load: outbound.loads.of(service.name(), &branch.name, settings.limits),
            last_tried: Mutex::default(),
        };
        let mut watchdog = Watchdog::new(route.timeouts, &exchange.in_flight);
        let send = async {
            let admitted = plan.load.admit(takes_connection).await?;
            Ok((plan.try_until_done().await?, admitted))
        };
        let (Answer { mut response, lease, busy }, admitted) = tokio::select! {
            biased;
            outcome = send => outcome?,
            refusal = &mut watchdog => {
                if refusal.reason == Reason::Timeout {
                    plan.note_health(false);
                }
                return Err(refusal);
            }
        };

        let headers = response.headers_mut();
        branch.headers.response.apply(headers);
        route.headers.response.apply(headers);
        for cookie in hash.new_cookies {
            headers.append(SET_COOKIE, cookie);
        }
        Ok((response, Reply { lease, watchdog, _permits: Some(Box::new((busy, admitted))) }))
    }
}

fn choose<'a>(rules: &'a TrafficRules, head: &Parts) -> anyhow::Result<(&'a TrafficRules, &'a Route, &'a Branch)> {
    let route = rules.route(head).context("no route of its traffic rules takes the request")?;
    Ok((rules, route, route.branch(fastrand::f64()).context("its route has no target")?))
}

pub(super) fn prepare(head: &mut Parts, rules: &TrafficRules, route: &Route, branch: &Branch) {
    // All the later requests of an upgraded connection would go where its first has gone.
    if message::upgrade_carries_requests(&head.headers) && rules.tell_requests_apart() {
        message::decline_upgrade(head);
    }
    // An older sidecar at the other end would hand a forged one to its app.
    message::remove_every_spelling(&mut head.headers, message::CLIENT_CERTIFICATE);
    head.headers.entry(FORWARDED_PROTOCOL).or_insert(HeaderValue::from_static("http"));
    if !head.headers.contains_key(REQUEST_ID)
        && let Ok(id) = HeaderValue::try_from(random_uuid())
    {
        head.headers.insert(REQUEST_ID, id);
    }

    head.headers.remove(ORIGINAL_PATH);
    if let Some(rewritten) = route.rewritten_uri(head) {
        let original = std::mem::replace(&mut head.uri, rewritten);
        if let Some(Ok(path)) = original.path_and_query().map(|path| HeaderValue::from_str(path.as_str())) {
            head.headers.insert(ORIGINAL_PATH, path);
        }
    }
    branch.headers.request.apply(&mut head.headers);
    route.headers.request.apply(&mut head.headers);
}

fn random_uuid() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string()
}

impl Plan<'_> {
    async fn try_until_done(&self) -> Result<Answer, Refusal> {
        let policy = &self.route.retry;
        let (mut repeats, mut retries) = (0, 0);
        let mut place_in_budget = None;
        loop {
            let tried = self.try_once().await;
            let outcome = match &tried {
                Ok(answer) => Outcome::Answer(answer.response.status(), answer.response.headers()),
                Err(Failure::Unreachable(_)) => Outcome::ConnectFailure,
                Err(Failure::NoAnswer(SendError::NotTaken(_))) => Outcome::RefusedStream,
                Err(Failure::NoAnswer(SendError::ClosedAsIdle(_) | SendError::Reset(_))) => Outcome::Reset,
                Err(Failure::NoAnswer(SendError::CallerBrokeOff)) => return tried.map_err(Failure::into_refusal),
            };
            if let Err(Failure::NoAnswer(error)) = &tried
                && error.is_repeated_after(repeats)
                && self.exchange.body.rewind()
            {
                repeats += 1;
                continue;
            }

            let is_wanted = retries < policy.retries && policy.covers(outcome);
            if is_wanted && place_in_budget.is_none() {
                place_in_budget = self.load.admit_retry();
            }
            if !is_wanted || place_in_budget.is_none() || !self.exchange.body.rewind() {
                return tried.map_err(Failure::into_refusal);
            }
            drop(tried);
            tokio::time::sleep(retry::longest_wait(retries).mul_f64(fastrand::f64())).await;
            retries += 1;
        }
    }

    async fn try_once(&self) -> Result<Answer, Failure> {
        let leased = async {
            let call = self.outbound.call_to(self.service).await?;
            self.outbound.fail_over(&self.branch.targets, &call, self).await
        };
        let (mut lease, busy) = leased.await.map_err(Failure::Unreachable)?;
        match lease.send(self.exchange).await {
            Ok(response) => {
                let is_unavailable = message::grpc_status(response.headers()) == Some(GRPC_UNAVAILABLE);
                self.note_health(!response.status().is_server_error() && !is_unavailable);
                Ok(Answer { response, lease, busy })
            }
            Err(error) => {
                if matches!(error, SendError::Reset(_)) {
                    self.note_health(false);
                }
                Err(Failure::NoAnswer(error))
            }
        }
    }

    fn last_tried(&self) -> MutexGuard<'_, Option<(Arc<Instance>, usize)>> {
        self.last_tried.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Tells the passive health check how the latest try has gone.
    fn note_health(&self, is_healthy: bool) {
        let Some((instance, among)) = &*self.last_tried() else { return };
        if is_healthy {
            instance.note_success();
        } else {
            let check = &self.settings.passive_health_check;
            self.outbound.instances.note_failure(instance, &self.branch.name, *among, check);
        }
    }
}

impl Dialer for Plan<'_> {
    type Open = (Lease, Busy);

    fn has_ejected_all(&self, candidates: &[Candidate<'_>]) -> bool {
        self.outbound.instances.are_all_ejected(candidates)
    }

    fn arrange(&self, candidates: &mut [Candidate<'_>]) {
        let last_tried = self.last_tried();
        let failed = last_tried.as_ref().map(|(instance, _)| instance);
        let preference = Preference { load_balancer: &self.branch.load_balancer, hash: self.hash, failed };
        self.outbound.instances.arrange(candidates, &preference);
    }

    async fn dial(&self, candidate: &Candidate<'_>, among: usize) -> anyhow::Result<Self::Open> {
        let instance = self.outbound.instances.get(candidate);
        let busy = instance.begin_request();
        *self.last_tried() = Some((instance.clone(), among));
        self.exchange.in_flight.log(|logged| logged.upstream_host = candidate.address());
        let dial = || connect::to_instance(candidate, &self.outbound.identity);
        let lease = instance.pool.lease(&self.exchange.head, self.protocol, dial).await;
        Ok((lease.inspect_err(|_| self.note_health(false))?, busy))
    }
}

impl Failure {
    fn into_refusal(self) -> Refusal {
        match self {
            Self::Unreachable(error) => Refusal::unreachable(&error),
            Self::NoAnswer(error) => error.into_refusal("the instance"),
        }
    }
}
