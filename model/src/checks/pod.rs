//! Warnings about one pod and the Services that select it.

use std::collections::BTreeSet;

use super::{audit, layer_seven, parity};
use crate::{
    annotations::settings::default_port_annotation,
    contract::{
        injected_pod::{METRICS_PORT_NAME, PUBLIC_PORT},
        keys,
    },
    finding::{Code, Finding, Place},
    identity::{Candidate, Identity, PodService, advice},
    kubernetes::{
        Meta, PortRef, Protocol,
        workload::{Kind, Workload},
    },
    text::quoting::{quoted, shell_word},
};

/// A Job that shares its app's labels becomes an instance of the app, and gets its traffic.
pub(crate) fn caught_job(workload: &Workload, candidate: &Candidate<'_>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !workload.kind.runs_to_completion() {
        return findings;
    }
    for service in candidate.unignored_services() {
        let is_meant_for_the_job = service.spec.selector.keys().any(|key| key.ends_with("job-name"));
        if is_meant_for_the_job {
            continue;
        }
        let message = format!(
            "Service {} selects the pods of this {}, so they get its traffic",
            service.name(),
            workload.kind.name()
        );
        let fix = format!(
            "give the Job labels that the Service does not match, and a name of its own:\n  {}: {}",
            keys::SERVICE,
            workload.name()
        );
        let place = Place::object("Service", &service.metadata, "/spec/selector");
        findings.push(Finding::new(Code::JobSelected, message, fix).at([place]));
    }
    findings
}

/// `identity` is `None` for a pod that may not start.
pub(crate) fn warnings(workload: &Workload, candidate: &Candidate<'_>, identity: Option<&Identity>) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(identity) = identity
        && !workload.kind.runs_to_completion()
    {
        findings.extend(identity.services.iter().filter_map(|own| no_port(candidate, own)));
    }
    if candidate.settings.dataplane.is_none() {
        findings.extend(layer_seven::on_upstreams(candidate.pod));
        findings.extend(super::keys::for_dataplane_only(&candidate.pod.metadata));
    }
    findings.extend(peer_intention(workload, candidate, identity));
    findings.extend(audit::on_pod(candidate));
    findings.extend(parity::differences(candidate));
    findings.extend(missing_target_ports(candidate));
    findings.extend(other_port_registered(candidate, identity));
    findings
}

fn missing_target_ports(Candidate { pod, settings, selecting, .. }: &Candidate<'_>) -> Vec<Finding> {
    let named_ports = pod.named_ports();
    let apps_ports =
        || pod.all_containers().filter(|container| !container.is_ours()).flat_map(|container| &container.ports);
    let mut declared: BTreeSet<u16> = settings.ports.iter().copied().collect();
    // Declaring ports is optional, so a pod that declares none may listen on any.
    let may_listen_on_any = declared.is_empty() && apps_ports().next().is_none();
    declared.extend(apps_ports().filter(|port| port.protocol == Protocol::Tcp).map(|port| port.container_port));
    let sidecars_own = [Some(PUBLIC_PORT), settings.scrape.as_ref().map(|scrape| scrape.own.port)];
    let mut findings = Vec::new();
    for service in *selecting {
        for (index, port) in service.spec.ports.iter().enumerate().filter(|(_, port)| port.protocol == Protocol::Tcp) {
            let correct_it = format!(
                "correct the targetPort of the Service's port {}\nor, if that port is for other pods of the Service, accept this:\n  {}: {}",
                port.port,
                keys::ACCEPT,
                Code::TargetPortMissing.as_str()
            );
            let (lack, fix) = match (port.target(&named_ports), &port.target_port) {
                (Some(number), _) if may_listen_on_any || declared.contains(&number) => continue,
                (Some(number), _) if sidecars_own.contains(&Some(number)) => continue,
                (None, Some(PortRef::Name(name))) if name == METRICS_PORT_NAME && settings.scrape.is_some() => continue,
                (Some(number), _) => (
                    format!("TCP port {number}, which no container of this pod declares"),
                    format!("if the app listens there, add to its container's ports:\n  - containerPort: {number}"),
                ),
                (None, Some(PortRef::Name(name))) => (
                    format!("the port named {}, which no container of this pod has", quoted(name)),
                    format!(
                        "if that port is meant for this pod, give the container's port that name:\n  name: {}",
                        quoted(name)
                    ),
                ),
                (None, _) => continue,
            };
            let message = format!("Service {} leads its port {} to {lack}", service.name(), port.port);
            let place = Place::object("Service", &service.metadata, &format!("/spec/ports/{index}"));
            findings
                .push(Finding::new(Code::TargetPortMissing, message, format!("{fix}\nor {correct_it}")).at([place]));
            if findings.len() == advice::MAX_LISTED {
                return findings;
            }
        }
    }
    findings
}

