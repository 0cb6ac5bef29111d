//! Says where one of the app's calls would go, by the same stages as a real one. No app hears of it.

use std::{
    net::{IpAddr, SocketAddr},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use anyhow::{Context, bail};
use futures::future::join_all;
use moorline_model::{
    consul::upstream::Upstream,
    contract::{
        redirect::Redirect,
        trace::{Attempt, Instance, MAX_INSTANCES, OutboundAnswer, OutboundQuestion, Request, Routing, Split, Way},
    },
    registration::port_map::DialPort,
    routing::protocol::Protocol,
};
use moorline_stream::answer::Host;

use super::{
    Dialer, Outbound,
    balance::Candidate,
    connect,
    destination::{self, Destination, ServiceDestination},
    listener::Transparent,
    outside::OutsideCall,
    requests, route,
};
use crate::net::listening;

/// The ways on which the app's calls leave the pod.
pub struct Caller {
    pub outbound: Arc<Outbound>,
    pub upstreams: Vec<Upstream>,
    /// This is `None` for a pod without transparent proxy.
    pub transparent: Option<(Arc<Transparent>, Redirect)>,
}

impl Caller {
    pub async fn trace(&self, question: &OutboundQuestion) -> OutboundAnswer {
        match self.resolve(&question.host).await {
            Ok(address) => {
                let way = self.way_to(SocketAddr::new(address, question.port), question).await;
                OutboundAnswer::Resolved { address, way }
            }
            Err(error) => OutboundAnswer::NoSuchName(format!("{error:#}")),
        }
    }

    /// The sidecar's own queries are not redirected, so Consul's names are asked of its resolver directly.
    async fn resolve(&self, host: &str) -> anyhow::Result<IpAddr> {
        let resolver = self.transparent.as_ref().and_then(|(transparent, _)| transparent.resolver.as_ref());
        if let Some(resolver) = resolver
            && let Some(address) = resolver.address_of(host).await
        {
            return Ok(address);
        }
        let addresses = tokio::net::lookup_host((host, 0)).await?.map(|found| found.ip());
        addresses
            .min_by_key(|address| address.is_ipv4() != self.outbound.pod_address.is_ipv4())
            .context("it has no address")
    }

    async fn way_to(&self, dialled: SocketAddr, question: &OutboundQuestion) -> Way {
        let is_within_pod = dialled.ip().is_loopback() || dialled.ip() == self.outbound.pod_address;
        if is_within_pod {
            let Some(upstream) = self.upstreams.iter().find(|upstream| upstream.local_bind_port == dialled.port())
            else {
                return Way::WithinPod(listening::sockets().unwrap_or_default().iter().map(SocketAddr::port).collect());
            };
            let routing = match destination::of_upstream(upstream) {
                Ok(service) => self.route(&service, question).await,
                Err(error) => Routing { refusal: Some(format!("{error:#}")), ..Routing::default() },
            };
            return Way::Mesh(
                Routing { is_upstream: true, service: upstream.destination_name.clone(), ..routing }.into(),
            );
        }

        let Some((transparent, redirect)) = &self.transparent else { return Way::NotRedirected };
        if redirect.outbound_ports.iter().any(|span| span.contains(dialled.port())) {
            return Way::ExcludedPort;
        }
        if redirect.outbound_networks.iter().any(|network| network.contains(&dialled.ip())) {
            return Way::ExcludedNetwork;
        }
        match transparent.find_destination(dialled).await {
            Err(error) => Way::Unknown(format!("{error:#}")),
            Ok(Destination::Service(service)) => Way::Mesh(self.route(&service, question).await.into()),
            Ok(Destination::Pod(pod)) => {
                let tracer = Tracer::new(&self.outbound, question);
                let host = Host::Address(pod.address);
                let outcome =
                    self.outbound.dial_any(vec![Candidate::at(&pod.service, &host, pod.port)], None, &tracer).await;
                let split = tracer.finish(&pod.service, outcome).await;
                Way::Mesh(
                    Routing {
                        service: pod.service,
                        skips_traffic_rules: true,
                        splits: vec![split],
                        ..Routing::default()
                    }
                    .into(),
                )
            }
            Ok(Destination::OutsideMesh(_)) => {
                let call = OutsideCall::new(&self.outbound, &transparent.destination_index, dialled);
                if let Some(service) = call.destination_of(&question.host).await {
                    return Way::Mesh(self.route(&service, question).await.into());
                }
                Way::OutsideMesh {
                    is_allowed: self.outbound.may_call_outside() || transparent.is_exempt(dialled).await,
                }
            }
        }
    }

    async fn route(&self, service: &ServiceDestination, question: &OutboundQuestion) -> Routing {
        let mut routing = Routing { service: service.name().into(), ..Routing::default() };
        if let Err(error) = self.add_splits(&mut routing, service, question).await {
            routing.refusal = Some(format!("{error:#}"));
        }
        routing
    }

    async fn add_splits(
        &self,
        routing: &mut Routing,
        service: &ServiceDestination,
        question: &OutboundQuestion,
    ) -> anyhow::Result<()> {
        let outbound = &self.outbound;
        outbound.guards.admit_outbound().map_err(anyhow::Error::msg)?;
        if !service.has_traffic_rules() {
            routing.skips_traffic_rules = matches!(service, ServiceDestination::Kubernetes { .. });
            let tracer = Tracer::new(outbound, question);
            let outcome = outbound.dial_service_with(service, &tracer).await;
            routing.splits.push(tracer.finish(service.name(), outcome).await);
            return Ok(());
        }

        let is_http = outbound.protocol_of(service).await? != Protocol::Tcp;
        let rules = route::traffic_rules(service, &outbound.discovery).await?;
        routing.unmet = rules.unmet.iter().map(ToString::to_string).collect();
        let mut head = question.request.head()?;
        let route = if is_http { rules.route(&head) } else { rules.routes.last() };
        let route = route.context("no route of its traffic rules takes the request")?;
        let Some(first_branch) = route.branches.first() else { bail!("its route has no target") };
        if !route.conditions.holds_always() {
            routing.route = rules.routes.iter().position(|one| std::ptr::eq(one, route)).map(|index| index + 1);
        }
        if is_http {
            requests::prepare(&mut head, &rules, route, first_branch);
            routing.request = Some(Request::of(&head));
        }

        let call = outbound.call_to(service).await?;
        let splits = route.branches.iter().map(async |branch| {
            let tracer = Tracer::new(outbound, question);
            let outcome = outbound.fail_over(&branch.targets, &call, &tracer).await;
            let filter =
                branch.targets.first().map(|target| target.instances.subset.filter.clone()).unwrap_or_default();
            Split { share: branch.share, filter, ..tracer.finish(&branch.name, outcome).await }
        });
        routing.splits = join_all(splits).await;
        Ok(())
    }
}

/// Notes the instances that a call is offered to, in place of carrying it.
struct Tracer<'a> {
    outbound: &'a Outbound,
    question: &'a OutboundQuestion,
    offered: Mutex<Offered>,
}

