//! Writes to a resource: its status, and the removal of consul-k8s's finalizer.

use k8s_openapi::jiff::Timestamp;
use kube::{
    Client,
    api::{Patch, PatchParams},
};
use moorline_cluster::json_api;
use moorline_model::resources::{
    API_VERSION, FINALIZER, Resource,
    status::{Outcome, Status, reason},
};
use moorline_process::calls;
use serde_json::{Value, json};

use super::watches::read_resource;
use crate::{
    api_server::{events, is_overtaken},
    planner::Subject,
};

/// What a resource is to say.
pub(super) struct Report {
    pub resource: Resource,
    pub outcome: Outcome,
    /// Whether its entry is its own.
    pub owns_entry: bool,
}

impl Report {
    fn status(&self) -> Status {
        let key = self.resource.key();
        let owned_entry = self.owns_entry.then(|| key.name());
        let now = format!("{:.0}", Timestamp::now());
        self.resource.status.after(&self.outcome, self.resource.generation, owned_entry, &now)
    }

    pub fn is_news(&self) -> bool {
        self.status() != self.resource.status
    }

    /// Gives the resource as it is now, or `None` if it has changed meanwhile, of which its watch tells.
    pub async fn write(&self, kubernetes: &Client) -> anyhow::Result<Option<Resource>> {
        let Self { resource, outcome, .. } = self;
        let patch =
            json!({"metadata": {"resourceVersion": resource.metadata.resource_version}, "status": self.status()});
        let patched = send(kubernetes, resource, Some("status"), patch).await?;
        // Waiting is usual while a folder is applied.
        if let Some(finding) = &outcome.finding
            && patched.is_some()
            && outcome.reason != reason::WAITING
        {
            let subject = Subject::of(resource.kind.name(), &resource.metadata);
            events::report(kubernetes, API_VERSION, &subject, finding).await;
        }
        Ok(patched)
    }
}

/// Only a controller removes it, so after an uninstall it would block the resource's namespace.
pub(super) async fn remove_their_finalizer(kubernetes: &Client, resource: &Resource) -> anyhow::Result<()> {
    let others: Vec<&String> = resource.finalizers.iter().filter(|finalizer| *finalizer != FINALIZER).collect();
    let patch = json!({"metadata": {"resourceVersion": resource.metadata.resource_version, "finalizers": others}});
    send(kubernetes, resource, None, patch).await.map(drop)
}

async fn send(
    kubernetes: &Client,
    resource: &Resource,
    subresource: Option<&str>,
    patch: Value,
) -> anyhow::Result<Option<Resource>> {
    let api = json_api(kubernetes, resource.kind.api(), Some(&resource.metadata.namespace));
    let (name, params, patch) = (&resource.metadata.name, PatchParams::default(), Patch::Merge(patch));
    calls::kubernetes(async {
        let patched = match subresource {
            Some(subresource) => api.patch_subresource(subresource, name, &params, &patch).await,
            None => api.patch(name, &params, &patch).await,
        };
        match patched {
            Ok(object) => Ok(Some(read_resource(resource.kind, &json!(object)))),
            Err(error) if is_overtaken(&error) => Ok(None),
            Err(error) => Err(error),
        }
    })
    .await
}
