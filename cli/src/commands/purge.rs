//! `moorline purge` removes all that one cluster has written to Consul.

use std::{fmt::Write, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use moorline_consul::{
    Client, Request,
    catalog::{self, Node, NodeServices},
};
use moorline_model::{
    checks::discovery, config::Config, consul::catalog::ClusterId, contract::injected_pod::env::CONSUL_ADDRESS,
    identity::acl, kubernetes::Pod,
};
use moorline_process::env;
use moorline_server::installation;
use serde_json::Value;

use crate::{
    live::{Cluster, ClusterArgs, tunnel},
    output::{self, Report},
    values,
};

/// A controller that still runs puts its entries back within this time.
const SETTLING: Duration = Duration::from_secs(5);
/// Six passes take the 30 s for which an uninstalled controller's pod may still run.
const MAX_PASSES: usize = 6;

const EXAMPLES: &str = "\
Examples:
  moorline purge --values my-values.yaml          list what would be removed
  moorline purge --values my-values.yaml --yes    remove it

Consul is set by CONSUL_HTTP_ADDR and the other CONSUL_* variables, else by the values. Under ACLs the token needs write
on nodes, services and acl.";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// The chart's values
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    /// For a cluster that is gone: the end of its nodes' names in Consul
    #[arg(long, value_name = "ID")]
    cluster_id: Option<String>,
    /// Remove, and not only list
    #[arg(long)]
    yes: bool,
    /// Remove even while meshed pods run, whose calls then fail
    #[arg(long, requires = "yes")]
    force: bool,
    #[command(flatten)]
    target: ClusterArgs,
}

enum Removal {
    Entry {
        node: String,
        id: String,
    },
    Node(String),
    Acl {
        description: String,
        /// The API's path for objects of its kind.
        path: &'static str,
        id: String,
    },
}

pub async fn run(args: Args) -> anyhow::Result<Report> {
    let mut config = values::load(&args.values)?;
    let cluster;
    let mut live = None;
    if let Some(id) = &args.cluster_id {
        cluster = ClusterId::parse(id).map_err(anyhow::Error::msg)?;
    } else {
        let connected = live.insert(Cluster::connect(&args.target).await?);
        if args.yes {
            ensure_uninstalled(connected).await?;
        }
        if args.yes && !args.force {
            ensure_no_meshed_pods(connected).await?;
        }
        let id = installation::cluster_id(&connected.client, &config).await;
        cluster = id.context("cannot read the cluster's id; --cluster-id gives it")?;
    }
    let consul = reach_consul(live.as_ref(), &mut config).await?;
    let mut report = Report::default();
    for pass in 0..MAX_PASSES {
        let mut removals = entries(&consul, &cluster).await?;
        let has_entries = !removals.is_empty();
        // The ACL objects go last, so that a controller which still runs shows itself by its entries first.
        if config.consul.acls.enabled && (!has_entries || !args.yes) {
            removals.extend(acl_objects(&consul, &cluster, &config).await?);
        }
        for removal in &removals {
            if args.yes {
                removal.carry_out(&consul).await.with_context(|| format!("cannot remove {removal}; run this again"))?;
            }
            let verb = if args.yes { "removed" } else { "would remove" };
            let _ = writeln!(report.text, "{verb} {}", output::printable(&removal.to_string()));
        }
        if !args.yes || !has_entries {
            let end = if !args.yes && !removals.is_empty() {
                "--yes removes these."
            } else if pass == 0 && removals.is_empty() {
                "Nothing to remove."
            } else {
                "Done."
            };
            let _ = writeln!(report.text, "Cluster {cluster}: {end}");
            return Ok(report);
        }
        tokio::time::sleep(SETTLING).await;
    }
    bail!("the entries of cluster {cluster} keep coming back: stop its Moorline controller first")
}

async fn ensure_uninstalled(live: &Cluster) -> anyhow::Result<()> {
    let installed = live.installed_webhooks().await.context("cannot tell whether Moorline is still installed")?;
    ensure!(installed.is_empty(), "Moorline is installed, and would put all back: run helm uninstall first");
    Ok(())
}

