//! The request for each key, and the answer that Consul's reply makes.

use std::collections::BTreeMap;

use bytes::Bytes;
use moorline_consul::{
    Error, Reply, Request,
    catalog::{self, Health, QueryAnswer},
    connect::{self, CompiledChain, gateways, peering},
};
use moorline_model::{
    consul::catalog::{Check, Status, meta},
    registration::{
        mesh,
        port_map::{PortMap, ProxyPorts},
    },
    routing::{
        chain::Target,
        terminating_gateway::{Destinations, LinkedServices},
    },
};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::Reader;
use crate::{
    answer::{Endpoint, Host, Instances, Record},
    key::{ConsulKey, EntryKind},
    wire,
};

pub const ABSENT_ENTRY: Bytes = Bytes::from_static(b"{}");

pub struct Reading {
    pub answer: Bytes,
    /// Whether this is a list of instances that has none.
    pub is_empty: bool,
    /// For each instance that this cluster's controller has registered, its pod's UID if it has one.
    pub our_pods: Vec<Option<String>>,
    /// Whether other kinds of config entry have gone into the answer than the one that was asked for.
    pub depends_on_other_kinds: bool,
}

pub fn request(key: &ConsulKey) -> Request {
    match key {
        ConsulKey::Chain { service, datacenter } => CompiledChain::request(service, datacenter),
        ConsulKey::Instances(target) => Health::of_target(target),
        ConsulKey::PreparedQuery(name) => QueryAnswer::request(name),
        ConsulKey::MeshGateways { datacenter } => gateways::mesh_gateway_names(datacenter),
        ConsulKey::Records { service, datacenter } => Health::of_service(service, datacenter),
        ConsulKey::ConfigEntry { kind: kind @ EntryKind::ServiceDefaults, name } => {
            connect::config_entry(kind.in_consul(), name)
        }
        // The other kinds have one entry at most, and an empty list is no error in Consul's log.
        ConsulKey::ConfigEntry { kind, .. } => connect::config_entries(kind.in_consul()),
        ConsulKey::LinkedServices => gateways::terminating_gateway_entries(),
        ConsulKey::Destinations => connect::config_entries(EntryKind::ServiceDefaults.in_consul()),
        ConsulKey::ImportedInstances { service, peer } => peering::imported_proxies(service, peer),
        ConsulKey::Peerings => peering::peerings(),
        ConsulKey::Exports => peering::exported_services(),
        ConsulKey::Intentions(service) => connect::matching(service),
    }
}

