//! `moorline check`

mod inventory;
mod judge;
mod render;

use std::path::PathBuf;

use anyhow::ensure;
use inventory::Inventory;
use moorline_model::config::Config;

use crate::{
    Report, input,
    live::{Cluster, Target},
    values,
};

const EXAMPLES: &str = "\
Examples:
  moorline check manifests/
  helm template ./chart | moorline check --values moorline-values.yaml -
  moorline check -o github manifests/     annotate a pull request
  moorline check --live                   every namespace of the current cluster
  moorline check --live new-service.yaml  what would applying this break?";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Manifests; - is standard input
    #[arg(value_name = "FILE|DIR|-", required_unless_present = "live")]
    paths: Vec<PathBuf>,
    /// Check the running cluster, or the files against it
    #[arg(long)]
    live: bool,
    /// The chart's values, to judge as the installed webhook would [with --live: those installed]
    #[arg(long, value_name = "FILE")]
    values: Vec<PathBuf>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    target: Target,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
    let mut config = values::load(&args.values)?;
    let sources = input::gather(&args.paths)?;
    let mut inventory = Inventory::default();
    let nowhere = input::Source::decode("the cluster".into(), b"")?;
    let mut namespace = args.target.namespace.clone().unwrap_or_else(|| "default".into());
    if args.live {
        namespace = crate::block_on(read_cluster(args, &nowhere, &mut inventory, &mut config))?;
    }
    let mut objects = 0;
    for source in &sources {
        for document in source.documents() {
            for object in input::objects(source, &document?)? {
                inventory.add(&object, &namespace, true)?;
                objects += 1;
            }
        }
    }
    ensure!(objects > 0 || args.paths.is_empty(), "the input holds no Kubernetes object");

    inventory.resolve_references();
    let results = judge::all(&inventory, &config, !args.paths.is_empty());
    let text = match args.output {
        Format::Text => render::text(&results, crate::wants_colour()),
        Format::Json => render::json(&results),
        Format::Github => render::github(&results),
    };
    Ok(Report { text, has_errors: results.findings().any(|located| located.finding.is_error()) })
}

/// Gives the namespace for objects that name none.
async fn read_cluster<'a>(
    args: &Args,
    nowhere: &'a input::Source,
    inventory: &mut Inventory<'a>,
    config: &mut Config,
) -> anyhow::Result<String> {
    let cluster = Cluster::connect(&args.target).await?;
    if args.values.is_empty() {
        *config = cluster.installed_config_or_default().await;
    }
    for (api_version, kind, value) in cluster.inventory(args.target.namespace.as_deref()).await? {
        let (api_version, kind) = (api_version.into(), kind.into());
        inventory.add(
            &input::Object { source: nowhere, lines: Default::default(), at: String::new(), api_version, kind, value },
            "",
            false,
        )?;
    }
    Ok(cluster.namespace)
}
