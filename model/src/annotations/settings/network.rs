//! The annotations about transparent proxy.

use std::net::IpAddr;

use ipnet::IpNet;

use super::{Reader, Settings, bad_annotation};
use crate::{
    annotations::{consul_cni, openshift, own_cni},
    config::{Config, SidecarKind},
    contract::{
        injected_pod::REDIRECT_CHECK_CONTAINER,
        keys,
        redirect::{MAX_EXCLUSIONS, Redirect, Span},
        user_ids::UserIds,
    },
    finding::{Code, Finding, Place},
    kubernetes::{PlacedContainer, Pod},
    text::value,
};

fn exclusions<T>(text: &str, parse: impl Fn(&str) -> Option<T>, expected: &str) -> Result<Vec<T>, String> {
    let mut items = Vec::new();
    for item in value::list(text) {
        match parse(item) {
            Some(item) if items.len() < MAX_EXCLUSIONS => items.push(item),
            _ => return Err(format!("up to {MAX_EXCLUSIONS} {expected}")),
        }
    }
    Ok(items)
}

fn ports(text: &str, pod: &Pod) -> Result<Vec<Span>, String> {
    let port_or_range = |item: &str| {
        let span = match pod.port_named(item) {
            Some(port) => Span::from(port),
            None => Span::parse(item)?,
        };
        if span.low > 0 && span.high <= u16::MAX.into() { Some(span) } else { None }
    };
    exclusions(text, port_or_range, "ports, or ranges such as 8000:8100")
}

fn networks(text: &str) -> Result<Vec<IpNet>, String> {
    let network_or_address = |item: &str| match item.parse::<IpNet>() {
        Ok(network) => Some(network.trunc()),
        Err(_) => item.parse::<IpAddr>().ok().map(IpNet::from),
    };
    exclusions(text, network_or_address, "addresses, or networks such as 192.0.2.0/24")
}

fn users(text: &str) -> Result<Vec<Span>, String> {
    exclusions(text, Span::parse, "user ids, or ranges of them")
}

