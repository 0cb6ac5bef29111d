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

/// Four pairs of meta describe an endpoint, and three are the cluster's mark.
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

/// What catalog sync makes of a Service.
#[derive(Default)]
pub struct Synced {
    /// This is `None` for a Service that is not synced, or may not have its name.
    pub export: Option<Export>,
    pub findings: Vec<Finding>,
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
    findings: Vec<Finding>,
}

impl Reader<'_> {
    fn place(&self, key: &str) -> Place {
        Place::object("Service", &self.service.metadata, &pointer("/metadata/annotations", key))
    }

    fn report(&mut self, key: &str, text: &str, expected: &str) {
        let message = format!("{key} is {} on Service {}: expected {expected}", quoted(text), self.service.name());
        let finding = Finding::new(Code::InvalidAnnotation, message, "correct it on the Service, or remove it");
        self.findings.push(finding.at([self.place(key)]));
    }

    fn annotation<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.service.metadata.annotation(key)?;
        match parse(text.trim()) {
            Ok(value) => Some(value),
            Err(expected) => {
                self.report(key, text, &expected);
                None
            }
        }
    }

    fn name(&mut self, config: &Config) -> Option<ServiceName> {
        let meta = &self.service.metadata;
        let sync = &config.sync_catalog;
        let mut derived = format!("{}{}", sync.consul_prefix, meta.name);
        if sync.add_namespace_suffix {
            derived += &format!("-{}", meta.namespace);
        }

        let name;
        let permission;
        if meta.annotation(keys::SYNC_NAME).is_some_and(|asked| asked.trim() != derived) {
            name = self.annotation(keys::SYNC_NAME, ServiceName::claim)?;
            permission = ownership::check_request(&name, keys::SYNC_NAME, &meta.namespace, None, &config.consul);
        } else {
            // A reserved name is passed over in silence. Consul's own Service would otherwise pass for its servers.
            name = ServiceName::claim(&derived).ok()?;
            permission = ownership::check_namespace_may_hold(&derived, &meta.namespace, &config.consul);
        }
        if let Err(finding) = permission {
            self.findings.push(finding.at([self.place(keys::SYNC_NAME)]));
            return None;
        }
        Some(name)
    }

    fn export(&mut self, config: &Config) -> Option<Export> {
        let service = self.service;
        let sync = &config.sync_catalog;
        if !is_in_scope(service, sync) || !self.annotation(keys::SYNC, value::boolean).unwrap_or(sync.default) {
            return None;
        }
        let name = self.name(config)?;
        let port = self.port();
        let weight = self.annotation(keys::SYNC_WEIGHT, weight).unwrap_or(1);
        let mut tags = vec![sync.k8s_tag.clone()];
        tags.extend(value::tags(service.metadata.annotation(keys::TAGS).unwrap_or_default()));
        Some(Export { name, port, tags, meta: self.meta(), weight })
    }

    fn port(&mut self) -> Port {
        let ports = &self.service.spec.ports;
        let asked = self.annotation(keys::SYNC_PORT, |text| {
            if let Some(number) = value::port_number(text) {
                Ok(Port::Number(number))
            } else if let Some(named) = ports.iter().find(|port| port.name == text) {
                Ok(Port::Of(named.clone()))
            } else {
                Err("a port, or the name of one of the Service's".into())
            }
        });
        match (asked, ports.first()) {
            (Some(asked), _) => asked,
            (None, Some(first)) => Port::Of(first.clone()),
            (None, None) => Port::Number(0),
        }
    }

    fn meta(&mut self) -> BTreeMap<String, String> {
        let service = self.service;
        let mut meta = settings::user_meta(&service.metadata, |key, text, expected| self.report(key, text, expected));
        meta.insert("external-source".into(), "kubernetes".into());
        meta.insert("external-k8s-ns".into(), service.metadata.namespace.clone());
        let room = MAX_META_PAIRS - RESERVED_META - meta.len();
        for port in service.spec.ports.iter().take(room) {
            meta.insert(format!("port-{}", port.name), port.port.to_string());
        }
        meta
    }
}

fn weight(text: &str) -> Result<u32, String> {
    match text.parse::<u16>() {
        Ok(weight) if weight > 0 => Ok(weight.into()),
        _ => Err("a weight from 1 to 65535".into()),
    }
}

/// Reads a Service's annotations. A bad name keeps it from being exported, and any other bad one counts as unset.
pub fn read(service: &Service, config: &Config) -> Synced {
    let mut reader = Reader { service, findings: Vec::new() };
    let export = reader.export(config);
    Synced { export, findings: reader.findings }
}

