//! The latest ranges that a transport's own hooks have seen, to tell which changes they missed.
//!
//! The hooks run inside `munmap` and `free`, so recording takes no lock and allocates nothing.

use std::{
    cell::Cell,
    ops::Range,
    sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed},
};
use ummunotify_report::verdict::misses;

thread_local! {
    static IS_US: Cell<bool> = const { Cell::new(false) };
}

/// Runs `tell`, which calls the transport's hooks for a change that they have not seen by themselves.
#[inline]
pub(super) fn as_ourselves(tell: impl FnOnce()) {
    let matters = misses::are_any_listed();
    let mark = |is_us| matters.then(|| IS_US.set(is_us));
    mark(true);
    tell();
    mark(false);
}

const SLOTS: u64 = 256;

/// A position in the log.
pub(crate) type Moment = u64;

pub(crate) struct HookLog {
    ranges: [[AtomicUsize; 2]; SLOTS as usize],
    now: AtomicU64,
    /// No call of a hook before this moment is for a change that we have yet to hear of.
    drained_at: AtomicU64,
}

impl HookLog {
    pub(crate) const fn new() -> Self {
        let ranges = [const { [const { AtomicUsize::new(0) }; 2] }; SLOTS as usize];
        Self { ranges, now: AtomicU64::new(0), drained_at: AtomicU64::new(0) }
    }

    pub(super) fn now(&self) -> Moment {
        self.now.load(Relaxed)
    }

    /// Records that the hooks have seen `range` go.
    pub(crate) fn note(&self, range: Range<usize>) {
        if misses::are_any_listed() && !IS_US.get() {
            misses::note_release(&range);
        }
        self.record(range, super::Watcher::get().is_some_and(|it| !it.monitor.changed()));
    }

    /// `is_quiet` says that no event is waiting.
    fn record(&self, range: Range<usize>, is_quiet: bool) {
        let moment = self.now.fetch_add(1, Relaxed);
        let [start, end] = &self.ranges[(moment % SLOTS) as usize];
        start.store(range.start, Relaxed);
        end.store(range.end, Relaxed);
        if is_quiet {
            self.drained_at.store(moment, Relaxed);
        }
    }

    /// What the hooks have seen go around `part`, since the last time that no event was waiting.
    pub(super) fn around(&self, part: &Range<usize>) -> Option<Range<usize>> {
        let now = self.now();
        let mut seen = (self.drained_at.load(Relaxed).max(now.saturating_sub(SLOTS))..now)
            .map(|at| self.at(at));
        seen.find(|seen| seen.start <= part.start && part.end <= seen.end)
    }

    fn at(&self, moment: Moment) -> Range<usize> {
        let [start, end] = &self.ranges[(moment % SLOTS) as usize];
        start.load(Relaxed)..end.load(Relaxed)
    }

    /// Whether the hooks surely saw nothing of `range` after `since`. It is false if we cannot tell.
    pub(super) fn missed(&self, range: &Range<usize>, since: Moment) -> bool {
        let now = self.now();
        let oldest = now.saturating_sub(SLOTS);
        let overlaps = |moment: Moment| {
            let seen = self.at(moment);
            seen.start < range.end && range.start < seen.end
        };
        since.max(self.drained_at.load(Relaxed)) >= oldest
            && !(since.max(oldest)..now).rev().any(overlaps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_calls_after_the_watch_began_count() {
        let log = HookLog::new();
        log.record(0..10, true);
        assert!(
            !log.missed(&(5..6), 0) && log.missed(&(5..6), log.now()) && log.missed(&(10..20), 0)
        );
    }

    #[test]
    fn a_log_that_overflows_while_an_event_waits_proves_nothing() {
        let log = HookLog::new();
        (0..1000).for_each(|_| log.record(0..1, true));
        assert!(log.missed(&(5..6), 0));
        (0..1000).for_each(|_| log.record(0..1, false));
        assert!(!log.missed(&(5..6), 0));
    }
}
