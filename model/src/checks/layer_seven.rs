//! What asks for more than Moorline's sidecar does: Consul's config entries, the custom resources that stand for them, and
//! upstreams. The `mesh` entry's ban on permissive pods is reported in the same way.

use serde::Deserialize;
use serde_json::Value;

use crate::{
    annotations::{
        settings::Modes,
        upstreams::{self, Declared},
    },
    contract::keys,
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod},
    resources::Kind,
    routing::{
        access_log::AccessLog, defaults::Extension, header_changes::HeaderRules, http_match::check_regex,
        mesh_entry::MeshEntry,
    },
    text::{json::items, quoting::quoted},
};

/// The kinds that can ask for more than the sidecar does.
pub const KINDS: [Kind; 7] = [
    Kind::ServiceRouter,
    Kind::ServiceSplitter,
    Kind::ServiceResolver,
    Kind::ServiceIntentions,
    Kind::ServiceDefaults,
    Kind::ProxyDefaults,
    Kind::Mesh,
];

pub const MESH: &str = "Mesh";

/// A config entry that only Envoy can obey in full.
#[derive(Clone, Debug, PartialEq)]
pub struct Demand {
    /// This is `None` for an entry that holds for every service.
    service: Option<String>,
    concerns: Concerns,
    /// Whether every sidecar that reads HTTP obeys it.
    is_met_at_layer_seven: bool,
    finding: Finding,
}

/// Whose pods get the finding.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Concerns {
    Service,
    ServiceAndCallers,
    PermissivePods,
}

/// A pod with Moorline's sidecar.
pub struct Sidecar<'a> {
    pub pod: &'a Pod,
    /// Its names in Consul.
    pub identity: &'a [String],
    pub modes: Modes,
}

/// Every field, at any depth, that has one of `names` and holds something. Case is ignored, as Consul's entries and the
/// custom resources differ in it.
fn find_all<'a>(value: &'a Value, names: &[&str]) -> Vec<&'a Value> {
    let mut found = Vec::new();
    for item in items(value) {
        found.extend(find_all(item, names));
    }
    for (key, field) in value.as_object().into_iter().flatten() {
        if names.iter().any(|name| name.eq_ignore_ascii_case(key)) && !is_empty(field) {
            found.push(field);
        } else {
            found.extend(find_all(field, names));
        }
    }
    found
}

fn find<'a>(value: &'a Value, names: &[&str]) -> Option<&'a Value> {
    find_all(value, names).into_iter().next()
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

fn use_envoy(whom: &str) -> String {
    format!("give {whom} Envoy, with the annotation:\n  {}: dataplane", keys::SIDECAR)
}

/// Something in a config entry that a sidecar does not obey, and what it does instead.
struct Shortfall {
    concerns: Concerns,
    effect: String,
    is_met_at_layer_seven: bool,
}

impl Shortfall {
    fn always(concerns: Concerns, effect: impl Into<String>) -> Self {
        Self { concerns, effect: effect.into(), is_met_at_layer_seven: false }
    }

    fn at_layer_four(concerns: Concerns, effect: &str) -> Self {
        Self { concerns, effect: effect.into(), is_met_at_layer_seven: true }
    }

    /// `entry` is what to call the config entry.
    fn finding(&self, entry: &str) -> Finding {
        let effect = &self.effect;
        let whom = if self.concerns == Concerns::Service { "this pod" } else { "its callers" };
        if !self.is_met_at_layer_seven {
            let message = format!("{entry} needs Envoy: Moorline's sidecar {effect}");
            return Finding::new(Code::NeedsDataplane, message, use_envoy(whom));
        }
        let message = format!("{entry} needs layer 7: this pod's sidecar stays at layer 4, and {effect}");
        let fix = format!("replace the pod, with the annotation:\n  {}: consul", keys::PROTOCOL);
        Finding::new(Code::NeedsDataplane, message, fix)
    }
}

fn unusable_regex(body: &Value) -> Option<String> {
    let mut patterns = find_all(body, &["pathRegex", "regex"]).into_iter().filter_map(Value::as_str);
    patterns.find_map(|pattern| check_regex(pattern).err())
}

fn of_router(body: &Value) -> Vec<Shortfall> {
    let concerns = Concerns::ServiceAndCallers;
    let mut shortfalls = vec![Shortfall::at_layer_four(concerns, "follows only its default route")];
    if let Some(cause) = unusable_regex(body) {
        shortfalls.push(Shortfall::always(concerns, format!("gives one of its routes no request, as {cause}")));
    }
    shortfalls.extend(of_header_changes(body));
    shortfalls
}

fn of_header_changes(body: &Value) -> Option<Shortfall> {
    if find_all(body, &["requestHeaders", "responseHeaders"]).into_iter().all(HeaderRules::can_make) {
        return None;
    }
    let effect = "leaves out a header change that has a %VARIABLE%, or frames the message";
    Some(Shortfall::always(Concerns::ServiceAndCallers, effect))
}

fn of_intentions(body: &Value) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    if find(body, &["permissions", "jwt"]).is_some() {
        let effect = "denies the callers under its HTTP permissions or JWT rules";
        shortfalls.push(Shortfall::at_layer_four(Concerns::Service, effect));
    }
    if let Some(cause) = unusable_regex(body) {
        let effect = format!("denies the requests that reach one of its permissions, as {cause}");
        shortfalls.push(Shortfall::always(Concerns::Service, effect));
    }
    shortfalls
}

