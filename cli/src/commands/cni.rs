//! `moorline cni` keeps the CNI plugin installed on one node.

use std::path::PathBuf;

use moorline_cluster::Name;
use moorline_cni::{Installation, Options};

#[derive(clap::Args)]
pub struct Args {
    /// The node's folder of CNI plugins
    #[arg(long, value_name = "DIR")]
    bin_dir: PathBuf,
    /// The node's folder of network configurations
    #[arg(long, value_name = "DIR")]
    net_dir: PathBuf,
    /// The folder under which those two are mounted
    #[arg(long, value_name = "DIR", default_value = "/host")]
    root: PathBuf,
    /// Leave the configurations alone, as Multus calls the plugin
    #[arg(long)]
    multus: bool,
    /// The node that this runs on
    #[arg(long, env = "NODE_NAME")]
    node: String,
    /// The DaemonSet, with whose deletion the plugin is removed
    #[arg(long)]
    name: String,
    /// Its namespace
    #[arg(long, env = "POD_NAMESPACE")]
    namespace: String,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    moorline_process::start_logging_from_env()?;
    let plugin = std::env::current_exe()?.with_file_name("connect-init");
    let installation = Installation::new(plugin, &args.root, &args.bin_dir, &args.net_dir, !args.multus);
    moorline_cni::run(Options { installation, node: args.node, daemon_set: Name::new(&args.namespace, &args.name) })
        .await
}
