//! Times each change of a pod until it has reached each of its callers.

use std::{sync::Mutex, time::Instant};

use bytes::Bytes;

pub struct Changes {
    /// The latest change of each service.
    latest: Vec<Mutex<Option<Change>>>,
    delays: Mutex<Vec<f64>>,
}

struct Change {
    made_at: Instant,
    /// An answer that has this many passing instances shows the change.
    passing: usize,
    /// The first answer that has shown it. Most callers get these very bytes, which then need not be searched.
    answer: Bytes,
}

impl Changes {
    pub fn of_services(count: usize) -> Self {
        Self { latest: (0..count).map(|_| Mutex::default()).collect(), delays: Mutex::default() }
    }

    pub fn note_made(&self, service: usize, made_at: Instant, passing: usize) {
        *self.latest[service].lock().unwrap() = Some(Change { made_at, passing, answer: Bytes::new() });
    }

    /// `last_seen` is one caller's own note of the change that it has counted last.
    pub fn note_answer(&self, service: usize, answer: &Bytes, last_seen: &mut Option<Instant>) {
        let Some(change) = &mut *self.latest[service].lock().unwrap() else { return };
        if change.answer != answer {
            if String::from_utf8_lossy(answer).matches(r#""status":"passing""#).count() != change.passing {
                return;
            }
            change.answer = Bytes::copy_from_slice(answer);
        }
        if last_seen.replace(change.made_at) != Some(change.made_at) {
            self.delays.lock().unwrap().push(change.made_at.elapsed().as_secs_f64());
        }
    }

    pub fn arrivals(&self) -> usize {
        self.delays.lock().unwrap().len()
    }

    /// Gives the delays in seconds, and forgets the changes.
    pub fn take_delays(&self) -> Vec<f64> {
        for change in &self.latest {
            *change.lock().unwrap() = None;
        }
        std::mem::take(&mut self.delays.lock().unwrap())
    }
}
