// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that the MMU notifier shares.
//!
//! The callbacks run from reclaim, the OOM reaper and other processes. They take only the
//! spinlock, never allocate, sleep or fail, and never look at `current`.

use crate::{
    filter::{self, Reason},
    in_flight::{InFlight, Slot, Ticket},
    queue::{Outcome, Queue},
    span::Span,
    sys::{
        counter::CounterPage,
        device::Readers,
        notifier::{Invalidation, Observer},
        wait::{Sleep, WaitQueue},
        GFP_CHARGED,
    },
};
use kernel::{
    new_spinlock,
    prelude::*,
    sync::{lock::spinlock::SpinLockGuard, Arc, SpinLock},
};

/// What fdinfo shows besides the queue. A hit is an invalidation that overlapped any region.
#[derive(Clone, Copy, Default)]
pub(crate) struct Report {
    pub(crate) features: u32,
    pub(crate) unmapped: u64,
    pub(crate) replaced: u64,
    pub(crate) filtered: u64,
    pub(crate) refused: u64,
}

/// Everything under the spinlock.
pub(crate) struct State {
    pub(crate) queue: Queue,
    pub(crate) in_flight: InFlight<KVec<Slot>>,
    pub(crate) report: Report,
}

#[pin_data]
pub(crate) struct Watcher {
    #[pin]
    state: SpinLock<State>,
    pub(crate) counter: CounterPage,
    #[pin]
    pub(crate) readers: Readers,
    /// Woken when an invalidation ends.
    #[pin]
    ended: WaitQueue,
}

impl Watcher {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let slots = KVec::from_elem(Slot::default(), crate::in_flight_slots(), GFP_CHARGED)?;
        let counter = CounterPage::new()?;
        Arc::pin_init(
            pin_init!(Self {
                state <- new_spinlock!(State {
                    queue: Queue::new(),
                    in_flight: InFlight::new(slots),
                    report: Report::default(),
                }),
                counter,
                readers <- Readers::new(),
                ended <- WaitQueue::new(c"ummunotify ended", kernel::static_lock_class!()),
            }),
            GFP_CHARGED,
        )
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinLockGuard<'_, State> {
        self.state.lock()
    }

    /// Sleeps until the invalidations of `span` that had started by `ticket` have ended.
    ///
    /// Only a fatal signal cuts it short. The caller must not hold the mutex.
    pub(crate) fn wait_out(&self, span: Span, ticket: Ticket) -> Result {
        self.ended.wait_until(Sleep::Killable, || {
            !self.lock().in_flight.blocks(span, ticket)
        })
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.lock().queue.is_readable()
    }
}

impl Observer for Watcher {
    #[inline]
    fn start(&self, invalidation: &Invalidation) {
        let span = invalidation.span;
        let mut guard = self.lock();
        let state = &mut *guard;
        let Some(reason) = filter::reason(invalidation) else {
            if state.queue.is_watched(span) {
                state.report.filtered = state.report.filtered.wrapping_add(1);
            }
            return;
        };
        state.in_flight.start(invalidation.key, span);
        let outcome = state.queue.hit(span, reason, &self.counter);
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
            self.readers.wake();
        }
    }

    #[inline]
    fn end(&self, invalidation: &Invalidation) {
        if filter::reason(invalidation).is_some() {
            self.lock().in_flight.end(invalidation.key);
            self.ended.wake_all();
        }
    }
}
