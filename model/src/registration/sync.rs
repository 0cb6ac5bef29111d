//! Catalog sync: Kubernetes Services into Consul, and Consul's own services into Kubernetes.

pub mod import;

use std::collections::BTreeMap;

use crate::{
    annotations::settings,
    config::{Config, NodeAddress, SyncCatalog},
    consul::catalog::{Check, ClusterId, Entry, Instance, MAX_META_PAIRS, Weights},
    contract::{keys, service_name::ServiceName},
    finding::{Code, Finding, Place},
    identity::ownership,
    kubernetes::{Endpoint, EndpointSlice, Node, Service, ServicePort, ServiceType},
    text::{json::pointer, quoting::quoted, value},
};

/// For the meta of an endpoint, and our mark.
const RESERVED_META: usize = 7;

/// How a Service appears in Consul.
#[derive(Clone, Debug, PartialEq)]
pub struct Export {
    pub name: ServiceName,
    port: Port,
    tags: Vec<String>,
    meta: BTreeMap<String, String>,
    weight: u32,
}

#[derive(Clone, Debug, PartialEq)]
enum Port {
    Number(u16),
    Of(ServicePort),
}

pub fn node_name(config: &Config, cluster: &ClusterId) -> String {
    cluster.node_name(&config.sync_catalog.consul_node_name)
}

fn is_in_scope(service: &Service, sync: &SyncCatalog) -> bool {
    let namespace = &service.metadata.namespace;
    let is_allowed = match sync.k8s_source_namespace.as_str() {
        "" => sync.k8s_allow_namespaces.iter().any(|allowed| allowed == "*" || allowed == namespace),
        only => only == namespace,
    };
    sync.exports()
        && is_allowed
        && !sync.k8s_deny_namespaces.contains(namespace)
        && service.spec.kind != ServiceType::ExternalName
        && (service.spec.kind != ServiceType::ClusterIP || sync.sync_cluster_ip_services)
}

struct Reader<'a> {
    service: &'a Service,
    problems: Vec<Finding>,
}

impl Reader<'_> {
    fn place(&self, key: &str) -> Place {
        Place::object("Service", &self.service.metadata, &pointer("/metadata/annotations", key))
    }

    fn report(&mut self, key: &str, text: &str, expected: &str) {
        let message = format!("{key} is {} on Service {}: expected {expected}", quoted(text), self.service.name());
        let finding = Finding::new(Code::InvalidAnnotation, message, "correct it on the Service, or remove it");
        self.problems.push(finding.at([self.place(key)]));
    }

    fn annotation<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.service.metadata.annotation(key)?;
        parse(text.trim()).map_err(|expected| self.report(key, text, &expected)).ok()
    }

    fn name(&mut self, config: &Config) -> Option<ServiceName> {
        let (meta, sync) = (&self.service.metadata, &config.sync_catalog);
        let suffix = if sync.add_namespace_suffix { format!("-{}", meta.namespace) } else { String::new() };
        let derived = format!("{}{}{suffix}", sync.consul_prefix, meta.name);
        let (name, allowed) = if meta.annotation(keys::SYNC_NAME).is_some_and(|asked| asked.trim() != derived) {
            let name = self.annotation(keys::SYNC_NAME, ServiceName::claim)?;
            (name.clone(), ownership::check_request(&name, keys::SYNC_NAME, &meta.namespace, None, &config.consul))
        } else {
            // Consul's own Service would otherwise pass for its servers.
            (ServiceName::claim(&derived).ok()?, ownership::check_tie(&derived, &meta.namespace, &config.consul))
        };
        allowed.map_err(|finding| self.problems.push(finding.at([self.place(keys::SYNC_NAME)]))).ok().map(|()| name)
    }
}

/// No export for a Service that is not synced, or cannot have its name. Any other bad annotation counts as unset.
pub fn read(service: &Service, config: &Config) -> (Option<Export>, Vec<Finding>) {
    let (mut reader, sync, ports) =
        (Reader { service, problems: Vec::new() }, &config.sync_catalog, &service.spec.ports);
    let is_synced = is_in_scope(service, sync) && reader.annotation(keys::SYNC, value::boolean).unwrap_or(sync.default);
    let Some(name) = is_synced.then(|| reader.name(config)).flatten() else { return (None, reader.problems) };
    let port = reader.annotation(keys::SYNC_PORT, |text| {
        let named = || ports.iter().find(|port| port.name == text).cloned().map(Port::Of);
        value::port_number(text)
            .map(Port::Number)
            .or_else(named)
            .ok_or_else(|| "a port, or the name of one of the Service's".into())
    });
    let weight = reader.annotation(keys::SYNC_WEIGHT, |text| {
        text.parse::<u16>().ok().filter(|weight| *weight > 0).ok_or_else(|| "a weight from 1 to 65535".into())
    });
    let mut meta = settings::user_meta(&service.metadata, |key, text, expected| reader.report(key, text, expected));
    meta.insert("external-source".into(), "kubernetes".into());
    meta.insert("external-k8s-ns".into(), service.metadata.namespace.clone());
    let room = MAX_META_PAIRS - RESERVED_META - meta.len();
    meta.extend(ports.iter().take(room).map(|port| (format!("port-{}", port.name), port.port.to_string())));
    let own_tags = service.metadata.annotation(keys::TAGS).map(value::tags).unwrap_or_default();
    let export = Export {
        name,
        port: port.or_else(|| ports.first().cloned().map(Port::Of)).unwrap_or(Port::Number(0)),
        tags: [sync.k8s_tag.clone()].into_iter().chain(own_tags).collect(),
        meta,
        weight: weight.map_or(1, u32::from),
    };
    (Some(export), reader.problems)
}

