//! The benchmarks. Each part measures Moorline beside a peer or a floor, in turns, and adds its rows to a file.
//! `make bench` runs them.

#![allow(clippy::unwrap_used)]

mod admission;
mod apps;
mod check;
mod connection;
mod fleet;
mod footprint;
mod layer_seven;
mod load;
mod peers;
mod pods;
mod ready;
mod report;
mod scale;
mod sidecar;
mod stage;
mod startup;
mod usage;

use report::{Target, record};

fn main() {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "admission" => admission::measure(),
        "startup" => startup::measure(),
        "scale" => scale::measure(),
        "fleet" => fleet::measure(),
        "sidecar" => {
            sidecar::measure();
            footprint::of_a_node();
        }
        "http" => {
            layer_seven::measure();
            footprint::with_many_connections();
        }
        "ready" => ready::measure(),
        "check" => check::measure(),
        "image" => {
            let [bytes] = figures_from_a_script();
            record("The image with gzip, MB", &[bytes / 1e6], "The budget", &[20.0], Target::AtMost(1.0));
        }
        "first-run" => {
            let [demo, build] = figures_from_a_script();
            record("`make demo` in a fresh clone, s", &[demo], "A cold release build", &[build], Target::AtMost(0.5));
        }
        "report" => report::publish(),
        other => panic!("no part {other:?}: run `make bench`"),
    }
}

/// Reads numbers from standard input.
fn figures_from_a_script<const N: usize>() -> [f64; N] {
    let input = std::io::read_to_string(std::io::stdin()).unwrap();
    let figures: Vec<f64> = input.split_whitespace().map(|word| word.parse().unwrap()).collect();
    figures.try_into().unwrap()
}
