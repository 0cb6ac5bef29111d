//! `moorline check` gives each workload its verdict, and shows the lines that its findings are about.

mod audit;
mod by_selector;
mod callers;
mod cilium;
mod discovery;
mod hand_over;
mod judge;
mod preflight;
mod render;

use crate::{
    output::{self, Report},
    scope::Scope,
};

const EXAMPLES: &str = "\
Examples:
  moorline check manifests/
  helm template ./chart | moorline check --values moorline-values.yaml -
  moorline check --strict manifests/      fail on warnings too
  moorline check -o github manifests/     annotate a pull request
  moorline check --live                   every namespace of the current cluster
  moorline check --live new-service.yaml  what would applying this break?";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    #[command(flatten)]
    scope: Scope,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    /// Exit with 1 on a warning too. The annotation moorline.dev/accept: CODE accepts one on one object
    #[arg(long)]
    strict: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// Annotations for GitHub Actions
    Github,
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
    moorline_process::block_on(args.scope.look(async |inventory, config, cluster| {
        let has_files = !args.scope.paths.is_empty();
        let mut results = judge::all(inventory, config, has_files);
        if !has_files && let Some(cluster) = cluster {
            let mut found = preflight::findings(cluster, inventory, config).await;
            found.extend(discovery::findings(cluster, config).await);
            found.extend(audit::findings(cluster, inventory, config).await);
            if results.workloads.iter().any(|judged| judged.assessment.is_redirected) {
                found.extend(cilium::finding(cluster).await);
            }
            results.others.extend(found.into_iter().map(|finding| judge::Located { finding, lines: Vec::new() }));
        }
        let text = match args.output {
            Format::Text => render::text(&results, output::wants_colour()),
            Format::Json => render::json(&results, inventory),
            Format::Github => render::github(&results),
        };
        Report { text, has_errors: results.findings().any(|located| args.strict || located.finding.is_error()) }
    }))
}
