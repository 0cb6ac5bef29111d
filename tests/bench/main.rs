//! The benchmarks. Each part measures Moorline beside a peer or a floor, in turns, and adds its rows to a file.
//! `make bench` runs them.

#![allow(clippy::unwrap_used)]

mod admission;
mod connection;
mod layer_seven;
mod ready;
mod report;
mod scale;
mod sidecar;
mod startup;

fn main() {
    match std::env::args().nth(1).unwrap_or_default().as_str() {
        "admission" => admission::measure(),
        "startup" => startup::measure(),
        "scale" => scale::measure(),
        "sidecar" => sidecar::measure(),
        "http" => layer_seven::measure(),
        "ready" => ready::measure(),
        "image" => {
            let bytes: f64 = std::io::read_to_string(std::io::stdin()).unwrap().trim().parse().unwrap();
            report::record(
                "The image with gzip, MB",
                &[bytes / 1e6],
                "The budget",
                &[19.0],
                report::Target::AtMost(1.0),
            );
        }
        "report" => report::publish(),
        other => panic!("no part {other:?}: run `make bench`"),
    }
}

/// A line of a process's status, such as `VmRSS`, in MiB.
fn memory(process: &moorline_tests::Process, field: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// Calls `work` for each index, on that many threads, each with a connection of its own.
fn in_parallel<C>(
    indexes: std::ops::Range<usize>,
    threads: usize,
    connect: impl Fn() -> C + Sync,
    work: impl Fn(&mut C, usize) + Sync,
) {
    let next = std::sync::Mutex::new(indexes);
    std::thread::scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                let mut connection = connect();
                loop {
                    let Some(index) = next.lock().unwrap().next() else { break };
                    work(&mut connection, index);
                }
            });
        }
    });
}
