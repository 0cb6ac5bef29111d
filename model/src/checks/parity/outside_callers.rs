//! The ports that a pod offers to callers without a certificate, whom its sidecar refuses.

use std::collections::BTreeSet;

use crate::{
    annotations::own_cni,
    annotations::prometheus,
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::{Candidate, advice},
    kubernetes::{Backend, Container, Monitor, MonitorEndpoint, PortRef, Protocol, Service, ServiceType},
    text::quoting::quoted,
};

/// More ports than this would bury the message.
const MAX_LISTED: usize = 12;
/// Under this prefix a pod gives Datadog's agent checks for one container, as in `CONTAINER.checks`.
const DATADOG_PREFIX: &str = "ad.datadoghq.com/";
/// In such a check, the agent puts the pod's address in place of this.
const DATADOG_HOST: &str = "%%host%%";

pub(super) fn findings(candidate: &Candidate<'_>) -> Vec<Finding> {
    let Some(pod) = Redirected::if_strict(candidate) else { return Vec::new() };
    let mut findings = Vec::new();
    findings.extend(pod.behind_a_service());
    findings.extend(pod.behind_host_ports());
    findings.extend(pod.on_further_networks());
    findings.extend(pod.checked_by_datadog());
    findings.extend(pod.scraped());
    findings.extend(pod.scraped_through_a_service());
    findings
}

/// Whether `service` sends callers without a certificate to its pods.
pub fn are_invited_by(service: &Service) -> bool {
    is_exposed(service) || asks_to_be_scraped(service)
}

/// The warning for a pod behind `service`, which `backend` has the API server, a gateway or an ingress controller call.
pub fn behind_a_backend(candidate: &Candidate<'_>, service: &Service, backend: &Backend) -> Option<Finding> {
    let pod = Redirected::if_strict(candidate)?;
    let named_ports = candidate.pod.named_ports();
    let called = service.tcp_ports().filter(|port| match &backend.port {
        PortRef::Number(number) => port.port == *number,
        PortRef::Name(name) => port.name == *name,
    });
    let ports = pod.closed(called.filter_map(|port| port.target(&named_ports)));
    if ports.is_empty() {
        return None;
    }
    let Backend { kind, name, .. } = backend;
    let (caller, remedy) = if kind == "Ingress" {
        ("an ingress controller outside the mesh", "put that controller into the mesh".to_owned())
    } else if kind.ends_with("Route") {
        ("a gateway outside the mesh", "use a gateway that is in the mesh".to_owned())
    } else {
        ("the API server", format!("keep the pod out of the mesh:\n  {}: \"false\"", keys::INJECT))
    };
    Some(pod.finding(&format!("{caller}, which calls it for {kind} {name}"), &remedy, &ports))
}

/// The warning for a pod that `monitor` has Prometheus scrape. `service` is the one that a ServiceMonitor has selected.
pub fn behind_a_monitor(candidate: &Candidate<'_>, service: Option<&Service>, monitor: &Monitor) -> Option<Finding> {
    let pod = Redirected::if_strict(candidate)?;
    let named_ports = candidate.pod.named_ports();
    for endpoint in &monitor.spec.endpoints {
        let ports = pod.closed(endpoint.port_on(&named_ports, service).into_iter());
        if !ports.is_empty() {
            return Some(pod.scraped_by_a_monitor(monitor, endpoint, &ports));
        }
    }
    None
}

/// A check of Datadog's gives its port in a URL, or in a field of its own.
fn ports_in_a_check(check: &str) -> Vec<u16> {
    let mut ports = Vec::new();
    for before_a_port in [format!("{DATADOG_HOST}:"), "\"port\"".into()] {
        for rest in check.split(&before_a_port).skip(1) {
            let digits = rest.trim_start_matches([':', ' ', '"']).split(|c: char| !c.is_ascii_digit()).next();
            ports.extend(digits.and_then(|digits| digits.parse::<u16>().ok()));
        }
    }
    ports
}

fn tcp_ports<'a>(containers: impl Iterator<Item = &'a Container>) -> impl Iterator<Item = u16> {
    let declared = containers.flat_map(|container| &container.ports);
    declared.filter(|port| port.protocol == Protocol::Tcp).map(|port| port.container_port)
}

fn asks_to_be_scraped(service: &Service) -> bool {
    service.metadata.annotation(keys::prometheus::SCRAPE) == Some("true")
}

fn is_exposed(service: &Service) -> bool {
    matches!(service.spec.kind, ServiceType::NodePort | ServiceType::LoadBalancer)
        || !service.spec.external_ips.is_empty()
}

