//! `moorline purge`

use std::{fmt::Write, path::PathBuf, time::Duration};

use anyhow::{Context, bail, ensure};
use moorline_consul::{
    Client, Request,
    catalog::{self, Node, NodeServices},
};
use moorline_model::{
    config::Config, consul::catalog::ClusterId, contract::injected_pod::env::CONSUL_ADDRESS, identity::acl,
};
use moorline_process::env;
use moorline_server::installation;
use serde_json::Value;

use crate::{
    live::{Cluster, Target, tunnel},
    output::{self, Report},
    values,
};

/// A controller that still runs puts its entries back within this.
const SETTLING: Duration = Duration::from_secs(5);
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
    #[command(flatten)]
    target: Target,
}

enum Removal {
    Entry {
        node: String,
        id: String,
    },
    Node(String),
    /// What to call it, the API's path for its kind, and its id there.
    Acl(String, &'static str, String),
}

pub async fn run(args: Args) -> anyhow::Result<Report> {
    let mut config = values::load(&args.values)?;
    let (cluster, live) = match &args.cluster_id {
        Some(id) => (ClusterId::parse(id).map_err(anyhow::Error::msg)?, None),
        None => {
            let live = Cluster::connect(&args.target).await?;
            if args.yes {
                let installed =
                    live.installed_webhooks().await.context("cannot tell whether Moorline is still installed")?;
                ensure!(
                    installed.is_empty(),
                    "Moorline is installed, and would put all back: run helm uninstall first"
                );
            }
            let id = installation::cluster_id(&live.client, &config).await;
            (id.context("cannot read the cluster's id; --cluster-id gives it")?, Some(live))
        }
    };
    let is_in_reach = [CONSUL_ADDRESS, "KUBERNETES_SERVICE_HOST"].into_iter().any(|name| env::optional(name).is_some());
    let consul = match live.filter(|_| !is_in_reach) {
        Some(live) => tunnel::reach_consul(&live, Some(&config)).await?,
        None => Client::new(installation::consul_settings(&mut config)?)?,
    };
    let mut report = Report::default();
    for pass in 0..MAX_PASSES {
        let mut removals = entries(&consul, &cluster).await?;
        let has_entries = !removals.is_empty();
        if config.consul.acls.enabled && (!has_entries || !args.yes) {
            removals.extend(acl_objects(&consul, &cluster, &config).await?);
        }
        for removal in &removals {
            if args.yes {
                removal.carry_out(&consul).await.with_context(|| format!("cannot remove {removal}; run this again"))?;
            }
            let _ = writeln!(
                report.text,
                "{} {}",
                if args.yes { "removed" } else { "would remove" },
                output::printable(&removal.to_string())
            );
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

/// A node goes whole, unless someone else has put an entry on it.
async fn entries(consul: &Client, cluster: &ClusterId) -> anyhow::Result<Vec<Removal>> {
    let mut removals = Vec::new();
    for node in catalog::list::<Node>(consul.send(&catalog::nodes_of(cluster)).await?.whole()?)? {
        let held = NodeServices::read(consul.send(&NodeServices::request(&node.name)).await?.whole()?)?.services;
        let ours = held.iter().filter(|instance| cluster.owns(&instance.meta));
        if ours.clone().count() == held.len() {
            removals.push(Removal::Node(node.name));
        } else {
            removals.extend(ours.map(|instance| Removal::Entry { node: node.name.clone(), id: instance.id.clone() }));
        }
    }
    Ok(removals)
}

/// This cluster's tokens; and what `acl-setup` made, unless anyone else has logged in through it.
async fn acl_objects(consul: &Client, cluster: &ClusterId, config: &Config) -> anyhow::Result<Vec<Removal>> {
    let method = &config.consul.acls.auth_method;
    let all = async |request: Request| anyhow::Ok(catalog::list::<Value>(&consul.send(&request).await?)?);
    let tokens = consul.login_tokens(method).await?.into_iter().filter(|token| token.cluster == cluster.to_string());
    let name = |token: &moorline_consul::acl::LoginToken| format!("the token of {}/{}", token.namespace, token.pod);
    let mut removals: Vec<_> = tokens.map(|token| Removal::Acl(name(&token), "acl/token", token.accessor)).collect();
    if all(Request::get("acl/tokens").query("authmethod", method)).await?.len() > removals.len() {
        output::note(&format!("note: the auth method {method} stays, as others have logged in through it"));
        return Ok(removals);
    }
    let role = acl::controller_role(method);
    let kinds = [
        ("auth method", "acl/auth-methods", "acl/auth-method", method, "Name"),
        ("role", "acl/roles", "acl/role", &role, "ID"),
        ("policy", "acl/policies", "acl/policy", &role, "ID"),
    ];
    for (what, list, path, name, key) in kinds {
        let ours = all(Request::get(list))
            .await?
            .into_iter()
            .find(|one| one["Name"] == **name && one["Description"] == acl::DESCRIPTION);
        removals.extend(
            ours.and_then(|one| Some(Removal::Acl(format!("the {what} {name}"), path, one[key].as_str()?.into()))),
        );
    }
    Ok(removals)
}

impl Removal {
    async fn carry_out(&self, consul: &Client) -> Result<(), moorline_consul::Error> {
        match self {
            Self::Entry { node, id } => consul.deregister_service(node, id).await,
            Self::Node(node) => consul.deregister_node(node).await,
            Self::Acl(_, path, id) => consul.delete(path, id).await,
        }
    }
}

impl std::fmt::Display for Removal {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Entry { node, id } => write!(formatter, "{id} from the node {node}"),
            Self::Node(node) => write!(formatter, "the node {node}, with its entries"),
            Self::Acl(what, ..) => what.fmt(formatter),
        }
    }
}
