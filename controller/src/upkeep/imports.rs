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

use serde_json::json;
use tokio::{sync::watch, time::sleep};

use crate::api_server::try_write;

/// Each read is of all names, so a burst of changes is taken together.
const PACE: Duration = Duration::from_millis(500);
/// A refusal, such as a full quota's, is in the log once for each try.
const AFTER_FAILURE: Duration = Duration::from_secs(2);

pub(crate) struct Importer {
    pub kubernetes: kube::Client,
    pub consul: moorline_consul::Client,
    pub config: Config,
    pub cluster: ClusterId,
    pub namespace: String,
}

/// Each side is `None` until it has been read whole.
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
            let wanted = Some(self.await_wanted().await);
            if sender.borrow().wanted != wanted {
                sender.send_modify(|seen| seen.wanted = wanted);
            }
            sleep(PACE).await;
        }
    }

    async fn await_wanted(&self) -> BTreeMap<String, String> {
        let mut retry = self.consul.retry();
        loop {
            let error = match self.read_wanted().await {
                Ok(wanted) => return wanted,
                Err(error) => error,
            };
            if !retry.is_failing() {
                tracing::warn!(%error, "cannot read which services to bring into Kubernetes; retrying");
            }
            retry.after(&error).await;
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
        let mut first_list = BTreeMap::new();
        while let Some(change) = changes.next().await {
            let is_end_of_list = matches!(change, Change::Listed(_));
            sender.send_modify(|seen| {
                if let Some(existing) = &mut seen.existing {
                    apply_change(existing, change);
                    return;
                }
                apply_change(&mut first_list, change);
                if is_end_of_list {
                    seen.existing = Some(std::mem::take(&mut first_list));
                }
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
                if let Err(error) = self.take(step).await {
                    failure = Some(error);
                }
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
                try_write(api.create(&PostParams::default(), &serde_json::from_value(service)?)).await?;
            }
            Step::Retarget(service, target) => {
                let version = &service.metadata.resource_version;
                let patch = json!({"metadata": {"resourceVersion": version}, "spec": {"externalName": target}});
                try_write(api.patch(service.name(), &PatchParams::default(), &Patch::Merge(patch))).await?;
            }
            Step::Delete(service) => {
                let same_version =
                    Preconditions { resource_version: Some(service.metadata.resource_version.clone()), uid: None };
                try_write(api.delete(service.name(), &DeleteParams::default().preconditions(same_version))).await?;
            }
        }
        Ok(())
    }
}

fn apply_change(services: &mut BTreeMap<String, Service>, change: Change<Service>) {
    match change {
        Change::Put(service) => {
            services.insert(service.name().into(), service);
        }
        Change::Gone(service) => {
            services.remove(service.name());
        }
        Change::Listed(uids) => services.retain(|_, service| uids.contains(&service.metadata.uid)),
    }
}
