//! The Services, namespaces, LimitRanges and workloads of a cluster, kept current.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use futures::{Stream, StreamExt};
use k8s_openapi::api::{apps::v1 as apps, batch::v1 as batch};
use kube::{Client, api::ListParams};
use moorline_model::{
    annotations::consul_cni,
    config::Config,
    contract::keys,
    injection::decision::{self, Decision},
    kubernetes::{
        LimitRange, Meta, Namespace, Pod, Service,
        workload::{Kind, Workload},
    },
};
use moorline_process::calls;

use crate::{
    index::ServiceIndex,
    object::{Object, WorkloadOf},
    watch::{Change, changes, changes_labelled},
};

/// The pods that one Service selects are mostly alike, so a few show any conflict.
const SAMPLE_OF_PODS: u32 = 8;

/// What the watches have seen so far.
#[derive(Debug, Default)]
pub struct View {
    pub services: ServiceIndex,
    pub namespaces: HashMap<String, Meta>,
    /// The workloads whose pods are injected, by namespace, and then by kind and UID.
    workloads: HashMap<String, BTreeMap<(Kind, String), Workload>>,
    /// These are by namespace.
    limit_ranges: HashMap<String, Vec<LimitRange>>,
    has_services: bool,
    has_namespaces: bool,
    pub cni_installers: CniInstallers,
}

/// The pods that install consul-k8s's CNI plugin.
#[derive(Debug, Default)]
pub struct CniInstallers {
    uids: HashSet<String>,
    are_listed: bool,
}

impl CniInstallers {
    pub fn apply<P: Borrow<Pod>>(&mut self, change: &Change<P>) {
        match change {
            Change::Put(pod) if consul_cni::is_installer(pod.borrow()) => {
                self.uids.insert(pod.borrow().metadata.uid.clone());
            }
            Change::Put(pod) | Change::Gone(pod) => {
                self.uids.remove(&pod.borrow().metadata.uid);
            }
            Change::Listed(uids) => {
                self.are_listed = true;
                self.uids.retain(|uid| uids.contains(uid));
            }
        }
    }

    pub fn exist(&self) -> bool {
        !self.uids.is_empty()
    }
}

impl View {
    pub fn is_complete(&self) -> bool {
        self.has_services && self.has_namespaces
    }

    /// Gives the Services that the change touched, as they were and as they are.
    pub fn apply_service(&mut self, change: Change<Service>) -> Vec<Service> {
        let mut touched = Vec::new();
        match change {
            Change::Put(service) => {
                if let Some(before) = self.services.insert(service.clone()) {
                    touched.push(before);
                }
                touched.push(service);
            }
            Change::Gone(service) => {
                if let Some(before) = self.services.remove(&service.metadata) {
                    touched.push(before);
                }
                touched.push(service);
            }
            Change::Listed(uids) => {
                self.has_services = true;
                for cached in self.services.iter() {
                    if !uids.contains(&cached.metadata.uid) {
                        touched.push(cached.clone());
                    }
                }
                for gone in &touched {
                    self.services.remove(&gone.metadata);
                }
            }
        }
        touched
    }

    pub fn limit_ranges(&self, namespace: &str) -> &[LimitRange] {
        self.limit_ranges.get(namespace).map_or(&[], Vec::as_slice)
    }

    fn apply_limit_range(&mut self, change: Change<LimitRange>) {
        match change {
            Change::Put(range) => {
                let in_namespace = self.limit_ranges.entry(range.metadata.namespace.clone()).or_default();
                in_namespace.retain(|earlier| earlier.metadata.name != range.metadata.name);
                in_namespace.push(range);
            }
            Change::Gone(LimitRange { metadata, .. }) => {
                let Some(in_namespace) = self.limit_ranges.get_mut(&metadata.namespace) else { return };
                in_namespace.retain(|range| range.metadata.uid != metadata.uid);
                if in_namespace.is_empty() {
                    self.limit_ranges.remove(&metadata.namespace);
                }
            }
            Change::Listed(uids) => {
                for in_namespace in self.limit_ranges.values_mut() {
                    in_namespace.retain(|range| uids.contains(&range.metadata.uid));
                }
            }
        }
    }

