//! Reads a running cluster with the user's own kubeconfig, and says which permission is missing.

pub mod tunnel;

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, anyhow};
use kube::{
    api::{GetParams, ListParams},
    config::{KubeConfigOptions, Kubeconfig},
    core::Request,
};
use moorline_model::{
    checks::layer_seven,
    config::Config,
    kubernetes::workload::{self, Kind},
    text::quoting::shell_word,
};
use serde_json::Value;

use crate::output;

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(clap::Args)]
pub struct Target {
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

/// An `apiVersion` and a resource.
pub type Resource<'a> = (&'a str, &'a str);

pub const WEBHOOKS: Resource<'static> = ("admissionregistration.k8s.io/v1", "mutatingwebhookconfigurations");

pub struct Cluster {
    pub client: kube::Client,
    pub namespace: String,
}

pub fn parse<T: serde::de::DeserializeOwned + Default>(object: &Value) -> anyhow::Result<T> {
    workload::read(object, "")
        .map_err(|bad| anyhow::anyhow!("cannot understand the API server at {}: {}", bad.pointer, bad.cause))
}

/// Names go into URL paths.
fn check_name(name: &str) -> anyhow::Result<&str> {
    anyhow::ensure!(moorline_cluster::is_name(name), "{name:?} is no Kubernetes name");
    Ok(name)
}

fn request((api_version, resource): Resource<'_>, namespace: Option<&str>) -> anyhow::Result<Request> {
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let scope = namespace.map(check_name).transpose()?.map(|namespace| format!("namespaces/{namespace}/"));
    Ok(Request::new(format!("/{root}/{api_version}/{}{resource}", scope.unwrap_or_default())))
}

/// Turns a refusal into the permission that it stands for.
pub fn explain_error(error: kube::Error, verb: &str, resource: &str, namespace: Option<&str>) -> anyhow::Error {
    let is_forbidden = matches!(&error, kube::Error::Api(status) if status.code == 403)
        || matches!(&error, kube::Error::UpgradeConnection(cause) if cause.to_string().contains("403"));
    match namespace.map(shell_word) {
        _ if !is_forbidden => anyhow!("cannot {verb} {resource}: {}", moorline_process::describe(&error)),
        Some(namespace) => anyhow!("you lack the permission to {verb} {resource} in namespace {namespace}"),
        None => anyhow!("you lack the permission to {verb} {resource} cluster-wide"),
    }
}

impl Cluster {
    pub async fn connect(target: &Target) -> anyhow::Result<Self> {
        let options = KubeConfigOptions { context: target.context.clone(), ..KubeConfigOptions::default() };
        let config = async {
            anyhow::Ok(match (&target.kubeconfig, &target.context) {
                (Some(path), _) => kube::Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &options).await?,
                (None, Some(_)) => kube::Config::from_kubeconfig(&options).await?,
                (None, None) => kube::Config::infer().await?,
            })
        };
        let config = config.await.context("cannot find a cluster; set KUBECONFIG or pass --kubeconfig")?;
        let namespace = target.namespace.clone().unwrap_or_else(|| config.default_namespace.clone());
        Ok(Self { client: config.try_into()?, namespace })
    }

    /// `None` for what does not exist.
    async fn send(
        &self,
        request: http::Request<Vec<u8>>,
        verb: &str,
        resource: &str,
        namespace: Option<&str>,
    ) -> anyhow::Result<Option<Value>> {
        match tokio::time::timeout(TIMEOUT, self.client.request(request))
            .await
            .context("the API server does not answer")?
        {
            Err(kube::Error::Api(status)) if status.code == 404 => Ok(None),
            outcome => outcome.map(Some).map_err(|error| explain_error(error, verb, resource, namespace)),
        }
    }

    pub async fn get(
        &self,
        resource: Resource<'_>,
        namespace: Option<&str>,
        name: &str,
    ) -> anyhow::Result<Option<Value>> {
        self.send(
            request(resource, namespace)?.get(check_name(name)?, &GetParams::default())?,
            "get",
            resource.1,
            namespace,
        )
        .await
    }

