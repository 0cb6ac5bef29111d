//! The Services, namespaces and workloads of a cluster, kept current.

use std::{
    borrow::Borrow,
    collections::{BTreeMap, HashMap, HashSet},
    sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use futures::StreamExt;
use k8s_openapi::api::{apps::v1 as apps, batch::v1 as batch};
use kube::{Client, api::ListParams};
use moorline_model::{
    cni_plugin,
    config::Config,
    contract::keys,
    injection::decision::{self, Decision},
    kubernetes::{
        Meta, Namespace, Pod, Service,
        workload::{Kind, Workload},
    },
};
use moorline_process::calls;

use crate::{
    index::ServiceIndex,
    object::WorkloadOf,
    watch::{Change, changes, changes_labelled},
};

#[derive(Debug, Default)]
pub struct View {
    pub services: ServiceIndex,
    pub namespaces: HashMap<String, Meta>,
    /// By namespace, then by kind and UID; only those whose pods are injected.
    workloads: HashMap<String, BTreeMap<(Kind, String), Workload>>,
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
            Change::Put(pod) if cni_plugin::is_installer(pod.borrow()) => {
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
        match change {
            Change::Put(service) => self.services.insert(service.clone()).into_iter().chain([service]).collect(),
            Change::Gone(service) => self.services.remove(&service.metadata).into_iter().chain([service]).collect(),
            Change::Listed(uids) => {
                self.has_services = true;
                let gone: Vec<Service> =
                    self.services.iter().filter(|old| !uids.contains(&old.metadata.uid)).cloned().collect();
                gone.iter().filter_map(|service| self.services.remove(&service.metadata)).collect()
            }
        }
    }

    pub fn workloads(&self, namespace: &str) -> impl Iterator<Item = &Workload> {
        self.workloads.get(namespace).into_iter().flat_map(BTreeMap::values)
    }

    fn apply_workload<K>(&mut self, kind: Kind, change: Change<WorkloadOf<K>>, config: &Config) {
        match change {
            Change::Put(WorkloadOf(workload, ..))
                if !matches!(decision::decide(&workload.template, None, config), Decision::Skip(_)) =>
            {
                let in_namespace = self.workloads.entry(workload.metadata.namespace.clone()).or_default();
                in_namespace.insert((kind, workload.metadata.uid.clone()), workload);
            }
            Change::Put(WorkloadOf(Workload { metadata, .. }, ..))
            | Change::Gone(WorkloadOf(Workload { metadata, .. }, ..)) => {
                let Some(in_namespace) = self.workloads.get_mut(&metadata.namespace) else { return };
                in_namespace.remove(&(kind, metadata.uid));
                if in_namespace.is_empty() {
                    self.workloads.remove(&metadata.namespace);
                }
            }
            Change::Listed(uids) => {
                self.workloads
                    .values_mut()
                    .for_each(|in_namespace| in_namespace.retain(|(of, uid), _| *of != kind || uids.contains(uid)));
            }
        }
    }

    pub fn apply_namespace(&mut self, change: Change<Namespace>) {
        match change {
            Change::Put(Namespace { metadata }) => drop(self.namespaces.insert(metadata.name.clone(), metadata)),
            Change::Gone(Namespace { metadata }) => drop(self.namespaces.remove(&metadata.name)),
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

    /// Whether consul-k8s's CNI plugin is installed; `None` until that is known.
    pub fn has_cni_plugin(&self) -> Option<bool> {
        let installers = &self.read().cni_installers;
        installers.are_listed.then(|| installers.exist())
    }

    pub fn is_complete(&self) -> bool {
        self.has_cni_plugin().is_some() && self.read().is_complete()
    }

    pub async fn follow(self, config: Config) {
        let (cache, client) = (&self, &self.client);
        macro_rules! workloads {
            ($group:ident::$kind:ident) => {
                changes::<WorkloadOf<$group::$kind>>(client)
                    .map(|change| cache.write().apply_workload(Kind::$kind, change, &config))
                    .count()
            };
        }
        let workloads = async {
            if config.connect_inject.warn_on_apply {
                tokio::join!(
                    workloads!(apps::Deployment),
                    workloads!(apps::StatefulSet),
                    workloads!(apps::DaemonSet),
                    workloads!(batch::CronJob)
                );
            }
        };
        tokio::join!(
            changes(client).map(|change| cache.write().apply_service(change)).count(),
            changes(client).map(|change| cache.write().apply_namespace(change)).count(),
            changes_labelled::<Pod>(client, &cni_plugin::INSTALLER_LABELS)
                .map(|change| cache.write().cni_installers.apply(&change))
                .count(),
            workloads,
        );
    }

    /// A few of the injected pods that `service` selects. Pods are not cached, so this is a read.
    pub async fn some_injected_pods(&self, service: &Service) -> anyhow::Result<Vec<Pod>> {
        anyhow::ensure!(crate::object::is_name(&service.metadata.namespace), "no such namespace");
        let pairs = service.spec.selector.iter().map(|(key, value)| format!("{key}={value},"));
        let selector = format!("{}{}=moorline", pairs.collect::<String>(), keys::MANAGED_BY);
        let api = crate::object::api::<Pod>(&self.client, Some(&service.metadata.namespace));
        let pods = calls::kubernetes(api.list(&ListParams::default().labels(&selector).limit(8))).await?;
        Ok(pods.into_iter().map(|item| item.object).filter(|pod| service.selects(&pod.metadata)).collect())
    }

    /// Costs a read only when the namespace is newer than the cache.
    pub async fn namespace(&self, name: &str) -> anyhow::Result<Option<Meta>> {
        let cached = self.read().namespaces.get(name).cloned();
        match cached {
            Some(namespace) => Ok(Some(namespace)),
            None => {
                Ok(crate::object::get::<Namespace>(&self.client, None, name).await?.map(|namespace| namespace.metadata))
            }
        }
    }
}
