//! The annotations about redirection, and which port belongs to whom.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Reader, Settings, bad_annotation};
use crate::{
    cni_plugin,
    config::{Config, SidecarKind},
    contract::{
        injected_pod::{
            DNS_PORT, ENVOY_ADMIN_PORT, ENVOY_READY_PORT, INIT_UID, OUTBOUND_PORT, PUBLIC_PORT,
            REDIRECT_CHECK_CONTAINER, SIDECAR_UID,
        },
        keys,
        probe::{KINDS, MAX_CONTAINERS},
        redirect::{Redirect, Span},
    },
    finding::{Code, Finding, Place},
    kubernetes::{Pod, Protocol},
    text::value,
};

/// Each is a rule that every new connection passes.
const MAX_EXCLUSIONS: usize = 64;

fn exclusions<T>(text: &str, parse: impl Fn(&str) -> Option<T>, expected: &str) -> Result<Vec<T>, String> {
    let items: Option<Vec<T>> = value::list(text).take(MAX_EXCLUSIONS + 1).map(parse).collect();
    items.filter(|items| items.len() <= MAX_EXCLUSIONS).ok_or_else(|| format!("up to {MAX_EXCLUSIONS} {expected}"))
}

fn ports(text: &str, pod: &Pod) -> Result<Vec<Span>, String> {
    let port = |item: &str| {
        let span = pod.port_named(item).map(Span::from).or_else(|| Span::parse(item));
        span.filter(|span| span.low > 0 && span.high <= u16::MAX.into())
    };
    exclusions(text, port, "ports, or ranges such as 8000:8100")
}

fn networks(text: &str) -> Result<Vec<IpNet>, String> {
    let network = |item: &str| item.parse::<IpNet>().ok().or_else(|| item.parse::<IpAddr>().ok().map(IpNet::from));
    exclusions(text, |item| Some(network(item)?.trunc()), "addresses, or networks such as 192.0.2.0/24")
}