/// Traffic rules and permissions apply only on the registered port, which by default is just the first that is declared.
fn other_port_registered(candidate: &Candidate<'_>, identity: Option<&Identity>) -> Option<Finding> {
    let Candidate { pod, settings, .. } = *candidate;
    // The webhook writes the default into the annotation, so only another value is the user's own choice.
    let is_chosen =
        pod.metadata.annotation(keys::PORT).is_some_and(|port| Some(port) != default_port_annotation(pod).as_deref());
    if is_chosen || !settings.names.is_empty() {
        return None;
    }
    let name = service_name(candidate, identity);
    let service = candidate.unignored_services().into_iter().find(|service| service.name() == name)?;
    let registered = *settings.ports.first()?;
    let targets: Vec<u16> = service.targets(&pod.named_ports()).collect();
    // A target that is not declared is more likely the Service's mistake, and has its own warning.
    let target = targets.iter().find(|target| pod.ports().any(|port| port.container_port == **target))?;
    if targets.contains(&registered) {
        return None;
    }
    let message = format!(
        "port {registered} is registered in Consul, but Service {name} leads to port {target}, where no traffic rules apply"
    );
    let fix = format!("register that port, with the annotation:\n  {}: \"{target}\"", keys::PORT);
    Some(Finding::new(Code::OtherPortRegistered, message, fix).at([Place::object(
        "Service",
        &service.metadata,
        "/spec/ports",
    )]))
}

fn no_port(candidate: &Candidate<'_>, own: &PodService) -> Option<Finding> {
    if own.port != 0 {
        return None;
    }
    let service = candidate.service_of(&own.name, own.service.as_deref())?;
    let message = format!(
        "Service {} selects this pod, but the pod has no TCP port, so the mesh cannot deliver to it",
        service.name()
    );
    let fix = format!("declare a containerPort, or set the annotation:\n  {}: \"8080\"", keys::PORT);
    Some(Finding::new(Code::NoPort, message, fix).at([Place::Pod("/spec/containers".into())]))
}

/// Under default deny a service may not even call itself, and that is how a StatefulSet's members find each other.
fn peer_intention(workload: &Workload, candidate: &Candidate<'_>, identity: Option<&Identity>) -> Option<Finding> {
    let has_peers = workload.kind == Kind::StatefulSet && workload.pods().nth(1).is_some();
    if !has_peers || candidate.settings.redirect.is_none() || !candidate.config.consul.acls.enabled {
        return None;
    }
    let peers = candidate.selecting.iter().find(|service| service.is_headless())?;
    let name = service_name(candidate, identity);
    let message = format!(
        "these pods call each other through the headless Service {}, which under default deny needs an intention \
         from {name} to itself",
        peers.name()
    );
    let caveat = if identity.is_none() { ", and with the pods' name if you choose another" } else { "" };
    let fix = format!(
        "unless it exists{caveat}:\n  consul intention create -allow {0} {0}\nthen accept this warning, with the annotation:\n  {1}: {2}",
        shell_word(name),
        keys::ACCEPT,
        Code::PeerIntention.as_str()
    );
    let place = Place::object("Service", &peers.metadata, "/spec/clusterIP");
    Some(Finding::new(Code::PeerIntention, message, fix).at([place]))
}

/// Warns where Pod Security would refuse a pod whose connect-init is to set up the redirection.
pub fn pod_security(namespace: Option<&Meta>) -> Option<Finding> {
    const LEVEL: &str = "pod-security.kubernetes.io/enforce";
    let namespace = namespace?;
    let level = namespace.label(LEVEL).filter(|level| matches!(*level, "baseline" | "restricted"))?;
    let message = format!(
        "namespace {} enforces Pod Security {level}, which forbids the NET_ADMIN that transparent proxy needs, so its \
         injected pods are refused",
        namespace.name
    );
    let fix = format!(
        "leave the rules to a CNI plugin, with the chart values connectInject.cni.enabled=true and \
         connectInject.cni.provider=moorline,\n\
         or call explicit upstreams only:\n  kubectl label namespace {0} {1}=false --overwrite\n\
         or allow the capability:\n  kubectl label namespace {0} {LEVEL}=privileged --overwrite",
        shell_word(&namespace.name),
        keys::TRANSPARENT_PROXY
    );
    Some(Finding::new(Code::PodSecurity, message, fix).at([Place::object("Namespace", namespace, "/metadata/labels")]))
}

/// A pod that has no name in Consul yet is judged by the one that the fix would give it.
fn service_name<'a>(candidate: &'a Candidate<'_>, identity: Option<&'a Identity>) -> &'a str {
    match identity.and_then(|identity| identity.services.first()) {
        Some(own) => &own.name,
        None => advice::name_after_the_fix(candidate),
    }
}
