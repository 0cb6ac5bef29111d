//! A pod's annotations, its namespace's labels and the chart's defaults, read into one value.

mod audit;
mod before_mesh;
mod network;
mod port_clashes;
mod scrape;
mod sidecar;
mod size;

use std::collections::BTreeMap;

pub use audit::{asks_for_audit, is_audited};
pub use sidecar::{Lifecycle, Volumes};
pub use size::{Size, Sizing};

use super::{
    dataplane::Dataplane,
    openshift, port,
    upstreams::{self, Declared},
};
use crate::{
    config::{Config, IdentityMode, SidecarKind},
    consul::catalog::{MAX_META_KEY, MAX_META_PAIRS, MAX_META_VALUE},
    contract::{injected_pod, keys, redirect::Redirect, scrape::Scrape, service_name::ServiceName, user_ids::UserIds},
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod, Protocol},
    routing::protocol::ProtocolMode,
    text::{quoting::quoted, value},
};

/// Twelve pairs are kept for our own meta, now and in later releases.
const MAX_USER_META: usize = MAX_META_PAIRS - 12;
/// Each name costs the sidecar a certificate and its blocking queries, and Consul allows one client 200 connections.
pub const MAX_NAMES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// The names in `connect-service`. There are none when the name comes from a Service.
    pub names: Vec<ServiceName>,
    pub kubernetes_service: Option<String>,
    pub identity_mode: IdentityMode,
    /// The app's port for each name, or its only one. There is none when the pod declares none.
    pub ports: Vec<u16>,
    pub upstreams: Vec<Declared>,
    pub tags: Vec<String>,
    pub meta: BTreeMap<String, String>,
    pub rollout: Rollout,
    pub sidecar_size: Size,
    pub scrape: Option<Scrape>,
    /// This is `None` without transparent proxy.
    pub redirect: Option<Redirect>,
    pub user_ids: UserIds,
    pub rewrites_probes: bool,
    /// How many of the pod's init containers run before connect-init.
    pub before_mesh: usize,
    /// Whether the app is to see its callers' addresses. `redirect` says whether it does.
    pub wants_caller_address: bool,
    pub protocol: ProtocolMode,
    /// The chart decides whether it gets that.
    pub asks_for_audit: bool,
    pub prefers_own_zone: bool,
    pub lifecycle: Lifecycle,
    pub volumes: Volumes,
    /// This is `None` with Moorline's sidecar.
    pub dataplane: Option<Dataplane>,
}

impl Settings {
    pub fn sidecar_kind(&self) -> SidecarKind {
        if self.dataplane.is_some() { SidecarKind::Dataplane } else { SidecarKind::Moorline }
    }
}

/// The settings of a pod that decide which config entries its sidecar obeys.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Modes {
    pub is_permissive: bool,
    pub stays_at_layer_four: bool,
}

impl Modes {
    pub fn of(pod: &Pod, settings: &Settings) -> Self {
        let is_of_first_release = pod.has_moorline_sidecar() && !pod.knows_the_stream();
        Self {
            is_permissive: settings.is_permissive(),
            stays_at_layer_four: is_of_first_release || settings.protocol == ProtocolMode::Tcp,
        }
    }
}

/// What keeps a rollout in step with Consul.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Rollout {
    pub readiness_gate: bool,
    /// How long a serving container runs on after its pod is deleted.
    pub shutdown_delay_seconds: u16,
}

pub fn bad_annotation(key: &str, text: &str, expected: &str) -> Finding {
    let message = format!("{key} is {}: expected {expected}", quoted(text));
    Finding::new(Code::InvalidAnnotation, message, "correct this annotation in the pod template, or remove it")
        .at([Place::annotation(key)])
}

/// The `connect-service-port` of a pod that sets none: the TCP ports of its first container.
pub fn default_port_annotation(pod: &Pod) -> Option<String> {
    let upstreams = upstreams::of(pod);
    let mut listed = Vec::new();
    for port in &pod.spec.containers.first()?.ports {
        let is_an_upstreams = upstreams
            .iter()
            .any(|declared| declared.names_its_port && declared.upstream.local_bind_port == port.container_port);
        if port.protocol != Protocol::Tcp || is_an_upstreams {
            continue;
        }
        listed.push(if port.name.is_empty() { port.container_port.to_string() } else { port.name.clone() });
    }
    if listed.is_empty() { None } else { Some(listed.join(",")) }
}

pub struct ReadSettings {
    pub settings: Settings,
    /// One for each setting that cannot work.
    pub findings: Vec<Finding>,
}

