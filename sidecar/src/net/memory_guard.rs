//! Keeps stalled connections from getting the sidecar killed for memory.
//!
//! The kernel buffers 100 KiB and more for each receiver that does not read, and no setting makes that small enough for
//! thousands of them. So when the limit is near, the connections that have stalled for longest are reset.
//!
//! Only a connection's own task can look at its sockets. Connections therefore stand in a queue by their last progress,
//! and the guard asks those at its front. Until they have answered, the others pause, so that buffers grow no further.
//!
//! Senders can also fill thousands of sockets faster than the sidecar finds out which of them stall. As a last resort, a
//! connection with much to read is then reset at once.
//!
//! An HTTP connection also holds buffers on the heap. The cgroup cannot say when enough of those have been freed, as the
//! allocator keeps them for a while. So HTTP connections have a guard of their own, which also watches how much of the
//! heap is in use.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    task::{Context, Poll, Waker},
    time::{Duration, Instant},
};

use super::{
    cgroup::{Cgroup, Pressure},
    heap,
};

pub static GUARD: LazyLock<MemoryGuard> = LazyLock::new(|| MemoryGuard::new(Cgroup::own()));
pub static HTTP_GUARD: LazyLock<MemoryGuard> =
    LazyLock::new(|| MemoryGuard { watches_heap: true, ..MemoryGuard::new(Cgroup::own()) });

/// While bytes move, the cgroup is read this often. Loopback brings about 10 MiB in that time.
const BUSY_PERIOD: Duration = Duration::from_millis(5);
/// A sender can still fill the buffers of a connection that has stalled, which wakes nobody.
const IDLE_PERIOD: Duration = Duration::from_millis(250);
/// Each reading that is critical asks this many more connections, and each of those reads again.
const ASKED_AT_ONCE: usize = 2;

pub struct MemoryGuard {
    cgroup: Option<Cgroup>,
    watches_heap: bool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    pressure: Pressure,
    read_at: Option<Instant>,
    last_number: u64,
    /// The lowest number is the connection that has made no progress for longest.
    queue: BTreeMap<u64, Waker>,
    /// These have left the queue, and have yet to answer.
    asked: BTreeSet<u64>,
}

impl MemoryGuard {
    pub(super) fn new(cgroup: Option<Cgroup>) -> Self {
        Self { cgroup, watches_heap: false, state: Mutex::default() }
    }

    pub async fn run(&self) {
        loop {
            tokio::time::sleep(IDLE_PERIOD).await;
            self.check(&mut self.state());
        }
    }

    pub(super) fn pressure(&self) -> Pressure {
        self.state().pressure
    }

    /// Whether memory is far enough from its limit for what only makes things faster.
    pub fn has_room(&self) -> bool {
        let mut state = self.state();
        self.check_if_due(&mut state);
        state.pressure == Pressure::Low
    }

    pub fn place(&self) -> Place<'_> {
        Place { guard: self, number: None }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn check_if_due(&self, state: &mut State) {
        if state.read_at.is_none_or(|read_at| read_at.elapsed() >= BUSY_PERIOD) {
            self.check(state);
        }
    }

    /// The rest of the limit is for the kernel's sockets, and for the gaps between what is in use.
    fn pressure_on_heap(&self) -> Pressure {
        let Some(limit) = self.cgroup.as_ref().and_then(Cgroup::limit) else { return Pressure::Low };
        match heap::bytes_in_use() {
            in_use if in_use > limit / 2 => Pressure::Critical,
            in_use if in_use > limit / 16 * 7 => Pressure::High,
            _ => Pressure::Low,
        }
    }

    /// Reads the cgroup, and asks the front of the queue if memory must be freed.
    fn check(&self, state: &mut State) {
        state.pressure = self.cgroup.as_ref().map_or(Pressure::Low, Cgroup::pressure);
        if self.watches_heap {
            state.pressure = state.pressure.max(self.pressure_on_heap());
        }
        state.read_at = Some(Instant::now());
        if state.pressure < Pressure::Critical {
            return;
        }
        for _ in 0..ASKED_AT_ONCE {
            if let Some((number, waker)) = state.queue.pop_first() {
                state.asked.insert(number);
                waker.wake();
            }
        }
    }
}

/// One connection's place in the queue.
pub struct Place<'a> {
    guard: &'a MemoryGuard,
    /// This is `None` while the kernel is known to hold nothing for the connection.
    number: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub enum Verdict {
    GoOn,
    Reset,
}

/// What the kernel holds for one connection.
pub trait Buffers {
    /// Whether a receiver has left bytes waiting.
    fn are_stalled(&self) -> bool;
    /// Whether the sidecar has yet to read more than a small request.
    fn have_backlog(&self) -> bool;
}