fn is_permissive(text: &str) -> Result<bool, String> {
    match text.trim() {
        "permissive" => Ok(true),
        "strict" => Ok(false),
        _ => Err(r#""strict" or "permissive""#.into()),
    }
}

fn keeps_caller_address(text: &str) -> Result<bool, String> {
    match text.trim() {
        "keep" => Ok(true),
        "loopback" => Ok(false),
        _ => Err(r#""keep" or "loopback""#.into()),
    }
}

impl Reader<'_> {
    /// The caller's address can be kept only by our own sidecar, and only with rules of our own.
    pub(super) fn caller_address(&mut self, settings: &mut Settings, config: &Config) {
        settings.wants_caller_address = self.inherited(keys::CALLER_ADDRESS, keeps_caller_address).unwrap_or(false);
        if settings.dataplane.is_none()
            && !config.connect_inject.cni.is_consul_k8s()
            && let Some(redirect) = &mut settings.redirect
        {
            redirect.keeps_caller_address = settings.wants_caller_address;
        }
    }

    /// Gives `None` for a pod without transparent proxy.
    pub(super) fn redirect(&mut self, config: &Config, name_count: usize, kind: SidecarKind) -> Option<Redirect> {
        let pod = self.pod;
        let asked = self.inherited(keys::TRANSPARENT_PROXY, value::boolean);
        let redirect = self.redirect_annotations(config, kind);

        // What a pod was injected with stays, whatever its annotations and the chart say by now.
        if pod.is_injected_by_us() {
            self.check_cni_plugin();
            return pod.is_redirected().then_some(redirect);
        }
        if pod.spec.host_network && asked != Some(false) {
            self.findings.push(host_network());
        }
        if name_count > 1 && asked == Some(true) {
            let text = pod.metadata.annotation(keys::SERVICE).unwrap_or_default();
            let expected = "one name, as several are not compatible with transparent proxy";
            self.findings.push(bad_annotation(keys::SERVICE, text, expected));
        }

        // A multi-port pod cannot be redirected, so the chart's default is not meant for it.
        let by_default = config.connect_inject.transparent_proxy.default_enabled && name_count < 2;
        if !asked.unwrap_or(by_default) {
            return None;
        }
        self.check_users(redirect.user_ids);
        if config.connect_inject.cni.uses_multus() {
            self.annotation(keys::MULTUS_NETWORKS, own_cni::with_our_network);
        }
        if kind == SidecarKind::Dataplane {
            self.check_for_envoy(&redirect);
        } else if redirect.is_permissive && !config.connect_inject.allow_permissive_mutual_tls {
            self.findings.push(permissive_is_forbidden());
        }
        Some(redirect)
    }

    fn redirect_annotations(&mut self, config: &Config, kind: SidecarKind) -> Redirect {
        let pod = self.pod;
        let inject = &config.connect_inject;
        let wants_dns = self.inherited(keys::CONSUL_DNS, value::boolean).unwrap_or(config.dns.enable_redirection);
        let has_envoy = kind == SidecarKind::Dataplane;
        // The rules of consul-k8s's CNI plugin bring no query to Moorline's sidecar.
        let sidecar_answers_dns = wants_dns && !has_envoy && !inject.cni.is_consul_k8s();
        let is_permissive = self.inherited(keys::MUTUAL_TLS, is_permissive);
        Redirect {
            inbound_ports: self.annotation(keys::EXCLUDE_INBOUND_PORTS, |text| ports(text, pod)).unwrap_or_default(),
            outbound_ports: self.annotation(keys::EXCLUDE_OUTBOUND_PORTS, |text| ports(text, pod)).unwrap_or_default(),
            outbound_networks: self.annotation(keys::EXCLUDE_OUTBOUND_CIDRS, networks).unwrap_or_default(),
            users: self.annotation(keys::EXCLUDE_UIDS, users).unwrap_or_default(),
            dns_domain: sidecar_answers_dns.then(|| config.consul.domain.clone()),
            dns_on_loopback: wants_dns && has_envoy && config.dns.of_cluster.is_some() && pod.has_usual_dns(),
            is_permissive: is_permissive == Some(true),
            is_strict: is_permissive == Some(false),
            mesh_destinations_only: self
                .inherited(keys::MESH_DESTINATIONS_ONLY, value::boolean)
                .unwrap_or(inject.transparent_proxy.mesh_destinations_only),
            keeps_caller_address: false,
            user_ids: openshift::user_ids(pod, self.namespace),
        }
    }

    /// Envoy takes these two settings from Consul's config entries, and would ignore ours.
    fn check_for_envoy(&mut self, redirect: &Redirect) {
        if redirect.is_permissive {
            self.findings.push(ignored_by_envoy(keys::MUTUAL_TLS, "permissive", "strict"));
        }
        if redirect.mesh_destinations_only {
            self.findings.push(ignored_by_envoy(keys::MESH_DESTINATIONS_ONLY, "true", "false"));
        }
    }

    /// A pod of the first release cannot test its redirection, so there the plugin's mark has to do. The plugin has run
    /// by the time that a pod has its address.
    fn check_cni_plugin(&mut self) {
        let pod = self.pod;
        let tests_itself = pod.has_init_container(REDIRECT_CHECK_CONTAINER);
        let is_marked = pod.metadata.annotation(keys::REDIRECT_STATUS) == Some("complete");
        if consul_cni::is_relied_on(pod) && !tests_itself && !is_marked && pod.address().is_some() {
            self.findings.push(consul_cni::not_redirected(&pod.spec.node_name));
        }
    }

    /// The rules know our own containers' traffic by their ids, so no other container may run under those.
    fn check_users(&mut self, UserIds { sidecar, init, .. }: UserIds) {
        let of_pod = &self.pod.spec.security_context;
        for PlacedContainer { pointer, container } in self.pod.placed_containers() {
            if container.is_ours() {
                continue;
            }
            let user = self.pod.user_of(container);
            let group = container.security_context.run_as_group.or(of_pod.run_as_group);
            let taken = if let Some(user) = user.filter(|user| [sidecar, init].contains(user)) {
                format!("user {user}")
            } else if group == Some(init) {
                format!("group {init}")
            } else {
                continue;
            };
            let message = format!(
                "container {} runs as {taken}, as the mesh's own containers do, so its traffic would bypass the proxy",
                container.name
            );
            let fix = format!("run it under an id other than {sidecar} and {init}");
            self.findings.push(Finding::new(Code::InvalidPod, message, fix).at([Place::Pod(pointer)]));
        }
    }
}

fn host_network() -> Finding {
    let message =
        "a hostNetwork pod shares the node's network, so a transparent proxy would redirect the node's traffic";
    let fix = format!(
        "keep it out of the mesh, or call explicit upstreams only, with the annotation:\n  {}: \"false\"",
        keys::TRANSPARENT_PROXY
    );
    Finding::new(Code::HostNetwork, message, fix).at([Place::Pod("/spec/hostNetwork".into())])
}

fn permissive_is_forbidden() -> Finding {
    let key = keys::MUTUAL_TLS;
    let message = format!("{key} is \"permissive\" for this pod, which the chart's allowPermissiveMutualTLS forbids");
    let fix = format!("bring its callers into the mesh, and give the pod the annotation:\n  {key}: \"strict\"");
    Finding::new(Code::InvalidAnnotation, message, fix).at([Place::annotation(key)])
}

fn ignored_by_envoy(key: &str, value: &str, harmless_value: &str) -> Finding {
    let message = format!("{key} is \"{value}\" for this pod, which consul-dataplane would ignore");
    let fix = format!(
        "set that in Consul's ServiceDefaults or Mesh, and give the pod the annotation:\n  {key}: \"{harmless_value}\""
    );
    Finding::new(Code::InvalidAnnotation, message, fix).at([Place::annotation(key)])
}

impl Settings {
    pub fn needs_net_admin(&self, config: &Config) -> bool {
        self.redirect.is_some() && !config.connect_inject.cni.enabled
    }

    /// Whether the pod or its namespace has asked to let callers without a certificate in.
    pub fn is_permissive(&self) -> bool {
        self.redirect.as_ref().is_some_and(|redirect| redirect.is_permissive)
    }

    /// The ports on which a caller in the mesh is to do without mTLS.
    pub fn open_ports(&self) -> Vec<Span> {
        let mut ports = Vec::new();
        if let Some(scrape) = &self.scrape {
            ports.push(scrape.own.port.into());
        }
        if let Some(redirect) = &self.redirect {
            ports.extend(&redirect.inbound_ports);
        }
        ports
    }
}