async fn ensure_no_meshed_pods(live: &Cluster) -> anyhow::Result<()> {
    let pods = live.injected_pods().await.context("cannot tell whether meshed pods still run; --force does not ask")?;
    let running: Vec<&Pod> = pods.iter().filter(|pod| !pod.has_ended()).collect();
    ensure!(
        running.is_empty(),
        "these pods are still in the mesh, and their calls would fail without the entries: {}\n\
         recreate them, which takes them out of the mesh, or pass --force",
        discovery::listed(&running)
    );
    Ok(())
}

async fn reach_consul(live: Option<&Cluster>, config: &mut Config) -> anyhow::Result<Client> {
    let has_own_address = env::optional(CONSUL_ADDRESS).is_some();
    let runs_in_the_cluster = env::optional("KUBERNETES_SERVICE_HOST").is_some();
    match live {
        Some(live) if !has_own_address && !runs_in_the_cluster => tunnel::reach_consul(live, Some(config)).await,
        _ => Client::new(installation::consul_settings(config)?),
    }
}

/// A node goes whole, unless someone else has put an entry on it.
async fn entries(consul: &Client, cluster: &ClusterId) -> anyhow::Result<Vec<Removal>> {
    let mut removals = Vec::new();
    let nodes: Vec<Node> = catalog::list(consul.send(&catalog::nodes_of(cluster)).await?.whole()?)?;
    for node in nodes {
        let reply = consul.send(&NodeServices::request(&node.name)).await?;
        let instances = NodeServices::read(reply.whole()?)?.services;
        if instances.iter().all(|instance| cluster.owns(&instance.meta)) {
            removals.push(Removal::Node(node.name));
            continue;
        }
        for instance in instances.into_iter().filter(|instance| cluster.owns(&instance.meta)) {
            removals.push(Removal::Entry { node: node.name.clone(), id: instance.id });
        }
    }
    Ok(removals)
}

/// This cluster's tokens, and also what `acl-setup` has made, unless anyone else has logged in through that.
async fn acl_objects(consul: &Client, cluster: &ClusterId, config: &Config) -> anyhow::Result<Vec<Removal>> {
    let method = &config.consul.acls.auth_method;
    let mut removals = Vec::new();
    for token in consul.login_tokens(method).await? {
        if token.cluster == cluster.to_string() {
            let description = format!("the token of {}/{}", token.namespace, token.pod);
            removals.push(Removal::Acl { description, path: "acl/token", id: token.accessor });
        }
    }
    let all_tokens: Vec<Value> =
        catalog::list(&consul.send(&Request::get("acl/tokens").query("authmethod", method)).await?)?;
    if all_tokens.len() > removals.len() {
        output::note(&format!("note: the auth method {method} stays, as others have logged in through it"));
        return Ok(removals);
    }

    let role = acl::controller_role(method);
    if find_ours(consul, "acl/auth-methods", method).await?["Name"].is_string() {
        let description = format!("the auth method {method}");
        removals.push(Removal::Acl { description, path: "acl/auth-method", id: method.clone() });
    }
    if let Some(id) = find_ours(consul, "acl/roles", &role).await?["ID"].as_str() {
        removals.push(Removal::Acl { description: format!("the role {role}"), path: "acl/role", id: id.into() });
    }
    if let Some(id) = find_ours(consul, "acl/policies", &role).await?["ID"].as_str() {
        removals.push(Removal::Acl { description: format!("the policy {role}"), path: "acl/policy", id: id.into() });
    }
    Ok(removals)
}

/// The object of that name in the list at `path` if `acl-setup` has made it, or else null.
async fn find_ours(consul: &Client, path: &'static str, name: &str) -> anyhow::Result<Value> {
    let all: Vec<Value> = catalog::list(&consul.send(&Request::get(path)).await?)?;
    let is_ours = |object: &Value| object["Name"] == name && object["Description"] == acl::DESCRIPTION;
    Ok(all.into_iter().find(is_ours).unwrap_or_default())
}

impl Removal {
    async fn carry_out(&self, consul: &Client) -> Result<(), moorline_consul::Error> {
        match self {
            Self::Entry { node, id } => consul.deregister_service(node, id).await,
            Self::Node(node) => consul.deregister_node(node).await,
            Self::Acl { path, id, .. } => consul.delete(path, id).await,
        }
    }
}

impl std::fmt::Display for Removal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Entry { node, id } => write!(formatter, "{id} from the node {node}"),
            Self::Node(node) => write!(formatter, "the node {node}, with its entries"),
            Self::Acl { description, .. } => description.fmt(formatter),
        }
    }
}
