//! What the catalog should hold for a pod in the mesh.

use std::collections::BTreeMap;

use super::port_map::PortMap;
use crate::{
    annotations::dependencies,
    consul::{
        catalog::{
            self, Check, ClusterId, Entry, Instance, Locality, MAX_META_VALUE, PROXY_KIND, Proxy, TaggedAddress, meta,
            tagged,
        },
        expose::Expose,
    },
    contract::{
        injected_pod::PUBLIC_PORT,
        keys,
        service_name::{BLOCKED_SERVICE, PROXY_SUFFIX},
    },
    finding::{Finding, Verdict},
    identity::{Candidate, Identity, PodService},
    kubernetes::{Node, Pod, Service},
    text::quoting::truncate,
};

/// The Kubernetes node of a pod, and the cluster of both.
#[derive(Clone, Copy)]
pub struct Placement<'a> {
    pub cluster: &'a ClusterId,
    pub node: Option<&'a Node>,
}

const NODE_NOT_READY: &str = "is on a node that is not ready";

/// A finding's message and its fix may each take half of a termination message's 4,096 bytes.
pub(super) const MAX_TEXT: usize = 2048;

/// Whether the pod behind this check was well when last heard of, and only its node has gone silent. After an
/// outage of the control plane, Kubernetes can say that of every node at once.
pub fn blames_only_the_node(check: &Check) -> bool {
    check.output.ends_with(NODE_NOT_READY)
}

/// Why `pod` should get no traffic, if so. The text has no time in it, so that it changes only with the pod.
pub(crate) fn unhealthy(pod: &Pod, containers_are_ready: bool, node: Option<&Node>) -> Option<String> {
    let state = if pod.metadata.deletion_timestamp.is_some() {
        "is terminating"
    } else if !containers_are_ready || !pod.others_gates_are_open() {
        "is not ready"
    } else if !node.is_some_and(Node::is_ready) {
        NODE_NOT_READY
    } else {
        return None;
    };
    Some(format!("Pod \"{}\" {state}", pod.metadata.path()))
}

/// The service's entry and the proxy's, for each name of a pod whose identity is recorded. It is an error if the pod may
/// not keep that identity.
pub fn entries(
    candidate: &Candidate<'_>,
    identity: &Identity,
    placement: Placement<'_>,
) -> Result<Vec<Entry>, Finding> {
    candidate.may_keep(identity)?;
    let mut entries = Vec::new();
    for (own, public_port) in identity.services.iter().zip(PUBLIC_PORT..) {
        let fault = fault_of(candidate, own, placement);
        let service = service_instance(candidate, identity, own, placement);
        let proxy = proxy_instance(candidate, &service, public_port);
        entries.push(entry(candidate.pod, placement.cluster, service, fault.clone()));
        entries.push(entry(candidate.pod, placement.cluster, proxy, fault));
    }
    Ok(entries)
}

/// Why this service of the pod's should get no traffic, if so.
fn fault_of(candidate: &Candidate<'_>, own: &PodService, placement: Placement<'_>) -> Option<String> {
    let pod = candidate.pod;
    if candidate.started_before_its_port(own) {
        return Some(format!("Pod \"{}\" started without a port", pod.metadata.path()));
    }
    if let Some(name) = &own.service
        && !candidate.selecting.iter().any(|service| service.name() == name)
    {
        return Some(format!("Service \"{name}\" no longer selects Pod \"{}\"", pod.metadata.path()));
    }
    unhealthy(pod, pod.has_true_condition("ContainersReady"), placement.node)
}

fn proxy_instance(candidate: &Candidate<'_>, service: &Instance, public_port: u16) -> Instance {
    let Candidate { pod, settings, .. } = *candidate;
    let mut proxy = Proxy {
        destination_service_name: service.service.clone(),
        destination_service_id: service.id.clone(),
        local_service_port: service.port,
        // The mode is always stated, so that a `proxy-defaults` entry cannot claim a redirection that is not there.
        mode: if pod.is_redirected() { "transparent" } else { "direct" }.into(),
        config: proxy_config(candidate),
        ..Proxy::default()
    };
    if service.port != 0 {
        proxy.local_service_address = app_address(candidate).into();
    }
    if settings.dataplane.is_some() {
        proxy.expose = Expose::of_pod(pod);
    }
    // An upstream's local port can be bound only once in a pod, so the first proxy has them all.
    if public_port == PUBLIC_PORT {
        proxy.upstreams = settings.upstreams.iter().map(|declared| declared.upstream.clone()).collect();
    }
    Instance {
        kind: PROXY_KIND.into(),
        id: format!("{}{PROXY_SUFFIX}", service.id),
        service: format!("{}{PROXY_SUFFIX}", service.service),
        port: public_port,
        proxy,
        ..service.clone()
    }
}

fn has_envoy_on_ipv6(candidate: &Candidate<'_>) -> bool {
    candidate.settings.dataplane.is_some() && candidate.pod.address().is_some_and(|address| address.is_ipv6())
}