fn of_defaults(body: &Value) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    for written in find(body, &["envoyExtensions"]).map_or(&[][..], items) {
        let extension = Extension::deserialize(written).unwrap_or_default();
        let name = quoted(&extension.name);
        let effect = if extension.is_a_guard() {
            format!("cannot run the extension {name}, and refuses the calls that it guards")
        } else {
            format!("does not run the extension {name}")
        };
        shortfalls.push(Shortfall::always(Concerns::Service, effect));
    }
    let config = find(body, &["config"]).and_then(Value::as_object);
    for key in config.into_iter().flatten().map(|(key, _)| key).filter(|key| key.starts_with("envoy_")) {
        shortfalls.push(Shortfall::always(Concerns::Service, format!("passes over {}", quoted(key))));
    }
    if let Some(log) =
        find(body, &["accessLogs"]).and_then(|written| AccessLog::of(Deserialize::deserialize(written).ok()?))
    {
        shortfalls.push(Shortfall::at_layer_four(Concerns::Service, "logs no request"));
        if let Some(operator) = log.unknown_operators.first() {
            let effect = format!("has no value for {} in its access log", quoted(operator));
            shortfalls.push(Shortfall::always(Concerns::Service, effect));
        }
    }
    if find(body, &["expose"]).is_some_and(|expose| find(expose, &["paths"]).is_some()) {
        shortfalls.push(Shortfall::at_layer_four(Concerns::Service, "opens no listener for the paths that it exposes"));
    }
    shortfalls
}

fn of_mesh(mesh: &MeshEntry) -> Vec<Shortfall> {
    let mut shortfalls = Vec::new();
    for (direction, limits) in [("incoming", &mesh.tls.incoming), ("outgoing", &mesh.tls.outgoing)] {
        if !limits.can_be_met() {
            let effect =
                format!("has only TLS 1.3, and TLS 1.2 with AES-GCM or ChaCha20, so it refuses all {direction} calls");
            shortfalls.push(Shortfall::always(Concerns::Service, effect));
        }
    }
    if mesh.http.sanitizes_client_certificate {
        let effect = "leaves a caller's x-forwarded-client-cert header as it is";
        shortfalls.push(Shortfall::at_layer_four(Concerns::Service, effect));
    }
    shortfalls
}

impl Demand {
    /// `body` is a config entry, or a resource's spec.
    pub fn all_of(kind: &str, name: &str, body: &Value) -> Vec<Self> {
        if kind == MESH {
            return Self::all_of_mesh(body);
        }
        let shortfalls = match kind {
            "ServiceRouter" => of_router(body),
            "ServiceSplitter" => of_header_changes(body).into_iter().collect(),
            "ServiceResolver" if find(body, &["samenessGroup"]).is_some() => {
                vec![Shortfall::always(
                    Concerns::ServiceAndCallers,
                    "does not know the sameness groups of Consul Enterprise",
                )]
            }
            "ServiceIntentions" => of_intentions(body),
            "ServiceDefaults" | "ProxyDefaults" => of_defaults(body),
            _ => Vec::new(),
        };
        let service = match kind {
            "ProxyDefaults" => None,
            // A ServiceIntentions resource names its service in its spec, and may itself have any name.
            _ => Some(body["destination"]["name"].as_str().unwrap_or(name)),
        };
        shortfalls.iter().map(|shortfall| Self::new(service, &format!("{kind} {name}"), shortfall)).collect()
    }

    fn all_of_mesh(body: &Value) -> Vec<Self> {
        let Ok(mesh) = MeshEntry::deserialize(body) else { return Vec::new() };
        let mut demands: Vec<Self> = of_mesh(&mesh).iter().map(|one| Self::new(None, "the mesh entry", one)).collect();
        if !mesh.allows_permissive {
            let finding = permissive_not_allowed();
            demands.push(Self {
                service: None,
                concerns: Concerns::PermissivePods,
                is_met_at_layer_seven: false,
                finding,
            });
        }
        demands
    }

    fn new(service: Option<&str>, entry: &str, shortfall: &Shortfall) -> Self {
        Self {
            service: service.map(String::from),
            concerns: shortfall.concerns,
            is_met_at_layer_seven: shortfall.is_met_at_layer_seven,
            finding: shortfall.finding(entry),
        }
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
        if self.is_met_at_layer_seven && !sidecar.modes.stays_at_layer_four {
            return false;
        }
        let is_the_service = sidecar.identity.iter().any(|name| self.is_about(name));
        let mut calls = upstreams.iter().filter(|declared| self.is_about(&declared.upstream.destination_name));
        match self.concerns {
            Concerns::Service => is_the_service,
            Concerns::PermissivePods => sidecar.modes.is_permissive,
            Concerns::ServiceAndCallers => is_the_service || calls.next().is_some(),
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

/// The findings for the upstreams that a pod with Moorline's sidecar lists.
pub fn on_upstreams(pod: &Pod) -> Vec<Finding> {
    let mut findings = Vec::new();
    for declared in upstreams::of(pod) {
        let Some(feature) = declared.upstream.feature_of_envoy() else { continue };
        let name = quoted(&declared.upstream.destination_name);
        let message = format!(
            "the upstream {name} needs {feature}, which Moorline's sidecar lacks, so its connections are refused"
        );
        let finding = Finding::new(Code::NeedsDataplane, message, use_envoy("this pod"));
        findings.push(finding.at([Place::annotation(keys::UPSTREAMS)]));
    }
    findings
}
