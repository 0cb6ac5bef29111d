//! Warnings about what a workload does otherwise in the mesh than without it.

pub(super) mod other_injectors;
pub mod outside_callers;
mod port_wait;

use crate::{
    annotations::{prometheus, settings::Sizing},
    contract::{keys, redirect::Redirect},
    finding::{Code, Finding, Place},
    identity::{Candidate, advice},
    injection::shutdown_delay::{self, DEFAULT_GRACE_SECONDS, ShutdownDelay},
    kubernetes::{Container, PlacedContainer},
    text::value,
};

/// A RuntimeClass can have any name, but those of gVisor commonly have its own name or that of its program.
const GVISOR_NAMES: [&str; 2] = ["gvisor", "runsc"];

pub(super) fn differences(candidate: &Candidate<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    findings.extend(caller_address_lost(candidate));
    // Injection has changed what these read, so they can judge only a pod that is yet to get it.
    let is_injected = candidate.pod.is_injected_by_us();
    if !is_injected {
        findings.extend(metrics_replaced(candidate));
        findings.extend(qos_lowered(candidate));
        findings.extend(cannot_resolve_consul(candidate));
        findings.extend(short_grace_period(candidate));
    }

    let Some(redirect) = &candidate.settings.redirect else { return findings };
    findings.extend(outside_callers::findings(candidate));
    findings.extend(port_wait::finding(candidate, redirect));
    findings.extend(other_injectors::vault_before_the_sidecar(candidate, redirect));
    if !is_injected {
        findings.extend(kubelet_refused(candidate, redirect));
        findings.extend(sandbox_runtime(candidate));
        findings.extend(forwarded_traffic(candidate));
    }
    findings
}

fn caller_address_lost(Candidate { settings, .. }: &Candidate<'_>) -> Option<Finding> {
    let is_kept = settings.redirect.as_ref().is_some_and(|redirect| redirect.keeps_caller_address);
    if !settings.wants_caller_address || is_kept {
        return None;
    }
    let (cause, remedy) = if settings.dataplane.is_some() {
        ("with Envoy", format!("set {}: moorline", keys::SIDECAR))
    } else if settings.redirect.is_none() {
        ("without transparent proxy", format!("set {}: \"true\"", keys::TRANSPARENT_PROXY))
    } else {
        (
            "where consul-k8s's CNI plugin writes the rules",
            "install the chart with connectInject.cni.provider=moorline".into(),
        )
    };
    let key = keys::CALLER_ADDRESS;
    let message = format!("{key} is \"keep\", which cannot work {cause}, so the app sees every caller as this pod");
    let fix = format!("{remedy},\nor accept that, with the annotation:\n  {key}: loopback");
    Some(Finding::new(Code::CallerAddressLost, message, fix).at([Place::annotation(key)]))
}

fn metrics_replaced(Candidate { pod, settings, .. }: &Candidate<'_>) -> Option<Finding> {
    let scrape = settings.scrape.as_ref()?;
    let leads_to_the_sidecar = prometheus::location(pod).is_some_and(|stated| stated.port == scrape.own.port);
    if scrape.app.is_some() || !prometheus::asks_to_be_scraped(pod) || leads_to_the_sidecar {
        return None;
    }
    let message =
        "the sidecar's metrics take over this pod's prometheus.io annotations, so the app's own are no longer scraped";
    let fix = format!(
        "have both served together, which with Envoy needs the app's in plain HTTP:\n  {}: \"true\"\n\
         or do without the sidecar's:\n  {}: \"false\"",
        keys::METRICS_MERGING,
        keys::METRICS
    );
    Some(Finding::new(Code::MetricsReplaced, message, fix).at([Place::annotation(keys::prometheus::SCRAPE)]))
}

fn qos_lowered(Candidate { pod, settings, .. }: &Candidate<'_>) -> Option<Finding> {
    if Sizing::of(pod) != Sizing::Guaranteed || settings.sidecar_size.is_guaranteed() {
        return None;
    }
    let message = "this pod's QoS class falls from Guaranteed to Burstable, as its annotations give the sidecar a request \
                   that differs from its limit";
    let fix = "make each sidecar-proxy request equal to its limit, or remove those annotations";
    Some(Finding::new(Code::QosLowered, message, fix).at([Place::Pod("/metadata/annotations".into())]))
}

/// Whoever shortens the grace period has measured it for the app, so the seconds that the delay takes may be missed.
fn short_grace_period(Candidate { pod, settings, .. }: &Candidate<'_>) -> Option<Finding> {
    let grace = shutdown_delay::grace_seconds(pod);
    if grace >= DEFAULT_GRACE_SECONDS || pod.metadata.annotation(keys::SHUTDOWN_DELAY).is_some() {
        return None;
    }
    let delay = ShutdownDelay::of(pod, settings.rollout, !settings.ports.is_empty())?.seconds;
    let message = format!(
        "this pod serves on for {delay} s while its callers move away, so after SIGTERM the app has only {} s of its \
         grace period of {grace} s",
        grace - delay
    );
    let fix = format!(
        "set terminationGracePeriodSeconds: {}, and confirm the delay with the annotation:\n  {key}: \"{delay}\"\n\
         or do without the delay, so that some calls fail whenever a pod stops:\n  {key}: \"0\"",
        grace + delay,
        key = keys::SHUTDOWN_DELAY
    );
    let place = Place::Pod("/spec/terminationGracePeriodSeconds".into());
    Some(Finding::new(Code::ShortGracePeriod, message, fix).at([place]))
}

