// SPDX-License-Identifier: GPL-2.0

//! What an address space's watcher does as an invalidation starts, and as it ends.
//!
//! This runs from reclaim, the OOM reaper and other processes. It takes only the watcher's spinlock and
//! those of the waiters that it wakes, and never sleeps or fails. It allocates nothing, except what the
//! kernel takes to queue a signal. [`crate::budget`] bounds its work.

use crate::{
    budget::Allowance,
    cause::Origin,
    counts::Count,
    file_state::FileState,
    filter::{self, Reason},
    frames::Recorder,
    region::Region,
    span::Span,
    sys::{Invalidation, Kind, PageTables},
    watcher::{State, Watcher},
};
use core::sync::atomic::Ordering::Relaxed;

impl Watcher {
    /// Hears of an invalidation while the old pages are still in place.
    #[inline(always)]
    pub(crate) fn start(&self, invalidation: &Invalidation, tables: PageTables<'_>) {
        let Invalidation { key, span, kind } = *invalidation;
        // Nearly all are unmaps, and their copy of this code has no decisions left in it.
        let Kind::Unmap = kind else {
            return self.start_other(key, span, kind, tables);
        };
        let (mut state, reason) = (self.lock(), Reason::Unmapped);
        state.in_flight.start(&self.solo, key, span);
        let origin = Origin {
            tables,
            span,
            reason,
        };
        let is_done = self.mark_overlaps::<true>(&mut state, origin, |whole, region| {
            region.mark(reason, span.clip(whole));
            region.note_cause(origin, whole);
        });
        if !is_done {
            self.mark_in_general(&mut state, origin, kind);
        }
    }

    #[inline(never)]
    fn start_other(&self, key: usize, span: Span, kind: Kind, tables: PageTables<'_>) {
        let invalidation = Invalidation { key, span, kind };
        if filter::reason(&invalidation).is_none() {
            self.filtered.fetch_add(1, Relaxed);
            return self.count_for_the_node(Count::Filtered);
        }
        let (mut state, reason) = (self.lock(), Reason::Replaced);
        if filter::will_end(&invalidation) {
            state.in_flight.start(&self.solo, key, span);
        }
        let origin = Origin {
            tables,
            span,
            reason,
        };
        if state.wants_details || !self.mark_plainly(&mut state, &origin) {
            self.mark_in_general(&mut state, origin, kind);
        }
    }

    #[inline(never)]
    fn mark_plainly(&self, state: &mut State, origin: &Origin<'_>) -> bool {
        let (span, reason) = (origin.span, Reason::Replaced);
        self.mark_overlaps::<true>(state, Origin { reason, ..*origin }, |whole, region| {
            region.mark(reason, span.clip(whole));
        })
    }

    /// Serves any number of files, and takes snapshots and causes for the regions that ask.
    #[inline(never)]
    fn mark_in_general(&self, state: &mut State, origin: Origin<'_>, kind: Kind) {
        let (budgets, Origin { tables, span, .. }) = (&self.budgets, origin);
        let (regions, limits) = (&mut state.regions, &budgets.limits);
        // The free marks would be wasted on one that is sure to be deferred.
        if !regions.deferred.is_empty()
            && !budgets.pay(tables, 0)
            && regions
                .forest
                .has_more_overlaps_than(span, limits.free_marks)
        {
            return regions.defer(span, origin.reason, limits);
        }
        let (threat, pages) = (filter::threat(kind), 0.into());
        let recorder = Recorder {
            tables,
            key: &self.key,
            allowance: &Allowance {
                budgets,
                tables,
                pages,
            },
        };
        self.mark_overlaps::<false>(state, origin, |whole, region| {
            match origin.reason {
                Reason::Unmapped => region.mark(Reason::Unmapped, span.clip(whole)),
                Reason::Replaced => {
                    region.mark_and_record(whole, span.clip(whole), threat, &recorder);
                }
            }
            region.note_cause(origin, whole);
        });
    }

    /// Sees to it that every region that the invalidation overlaps gets an event, and that its file's
    /// counter has moved. It calls `mark` for as many as the budget allows, and defers the rest.
    ///
    /// Most processes have one file, for which `ONE_FILE` is quicker. If this one may have more, it
    /// then does nothing and returns false.
    #[inline(always)]
    fn mark_overlaps<const ONE_FILE: bool>(
        &self,
        state: &mut State,
        origin: Origin<'_>,
        mark: impl FnMut(Span, &mut Region),
    ) -> bool {
        let limits = &self.budgets.limits;
        let mut granted = 0usize;
        let allow_more = || {
            let done = granted.wrapping_add(limits.free_marks);
            let more = self.budgets.more_marks(origin.tables, done);
            granted = granted.wrapping_add(more);
            more
        };
        let kind = match origin.reason {
            Reason::Unmapped => Count::Unmapped,
            Reason::Replaced => Count::Replaced,
        };
        let announce = |file: &mut FileState, queued: usize, is_complete: bool| {
            file.counts.add(kind);
            self.count_for_the_node(kind);
            match (queued, is_complete) {
                (0, _) => {}
                (_, true) => file.announce(queued),
                (_, false) => file.announce_deferred(limits.regions),
            }
        };
        let forest = &mut state.regions.forest;
        let (span, free) = (origin.span, limits.free_marks);
        let is_complete = forest.queue_overlaps::<ONE_FILE>(span, free, allow_more, mark, announce);
        if is_complete == Some(false) {
            state.regions.defer(span, origin.reason, limits);
        }
        is_complete.is_some()
    }

    /// Hears that the old pages are gone, unless the subscription or the address space ends first.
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