/// Reads every setting, and reports every one that cannot work. A bad one counts as unset, so that a running pod
/// whose annotations are edited stays registered.
pub fn read(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> ReadSettings {
    let mut reader = Reader { pod, namespace, findings: Vec::new() };
    let defaults = &config.connect_inject;
    let names = reader.annotation(keys::SERVICE, |text| names(text, config)).unwrap_or_default();
    let ports = reader.ports(names.len());
    let kind = reader.sidecar_kind(config);
    let mut settings = Settings {
        lifecycle: reader.lifecycle(config, kind),
        protocol: reader.inherited(keys::PROTOCOL, ProtocolMode::parse).unwrap_or_default(),
        asks_for_audit: reader.asks_for_audit(),
        prefers_own_zone: reader.inherited(keys::PREFER_OWN_ZONE, value::boolean).unwrap_or(false),
        volumes: reader.volumes(),
        dataplane: match kind {
            SidecarKind::Dataplane => Some(reader.dataplane(config)),
            SidecarKind::Moorline => None,
        },
        kubernetes_service: reader
            .annotation(keys::KUBERNETES_SERVICE, |text| kubernetes_service(text, &names))
            .flatten(),
        identity_mode: reader.inherited(keys::IDENTITY, identity_mode).unwrap_or(defaults.identity),
        upstreams: reader.annotation(keys::UPSTREAMS, |text| upstreams::parse(text, pod)).unwrap_or_default(),
        tags: pod.metadata.annotation(keys::TAGS).map(value::tags).unwrap_or_default(),
        meta: user_meta(&pod.metadata, |key, text, expected| reader.findings.push(bad_annotation(key, text, expected))),
        rollout: reader.rollout(config),
        sidecar_size: reader.sidecar_size(&defaults.sidecar_proxy.resources, kind),
        scrape: reader.scrape(&defaults.metrics, &ports, kind),
        redirect: reader.redirect(config, names.len(), kind),
        rewrites_probes: reader
            .annotation(keys::OVERWRITE_PROBES, value::boolean)
            .unwrap_or(defaults.transparent_proxy.default_overwrite_probes),
        user_ids: openshift::user_ids(pod, namespace),
        before_mesh: 0,
        wants_caller_address: false,
        names,
        ports,
    };
    reader.before_mesh(&mut settings, config);
    reader.caller_address(&mut settings, config);
    reader.check_port_clashes(&mut settings);
    reader.check_reserved_names();
    ReadSettings { settings, findings: reader.findings }
}

/// The `service-meta-*` annotations of a pod or a Service. `report` takes a bad one's key, value and what was expected.
pub(crate) fn user_meta(object: &Meta, mut report: impl FnMut(&str, &str, &str)) -> BTreeMap<String, String> {
    let mut meta = BTreeMap::new();
    for (annotation, text) in &object.annotations {
        if let Some(key) = annotation.strip_prefix(keys::META_PREFIX)
            && !key.is_empty()
            && let Err(expected) = add_meta(&mut meta, key, text)
        {
            report(annotation, text, &expected);
        }
    }
    meta
}

pub(crate) fn add_meta(meta: &mut BTreeMap<String, String>, key: &str, text: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_');
    if key.is_empty() || key.len() > MAX_META_KEY || !key.chars().all(allowed) || key.starts_with("consul-") {
        Err("a meta key of letters, digits, '-' and '_' that does not start with \"consul-\"".into())
    } else if text.len() > MAX_META_VALUE {
        Err(format!("at most {MAX_META_VALUE} bytes"))
    } else if meta.len() == MAX_USER_META {
        Err(format!("at most {MAX_USER_META} pairs of meta"))
    } else {
        meta.insert(key.into(), text.into());
        Ok(())
    }
}

/// Reads one pod's annotations, and collects a finding for each that cannot work.
///
/// Every `parse` that it is given fails with words that complete the sentence "expected …".
pub(crate) struct Reader<'a> {
    pub pod: &'a Pod,
    pub namespace: Option<&'a Meta>,
    pub findings: Vec<Finding>,
}

