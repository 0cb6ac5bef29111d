//! Lets `kube` fetch the model's trimmed objects.

use std::{borrow::Cow, fmt::Debug, marker::PhantomData};

use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery, networking::v1 as networking};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, ObjectMeta},
    core::DynamicResourceScope,
};
use moorline_model::{
    contract::keys,
    kubernetes::{
        EndpointSlice, LimitRange, Meta, Namespace, Node, Pod, Service, ServiceCidr,
        workload::{self, Kind, Workload},
    },
};
use moorline_process::calls;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error},
};

/// One of the model's trimmed objects. `Full` is the whole object, from which `kube` takes its kind and its URL.
pub trait Object: Clone + Debug + DeserializeOwned + Send + 'static {
    type Full: Resource<DynamicType = ()>;

    fn meta(&self) -> &Meta;
    fn meta_mut(&mut self) -> &mut Meta;
}

macro_rules! objects {
    ($($name:ident = $full:ty),+) => {$(
        impl Object for $name {
            type Full = $full;

            fn meta(&self) -> &Meta { &self.metadata }
            fn meta_mut(&mut self) -> &mut Meta { &mut self.metadata }
        }
    )+};
}

objects!(
    Pod = core::Pod,
    EndpointSlice = discovery::EndpointSlice,
    Service = core::Service,
    Namespace = core::Namespace,
    LimitRange = core::LimitRange,
    Node = core::Node,
    ServiceCidr = networking::ServiceCIDR
);

/// A workload of the kind `K`.
#[derive(Clone, Debug)]
pub(crate) struct WorkloadOf<K> {
    pub workload: Workload,
    kind: PhantomData<K>,
}

impl<'de, K: Resource<DynamicType = ()>> Deserialize<'de> for WorkloadOf<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let kind = Kind::of(&K::api_version(&()), &K::kind(&())).ok_or_else(|| D::Error::custom("no workload"))?;
        let workload = Workload::read(kind, &serde_json::Value::deserialize(deserializer)?, "");
        let workload = workload.map_err(|malformed| D::Error::custom(malformed.cause))?;
        Ok(Self { workload, kind: PhantomData })
    }
}

impl<K: Resource<DynamicType = ()> + Clone + Debug + Send + 'static> Object for WorkloadOf<K> {
    type Full = K;

    fn meta(&self) -> &Meta {
        &self.workload.metadata
    }

    fn meta_mut(&mut self) -> &mut Meta {
        &mut self.workload.metadata
    }
}

/// A trimmed object, with the one field of its metadata that `kube`'s watcher needs in its own type.
#[derive(Clone, Debug)]
pub struct Trimmed<T> {
    header: ObjectMeta,
    pub object: T,
}

impl<'de, T: Object> Deserialize<'de> for Trimmed<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let mut object = T::deserialize(deserializer)?;
        let meta = object.meta_mut();
        meta.annotations.retain(|key, _| keys::is_worth_caching(&T::Full::kind(&()), key));
        Ok(Self {
            header: ObjectMeta { resource_version: Some(meta.resource_version.clone()), ..ObjectMeta::default() },
            object,
        })
    }
}

impl<T: Object> Resource for Trimmed<T> {
    type DynamicType = ();
    type Scope = DynamicResourceScope;

    fn kind((): &()) -> Cow<'_, str> {
        T::Full::kind(&())
    }

    fn group((): &()) -> Cow<'_, str> {
        T::Full::group(&())
    }

    fn version((): &()) -> Cow<'_, str> {
        T::Full::version(&())
    }

    fn plural((): &()) -> Cow<'_, str> {
        T::Full::plural(&())
    }

    fn meta(&self) -> &ObjectMeta {
        &self.header
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.header
    }
}

pub fn api<T: Object>(client: &Client, namespace: Option<&str>) -> Api<Trimmed<T>> {
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &()),
        None => Api::all(client.clone()),
    }
}

/// For a kind that the model does not trim, or that `kube` does not know.
pub fn json_api(client: &Client, api: workload::Api, namespace: Option<&str>) -> Api<DynamicObject> {
    let (group, version) = api.api_version.split_once('/').unwrap_or(("", api.api_version));
    let resource = ApiResource::from_gvk_with_plural(&GroupVersionKind::gvk(group, version, api.kind), api.resource);
    match namespace {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    }
}

/// Lists objects by a consistent read, which is no older than any write that came before it.
pub async fn list<T: Object>(client: &Client, namespace: Option<&str>) -> anyhow::Result<Vec<T>> {
    let listed = calls::kubernetes(api::<T>(client, namespace).list(&ListParams::default())).await?;
    Ok(listed.items.into_iter().map(|item| item.object).collect())
}

/// Gets one object by a consistent read. Text that is no Kubernetes name names nothing.
pub async fn get<T: Object>(client: &Client, namespace: Option<&str>, name: &str) -> anyhow::Result<Option<T>> {
    if !is_name(name) || !namespace.is_none_or(is_name) {
        return Ok(None);
    }
    Ok(calls::kubernetes(api::<T>(client, namespace).get_opt(name)).await?.map(|item| item.object))
}

/// Whether `text` can be an object's name, and so is safe in a URL's path.
pub fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || matches!(c, '-' | '.'))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn other_tools_annotations_are_kept_only_where_a_rule_reads_them() {
        fn kept<T: Object>() -> Vec<String> {
            let annotations = json!({"prometheus.io/scrape": "true", "linkerd.io/inject": "enabled", "note": "a"});
            let trimmed: Trimmed<T> =
                serde_json::from_value(json!({"metadata": {"annotations": annotations}})).unwrap();
            trimmed.object.meta().annotations.keys().cloned().collect()
        }
        assert_eq!(kept::<Service>(), ["prometheus.io/scrape"]);
        assert_eq!(kept::<Namespace>(), ["linkerd.io/inject"]);
        assert!(kept::<Pod>().is_empty());
    }
}
