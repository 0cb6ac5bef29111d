//! moorline-sidecar: a Consul Connect proxy at layer 4.

mod book;
mod certificate;
mod connections;
mod discovery;
mod dns;
mod endpoint;
mod identity;
mod inbound;
mod lifecycle;
mod metrics;
mod outbound;
mod policy;
mod probes;
mod proxy;
mod relay;
mod scrape;
mod transparent;
mod upstream;
mod watches;
mod wire;

use std::process::ExitCode;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let outcome = match std::env::args_os().nth(1) {
        None => proxy::run().await,
        Some(argument) if argument == "await" => lifecycle::await_start().await,
        Some(argument) => {
            println!(
                "moorline-sidecar {}: takes its settings from the variables that Moorline's webhook sets",
                env!("CARGO_PKG_VERSION")
            );
            println!(
                "  moorline-sidecar        run the proxy\n  moorline-sidecar await  return once the running proxy's \
                 listeners are up"
            );
            return ExitCode::from(if argument == "--version" || argument == "--help" { 0 } else { 2 });
        }
    };
    outcome.inspect_err(|error| eprintln!("error: {error:#}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