struct Redirected<'a> {
    candidate: &'a Candidate<'a>,
    redirect: &'a Redirect,
}

impl<'a> Redirected<'a> {
    /// Gives `None` for a pod that refuses nobody, as it is not redirected or is permissive.
    fn if_strict(candidate: &'a Candidate<'a>) -> Option<Self> {
        let redirect = candidate.settings.redirect.as_ref()?;
        if redirect.is_permissive { None } else { Some(Self { candidate, redirect }) }
    }

    fn behind_a_service(&self) -> Option<Finding> {
        let named_ports = self.candidate.pod.named_ports();
        let mut ports = BTreeSet::new();
        let mut services = Vec::new();
        for service in self.candidate.selecting.iter().filter(|service| is_exposed(service)) {
            let closed = self.closed(service.targets(&named_ports));
            if !closed.is_empty() {
                ports.extend(closed);
                services.push(service);
            }
        }
        let mut callers = format!("callers from outside the cluster, through Service {}", services.first()?.name());
        if services.len() > 1 {
            callers += &format!(" and {} more", services.len() - 1);
        }
        let places = services.iter().map(|service| Place::object("Service", &service.metadata, "/spec/type"));
        Some(self.finding(&callers, "send them through a gateway that is in the mesh", &ports).at(places))
    }

    fn behind_host_ports(&self) -> Option<Finding> {
        let declared = self.candidate.pod.all_containers().flat_map(|container| &container.details().ports);
        let on_the_node = declared.filter(|port| port.host_port != 0 && port.protocol == Protocol::Tcp);
        let ports = self.closed(on_the_node.map(|port| port.container_port));
        if ports.is_empty() {
            return None;
        }
        let finding = self.finding("callers of its hostPort", "have them call a Service from within the mesh", &ports);
        Some(finding.at([Place::Pod("/spec/containers".into())]))
    }

    /// The redirection covers every interface of the pod, but the mesh knows only the addresses of its first.
    fn on_further_networks(&self) -> Option<Finding> {
        let pod = self.candidate.pod;
        if !pod.metadata.annotation(keys::MULTUS_NETWORKS).is_some_and(own_cni::has_further_networks) {
            return None;
        }
        let ports = self.closed(tcp_ports(pod.all_containers()));
        if ports.is_empty() {
            return None;
        }
        let remedy = "have them call a Service from within the mesh";
        let finding = self.finding("callers on its further networks", remedy, &ports);
        Some(finding.at([Place::annotation(keys::MULTUS_NETWORKS)]))
    }

    fn checked_by_datadog(&self) -> Option<Finding> {
        let pod = self.candidate.pod;
        let mut stated_ports = Vec::new();
        let mut without_a_port = BTreeSet::new();
        for (key, text) in pod.metadata.annotations.iter() {
            if let Some((container, _)) = key.strip_prefix(DATADOG_PREFIX).and_then(|rest| rest.split_once('.'))
                && text.contains(DATADOG_HOST)
            {
                let ports = ports_in_a_check(text);
                if ports.is_empty() {
                    without_a_port.insert(container);
                }
                stated_ports.extend(ports);
            }
        }
        let containers = pod.all_containers().filter(|container| without_a_port.contains(container.name.as_str()));
        let ports = self.closed(tcp_ports(containers).chain(stated_ports));
        if ports.is_empty() {
            return None;
        }
        let finding = self.finding("the checks of Datadog's agent", "run the agent as a container of this pod", &ports);
        Some(finding.at([Place::Pod("/metadata/annotations".into())]))
    }

    /// With the sidecar's metrics on, Prometheus is sent to those.
    fn scraped(&self) -> Option<Finding> {
        let Candidate { pod, settings, .. } = self.candidate;
        if settings.scrape.is_some() || !prometheus::asks_to_be_scraped(pod) {
            return None;
        }
        let ports = match prometheus::location(pod) {
            Some(stated) => self.closed([stated.port].into_iter()),
            None => self.closed(tcp_ports(pod.all_containers()).chain(settings.ports.iter().copied())),
        };
        if ports.is_empty() {
            return None;
        }
        let remedy = self.merged_metrics(&ports, "", "");
        let finding = self.finding("a Prometheus outside the mesh", &remedy, &ports);
        Some(finding.at([Place::annotation(keys::prometheus::SCRAPE)]))
    }