fn is_permissive(text: &str) -> Result<bool, String> {
    match text.trim() {
        "permissive" => Ok(true),
        "strict" => Ok(false),
        _ => Err(r#""strict" or "permissive""#.into()),
    }
}

impl Reader<'_> {
    pub(super) fn redirect(&mut self, config: &Config, names: usize, kind: SidecarKind) -> Option<Redirect> {
        let (pod, inject) = (self.pod, &config.connect_inject);
        let asked = self.inherited(keys::TRANSPARENT_PROXY, value::boolean);
        let wants_dns = self.inherited(keys::CONSUL_DNS, value::boolean).unwrap_or(config.dns.enable_redirection);
        let is_envoy = kind == SidecarKind::Dataplane;
        let redirect = Redirect {
            inbound_ports: self.annotation(keys::EXCLUDE_INBOUND_PORTS, |text| ports(text, pod)).unwrap_or_default(),
            outbound_ports: self.annotation(keys::EXCLUDE_OUTBOUND_PORTS, |text| ports(text, pod)).unwrap_or_default(),
            outbound_networks: self.annotation(keys::EXCLUDE_OUTBOUND_CIDRS, networks).unwrap_or_default(),
            users: self
                .annotation(keys::EXCLUDE_UIDS, |text| exclusions(text, Span::parse, "user ids, or ranges of them"))
                .unwrap_or_default(),
            dns_domain: (wants_dns && !is_envoy && !inject.cni.enabled).then(|| config.consul.domain.clone()),
            dns_on_loopback: wants_dns && is_envoy && config.dns.of_cluster.is_some() && pod.has_usual_dns(),
            is_permissive: self.inherited(keys::MUTUAL_TLS, is_permissive).unwrap_or(false),
            mesh_destinations_only: self
                .inherited(keys::MESH_DESTINATIONS_ONLY, value::boolean)
                .unwrap_or(inject.transparent_proxy.mesh_destinations_only),
        };
        if pod.is_injected_by_us() {
            self.check_cni_plugin();
            return pod.is_redirected().then_some(redirect);
        }
        if pod.spec.host_network && asked != Some(false) {
            let message =
                "a hostNetwork pod shares the node's network, so a transparent proxy would redirect the node's traffic";
            let fix = format!(
                "keep it out of the mesh, or call explicit upstreams only, with the annotation:\n  {}: \"false\"",
                keys::TRANSPARENT_PROXY
            );
            let finding = Finding::new(Code::HostNetwork, message, fix);
            self.problems.push(finding.at([Place::Pod("/spec/hostNetwork".into())]));
        }
        if names > 1 && asked == Some(true) {
            let text = pod.metadata.annotation(keys::SERVICE).unwrap_or_default();
            let expected = "one name, as several are not compatible with transparent proxy";
            self.problems.push(bad_annotation(keys::SERVICE, text, expected));
        }
        // A multi-port pod cannot be redirected, so the chart's default is not meant for it.
        asked.unwrap_or(inject.transparent_proxy.default_enabled && names < 2).then(|| {
            self.check_users();
            if is_envoy {
                self.check_for_envoy(&redirect);
            }
            redirect
        })
    }

    /// Envoy takes both from Consul's own settings, and would ignore ours.
    fn check_for_envoy(&mut self, redirect: &Redirect) {
        let beyond = [
            (keys::MUTUAL_TLS, redirect.is_permissive, "permissive", "strict"),
            (keys::MESH_DESTINATIONS_ONLY, redirect.mesh_destinations_only, "true", "false"),
        ];
        for (key, _, on, off) in beyond.into_iter().filter(|(_, is_set, ..)| *is_set) {
            let message = format!("{key} is \"{on}\" for this pod, which consul-dataplane would ignore");
            let fix = format!(
                "set that in Consul's ServiceDefaults or Mesh, and give the pod the annotation:\n  {key}: \"{off}\""
            );
            self.problems.push(Finding::new(Code::InvalidAnnotation, message, fix).at([Place::annotation(key)]));
        }
    }

    /// A pod of the first release cannot test its redirection, so there the plugin's mark has to do. The plugin has run
    /// by the time that a pod has its address.
    fn check_cni_plugin(&mut self) {
        let pod = self.pod;
        let tests_itself = pod.spec.init_containers.iter().any(|one| one.name == REDIRECT_CHECK_CONTAINER);
        let is_marked = pod.metadata.annotation(keys::REDIRECT_STATUS) == Some("complete");
        if cni_plugin::is_relied_on(pod) && !tests_itself && !is_marked && pod.address().is_some() {
            self.problems.push(cni_plugin::not_redirected(&pod.spec.node_name));
        }
    }

    /// The rules know our own containers' traffic by these ids.
    fn check_users(&mut self) {
        let spec = &self.pod.spec;
        for (list, containers) in [("containers", &spec.containers), ("initContainers", &spec.init_containers)] {
            for (index, container) in containers.iter().enumerate() {
                let (own, shared) = (&container.security_context, &spec.security_context);
                let taken = match (own.run_as_user.or(shared.run_as_user), own.run_as_group.or(shared.run_as_group)) {
                    _ if container.is_ours() => continue,
                    (Some(user @ (SIDECAR_UID | INIT_UID)), _) => format!("user {user}"),
                    (_, Some(group @ INIT_UID)) => format!("group {group}"),
                    _ => continue,
                };
                let message = format!(
                    "container {} runs as {taken}, as the mesh's own containers do, so its traffic would bypass the proxy",
                    container.name
                );
                let fix = format!("run it under an id other than {SIDECAR_UID} and {INIT_UID}");
                let place = Place::Pod(format!("/spec/{list}/{index}"));
                self.problems.push(Finding::new(Code::InvalidPod, message, fix).at([place]));
            }
        }
    }

    /// Drops a setting whose port is taken. The sidecar must never deliver to an upstream's listener, which would
    /// pass the connection on under this pod's identity.
    pub(super) fn check_ports(&mut self, settings: &mut Settings) {
        let (pod, names, redirects) = (self.pod, settings.names.len().max(1), settings.redirect.is_some());
        let (lifecycle, envoy) = (settings.lifecycle.port, settings.dataplane.as_ref());
        let (has_envoy, merge_port) = (envoy.is_some(), envoy.map(|envoy| envoy.merge_port));
        let redirect = settings.redirect.as_ref();
        let dns_over_tcp = redirect.is_some_and(|redirect| redirect.dns_on_loopback);
        let dns_over_udp = dns_over_tcp || redirect.is_some_and(|redirect| redirect.dns_domain.is_some());
        let is_sidecars = |port: u16| {
            let is_from = |first: u16| port.checked_sub(first).is_some_and(|index| usize::from(index) < names);
            port == lifecycle
                || is_from(PUBLIC_PORT)
                || redirects && (port == OUTBOUND_PORT || is_probe_port(port, pod))
                || has_envoy && [lifecycle, ENVOY_ADMIN_PORT, ENVOY_READY_PORT].into_iter().any(is_from)
                || merge_port == Some(port)
                || dns_over_tcp && port == DNS_PORT
        };
        let theirs =
            pod.spec.containers.iter().chain(&pod.spec.init_containers).filter(|container| !container.is_ours());
        let clashing = theirs.flat_map(|container| &container.ports).filter(|port| match port.protocol {
            Protocol::Tcp => is_sidecars(port.container_port),
            Protocol::Udp => dns_over_udp && port.container_port == DNS_PORT,
            Protocol::Sctp => false,
        });
        for port in clashing.map(|port| port.container_port) {
            let message = format!("a container declares port {port}, on which the sidecar listens");
            let mut fix = String::from("move the app to another port");
            if port == DNS_PORT {
                fix +=
                    &format!(", or do without .consul names, with the annotation:\n  {}: \"false\"", keys::CONSUL_DNS);
            }
            let finding = Finding::new(Code::InvalidPod, message, fix);
            self.problems.push(finding.at([Place::Pod("/spec/containers".into())]));
        }

        let mut app_ports = settings.ports.clone();
        app_ports.extend(settings.scrape.as_ref().and_then(|scrape| Some(scrape.app.as_ref()?.port)));
        let is_taken = |port: u16| port < 1024 || is_sidecars(port) || app_ports.contains(&port);
        if has_envoy && names > 1 && settings.scrape.take().is_some() {
            let expected = "\"false\", as the several Envoys of a multi-port pod cannot share one port for metrics";
            self.problems.push(bad_annotation(keys::METRICS, "true", expected));
        }
        if let Some(scrape) = settings.scrape.take_if(|scrape| is_taken(scrape.own.port)) {
            let expected = "a port from 1024 on that neither the app nor the sidecar uses";
            self.problems.push(bad_annotation(keys::SCRAPE_PORT, &scrape.own.port.to_string(), expected));
        }

        let scrape_port = settings.scrape.as_ref().map(|scrape| scrape.own.port);
        let clash = settings.upstreams.iter().map(|declared| &declared.upstream).find_map(|upstream| {
            let port = upstream.local_bind_port;
            let holder = if is_sidecars(port) || scrape_port == Some(port) {
                "sidecar"
            } else {
                app_ports.iter().any(|&port| upstream.shadows(port)).then_some("app")?
            };
            Some(format!("a local port other than {port}, on which the {holder} listens"))
        });
        if let Some(expected) = clash {
            let text = pod.metadata.annotation(keys::UPSTREAMS).unwrap_or_default();
            self.problems.push(bad_annotation(keys::UPSTREAMS, text, &expected));
            settings.upstreams.clear();
        }
    }
}

impl Settings {
    pub fn needs_net_admin(&self, config: &Config) -> bool {
        self.redirect.is_some() && !config.connect_inject.cni.enabled
    }

    /// The ports on which a meshed caller is to speak plain TCP.
    pub fn open_ports(&self) -> Vec<Span> {
        let excluded = self.redirect.iter().flat_map(|redirect| redirect.inbound_ports.iter().copied());
        self.scrape.iter().map(|scrape| scrape.own.port.into()).chain(excluded).collect()
    }
}

/// Whether the sidecar would answer a probe of one of the pod's containers on `port`.
fn is_probe_port(port: u16, pod: &Pod) -> bool {
    let containers = pod.all_containers().filter(|container| !container.is_ours()).count();
    let containers = containers.min(MAX_CONTAINERS.into());
    KINDS.iter().any(|kind| is_among(port, kind.first_port, containers))
}

/// Whether `port` is one of the `count` ports from `first` on.
fn is_among(port: u16, first: u16, count: usize) -> bool {
    port >= first && usize::from(port - first) < count
}
