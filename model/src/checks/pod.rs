//! Warnings about one pod and the Services that select it.

use super::{layer_seven, parity};
use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    identity::{Candidate, Identity, PodService},
    kubernetes::{
        Meta,
        workload::{Kind, Workload},
    },
    text::quoting::shell_word,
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

/// The warnings for a pod that may start.
pub(crate) fn with_identity(workload: &Workload, candidate: &Candidate<'_>, identity: &Identity) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !workload.kind.runs_to_completion() {
        findings.extend(identity.services.iter().filter_map(|own| no_port(candidate, own)));
    }
    if candidate.settings.dataplane.is_none() {
        findings.extend(layer_seven::on_upstreams(candidate.pod));
        findings.extend(super::keys::for_dataplane_only(&candidate.pod.metadata));
    }
    findings.extend(peer_intention(workload, candidate, identity));
    findings.extend(parity::differences(candidate));
    findings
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
fn peer_intention(workload: &Workload, candidate: &Candidate<'_>, identity: &Identity) -> Option<Finding> {
    let has_peers = workload.kind == Kind::StatefulSet && workload.pods().nth(1).is_some();
    if !has_peers || candidate.settings.redirect.is_none() || !candidate.config.consul.acls.enabled {
        return None;
    }
    let peers = candidate.selecting.iter().find(|service| service.is_headless())?;
    let name = &identity.services.first()?.name;
    let message = format!(
        "these pods call each other through the headless Service {}, which under default deny needs an intention \
         from {name} to itself",
        peers.name()
    );
    let fix = format!("unless it exists:\n  consul intention create -allow {0} {0}", shell_word(name));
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
