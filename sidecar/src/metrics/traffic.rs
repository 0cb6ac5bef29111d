//! Who has called this pod and whom it has called, with the last failure of each, for `moorline graph` and `explain`.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock, Mutex, MutexGuard, PoisonError},
};

use moorline_model::{
    contract::traffic::{Calls, Counts, Ends, Failure, RECENT_MINUTES, Traffic},
    text::quoting::truncate,
};
use tokio::time::Instant;

pub static TRAFFIC: LazyLock<Tallies> = LazyLock::new(Tallies::new);

/// Past one of these limits, the tally that was used longest ago goes. Addresses have a limit of their own, so that no
/// scanner and no crawler can push a service out.
const MAX_SERVICES: usize = 2048;
const MAX_ADDRESSES: usize = 256;
/// A cause can quote a path or a certificate.
const MAX_CAUSE: usize = 400;
/// One more than the whole minutes, for the minute that has begun.
const MINUTES_KEPT: u64 = RECENT_MINUTES + 1;

pub struct Tallies {
    started: Instant,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    services: Table,
    addresses: Table,
    /// This counts every use.
    clock: u64,
    has_dropped_any: bool,
}

/// Each tally is kept with the time of its last use.
type Table = HashMap<Ends, (Tally, u64)>;

/// Counts the calls between two ends.
#[derive(Clone)]
pub struct Tally {
    started: Instant,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    total: Counts,
    /// Each minute since the start has its number beside its counts, and takes the place of an earlier one.
    minutes: [(u64, Counts); MINUTES_KEPT as usize],
    last_failure: Option<(Instant, Failure)>,
    last_audited_minute: Option<u64>,
}

impl Tallies {
    fn new() -> Self {
        Self { started: Instant::now(), tables: Mutex::default() }
    }

    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, ends: Ends) -> Tally {
        let Tables { services, addresses, clock, has_dropped_any } = &mut *self.tables();
        let (table, limit) = match ends {
            Ends::FromService { .. } | Ends::ToService(_) => (services, MAX_SERVICES),
            Ends::FromAddress { .. } | Ends::ToAddress(_) => (addresses, MAX_ADDRESSES),
        };
        *clock += 1;
        if let Some((tally, last_used)) = table.get_mut(&ends) {
            *last_used = *clock;
            return tally.clone();
        }
        if table.len() >= limit {
            let oldest = table.values().map(|(_, last_used)| *last_used).min();
            table.retain(|_, (_, last_used)| Some(*last_used) != oldest);
            *has_dropped_any = true;
        }
        let tally = Tally { started: self.started, state: Arc::default() };
        table.insert(ends, (tally.clone(), *clock));
        tally
    }

    pub fn report(&self) -> Traffic {
        let seconds = self.started.elapsed().as_secs();
        let tables = self.tables();
        let mut calls = Vec::new();
        for (ends, (tally, _)) in tables.services.iter().chain(&tables.addresses) {
            calls.push(tally.report(ends, seconds / 60));
        }
        Traffic {
            seconds,
            recent_seconds: seconds.min(RECENT_MINUTES * 60 + seconds % 60),
            is_audited: false,
            is_incomplete: tables.has_dropped_any,
            calls,
        }
    }
}

impl Tally {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn add(&self, counts: Counts) {
        let now = self.started.elapsed().as_secs() / 60;
        let state = &mut *self.state();
        state.total += counts;
        let (minute, of_minute) = &mut state.minutes[(now % MINUTES_KEPT) as usize];
        if *minute != now {
            (*minute, *of_minute) = (now, Counts::default());
        }
        *of_minute += counts;
    }

    /// Calls are counted when they begin, as some last for days.
    pub fn note_connection(&self) {
        self.add(Counts { connections: 1, ..Counts::default() });
    }

    pub fn note_request(&self) {
        self.add(Counts { requests: 1, ..Counts::default() });
    }

    /// Gives whether this is the first such call of the minute. Only that is worth a line in the log.
    pub fn note_audited(&self) -> bool {
        self.add(Counts { audited: 1, ..Counts::default() });
        let this_minute = Some(self.started.elapsed().as_secs() / 60);
        std::mem::replace(&mut self.state().last_audited_minute, this_minute) != this_minute
    }