/// Envoy tries only this address, so it follows the pod's family, as under consul-k8s. A pod without the version's
/// annotation is from the first release, and its app may listen only on what it was given then.
fn app_address(candidate: &Candidate<'_>) -> &'static str {
    let is_from_first_release = candidate.pod.metadata.annotation(keys::K8S_VERSION).is_none();
    if has_envoy_on_ipv6(candidate) && !is_from_first_release { "::1" } else { "127.0.0.1" }
}

fn proxy_config(candidate: &Candidate<'_>) -> BTreeMap<String, serde_json::Value> {
    let Candidate { pod, settings, selecting, .. } = *candidate;
    let mut config = settings.dataplane.as_ref().map(|envoy| envoy.proxy_config.clone()).unwrap_or_default();
    if let Some(scrape) = &settings.scrape
        && settings.dataplane.is_some()
    {
        let everywhere = if has_envoy_on_ipv6(candidate) { "[::]" } else { "0.0.0.0" };
        config.insert("envoy_prometheus_bind_addr".into(), format!("{everywhere}:{}", scrape.own.port).into());
    }
    config.extend([PortMap::of(pod, selecting).to_config()]);
    config
}

fn service_instance(
    candidate: &Candidate<'_>,
    identity: &Identity,
    own: &PodService,
    placement: Placement<'_>,
) -> Instance {
    let Candidate { pod, settings, .. } = *candidate;
    let kubernetes_service = candidate.service_of(&own.name, own.service.as_deref());

    let mut meta = BTreeMap::new();
    for (key, text) in &settings.meta {
        // These keys are ours also where we leave them unset.
        if ![meta::SERVICE, meta::SERVICE_COUNT, meta::DEPENDS_ON].contains(&key.as_str()) {
            meta.insert(key.clone(), with_pod_name(text, pod));
        }
    }
    if let Some(name) = own.service.as_deref().or(kubernetes_service.map(Service::name)) {
        meta.insert(meta::SERVICE.into(), name.into());
    }
    if identity.services.len() > 1 {
        meta.insert(meta::SERVICE_COUNT.into(), identity.services.len().to_string());
    }
    if let Some(listed) = dependencies::published(pod) {
        meta.insert(meta::DEPENDS_ON.into(), listed);
    }
    meta.extend(pod_meta(pod, placement.cluster));

    let mut tagged_addresses = BTreeMap::new();
    if pod.is_redirected()
        && let Some(service) = kubernetes_service
        && let Some(cluster_ip) = service.cluster_ips().next()
    {
        let port = service.ports_toward(pod, own.port).next().unwrap_or(0);
        tagged_addresses.insert(tagged::CLUSTER_IP.into(), TaggedAddress { address: cluster_ip.to_string(), port });
    }

    Instance {
        id: instance_id(pod, &own.name),
        service: own.name.to_string(),
        address: pod.status.pod_ip.clone(),
        port: own.port,
        tags: settings.tags.iter().map(|tag| with_pod_name(tag, pod)).collect(),
        meta,
        tagged_addresses,
        locality: placement.node.and_then(locality_of).unwrap_or_default(),
        ..Instance::default()
    }
}

/// As under consul-k8s, a tag or a meta value of exactly `$POD_NAME` stands for the pod's name.
fn with_pod_name(text: &str, pod: &Pod) -> String {
    if text == "$POD_NAME" { pod.metadata.name.clone() } else { text.into() }
}

fn locality_of(node: &Node) -> Option<Locality> {
    let region = node.metadata.label("topology.kubernetes.io/region")?;
    let zone = node.zone().unwrap_or_default();
    Some(Locality { region: region.into(), zone: zone.into() })
}

/// The one critical entry of a pod that may not start. It carries the finding to connect-init.
pub fn blocked(pod: &Pod, counting: &[&Service], finding: &Finding, cluster: &ClusterId) -> Entry {
    let verdict = Verdict::stopped_by(finding.code).as_str();
    let services: Vec<&str> = counting.iter().map(|service| service.name()).collect();
    let mut meta = pod_meta(pod, cluster);
    meta.insert(meta::VERDICT.into(), verdict.into());
    meta.insert(meta::SERVICES.into(), truncate(&services.join(","), MAX_META_VALUE).into());
    let short = Finding::new(finding.code, truncate(&finding.message, MAX_TEXT), truncate(&finding.fix, MAX_TEXT));
    meta.extend(catalog::spread(meta::FINDING, &short));
    let instance = Instance {
        id: instance_id(pod, BLOCKED_SERVICE),
        service: BLOCKED_SERVICE.into(),
        address: pod.status.pod_ip.clone(),
        meta,
        ..Instance::default()
    };
    entry(pod, cluster, instance, Some(format!("Pod \"{}\" may not start: {verdict}", pod.metadata.path())))
}

/// The finding that [`blocked`] put into an instance.
pub fn blocking_finding(instance: &Instance) -> Option<Finding> {
    if instance.service == BLOCKED_SERVICE { instance.gather(meta::FINDING) } else { None }
}

fn instance_id(pod: &Pod, name: &str) -> String {
    format!("{}-{name}-{}", pod.metadata.name, pod.metadata.uid)
}

fn pod_meta(pod: &Pod, cluster: &ClusterId) -> BTreeMap<String, String> {
    let mut meta = cluster.mark();
    meta.insert(meta::POD_NAME.into(), pod.metadata.name.clone());
    meta.insert(meta::POD_UID.into(), pod.metadata.uid.clone());
    meta.insert(meta::NAMESPACE.into(), pod.metadata.namespace.clone());
    meta
}

pub(crate) fn entry(pod: &Pod, cluster: &ClusterId, instance: Instance, fault: Option<String>) -> Entry {
    let check = Check::readiness(&pod.metadata.namespace, &instance, fault);
    let node_address = if pod.status.host_ip.is_empty() { "127.0.0.1" } else { &pod.status.host_ip };
    Entry { node: cluster.node_name(&pod.spec.node_name), node_address: node_address.into(), instance, check }
}
