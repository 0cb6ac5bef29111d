//! The app's own calls. Each passes four stages, and no stage calls another:
//!
//! 1. [`destination`] finds what the app has called.
//! 2. [`route`] chooses the targets, as the traffic rules say.
//! 3. [`balance`] puts a target's instances in the order in which to try them.
//! 4. [`connect`] dials one instance, and checks its identity.
//!
//! [`listener`] accepts the calls, and [`Outbound`] runs the stages, with retries and failover.

mod balance;
mod connect;
mod destination;
pub mod listener;
mod route;

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, anyhow};
use balance::{Candidate, Pool};
use connect::Connection;
use destination::{PodDestination, PortChoice, ServiceDestination};
use moorline_model::{
    consul::{
        catalog::Status,
        upstream::{DestinationType, Upstream},
    },
    routing::chain::{Branch, Target},
};
use route::Route;
use tokio::time::Instant;

use crate::{
    discovery::{
        Discovery, Host, Instances,
        watches::{LOOKUP, Watched},
    },
    identity,
    tasks::BackgroundTasks,
};

/// How many instances of one target a connection tries. Each can take a whole connect timeout.
const MAX_ATTEMPTS: usize = 3;

pub struct Outbound {
    identity: identity::Current,
    discovery: Discovery,
    /// The answers of the prepared queries among the pod's upstreams, by name.
    queries: HashMap<String, Watched<Arc<Instances>>>,
}

impl Outbound {
    pub fn new(
        identity: identity::Current,
        discovery: Discovery,
        upstreams: &[Upstream],
        tasks: &mut BackgroundTasks,
    ) -> Self {
        let mut queries = HashMap::new();
        for upstream in upstreams {
            let name = &upstream.destination_name;
            if upstream.destination_type == DestinationType::PreparedQuery && !queries.contains_key(name) {
                queries.insert(name.clone(), discovery.follow_query(name, tasks));
            }
        }
        Self { identity, discovery, queries }
    }

    /// Reads an upstream's rules and instances before its first call. The wait is short, because an upstream that Consul
    /// cannot answer for, such as one in a lost datacenter, must not keep the app from starting.
    pub async fn preload(&self, upstream: &Upstream) {
        let deadline = Instant::now() + LOOKUP;
        match destination::of_upstream(upstream) {
            Ok(ServiceDestination::PreparedQuery { name }) => {
                self.answer_of_query(&name, deadline).await;
            }
            Ok(ServiceDestination::Consul { name, datacenter, .. }) => {
                let rules =
                    self.discovery.traffic_rules(&name, &datacenter).known_by(deadline).await.unwrap_or_default();
                for Branch { targets, .. } in &rules.branches {
                    if let Some(first_choice) = targets.first() {
                        self.discovery.instances(first_choice).known_by(deadline).await;
                    }
                }
            }
            _ => {}
        }
    }

    async fn answer_of_query(&self, name: &str, deadline: Instant) -> Option<Arc<Instances>> {
        self.queries.get(name)?.clone().known_by(deadline).await
    }

    async fn dial_pod(&self, pod: &PodDestination) -> anyhow::Result<Connection> {
        let host = Host::Address(pod.address);
        self.dial_any(&[Candidate { service: &pod.service, datacenter: "", host: &host, port: pod.port }]).await
    }

    async fn dial_service(&self, service: &ServiceDestination) -> anyhow::Result<Connection> {
        let ports = service.port_choice();
        match route::choose(service, &self.discovery, fastrand::f64()).await? {
            Route::Failover(targets) => self.fail_over(&targets, &ports).await,
            Route::AllOf { targets, service_path } => {
                let pools = self.pools_of_service(&targets, &service_path).await;
                self.dial_among(&pools, &ports).await.with_context(|| format!("Service {service_path}"))
            }
            Route::PreparedQuery(name) => {
                let answer = self.answer_of_query(&name, Instant::now() + LOOKUP).await;
                let instances = answer.context("Consul has not answered the query yet")?;
                self.dial_among(&[Pool { target: &Target::default(), instances }], &ports).await
            }
        }
    }

    /// Tries each target in turn. Instances whose node has gone silent come after those of every other target.
    async fn fail_over(&self, targets: &[Target], ports: &PortChoice) -> anyhow::Result<Connection> {
        let mut failure = None;
        let mut last_resort = None;
        for target in targets {
            let Some(instances) = self.discovery.instances(target).known_by(Instant::now() + LOOKUP).await else {
                failure = Some(self.discovery.unlisted(target, "Consul has not listed its instances yet"));
                continue;
            };
            if instances.endpoints.is_empty() {
                failure.get_or_insert_with(|| self.discovery.unlisted(target, "Consul lists no passing instance"));
                continue;
            }

            let pools = [Pool { target, instances }];
            let best = balance::best_instances(&pools, ports);
            match best.status {
                None => {}
                Some(Status::Critical) => {
                    last_resort.get_or_insert_with(|| pools.clone());
                }
                Some(Status::Passing | Status::Warning) => match self.dial_any(&best.candidates).await {
                    Ok(connection) => return Ok(connection),
                    Err(error) => failure = Some(error),
                },
            }
        }

        match last_resort {
            Some(pools) => self.dial_among(&pools, ports).await,
            None => Err(failure.unwrap_or_else(|| anyhow!("Consul lists no passing instance"))),
        }
    }

    /// The instances of each Consul name among the pods of the Kubernetes Service at `service_path`.
    async fn pools_of_service<'a>(&self, targets: &'a [Target], service_path: &str) -> Vec<Pool<'a>> {
        // A new Service is in the address index a moment before its pods' entries name it.
        let know_the_service = |instances: &Arc<Instances>| {
            let mut port_maps = instances.endpoints.iter().filter_map(|endpoint| endpoint.port_map.as_ref());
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

    async fn dial_among(&self, pools: &[Pool<'_>], ports: &PortChoice) -> anyhow::Result<Connection> {
        self.dial_any(&balance::best_instances(pools, ports).candidates).await
    }

    /// None of the app's bytes have been sent when an attempt fails, so it is safe to try the next instance.
    async fn dial_any(&self, candidates: &[Candidate<'_>]) -> anyhow::Result<Connection> {
        let mut failure = None;
        for candidate in candidates.iter().take(MAX_ATTEMPTS) {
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
