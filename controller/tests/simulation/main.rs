//! Drives the planner through seeded histories of lagging watches, failed and late writes, tampering and restarts. The
//! cluster has pods in the mesh, catalog-only pods, and Services that catalog sync exports, all under names that
//! overlap. `HISTORIES` sets how many histories are played.

mod consul;
mod expected;
mod history;
mod kubernetes;

use std::{sync::Mutex, thread};

use history::History;

/// With this many, most histories see each pod created, started and replaced.
const STEPS: usize = 400;

/// How often the histories have come to the cases that they are there for.
#[derive(Debug, Default)]
struct Coverage {
    meshed_pods_started: usize,
    catalog_only_gates_opened: usize,
    synced_entries: usize,
    endpoints_left_to_their_pod: usize,
}

fn play(seed: u64, coverage: &Mutex<Coverage>) {
    let mut history = History::new(seed);
    history.run_with_faults(STEPS);
    history.settle();

    let exports = expected::assert_catalog_is_right(&history.kubernetes, &history.consul);
    expected::assert_gates_are_open(&history.kubernetes);

    let writes_before = history.writes;
    history.restart();
    history.settle();
    assert_eq!(history.writes, writes_before, "a restart at rest wrote something");

    let mut coverage = coverage.lock().expect("counting cannot fail");
    coverage.meshed_pods_started += history.started.len();
    coverage.catalog_only_gates_opened += history.catalog_only_gates_opened;
    coverage.synced_entries += exports.entries.len();
    coverage.endpoints_left_to_their_pod += exports.left_to_their_pod;
}

#[test]
fn every_history_ends_with_the_right_catalog_and_no_pod_starts_or_turns_ready_too_soon() {
    let histories: usize =
        std::env::var("HISTORIES").map_or(3000, |count| count.parse().expect("HISTORIES is a number"));
    let coverage = Mutex::new(Coverage::default());
    let threads = thread::available_parallelism().map_or(1, usize::from);
    thread::scope(|scope| {
        for first_seed in 0..threads {
            let coverage = &coverage;
            scope.spawn(move || {
                for seed in (first_seed..histories).step_by(threads) {
                    let outcome = std::panic::catch_unwind(|| play(seed as u64, coverage));
                    assert!(outcome.is_ok(), "the history with seed {seed} has failed");
                }
            });
        }
    });

    let coverage = coverage.into_inner().expect("no history has failed");
    println!("{coverage:?}");
    assert!(coverage.meshed_pods_started > histories, "the histories show little: {coverage:?}");
    assert!(coverage.catalog_only_gates_opened > histories / 4, "the histories show little: {coverage:?}");
    assert!(coverage.synced_entries > histories / 4, "the histories show little: {coverage:?}");
    assert!(coverage.endpoints_left_to_their_pod > histories / 4, "the histories show little: {coverage:?}");
}
