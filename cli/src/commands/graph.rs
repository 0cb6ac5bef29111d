//! `moorline graph` draws who waits for whom and who calls whom, and gives the order in which workloads can start.
//! With `--traffic` it draws the calls that the sidecars have counted instead.

mod draw;
mod intentions;
mod survey;
mod traffic;

use draw::{Drawing, Health};
use moorline_consul::catalog;
use moorline_model::{
    checks::graph::Graph,
    config::Config,
    consul::catalog::Status,
    kubernetes::{Pod, workload::Kind},
};
use survey::Survey;

use crate::{
    live::{Cluster, tunnel},
    output::{self, Report},
    scope::Scope,
};

const EXAMPLES: &str = "\
Examples:
  moorline graph manifests/
  moorline graph --live -n shop                 with each service's health in Consul
  moorline graph -o dot manifests/ | dot -Tsvg
  moorline graph --live --traffic               who has really called whom
  moorline graph --live --traffic -o intentions the ServiceIntentions that allow those calls";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    /// Ask every sidecar whom it has called, and who has called it
    #[arg(long, requires = "live", conflicts_with = "paths", required_if_eq("output", "intentions"))]
    traffic: bool,
    #[arg(short, long, value_enum, default_value = "tree")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Tree,
    Dot,
    Mermaid,
    Json,
    /// ServiceIntentions that add the calls of --traffic to the existing rules
    Intentions,
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
    if args.traffic {
        return moorline_process::block_on(run_on_traffic(args));
    }
    moorline_process::block_on(args.scope.look(async |inventory, config, cluster| {
        let members =
            inventory.workloads.iter().map(|found| inventory.assess(&found.workload, config).member).collect();
        let graph = Graph::new(members, inventory.services.iter(), config);
        let mut drawing = Drawing::of(&graph);
        if let Some(cluster) = cluster
            && let Err(error) = add_health(&mut drawing, cluster, config).await
        {
            output::note(&format!("note: health is left out, as {error:#}"));
        }
        let text = match args.output {
            Format::Tree | Format::Intentions => output::printable(&drawing.tree()),
            Format::Dot => drawing.dot(),
            Format::Mermaid => drawing.mermaid(),
            Format::Json => drawing.json(),
        };
        Report { text, has_errors: graph.members.iter().any(|member| member.wave.is_none()) }
    }))
}

async fn run_on_traffic(args: &Args) -> anyhow::Result<Report> {
    let (cluster, config) = args.scope.cluster_alone().await?;
    let pods: Vec<Pod> = cluster.list_as(Kind::Pod.api(), cluster.only_namespace.as_deref(), "").await?;
    let survey = Survey::take(&cluster, &pods, &config).await;
    let text = match args.output {
        Format::Tree => output::printable(&traffic::tree(&survey)),
        Format::Dot => traffic::dot(&survey),
        Format::Mermaid => traffic::mermaid(&survey),
        Format::Json => traffic::json(&survey),
        Format::Intentions => intentions::yaml(&cluster, &survey, &config).await?,
    };
    Ok(Report { text, has_errors: false })
}

async fn add_health(drawing: &mut Drawing, cluster: &Cluster, config: &Config) -> anyhow::Result<()> {
    let consul = tunnel::reach_consul(cluster, Some(config)).await?;
    for node in &mut drawing.nodes {
        for name in &node.names {
            let listed: Vec<catalog::Health> =
                catalog::list(&consul.send(&catalog::Health::of_service(name, "")).await?)?;
            let passing = listed.iter().filter(|health| health.status() == Status::Passing).count();
            node.health.insert(name.clone(), Health { passing, instances: listed.len() });
        }
    }
    Ok(())
}
