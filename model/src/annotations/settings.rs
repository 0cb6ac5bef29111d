//! A pod's annotations, its namespace's labels and the chart's defaults, read into one value.

mod network;
mod scrape;
mod sidecar;
mod size;

use std::collections::BTreeMap;

pub use sidecar::{Lifecycle, Volumes};
pub use size::Size;

use super::{
    dataplane::Dataplane,
    port,
    upstreams::{self, Declared},
};
use crate::{
    config::{Config, IdentityMode, SidecarKind},
    consul::catalog::{MAX_META_KEY, MAX_META_PAIRS, MAX_META_VALUE},
    contract::{injected_pod, keys, redirect::Redirect, scrape::Scrape, service_name::ServiceName},
    finding::{Code, Finding, Place},
    kubernetes::{Meta, Pod, Protocol},
    text::{quoting::quoted, value},
};

/// Room that our own meta keeps, now and later.
const MAX_USER_META: usize = MAX_META_PAIRS - 12;
pub const MAX_NAMES: usize = 16;

#[derive(Clone, Debug, PartialEq)]
pub struct Settings {
    /// `connect-service`: empty when the name comes from a Service.
    pub names: Vec<ServiceName>,
    pub kubernetes_service: Option<String>,
    pub identity_mode: IdentityMode,
    /// One for each name, or the only one. Empty when the pod declares none.
    pub ports: Vec<u16>,
    pub upstreams: Vec<Declared>,
    pub tags: Vec<String>,
    pub meta: BTreeMap<String, String>,
    pub rollout: Rollout,
    pub sidecar_size: Size,
    pub scrape: Option<Scrape>,
    /// `None` without transparent proxy.
    pub redirect: Option<Redirect>,
    pub rewrites_probes: bool,
    pub lifecycle: Lifecycle,
    pub volumes: Volumes,
    /// `None` with the layer-4 sidecar.
    pub dataplane: Option<Dataplane>,
}

