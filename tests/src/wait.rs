//! Waits on conditions.

use std::{
    sync::LazyLock,
    time::{Duration, Instant},
};

/// `LAB_PATIENCE`, in seconds, makes a failing test fail sooner.
static PATIENCE: LazyLock<Duration> = LazyLock::new(|| {
    Duration::from_secs(std::env::var("LAB_PATIENCE").map_or(120, |seconds| seconds.parse().expect("a number")))
});
const POLL: Duration = Duration::from_millis(40);

/// Repeats `probe` until it gives a value, and gives that value.
#[track_caller]
pub fn until<T>(what: &str, probe: impl FnMut() -> Option<T>) -> T {
    poll(*PATIENCE, what, probe)
}

/// Waits until a condition holds.
#[track_caller]
pub fn soon(what: &str, mut holds: impl FnMut() -> bool) {
    until(what, || holds().then_some(()));
}

/// Waits for a condition that the product promises within a bound. It fails only if a probe that began after the bound
/// still says no.
#[track_caller]
pub fn within(seconds: u64, what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    poll(Duration::from_secs(seconds), what, || holds().then_some(()));
    println!("{what}: after {:.1} s", started.elapsed().as_secs_f32());
}

#[track_caller]
fn poll<T>(patience: Duration, what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        let began = started.elapsed();
        if let Some(value) = probe() {
            return value;
        }
        assert!(began < patience, "not within {patience:?}: {what}");
        // An expensive probe is repeated less often, so that it does not starve what it waits for.
        let probe_took = started.elapsed() - began;
        std::thread::sleep((2 * probe_took).clamp(POLL, 8 * POLL));
    }
}
