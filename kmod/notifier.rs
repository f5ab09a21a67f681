// SPDX-License-Identifier: GPL-2.0

//! What a file does as an invalidation starts, and as it ends.
//!
//! This runs from reclaim, the OOM reaper and other processes. It takes only the file's spinlock,
//! and never sleeps or fails. It allocates nothing, except what the kernel takes to queue a signal.
//!
//! One call of another process's can reach any number of files, each through any number of mappings.
//! So each CPU does only [`Limits::foreign_work`] for others during one tick. After that, a file marks a
//! few regions and logs the rest. It *goes deaf*, which ends its subscription until its owner next
//! reads, if it is surplus, if its log is full, or if such calls keep coming. Reclaim and compaction
//! come page after page, so theirs do not count for that.

use crate::{
    doubt::Witness,
    filter::{self, Reason},
    region::Region,
    regions::Outcome,
    settings::Limits,
    span::Span,
    sys::{self, Invalidation, Kind, Tables},
    tally::Tally,
    watcher::Watcher,
};
use core::sync::atomic::Ordering::Relaxed;

/// How many pages are noted for the work of marking one region.
const PAGES_FOR_A_MARK: usize = 8;

/// The work of a call that marks nothing.
const CALL_WORK: usize = 4;

/// How many calls a file takes during one tick from CPUs that are over their budgets.
const MOST_LATE_CALLS: usize = 8;

impl Watcher {
    /// Hears of an invalidation while the old pages are still in place.
    #[inline(always)]
    pub(crate) fn start(&self, invalidation: &Invalidation, tables: Tables<'_>) {
        let Invalidation { key, span, kind } = *invalidation;
        // Nearly all are unmaps, and their copy of this code has no decisions left in it.
        let Kind::Unmap = kind else {
            return self.start_other(key, span, kind, tables);
        };
        let reason = Reason::Unmapped;
        let mark = |whole, region: &mut Region| {
            region.strike(reason, span.clip(whole));
            region.accuse(tables, reason, span.clip(whole));
        };
        self.strike(invalidation, reason, self.limits.strike_marks, mark);
    }

    #[inline(never)]
    fn start_other(&self, key: usize, span: Span, kind: Kind, tables: Tables<'_>) {
        let invalidation = Invalidation { key, span, kind };
        let Some(reason) = filter::reason(&invalidation) else {
            return self.count(Tally::Filtered);
        };
        if self.is_curious.load(Relaxed) || tables.are_foreign() {
            return self.strike_with_care(key, span, kind, tables);
        }
        let mark = |whole, region: &mut Region| region.strike(reason, span.clip(whole));
        self.strike(&invalidation, reason, self.limits.strike_marks, mark);
    }

    /// Takes notes and blames for the regions that ask, and keeps to the budget for another
    /// process's work.
    #[inline(never)]
    fn strike_with_care(&self, key: usize, span: Span, kind: Kind, tables: Tables<'_>) {
        let invalidation = &Invalidation { key, span, kind };
        let reason = filter::reason(invalidation).unwrap_or(Reason::Replaced);
        let is_foreign = tables.are_foreign();
        let Limits {
            strike_marks,
            free_marks,
            noted_pages,
            foreign_work,
            ..
        } = self.limits;
        let is_a_users_call = is_foreign && !sys::is_housekeeping();
        let fee = if is_a_users_call {
            CALL_WORK
        } else {
            self.is_surplus.into()
        };
        let is_overworked = is_foreign && self.cpus.spend(fee) > foreign_work;
        let is_pestered = || is_a_users_call && self.late_calls.add(1) > MOST_LATE_CALLS;
        if is_overworked && self.go_deaf(self.is_surplus || is_pestered()) {
            return;
        }
        let (most, pages) = if is_overworked {
            (free_marks, 0)
        } else {
            (strike_marks, noted_pages)
        };

        let (threat, mut marks) = (filter::threat(kind), 0usize);
        let mut witness = Witness {
            tables,
            pages_left: pages,
        };
        self.strike(invalidation, reason, most, |whole, region| {
            marks = marks.wrapping_add(1);
            let part = span.clip(whole);
            match reason {
                Reason::Unmapped => region.strike(reason, part),
                Reason::Replaced => region.threaten(whole, part, threat, &mut witness),
            }
            region.accuse(witness.tables, reason, part);
        });
        if is_foreign {
            let notes = pages.wrapping_sub(witness.pages_left) / PAGES_FOR_A_MARK;
            let marks = marks.saturating_sub(self.limits.free_marks);
            self.cpus.spend(marks.wrapping_add(notes));
        }
    }

    /// Calls `mark` for at most `most` of the regions that it overlaps, and logs the rest.
    #[inline(always)]
    fn strike(
        &self,
        invalidation: &Invalidation,
        reason: Reason,
        most: usize,
        mark: impl FnMut(Span, &mut Region),
    ) {
        let span = invalidation.span;
        let mut guard = self.lock();
        let state = &mut *guard;
        if filter::will_end(invalidation) {
            state.in_flight.start(&self.solo, invalidation.key, span);
        }
        let outcome = state.regions.strike(span, reason, most, &self.outlet, mark);
        drop(guard);
        if outcome != Outcome::Missed {
            self.announce(reason, outcome);
        }
    }

    #[inline]
    fn announce(&self, reason: Reason, outcome: Outcome) {
        self.count(match reason {
            Reason::Unmapped => Tally::Unmapped,
            Reason::Replaced => Tally::Replaced,
        });
        if outcome == Outcome::Readable {
            self.outlet.wake_waiters();
        }
        if outcome != Outcome::Merged {
            self.outlet.signal();
        }
    }

    /// Takes every region for struck, and so needs to hear no more. It does that if it `must`, or if
    /// its log is full. Returns whether it has.
    #[cold]
    fn go_deaf(&self, must: bool) -> bool {
        let mut state = self.lock();
        let is_due = must || state.regions.is_log_full();
        let Some(subscription) = state.subscription.take_if(|_| is_due) else {
            return false;
        };
        state.is_deaf = true;
        let outcome = state.regions.strike_everything(&self.outlet);
        drop((state, subscription));
        // The ends of those that are under way may now be lost.
        self.ended.wake_all();
        self.announce(Reason::Replaced, outcome);
        true
    }

    /// Hears that they are gone, unless the subscription or the address space ends first.
    #[inline(never)]
    pub(crate) fn end(&self, invalidation: &Invalidation) {
        let has_started = filter::reason(invalidation).is_some() && filter::will_end(invalidation);
        if has_started && !self.end_alone(invalidation.key) {
            self.lock().in_flight.end(invalidation.key);
            self.ended.wake_all();
        }
    }

    /// A shortcut for [`Self::end`], which is still due if this returns false.
    #[inline]
    pub(crate) fn end_alone(&self, key: usize) -> bool {
        let was_alone = self.solo.end(key);
        if was_alone {
            self.ended.wake_all();
        }
        was_alone
    }
}
