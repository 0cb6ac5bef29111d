//! `moorline explain` follows a live pod from its injection to its upstreams, and stops at the first broken link.

mod chain;
mod link;
mod routes;
mod stream;

use std::path::PathBuf;

use anyhow::{Context, bail};
use chain::Chain;
use moorline_model::{
    consul::catalog::ClusterId,
    contract::keys,
    kubernetes::{
        Pod,
        workload::{Kind, Workload},
    },
};
use serde_json::Value;

use crate::{
    live::{Cluster, ClusterArgs, parse},
    output::Report,
    values,
};

const EXAMPLES: &str = "\
Examples:
  moorline explain -n books ledger-0
  moorline explain deploy/web

Consul is reached as the chart says, through a port-forward if it runs in the cluster. CONSUL_HTTP_ADDR overrides
that, and under ACLs CONSUL_HTTP_TOKEN needs read on nodes and services.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pod, or a workload, of whose pods the least healthy is taken
    #[arg(value_name = "POD|deploy/NAME|sts/NAME")]
    subject: String,
    /// The chart's values [default: those installed]
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    #[command(flatten)]
    target: ClusterArgs,
}

fn parse_subject(subject: &str) -> anyhow::Result<(Kind, &str)> {
    let (kind, name) = subject.split_once('/').unwrap_or(("pod", subject));
    let kind = match kind.split('.').next().unwrap_or_default().to_ascii_lowercase().as_str() {
        "po" | "pod" | "pods" => Kind::Pod,
        "deploy" | "deployment" | "deployments" => Kind::Deployment,
        "sts" | "statefulset" | "statefulsets" => Kind::StatefulSet,
        "ds" | "daemonset" | "daemonsets" => Kind::DaemonSet,
        "rs" | "replicaset" | "replicasets" => Kind::ReplicaSet,
        "job" | "jobs" => Kind::Job,
        _ => bail!("cannot explain a {kind:?}: expected POD, or deploy/, sts/, ds/, rs/ or job/ and a name"),
    };
    Ok((kind, name))
}

pub async fn run(args: Args) -> anyhow::Result<Report> {
    let (kind, name) = parse_subject(&args.subject)?;
    let cluster = Cluster::connect(&args.target).await?;
    let namespace = cluster.namespace.as_str();

    let object = cluster.get(kind.api(), Some(namespace), name).await?;
    let object = object
        .with_context(|| format!("there is no {} {name} in namespace {namespace}; -n names another", kind.name()))?;
    let config =
        if args.values.is_empty() { cluster.installed_config().await } else { Ok(values::load(&args.values)?) };

    let mut chain = Chain::new(&cluster, config);
    if kind == Kind::Pod {
        chain.follow_pod(&object).await?;
        return Ok(chain.report);
    }
    let workload = Workload::read(kind, &object, namespace).map_err(|malformed| anyhow::anyhow!(malformed.cause))?;
    let pods = pods_of(&cluster, kind, &object).await?;
    match least_healthy(&pods) {
        Some(pod) => {
            chain.say(&format!(
                "{} {namespace}/{name} has {} pod(s); this is the least healthy.",
                kind.name(),
                pods.len()
            ));
            chain.follow_pod(pod).await?;
        }
        None => chain.follow_template(&workload).await?,
    }
    Ok(chain.report)
}

async fn pods_of(cluster: &Cluster, kind: Kind, workload: &Value) -> anyhow::Result<Vec<Value>> {
    let mut selector = Vec::new();
    if let Some(labels) = workload["spec"]["selector"]["matchLabels"].as_object() {
        for (key, value) in labels {
            selector.push(format!("{key}={}", value.as_str().unwrap_or_default()));
        }
    }
    let mut pods = cluster.list(Kind::Pod.api(), Some(&cluster.namespace), &selector.join(",")).await?;
    pods.retain(|pod| match pod["metadata"]["ownerReferences"].as_array() {
        Some(owners) => owners.iter().any(|owner| stands_for(owner, kind, workload)),
        None => false,
    });
    Ok(pods)
}

/// Whether a pod's owner is the workload, or one of its ReplicaSets.
fn stands_for(owner: &Value, kind: Kind, workload: &Value) -> bool {
    // A Deployment's ReplicaSets are named after it, with a hash.
    if kind == Kind::Deployment
        && let Some((stem, _hash)) = owner["name"].as_str().unwrap_or_default().rsplit_once('-')
    {
        return owner["kind"] == "ReplicaSet" && workload["metadata"]["name"] == stem;
    }
    owner["uid"] == workload["metadata"]["uid"]
}

/// A pod that is not ready comes first. One that is terminating or has ended comes last, as it says little.
fn least_healthy(pods: &[Value]) -> Option<&Value> {
    pods.iter().min_by_key(|raw| {
        let pod: Pod = parse(raw).ok()?;
        Some((pod.has_ended(), pod.metadata.deletion_timestamp.is_some(), pod.has_true_condition("Ready")))
    })
}

fn cluster_of(pod: &Pod) -> anyhow::Result<ClusterId> {
    ClusterId::parse(pod.metadata.annotation(keys::CLUSTER).unwrap_or_default()).map_err(anyhow::Error::msg)
}
