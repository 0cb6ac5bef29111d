//! The verdict on a workload, from all the rules together.

use std::collections::BTreeSet;

use super::{keys, pod};
use crate::{
    annotations::settings::{self, Settings},
    config::Config,
    finding::{Finding, Verdict},
    identity::{Candidate, Identity, advice},
    injection::{
        decision::{self, Decision, Skip},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{Meta, Pod, Service, workload::Workload},
    registration::catalog_only,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    pub verdict: Verdict,
    /// The selecting Services that are not ignored.
    pub services: BTreeSet<String>,
    /// The names in Consul.
    pub identity: Vec<String>,
    pub has_envoy: bool,
    pub is_redirected: bool,
    pub findings: Vec<Finding>,
}

/// Judges each pod of `workload`. The first that may not start decides. `selecting` gives Services sorted by name.
pub fn workload<'a>(
    workload: &Workload,
    namespace: Option<&Meta>,
    selecting: impl Fn(&Meta) -> Vec<&'a Service>,
    config: &Config,
) -> Assessment {
    let mut all = Assessment {
        verdict: Verdict::Ok,
        services: BTreeSet::new(),
        identity: Vec::new(),
        has_envoy: false,
        is_redirected: false,
        findings: Vec::new(),
    };
    for pod in workload.pods() {
        let selecting = selecting(&pod.metadata);
        all.services
            .extend(selecting.iter().filter(|service| !service.is_ignored()).map(|service| service.name().into()));
        if all.verdict != Verdict::Ok {
            continue;
        }
        match judge(workload, &pod, namespace, &selecting, config) {
            Ok((identity, settings, warnings)) => {
                (all.has_envoy, all.is_redirected) = (settings.dataplane.is_some(), settings.redirect.is_some());
                let names: Vec<String> =
                    identity.names().into_iter().filter(|name| !all.identity.contains(name)).collect();
                let is_new = |new: &Finding| all.findings.iter().all(|old| old.code != new.code);
                let warnings: Vec<Finding> = warnings.into_iter().filter(is_new).collect();
                all.identity.extend(names);
                all.findings.extend(warnings);
            }
            Err((verdict, findings)) => (all.verdict, all.identity, all.findings) = (verdict, Vec::new(), findings),
        }
    }
    let (pod, non_mesh) = (&workload.template, NonMeshFeatures::read(&workload.template, namespace, config));
    if !non_mesh.problems.is_empty() {
        (all.verdict, all.identity) = (Verdict::Invalid, Vec::new());
    }
    non_mesh.add_problems_to(&mut all.findings);
    if let Some((catalog_only, _)) = &non_mesh.catalog_only {
        all.findings
            .extend(catalog_only.names(pod, config).filter_map(Result::err).chain(catalog_only::leftovers(pod)));
    }
    all.findings.extend(keys::on_workload(workload, all.verdict != Verdict::NotInjected));
    all
}

type Judgement = Result<(Identity, Settings, Vec<Finding>), (Verdict, Vec<Finding>)>;

fn judge(
    workload: &Workload,
    pod: &Pod,
    namespace: Option<&Meta>,
    selecting: &[&Service],
    config: &Config,
) -> Judgement {
    let mut problems = match decision::decide(pod, namespace, config) {
        Decision::Inject | Decision::Injected => Vec::new(),
        Decision::Refuse(finding) => vec![finding],
        Decision::Skip(skip) => {
            let is_overruled = decision::asks_for_injection(pod) && skip != Skip::Marked;
            return Err((
                Verdict::NotInjected,
                is_overruled.then(|| advice::namespace_excluded(skip)).into_iter().collect(),
            ));
        }
    };
    let (settings, unreadable) = settings::read(pod, namespace, config);
    problems.extend(unreadable);
    if !problems.is_empty() {
        return Err((Verdict::Invalid, problems));
    }
    let candidate = Candidate { pod, settings: &settings, selecting, config };
    let mut warnings = pod::caught_job(workload, &candidate);
    if settings.needs_net_admin(config) && !pod.is_injected_by_us() {
        warnings.extend(pod::pod_security(namespace));
    }
    let outcome = match (Identity::recorded(pod), candidate.resolve()) {
        (Some(kept), _) if let Err(ignored) = candidate.may_keep(&kept) => Err(ignored),
        (Some(kept), Err(cause)) => {
            warnings.push(advice::successors_will_fail(&kept, &cause));
            Ok(kept)
        }
        (kept, resolved) => resolved.map(|identity| kept.unwrap_or(identity)),
    };
    match outcome {
        Ok(identity) => {
            warnings.extend(advice::surplus_services(&candidate, &identity));
            warnings.extend(pod::with_identity(workload, &candidate, &identity));
            Ok((identity, settings, warnings))
        }
        Err(finding) => Err((Verdict::stopped_by(finding.code), [finding].into_iter().chain(warnings).collect())),
    }
}
