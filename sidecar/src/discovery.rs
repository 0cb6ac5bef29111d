//! The traffic rules and the instances of the services that this pod calls.

pub mod address_index;
pub mod intentions;
pub mod watches;

use std::{
    net::IpAddr,
    sync::{Arc, atomic::AtomicUsize},
    time::Duration,
};

use anyhow::anyhow;
use moorline_consul::{
    Client,
    catalog::{self, Health, QueryAnswer},
    connect::CompiledChain,
};
use moorline_model::{
    checks::mismatch::TokenSource,
    consul::catalog::{Check, ClusterId, Status, tagged},
    identity::acl,
    registration::{
        mesh,
        port_map::{PortMap, ProxyPorts},
    },
    routing::chain::{Target, TrafficRules},
};
use tokio::time::sleep;
use watches::{Sender, Watched, Watches};

use crate::tasks::BackgroundTasks;

/// With the address index's 40 pages and DNS's 16 names, these stay within the 200 connections that Consul allows one
/// client.
const MAX_SERVICES: usize = 64;
const MAX_TARGETS: usize = 72;
/// A prepared query cannot block, so it is asked this often.
const QUERY_PERIOD: Duration = Duration::from_secs(2);

/// One instance of a service, as a caller needs it.
pub struct Endpoint {
    pub host: Host,
    pub proxy_ports: ProxyPorts,
    /// This is `None` for an instance that is not ready. A critical one is on a node that has gone silent.
    pub status: Option<Status>,
    pub virtual_ip: Option<IpAddr>,
    /// Only this cluster's pods have one.
    pub port_map: Option<PortMap>,
}

#[derive(Clone, Debug)]
pub enum Host {
    Address(IpAddr),
    Name(String),
}

impl std::fmt::Display for Host {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Address(address) => address.fmt(formatter),
            Self::Name(name) => name.fmt(formatter),
        }
    }
}

pub struct Instances {
    /// The identity that each must prove. An empty datacenter is our own.
    pub service: String,
    pub datacenter: String,
    pub endpoints: Vec<Endpoint>,
    /// This counts the calls, so that the instances take turns.
    pub turn: AtomicUsize,
}

/// Which discovery chain is meant.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ChainKey {
    service: String,
    datacenter: String,
}

#[derive(Clone)]
pub struct Discovery {
    consul: Client,
    cluster: Option<ClusterId>,
    own_datacenter: String,
    traffic_rules: Arc<Watches<ChainKey, Arc<TrafficRules>>>,
    targets: Arc<Watches<Target, Arc<Instances>>>,
}

impl Discovery {
    pub fn new(consul: Client, cluster: Option<ClusterId>, own_datacenter: String) -> Self {
        let traffic_rules = Arc::new(Watches::new(MAX_SERVICES));
        let targets = Arc::new(Watches::new(MAX_TARGETS));
        Self { consul, cluster, own_datacenter, traffic_rules, targets }
    }

    pub fn traffic_rules(&self, service: &str, datacenter: &str) -> Watched<Arc<TrafficRules>> {
        let key = ChainKey { service: service.into(), datacenter: datacenter.into() };
        self.traffic_rules.get(&key, |sender| self.clone().follow_chain(key.clone(), sender))
    }

    pub fn instances(&self, target: &Target) -> Watched<Arc<Instances>> {
        self.targets.get(target, |sender| self.clone().follow_target(target.clone(), sender))
    }

    /// Says why the instances of `target` are not listed, and names the policy where ACLs may be the cause. Another
    /// datacenter refuses a token that may not read the service, and lists nothing to one that may not read nodes.
    pub fn unlisted(&self, target: &Target, what_happened: &str) -> anyhow::Error {
        let is_elsewhere = !target.datacenter.is_empty() && target.datacenter != self.own_datacenter;
        if is_elsewhere && self.consul.token_source() != TokenSource::None {
            anyhow!("{what_happened}; {}", acl::anonymous_policy_hint(&target.datacenter))
        } else {
            anyhow!("{what_happened}")
        }
    }

    /// The polling ends with `tasks`. If it outlived them, it would log in to Consul again after the sidecar's logout.
    pub fn follow_query(&self, name: &str, tasks: &mut BackgroundTasks) -> Watched<Arc<Instances>> {
        Watched::start_among(tasks, |sender| self.clone().poll_query(name.into(), sender))
    }

    async fn follow_chain(self, ChainKey { service, datacenter }: ChainKey, sender: Sender<Arc<TrafficRules>>) {
        let mut watch = self.consul.watch(CompiledChain::request(&service, &datacenter));
        let what = format!("the traffic rules of {service}");
        loop {
            let CompiledChain { chain } = watch.next_good(&what, |reply| reply.json()).await;
            let rules = chain.traffic_rules(&self.own_datacenter);
            if sender.borrow().as_deref() == Some(&rules) {
                continue;
            }
            for unmet in &rules.unmet {
                tracing::error!(upstream = service, "[needs-dataplane] its traffic rules have {unmet}");
            }
            // Every target is read now, so that a failover also works while Consul is away.
            for target in rules.targets() {
                self.instances(target);
            }
            sender.send_replace(Some(rules.into()));
        }
    }

    async fn follow_target(self, target: Target, sender: Sender<Arc<Instances>>) {
        let mut watch = self.consul.watch(Health::of_target(&target));
        let what = format!("the instances of {}", target.service);
        let mut had_any = false;
        loop {
            let listed: Vec<Health> = watches::next_lasting(&mut watch, &what, catalog::list, had_any).await;
            had_any = !listed.is_empty();
            sender.send_replace(Some(self.read(&listed, &target)));
        }
    }

    async fn poll_query(self, name: String, sender: Sender<Arc<Instances>>) {
        let mut watch = self.consul.watch(QueryAnswer::request(&name));
        watch.set_wait(QUERY_PERIOD);
        let what = format!("the prepared query {name}");
        loop {
            let QueryAnswer { service, datacenter, nodes } = watch.next_good(&what, |reply| reply.json()).await;
            sender.send_replace(Some(self.read(&nodes, &Target { service, datacenter, ..Target::default() })));
            sleep(QUERY_PERIOD).await;
        }
    }

    fn read(&self, listed: &[Health], target: &Target) -> Arc<Instances> {
        Arc::new(Instances {
            service: target.service.clone(),
            datacenter: target.datacenter.clone(),
            endpoints: listed.iter().map(|health| self.endpoint_of(health, target)).collect(),
            // Short-lived pods would otherwise all call the first instance.
            turn: fastrand::usize(..).into(),
        })
    }

    fn endpoint_of(&self, health: &Health, target: &Target) -> Endpoint {
        let host = match health.host().parse() {
            Ok(address) => Host::Address(address),
            Err(_) => Host::Name(health.host().into()),
        };
        let is_ready = health.checks.iter().all(|check| allows_calls(check, target));
        Endpoint {
            host,
            virtual_ip: health.service.tagged_address(tagged::VIRTUAL_IP).map(|address| address.ip()),
            proxy_ports: ProxyPorts::of(&health.service),
            status: if is_ready { Some(health.status()) } else { None },
            port_map: self.cluster.as_ref().and_then(|cluster| PortMap::read(&health.service, cluster)),
        }
    }
}

fn allows_calls(check: &Check, target: &Target) -> bool {
    match check.status {
        Status::Passing => true,
        Status::Warning => !target.subset.only_passing,
        Status::Critical => mesh::blames_only_the_node(check),
    }
}
