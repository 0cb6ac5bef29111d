//! What transparent proxy changes in a pod: its probes, its DNS settings, and the annotations that describe its rules.

use moorline_model::{
    annotations::settings::Settings,
    config::Config,
    consul::expose::Expose,
    contract::{
        injected_pod, keys,
        probe::Probe,
        redirect::{Redirect, Span},
    },
    injection::probes,
    kubernetes::Pod,
};
use serde_json::{Value, json};

use crate::patch::PatchBuilder;

/// Gives the probes that have moved. It also adds the sidecar's own ports to the excluded inbound ports of `settings`.
pub(super) fn add(
    patch: &mut PatchBuilder<'_>,
    raw: &Value,
    pod: &Pod,
    settings: &mut Settings,
    config: &Config,
) -> Vec<Probe> {
    let open_ports: Vec<String> = settings.open_ports().iter().map(Span::to_string).collect();
    if open_ports.is_empty() {
        clear_annotation(patch, pod, keys::OPEN_PORTS);
    } else {
        patch.annotate(keys::OPEN_PORTS, open_ports.join(","));
    }
    let Some(mut redirect) = settings.redirect.take() else {
        clear_annotation(patch, pod, keys::REDIRECT_STATUS);
        return Vec::new();
    };

    let probes = move_probes(patch, raw, pod, settings);
    if redirect.dns_on_loopback
        && let Some(cluster_dns) = &config.dns.of_cluster
    {
        patch.set("/spec", "dnsPolicy", "None");
        patch.set("/spec", "dnsConfig", cluster_dns.behind_dataplane(&pod.metadata.namespace));
    }
    let mut excluded = ports_without_mtls(settings, &probes);
    excluded.append(&mut redirect.inbound_ports);
    redirect.inbound_ports = excluded;
    describe_rules(patch, pod, &redirect, config);

    settings.redirect = Some(redirect);
    probes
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

/// The sidecar's ports for Prometheus and the kubelet, neither of which has a certificate.
fn ports_without_mtls(settings: &Settings, probes: &[Probe]) -> Vec<Span> {
    let mut ports = Vec::new();
    if let Some(scrape) = &settings.scrape {
        ports.push(scrape.own.port.into());
    }
    if settings.dataplane.as_ref().is_some_and(|envoy| envoy.uses_health_check) {
        ports.push(injected_pod::ENVOY_READY_PORT.into());
    }
    for probe in probes {
        ports.push(probe.listener.into());
    }
    ports
}

fn describe_rules(patch: &mut PatchBuilder<'_>, pod: &Pod, redirect: &Redirect, config: &Config) {
    patch.annotate(keys::REDIRECT_STATUS, "enabled");
    let cni = &config.connect_inject.cni;
    if cni.enabled {
        patch.annotate(keys::REDIRECT_CONFIG, redirect.for_cni_plugin().to_string());
        patch.annotate(keys::DUAL_STACK, cni.dual_stack.to_string());
    } else {
        clear_annotation(patch, pod, keys::REDIRECT_CONFIG);
    }
}
