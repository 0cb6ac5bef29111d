//! The verdict on a workload, from all the rules together.

use std::collections::BTreeSet;

use super::{
    accept, keys,
    parity::{other_injectors, outside_callers},
    pod,
};
use crate::{
    annotations::settings::{self, Modes, Settings},
    config::Config,
    contract::{self, scrape::Scrape},
    finding::{Code, Finding, Verdict},
    identity::{Candidate, Identity, MAX_ALIKE_SERVICES, advice},
    injection::{
        decision::{self, Decision, Skip},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{
        Meta, Pod, Service,
        workload::{Kind, Workload},
    },
    registration::catalog_only,
};

/// Of `alike`, which are Services that select the same pods, picks a bounded number that draw the same verdict and the
/// same kinds of warning as all of them.
pub fn decisive_services(mut alike: Vec<&Service>) -> Vec<&Service> {
    alike.sort_by_cached_key(|service| (service.is_ignored(), service.is_headless(), service.name().to_owned()));
    let others = alike.split_off(alike.len().min(MAX_ALIKE_SERVICES));
    let inviting = others.into_iter().filter(|service| outside_callers::are_invited_by(service));
    alike.extend(inviting.take(MAX_ALIKE_SERVICES));
    alike
}

#[derive(Clone, Debug, PartialEq)]
pub struct Assessment {
    pub verdict: Verdict,
    /// The names in Consul.
    pub identity: Vec<String>,
    /// The registered ports, whose calls arrive on the sidecar's public ports. Calls to other ports keep their numbers.
    pub ports: BTreeSet<u16>,
    pub scrape: Option<Scrape>,
    pub has_envoy: bool,
    pub is_redirected: bool,
    pub modes: Modes,
    pub findings: Vec<Finding>,
}

/// A pod that may start.
struct Accepted {
    identity: Identity,
    settings: Settings,
    warnings: Vec<Finding>,
}

/// A pod that is not injected, or may not start.
struct Stopped {
    verdict: Verdict,
    is_redirected: bool,
    findings: Vec<Finding>,
}

/// The workload that a pod belongs to. A fix is made to its template, so it has to suit all of its pods.
#[derive(Clone, Copy)]
struct Whole<'a> {
    workload: &'a Workload,
    /// The Services that select any of its pods, sorted by name.
    services: &'a [&'a Service],
}

/// Judges each pod of `workload`, and the first that may not start decides. `selecting` is called once for every pod,
/// and gives the Services that select it, sorted by name.
pub fn workload<'a>(
    workload: &Workload,
    namespace: Option<&Meta>,
    mut selecting: impl FnMut(&Meta) -> Vec<&'a Service>,
    config: &Config,
) -> Assessment {
    let mut assessment = Assessment {
        verdict: Verdict::Ok,
        identity: Vec::new(),
        ports: BTreeSet::new(),
        scrape: None,
        has_envoy: false,
        is_redirected: false,
        modes: Modes::default(),
        findings: Vec::new(),
    };
    let mut different_pods = Vec::new();
    let mut seen = BTreeSet::new();
    for pod in workload.pods() {
        let selecting = selecting(&pod.metadata);
        // A workload's pods differ only in the Services that select them.
        if seen.insert(selecting.iter().map(|service| service.name()).collect::<Vec<_>>()) {
            different_pods.push((pod, selecting));
        }
    }
    let mut services: Vec<&Service> = different_pods.iter().flat_map(|(_, selecting)| selecting).copied().collect();
    services.sort_by_key(|service| service.name());
    services.dedup_by_key(|service| service.name());

    let whole = Whole { workload, services: &services };
    for (pod, selecting) in &different_pods {
        match judge(whole, pod, namespace, selecting, config) {
            Ok(accepted) => assessment.add_accepted(&workload.template, accepted),
            Err(stopped) => {
                assessment.stop(stopped);
                break;
            }
        }
    }

    assessment.add_non_mesh_features(&workload.template, namespace, config);
    let is_injected = assessment.verdict != Verdict::NotInjected;
    assessment.findings.extend(keys::on_workload(workload, is_injected));

    let object = |kind: &str, _: &str, name: &str| match kind {
        "Service" => services.iter().find(|service| service.name() == name).map(|service| &service.metadata),
        "Namespace" => namespace,
        _ => None,
    };
    assessment.findings.retain(|finding| !accept::is_accepted(finding, Some(workload), object));
    point_out_shared_annotations(&mut assessment.findings);
    assessment
}

/// Where several fixes set one list, the one that is pasted last would undo the others.
fn point_out_shared_annotations(findings: &mut [Finding]) {
    for key in [contract::keys::EXCLUDE_INBOUND_PORTS, contract::keys::ACCEPT] {
        let pasted = format!("  {key}: ");
        let mut setting_it: Vec<&mut Finding> =
            findings.iter_mut().filter(|finding| finding.fix.contains(&pasted)).collect();
        if setting_it.len() > 1 {
            for finding in &mut setting_it {
                finding.fix +=
                    &format!("\nanother fix sets {key} too; if you take both, join their values with a comma");
            }
        }
    }
}

