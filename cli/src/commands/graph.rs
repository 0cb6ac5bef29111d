//! `moorline graph` draws who waits for whom and who calls whom, and gives the order in which workloads can start.

mod draw;

use draw::{Drawing, Health};
use moorline_consul::catalog;
use moorline_model::{checks::graph::Graph, config::Config, consul::catalog::Status};

use crate::{
    live::{Cluster, tunnel},
    output::{self, Report},
    scope::Scope,
};

const EXAMPLES: &str = "\
Examples:
  moorline graph manifests/
  moorline graph --live -n shop                 with each service's health in Consul
  moorline graph -o dot manifests/ | dot -Tsvg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[arg(short, long, value_enum, default_value = "tree")]
    output: Format,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Tree,
    Dot,
    Mermaid,
    Json,
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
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
            Format::Tree => output::printable(&drawing.tree()),
            Format::Dot => drawing.dot(),
            Format::Mermaid => drawing.mermaid(),
            Format::Json => drawing.json(),
        };
        Report { text, has_errors: graph.members.iter().any(|member| member.wave.is_none()) }
    }))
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
