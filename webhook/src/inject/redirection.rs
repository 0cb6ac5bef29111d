//! What transparent proxy changes in a pod: its probes and hooks, its DNS settings, and the annotations that describe its
//! rules.

use base64::{Engine, engine::general_purpose::URL_SAFE_NO_PAD};
use moorline_model::{
    annotations::{own_cni, settings::Settings},
    config::Config,
    consul::expose::Expose,
    contract::{
        hook::{self, Hooks},
        injected_pod, keys,
        probe::Probe,
        redirect::{Redirect, Span},
    },
    injection::{hooks, probes},
    kubernetes::Pod,
};
use serde_json::{Value, json};

use crate::patch::PatchBuilder;

/// The kubelet's calls that go to the sidecar in place of the app.
#[derive(Default)]
pub(super) struct Moved {
    pub probes: Vec<Probe>,
    pub hooks: Option<Hooks>,
}

/// This also adds the sidecar's own ports to the excluded inbound ports of `settings`.
pub(super) fn add(
    patch: &mut PatchBuilder<'_>,
    raw: &Value,
    pod: &Pod,
    settings: &mut Settings,
    config: &Config,
) -> Moved {
    let open_ports: Vec<String> = settings.open_ports().iter().map(Span::to_string).collect();
    if open_ports.is_empty() {
        clear_annotation(patch, pod, keys::OPEN_PORTS);
    } else {
        patch.annotate(keys::OPEN_PORTS, open_ports.join(","));
    }
    let Some(mut redirect) = settings.redirect.take() else {
        clear_annotation(patch, pod, keys::REDIRECT_STATUS);
        clear_annotation(patch, pod, keys::CNI_RULES);
        return Moved::default();
    };

    let moved = Moved {
        probes: move_probes(patch, raw, pod, settings),
        // Envoy cannot tell the kubelet from any other caller.
        hooks: if settings.dataplane.is_none() { move_hooks(patch, raw, pod, &redirect) } else { None },
    };
    if redirect.dns_on_loopback
        && let Some(cluster_dns) = &config.dns.of_cluster
    {
        patch.set("/spec", "dnsPolicy", "None");
        patch.set("/spec", "dnsConfig", cluster_dns.behind_dataplane(&pod.metadata.namespace));
    }
    let mut excluded = ports_without_mtls(settings, &moved);
    excluded.append(&mut redirect.inbound_ports);
    redirect.inbound_ports = excluded;
    describe_rules(patch, pod, &redirect, config);

    settings.redirect = Some(redirect);
    moved
}

/// Callers and the CNI plugin trust these annotations, so none may stay as the pod's author wrote it.
fn clear_annotation(patch: &mut PatchBuilder<'_>, pod: &Pod, key: &str) {
    if pod.metadata.annotation(key).is_some() {
        patch.annotate(key, "");
    }
}

fn move_probes(patch: &mut PatchBuilder<'_>, raw: &Value, pod: &Pod, settings: &Settings) -> Vec<Probe> {
    let has_envoy = settings.dataplane.is_some();
    let mut moved = Vec::new();
    if settings.rewrites_probes {
        for rewrite in probes::rewrites(pod, raw, has_envoy) {
            patch.set(&rewrite.container, rewrite.field, rewrite.replacement);
            moved.push(rewrite.probe);
        }
    }
    if has_envoy {
        patch.annotate(keys::EXPOSED_PATHS, json!(Expose::of_probes(&moved)).to_string());
    }
    moved
}

fn move_hooks(patch: &mut PatchBuilder<'_>, raw: &Value, pod: &Pod, redirect: &Redirect) -> Option<Hooks> {
    let rewrites = hooks::rewrites(pod, raw, redirect);
    if rewrites.is_empty() {
        return None;
    }
    let mut moved = Hooks { token: random_token(), hooks: Vec::new() };
    for (index, rewrite) in rewrites.into_iter().enumerate() {
        patch.set(&rewrite.pointer, "httpGet", hooks::replacement(index, &moved.token));
        moved.hooks.push(rewrite.hook);
    }
    Some(moved)
}

fn random_token() -> String {
    let mut bytes = [0; 18];
    getrandom::fill(&mut bytes).expect("the system has random numbers, as TLS needs them too");
    URL_SAFE_NO_PAD.encode(bytes)
}

/// The sidecar's ports for Prometheus and the kubelet, neither of which has a certificate.
fn ports_without_mtls(settings: &Settings, moved: &Moved) -> Vec<Span> {
    let mut ports = Vec::new();
    if let Some(scrape) = &settings.scrape {
        ports.push(scrape.own.port.into());
    }
    if settings.dataplane.as_ref().is_some_and(|envoy| envoy.uses_health_check) {
        ports.push(injected_pod::ENVOY_READY_PORT.into());
    }
    if moved.hooks.is_some() {
        ports.push(hook::PORT.into());
    }
    for probe in &moved.probes {
        ports.push(probe.listener.into());
    }
    ports
}

fn describe_rules(patch: &mut PatchBuilder<'_>, pod: &Pod, redirect: &Redirect, config: &Config) {
    patch.annotate(keys::REDIRECT_STATUS, "enabled");
    let cni = &config.connect_inject.cni;
    if cni.is_consul_k8s() {
        patch.annotate(keys::REDIRECT_CONFIG, redirect.for_cni_plugin().to_string());
        patch.annotate(keys::DUAL_STACK, cni.dual_stack.to_string());
    } else {
        clear_annotation(patch, pod, keys::REDIRECT_CONFIG);
    }
    if cni.is_moorline() {
        patch.annotate(keys::CNI_RULES, json!(redirect).to_string());
    } else {
        clear_annotation(patch, pod, keys::CNI_RULES);
    }
    let networks = pod.metadata.annotation(keys::MULTUS_NETWORKS).unwrap_or_default();
    if cni.uses_multus()
        && let Ok(with_ours) = own_cni::with_our_network(networks)
    {
        patch.annotate(keys::MULTUS_NETWORKS, with_ours);
    }
}
