//! Gathers what `explain --to` judges a call by: the sidecars' answers at both ends, and Kubernetes' objects.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use futures::future::join_all;
use moorline_consul::{
    Client,
    catalog::{self, Health},
};
use moorline_model::{
    annotations::upstreams,
    checks::{
        call::{self, CalledService, Callee, Facts, Party, Target, direct},
        network_policy::NetworkPolicy,
    },
    config::Config,
    consul::catalog::Status,
    contract::trace::{
        Decision, InboundQuestion, Instance, MAX_INSTANCES, OutboundAnswer, OutboundQuestion, Request, Routing, Split,
        Way,
    },
    kubernetes::{Meta, Namespace, Pod},
    routing::{intentions::Source, jwt::Tokens},
};
use tokio::sync::OnceCell;

use super::services::Services;
use crate::live::{
    self, Cluster, parse,
    sidecars::{self, NotAsked},
    tunnel,
};
use crate::output;

/// The port of a call that names none, unless its Service has only another.
const HTTP_PORT: u16 = 80;

pub struct Call<'a> {
    pub cluster: &'a Cluster,
    /// This is `None` where the chart's values are not known.
    pub known_config: Option<&'a Config>,
    pub caller: &'a Pod,
    pub target: &'a Target,
    pub request: Request,
}

struct Gatherer<'a> {
    call: &'a Call<'a>,
    config: &'a Config,
    /// Consul is reached only for a pod whose sidecar cannot be asked.
    consul: OnceCell<Option<Client>>,
}

impl Call<'_> {
    pub async fn facts(&self) -> anyhow::Result<Facts> {
        let defaults = Config::default();
        let config = self.known_config.unwrap_or(&defaults);
        Gatherer { call: self, config, consul: OnceCell::new() }.facts().await
    }
}

