//! Work that goes on in the background of a test.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread::JoinHandle,
    time::Duration,
};

use moorline_tests::*;

/// This sets the rate of the work, and waits for nothing.
const PAUSE: Duration = Duration::from_millis(20);

pub struct Repeated<T> {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<Vec<T>>>,
}

impl<T: Send + 'static> Repeated<T> {
    pub fn start(mut work: impl FnMut() -> T + Send + 'static) -> Self {
        let stop = Arc::new(AtomicBool::new(false));
        let is_stopped = stop.clone();
        let thread = std::thread::spawn(move || {
            let mut outcomes = vec![work()];
            while !is_stopped.load(Relaxed) {
                std::thread::sleep(PAUSE);
                outcomes.push(work());
            }
            outcomes
        });
        Self { stop, thread: Some(thread) }
    }

    /// Gives the outcome of every time, of which there is at least one.
    pub fn finish(mut self) -> Vec<T> {
        self.stop.store(true, Relaxed);
        self.thread.take().unwrap().join().unwrap()
    }
}

impl<T> Drop for Repeated<T> {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
    }
}

/// Calls through each of some sidecars in turn, on new connections.
pub struct Load(Repeated<bool>);

impl Load {
    pub fn through<'a>(callers: impl IntoIterator<Item = &'a Sidecar>) -> Self {
        let ports: Vec<u16> = callers.into_iter().map(|caller| caller.local_port).collect();
        let mut in_turn = ports.into_iter().cycle();
        Self(Repeated::start(move || call(in_turn.next().unwrap(), "load").ends_with(":load")))
    }

    #[track_caller]
    pub fn assert_lossless(self) {
        let outcomes = self.0.finish();
        let failed = outcomes.iter().filter(|succeeded| !**succeeded).count();
        assert_eq!(failed, 0, "of {} calls", outcomes.len());
    }
}