/// The Service's name in Consul, in lower case, if it is exported.
pub fn exported_name(service: &Service, config: &Config) -> Option<String> {
    Some(read(service, config).export?.name.to_ascii_lowercase())
}

/// One instance of an exported Service.
pub struct Listed<'a> {
    address: &'a str,
    port: u16,
    is_ready: bool,
    /// This is `None` for an address of the Service itself.
    endpoint: Option<&'a Endpoint>,
}

impl Listed<'_> {
    pub fn pod_uid(&self) -> Option<&str> {
        let uid = self.endpoint?.target_ref.uid.as_str();
        if uid.is_empty() { None } else { Some(uid) }
    }

    /// A key that is the same for all listings of one pod, whatever their Service, slice or family.
    pub fn key(&self) -> String {
        match self.pod_uid() {
            Some(uid) => uid.into(),
            None => format!("{}-{}", self.address.to_ascii_lowercase(), self.port),
        }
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

/// The addresses of the Service itself, where it is listed under those and not under its endpoints.
fn own_addresses<'a>(service: &'a Service, sync: &SyncCatalog) -> Option<Vec<&'a str>> {
    if !service.spec.external_ips.is_empty() {
        return Some(service.spec.external_ips.iter().map(String::as_str).collect());
    }
    if service.spec.kind != ServiceType::LoadBalancer || sync.sync_load_balancer_endpoints {
        return None;
    }
    let mut addresses = Vec::new();
    for ingress in &service.status.load_balancer.ingress {
        if !ingress.ip.is_empty() {
            addresses.push(ingress.ip.as_str());
        } else if !ingress.hostname.is_empty() {
            addresses.push(ingress.hostname.as_str());
        }
    }
    Some(addresses)
}

impl Port {
    fn on_service(&self) -> u16 {
        match self {
            Self::Number(number) => *number,
            Self::Of(port) => port.port,
        }
    }

    fn on_node(&self) -> u16 {
        match self {
            Self::Number(number) => *number,
            Self::Of(port) => port.node_port,
        }
    }

    /// Gives `None` if the slice's pods do not have the port.
    fn on_pods_of(&self, slice: &EndpointSlice) -> Option<u16> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Of(port) => slice.ports.iter().find(|target| target.name == port.name).map(|target| target.port),
        }
    }
}

impl Export {
    /// The Service's instances. Those of its first family come first.
    pub fn instances<'a>(
        &self,
        service: &'a Service,
        mut slices: Vec<&'a EndpointSlice>,
        nodes: &'a BTreeMap<String, Node>,
        sync: &SyncCatalog,
    ) -> Vec<Listed<'a>> {
        if let Some(addresses) = own_addresses(service, sync) {
            let has_ready_endpoint = slices.iter().flat_map(|slice| &slice.endpoints).any(Endpoint::is_ready);
            // With neither a selector nor endpoints, Kubernetes knows nothing of its health.
            let is_ready = has_ready_endpoint || (service.selector().is_none() && slices.is_empty());
            let port = self.port.on_service();
            return addresses.into_iter().map(|address| Listed { address, port, is_ready, endpoint: None }).collect();
        }

        let first_family = service.spec.ip_families.first();
        slices.sort_by_key(|slice| (Some(&slice.address_type) != first_family, &slice.metadata.name));
        let mut instances = Vec::new();
        for slice in slices {
            for endpoint in &slice.endpoints {
                let address;
                let port;
                if service.spec.kind == ServiceType::NodePort {
                    address =
                        nodes.get(&endpoint.node_name).and_then(|node| node_address(node, sync.node_port_sync_type));
                    port = Some(self.port.on_node());
                } else {
                    address = endpoint.addresses.first().map(String::as_str);
                    port = self.port.on_pods_of(slice);
                }
                if let (Some(address), Some(port)) = (address, port) {
                    instances.push(Listed { address, port, is_ready: endpoint.is_ready(), endpoint: Some(endpoint) });
                }
            }
        }
        instances
    }

    pub fn entry(&self, service: &Service, listed: &Listed<'_>, config: &Config, cluster: &ClusterId) -> Entry {
        let mut meta = self.meta.clone();
        if let Some(endpoint) = listed.endpoint {
            let about_the_endpoint = [
                ("external-k8s-ref-kind", &endpoint.target_ref.kind),
                ("external-k8s-ref-name", &endpoint.target_ref.name),
                ("external-k8s-node-name", &endpoint.node_name),
                ("external-k8s-topology-zone", &endpoint.zone),
            ];
            for (key, text) in about_the_endpoint {
                if !text.is_empty() {
                    meta.insert(key.into(), text.clone());
                }
            }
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