impl Gatherer<'_> {
    async fn facts(&self) -> anyhow::Result<Facts> {
        let Call { cluster, caller, target, .. } = *self.call;
        let services = Services::read(cluster, target).await?;
        let named = services.named_by(target, &caller.metadata.namespace);
        let port = target.port.or(named.and_then(|(service, _)| service.only_tcp_port())).unwrap_or(HTTP_PORT);
        if target.port.is_none() && named.is_none_or(|(service, _)| service.only_tcp_port().is_none()) {
            output::note(&format!("note: taking port {HTTP_PORT}; HOST:PORT names another"));
        }
        let mut service = match named {
            Some((service, _)) => services.with_pods(service).await,
            None => None,
        };

        let request = self.call.request.clone();
        let mut question = OutboundQuestion { host: target.host.clone(), port, request, shake_hands_with: Vec::new() };
        let (mut answer, why_not_asked) = match sidecars::outbound(cluster, caller, self.config, &question).await {
            Ok(answer) => (answer, None),
            Err(cause) => {
                let one_pod = named.and_then(|(_, pod)| pod);
                (self.answer_without_a_sidecar(port, service.as_ref(), one_pod).await, Some(cause.to_string()))
            }
        };
        // The name may be an alias, or one that the pod's own search list reads otherwise.
        if let OutboundAnswer::Resolved { address, .. } = &answer
            && let Some(owner) = services.at(*address)
            && named.is_none_or(|(service, _)| service != owner)
        {
            service = services.with_pods(owner).await;
        }

        let mut callees = self.callees(&answer, port, service.as_ref()).await;
        let can_shake_hands = |callee: &&Callee| callee.instance.uses_mtls && callee.may_know_the_trace;
        question.shake_hands_with =
            callees.iter().filter(can_shake_hands).filter_map(|callee| callee.instance.host.parse().ok()).collect();
        if why_not_asked.is_none()
            && !question.shake_hands_with.is_empty()
            && let Ok(second) = sidecars::outbound(cluster, caller, self.config, &question).await
        {
            // A failed handshake may have moved the call on to a failover target, and so to other instances.
            callees = self.callees(&second, port, service.as_ref()).await;
            answer = second;
        }

        let is_not_found = matches!(answer, OutboundAnswer::NoSuchName(_));
        Ok(Facts {
            caller: self.party(caller.clone()).await,
            host: target.host.clone(),
            port,
            answer,
            why_not_asked,
            service,
            similar_names: if is_not_found {
                services.similar_to(target, &caller.metadata.namespace)
            } else {
                Vec::new()
            },
            policies: self.policies(&callees).await.map_err(|error| format!("{error:#}")),
            callees,
        })
    }

    /// `one_pod` is the host name of the one pod of `service` that is called.
    async fn answer_without_a_sidecar(
        &self,
        port: u16,
        service: Option<&CalledService>,
        one_pod: Option<&str>,
    ) -> OutboundAnswer {
        let Call { caller, target, .. } = *self.call;
        let Some(address) = target.address().or(service.and_then(|service| service.address(one_pod))) else {
            return OutboundAnswer::NoSuchName("no Service that you may list has an address under that name".into());
        };
        let way = if address.is_loopback() {
            self.way_of_upstream(port).await.unwrap_or(Way::WithinPod(Vec::new()))
        } else if !caller.is_meshed() || !caller.is_redirected() {
            Way::NotRedirected
        } else {
            let instances = self.by_kubernetes(SocketAddr::new(address, port), service, true).await;
            if instances.iter().any(|instance| instance.uses_mtls) {
                through_the_mesh(&target.host, instances)
            } else {
                Way::OutsideMesh { is_allowed: true }
            }
        };
        OutboundAnswer::Resolved { address, way }
    }

    async fn way_of_upstream(&self, port: u16) -> Option<Way> {
        let declared =
            upstreams::of(self.call.caller).into_iter().find(|declared| declared.upstream.local_bind_port == port)?;
        let upstream = declared.upstream;
        let request = Health::of_proxies(&upstream.destination_name, &upstream.datacenter);
        let listed: Vec<Health> = catalog::list(&self.consul().await?.send(&request).await.ok()?).ok()?;
        let mut instances = Vec::new();
        for health in listed.iter().filter(|health| health.status() != Status::Critical).take(MAX_INSTANCES) {
            instances.push(Instance {
                host: health.host().into(),
                port: health.service.port,
                uses_mtls: true,
                attempt: None,
            });
        }
        Some(through_the_mesh(&upstream.destination_name, instances))
    }

    /// The pods behind `dialled`, as kube-proxy would pick them.
    async fn by_kubernetes(
        &self,
        dialled: SocketAddr,
        service: Option<&CalledService>,
        is_by_a_sidecar: bool,
    ) -> Vec<Instance> {
        if let Some(called) = service.filter(|called| called.service.cluster_ips().any(|own| own == dialled.ip())) {
            return called.instances(dialled.port(), is_by_a_sidecar);
        }
        let pod = self.pod_at(dialled.ip(), service).await;
        pod.iter().map(|pod| direct::instance(pod, dialled.port(), is_by_a_sidecar)).collect()
    }

    async fn pod_at(&self, address: IpAddr, service: Option<&CalledService>) -> Option<Pod> {
        let mut selected = service.iter().flat_map(|called| &called.pods);
        if let Some(pod) = selected.find(|pod| pod.addresses().any(|own| own == address)) {
            return Some(pod.clone());
        }
        let cluster = self.call.cluster;
        match cluster.pod_at(address, None).await {
            Ok(pod) => pod,
            Err(_) => cluster.pod_at(address, Some(&cluster.namespace)).await.ok()?,
        }
    }

    async fn callees(&self, answer: &OutboundAnswer, port: u16, service: Option<&CalledService>) -> Vec<Callee> {
        let mut request = &self.call.request;
        let instances = match answer {
            OutboundAnswer::NoSuchName(_)
            | OutboundAnswer::Resolved { way: Way::WithinPod(_) | Way::Unknown(_), .. } => Vec::new(),
            OutboundAnswer::Resolved { way: Way::Mesh(routing), .. } => {
                request = routing.request.as_ref().unwrap_or(request);
                routing
                    .splits
                    .iter()
                    .filter(|split| split.share > 0.0)
                    .flat_map(|split| split.instances.clone())
                    .collect()
            }
            OutboundAnswer::Resolved { address, .. } => {
                self.by_kubernetes(SocketAddr::new(*address, port), service, false).await
            }
        };
        join_all(instances.into_iter().map(|instance| self.callee(instance, request, service))).await
    }

    async fn callee(&self, instance: Instance, request: &Request, service: Option<&CalledService>) -> Callee {
        let answer = Err(format!("{} is no pod that you may list", instance.host));
        let mut callee = Callee { instance, party: None, answer, may_know_the_trace: false, decision_in_consul: None };
        let Ok(address) = callee.instance.host.parse() else { return callee };
        let Some(pod) = self.pod_at(address, service).await else { return callee };

        let source = call::name_of(self.call.caller).filter(|_| callee.instance.uses_mtls);
        let dialled = SocketAddr::new(address, callee.instance.port);
        let question = InboundQuestion { source, dialled, request: request.clone() };
        let answer = sidecars::inbound(self.call.cluster, &pod, self.config, &question).await;
        // A pod that does not answer may be on a dead node, which only a handshake can show.
        callee.may_know_the_trace = matches!(answer, Ok(_) | Err(NotAsked::Failed(_)));
        if answer.is_err() {
            callee.decision_in_consul = self.decision_in_consul(&pod, &question).await;
        }
        callee.answer = answer.map_err(|cause| format!("{} was not asked, as {cause}", pod.metadata.path()));
        callee.party = Some(self.party(pod).await);
        callee
    }

    /// Gives `None` where the verdict depends on what only the sidecar knows, which is a JWT's keys or its audit mode.
    async fn decision_in_consul(&self, callee: &Pod, question: &InboundQuestion) -> Option<Decision> {
        let source = Source::local(question.source.as_ref()?);
        let policy = self.consul().await?.policy_for_a_reader(&call::name_of(callee)?).await.ok()?;
        let decision = policy.decide(&source, Some(&question.request.head().ok()?), &Tokens::default());
        let needs_keys = decision.judges_requests && !policy.named_jwt_providers().is_empty();
        let may_audit = self.config.connect_inject.allow_audit && callee.knows_the_stream();
        let is_in_doubt = decision.denial.is_some() && (needs_keys || (may_audit && policy.is_safe_to_allow(&source)));
        if is_in_doubt { None } else { Some(decision) }
    }

    async fn consul(&self) -> Option<&Client> {
        let reach = async || tunnel::reach_consul(self.call.cluster, self.call.known_config).await.ok();
        self.consul.get_or_init(reach).await.as_ref()
    }

    async fn party(&self, pod: Pod) -> Party {
        let traffic = sidecars::traffic(self.call.cluster, &pod, self.config).await.ok();
        Party { namespace: self.namespace_of(&pod).await, traffic, pod }
    }

    async fn namespace_of(&self, pod: &Pod) -> Option<Meta> {
        let namespace = self.call.cluster.get(live::NAMESPACES, None, &pod.metadata.namespace).await.ok()??;
        Some(parse::<Namespace>(&namespace).ok()?.metadata)
    }

    async fn policies(&self, callees: &[Callee]) -> anyhow::Result<Vec<NetworkPolicy>> {
        let pods = callees.iter().filter_map(|callee| Some(&callee.party.as_ref()?.pod)).chain([self.call.caller]);
        let namespaces: BTreeSet<&str> = pods.map(|pod| pod.metadata.namespace.as_str()).collect();
        let mut policies = Vec::new();
        for namespace in namespaces {
            policies
                .extend(self.call.cluster.list_as::<NetworkPolicy>(live::NETWORK_POLICIES, Some(namespace), "").await?);
        }
        Ok(policies)
    }
}

fn through_the_mesh(service: &str, instances: Vec<Instance>) -> Way {
    let split = Split { name: service.into(), share: 1.0, count: instances.len(), instances, ..Split::default() };
    Way::Mesh(Routing { service: service.into(), splits: vec![split], ..Routing::default() }.into())
}
