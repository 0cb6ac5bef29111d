//! Warnings about one pod and the Services that select it.

use crate::{
    finding::{Code, Finding, Place},
    identity::{Candidate, Identity},
    keys,
    value::quoted,
    workload::Workload,
};

/// A Job that shares its app's labels becomes an instance of the app, and gets its traffic.
pub(crate) fn caught_job(workload: &Workload, candidate: &Candidate<'_>) -> Vec<Finding> {
    let is_for_this_job = |key: &String| key.ends_with("job-name");
    let mut services = candidate.counting();
    services.retain(|service| workload.kind.runs_to_completion() && !service.spec.selector.keys().any(is_for_this_job));
    let warn = |service: &&crate::k8s::Service| {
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
    let upstreams = candidate.settings.upstreams.iter().filter_map(|declared| {
        let upstream = &declared.upstream;
        let message = format!(
            "the upstream {} needs {}, which the layer-4 sidecar lacks, so its connections are refused",
            quoted(&upstream.destination_name),
            upstream.beyond_layer_four()?
        );
        let finding = Finding::new(
            Code::NeedsDataplane,
            message,
            "call it directly, or leave this workload with consul-k8s and Envoy",
        );
        Some(finding.at([Place::annotation(keys::UPSTREAMS)]))
    });
    portless.chain(upstreams).collect()
}
