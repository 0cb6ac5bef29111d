//! The app's own calls. Each passes four stages, and no stage calls another:
//!
//! 1. [`destination`] finds what the app has called.
//! 2. [`route`] chooses the targets, as the traffic rules say.
//! 3. [`balance`] puts a target's instances in the order in which to try them.
//! 4. [`connect`] dials one instance, and checks its identity.
//!
//! [`listener`] accepts the calls, and [`Outbound`] runs the stages, with retries and failover.

mod affinity;
mod balance;
mod connect;
mod destination;
pub mod listener;
mod route;

use std::sync::Arc;

use affinity::Affinity;
use anyhow::{Context, anyhow};
use balance::{Call, Candidate, Pool};
use connect::Connection;
use destination::{PodDestination, PortChoice, ServiceDestination, ServicePort};
use moorline_model::{
    consul::upstream::Upstream,
    routing::chain::{Branch, Target},
};
use moorline_stream::{answer::Host, key::EndpointsKey};
use route::Route;
use tokio::time::Instant;

use crate::{
    discovery::{
        Discovery, Keep,
        values::{Endpoints, Instances},
        watched::LOOKUP,
    },
    guards::Guards,
    identity,
};

/// How many instances of one target a connection tries. Each can take a whole connect timeout.
const MAX_ATTEMPTS: usize = 3;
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
            for Branch { targets, .. } in &rules.known_by(deadline).await.unwrap_or_default().branches {
                if let Some(first_choice) = targets.first() {
                    discovery.instances(first_choice).known_by(deadline).await;
                }
            }
        }
        _ => {}
    }
}

pub struct Outbound {
    identity: identity::Current,
    discovery: Discovery,
    guards: Guards,
    /// The pod's own setting. The `mesh` entry can ask for the same.
    calls_only_the_mesh: bool,
    affinity: Affinity,
}

impl Outbound {
    pub fn new(identity: identity::Current, discovery: Discovery, guards: Guards, calls_only_the_mesh: bool) -> Self {
        Self { identity, discovery, guards, calls_only_the_mesh, affinity: Affinity::default() }
    }

    fn may_call_outside(&self) -> bool {
        self.guards.allow_calls_outside(self.calls_only_the_mesh)
    }

    async fn dial_pod(&self, pod: &PodDestination) -> anyhow::Result<Connection> {
        let host = Host::Address(pod.address);
        let candidate = Candidate { service: &pod.service, datacenter: "", host: &host, port: pod.port, weight: 1 };
        self.dial_any(vec![candidate], None).await
    }

    async fn dial_service(&self, service: &ServiceDestination) -> anyhow::Result<Connection> {
        let mut call = Call { ports: service.port_choice(), for_this_node: None };
        match route::choose(service, &self.discovery, fastrand::f64()).await? {
            Route::Failover(targets) => {
                if let PortChoice::BehindService(ServicePort { slices: Some(key), .. }) = &call.ports
                    && !key.node.is_empty()
                {
                    let endpoints = self.discovery.endpoints(key).known_by(Instant::now() + LOOKUP).await;
                    call.for_this_node = Some(endpoints.context(NO_ENDPOINTS_YET)?);
                }
                self.fail_over(&targets, &call).await
            }
            Route::Slices(key) => self.dial_slices(&key, &call).await,
            Route::AllOf { targets, service_path } => {
                let pools = self.pools_of_service(&targets, &service_path).await;
                self.dial_among(&pools, &call).await.with_context(|| format!("Service {service_path}"))
            }
            Route::PreparedQuery(name) => {
                let answer = self.discovery.prepared_query(&name).known_by(Instant::now() + LOOKUP).await;
                let instances = answer.context("Consul has not answered the query yet")?;
                self.dial_among(&[Pool { target: &Target::default(), instances }], &call).await
            }
        }
    }

