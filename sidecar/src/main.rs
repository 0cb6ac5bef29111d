//! moorline-sidecar: a Consul Connect proxy.

use std::process::ExitCode;

use mimalloc::MiMalloc;
use stats_alloc::StatsAlloc;

/// The memory guard needs to know how much of the heap is in use.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<MiMalloc> = &moorline_sidecar::HEAP;

const USAGE: &str = concat!(
    "moorline-sidecar ",
    env!("CARGO_PKG_VERSION"),
    ": takes its settings from the variables that Moorline's webhook sets\n",
    "  moorline-sidecar        run the proxy\n",
    "  moorline-sidecar await  return once the running proxy's listeners are up"
);

fn main() -> ExitCode {
    let outcome = match std::env::args_os().nth(1) {
        None => moorline_sidecar::run(),
        Some(argument) if argument == "await" => moorline_sidecar::await_start(),
        Some(argument) => {
            println!("{USAGE}");
            let was_asked_for = argument == "--version" || argument == "--help";
            return if was_asked_for { ExitCode::SUCCESS } else { ExitCode::from(2) };
        }
    };
    if let Err(error) = outcome {
        eprintln!("error: {error:#}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