/// A request whose reply has the same index as that of [`request`], but lists nothing.
pub fn request_for_the_index(key: &ConsulKey) -> Option<Request> {
    let unfiltered = match key {
        ConsulKey::Instances(target) => Health::of_proxies(&target.service, &target.datacenter),
        ConsulKey::Records { service, datacenter } => Health::of_service(service, datacenter),
        _ => return None,
    };
    Some(unfiltered.query("filter", r#"Service.ID == """#))
}

impl Reading {
    pub async fn of(key: &ConsulKey, reply: &Reply, reader: &Reader) -> Result<Self, Error> {
        match key {
            ConsulKey::Chain { .. } => {
                #[derive(Deserialize)]
                struct Compiled {
                    #[serde(rename = "Chain")]
                    chain: Box<RawValue>,
                }
                Ok(Self::of_json(wire::to_json(&reply.json::<Compiled>()?.chain)))
            }
            ConsulKey::ConfigEntry { kind: EntryKind::ServiceDefaults, .. } => {
                Ok(Self::of_json(wire::to_json(&reply.json::<Box<RawValue>>()?)))
            }
            ConsulKey::ConfigEntry { .. } => {
                let entries = reply.json::<Option<Vec<Box<RawValue>>>>()?.unwrap_or_default();
                Ok(Self::of_json(entries.first().map_or(ABSENT_ENTRY, wire::to_json)))
            }
            ConsulKey::LinkedServices => Ok(Self::of_json(wire::to_json(&LinkedServices::of(catalog::list(reply)?)))),
            ConsulKey::Destinations => {
                let mut destinations = Destinations::default();
                reply.each(|entry| destinations.add(entry))?;
                Ok(Self::of_json(wire::to_json(&destinations)))
            }
            ConsulKey::Intentions(_) => {
                let by_service: BTreeMap<String, Option<Vec<Box<RawValue>>>> = reply.json()?;
                Ok(Self::of_json(wire::to_json(&by_service.into_values().flatten().next().unwrap_or_default())))
            }
            ConsulKey::Instances(target) => Ok(Self::of_instances(catalog::list(reply)?, target, reader)),
            ConsulKey::ImportedInstances { service, .. } => {
                Ok(Self::of_instances(catalog::list(reply)?, &Target::whole(service), reader))
            }
            ConsulKey::Peerings => Ok(Self::of_json(wire::to_json(&peering::lasting_peerings(reply)?))),
            ConsulKey::Exports => {
                let exports = reader.consul.exports(reply).await?;
                Ok(Self { depends_on_other_kinds: !exports.is_empty(), ..Self::of_json(wire::to_json(&exports)) })
            }
            ConsulKey::PreparedQuery(_) => {
                let QueryAnswer { service, datacenter, nodes } = reply.json()?;
                Ok(Self::of_instances(nodes, &Target { service, datacenter, ..Target::default() }, reader))
            }
            ConsulKey::MeshGateways { datacenter } => {
                let listed = reader.consul.mesh_gateways(reply, datacenter).await?;
                Ok(Self::of_instances(listed, &Target { datacenter: datacenter.clone(), ..Target::default() }, reader))
            }
            ConsulKey::Records { .. } => {
                let listed: Vec<Health> = catalog::list(reply)?;
                let records: Vec<Record> = listed.iter().map(record_of).collect();
                Ok(Self::of_list(wire::to_json(&records), &listed, reader))
            }
        }
    }

    fn of_json(answer: Bytes) -> Self {
        Self { answer, is_empty: false, our_pods: Vec::new(), depends_on_other_kinds: false }
    }

    fn of_instances(mut listed: Vec<Health>, target: &Target, reader: &Reader) -> Self {
        // A prepared query shuffles its instances, which must not count as a change.
        listed.sort_by(|left, right| (&left.node.name, &left.service.id).cmp(&(&right.node.name, &right.service.id)));
        let instances = Instances {
            service: target.service.clone(),
            datacenter: target.datacenter.clone(),
            endpoints: listed.iter().map(|health| endpoint_of(health, target, reader)).collect(),
            peer_meta: listed.iter().find_map(|health| health.service.connect.peer_meta.clone()),
        };
        Self::of_list(wire::to_json(&instances), &listed, reader)
    }

    fn of_list(answer: Bytes, listed: &[Health], reader: &Reader) -> Self {
        let mut our_pods = Vec::new();
        for Health { service, .. } in listed {
            if reader.cluster.as_ref().is_some_and(|cluster| cluster.owns(&service.meta)) {
                our_pods.push(service.meta(meta::POD_UID).map(String::from));
            }
        }
        Self { answer, is_empty: listed.is_empty(), our_pods, depends_on_other_kinds: false }
    }
}

fn endpoint_of(health: &Health, target: &Target, reader: &Reader) -> Endpoint {
    let is_in_other_datacenter = !target.datacenter.is_empty() && target.datacenter != reader.own_datacenter;
    let is_elsewhere = is_in_other_datacenter || health.service.connect.peer_meta.is_some();
    let (host, port) = if is_elsewhere { health.wan_address() } else { (health.host(), health.service.port) };
    let weight = health.weight();
    let locality = &health.service.locality;
    // As for Envoy, a weight of 0 takes an instance out.
    let is_ready = weight > 0 && health.checks.iter().all(|check| allows_calls(check, target));
    Endpoint {
        host: Host::parse(host),
        proxy_ports: ProxyPorts { public: port, ..ProxyPorts::of(&health.service) },
        status: if is_ready { Some(health.status()) } else { None },
        weight,
        virtual_ip: health.service.virtual_ip_of(&target.service),
        port_map: reader.cluster.as_ref().and_then(|cluster| PortMap::read(&health.service, cluster)),
        locality: if locality.region.is_empty() { None } else { Some(locality.clone().into()) },
    }
}

fn allows_calls(check: &Check, target: &Target) -> bool {
    match check.status {
        Status::Passing => true,
        Status::Warning => !target.subset.only_passing,
        Status::Critical => mesh::blames_only_the_node(check),
    }
}

fn record_of(health: &Health) -> Record {
    Record {
        host: Host::parse(health.host()),
        port: health.service.port,
        status: health.status(),
        weight: health.weight(),
        tags: health.service.tags.clone(),
        node: health.node.name.clone(),
        datacenter: health.node.datacenter.clone(),
    }
}