    /// Tries each target in turn. Instances whose node has gone silent, and terminating pods, come after all others.
    async fn fail_over(&self, targets: &[Target], call: &Call) -> anyhow::Result<Connection> {
        let mut failure = None;
        let mut last_resort = None;
        let mut has_unready_pods = false;
        for target in targets {
            let Some(instances) = self.discovery.instances(target).known_by(Instant::now() + LOOKUP).await else {
                failure = Some(self.discovery.unlisted(target, "Consul has not listed its instances yet"));
                continue;
            };
            if instances.listed.endpoints.is_empty() {
                failure.get_or_insert_with(|| self.discovery.unlisted(target, "Consul lists no passing instance"));
                continue;
            }

            let pools = [Pool { target, instances }];
            let best = balance::best_instances(&pools, call);
            if best.candidates.is_empty() {
                let stands_for = call.service_port().and_then(|port| port.stands_for.as_ref());
                has_unready_pods |= stands_for.is_some_and(|name| target.is_whole(name));
            } else if best.are_last_resort {
                last_resort.get_or_insert_with(|| pools.clone());
            } else {
                match self.dial_any(best.candidates, call.service_port()).await {
                    Ok(connection) => return Ok(connection),
                    Err(error) => failure = Some(error),
                }
            }
        }

        if let Some(pools) = last_resort {
            return self.dial_among(&pools, call).await;
        }
        if has_unready_pods && let Some(terminating) = self.terminating_endpoints(call).await {
            let candidates = balance::slice_endpoints(&terminating, self.may_call_outside());
            return self.dial_any(candidates, call.service_port()).await;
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

    async fn dial_slices(&self, key: &EndpointsKey, call: &Call) -> anyhow::Result<Connection> {
        // A new Service is in the address index a moment before it has its slices.
        let has_any = |slices: &Endpoints| !slices.listed.endpoints.is_empty();
        let endpoints = self.discovery.endpoints(key).until(Instant::now() + LOOKUP, has_any).await;
        let endpoints = endpoints.context(NO_ENDPOINTS_YET)?;
        let candidates = balance::slice_endpoints(&endpoints, self.may_call_outside());
        anyhow::ensure!(
            !candidates.is_empty(),
            "the Service has no ready endpoint that this pod may call on this port"
        );
        self.dial_any(candidates, call.service_port()).await
    }

    /// The instances of each Consul name among the pods of the Kubernetes Service at `service_path`.
    async fn pools_of_service<'a>(&self, targets: &'a [Target], service_path: &str) -> Vec<Pool<'a>> {
        // A new Service is in the address book a moment before its pods' entries name it.
        let know_the_service = |instances: &Instances| {
            let mut port_maps = instances.listed.endpoints.iter().filter_map(|endpoint| endpoint.port_map.as_ref());
            port_maps.any(|port_map| port_map.has_service(service_path))
        };
        let deadline = Instant::now() + LOOKUP;
        let mut pools = Vec::new();
        for target in targets {
            if let Some(instances) = self.discovery.instances(target).until(deadline, know_the_service).await {
                pools.push(Pool { target, instances });
            }
        }
        pools
    }

    async fn dial_among(&self, pools: &[Pool<'_>], call: &Call) -> anyhow::Result<Connection> {
        self.dial_any(balance::best_instances(pools, call).candidates, call.service_port()).await
    }

    /// None of the app's bytes have been sent when an attempt fails, so it is safe to try the next instance.
    async fn dial_any(
        &self,
        mut candidates: Vec<Candidate<'_>>,
        port: Option<&ServicePort>,
    ) -> anyhow::Result<Connection> {
        if let Some(port) = port {
            self.affinity.prefer(port, &mut candidates);
        }
        let mut failure = None;
        for candidate in candidates.iter().take(MAX_ATTEMPTS) {
            if let Some(port) = port {
                self.affinity.note_call(port, candidate.host);
            }
            match connect::to_instance(candidate, &self.identity).await {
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
