//! What asks for more than the layer-4 sidecar does: Consul's config entries, the custom resources that stand for
//! them, and upstreams. The `mesh` entry's ban on permissive pods is reported in the same way.

use serde_json::Value;

use crate::{
    annotations::upstreams::{self, Declared},
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod, workload::Api},
    routing::mesh_entry::MeshEntry,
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
pub const KINDS: [EntryKind; 6] = [
    EntryKind::new("service-router", "ServiceRouter", "servicerouters"),
    EntryKind::new("service-resolver", "ServiceResolver", "serviceresolvers"),
    EntryKind::new("service-intentions", "ServiceIntentions", "serviceintentions"),
    EntryKind::new("service-defaults", "ServiceDefaults", "servicedefaults"),
    EntryKind::new("proxy-defaults", "ProxyDefaults", "proxydefaults"),
    EntryKind::new("mesh", MESH, "meshes"),
];

pub const MESH: &str = "Mesh";

/// A config entry that only Envoy can obey in full.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// This is `None` for an entry that holds for every service.
    service: Option<String>,
    concerns: Concerns,
    finding: Finding,
}

/// Whose pods get the finding.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Concerns {
    Service,
    ServiceAndCallers,
    CallersInOtherDatacenters,
    PermissivePods,
}

/// A pod with the layer-4 sidecar.
pub struct Sidecar<'a> {
    pub pod: &'a Pod,
    /// Its names in Consul.
    pub identity: &'a [String],
    pub is_permissive: bool,
}