    fn scraped_through_a_service(&self) -> Option<Finding> {
        let Candidate { pod, selecting, .. } = self.candidate;
        let service = selecting.iter().find(|service| asks_to_be_scraped(service))?;
        let ports = match service.metadata.annotation(keys::prometheus::PORT).and_then(|port| port.parse().ok()) {
            Some(port) => self.closed([port].into_iter()),
            None => self.closed(service.targets(&pod.named_ports())),
        };
        if ports.is_empty() {
            return None;
        }
        let callers = format!("a Prometheus outside the mesh, which Service {} invites", service.name());
        let stated = |key| service.metadata.annotation(key).unwrap_or_default();
        let merged = self.merged_metrics(&ports, stated(keys::prometheus::PATH), stated(keys::prometheus::SCHEME));
        let remedy = format!("remove {} from the Service, and {merged}", keys::prometheus::SCRAPE);
        let place = Place::object("Service", &service.metadata, "/metadata/annotations");
        Some(self.finding(&callers, &remedy, &ports).at([place]))
    }

    fn scraped_by_a_monitor(&self, monitor: &Monitor, endpoint: &MonitorEndpoint, ports: &BTreeSet<u16>) -> Finding {
        let kind = monitor.kind.name();
        let callers = format!("a Prometheus outside the mesh that follows {kind} {}", monitor.metadata.name);
        let scrape_port = self.scrape_port();
        let merged = self.merged_metrics(ports, &endpoint.path, &endpoint.scheme);
        let remedy = format!("use a PodMonitor with only portNumber: {scrape_port} instead, and {merged}");
        self.finding(&callers, &remedy, ports).at([Place::object(kind, &monitor.metadata, "/spec")])
    }

    fn scrape_port(&self) -> u16 {
        let Candidate { settings, config, .. } = self.candidate;
        match &settings.scrape {
            Some(scrape) => scrape.own.port,
            None => config.connect_inject.metrics.default_prometheus_scrape_port,
        }
    }

    /// The remedy for a Prometheus that scrapes `ports`. It names the port, as merging would otherwise try the app's own.
    /// `path` and `scheme` are empty where they need no annotation.
    fn merged_metrics(&self, ports: &BTreeSet<u16>, path: &str, scheme: &str) -> String {
        let port = match ports.first() {
            Some(only) if ports.len() == 1 => format!("\"{only}\""),
            _ => "PORT".into(),
        };
        let mut remedy = format!(
            "have the sidecar serve the app's metrics, which opens port {} for those alone:\n  {}: \"true\"\n  {}: \"true\"\n  {}: {port}",
            self.scrape_port(),
            keys::METRICS,
            keys::METRICS_MERGING,
            keys::APP_METRICS_PORT
        );
        if !path.is_empty() {
            remedy += &format!("\n  {}: {}", keys::APP_METRICS_PATH, quoted(path));
        }
        if scheme.eq_ignore_ascii_case("https") {
            remedy += &format!("\n  {}: {port}\n  {}: https", keys::prometheus::PORT, keys::prometheus::SCHEME);
        }
        remedy
    }

    /// Those of `ports` that need a certificate.
    fn closed(&self, ports: impl Iterator<Item = u16>) -> BTreeSet<u16> {
        let open = self.candidate.settings.open_ports();
        ports.filter(|port| !open.iter().any(|span| span.contains(*port))).collect()
    }

    /// `remedy` is the choice that opens nothing else.
    fn finding(&self, callers: &str, remedy: &str, ports: &BTreeSet<u16>) -> Finding {
        let mut listed: Vec<String> = ports.iter().take(MAX_LISTED).map(u16::to_string).collect();
        if ports.len() > MAX_LISTED {
            listed.push(format!("{} more", ports.len() - MAX_LISTED));
        }
        let (noun, verb) = if ports.len() == 1 { ("port", "needs") } else { ("ports", "need") };
        let message = format!("{noun} {} {verb} a certificate, so this pod refuses {callers}", listed.join(" and "));
        let mut fix = remedy.to_owned();
        if let Some(exclusion) = self.redirect.exclusion_of(ports) {
            let opened = advice::opened_ports(self.candidate, ports);
            fix += &format!("\nor open {opened} to every caller, with no mTLS and no intentions:\n  {exclusion}");
        }
        let Candidate { settings, config, .. } = self.candidate;
        if settings.dataplane.is_none() && config.connect_inject.allow_permissive_mutual_tls {
            fix += &format!(
                "\nor open all ports to callers without a certificate, while meshed ones keep mTLS and intentions:\n  \
                 {}: permissive",
                keys::MUTUAL_TLS
            );
        }
        Finding::new(Code::OutsideCallers, message, fix)
    }
}