impl Reader<'_> {
    /// Gives `None` for an annotation that is absent, and also for a bad one.
    pub fn annotation<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.pod.metadata.annotation(key)?;
        match parse(text) {
            Ok(value) => Some(value),
            Err(expected) => {
                self.findings.push(bad_annotation(key, text, &expected));
                None
            }
        }
    }

    /// For some annotations consul-k8s takes an empty value as no value, and so do we.
    fn unless_empty<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        if self.pod.metadata.annotation(key) == Some("") {
            return None;
        }
        self.annotation(key, parse)
    }

    /// Reads the pod's annotation, or else its namespace's label or annotation.
    fn inherited<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        debug_assert!(keys::ON_NAMESPACES.contains(&key));
        if self.pod.metadata.annotations.contains_key(key) {
            return self.annotation(key, parse);
        }
        let namespace = self.namespace?;
        let text = namespace.label(key).or(namespace.annotation(key))?;
        match parse(text) {
            Ok(value) => Some(value),
            Err(expected) => {
                let message = format!("{key} is {} on namespace {}: expected {expected}", quoted(text), namespace.name);
                let finding =
                    Finding::new(Code::InvalidAnnotation, message, "correct it on the namespace, or remove it");
                self.findings.push(finding.at([Place::object("Namespace", namespace, "/metadata")]));
                None
            }
        }
    }

    pub fn rollout(&mut self, config: &Config) -> Rollout {
        let defaults = &config.connect_inject;
        Rollout {
            readiness_gate: self.inherited(keys::READINESS_GATE, value::boolean).unwrap_or(defaults.readiness_gate),
            shutdown_delay_seconds: self
                .inherited(keys::SHUTDOWN_DELAY, seconds)
                .unwrap_or(defaults.shutdown_delay_seconds),
        }
    }

    /// The app's port for each of the pod's names.
    fn ports(&mut self, name_count: usize) -> Vec<u16> {
        let pod = self.pod;
        let text = match pod.metadata.annotation(keys::PORT) {
            Some(text) if value::list(text).next().is_some() => text.to_owned(),
            _ => default_port_annotation(pod).unwrap_or_default(),
        };
        let mut ports = parse_ports(&text, name_count, pod).unwrap_or_else(|expected| {
            self.findings.push(bad_annotation(keys::PORT, &text, &expected));
            Vec::new()
        });

        let default_port = self.annotation(keys::DEFAULT_PORT, |text| match port::parse(text, pod) {
            Ok(port) if ports.contains(&port) => Ok(port),
            _ => Err(format!("one of the ports in {}", keys::PORT)),
        });
        if name_count < 2
            && let Some(port) = default_port
        {
            return vec![port];
        }
        ports.truncate(name_count.max(1));
        ports
    }

    /// Reports each container and volume of the pod's that has the name of one which injection adds.
    fn check_reserved_names(&mut self) {
        let pod = self.pod;
        if pod.is_injected_by_us() {
            return;
        }
        let mut check = |kind: &str, name: &str| {
            if injected_pod::RESERVED_NAMES.contains(&name) {
                let message = format!("the pod already has a {kind} named {name}, which injection adds");
                let finding = Finding::new(Code::InvalidPod, message, "remove it from the pod template, or rename it");
                self.findings.push(finding.at([Place::Pod("/spec".into())]));
            }
        };
        for container in pod.all_containers() {
            check("container", &container.name);
        }
        for volume in &pod.spec.volumes {
            check("volume", &volume.name);
        }
    }
}

fn parse_ports(text: &str, name_count: usize, pod: &Pod) -> Result<Vec<u16>, String> {
    let mut ports = Vec::new();
    let named_ports = pod.named_ports();
    for item in value::list(text) {
        ports.push(port::parse_among(item, &named_ports, pod)?);
    }
    if name_count > 1 && ports.len() < name_count {
        return Err(format!("{name_count} ports, one for each name in {}", keys::SERVICE));
    }
    Ok(ports)
}

pub(crate) fn distinct_names(text: &str) -> Result<Vec<ServiceName>, String> {
    let mut names: Vec<ServiceName> = Vec::new();
    let mut has_repeats = false;
    for item in value::list(text).take(MAX_NAMES + 1) {
        let name = ServiceName::claim(item)?;
        has_repeats |= names.iter().any(|earlier| earlier.eq_ignore_ascii_case(&name));
        names.push(name);
    }
    if names.len() > MAX_NAMES || has_repeats {
        return Err(format!("at most {MAX_NAMES} names, each once"));
    }
    Ok(names)
}

fn names(text: &str, config: &Config) -> Result<Vec<ServiceName>, String> {
    let names = distinct_names(text)?;
    if names.len() > 1 && config.consul.acls.enabled {
        return Err(
            "one name, as under Consul ACLs a pod can only be the service its ServiceAccount is named after".into()
        );
    }
    Ok(names)
}

fn kubernetes_service(text: &str, names: &[ServiceName]) -> Result<Option<String>, String> {
    match text.trim() {
        "" => Ok(None),
        _ if names.len() > 1 => Err(format!("no value, as {} lists the Services of this pod", keys::SERVICE)),
        name if ServiceName::parse(name).is_ok() => Ok(Some(name.into())),
        _ => Err("the name of one Service".into()),
    }
}

pub(crate) fn seconds(text: &str) -> Result<u16, String> {
    text.trim().parse().map_err(|_| "a whole number of seconds".into())
}

fn identity_mode(text: &str) -> Result<IdentityMode, String> {
    match text.trim() {
        "auto" => Ok(IdentityMode::Auto),
        "strict" => Ok(IdentityMode::Strict),
        _ => Err(r#""auto" or "strict""#.into()),
    }
}