    pub fn workloads(&self, namespace: &str) -> impl Iterator<Item = &Workload> {
        self.workloads.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    fn apply_workload(&mut self, kind: Kind, change: Change<Workload>, config: &Config) {
        let is_injected =
            |workload: &Workload| !matches!(decision::decide(&workload.template, None, config), Decision::Skip(_));
        match change {
            Change::Put(workload) if is_injected(&workload) => {
                let in_namespace = self.workloads.entry(workload.metadata.namespace.clone()).or_default();
                in_namespace.insert((kind, workload.metadata.uid.clone()), workload);
            }
            Change::Put(Workload { metadata, .. }) | Change::Gone(Workload { metadata, .. }) => {
                let Some(in_namespace) = self.workloads.get_mut(&metadata.namespace) else { return };
                in_namespace.remove(&(kind, metadata.uid));
                if in_namespace.is_empty() {
                    self.workloads.remove(&metadata.namespace);
                }
            }
            Change::Listed(uids) => {
                for in_namespace in self.workloads.values_mut() {
                    in_namespace.retain(|(its_kind, uid), _| *its_kind != kind || uids.contains(uid));
                }
            }
        }
    }

    pub fn apply_namespace(&mut self, change: Change<Namespace>) {
        match change {
            Change::Put(Namespace { metadata }) => {
                self.namespaces.insert(metadata.name.clone(), metadata);
            }
            Change::Gone(Namespace { metadata }) => {
                self.namespaces.remove(&metadata.name);
            }
            Change::Listed(uids) => {
                self.has_namespaces = true;
                self.namespaces.retain(|_, namespace| uids.contains(&namespace.uid));
            }
        }
    }
}

/// A [`View`] that many readers share.
#[derive(Clone)]
pub struct Cache {
    client: Client,
    view: Arc<RwLock<View>>,
}

impl Cache {
    pub fn new(client: Client) -> Self {
        Self { client, view: Arc::default() }
    }

    pub fn read(&self) -> RwLockReadGuard<'_, View> {
        self.view.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, View> {
        self.view.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Whether consul-k8s's CNI plugin is installed. This is `None` until that is known.
    pub fn has_cni_plugin(&self) -> Option<bool> {
        let installers = &self.read().cni_installers;
        installers.are_listed.then(|| installers.exist())
    }

    pub fn is_complete(&self) -> bool {
        self.has_cni_plugin().is_some() && self.read().is_complete()
    }

    /// Keeps the cache current, and never returns.
    pub async fn follow(self, config: Config) {
        let services = self.apply_each(changes(&self.client), |view, change| {
            view.apply_service(change);
        });
        let namespaces = self.apply_each(changes(&self.client), View::apply_namespace);
        let limit_ranges = self.apply_each(changes(&self.client), View::apply_limit_range);
        let installers = changes_labelled::<Pod>(&self.client, &consul_cni::INSTALLER_LABELS);
        let installers = self.apply_each(installers, |view, change| view.cni_installers.apply(&change));
        let workloads = async {
            if config.connect_inject.warn_on_apply {
                tokio::join!(
                    self.follow_workloads::<apps::Deployment>(Kind::Deployment, &config),
                    self.follow_workloads::<apps::StatefulSet>(Kind::StatefulSet, &config),
                    self.follow_workloads::<apps::DaemonSet>(Kind::DaemonSet, &config),
                    self.follow_workloads::<batch::CronJob>(Kind::CronJob, &config),
                );
            }
        };
        tokio::join!(services, namespaces, limit_ranges, installers, workloads);
    }

    async fn follow_workloads<K>(&self, kind: Kind, config: &Config)
    where
        WorkloadOf<K>: Object,
    {
        let apply = |view: &mut View, change: Change<WorkloadOf<K>>| {
            view.apply_workload(kind, change.map(|read| read.workload), config)
        };
        self.apply_each(changes(&self.client), apply).await;
    }

    async fn apply_each<T>(&self, changes: impl Stream<Item = Change<T>>, apply: impl Fn(&mut View, Change<T>)) {
        let mut changes = std::pin::pin!(changes);
        while let Some(change) = changes.next().await {
            apply(&mut self.write(), change);
        }
    }

    /// A few of the injected pods that `service` selects. Pods are not cached, so this is a read.
    pub async fn some_injected_pods(&self, service: &Service) -> anyhow::Result<Vec<Pod>> {
        anyhow::ensure!(crate::object::is_name(&service.metadata.namespace), "no such namespace");
        let pairs = service.spec.selector.iter().map(|(key, value)| format!("{key}={value},"));
        let selector = format!("{}{}=moorline", pairs.collect::<String>(), keys::MANAGED_BY);
        let api = crate::object::api::<Pod>(&self.client, Some(&service.metadata.namespace));
        let pods = calls::kubernetes(api.list(&ListParams::default().labels(&selector).limit(SAMPLE_OF_PODS))).await?;
        Ok(pods.into_iter().map(|item| item.object).filter(|pod| service.selects(&pod.metadata)).collect())
    }

    /// This costs a read only when the namespace is newer than the cache.
    pub async fn namespace(&self, name: &str) -> anyhow::Result<Option<Meta>> {
        if let Some(cached) = self.read().namespaces.get(name) {
            return Ok(Some(cached.clone()));
        }
        let read = crate::object::get::<Namespace>(&self.client, None, name).await?;
        Ok(read.map(|namespace| namespace.metadata))
    }
}