/// One instance of an exported Service.
pub struct Listed<'a> {
    address: &'a str,
    port: u16,
    is_ready: bool,
    /// `None` for an address of the Service itself.
    endpoint: Option<&'a Endpoint>,
}

impl Listed<'_> {
    pub fn pod_uid(&self) -> Option<&str> {
        self.endpoint.map(|endpoint| endpoint.target_ref.uid.as_str()).filter(|uid| !uid.is_empty())
    }

    /// The same for all listings of one pod, whatever their Service, slice or family.
    pub fn key(&self) -> String {
        self.pod_uid().map_or_else(|| format!("{}-{}", self.address.to_ascii_lowercase(), self.port), String::from)
    }
}

fn node_address(node: &Node, wanted: NodeAddress) -> Option<&str> {
    let of = |kind| node.status.addresses.iter().find(|one| one.kind == kind).map(|one| one.address.as_str());
    match wanted {
        NodeAddress::ExternalOnly => of("ExternalIP"),
        NodeAddress::InternalOnly => of("InternalIP"),
        NodeAddress::ExternalFirst => of("ExternalIP").or_else(|| of("InternalIP")),
    }
}

impl Export {
    fn port(&self, number: impl FnOnce(&ServicePort) -> Option<u16>) -> Option<u16> {
        match &self.port {
            Port::Number(port) => Some(*port),
            Port::Of(port) => number(port),
        }
    }

    /// Those of the Service's first family come first.
    pub fn instances<'a>(
        &self,
        service: &'a Service,
        mut slices: Vec<&'a EndpointSlice>,
        nodes: &'a BTreeMap<String, Node>,
        sync: &SyncCatalog,
    ) -> Vec<Listed<'a>> {
        let spec = &service.spec;
        slices.sort_by_key(|slice| (spec.ip_families.first() != Some(&slice.address_type), &slice.metadata.name));
        let endpoints =
            || slices.iter().flat_map(|slice| slice.endpoints.iter().map(move |endpoint| (*slice, endpoint)));
        let is_node_port = spec.kind == ServiceType::NodePort;
        let own: Vec<&str> = if !spec.external_ips.is_empty() {
            spec.external_ips.iter().map(String::as_str).collect()
        } else if spec.kind == ServiceType::LoadBalancer && !sync.sync_load_balancer_endpoints {
            let ingress = service.status.load_balancer.ingress.iter();
            ingress
                .filter_map(|one| [&one.ip, &one.hostname].into_iter().find(|text| !text.is_empty()))
                .map(String::as_str)
                .collect()
        } else {
            let listed = endpoints().filter_map(|(slice, endpoint)| {
                let (address, port) = if is_node_port {
                    (
                        node_address(nodes.get(&endpoint.node_name)?, sync.node_port_sync_type)?,
                        self.port(|port| Some(port.node_port))?,
                    )
                } else {
                    let target =
                        |port: &ServicePort| slice.ports.iter().find(|own| own.name == port.name).map(|own| own.port);
                    (endpoint.addresses.first()?.as_str(), self.port(target)?)
                };
                Some(Listed { address, port, is_ready: endpoint.is_ready(), endpoint: Some(endpoint) })
            });
            return listed.collect();
        };
        // With neither a selector nor endpoints, Kubernetes knows nothing of its health.
        let is_ready =
            endpoints().any(|(_, endpoint)| endpoint.is_ready()) || service.selector().is_none() && slices.is_empty();
        let port = self.port(|port| Some(port.port)).unwrap_or_default();
        own.into_iter().map(|address| Listed { address, port, is_ready, endpoint: None }).collect()
    }

    pub fn entry(&self, service: &Service, listed: &Listed<'_>, config: &Config, cluster: &ClusterId) -> Entry {
        let mut meta = self.meta.clone();
        if let Some(Endpoint { target_ref, node_name, zone, .. }) = listed.endpoint {
            let pairs = [
                ("ref-kind", &target_ref.kind),
                ("ref-name", &target_ref.name),
                ("node-name", node_name),
                ("topology-zone", zone),
            ];
            let pairs = pairs.into_iter().filter(|(_, text)| !text.is_empty());
            meta.extend(pairs.map(|(key, text)| (format!("external-k8s-{key}"), text.clone())));
        }
        meta.extend(cluster.mark());
        let instance = Instance {
            id: format!("{}_{}_{}", self.name.to_ascii_lowercase(), service.metadata.namespace, listed.key()),
            service: self.name.to_string(),
            address: listed.address.into(),
            port: listed.port,
            tags: self.tags.clone(),
            meta,
            weights: Weights { passing: self.weight, ..Weights::default() },
            ..Instance::default()
        };
        let fault = (!listed.is_ready).then(|| "Kubernetes health checks failing".into());
        let check = Check::readiness(&service.metadata.namespace, &instance, fault);
        Entry { node: node_name(config, cluster), node_address: "127.0.0.1".into(), instance, check }
    }
}
