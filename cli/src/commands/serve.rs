//! `moorline serve` loads the chart's values, and runs the webhook, the controller and the discovery stream.

use std::path::PathBuf;

use moorline_server::Options;

use crate::values;

#[derive(clap::Args)]
#[command(
    after_help = "Consul is set by CONSUL_HTTP_ADDR and the other CONSUL_* variables, else by consul.address in the \
     values."
)]
pub struct Args {
    /// The chart's values, as YAML or JSON
    #[arg(long, value_name = "FILE")]
    values: Option<PathBuf>,
    /// The name of the webhook's Service and of the Lease; the CA's Secret is NAME-ca
    #[arg(long, default_value = "moorline")]
    name: String,
    /// Where those are
    #[arg(long, env = "POD_NAMESPACE", default_value = "default")]
    namespace: String,
    /// A further name or address for the serving certificate
    #[arg(long, value_name = "HOST")]
    host: Vec<String>,
    /// For admission reviews, over HTTPS
    #[arg(long, default_value_t = 8443)]
    port: u16,
    /// For /healthz, /readyz and /metrics
    #[arg(long, default_value_t = 8080)]
    status_port: u16,
    /// For the sidecars' discovery streams [default: 8444, or any free port if that is taken]
    #[arg(long, value_name = "PORT")]
    discovery_port: Option<u16>,
    /// Where new pods ask for their stream [default: each --host, else the Service]
    #[arg(long, value_name = "HOST:PORT")]
    discovery_address: Vec<String>,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    // With a delay, freed memory goes back only at a later allocation, which never comes in a replica at rest.
    mimalloc::option_set(mimalloc::sys::mi_option_purge_delay, 0);

    let config = values::load(args.values.as_slice())?;
    let options = Options {
        name: args.name,
        namespace: args.namespace,
        extra_hosts: args.host,
        webhook_port: args.port,
        status_port: args.status_port,
        discovery_port: args.discovery_port,
        discovery_addresses: args.discovery_address,
    };
    moorline_server::run(config, options)
}
