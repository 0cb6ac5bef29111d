//! `moorline explain` follows a live pod from its injection to its upstreams, or one of its calls to the app that is called.
//! It stops at the first broken link.

mod call;
mod chain;
mod failures;
mod link;
mod render;
mod routes;
mod services;
mod stream;

use std::path::PathBuf;

use anyhow::{Context, bail};
use call::Call;
use chain::Chain;
use http::{HeaderName, HeaderValue, Method};
use moorline_model::{
    checks::call::{Explanation, Target, caller_not_running, follow},
    config::Config,
    consul::catalog::ClusterId,
    contract::{keys, trace::Request},
    kubernetes::{
        Pod,
        workload::{Kind, Workload},
    },
};
use render::{Format, Subject};
use serde_json::Value;

use crate::{
    live::{Cluster, ClusterArgs, parse},
    output::Report,
    values,
};

const EXAMPLES: &str = "\
Examples:
  moorline explain -n books ledger-0                why does this pod not start?
  moorline explain deploy/web --to api:8080/orders  why does this call fail?

Consul is reached as the chart says, through a port-forward if it runs in the cluster. CONSUL_HTTP_ADDR overrides
that, and under ACLs CONSUL_HTTP_TOKEN needs read on nodes and services.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A pod, or a workload, of whose pods the least healthy is taken
    #[arg(value_name = "POD|deploy/NAME|sts/NAME")]
    subject: String,
    /// Follow one call of the pod. No request is sent to the app
    #[arg(long, value_name = "HOST[:PORT][/PATH]")]
    to: Option<Target>,
    /// That request's method
    #[arg(short = 'X', long, default_value = "GET", requires = "to")]
    method: Method,
    /// A header of that request; may be repeated
    #[arg(short = 'H', long, value_name = "NAME: VALUE", value_parser = parse_header, requires = "to")]
    header: Vec<(String, String)>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// The chart's values [default: those installed]
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    #[command(flatten)]
    target: ClusterArgs,
}

fn parse_header(text: &str) -> anyhow::Result<(String, String)> {
    let (name, value) = text.split_once(':').context("expected NAME: VALUE")?;
    HeaderValue::from_str(value.trim())?;
    Ok((name.parse::<HeaderName>()?.to_string(), value.trim().into()))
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

    let raw_pods = if kind == Kind::Pod { vec![object.clone()] } else { pods_of(&cluster, kind, &object).await? };
    let pods: Vec<Pod> = raw_pods.iter().map(parse).collect::<anyhow::Result<_>>()?;
    let mut subject = Subject { name: format!("{} {namespace}/{name}", kind.name()), ..Subject::default() };

    let Some(index) = choose(&pods, args.to.is_some()) else {
        let workload =
            Workload::read(kind, &object, namespace).map_err(|malformed| anyhow::anyhow!(malformed.cause))?;
        let mut chain = Chain::new(&cluster, config);
        chain.follow_template(&workload).await?;
        return Ok(render::report(args.output, &subject, &chain.explanation));
    };
    let pod = &pods[index];
    subject.pod = Some(pod.metadata.path());
    if kind != Kind::Pod {
        let which = if args.to.is_some() { "the healthiest" } else { "the least healthy" };
        subject.choice = Some(format!("{} has {} pod(s); this is {which}.", subject.name, pods.len()));
    }

    let explanation = match &args.to {
        Some(target) => {
            let path = if target.path == "/" { "" } else { &target.path };
            subject.call = Some(format!("{}{path}", target.authority));
            if chain::can_call(pod, &raw_pods[index]) {
                follow_call(&cluster, config.ok().as_ref(), pod, target, &args).await?
            } else {
                caller_not_running(pod)
            }
        }
        None => {
            let mut chain = Chain::new(&cluster, config);
            chain.follow_pod(&raw_pods[index], &pods).await?;
            chain.explanation
        }
    };
    Ok(render::report(args.output, &subject, &explanation))
}

async fn follow_call(
    cluster: &Cluster,
    known_config: Option<&Config>,
    caller: &Pod,
    target: &Target,
    args: &Args,
) -> anyhow::Result<Explanation> {
    let mut headers = args.header.clone();
    if headers.iter().all(|(name, _)| name != "host") {
        headers.push(("host".into(), target.authority.clone()));
    }
    let request = Request { method: args.method.to_string(), path: target.path.clone(), headers };
    Ok(follow(&Call { cluster, known_config, caller, target, request }.facts().await?))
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

/// The index of the pod that says most: one that is not ready, or for a call one that is. One that is terminating or has
/// ended comes last.
fn choose(pods: &[Pod], is_for_a_call: bool) -> Option<usize> {
    (0..pods.len()).min_by_key(|&index| {
        let pod = &pods[index];
        (pod.has_ended(), pod.metadata.deletion_timestamp.is_some(), pod.has_true_condition("Ready") != is_for_a_call)
    })
}

fn cluster_of(pod: &Pod) -> anyhow::Result<ClusterId> {
    ClusterId::parse(pod.metadata.annotation(keys::CLUSTER).unwrap_or_default()).map_err(anyhow::Error::msg)
}
