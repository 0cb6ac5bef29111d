//! What `kubectl apply` prints when a workload or a Service creates a conflict.

use std::{
    collections::{BTreeMap, VecDeque},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use moorline_cluster::{Cache, View};
use moorline_model::{
    checks::{assess, keys, parity::outside_callers},
    config::Config,
    finding::{Code, Finding},
    injection::decision,
    kubernetes::{
        Meta, Pod, Service,
        workload::{self, Kind, Workload},
    },
    resources::{self, Resource},
};

use crate::review::Request;

/// Objects that are applied together arrive here sooner than through a watch, so they are remembered this long.
const WATCH_LAG: Duration = Duration::from_secs(1);
/// This bounds the memory of a burst of reviews. One `kubectl apply` sends fewer in a second.
const MAX_RECENT: usize = 256;
/// A warning is not worth holding `kubectl apply` up for longer.
const PODS_TIMEOUT: Duration = Duration::from_secs(1);

enum Applied {
    Service(Box<Service>),
    Workload(Box<Workload>),
}

/// An object from a review of the last moment, which the caches may not have yet.
struct Recent {
    at: Instant,
    object: Arc<Applied>,
}

#[derive(Default)]
pub(crate) struct Warner {
    recent: Mutex<VecDeque<Recent>>,
}

impl Applied {
    /// Gives `None` for another kind of object, and for one that the API server is about to refuse as malformed.
    fn read(request: &Request) -> Option<Self> {
        if let Some(kind) = Kind::in_group(&request.kind.group, &request.kind.kind) {
            let workload = Workload::read(kind, &request.object, &request.namespace).ok()?;
            Some(Self::Workload(workload.into()))
        } else if request.kind.kind == "Service" {
            let mut service: Service = workload::read(&request.object, "").ok()?;
            service.metadata.namespace.clone_from(&request.namespace);
            Some(Self::Service(service.into()))
        } else {
            None
        }
    }
}

/// What would keep a custom resource from Consul, whichever others there are.
fn about_resource(request: &Request, config: &Config) -> Vec<Finding> {
    let Some(kind) = resources::Kind::named(&request.kind.kind) else { return Vec::new() };
    let mut metadata: Meta = workload::read(&request.object, "/metadata").unwrap_or_default();
    metadata.namespace.clone_from(&request.namespace);
    let resource = Resource::read(kind, metadata, &request.object);
    resource.mistakes().chain(resource.trespass(config)).collect()
}

impl Warner {
    pub fn about_pod(&self, pod: Pod, cache: &Cache, config: &Config) -> Vec<Finding> {
        self.about_workload(&Workload::of_pod(pod), None, &cache.read(), config)
    }

    /// Finds the mistakes in the workload or the Service of a review.
    pub async fn about(&self, request: &Request, cache: &Cache, config: &Config) -> Vec<Finding> {
        if request.kind.group == resources::GROUP {
            return about_resource(request, config);
        }
        if decision::unserved_namespace(&request.namespace, config).is_some() {
            return Vec::new();
        }
        let Some(object) = Applied::read(request) else { return Vec::new() };
        let findings = match &object {
            Applied::Workload(workload) => self.about_workload(workload, None, &cache.read(), config),
            Applied::Service(service) => self.about_service(service, cache, config).await,
        };
        if request.dry_run != Some(true) {
            self.recent().push_back(Recent { at: Instant::now(), object: object.into() });
        }
        findings
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<Recent>> {
        let mut recent = self.recent.lock().unwrap_or_else(PoisonError::into_inner);
        while recent.len() > MAX_RECENT || recent.front().is_some_and(|oldest| oldest.at.elapsed() > WATCH_LAG) {
            recent.pop_front();
        }
        recent
    }

    /// The lock is not kept, so that a slow review holds up no other.
    fn recent_objects(&self) -> Vec<Arc<Applied>> {
        self.recent().iter().map(|one| one.object.clone()).collect()
    }

    async fn about_service(&self, service: &Service, cache: &Cache, config: &Config) -> Vec<Finding> {
        let mut findings = keys::on_service(service, config);
        let bears_on_pods = !service.is_ignored() || outside_callers::are_invited_by(service);
        if !bears_on_pods || service.selector().is_none() {
            return findings;
        }
        let mut workloads = self.selected_workloads(service, &cache.read());
        // Bare pods, and those of operators, have no template to look at.
        if workloads.is_empty()
            && let Ok(Ok(pods)) = tokio::time::timeout(PODS_TIMEOUT, cache.some_injected_pods(service)).await
        {
            workloads.extend(pods.into_iter().map(Workload::of_pod));
        }

        let view = cache.read();
        let mut conflicts = Vec::new();
        for workload in &workloads {
            conflicts.extend(self.about_workload(workload, Some(service), &view, config));
        }
        conflicts.retain(|finding| can_be_caused_by(service, finding));
        conflicts.dedup_by(|later, earlier| later.fix == earlier.fix);
        findings.extend(conflicts);
        findings
    }

    fn selected_workloads(&self, service: &Service, view: &View) -> Vec<Workload> {
        let namespace = &service.metadata.namespace;
        let recent = self.recent_objects();
        // A workload from a review replaces the older copy in the cache.
        let mut latest = BTreeMap::new();
        for workload in view.workloads(namespace) {
            latest.insert((workload.kind, workload.name()), workload);
        }
        for object in &recent {
            if let Applied::Workload(workload) = object.as_ref()
                && workload.metadata.namespace == *namespace
            {
                latest.insert((workload.kind, workload.name()), workload);
            }
        }
        let is_selected = |workload: &&Workload| workload.pods().any(|pod| service.selects(&pod.metadata));
        latest.into_values().filter(is_selected).cloned().collect()
    }

    /// `incoming` is the Service under review, if there is one.
    fn about_workload(
        &self,
        workload: &Workload,
        incoming: Option<&Service>,
        view: &View,
        config: &Config,
    ) -> Vec<Finding> {
        let namespace = &workload.metadata.namespace;
        let recent = self.recent_objects();
        let mut newer: Vec<&Service> = Vec::new();
        for object in &recent {
            if let Applied::Service(service) = object.as_ref()
                && service.metadata.namespace == *namespace
            {
                newer.push(service);
            }
        }
        newer.extend(incoming);

        let selecting = |pod: &Meta| {
            // A Service from a review replaces the older copy in the cache.
            let mut latest = BTreeMap::new();
            for service in view.services.selecting(pod).into_iter().chain(newer.iter().copied()) {
                latest.insert(service.name(), service);
            }
            latest.into_values().filter(|service| service.selects(pod)).collect()
        };
        let mut findings = assess::workload(workload, view.namespaces.get(namespace), selecting, config).findings;
        // The workload's Service may be the next object in the same file.
        findings.retain(|finding| finding.code != Code::NoService);
        findings
    }
}

fn can_be_caused_by(service: &Service, finding: &Finding) -> bool {
    match finding.code {
        Code::OutsideCallers => true,
        Code::MultipleServices | Code::AccountMismatch | Code::SuccessorsWillFail | Code::JobSelected => {
            !service.is_ignored()
        }
        _ => false,
    }
}
