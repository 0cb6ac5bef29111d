//! Finds the ports that two of the app, the sidecar and the upstreams would both listen on.

use super::{Reader, Settings, bad_annotation};
use crate::{
    contract::{
        hook,
        injected_pod::{DNS_PORT, ENVOY_ADMIN_PORT, ENVOY_READY_PORT, OUTBOUND_PORT, PUBLIC_PORT},
        keys,
        probe::{KINDS, MAX_CONTAINERS},
    },
    finding::{Code, Finding, Place},
    kubernetes::{Pod, Protocol},
};

/// The sidecar does not run as root, so it cannot listen on a port below this one.
pub(super) const FIRST_UNPRIVILEGED_PORT: u16 = 1024;

/// The ports on which a pod's sidecar listens, apart from those of its metrics and its upstreams.
struct SidecarPorts {
    tcp: Vec<PortRun>,
    answers_dns: bool,
}

/// Ports in a row, one for each of a pod's services or containers.
struct PortRun {
    first: u16,
    count: usize,
}

impl SidecarPorts {
    fn of(pod: &Pod, settings: &Settings) -> Self {
        let one = |port| PortRun { first: port, count: 1 };
        let for_each_name = |first| PortRun { first, count: settings.names.len().max(1) };

        let mut tcp = vec![one(settings.lifecycle.port), for_each_name(PUBLIC_PORT)];
        if let Some(envoy) = &settings.dataplane {
            tcp.extend([settings.lifecycle.port, ENVOY_ADMIN_PORT, ENVOY_READY_PORT].map(for_each_name));
            tcp.push(one(envoy.merge_port));
        }
        let Some(redirect) = &settings.redirect else { return Self { tcp, answers_dns: false } };

        tcp.push(one(OUTBOUND_PORT));
        let containers = pod.all_containers().filter(|container| !container.is_ours()).count();
        for kind in KINDS {
            tcp.push(PortRun { first: kind.first_port, count: containers.min(MAX_CONTAINERS.into()) });
        }
        let has_hooks = pod.all_containers().any(|container| !container.hook_calls().is_empty());
        if has_hooks && settings.dataplane.is_none() {
            tcp.push(one(hook::PORT));
        }
        // consul-dataplane answers DNS over TCP as well.
        if redirect.dns_on_loopback {
            tcp.push(one(DNS_PORT));
        }
        Self { tcp, answers_dns: redirect.dns_on_loopback || redirect.dns_domain.is_some() }
    }

    fn has_tcp(&self, port: u16) -> bool {
        self.tcp.iter().any(|run| port >= run.first && usize::from(port - run.first) < run.count)
    }

    fn has(&self, protocol: Protocol, port: u16) -> bool {
        match protocol {
            Protocol::Tcp => self.has_tcp(port),
            Protocol::Udp => self.answers_dns && port == DNS_PORT,
            Protocol::Sctp => false,
        }
    }
}

impl Reader<'_> {
    /// Reports each clash, and drops the setting whose port is taken.
    pub(super) fn check_port_clashes(&mut self, settings: &mut Settings) {
        let sidecar_ports = SidecarPorts::of(self.pod, settings);
        let mut app_ports = settings.ports.clone();
        if let Some(scrape) = &settings.scrape
            && let Some(app_metrics) = &scrape.app
        {
            app_ports.push(app_metrics.port);
        }
        self.check_container_ports(&sidecar_ports);
        self.check_registered_ports(settings, &sidecar_ports);
        self.check_scrape_port(settings, &sidecar_ports, &app_ports);
        self.check_upstream_ports(settings, &sidecar_ports, &app_ports);
    }

    fn check_container_ports(&mut self, sidecar_ports: &SidecarPorts) {
        let users_containers = self.pod.all_containers().filter(|container| !container.is_ours());
        for declared in users_containers.flat_map(|container| &container.ports) {
            let port = declared.container_port;
            if !sidecar_ports.has(declared.protocol, port) {
                continue;
            }
            let message = format!("a container declares port {port}, on which the sidecar listens");
            let mut fix = String::from("move the app to another port");
            if port == DNS_PORT {
                fix +=
                    &format!(", or do without .consul names, with the annotation:\n  {}: \"false\"", keys::CONSUL_DNS);
            }
            let finding = Finding::new(Code::InvalidPod, message, fix);
            self.findings.push(finding.at([Place::Pod("/spec/containers".into())]));
        }
    }

    /// The annotation may name a port that no container declares.
    fn check_registered_ports(&mut self, settings: &Settings, sidecar_ports: &SidecarPorts) {
        let Some(&port) = settings.ports.iter().find(|&&port| sidecar_ports.has_tcp(port)) else { return };
        let is_reported = self.pod.ports().any(|declared| declared.container_port == port);
        if !is_reported {
            let text = self.pod.metadata.annotation(keys::PORT).unwrap_or_default();
            let expected = format!("a port other than {port}, on which the sidecar listens");
            self.findings.push(bad_annotation(keys::PORT, text, &expected));
        }
    }

    fn check_scrape_port(&mut self, settings: &mut Settings, sidecar_ports: &SidecarPorts, app_ports: &[u16]) {
        let Some(scrape) = &settings.scrape else { return };
        let port = scrape.own.port;
        if settings.dataplane.is_some() && settings.names.len() > 1 {
            let expected = "\"false\", as the several Envoys of a multi-port pod cannot share one port for metrics";
            self.findings.push(bad_annotation(keys::METRICS, "true", expected));
            settings.scrape = None;
        } else if port < FIRST_UNPRIVILEGED_PORT || sidecar_ports.has_tcp(port) || app_ports.contains(&port) {
            let expected = "a port from 1024 on that neither the app nor the sidecar uses";
            self.findings.push(bad_annotation(keys::SCRAPE_PORT, &port.to_string(), expected));
            settings.scrape = None;
        }
    }

    /// The sidecar must never deliver to an upstream's listener, which would pass the connection on under this pod's
    /// identity.
    fn check_upstream_ports(&mut self, settings: &mut Settings, sidecar_ports: &SidecarPorts, app_ports: &[u16]) {
        let scrape_port = settings.scrape.as_ref().map(|scrape| scrape.own.port);
        for declared in &settings.upstreams {
            let port = declared.upstream.local_bind_port;
            let holder = if sidecar_ports.has_tcp(port) || scrape_port == Some(port) {
                "sidecar"
            } else if app_ports.iter().any(|&app_port| declared.upstream.shadows(app_port)) {
                "app"
            } else {
                continue;
            };
            let text = self.pod.metadata.annotation(keys::UPSTREAMS).unwrap_or_default();
            let expected = format!("a local port other than {port}, on which the {holder} listens");
            self.findings.push(bad_annotation(keys::UPSTREAMS, text, &expected));
            settings.upstreams.clear();
            return;
        }
    }
}
