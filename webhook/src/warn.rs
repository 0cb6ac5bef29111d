//! What `kubectl apply` prints when a workload or a Service creates a conflict.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use moorline_cluster::{Cache, View};
use moorline_model::{
    checks::{assess, keys},
    config::Config,
    finding::{Code, Finding},
    injection::decision,
    kubernetes::{
        Meta, Pod, Service,
        workload::{self, Kind, Workload},
    },
};

use crate::review::Request;

/// Objects that are applied together arrive here sooner than through a watch, so they are remembered this long.
const WATCH_LAG: Duration = Duration::from_secs(1);
const MAX_RECENT: usize = 256;
const PODS_TIMEOUT: Duration = Duration::from_secs(1);

enum Applied {
    Service(Box<Service>),
    Workload(Box<Workload>),
}

#[derive(Default)]
pub(crate) struct Warner {
    recent: Mutex<VecDeque<(Instant, Applied)>>,
}

impl Warner {
    fn recent(&self) -> MutexGuard<'_, VecDeque<(Instant, Applied)>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        while recent.len() > MAX_RECENT || recent.front().is_some_and(|(at, _)| at.elapsed() > WATCH_LAG) {
            recent.pop_front();
        }
        recent
    }

    pub fn about_pod(&self, pod: Pod, cache: &Cache, config: &Config) -> Vec<Finding> {
        self.findings(&Workload::of_pod(pod), None, &cache.read(), config)
    }

    pub async fn about(&self, request: &Request, cache: &Cache, config: &Config) -> Vec<String> {
        if decision::unserved_namespace(&request.namespace, config).is_some() {
            return Vec::new();
        }
        let kind = Kind::of(&format!("{}/", request.kind.group), &request.kind.kind);
        let (warnings, applied) =
            if let Some(Ok(workload)) = kind.map(|kind| Workload::read(kind, &request.object, &request.namespace)) {
                let findings = self.findings(&workload, None, &cache.read(), config);
                (findings.iter().map(Finding::one_line).collect(), Applied::Workload(workload.into()))
            } else if let ("Service", Ok(mut service)) =
                (request.kind.kind.as_str(), workload::read::<Service>(&request.object, ""))
            {
                service.metadata.namespace.clone_from(&request.namespace);
                (self.about_service(&service, cache, config).await, Applied::Service(service.into()))
            } else {
                return Vec::new();
            };
        if request.dry_run != Some(true) {
            self.recent().push_back((Instant::now(), applied));
        }
        warnings
    }

    async fn about_service(&self, service: &Service, cache: &Cache, config: &Config) -> Vec<String> {
        let mut warnings: Vec<String> = keys::on_service(service, config).iter().map(Finding::one_line).collect();
        if service.is_ignored() || service.selector().is_none() {
            return warnings;
        }
        let mut workloads = self.selected_workloads(service, &cache.read());
        if workloads.is_empty() {
            // Bare pods and those of operators have no template to look at.
            let pods = tokio::time::timeout(PODS_TIMEOUT, cache.some_injected_pods(service)).await;
            workloads.extend(pods.into_iter().flatten().flatten().map(Workload::of_pod));
        }
        let is_conflict = |finding: &Finding| {
            matches!(
                finding.code,
                Code::MultipleServices | Code::AccountMismatch | Code::SuccessorsWillFail | Code::JobSelected
            )
        };
        let view = cache.read();
        let findings = workloads.iter().flat_map(|workload| self.findings(workload, Some(service), &view, config));
        let mut conflicts: Vec<Finding> = findings.filter(is_conflict).collect();
        conflicts.dedup_by(|later, earlier| later.fix == earlier.fix);
        warnings.extend(conflicts.iter().map(Finding::one_line));
        warnings
    }

    fn selected_workloads(&self, service: &Service, view: &View) -> Vec<Workload> {
        let (recent, namespace) = (self.recent(), &service.metadata.namespace);
        let recent = recent.iter().filter_map(|(_, applied)| match applied {
            Applied::Workload(workload) if workload.metadata.namespace == *namespace => Some(&**workload),
            _ => None,
        });
        let latest: BTreeMap<_, _> = view.workloads(namespace).chain(recent).map(|w| ((w.kind, w.name()), w)).collect();
        latest
            .into_values()
            .filter(|workload| workload.pods().any(|pod| service.selects(&pod.metadata)))
            .cloned()
            .collect()
    }

    fn findings(&self, workload: &Workload, incoming: Option<&Service>, view: &View, config: &Config) -> Vec<Finding> {
        let recent = self.recent();
        let newer = recent.iter().filter_map(|(_, applied)| match applied {
            Applied::Service(service) if service.metadata.namespace == workload.metadata.namespace => Some(&**service),
            _ => None,
        });
        let newer: Vec<&Service> = newer.chain(incoming).collect();
        let selecting = |pod: &Meta| {
            let all = view.services.selecting(pod).into_iter().chain(newer.iter().copied());
            let latest: BTreeMap<&str, &Service> = all.map(|service| (service.name(), service)).collect();
            latest.into_values().filter(|service| service.selects(pod)).collect()
        };
        let mut findings =
            assess::workload(workload, view.namespaces.get(&workload.metadata.namespace), selecting, config).findings;
        // The Service may be the next object in the same file.
        findings.retain(|finding| finding.code != Code::NoService);
        findings
    }
}
