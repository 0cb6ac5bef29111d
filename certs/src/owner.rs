//! Makes Moorline's namespace the owner of its webhook configurations. They are cluster-wide, so they would otherwise
//! outlive the namespace, and refuse every pod that asks for the mesh.

use std::fmt::Debug;

use k8s_openapi::{
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Namespace,
    },
    serde::de::DeserializeOwned,
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
};
use moorline_process::calls;
use serde_json::json;

/// `configuration` is the name of both webhook configurations.
pub(crate) async fn set(client: &Client, configuration: &str, namespace: &str) -> anyhow::Result<()> {
    set_on::<MutatingWebhookConfiguration>(client, configuration, namespace).await?;
    set_on::<ValidatingWebhookConfiguration>(client, configuration, namespace).await
}

async fn set_on<K>(client: &Client, name: &str, namespace: &str) -> anyhow::Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    let api = Api::<K>::all(client.clone());
    let Some(configuration) = calls::kubernetes(api.get_opt(name)).await? else { return Ok(()) };
    if configuration.owner_references().iter().any(|owner| owner.kind == "Namespace") {
        return Ok(());
    }
    let namespace = calls::kubernetes(Api::<Namespace>::all(client.clone()).get(namespace)).await?;
    let patch = json!({"metadata": {"ownerReferences": [namespace.owner_ref(&())]}});
    calls::kubernetes(api.patch(name, &PatchParams::default(), &Patch::Strategic(patch))).await?;
    Ok(())
}
