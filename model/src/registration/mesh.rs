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

/// The service and the proxy for each name of a pod whose identity is recorded. The error: its Service is ignored.
pub fn entries(
    candidate: &Candidate<'_>,
    identity: &Identity,
    placement: Placement<'_>,
) -> Result<Vec<Entry>, Finding> {
    candidate.may_keep(identity)?;
    let pod = candidate.pod;
    let mut entries = Vec::new();
    for (role, public_port) in identity.0.iter().zip(PUBLIC_PORT..) {
        let bound = role.service.as_deref().map(|name| (name, candidate.selecting.iter().find(|s| s.name() == name)));
        let fault = match bound {
            _ if candidate.missed_its_port(role) => {
                Some(format!("Pod \"{}\" started without a port", pod.metadata.path()))
            }
            Some((name, None)) => Some(format!("Service \"{name}\" no longer selects Pod \"{}\"", pod.metadata.path())),
            _ => unhealthy(pod, pod.holds("ContainersReady"), placement.node),
        };
        let service = service_instance(candidate, identity, role, placement);
        let upstreams = candidate.settings.upstreams.iter().filter(|_| public_port == PUBLIC_PORT);
        let proxy = Instance {
            kind: PROXY_KIND.into(),
            id: format!("{}{PROXY_SUFFIX}", service.id),
            service: format!("{}{PROXY_SUFFIX}", role.name),
            port: public_port,
            proxy: Proxy {
                destination_service_name: service.service.clone(),
                destination_service_id: service.id.clone(),
                local_service_address: if role.port == 0 { String::new() } else { app_address(candidate).into() },
                local_service_port: role.port,
                // Said outright, so that a `proxy-defaults` entry cannot claim a redirection that is not there.
                mode: if pod.is_redirected() { "transparent" } else { "direct" }.into(),
                config: proxy_config(candidate),
                expose: candidate.settings.dataplane.as_ref().map(|_| Expose::of_pod(pod)).unwrap_or_default(),
                upstreams: upstreams.map(|declared| declared.upstream.clone()).collect(),
            },
            ..service.clone()
        };
        entries.extend([service, proxy].map(|instance| entry(pod, placement.cluster, instance, fault.clone())));
    }
    Ok(entries)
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
    role: &PodService,
    placement: Placement<'_>,
) -> Instance {
    let Candidate { pod, settings, .. } = *candidate;
    let expand = |text: &String| if text == "$POD_NAME" { pod.metadata.name.clone() } else { text.clone() };
    let mut meta: BTreeMap<_, _> = settings.meta.iter().map(|(key, text)| (key.clone(), expand(text))).collect();
    let own = candidate.service_of(&role.name, role.service.as_deref());
    let service = role.service.as_deref().or(own.map(Service::name));
    let cluster_ip = own.filter(|_| pod.is_redirected()).and_then(|own| {
        let port = own.ports_toward(pod, role.port).next().unwrap_or(0);
        Some((tagged::CLUSTER_IP.into(), TaggedAddress { address: own.cluster_ips().next()?.to_string(), port }))
    });
    let roles = (identity.0.len() > 1).then(|| identity.0.len().to_string());
    for (key, text) in [
        (meta::SERVICE, service.map(String::from)),
        (meta::ROLES, roles),
        (meta::DEPENDS_ON, dependencies::published(pod)),
    ] {
        meta.remove(key);
        meta.extend(text.map(|text| (key.into(), text)));
    }
    meta.extend(pod_meta(pod, placement.cluster));
    let topology = |key| placement.node.and_then(|node| node.metadata.label(key)).map(String::from);
    let zone = topology("topology.kubernetes.io/zone").unwrap_or_default();
    Instance {
        id: instance_id(pod, &role.name),
        service: role.name.to_string(),
        address: pod.status.pod_ip.clone(),
        port: role.port,
        tags: settings.tags.iter().map(expand).collect(),
        meta,
        tagged_addresses: cluster_ip.into_iter().collect(),
        locality: topology("topology.kubernetes.io/region").map(|region| Locality { region, zone }).unwrap_or_default(),
        ..Instance::default()
    }
}

/// The one critical entry of a pod that may not start. It carries the finding to connect-init.
pub fn blocked(pod: &Pod, counting: &[&Service], finding: &Finding, cluster: &ClusterId) -> Entry {
    let verdict = Verdict::stopped_by(finding.code).as_str();
    let services: Vec<&str> = counting.iter().map(|service| service.name()).collect();
    let mut meta = pod_meta(pod, cluster);
    meta.insert(meta::VERDICT.into(), verdict.into());
    meta.insert(meta::SERVICES.into(), truncate(&services.join(","), MAX_META_VALUE).into());
    let short = Finding::new(finding.code, truncate(&finding.message, 2048), truncate(&finding.fix, 2048));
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
    instance.gather(meta::FINDING).filter(|_| instance.service == BLOCKED_SERVICE)
}

fn instance_id(pod: &Pod, name: &str) -> String {
    format!("{}-{name}-{}", pod.metadata.name, pod.metadata.uid)
}

fn pod_meta(pod: &Pod, cluster: &ClusterId) -> BTreeMap<String, String> {
    let own = &pod.metadata;
    let pairs = [(meta::POD_NAME, &own.name), (meta::POD_UID, &own.uid), (meta::NAMESPACE, &own.namespace)];
    pairs.into_iter().map(|(key, text)| (key.into(), text.clone())).chain(cluster.mark()).collect()
}

pub(crate) fn entry(pod: &Pod, cluster: &ClusterId, instance: Instance, fault: Option<String>) -> Entry {
    let check = Check::readiness(&pod.metadata.namespace, &instance, fault);
    let node_address = if pod.status.host_ip.is_empty() { "127.0.0.1" } else { &pod.status.host_ip };
    Entry { node: cluster.node_name(&pod.spec.node_name), node_address: node_address.into(), instance, check }
}
