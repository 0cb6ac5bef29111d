//! What asks for more than the layer-4 sidecar does: Consul's config entries, the custom resources that stand for
//! them, and upstreams.

use std::cell::LazyCell;

use serde_json::Value;

use crate::{
    annotations::upstreams,
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod, workload::Api},
    text::quoting::quoted,
};

/// A kind of Consul's config entries, and the custom resource of consul-k8s that stands for it.
#[derive(Clone, Copy)]
pub struct EntryKind {
    /// Its name in Consul's API.
    pub in_consul: &'static str,
    pub custom_resource: Api,
}

impl EntryKind {
    const fn new(in_consul: &'static str, kind: &'static str, resource: &'static str) -> Self {
        Self { in_consul, custom_resource: Api { api_version: "consul.hashicorp.com/v1alpha1", kind, resource } }
    }
}

/// The kinds that can ask for more than layer 4.
pub const KINDS: [EntryKind; 5] = [
    EntryKind::new("service-router", "ServiceRouter", "servicerouters"),
    EntryKind::new("service-resolver", "ServiceResolver", "serviceresolvers"),
    EntryKind::new("service-intentions", "ServiceIntentions", "serviceintentions"),
    EntryKind::new("service-defaults", "ServiceDefaults", "servicedefaults"),
    EntryKind::new("proxy-defaults", "ProxyDefaults", "proxydefaults"),
];

#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// `None` for every service.
    service: Option<String>,
    concerns: Concerns,
    finding: Finding,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Concerns {
    Service,
    ServiceAndCallers,
    CallersInOtherDatacenters,
}

/// The first field, at any depth, that has one of `names` and holds something. Consul and the resources differ in case.
fn find<'a>(value: &'a Value, names: &[&str]) -> Option<&'a Value> {
    let is_set = |value: &Value| {
        !matches!(value, Value::Null) && *value != "" && value.as_array().is_none_or(|items| !items.is_empty())
    };
    match value {
        Value::Array(items) => items.iter().find_map(|item| find(item, names)),
        Value::Object(fields) => fields.iter().find_map(|(key, field)| {
            if names.iter().any(|name| name.eq_ignore_ascii_case(key)) && is_set(field) {
                Some(field)
            } else {
                find(field, names)
            }
        }),
        _ => None,
    }
}

fn use_envoy(whom: &str) -> String {
    format!("give {whom} Envoy, with the annotation:\n  {}: dataplane", keys::SIDECAR)
}

impl Demand {
    /// `body` is a config entry, or a resource's spec.
    pub fn of(kind: &str, name: &str, body: &Value) -> Option<Self> {
        let uses_gateway =
            || matches!(find(find(body, &["meshGateway"])?, &["mode"])?.as_str()?, "local" | "remote").then_some(());
        let (concerns, effect) = match kind {
            "ServiceRouter" => (Concerns::ServiceAndCallers, "follows only its default route"),
            "ServiceResolver" => find(body, &["peer", "samenessGroup"])
                .map(|_| (Concerns::ServiceAndCallers, "sends nothing to its peers"))?,
            "ServiceIntentions" => find(body, &["permissions", "jwt"])
                .map(|_| (Concerns::Service, "denies the callers under its HTTP permissions or JWT rules"))?,
            "ServiceDefaults" | "ProxyDefaults" => {
                uses_gateway().map(|()| (Concerns::CallersInOtherDatacenters, "cannot use its mesh gateway"))?
            }
            _ => return None,
        };
        let fix = match concerns {
            Concerns::Service => format!(
                "decide by caller alone, in place of the permissions:\n  action: allow\nor {}",
                use_envoy("the service")
            ),
            _ => use_envoy("its callers"),
        };
        let service =
            (kind != "ProxyDefaults").then(|| body["destination"]["name"].as_str().unwrap_or(name).to_owned());
        let finding =
            Finding::new(Code::NeedsDataplane, format!("{kind} {name} needs Envoy: the layer-4 sidecar {effect}"), fix);
        Some(Self { service, concerns, finding })
    }

    pub fn of_resource(kind: &str, meta: &Meta, object: &Value) -> Option<Self> {
        let mut demand = Self::of(kind, &meta.name, &object["spec"])?;
        demand.finding.places.push(Place::object(kind, meta, "/spec"));
        Some(demand)
    }
}

/// For a pod with the layer-4 sidecar, whose names in Consul are `identity`.
pub fn on_pod<'a>(pod: &Pod, identity: &[String], demands: impl Iterator<Item = &'a Demand>) -> Vec<Finding> {
    let listed = LazyCell::new(|| upstreams::of(pod));
    let upstreams = || listed.iter().map(|declared| &declared.upstream);
    let concerned = demands.filter(|demand| {
        let names = |name: &str| demand.service.as_deref().is_none_or(|service| service == name || service == "*");
        let (is_it, mut called) =
            (identity.iter().any(|own| names(own)), upstreams().filter(|one| names(&one.destination_name)));
        match demand.concerns {
            Concerns::Service => is_it,
            Concerns::ServiceAndCallers => is_it || called.next().is_some(),
            Concerns::CallersInOtherDatacenters => called.any(|one| !one.datacenter.is_empty()),
        }
    });
    let mut findings: Vec<Finding> = concerned.map(|demand| demand.finding.clone()).collect();
    findings.sort_by(|left, right| left.message.cmp(&right.message));
    findings
}

/// For the upstreams that a pod with the layer-4 sidecar lists.
pub fn on_upstreams(pod: &Pod) -> Vec<Finding> {
    let listed = upstreams::of(pod);
    let findings = listed.iter().filter_map(|declared| {
        let (name, feature) = (quoted(&declared.upstream.destination_name), declared.upstream.beyond_layer_four()?);
        let message = format!(
            "the upstream {name} needs {feature}, which the layer-4 sidecar lacks, so its connections are refused"
        );
        Some(
            Finding::new(Code::NeedsDataplane, message, use_envoy("this pod")).at([Place::annotation(keys::UPSTREAMS)]),
        )
    });
    findings.collect()
}
