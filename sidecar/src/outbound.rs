//! The app's own calls. Each passes four stages, and no stage calls another:
//!
//! 1. [`destination`] finds what the app has called.
//! 2. [`route`] chooses the targets, as the traffic rules say.
//! 3. [`balance`] puts a target's instances in the order in which to try them.
//! 4. [`connect`] dials one instance, and checks its identity.
//!
//! [`listener`] accepts the calls, and [`Outbound`] runs the stages, with retries and failover. A connection to
//! a service that speaks HTTP goes to [`requests`], where each request passes the last three stages on its own.

mod affinity;
mod balance;
mod connect;
mod destination;
mod instances;
mod limits;
pub mod listener;
mod outside;
mod pool;
mod requests;
mod route;
pub mod trace;

use std::{net::IpAddr, sync::Arc, time::Duration};

use affinity::Affinity;
use anyhow::{Context, anyhow};
use balance::{Call, Candidate};
use destination::{PodDestination, PortChoice, ServiceDestination, ServicePort};
use moorline_model::{
    consul::{catalog::Locality, upstream::Upstream},
    routing::{
        discovery_target::DiscoveryTarget,
        protocol::{Protocol, ProtocolMode},
        upstream_config,
    },
};
use moorline_stream::{answer::Host, key::EndpointsKey};
use pool::{Pool, Unlisted};
use route::Route;
use tokio::time::Instant;

use crate::{
    config::Config,
    discovery::{
        Discovery, Keep,
        values::{Endpoints, Instances},
        watched::LOOKUP,
    },
    guards::Guards,
    identity,
    net::{memory_guard::HTTP_GUARD, socket::Socket},
};

/// How many instances of one target a connection tries. Each can take a whole connect timeout.
const MAX_ATTEMPTS: usize = 3;
/// An HTTP connection that no request has used for this long is closed.
const IDLE_CONNECTION: Duration = Duration::from_secs(60);
const TIDY_PERIOD: Duration = Duration::from_secs(5);
const NO_ENDPOINTS_YET: &str = "no discovery stream has given the Service's endpoints yet";

/// Reads an upstream's rules and instances before its first call, and has them kept. The wait is short, because an
/// upstream that Consul cannot answer for, such as one in a lost datacenter, must not keep the app from starting.
pub async fn preload(discovery: &Discovery, upstream: &Upstream) {
    let deadline = Instant::now() + LOOKUP;
    match destination::of_upstream(upstream) {
        Ok(ServiceDestination::PreparedQuery { name }) => {
            discovery.prepared_query(&name).known_by(deadline).await;
        }
        Ok(ServiceDestination::Consul { name, datacenter, .. }) => {
            let mut rules = discovery.traffic_rules(&name, &datacenter, Keep::Always);
            for branch in rules.known_by(deadline).await.unwrap_or_default().branches() {
                if let Some(first_choice) = branch.targets.first() {
                    discovery.instances(first_choice).known_by(deadline).await;
                }
            }
        }
        Ok(ServiceDestination::Imported { name, peer, .. }) => {
            let mut trust_bundles = discovery.trust_bundles();
            discovery.instances(&DiscoveryTarget::in_peer(&name, &peer)).known_by(deadline).await;
            trust_bundles.known_by(deadline).await;
        }
        _ => {}
    }
}

fn own_locality(config: &Config) -> Option<Arc<Locality>> {
    if !config.prefers_own_zone {
        return None;
    }
    let locality = &config.proxies.first()?.locality;
    if locality.zone.is_empty() {
        tracing::warn!(
            "cannot prefer this pod's zone, as Consul has none for it; that needs Consul 1.16, and the node's labels \
             topology.kubernetes.io/region and topology.kubernetes.io/zone"
        );
    }
    Some(Arc::new(locality.clone()))
}

