//! Keeps an `ExternalName` Service for each of Consul's own services.

use std::{collections::BTreeMap, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1 as core;
use kube::{
    Api,
    api::{DeleteParams, Patch, PatchParams, PostParams, Preconditions},
};
use moorline_cluster::Change;
use moorline_consul::{
    Error,
    catalog::{self, Names},
};
use moorline_model::{
    config::Config,
    consul::catalog::ClusterId,
    kubernetes::Service,
    registration::sync::import::{self, Step},
};
use moorline_process::calls;
use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::execute::tolerate;

/// Each read is of all names.
const PACE: Duration = Duration::from_millis(500);
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub(crate) struct Importer {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub config: Config,
    pub cluster: ClusterId,
    pub namespace: String,
}

/// Each is `None` until it has been read whole.
#[derive(Clone, Default, PartialEq)]
struct Seen {
    wanted: Option<BTreeMap<String, String>>,
    existing: Option<BTreeMap<String, Service>>,
}

impl Importer {
    pub async fn run(self) {
        let (sender, seen) = watch::channel(Seen::default());
        tokio::join!(self.follow_consul(&sender), self.follow_services(&sender), self.apply(seen));
    }

    async fn follow_consul(&self, sender: &watch::Sender<Seen>) {
        let mut watch = self.consul.watch(catalog::names());
        loop {
            watch.next_good("the names of services", |reply| reply.whole().map(drop)).await;
            let mut retry = self.consul.retry();
            let wanted = loop {
                let error = match self.read_wanted().await {
                    Ok(wanted) => break Some(wanted),
                    Err(error) => error,
                };
                if !retry.is_failing() {
                    tracing::warn!(%error, "cannot read which services to bring into Kubernetes; retrying");
                }
                retry.after(&error).await;
            };
            sender.send_if_modified(|seen| std::mem::replace(&mut seen.wanted, wanted) != seen.wanted);
            sleep(PACE).await;
        }
    }

    /// Our own names are read before and after, so that one which comes or goes meanwhile is not taken for Consul's.
    async fn read_wanted(&self) -> Result<BTreeMap<String, String>, Error> {
        let read = async |request| self.consul.send(&request).await?.whole()?.json::<Names>();
        let before = read(catalog::names_of(&self.cluster)).await?;
        let all = read(catalog::names()).await?;
        let after = read(catalog::names_of(&self.cluster)).await?;
        // An old server hides what a token may not see without saying so, but it always lists itself.
        if !all.contains_key("consul") {
            return Err(Error::Partial);
        }
        let foreign = all.iter().filter(|(name, _)| !before.contains_key(*name) && !after.contains_key(*name));
        Ok(import::wanted(
            foreign.map(|(name, tags)| (name.as_str(), tags.as_deref().unwrap_or_default())),
            &self.config,
        ))
    }

    async fn follow_services(&self, sender: &watch::Sender<Seen>) {
        let mut changes = moorline_cluster::changes_in::<Service>(&self.kubernetes, Some(&self.namespace)).boxed();
        let mut listing = Some(BTreeMap::new());
        while let Some(change) = changes.next().await {
            sender.send_modify(|seen| {
                let is_end = matches!(change, Change::Listed(_));
                let Some(services) = seen.existing.as_mut().or(listing.as_mut()) else { return };
                match change {
                    Change::Put(service) => drop(services.insert(service.name().into(), service)),
                    Change::Gone(service) => drop(services.remove(service.name())),
                    Change::Listed(uids) => services.retain(|_, service| uids.contains(&service.metadata.uid)),
                }
                seen.existing = seen.existing.take().or(listing.take_if(|_| is_end));
            });
        }
    }

    async fn apply(&self, mut seen: watch::Receiver<Seen>) {
        while seen.changed().await.is_ok() {
            let Seen { wanted: Some(wanted), existing: Some(existing) } = seen.borrow_and_update().clone() else {
                continue;
            };
            let mut failure = None;
            for step in import::steps(&wanted, &existing, &self.cluster) {
                failure = self.take(step).await.err().or(failure);
            }
            if let Some(error) = failure {
                tracing::warn!(
                    error = format!("{error:#}"),
                    "cannot update the Services that stand for Consul's; retrying"
                );
                seen.mark_changed();
                sleep(AFTER_FAILURE).await;
            }
            sleep(PACE).await;
        }
    }

    /// A change applies only to the very version that was seen to be ours.
    async fn take(&self, step: Step<'_>) -> anyhow::Result<()> {
        let api = Api::<core::Service>::namespaced(self.kubernetes.clone(), &self.namespace);
        match step {
            Step::Create(service) => {
                let service = serde_json::from_value(service)?;
                calls::kubernetes(async { tolerate(api.create(&PostParams::default(), &service).await) }).await?
            }
            Step::Retarget(service, target) => {
                let patch = json!({"metadata": {"resourceVersion": service.metadata.resource_version}, "spec": {"externalName": target}});
                calls::kubernetes(async {
                    tolerate(api.patch(service.name(), &PatchParams::default(), &Patch::Merge(patch)).await)
                })
                .await?
            }
            Step::Delete(service) => {
                let only =
                    Preconditions { resource_version: Some(service.metadata.resource_version.clone()), uid: None };
                calls::kubernetes(async {
                    tolerate(api.delete(service.name(), &DeleteParams::default().preconditions(only)).await)
                })
                .await?
            }
        };
        Ok(())
    }
}