impl Assessment {
    fn add_accepted(&mut self, pod: &Pod, Accepted { identity, settings, mut warnings }: Accepted) {
        self.ports.extend(identity.services.iter().map(|own| own.port).filter(|&port| port != 0));
        self.scrape.clone_from(&settings.scrape);
        self.has_envoy = settings.dataplane.is_some();
        self.is_redirected = settings.redirect.is_some();
        self.modes = Modes::of(pod, &settings);
        for name in identity.names() {
            if !self.identity.contains(&name) {
                self.identity.push(name);
            }
        }
        // Each of a workload's pods draws the same kinds of warning, so those of the first are enough.
        warnings.retain(|warning| self.findings.iter().all(|earlier| earlier.code != warning.code));
        self.findings.extend(warnings);
    }

    fn stop(&mut self, stopped: Stopped) {
        self.verdict = stopped.verdict;
        self.identity.clear();
        self.is_redirected = stopped.is_redirected;
        self.findings = stopped.findings;
    }

    fn add_non_mesh_features(&mut self, template: &Pod, namespace: Option<&Meta>, config: &Config) {
        let non_mesh = NonMeshFeatures::read(template, namespace, config);
        if !non_mesh.findings.is_empty() {
            self.verdict = Verdict::Invalid;
            self.identity.clear();
        }
        non_mesh.add_findings_to(&mut self.findings);
        if let Some(registration) = &non_mesh.catalog_only {
            self.findings.extend(registration.refused_names(template, config));
            self.findings.extend(catalog_only::leftovers(template));
        }
    }
}

fn judge(
    Whole { workload, services }: Whole<'_>,
    pod: &Pod,
    namespace: Option<&Meta>,
    selecting: &[&Service],
    config: &Config,
) -> Result<Accepted, Stopped> {
    let settings = settings_if_injected(pod, namespace, config)?;
    let candidate = Candidate { pod, settings: &settings, selecting, config };
    let with_all_services = Candidate { selecting: services, ..candidate };

    let mut warnings = pod::caught_job(workload, &candidate);
    if settings.needs_net_admin(config) && !pod.is_injected_by_us() {
        warnings.extend(pod::pod_security(namespace));
    }
    let identity = identity_of(&candidate, &mut warnings);
    // A pod that may not start gets its warnings too, so that one round of fixes is enough. One that lacks a Service for
    // one of its names may only have misspelt that name, so its other Services are not called surplus.
    if !identity.as_ref().is_err_and(|error| error.code == Code::NoService) {
        warnings.extend(advice::surplus_services(&candidate));
    }
    warnings.extend(other_injectors::other_mesh(&candidate, namespace));
    warnings.extend(pod::warnings(workload, &with_all_services, identity.as_ref().ok()));

    match identity {
        Ok(identity) => Ok(Accepted { identity, settings, warnings }),
        Err(mut error) => {
            if error.code == Code::MultipleServices && workload.kind != Kind::Pod {
                let of_workload = with_all_services.unignored_services();
                error = advice::multiple_services(&candidate, &candidate.unignored_services(), Some(&of_workload));
            }
            let verdict = Verdict::stopped_by(error.code);
            warnings.insert(0, error);
            Err(Stopped { verdict, is_redirected: settings.redirect.is_some(), findings: warnings })
        }
    }
}

fn settings_if_injected(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Result<Settings, Stopped> {
    let mut findings = Vec::new();
    match decision::decide(pod, namespace, config) {
        Decision::Inject | Decision::Injected => {}
        Decision::Refuse(finding) => findings.push(finding),
        Decision::Skip(reason) => {
            let is_overruled = decision::asks_for_injection(pod) && reason != Skip::Marked;
            let findings = if is_overruled { vec![advice::namespace_excluded(reason)] } else { Vec::new() };
            return Err(Stopped { verdict: Verdict::NotInjected, is_redirected: false, findings });
        }
    }
    let settings::ReadSettings { settings, findings: bad_annotations } = settings::read(pod, namespace, config);
    findings.extend(bad_annotations);
    if findings.is_empty() {
        Ok(settings)
    } else {
        Err(Stopped { verdict: Verdict::Invalid, is_redirected: false, findings })
    }
}

/// A running pod is judged by the identity that it has. What would stop a new pod is only a warning for it.
fn identity_of(candidate: &Candidate<'_>, warnings: &mut Vec<Finding>) -> Result<Identity, Finding> {
    let Some(recorded) = Identity::recorded(candidate.pod) else {
        return candidate.resolve();
    };
    candidate.may_keep(&recorded)?;
    if let Err(finding) = candidate.resolve() {
        warnings.push(advice::successors_will_fail(&recorded, &finding));
    }
    Ok(recorded)
}