    /// The call has arrived, and the app has answered it with an error.
    pub fn note_error_of_app(&self) {
        self.add(Counts { errors: 1, ..Counts::default() });
    }

    /// The call has got as far as the app.
    pub fn note_passed(&self) {
        if let Some((_, failure)) = &mut self.state().last_failure {
            failure.has_passed_since = true;
        }
    }

    pub fn note_denied(&self, cause: &str) {
        self.add(Counts { denied: 1, ..Counts::default() });
        self.remember(cause, true);
    }

    pub fn note_undelivered(&self, cause: &str) {
        self.add(Counts { errors: 1, ..Counts::default() });
        self.remember(cause, false);
    }

    fn remember(&self, cause: &str, is_denial: bool) {
        let last_failure = &mut self.state().last_failure;
        let has_passed_before = last_failure.as_ref().is_some_and(|(_, earlier)| earlier.has_passed_since);
        let failure =
            Failure { cause: truncate(cause, MAX_CAUSE).into(), is_denial, has_passed_before, ..Failure::default() };
        *last_failure = Some((Instant::now(), failure));
    }

    fn report(&self, ends: &Ends, this_minute: u64) -> Calls {
        let state = self.state();
        let mut recent = Counts::default();
        for (minute, counts) in state.minutes {
            if minute + MINUTES_KEPT > this_minute {
                recent += counts;
            }
        }
        let mut last_failure = None;
        if let Some((at, failure)) = &state.last_failure {
            last_failure = Some(Failure { seconds_ago: at.elapsed().as_secs(), ..failure.clone() });
        }
        Calls { ends: ends.clone(), total: state.total, recent, last_failure }
    }
}

#[cfg(test)]
mod tests {
    use std::{net::SocketAddr, time::Duration};

    use super::*;

    fn api() -> Ends {
        Ends::ToService("api".into())
    }

    #[tokio::test(start_paused = true)]
    async fn the_recent_counts_cover_the_span_that_the_report_names() {
        let tallies = Tallies::new();
        for _ in 0..1000 {
            tallies.of(api()).note_request();
            tokio::time::advance(Duration::from_secs(1)).await;
        }
        let report = tallies.report();
        assert_eq!((report.seconds, report.recent_seconds), (1000, 340));
        assert_eq!((report.calls[0].total.requests, report.calls[0].recent.requests), (1000, 340));

        tokio::time::advance(Duration::from_secs(600)).await;
        assert_eq!(tallies.report().calls[0].recent.requests, 0);
    }

    #[tokio::test]
    async fn a_flood_of_addresses_stays_within_its_limit_and_pushes_out_no_service() {
        let tallies = Tallies::new();
        tallies.of(api()).note_connection();
        assert!(!tallies.report().is_incomplete);
        for port in 0..5000 {
            tallies.of(Ends::ToAddress(SocketAddr::from(([192, 0, 2, 1], port)))).note_connection();
        }
        let report = tallies.report();
        assert_eq!((report.calls.len(), report.is_incomplete), (MAX_ADDRESSES + 1, true));
        assert!(report.calls.iter().any(|calls| calls.ends == api()));
    }

    #[tokio::test(start_paused = true)]
    async fn one_audited_call_a_minute_is_logged() {
        let tally = Tallies::new().of(api());
        assert_eq!([tally.note_audited(), tally.note_audited()], [true, false]);
        tokio::time::advance(Duration::from_secs(60)).await;
        assert!(tally.note_audited());
    }

    #[tokio::test]
    async fn a_failure_tells_whether_calls_pass_around_it() {
        let tallies = Tallies::new();
        let tally = tallies.of(api());
        let passes = || {
            let failure = tallies.report().calls.remove(0).last_failure.unwrap();
            (failure.has_passed_before, failure.has_passed_since)
        };
        tally.note_denied("no");
        assert_eq!(passes(), (false, false));
        tally.note_passed();
        assert_eq!(passes(), (false, true));
        tally.note_denied("no");
        assert_eq!(passes(), (true, false));
    }
}