impl Settings {
    pub fn sidecar_kind(&self) -> SidecarKind {
        if self.dataplane.is_some() { SidecarKind::Dataplane } else { SidecarKind::Moorline }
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
    let is_for_upstream =
        |port: u16| upstreams.iter().any(|one| one.names_its_port && one.upstream.local_bind_port == port);
    let ports = pod.spec.containers.first()?.ports.iter();
    let ports = ports.filter(|port| port.protocol == Protocol::Tcp && !is_for_upstream(port.container_port));
    let listed: Vec<String> = ports
        .map(|port| if port.name.is_empty() { port.container_port.to_string() } else { port.name.clone() })
        .collect();
    (!listed.is_empty()).then(|| listed.join(","))
}

/// Reads every setting, and reports every one that cannot work. A bad one counts as unset, so that a running pod
/// whose annotations are edited stays registered.
pub fn read(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> (Settings, Vec<Finding>) {
    let mut reader = Reader { pod, namespace, problems: Vec::new() };
    let defaults = &config.connect_inject;
    let names = reader.annotation(keys::SERVICE, |text| names(text, config)).unwrap_or_default();
    let ports = reader.ports(names.len());
    let kind = reader.sidecar_kind(config);
    let mut settings = Settings {
        lifecycle: reader.lifecycle(config, kind),
        volumes: reader.volumes(),
        dataplane: (kind == SidecarKind::Dataplane).then(|| reader.dataplane(config)),
        kubernetes_service: reader
            .annotation(keys::KUBERNETES_SERVICE, |text| kubernetes_service(text, &names))
            .flatten(),
        identity_mode: reader.inherited(keys::IDENTITY, identity_mode).unwrap_or(defaults.identity),
        upstreams: reader.annotation(keys::UPSTREAMS, |text| upstreams::parse(text, pod)).unwrap_or_default(),
        tags: pod.metadata.annotation(keys::TAGS).map(value::tags).unwrap_or_default(),
        meta: user_meta(&pod.metadata, |key, text, expected| reader.problems.push(bad_annotation(key, text, expected))),
        rollout: reader.rollout(config),
        sidecar_size: reader.sidecar_size(&defaults.sidecar_proxy.resources, kind),
        scrape: reader.scrape(&defaults.metrics, &ports),
        redirect: reader.redirect(config, names.len(), kind),
        rewrites_probes: reader
            .annotation(keys::OVERWRITE_PROBES, value::boolean)
            .unwrap_or(defaults.transparent_proxy.default_overwrite_probes),
        names,
        ports,
    };
    reader.check_ports(&mut settings);
    reader.check_names();
    (settings, reader.problems)
}

/// The `service-meta-*` annotations of a pod or a Service. `report` takes a bad one's key, value and what was expected.
pub(crate) fn user_meta(object: &Meta, mut report: impl FnMut(&str, &str, &str)) -> BTreeMap<String, String> {
    let mut meta = BTreeMap::new();
    for (annotation, text) in &object.annotations {
        let Some(key) = annotation.strip_prefix(keys::META_PREFIX).filter(|key| !key.is_empty()) else { continue };
        add_meta(&mut meta, key, text).unwrap_or_else(|expected| report(annotation, text, &expected));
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

pub(crate) struct Reader<'a> {
    pub pod: &'a Pod,
    pub namespace: Option<&'a Meta>,
    pub problems: Vec<Finding>,
}

impl Reader<'_> {
    pub fn annotation<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        let text = self.pod.metadata.annotation(key)?;
        parse(text).map_err(|expected| self.problems.push(bad_annotation(key, text, &expected))).ok()
    }

    /// From the pod's annotation, else from its namespace's label or annotation.
    fn inherited<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Option<T> {
        debug_assert!(keys::ON_NAMESPACES.contains(&key));
        if self.pod.metadata.annotations.contains_key(key) {
            return self.annotation(key, parse);
        }
        let namespace = self.namespace?;
        let text = namespace.label(key).or(namespace.annotation(key))?;
        let report = |expected| {
            let message = format!("{key} is {} on namespace {}: expected {expected}", quoted(text), namespace.name);
            let finding = Finding::new(Code::InvalidAnnotation, message, "correct it on the namespace, or remove it");
            self.problems.push(finding.at([Place::object("Namespace", namespace, "/metadata")]));
        };
        parse(text).map_err(report).ok()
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

    fn ports(&mut self, names: usize) -> Vec<u16> {
        let pod = self.pod;
        let written = pod.metadata.annotation(keys::PORT).filter(|text| value::list(text).next().is_some());
        let text = written.map(String::from).or_else(|| default_port_annotation(pod)).unwrap_or_default();
        let ports = value::list(&text).map(|item| port::parse(item, pod)).collect::<Result<Vec<_>, _>>();
        let ports = ports.and_then(|ports| match names {
            2.. if ports.len() < names => Err(format!("{names} ports, one for each name in {}", keys::SERVICE)),
            _ => Ok(ports),
        });
        let mut ports = ports.unwrap_or_else(|expected| {
            self.problems.push(bad_annotation(keys::PORT, &text, &expected));
            Vec::new()
        });
        let chosen = self.annotation(keys::DEFAULT_PORT, |text| {
            let listed = port::parse(text, pod).ok().filter(|port| ports.contains(port));
            listed.ok_or_else(|| format!("one of the ports in {}", keys::PORT))
        });
        ports.truncate(names.max(1));
        chosen.filter(|_| names < 2).map_or(ports, |port| vec![port])
    }

    fn check_names(&mut self) {
        let spec = &self.pod.spec;
        let containers =
            spec.containers.iter().chain(&spec.init_containers).map(|container| ("container", &container.name));
        let all = containers.chain(spec.volumes.iter().map(|volume| ("volume", &volume.name)));
        for (kind, name) in all.filter(|(_, name)| injected_pod::RESERVED_NAMES.contains(&name.as_str())) {
            if !self.pod.is_injected_by_us() {
                let message = format!("the pod already has a {kind} named {name}, which injection adds");
                let finding = Finding::new(Code::InvalidPod, message, "remove it from the pod template, or rename it");
                self.problems.push(finding.at([Place::Pod("/spec".into())]));
            }
        }
    }
}

pub(crate) fn distinct_names(text: &str) -> Result<Vec<ServiceName>, String> {
    let names = value::list(text).take(MAX_NAMES + 1).map(ServiceName::claim).collect::<Result<Vec<_>, _>>()?;
    let repeats =
        |(index, name): (usize, &ServiceName)| names[..index].iter().any(|old| old.eq_ignore_ascii_case(name));
    if names.len() > MAX_NAMES || names.iter().enumerate().any(repeats) {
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
        name => ServiceName::parse(name).map(|_| Some(name.into())).map_err(|_| "the name of one Service".into()),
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
