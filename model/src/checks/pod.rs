//! Warnings about one pod and the Services that select it.

use super::layer_seven;
use crate::{
    contract::keys,
    finding::{Code, Finding, Place},
    identity::{Candidate, Identity},
    kubernetes::{
        Meta,
        workload::{Kind, Workload},
    },
    text::quoting::shell_word,
};

/// A Job that shares its app's labels becomes an instance of the app, and gets its traffic.
pub(crate) fn caught_job(workload: &Workload, candidate: &Candidate<'_>) -> Vec<Finding> {
    let is_for_this_job = |key: &String| key.ends_with("job-name");
    let mut services = candidate.counting();
    services.retain(|service| workload.kind.runs_to_completion() && !service.spec.selector.keys().any(is_for_this_job));
    let warn = |service: &&crate::kubernetes::Service| {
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
        Finding::new(Code::JobSelected, message, fix).at([Place::object(
            "Service",
            &service.metadata,
            "/spec/selector",
        )])
    };
    services.iter().map(warn).collect()
}

pub(crate) fn with_identity(workload: &Workload, candidate: &Candidate<'_>, identity: &Identity) -> Vec<Finding> {
    let portless = identity.0.iter().filter(|role| role.port == 0 && !workload.kind.runs_to_completion());
    let portless =
        portless.filter_map(|role| candidate.service_of(&role.name, role.service.as_deref())).map(|service| {
            let message = format!(
                "Service {} selects this pod, but the pod has no TCP port, so the mesh cannot deliver to it",
                service.name()
            );
            let fix = format!("declare a containerPort, or set the annotation:\n  {}: \"8080\"", keys::PORT);
            Finding::new(Code::NoPort, message, fix).at([Place::Pod("/spec/containers".into())])
        });
    let pod = candidate.pod;
    let beyond = candidate
        .settings
        .dataplane
        .is_none()
        .then(|| layer_seven::on_upstreams(pod).into_iter().chain(super::keys::for_dataplane_only(&pod.metadata)));
    portless.chain(beyond.into_iter().flatten()).chain(peer_intention(workload, candidate, identity)).collect()
}

/// Under default deny a service may not even call itself, and that is how a StatefulSet's members find each other.
fn peer_intention(workload: &Workload, candidate: &Candidate<'_>, identity: &Identity) -> Option<Finding> {
    let applies = workload.kind == Kind::StatefulSet
        && workload.pods().nth(1).is_some()
        && candidate.settings.redirect.is_some()
        && candidate.config.consul.acls.enabled;
    let peers = candidate.selecting.iter().find(|service| applies && service.is_headless())?;
    let name = &identity.0.first()?.name;
    let message = format!(
        "these pods call each other through the headless Service {}, which under default deny needs an intention \
         from {name} to itself",
        peers.name()
    );
    let fix = format!("unless it exists:\n  consul intention create -allow {0} {0}", shell_word(name));
    Some(Finding::new(Code::PeerIntention, message, fix).at([Place::object(
        "Service",
        &peers.metadata,
        "/spec/clusterIP",
    )]))
}

/// For a pod whose connect-init is to set up the redirection.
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
        "leave the rules to consul-k8s's CNI plugin, with the chart value connectInject.cni.enabled=true,\n\
         or call explicit upstreams only:\n  kubectl label namespace {0} {1}=false --overwrite\n\
         or allow the capability:\n  kubectl label namespace {0} {LEVEL}=privileged --overwrite",
        shell_word(&namespace.name),
        keys::TRANSPARENT_PROXY
    );
    Some(Finding::new(Code::PodSecurity, message, fix).at([Place::object("Namespace", namespace, "/metadata/labels")]))
}
