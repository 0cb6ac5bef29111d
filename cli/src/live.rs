//! Reads a running cluster with the user's own kubeconfig, and says which permission is missing.

pub mod sidecars;
pub mod tunnel;

use std::{net::IpAddr, path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use kube::{
    api::{GetParams, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use moorline_cluster::Name;
use moorline_model::{
    config::Config,
    contract::keys,
    kubernetes::{
        Pod, Service,
        workload::{self, Api, Kind},
    },
    resources,
    text::quoting::shell_word,
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::output;

/// A list of 500 large objects from a busy API server can take many seconds.
const TIMEOUT: Duration = Duration::from_secs(30);
/// kubectl lists in pages of this size too.
const PAGE_SIZE: u32 = 500;

#[derive(clap::Args)]
pub struct ClusterArgs {
    /// The namespace to look in, and for objects that name none
    #[arg(short, long)]
    pub namespace: Option<String>,
    /// The kubeconfig context
    #[arg(long)]
    context: Option<String>,
    /// In place of $KUBECONFIG and ~/.kube/config
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
}

pub const NAMESPACES: Api = Api { api_version: "v1", kind: "Namespace", resource: "namespaces" };
pub const SERVICES: Api = Api { api_version: "v1", kind: "Service", resource: "services" };
const SECRETS: Api = Api { api_version: "v1", kind: "Secret", resource: "secrets" };
const ENDPOINT_SLICES: Api =
    Api { api_version: "discovery.k8s.io/v1", kind: "EndpointSlice", resource: "endpointslices" };
pub const NETWORK_POLICIES: Api =
    Api { api_version: "networking.k8s.io/v1", kind: "NetworkPolicy", resource: "networkpolicies" };

/// An object from a list, whose items do not say their own kind.
pub struct Listed {
    pub api: Api,
    pub value: Value,
}

pub struct Cluster {
    pub client: kube::Client,
    pub namespace: String,
    /// The namespace that the user has named. Without one, `check` and `graph` look at all.
    pub only_namespace: Option<String>,
}

pub fn parse<T: DeserializeOwned + Default>(object: &Value) -> anyhow::Result<T> {
    workload::read(object, "")
        .map_err(|bad| anyhow::anyhow!("cannot understand the API server at {}: {}", bad.pointer, bad.cause))
}

/// A name goes into a URL's path, so it must not be able to lead elsewhere.
fn check_name(name: &str) -> anyhow::Result<&str> {
    anyhow::ensure!(moorline_cluster::is_name(name), "{name:?} is no Kubernetes name");
    Ok(name)
}

fn request(api: Api, namespace: Option<&str>) -> anyhow::Result<Request> {
    let Api { api_version, resource, .. } = api;
    // Only the core group has an `apiVersion` without a slash.
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = match namespace {
        Some(namespace) => format!("namespaces/{}/", check_name(namespace)?),
        None => String::new(),
    };
    Ok(Request::new(format!("/{root}/{api_version}/{scope}{resource}")))
}

/// Turns a refusal into the permission that it stands for.
pub fn explain_error(error: kube::Error, verb: &str, resource: &str, namespace: Option<&str>) -> anyhow::Error {
    let is_forbidden = match &error {
        kube::Error::Api(status) => status.code == 403,
        kube::Error::UpgradeConnection(cause) => cause.to_string().contains("403"),
        _ => false,
    };
    if !is_forbidden {
        return anyhow!("cannot {verb} {resource}: {}", moorline_process::describe(&error));
    }
    match namespace {
        Some(namespace) => {
            anyhow!("you lack the permission to {verb} {resource} in namespace {}", shell_word(namespace))
        }
        None => anyhow!("you lack the permission to {verb} {resource} cluster-wide"),
    }
}

impl ClusterArgs {
    async fn client_config(&self) -> anyhow::Result<kube::Config> {
        let options = KubeConfigOptions { context: self.context.clone(), ..KubeConfigOptions::default() };
        if let Some(path) = &self.kubeconfig {
            Ok(kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?)
        } else if self.context.is_some() {
            Ok(kube::Config::from_kubeconfig(&options).await?)
        } else {
            Ok(kube::Config::infer().await?)
        }
    }
}

impl Cluster {
    pub async fn connect(target: &ClusterArgs) -> anyhow::Result<Self> {
        let config =
            target.client_config().await.context("cannot find a cluster; set KUBECONFIG or pass --kubeconfig")?;
        let namespace = target.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self { client: config.try_into()?, namespace, only_namespace: target.namespace.clone() })
    }

    /// Gives `None` for what does not exist. The other arguments are for the message of a refusal.
    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        verb: &str,
        api: Api,
        namespace: Option<&str>,
    ) -> anyhow::Result<Option<Value>> {
        let answer = tokio::time::timeout(TIMEOUT, self.client.request(request)).await;
        match answer.context("the API server does not answer")? {
            Ok(object) => Ok(Some(object)),
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            Err(error) => Err(explain_error(error, verb, api.resource, namespace)),
        }
    }

    pub async fn get(&self, api: Api, namespace: Option<&str>, name: &str) -> anyhow::Result<Option<Value>> {
        let request = request(api, namespace)?.get(check_name(name)?, &GetParams::default())?;
        self.send(request, "get", api, namespace).await
    }

    /// The list is empty for a resource that the cluster does not have.
    pub async fn list(&self, api: Api, namespace: Option<&str>, labels: &str) -> anyhow::Result<Vec<Value>> {
        self.list_with(api, namespace, ListParams::default().labels(labels)).await
    }

    /// The same as [`Self::list`], with each object read into its type.
    pub async fn list_as<T: DeserializeOwned + Default>(
        &self,
        api: Api,
        namespace: Option<&str>,
        labels: &str,
    ) -> anyhow::Result<Vec<T>> {
        self.list(api, namespace, labels).await?.iter().map(parse).collect()
    }

    /// The running pod whose first address this is.
    pub async fn pod_at(&self, address: IpAddr, namespace: Option<&str>) -> anyhow::Result<Option<Pod>> {
        let params = ListParams::default().fields(&format!("status.podIP={address}"));
        let listed = self.list_with(Kind::Pod.api(), namespace, params).await?;
        let pods: Vec<Pod> = listed.iter().map(parse).collect::<anyhow::Result<_>>()?;
        Ok(pods.into_iter().find(|pod| !pod.has_ended() && !pod.spec.host_network))
    }

    async fn list_with(&self, api: Api, namespace: Option<&str>, params: ListParams) -> anyhow::Result<Vec<Value>> {
        let mut items = Vec::new();
        let mut params = params.limit(PAGE_SIZE);
        loop {
            let request = request(api, namespace)?.list(&params)?;
            let Some(mut page) = self.send(request, "list", api, namespace).await? else { return Ok(items) };
            if let Some(more) = page["items"].as_array_mut() {
                items.append(more);
            }
            match page["metadata"]["continue"].as_str() {
                None | Some("") => return Ok(items),
                Some(token) => params = params.continue_token(token),
            }
        }
    }

    /// The pods of every namespace that Moorline has injected.
    pub async fn injected_pods(&self) -> anyhow::Result<Vec<Pod>> {
        self.list_as(Kind::Pod.api(), None, &format!("{}=moorline", keys::MANAGED_BY)).await
    }

    pub async fn installed_webhooks(&self) -> anyhow::Result<Vec<Value>> {
        self.list(Api::MUTATING_WEBHOOKS, None, "app.kubernetes.io/name=moorline").await
    }

    /// The Service of the installed chart. It is found through the webhook configuration, which no tenant can plant.
    pub async fn installed_service(&self) -> anyhow::Result<Option<Name>> {
        let installed = self.installed_webhooks().await?;
        let service =
            installed.first().and_then(|configuration| configuration.pointer("/webhooks/0/clientConfig/service"));
        let Some(service) = service else { return Ok(None) };
        let field = |name: &str| service[name].as_str().unwrap_or_default();
        Ok(Some(Name::new(field("namespace"), field("name"))))
    }

    /// The running pods of the installed chart's Service.
    pub async fn replicas(&self, service: &Name) -> anyhow::Result<Vec<Pod>> {
        let namespace = Some(service.namespace.as_str());
        let service = self.get(SERVICES, namespace, &service.name).await?.context("the chart's Service is missing")?;
        let service: Service = parse(&service)?;
        let mut replicas = Vec::new();
        for pod in self.list(Kind::Pod.api(), namespace, "app.kubernetes.io/name=moorline").await? {
            let pod: Pod = parse(&pod)?;
            if service.selects(&pod.metadata) && pod.status.container_statuses.iter().any(|status| status.ready) {
                replicas.push(pod);
            }
        }
        Ok(replicas)
    }

    /// The values of the installed chart.
    pub async fn installed_config(&self) -> anyhow::Result<Config> {
        let service = self.installed_service().await?.context("Moorline's chart is not installed in this cluster")?;
        // The chart gives its ConfigMap the name of the webhook's Service.
        let config_map = self.get(Api::CONFIG_MAPS, Some(&service.namespace), &service.name).await?.unwrap_or_default();
        let values = config_map["data"]["values.json"].as_str().context("the chart's ConfigMap is missing")?;
        Config::from_values(serde_json::from_str(values)?).map_err(anyhow::Error::msg)
    }

    pub async fn installed_config_or_default(&self) -> Config {
        match self.installed_config().await {
            Ok(config) => config,
            Err(error) => {
                output::note(&format!("note: judging by the chart's defaults, as {error:#}; --values gives others"));
                Config::default()
            }
        }
    }

    /// Lists what `check` looks at. An object that another workload has made is left to its maker.
    pub async fn inventory(&self, namespace: Option<&str>) -> anyhow::Result<Vec<Listed>> {
        let mut objects = Vec::new();
        let mut add =
            |api: Api, values: Vec<Value>| objects.extend(values.into_iter().map(|value| Listed { api, value }));

        for kind in Kind::ALL {
            let listed = self.list(kind.api(), namespace, "").await;
            let mut workloads = if kind == Kind::Rollout { or_none(listed) } else { listed? };
            workloads.retain(|object| !is_made_by_a_workload(object) && !has_ended(object));
            add(kind.api(), workloads);
        }
        add(SERVICES, self.list(SERVICES, namespace, "").await?);
        add(NETWORK_POLICIES, or_none(self.list(NETWORK_POLICIES, namespace, "").await));
        for kind in resources::Kind::ALL {
            let api = kind.api();
            add(api, or_none(self.list(api, namespace, "").await));
        }
        let namespaces = match namespace {
            Some(name) => self.get(NAMESPACES, None, name).await.map(Vec::from_iter),
            None => self.list(NAMESPACES, None, "").await,
        };
        add(NAMESPACES, or_none(namespaces));
        Ok(objects)
    }
}

/// A user may lack the right to list some kinds, and the check is still worth having without them.
fn or_none(listed: anyhow::Result<Vec<Value>>) -> Vec<Value> {
    listed.unwrap_or_else(|error| {
        output::note(&format!("note: the check is incomplete, as {error:#}"));
        Vec::new()
    })
}

fn is_made_by_a_workload(object: &Value) -> bool {
    let Some(owners) = object["metadata"]["ownerReferences"].as_array() else { return false };
    owners.iter().any(|owner| {
        let api_version = owner["apiVersion"].as_str().unwrap_or_default();
        Kind::of(api_version, owner["kind"].as_str().unwrap_or_default()).is_some()
    })
}

fn has_ended(object: &Value) -> bool {
    matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}