/// The first field, at any depth, that has one of `names` and holds something. Case is ignored, as Consul's entries and
/// the custom resources differ in it.
fn find<'a>(value: &'a Value, names: &[&str]) -> Option<&'a Value> {
    match value {
        Value::Array(items) => items.iter().find_map(|item| find(item, names)),
        Value::Object(fields) => fields.iter().find_map(|(key, field)| {
            let has_the_name = names.iter().any(|name| name.eq_ignore_ascii_case(key));
            if has_the_name && !is_empty(field) { Some(field) } else { find(field, names) }
        }),
        _ => None,
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

fn uses_mesh_gateway(body: &Value) -> bool {
    let mode = find(body, &["meshGateway"]).and_then(|gateway| find(gateway, &["mode"]));
    matches!(mode.and_then(Value::as_str), Some("local" | "remote"))
}

fn use_envoy(whom: &str) -> String {
    format!("give {whom} Envoy, with the annotation:\n  {}: dataplane", keys::SIDECAR)
}

impl Demand {
    /// `body` is a config entry, or a resource's spec.
    pub fn all_of(kind: &str, name: &str, body: &Value) -> Vec<Self> {
        if kind == MESH { Self::of_mesh(body) } else { Self::of(kind, name, body).into_iter().collect() }
    }

    fn of_mesh(body: &Value) -> Vec<Self> {
        let Ok(mesh) = serde_json::from_value::<MeshEntry>(body.clone()) else { return Vec::new() };
        let needs_envoy = |effect: &str| {
            let message = format!("the mesh entry needs Envoy: the layer-4 sidecar {effect}");
            let finding = Finding::new(Code::NeedsDataplane, message, use_envoy("this pod"));
            Self { service: None, concerns: Concerns::Service, finding }
        };
        let mut demands = Vec::new();
        for (direction, limits) in [("incoming", &mesh.tls.incoming), ("outgoing", &mesh.tls.outgoing)] {
            if !limits.can_be_met() {
                demands.push(needs_envoy(&format!(
                    "has only TLS 1.3, and TLS 1.2 with AES-GCM or ChaCha20, so it refuses all {direction} calls"
                )));
            }
        }
        if find(body, &["sanitizeXForwardedClientCert"]).is_some_and(|sanitizes| *sanitizes == true) {
            demands.push(needs_envoy("leaves a caller's x-forwarded-client-cert header as it is"));
        }
        if !mesh.allows_permissive {
            demands.push(Self { service: None, concerns: Concerns::PermissivePods, finding: permissive_not_allowed() });
        }
        demands
    }

    fn of(kind: &str, name: &str, body: &Value) -> Option<Self> {
        let has = |names: &[&str]| find(body, names).is_some();
        let (concerns, effect) = match kind {
            "ServiceRouter" => (Concerns::ServiceAndCallers, "follows only its default route"),
            "ServiceResolver" if has(&["peer", "samenessGroup"]) => {
                (Concerns::ServiceAndCallers, "sends nothing to its peers")
            }
            "ServiceIntentions" if has(&["permissions", "jwt"]) => {
                (Concerns::Service, "denies the callers under its HTTP permissions or JWT rules")
            }
            "ServiceDefaults" | "ProxyDefaults" if uses_mesh_gateway(body) => {
                (Concerns::CallersInOtherDatacenters, "cannot use its mesh gateway")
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
        let service = match kind {
            "ProxyDefaults" => None,
            // A ServiceIntentions resource names its service in its spec, and may itself have any name.
            _ => Some(body["destination"]["name"].as_str().unwrap_or(name).to_owned()),
        };
        let finding =
            Finding::new(Code::NeedsDataplane, format!("{kind} {name} needs Envoy: the layer-4 sidecar {effect}"), fix);
        Some(Self { service, concerns, finding })
    }

    pub fn all_of_resource(kind: &str, meta: &Meta, object: &Value) -> Vec<Self> {
        let mut demands = Self::all_of(kind, &meta.name, &object["spec"]);
        for demand in &mut demands {
            demand.finding.places.push(Place::object(kind, meta, "/spec"));
        }
        demands
    }

    fn is_about(&self, name: &str) -> bool {
        match self.service.as_deref() {
            None | Some("*") => true,
            Some(service) => service == name,
        }
    }

    fn concerns_pod(&self, sidecar: &Sidecar<'_>, upstreams: &[Declared]) -> bool {
        let is_the_service = sidecar.identity.iter().any(|name| self.is_about(name));
        let mut calls = upstreams.iter().filter(|declared| self.is_about(&declared.upstream.destination_name));
        match self.concerns {
            Concerns::Service => is_the_service,
            Concerns::PermissivePods => sidecar.is_permissive,
            Concerns::ServiceAndCallers => is_the_service || calls.next().is_some(),
            Concerns::CallersInOtherDatacenters => calls.any(|declared| !declared.upstream.datacenter.is_empty()),
        }
    }
}

fn permissive_not_allowed() -> Finding {
    let key = keys::MUTUAL_TLS;
    let message = format!(
        "{key} lets callers without a certificate into this pod, though Consul's mesh entry does not allow that"
    );
    let fix = format!(
        "set AllowEnablingPermissiveMutualTLS in the mesh entry (Consul 1.16 or later), or use the annotation:\n  {key}: \"strict\""
    );
    Finding::new(Code::PermissiveNotAllowed, message, fix)
}

pub fn on_pod<'a>(sidecar: &Sidecar<'_>, demands: impl Iterator<Item = &'a Demand>) -> Vec<Finding> {
    let upstreams = upstreams::of(sidecar.pod);
    let concerned = demands.filter(|demand| demand.concerns_pod(sidecar, &upstreams));
    let mut findings: Vec<Finding> = concerned.map(|demand| demand.finding.clone()).collect();
    findings.sort_by(|left, right| left.message.cmp(&right.message));
    findings
}

/// The findings for the upstreams that a pod with the layer-4 sidecar lists.
pub fn on_upstreams(pod: &Pod) -> Vec<Finding> {
    let mut findings = Vec::new();
    for declared in upstreams::of(pod) {
        let Some(feature) = declared.upstream.beyond_layer_four() else { continue };
        let name = quoted(&declared.upstream.destination_name);
        let message = format!(
            "the upstream {name} needs {feature}, which the layer-4 sidecar lacks, so its connections are refused"
        );
        let finding = Finding::new(Code::NeedsDataplane, message, use_envoy("this pod"));
        findings.push(finding.at([Place::annotation(keys::UPSTREAMS)]));
    }
    findings
}