/// The instances of the last target that was tried.
#[derive(Default)]
struct Offered {
    count: usize,
    /// Each comes with the service that it must prove.
    instances: Vec<(String, Instance)>,
}

impl<'a> Tracer<'a> {
    fn new(outbound: &'a Outbound, question: &'a OutboundQuestion) -> Self {
        Self { outbound, question, offered: Mutex::default() }
    }

    fn offered(&self) -> MutexGuard<'_, Offered> {
        self.offered.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Gives `None` for an instance that is not to be dialled.
    async fn attempt(&self, service: &str, instance: &Instance) -> Option<Attempt> {
        let address = instance.host.parse().ok()?;
        if !instance.uses_mtls || !self.question.shake_hands_with.contains(&address) {
            return None;
        }
        Some(connect::try_handshake(&Host::Address(address), instance.port, service, &self.outbound.identity).await)
    }

    /// Tries the instances that the call itself would not have needed, as the next call may get one of those.
    async fn finish(self, name: &str, outcome: anyhow::Result<()>) -> Split {
        let Offered { count, instances } = std::mem::take(&mut *self.offered());
        let tried = instances.into_iter().map(async |(service, mut instance)| {
            if instance.attempt.is_none() {
                instance.attempt = self.attempt(&service, &instance).await;
            }
            instance
        });
        let instances = join_all(tried).await;
        let failure = outcome.err().map(|error| format!("{error:#}"));
        Split { name: name.into(), share: 1.0, filter: String::new(), count, instances, failure }
    }
}

fn instance_of(candidate: &Candidate<'_>) -> Instance {
    Instance {
        host: candidate.host.to_string(),
        port: candidate.port.number(),
        uses_mtls: !matches!(candidate.port, DialPort::Plaintext(_)),
        attempt: None,
    }
}

impl Dialer for Tracer<'_> {
    type Open = ();
    const CARRIES_CALLS: bool = false;

    /// With one order, a second question is about the same instances as the first.
    fn arrange(&self, candidates: &mut [Candidate<'_>]) {
        candidates.sort_by_cached_key(|candidate| (candidate.distance, candidate.address()));
        let listed = candidates.iter().take(MAX_INSTANCES);
        let instances = listed.map(|candidate| (candidate.service.to_owned(), instance_of(candidate))).collect();
        *self.offered() = Offered { count: candidates.len(), instances };
    }

    /// A failure here moves on to the next instance or target, as it would for a real call.
    async fn dial(&self, candidate: &Candidate<'_>, _: usize) -> anyhow::Result<()> {
        let untried = instance_of(candidate);
        let attempt = self.attempt(candidate.service, &untried).await;
        if let Some((_, instance)) = self.offered().instances.iter_mut().find(|(_, instance)| *instance == untried) {
            instance.attempt = attempt.clone();
        }
        match attempt {
            Some(Attempt::NoConnection(cause) | Attempt::NoHandshake(cause)) => bail!(cause),
            Some(Attempt::Succeeded) | None => Ok(()),
        }
    }
}
