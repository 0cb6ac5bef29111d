//! Installs the CustomResourceDefinitions. They are no part of the chart, so that it installs while consul-k8s's release
//! owns them, and so that no uninstall or rollback deletes them.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context;
use futures::{StreamExt, future::select_all};
use kube::{
    Api, Client, ResourceExt,
    api::{DynamicObject, Patch, PatchParams},
};
use moorline_cluster::{Change, json_api, json_changes};
use moorline_model::{
    kubernetes::workload,
    resources::{Kind, definition},
};
use moorline_process::{Backoff, calls};
use serde_json::{Value, json};
use tokio::time::timeout;

const FIELD_MANAGER: &str = "moorline";
/// The API server establishes a new definition at once, or after 5 seconds where it has several replicas.
const UNTIL_ESTABLISHED: Duration = Duration::from_secs(20);

fn api(kubernetes: &Client) -> Api<DynamicObject> {
    json_api(kubernetes, workload::Api::DEFINITIONS, None)
}

pub(super) async fn get(kubernetes: &Client, kind: Kind) -> anyhow::Result<Option<DynamicObject>> {
    calls::kubernetes(api(kubernetes).get_opt(&kind.definition_name())).await
}

async fn patch(kubernetes: &Client, kind: Kind, patch: Patch<Value>) -> anyhow::Result<DynamicObject> {
    let name = kind.definition_name();
    let params = PatchParams { field_manager: Some(FIELD_MANAGER.into()), ..PatchParams::default() };
    let patched = calls::kubernetes(api(kubernetes).patch(&name, &params, &patch)).await;
    patched.with_context(|| format!("cannot install the definition {name}"))
}

/// RBAC can limit an apply to certain names, which it cannot do for a POST.
async fn create(kubernetes: &Client, kind: Kind) -> anyhow::Result<DynamicObject> {
    tracing::info!(definition = kind.definition_name(), "creating a definition");
    patch(kubernetes, kind, Patch::Apply(definition::of(kind))).await
}

/// Every replica does this at its start. A failure is left to the leader, which tries again.
pub async fn create_missing_definitions(kubernetes: &Client) {
    let cause = match timeout(UNTIL_ESTABLISHED, create_and_await(kubernetes)).await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => moorline_process::describe(&*error),
        Err(elapsed) => elapsed.to_string(),
    };
    tracing::warn!(error = cause, "cannot install the definitions of the custom resources yet");
}

async fn create_and_await(kubernetes: &Client) -> anyhow::Result<()> {
    let mut missing = Vec::new();
    for kind in Kind::ALL {
        match get(kubernetes, kind).await? {
            // One that its release lacks would stand in the way of that release's upgrade.
            Some(installed) if definition::has_consul_k8s_label(&json!(installed)) => return Ok(()),
            Some(_) => {}
            None => missing.push(kind),
        }
    }
    for &kind in &missing {
        create(kubernetes, kind).await?;
    }
    for kind in Kind::ALL {
        let mut backoff = Backoff::default();
        while !get(kubernetes, kind).await?.is_some_and(|installed| is_established(&installed)) {
            backoff.wait().await;
        }
    }
    Ok(())
}

fn is_established(installed: &DynamicObject) -> bool {
    let mut conditions = installed.data["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Established" && condition["status"] == "True")
}

/// The definitions as they were when the leader began to serve them.
pub(super) struct Definitions {
    kubernetes: Client,
    uids: BTreeMap<Kind, String>,
}

impl Definitions {
    /// Creates those that are missing, and makes the others ours.
    pub async fn take_over(kubernetes: &Client) -> anyhow::Result<Self> {
        let mut uids = BTreeMap::new();
        for kind in Kind::ALL {
            let installed = match get(kubernetes, kind).await? {
                Some(installed) => installed,
                None => create(kubernetes, kind).await?,
            };
            if let Some(to_ours) = definition::patch_to_take_over(kind, &json!(installed)) {
                tracing::info!(definition = kind.definition_name(), "taking a definition over");
                patch(kubernetes, kind, Patch::Merge(to_ours)).await?;
            }
            uids.insert(kind, installed.uid().unwrap_or_default());
        }
        Ok(Self { kubernetes: kubernetes.clone(), uids })
    }

    pub fn uid(&self, kind: Kind) -> &str {
        &self.uids[&kind]
    }

    /// Whether the definition is still the same one, and is not being deleted. Kubernetes marks a definition before it
    /// deletes any of its resources, so after a resource has gone this tells why.
    pub async fn stands(&self, kind: Kind) -> anyhow::Result<bool> {
        let Some(installed) = get(&self.kubernetes, kind).await? else { return Ok(false) };
        Ok(installed.uid().as_deref() == Some(self.uid(kind)) && installed.metadata.deletion_timestamp.is_none())
    }

    /// Returns when one of them is gone, or is no longer ours.
    pub async fn until_changed(&self) {
        select_all(Kind::ALL.map(|kind| Box::pin(self.until_one_has_changed(kind)))).await;
    }

    async fn until_one_has_changed(&self, kind: Kind) {
        let name = kind.definition_name();
        let mut changes =
            json_changes(&self.kubernetes, workload::Api::DEFINITIONS, &format!("metadata.name={name}"), "");
        while let Some(change) = changes.next().await {
            let is_as_it_was = match change {
                Change::Put(installed) => definition::patch_to_take_over(kind, &installed).is_none(),
                Change::Listed(uids) => uids.contains(self.uid(kind)),
                Change::Gone(_) => false,
            };
            if !is_as_it_was {
                tracing::warn!(definition = name, "a definition was changed or deleted; its config entries stay");
                return;
            }
        }
    }
}