    /// Empty for a resource that the cluster does not have.
    pub async fn list(
        &self,
        resource: Resource<'_>,
        namespace: Option<&str>,
        labels: &str,
    ) -> anyhow::Result<Vec<Value>> {
        let (mut items, mut params) = (Vec::new(), ListParams::default().labels(labels).limit(500));
        while let Some(mut page) =
            self.send(request(resource, namespace)?.list(&params)?, "list", resource.1, namespace).await?
        {
            items.append(page["items"].as_array_mut().unwrap_or(&mut Vec::new()));
            let Some(token) = page["metadata"]["continue"].as_str().filter(|token| !token.is_empty()) else { break };
            params = params.continue_token(token);
        }
        Ok(items)
    }

    pub async fn installed_webhooks(&self) -> anyhow::Result<Vec<Value>> {
        self.list(WEBHOOKS, None, "app.kubernetes.io/name=moorline").await
    }

    /// The values of the installed chart. They are found through the webhook configuration, which unlike a
    /// ConfigMap no tenant can plant.
    pub async fn installed_config(&self) -> anyhow::Result<Config> {
        let installed = self.installed_webhooks().await?;
        let service =
            installed.first().and_then(|configuration| configuration.pointer("/webhooks/0/clientConfig/service"));
        let service = service.context("Moorline's chart is not installed in this cluster")?;
        let stored = self
            .get(("v1", "configmaps"), service["namespace"].as_str(), service["name"].as_str().unwrap_or_default())
            .await?;
        let text = stored
            .as_ref()
            .and_then(|map| map["data"]["values.json"].as_str())
            .context("the chart's ConfigMap is missing")?;
        Config::from_values(serde_json::from_str(text)?).map_err(anyhow::Error::msg)
    }

    pub async fn installed_config_or_default(&self) -> Config {
        let noted = |error: &anyhow::Error| {
            output::note(&format!("note: judging by the chart's defaults, as {error:#}; --values gives others"))
        };
        self.installed_config().await.inspect_err(noted).unwrap_or_default()
    }

    /// What `check` looks at, each with its `apiVersion` and `kind`. An object that another workload made is left
    /// to its maker.
    pub async fn inventory(&self, namespace: Option<&str>) -> anyhow::Result<Vec<(&'static str, &'static str, Value)>> {
        let workloads = Kind::ALL.map(|kind| (kind.api(), kind != Kind::Rollout));
        let others = [
            (("v1", "Service", "services"), true),
            (("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies"), false),
        ];
        let custom =
            layer_seven::KINDS.map(|(kind, resource, _)| (("consul.hashicorp.com/v1alpha1", kind, resource), false));
        let do_without = |error: anyhow::Error| {
            output::note(&format!("note: the check is incomplete, as {error:#}"));
            Vec::new()
        };
        let mut objects = Vec::new();
        for ((api_version, kind, resource), is_needed) in workloads.into_iter().chain(others).chain(custom) {
            let listed = self.list((api_version, resource), namespace, "").await;
            let listed = if is_needed { listed? } else { listed.unwrap_or_else(do_without) };
            let is_workload = Kind::of(api_version, kind).is_some();
            objects.extend(
                listed
                    .into_iter()
                    .filter(|object| !is_workload || !is_made_or_ended(object))
                    .map(|object| (api_version, kind, object)),
            );
        }
        let namespaces = match namespace {
            Some(name) => self.get(("v1", "namespaces"), None, name).await.map(Vec::from_iter),
            None => self.list(("v1", "namespaces"), None, "").await,
        };
        objects.extend(namespaces.unwrap_or_else(do_without).into_iter().map(|object| ("v1", "Namespace", object)));
        Ok(objects)
    }
}

fn is_made_or_ended(object: &Value) -> bool {
    let is_workload = |owner: &Value| {
        Kind::of(owner["apiVersion"].as_str().unwrap_or_default(), owner["kind"].as_str().unwrap_or_default()).is_some()
    };
    object["metadata"]["ownerReferences"].as_array().is_some_and(|owners| owners.iter().any(is_workload))
        || matches!(object["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))
}
