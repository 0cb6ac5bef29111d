//! The verdict on a workload, from all the rules together.

use std::collections::BTreeSet;

use super::{
    keys,
    parity::{other_injectors, outside_callers},
    pod,
};
use crate::{
    annotations::settings::{self, Modes, Settings},
    config::Config,
    contract::scrape::Scrape,
    finding::{Finding, Verdict},
    identity::{Candidate, Identity, MAX_ALIKE_SERVICES, advice},
    injection::{
        decision::{self, Decision, Skip},
        non_mesh::NonMeshFeatures,
    },
    kubernetes::{Meta, Pod, Service, workload::Workload},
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
    /// The app's ports that meshed callers reach through the sidecar.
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
    ports: BTreeSet<u16>,
    settings: Settings,
    warnings: Vec<Finding>,
}

/// A pod that is not injected, or may not start.
struct Stopped {
    verdict: Verdict,
    findings: Vec<Finding>,
}

/// Judges each pod of `workload`, and the first that may not start decides. `selecting` gives the Services that select
/// a pod, sorted by name.
pub fn workload<'a>(
    workload: &Workload,
    namespace: Option<&Meta>,
    selecting: impl Fn(&Meta) -> Vec<&'a Service>,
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
    let mut judged = BTreeSet::new();
    for pod in workload.pods() {
        let selecting = selecting(&pod.metadata);
        // A workload's pods differ only in the Services that select them.
        let names: Vec<&str> = selecting.iter().map(|service| service.name()).collect();
        if !judged.insert(names) {
            continue;
        }
        if assessment.verdict == Verdict::Ok {
            match judge(workload, &pod, namespace, &selecting, config) {
                Ok(accepted) => assessment.add_accepted(&workload.template, accepted),
                Err(stopped) => assessment.stop(stopped),
            }
        }
    }

    assessment.add_non_mesh_features(&workload.template, namespace, config);
    let is_injected = assessment.verdict != Verdict::NotInjected;
    assessment.findings.extend(keys::on_workload(workload, is_injected));
    assessment
}

impl Assessment {
    fn add_accepted(&mut self, pod: &Pod, Accepted { identity, ports, settings, mut warnings }: Accepted) {
        self.ports.extend(ports);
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
    workload: &Workload,
    pod: &Pod,
    namespace: Option<&Meta>,
    selecting: &[&Service],
    config: &Config,
) -> Result<Accepted, Stopped> {
    let settings = settings_if_injected(pod, namespace, config)?;
    let candidate = Candidate { pod, settings: &settings, selecting, config };

    let mut warnings = pod::caught_job(workload, &candidate);
    if settings.needs_net_admin(config) && !pod.is_injected_by_us() {
        warnings.extend(pod::pod_security(namespace));
    }
    match identity_of(&candidate, &mut warnings) {
        Ok(identity) => {
            warnings.extend(advice::surplus_services(&candidate, &identity));
            warnings.extend(other_injectors::other_mesh(&candidate, namespace));
            warnings.extend(pod::with_identity(workload, &candidate, &identity));
            let ports = called_ports(&candidate, &identity);
            Ok(Accepted { identity, ports, settings, warnings })
        }
        Err(error) => {
            let verdict = Verdict::stopped_by(error.code);
            let mut findings = vec![error];
            findings.extend(warnings);
            Err(Stopped { verdict, findings })
        }
    }
}

/// The registered ports, and under transparent proxy also the others to which the pod's Services lead.
fn called_ports(Candidate { pod, settings, selecting, .. }: &Candidate<'_>, identity: &Identity) -> BTreeSet<u16> {
    let mut ports: BTreeSet<u16> = identity.services.iter().map(|own| own.port).filter(|&port| port != 0).collect();
    if let Some(redirect) = &settings.redirect {
        let named_ports = pod.named_ports();
        let targets = selecting.iter().flat_map(|service| service.targets(&named_ports));
        ports.extend(targets.filter(|&port| !redirect.excludes_inbound(port)));
    }
    ports
}

fn settings_if_injected(pod: &Pod, namespace: Option<&Meta>, config: &Config) -> Result<Settings, Stopped> {
    let mut findings = Vec::new();
    match decision::decide(pod, namespace, config) {
        Decision::Inject | Decision::Injected => {}
        Decision::Refuse(finding) => findings.push(finding),
        Decision::Skip(reason) => {
            let is_overruled = decision::asks_for_injection(pod) && reason != Skip::Marked;
            let findings = if is_overruled { vec![advice::namespace_excluded(reason)] } else { Vec::new() };
            return Err(Stopped { verdict: Verdict::NotInjected, findings });
        }
    }
    let settings::ReadSettings { settings, findings: bad_annotations } = settings::read(pod, namespace, config);
    findings.extend(bad_annotations);
    if findings.is_empty() { Ok(settings) } else { Err(Stopped { verdict: Verdict::Invalid, findings }) }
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
