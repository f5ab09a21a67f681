// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that the MMU notifier shares.
//!
//! The callbacks run from reclaim, the OOM reaper and other processes. They take only the
//! spinlock, never allocate, sleep or fail, and never look at `current`.

use crate::{
    filter::{self, Reason},
    in_flight::{InFlight, Slot, Ticket},
    queue::{Outcome, Queue},
    settings::Limits,
    span::Span,
    sys::{self, Arc, Invalidation, Outlet, Result, Sleep, Slice, SpinGuard, SpinLock, WaitQueue},
};

/// What fdinfo counts. A hit is an invalidation that overlapped any region.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    pub(crate) unmapped: u64,
    pub(crate) replaced: u64,
    pub(crate) filtered: u64,
    pub(crate) refused: u64,
}

/// Everything under the spinlock.
pub(crate) struct State {
    pub(crate) queue: Queue,
    pub(crate) in_flight: InFlight<Slice<Slot>>,
    /// `None` until an exchange, a REGISTER or a `read` fixes them. Those hold the mutex too.
    pub(crate) features: Option<u32>,
    pub(crate) report: Report,
    /// How many callers are in [`Watcher::wait_out`].
    waiters: usize,
}

impl State {
    /// Returns the features, which can no longer change.
    pub(crate) fn fix_features(&mut self) -> u32 {
        *self.features.get_or_insert(0)
    }
}

pub(crate) struct Watcher {
    state: SpinLock<State>,
    pub(crate) outlet: Arc<Outlet>,
    /// Woken when an invalidation ends.
    ended: WaitQueue,
}

impl Watcher {
    pub(crate) fn new(outlet: Arc<Outlet>, limits: Limits) -> Result<Arc<Self>> {
        let state = SpinLock::new(State {
            queue: Queue::new(limits)?,
            in_flight: InFlight::new(sys::filled(Slot::default(), limits.in_flight_slots)?),
            features: None,
            report: Report::default(),
            waiters: 0,
        })?;
        sys::shared(Self {
            state,
            outlet,
            ended: WaitQueue::new()?,
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, State> {
        self.state.lock()
    }

    /// Sleeps until the invalidations of `span` that had started by `ticket` have ended.
    ///
    /// Only a fatal signal cuts it short. The caller must not hold the mutex.
    #[cold]
    pub(crate) fn wait_out(&self, span: Span, ticket: Ticket) -> Result {
        self.lock().waiters += 1;
        let is_over = || !self.lock().in_flight.blocks(span, ticket);
        let result = self.ended.wait_until(Sleep::Killable, is_over);
        self.lock().waiters -= 1;
        result
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.lock().queue.is_readable()
    }

    /// Hears of an invalidation while the old pages are still in place.
    #[inline]
    pub(crate) fn start(&self, invalidation: &Invalidation) {
        let span = invalidation.span;
        let mut guard = self.lock();
        let state = &mut *guard;
        let Some(reason) = filter::reason(invalidation) else {
            if state.queue.is_watched(span) {
                state.report.filtered = state.report.filtered.wrapping_add(1);
            }
            return;
        };
        if filter::will_end(invalidation) {
            state.in_flight.start(invalidation.key, span);
        }
        let outcome = state.queue.hit(span, reason, &self.outlet);
        if outcome == Outcome::Missed {
            return;
        }
        let hits = match reason {
            Reason::Unmapped => &mut state.report.unmapped,
            Reason::Replaced => &mut state.report.replaced,
        };
        *hits = hits.wrapping_add(1);
        drop(guard);
        if outcome == Outcome::Queued {
            self.outlet.wake();
        }
    }

    /// Hears that they are gone, unless the subscription or the address space ends first.
    #[inline]
    pub(crate) fn end(&self, invalidation: &Invalidation) {
        if filter::reason(invalidation).is_none() || !filter::will_end(invalidation) {
            return;
        }
        let mut state = self.lock();
        state.in_flight.end(invalidation.key);
        let has_waiters = state.waiters > 0;
        drop(state);
        if has_waiters {
            self.ended.wake_all();
        }
    }
}