impl Place<'_> {
    /// This is called before the connection copies anything.
    pub fn poll_verdict(&mut self, context: &mut Context<'_>, buffers: &impl Buffers) -> Poll<Verdict> {
        let mut state = self.guard.state();
        self.guard.check_if_due(&mut state);
        if state.pressure == Pressure::Extreme && buffers.have_backlog() {
            return Poll::Ready(Verdict::Reset);
        }

        if let Some(number) = self.number
            && state.asked.remove(&number)
        {
            // Those that were asked before may have freed enough.
            self.guard.check(&mut state);
            if state.pressure < Pressure::Critical {
                state.queue.insert(number, context.waker().clone());
            } else if buffers.are_stalled() {
                return Poll::Ready(Verdict::Reset);
            } else {
                self.number = None;
            }
        }
        if state.asked.is_empty() {
            return Poll::Ready(Verdict::GoOn);
        }
        // Those that are asked have been woken, so they run before this task runs again.
        context.waker().wake_by_ref();
        Poll::Pending
    }

    /// Moves the connection to the back of the queue.
    pub fn note_progress(&mut self, context: &Context<'_>) {
        let mut state = self.guard.state();
        self.leave(&mut state);
        state.last_number += 1;
        let number = state.last_number;
        state.queue.insert(number, context.waker().clone());
        self.number = Some(number);
    }

    fn leave(&mut self, state: &mut State) {
        if let Some(number) = self.number.take() {
            state.queue.remove(&number);
            state.asked.remove(&number);
        }
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        self.leave(&mut self.guard.state());
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::net::cgroup::tests::FakeCgroup;

    #[derive(PartialEq)]
    enum Kernel {
        Empty,
        Stalled,
        Backlog,
    }

    impl Buffers for Kernel {
        fn are_stalled(&self) -> bool {
            *self == Self::Stalled
        }

        fn have_backlog(&self) -> bool {
            *self == Self::Backlog
        }
    }

    fn verdict(place: &mut Place<'_>, kernel: Kernel) -> Poll<Verdict> {
        place.poll_verdict(&mut Context::from_waker(Waker::noop()), &kernel)
    }

    fn after_progress(guard: &MemoryGuard) -> Place<'_> {
        let mut place = guard.place();
        place.note_progress(&Context::from_waker(Waker::noop()));
        place
    }

    fn run_short(fake: &FakeCgroup, guard: &MemoryGuard) {
        fake.set_mebibytes(8, 0, 95);
        guard.check(&mut guard.state());
    }

    #[test]
    fn the_longest_stall_is_reset_first_and_no_more_than_is_needed() {
        let fake = FakeCgroup::new();
        let guard = MemoryGuard::new(Some(fake.cgroup()));
        let [mut slow, mut oldest, mut next] = [(); 3].map(|()| after_progress(&guard));
        slow.note_progress(&Context::from_waker(Waker::noop()));

        run_short(&fake, &guard);
        assert_eq!(verdict(&mut slow, Kernel::Stalled), Poll::Pending);
        assert_eq!(verdict(&mut oldest, Kernel::Stalled), Poll::Ready(Verdict::Reset));
        drop(oldest);

        fake.set_mebibytes(8, 0, 80);
        assert_ne!(verdict(&mut next, Kernel::Stalled), Poll::Ready(Verdict::Reset));
        assert_eq!(verdict(&mut slow, Kernel::Stalled), Poll::Ready(Verdict::GoOn));

        run_short(&fake, &guard);
        assert_eq!(verdict(&mut next, Kernel::Stalled), Poll::Ready(Verdict::Reset));
    }

    #[test]
    fn a_backlog_is_reset_only_as_a_last_resort() {
        let fake = FakeCgroup::new();
        let guard = MemoryGuard::new(Some(fake.cgroup()));
        run_short(&fake, &guard);
        assert_eq!(verdict(&mut guard.place(), Kernel::Backlog), Poll::Ready(Verdict::GoOn));

        fake.set_mebibytes(8, 0, 110);
        guard.check(&mut guard.state());
        assert_eq!(verdict(&mut guard.place(), Kernel::Backlog), Poll::Ready(Verdict::Reset));
        assert_eq!(verdict(&mut guard.place(), Kernel::Empty), Poll::Ready(Verdict::GoOn));
    }

    #[test]
    fn an_idle_connection_is_spared_and_one_that_ends_holds_nobody_up() {
        let fake = FakeCgroup::new();
        let guard = MemoryGuard::new(Some(fake.cgroup()));
        let [ended, mut idle] = [(); 2].map(|()| after_progress(&guard));

        run_short(&fake, &guard);
        drop(ended);
        assert_eq!(verdict(&mut idle, Kernel::Empty), Poll::Ready(Verdict::GoOn));
    }
}