fn sandbox_runtime(Candidate { pod, config, .. }: &Candidate<'_>) -> Option<Finding> {
    let runtime_class = &pod.details().runtime_class_name;
    let is_gvisor = GVISOR_NAMES.iter().any(|name| runtime_class.contains(name));
    let message = if config.connect_inject.cni.enabled && (is_gvisor || runtime_class.contains("kata")) {
        "this pod's runtime has a network stack of its own, which a CNI plugin's rules do not reach, so it does not start"
    } else if is_gvisor {
        "gVisor has a network stack of its own, which may refuse the rules of transparent proxy, and then this pod does \
         not start"
    } else {
        return None;
    };
    Some(
        Finding::new(Code::SandboxRuntime, message, without_redirection())
            .at([Place::Pod("/spec/runtimeClassName".into())]),
    )
}

/// The rules treat all TCP that enters the pod's network as a call to the pod. That includes what nested containers or a
/// virtual machine send out through it.
fn forwarded_traffic(Candidate { pod, .. }: &Candidate<'_>) -> Option<Finding> {
    let runs_docker = |container: &Container| {
        let details = container.details();
        let mut words = details.command.iter().chain(&details.args);
        let has_dockers_image = details.image.split(['/', ':', '-', '@']).any(|part| part == "dind");
        let names_docker = has_dockers_image || words.any(|word| word.contains("dockerd"));
        names_docker && container.security_context.privileged == Some(true)
    };
    let (senders, remedy) = if pod.all_containers().any(runs_docker) {
        ("the containers that Docker starts in this pod", "run and build those with --network=host,\nor ")
    } else if pod.metadata.label("kubevirt.io") == Some("virt-launcher") {
        ("the programs in this pod's virtual machine", "")
    } else {
        return None;
    };
    let message = format!("{senders} cannot connect to anything, as the sidecar takes what they send for a caller's");
    let fix = format!("{remedy}{}", without_redirection());
    Some(Finding::new(Code::ForwardedTraffic, message, fix).at([Place::Pod("/spec/containers".into())]))
}

fn without_redirection() -> String {
    format!(
        "list the pod's upstreams in {}, and have the app listen only on 127.0.0.1,\n\
         as its ports are otherwise open with no mTLS and no intentions; then set:\n  {}: \"false\"",
        keys::UPSTREAMS,
        keys::TRANSPARENT_PROXY
    )
}

/// Our containers share the pod's DNS settings, and Consul's address is most often the name of a Service.
fn cannot_resolve_consul(Candidate { pod, config, .. }: &Candidate<'_>) -> Option<Finding> {
    let url = value::list(&config.consul.address).next()?;
    let host = url.rsplit("://").next()?.split([':', '/']).next()?;
    let needs_the_search_list = host.ends_with(".svc");
    if !needs_the_search_list && !host.contains(".svc.") {
        return None;
    }

    let searches = &pod.details().dns_config.searches;
    let has_cluster_domain = searches.iter().any(|search| search == "cluster.local" || search.starts_with("svc."));
    let fix = match pod.spec.dns_policy.as_str() {
        "Default" => "remove dnsPolicy: Default",
        "" | "ClusterFirst" if pod.spec.host_network => "set dnsPolicy: ClusterFirstWithHostNet",
        "None" if needs_the_search_list && !has_cluster_domain => "add the cluster's domain to dnsConfig.searches",
        _ => return None,
    };
    let message =
        format!("with this pod's DNS settings connect-init cannot resolve {host}, so the pod would not start");
    let fix = format!("{fix},\nor give the chart a consul.address that the pod can resolve");
    Some(Finding::new(Code::DnsPolicy, message, fix).at([Place::Pod("/spec/dnsPolicy".into())]))
}

/// Finds the first probe or hook that does not move to the sidecar, and so meets its demand for a certificate.
fn kubelet_refused(candidate: &Candidate<'_>, redirect: &Redirect) -> Option<Finding> {
    let Candidate { pod, settings, .. } = candidate;
    if redirect.is_permissive {
        return None;
    }
    let has_envoy = settings.dataplane.is_some();
    for PlacedContainer { pointer, container } in pod.placed_containers() {
        let mut unmoved = container.probe_calls();
        unmoved.retain(|probe| !settings.rewrites_probes || (has_envoy && !probe.is_http));
        if has_envoy {
            unmoved.extend(container.hook_calls());
        }
        let Some(call) = unmoved.iter().find(|call| !redirect.excludes_inbound(call.port)) else { continue };

        let message = format!(
            "the {} of container {} reaches the sidecar and not the app, as the kubelet has no certificate",
            call.field.replace('/', "."),
            container.name
        );
        let remedy = if has_envoy {
            format!("set {}: moorline", keys::SIDECAR)
        } else {
            format!("set {}: \"true\"", keys::OVERWRITE_PROBES)
        };
        let mut fix = format!("use exec, or {remedy}");
        let ports = [call.port].into();
        if let Some(exclusion) = redirect.exclusion_of(&ports) {
            let opened = advice::opened_ports(candidate, &ports);
            fix += &format!(",\nor open {opened} to every caller, with no mTLS and no intentions:\n  {exclusion}");
        }
        return Some(
            Finding::new(Code::KubeletRefused, message, fix).at([Place::Pod(format!("{pointer}/{}", call.field))]),
        );
    }
    None
}