pub struct Outbound {
    identity: identity::Current,
    discovery: Discovery,
    guards: Guards,
    /// The pod's own setting. The `mesh` entry can ask for the same.
    calls_only_the_mesh: bool,
    mode: ProtocolMode,
    pod_address: IpAddr,
    /// This is `None` for a pod that does not prefer its own zone.
    own_locality: Option<Arc<Locality>>,
    affinity: Affinity,
    instances: instances::Instances,
    loads: limits::Loads,
}

/// Opens the way to an instance: a connection for one of the app's, or a place on one for a request.
trait Dialer {
    type Open;
    /// Only a real call may tie this pod to an instance, for a Service's session affinity.
    const CARRIES_CALLS: bool = true;

    fn has_ejected_all(&self, _candidates: &[Candidate<'_>]) -> bool {
        false
    }

    /// May change the order in which the candidates are tried.
    fn arrange(&self, _candidates: &mut [Candidate<'_>]) {}

    /// `among` is the number of candidates.
    async fn dial(&self, candidate: &Candidate<'_>, among: usize) -> anyhow::Result<Self::Open>;
}

impl Dialer for Outbound {
    type Open = Socket;

    async fn dial(&self, candidate: &Candidate<'_>, _: usize) -> anyhow::Result<Socket> {
        connect::to_instance(candidate, &self.identity).await
    }
}

impl Outbound {
    pub fn new(config: &Config, identity: identity::Current, discovery: Discovery, guards: Guards) -> Self {
        Self {
            identity,
            discovery,
            guards,
            calls_only_the_mesh: config.redirect.as_ref().is_some_and(|redirect| redirect.mesh_destinations_only),
            mode: config.protocol,
            pod_address: config.pod_address,
            own_locality: own_locality(config),
            affinity: Affinity::default(),
            instances: instances::Instances::default(),
            loads: limits::Loads::default(),
        }
    }

    pub async fn keep_tidy(self: Arc<Self>) {
        let mut compared_at = Instant::now();
        loop {
            tokio::time::sleep(TIDY_PERIOD).await;
            if compared_at.elapsed() >= upstream_config::INTERVAL {
                self.instances.compare_success_rates();
                compared_at = Instant::now();
            }
            self.instances.tidy(if HTTP_GUARD.has_room() { IDLE_CONNECTION } else { Duration::ZERO });
            self.loads.forget_unused();
        }
    }

    async fn protocol_of(&self, service: &ServiceDestination) -> anyhow::Result<Protocol> {
        if self.mode == ProtocolMode::Tcp || !service.has_traffic_rules() {
            return Ok(Protocol::Tcp);
        }
        if let ServiceDestination::BehindGateway { protocol, .. } = service {
            return Ok(*protocol);
        }
        if let Some(own_choice) = self.guards.upstream(service.name(), service.peer()).protocol {
            return Ok(own_choice);
        }
        if let ServiceDestination::Imported { name, peer, .. } = service {
            let mut instances = self.discovery.instances(&DiscoveryTarget::in_peer(name, peer));
            let instances = instances.known_by(Instant::now() + LOOKUP).await;
            let peer_meta = instances.as_ref().and_then(|instances| instances.listed.peer_meta.as_ref());
            return Ok(peer_meta.and_then(|meta| Protocol::parse(&meta.protocol)).unwrap_or_default());
        }
        let of_chain = route::traffic_rules(service, &self.discovery).await?.protocol;
        let by_default = self.guards.default_protocol();
        if of_chain != Protocol::Tcp || by_default == Protocol::Tcp {
            return Ok(of_chain);
        }

        // Consul's chain says `tcp` for a service whose `service-defaults` name no protocol, though it has the default one.
        let mut defaults = self.discovery.service_defaults(service.name(), Keep::WhileUsed);
        match defaults.known_by(Instant::now() + LOOKUP).await {
            Some(defaults) => Ok(defaults.protocol().unwrap_or(by_default)),
            None => Ok(Protocol::Tcp),
        }
    }

    /// Gives `None` where there is no limit.
    fn admit_connection(&self, service: &ServiceDestination) -> anyhow::Result<Option<limits::Admitted>> {
        let limits = self.guards.upstream(service.name(), service.peer()).limits;
        if limits.max_connections == 0 {
            return Ok(None);
        }
        self.loads.of(service.name(), service.peer(), limits).admit_connection().map(Some)
    }

    fn may_call_outside(&self) -> bool {
        self.guards.allow_calls_outside(self.calls_only_the_mesh)
    }

    async fn dial_pod(&self, pod: &PodDestination) -> anyhow::Result<Socket> {
        let host = Host::Address(pod.address);
        let candidate = Candidate::at(&pod.service, &host, pod.port);
        self.dial_any(vec![candidate], None, self).await
    }

    async fn dial_service(&self, service: &ServiceDestination) -> anyhow::Result<Socket> {
        self.dial_service_with(service, self).await
    }

    async fn dial_service_with<D: Dialer>(&self, service: &ServiceDestination, dialer: &D) -> anyhow::Result<D::Open> {
        self.guards.admit_outbound().map_err(anyhow::Error::msg)?;
        let call = Call::to(service.port_choice());
        match route::choose(service, &self.discovery, fastrand::f64()).await? {
            Route::Failover(targets) => self.fail_over(&targets, &self.call_to(service).await?, dialer).await,
            Route::Slices(key) => self.dial_slices(&key, &call, dialer).await,
            Route::AllOf { targets, service_path } => {
                let pools = self.pools_of_service(&targets, &service_path).await;
                self.dial_among(&pools, &call, dialer).await.with_context(|| format!("Service {service_path}"))
            }
            Route::PreparedQuery(name) => {
                let answer = self.discovery.prepared_query(&name).known_by(Instant::now() + LOOKUP).await;
                let instances = answer.context("Consul has not answered the query yet")?;
                self.dial_among(&[Pool::direct(&DiscoveryTarget::default(), instances)], &call, dialer).await
            }
        }
    }

    /// What narrows the instances of a service that has traffic rules.
    async fn call_to(&self, service: &ServiceDestination) -> anyhow::Result<Call> {
        let mut call = Call::to(service.port_choice());
        call.own_locality = self.own_locality.clone();
        let settings = self.guards.upstream(service.name(), service.peer());
        call.mesh_gateway = service.mesh_gateway().or(settings.mesh_gateway);
        call.connect_timeout = settings.connect_timeout;
        if let PortChoice::BehindService(ServicePort { slices: Some(key), .. }) = &call.ports
            && !key.node.is_empty()
        {
            let endpoints = self.discovery.endpoints(key).known_by(Instant::now() + LOOKUP).await;
            call.for_this_node = Some(endpoints.context(NO_ENDPOINTS_YET)?);
        }
        Ok(call)
    }

    /// Tries each target in turn. Instances that are ejected or whose node has gone silent, and terminating pods, come
    /// after all others.
    async fn fail_over<D: Dialer>(
        &self,
        targets: &[DiscoveryTarget],
        call: &Call,
        dialer: &D,
    ) -> anyhow::Result<D::Open> {
        let mut failure = None;
        let mut last_resort = None;
        let mut has_unready_pods = false;
        pool::prepare_failover(targets, call, &self.discovery);
        for target in targets {
            let pools = match pool::of_target(target, call, &self.discovery).await {
                Ok(pool) => [pool],
                Err(Unlisted::Unknown(error)) => {
                    failure = Some(error);
                    continue;
                }
                Err(Unlisted::Empty(error)) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
            let best = balance::best_instances(&pools, call);
            if best.candidates.is_empty() {
                let stands_for = call.service_port().and_then(|port| port.stands_for.as_ref());
                has_unready_pods |= stands_for.is_some_and(|name| target.is_whole(name));
            } else if best.are_last_resort || dialer.has_ejected_all(&best.candidates) {
                last_resort.get_or_insert_with(|| pools.clone());
            } else {
                match self.dial_any(best.candidates, call.service_port(), dialer).await {
                    Ok(connection) => return Ok(connection),
                    Err(error) => failure = Some(error),
                }
            }
        }

        if let Some(pools) = last_resort {
            return self.dial_among(&pools, call, dialer).await;
        }
        if has_unready_pods && let Some(terminating) = self.terminating_endpoints(call).await {
            let candidates = balance::slice_endpoints(&terminating, self.may_call_outside());
            return self.dial_any(candidates, call.service_port(), dialer).await;
        }
        Err(failure.unwrap_or_else(|| anyhow!("Consul lists no passing instance")))
    }

    /// With no ready endpoint, kube-proxy sends calls to those that are terminating but still serve.
    async fn terminating_endpoints(&self, call: &Call) -> Option<Arc<Endpoints>> {
        let key = call.service_port()?.slices.as_ref()?;
        // Consul may hear of a pod's deletion a moment before its slice does.
        let has_none_ready = |slices: &Endpoints| slices.listed.are_terminating || slices.listed.endpoints.is_empty();
        let endpoints = self.discovery.endpoints(key).until(Instant::now() + LOOKUP, has_none_ready).await?;
        endpoints.listed.are_terminating.then_some(endpoints)
    }

    async fn dial_slices<D: Dialer>(&self, key: &EndpointsKey, call: &Call, dialer: &D) -> anyhow::Result<D::Open> {
        // A new Service is in the address index a moment before it has its slices.
        let has_any = |slices: &Endpoints| !slices.listed.endpoints.is_empty();
        let endpoints = self.discovery.endpoints(key).until(Instant::now() + LOOKUP, has_any).await;
        let endpoints = endpoints.context(NO_ENDPOINTS_YET)?;
        let candidates = balance::slice_endpoints(&endpoints, self.may_call_outside());
        anyhow::ensure!(
            !candidates.is_empty(),
            "the Service has no ready endpoint that this pod may call on this port"
        );
        self.dial_any(candidates, call.service_port(), dialer).await
    }

    /// The instances of each Consul name among the pods of the Kubernetes Service at `service_path`.
    async fn pools_of_service<'a>(&self, targets: &'a [DiscoveryTarget], service_path: &str) -> Vec<Pool<'a>> {
        // A new Service is in the address book a moment before its pods' entries name it.
        let know_the_service = |instances: &Instances| {
            let mut port_maps = instances.listed.endpoints.iter().filter_map(|endpoint| endpoint.port_map.as_ref());
            port_maps.any(|port_map| port_map.has_service(service_path))
        };
        let deadline = Instant::now() + LOOKUP;
        let mut pools = Vec::new();
        for target in targets {
            if let Some(instances) = self.discovery.instances(target).until(deadline, know_the_service).await {
                pools.push(Pool::direct(target, instances));
            }
        }
        pools
    }

    async fn dial_among<D: Dialer>(&self, pools: &[Pool<'_>], call: &Call, dialer: &D) -> anyhow::Result<D::Open> {
        self.dial_any(balance::best_instances(pools, call).candidates, call.service_port(), dialer).await
    }

    /// None of the app's bytes have been sent when an attempt fails, so it is safe to try the next instance.
    async fn dial_any<D: Dialer>(
        &self,
        mut candidates: Vec<Candidate<'_>>,
        port: Option<&ServicePort>,
        dialer: &D,
    ) -> anyhow::Result<D::Open> {
        dialer.arrange(&mut candidates);
        let port = port.filter(|_| D::CARRIES_CALLS);
        if let Some(port) = port {
            self.affinity.prefer(port, &mut candidates);
        }
        let mut failure = None;
        for candidate in candidates.iter().take(MAX_ATTEMPTS) {
            if let Some(port) = port {
                self.affinity.note_call(port, candidate.host);
            }
            match dialer.dial(candidate, candidates.len()).await {
                Ok(connection) => return Ok(connection),
                Err(error) => {
                    tracing::debug!(upstream = candidate.service, error = format!("{error:#}"), "an instance failed");
                    failure = Some(error);
                }
            }
        }
        Err(failure.unwrap_or_else(|| anyhow!("Consul lists no passing instance for this port")))
    }
}
