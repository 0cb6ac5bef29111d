//! The `moorline` command.

mod commands;
mod inventory;
mod live;
mod scope;
mod values;

use std::{io, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use commands::{acl_setup, check, cni, explain, graph, inject, purge, serve};
use moorline::{input, output};
use moorline_process::block_on;
use output::{Report, note, print};

/// A review makes some thousand small allocations, and glibc keeps what a list of pods has freed.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const EXAMPLES: &str = "\
Examples:
  moorline check manifests/                    find mistakes before they are deployed
  helm template ./chart | moorline check -     the same, for a chart
  moorline explain -n books sts/ledger         why does this pod not start?
  moorline explain deploy/web --to api/orders  why does this call fail?
  moorline graph --live --traffic              who calls whom?

Exit codes: 0 fine or only warnings, 1 a finding of severity error, 2 unreadable input or wrong usage.";

#[derive(Parser)]
#[command(name = "moorline", version, about, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Give each workload its verdict, from files or a live cluster
    Check(check::Args),
    /// Print manifests as the webhook would change them
    Inject(inject::Args),
    /// Follow a live pod or one of its calls, and stop at the first broken link
    Explain(explain::Args),
    /// Draw dependencies and the start order, or who has really called whom
    Graph(graph::Args),
    /// Run the webhook and the controller (the chart does this)
    Serve(serve::Args),
    /// Create the policy, auth method and binding rules in Consul (the chart does this)
    AclSetup(acl_setup::Args),
    /// Keep the CNI plugin installed on a node (the chart does this)
    Cni(cni::Args),
    /// The readiness probe of that
    #[command(hide = true)]
    CniReady,
    /// Remove all that this cluster wrote to Consul, once the chart is uninstalled
    Purge(purge::Args),
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  source <(moorline completions bash)")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    let is_plugin = std::env::args_os().next().is_some_and(|path| path.to_string_lossy().ends_with("kubectl-moorline"));
    let matches = Cli::command().bin_name(if is_plugin { "kubectl moorline" } else { "moorline" }).get_matches();
    let cli = Cli::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(cli.command).and_then(print_report) {
        Ok(exit_code) => exit_code,
        Err(error) => {
            note(&format!("error: {}", moorline_process::describe(&*error)));
            ExitCode::from(2)
        }
    }
}

fn print_report(report: Report) -> anyhow::Result<ExitCode> {
    // A reader such as `head` may close the pipe early, and that is no failure.
    if let Err(error) = print(&report.text)
        && error.kind() != io::ErrorKind::BrokenPipe
    {
        anyhow::bail!("cannot write the output: {error}");
    }
    Ok(if report.has_errors { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

fn run(command: Command) -> anyhow::Result<Report> {
    match command {
        Command::Check(args) => check::run(&args),
        Command::Graph(args) => graph::run(&args),
        Command::Inject(args) => inject::run(&args),
        Command::Explain(args) => block_on(explain::run(args)),
        Command::Purge(args) => block_on(purge::run(args)),
        Command::AclSetup(args) => block_on(acl_setup::run(args)).map(|()| Report::default()),
        Command::Cni(args) => block_on(cni::run(args)).map(|()| Report::default()),
        Command::CniReady => moorline_cni::check_ready().map(|()| Report::default()),
        Command::Serve(args) => serve::run(args).map(|()| Report::default()),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "moorline", &mut script);
            Ok(Report { text: String::from_utf8(script)?, has_errors: false })
        }
    }
}
