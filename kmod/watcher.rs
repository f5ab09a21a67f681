// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that the MMU notifier shares.
//!
//! The callbacks run from reclaim, the OOM reaper and other processes. They take only the
//! spinlock, never allocate, sleep or fail, and never look at `current`.

use crate::{
    filter::{self, Reason},
    in_flight::{InFlight, Slot, Solo, Ticket},
    queue::{Outcome, Queue},
    request::Request,
    settings::Limits,
    span::Span,
    sys::{
        self, forest::Refusal, Arc, Error, Invalidation, Kind, Outlet, Result, Sleep, Slice,
        SpinGuard, SpinLock, WaitQueue,
    },
    tally::{Tallies, Tally},
    uapi,
};
use core::sync::atomic::{AtomicBool, Ordering};

/// Invalidations that the caller must wait out, after it has dropped the mutex.
#[must_use]
pub(crate) struct Debt(Option<(Span, Ticket)>);

impl Debt {
    pub(crate) const NONE: Self = Self(None);
}

/// Everything under the spinlock.
pub(crate) struct State {
    pub(crate) queue: Queue,
    in_flight: InFlight<Slice<Slot>>,
    pub(crate) features: u32,
    /// Set by an exchange, a REGISTER or a `read`, which hold the mutex for that.
    pub(crate) are_features_fixed: bool,
    /// How many of the file's descriptors have been closed, with [`uapi::FEATURE_CLOSES`].
    closes: u64,
}

pub(crate) struct Watcher {
    state: SpinLock<State>,
    solo: Solo,
    /// Whether REGISTER and UNREGISTER must take the mutex. They must until the file has its
    /// subscription, and while a `read` has an event out that it may have to put back.
    needs_mutex: AtomicBool,
    pub(crate) outlet: Arc<Outlet>,
    /// Woken when an invalidation ends.
    ended: WaitQueue,
    pub(crate) tallies: Tallies,
    /// Those of all files since the module was loaded.
    pub(crate) totals: Arc<Tallies>,
}

impl Watcher {
    pub(crate) fn new(
        outlet: Arc<Outlet>,
        limits: Limits,
        totals: Arc<Tallies>,
    ) -> Result<Arc<Self>> {
        let state = SpinLock::new(State {
            queue: Queue::new(limits)?,
            in_flight: InFlight::new(sys::filled(Slot::default(), limits.in_flight_slots)?),
            features: 0,
            are_features_fixed: false,
            closes: 0,
        })?;
        sys::shared(Self {
            state,
            solo: Solo::new(),
            needs_mutex: AtomicBool::new(true),
            outlet,
            ended: WaitQueue::new()?,
            tallies: Tallies::default(),
            totals,
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> SpinGuard<'_, State> {
        self.state.lock()
    }

    /// Takes the spinlock for a change to the regions, unless that needs the mutex first.
    #[inline(always)]
    pub(crate) fn lock_without_mutex(&self) -> Option<SpinGuard<'_, State>> {
        let state = self.lock();
        (!self.needs_mutex.load(Ordering::Acquire)).then_some(state)
    }

    /// Only for the mutex's holder, who must also hold the spinlock to turn it on.
    #[inline]
    pub(crate) fn set_needs_mutex(&self, on: bool) {
        self.needs_mutex.store(on, Ordering::Release);
    }

    /// Adds a region. If there is no node for it, this changes nothing and returns `None`.
    #[inline(always)]
    pub(crate) fn add(&self, state: &mut State, request: &Request) -> Result<Option<Debt>> {
        let (span, is_one_shot) = request.check(state.features)?;
        let queue = &mut state.queue;
        if let Some(old_cookie) = request.old_cookie {
            queue.remove(old_cookie);
        }
        if queue.is_full() && !queue.contains(request.cookie) {
            return Err(Error::ENOSPC);
        }
        match queue.insert(request.cookie, span, is_one_shot) {
            Ok(()) => Ok(Some(self.debt(state, span))),
            Err(Refusal::KeyInUse) => Err(Error::EINVAL),
            Err(Refusal::NoRoom) => Ok(None),
        }
    }

    /// Call it under the same hold of the spinlock that leaves the region over `span` quiet.
    #[inline(always)]
    pub(crate) fn debt(&self, state: &State, span: Span) -> Debt {
        let ticket = state.in_flight.ticket_for(&self.solo, span);
        Debt(ticket.map(|ticket| (span, ticket)))
    }

    /// Only a fatal signal cuts the wait short. The caller must hold neither lock.
    #[inline(always)]
    pub(crate) fn settle(&self, debt: Debt) -> Result {
        debt.0
            .map_or(Ok(()), |(span, ticket)| self.wait_out(span, ticket))
    }

    #[cold]
    fn wait_out(&self, span: Span, ticket: Ticket) -> Result {
        let is_over = || !self.lock().in_flight.blocks(&self.solo, span, ticket);
        self.ended.wait_until(Sleep::Killable, is_over)
    }

    #[inline]
    pub(crate) fn count(&self, tally: Tally) {
        self.tallies.add(tally);
        self.totals.add(tally);
    }

    pub(crate) fn note_close(&self) {
        let mut state = self.lock();
        if state.features & uapi::FEATURE_CLOSES != 0 {
            state.closes = state.closes.wrapping_add(1);
            self.outlet.publish_closes(state.closes);
        }
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.lock().queue.is_readable()
    }

    /// Hears of an invalidation while the old pages are still in place.
    #[inline(always)]
    pub(crate) fn start(&self, invalidation: &Invalidation) {
        let Invalidation { key, span, kind } = *invalidation;
        // Nearly all are unmaps, and their copy of this code has no decisions left in it.
        match kind {
            Kind::Unmap => self.filter_and_hit(invalidation),
            _ => self.start_other(key, span, kind),
        }
    }

    #[inline(never)]
    fn start_other(&self, key: usize, span: Span, kind: Kind) {
        self.filter_and_hit(&Invalidation { key, span, kind });
    }

    #[inline(always)]
    fn filter_and_hit(&self, invalidation: &Invalidation) {
        let span = invalidation.span;
        let Some(reason) = filter::reason(invalidation) else {
            return self.count_filtered(span);
        };
        let will_end = filter::will_end(invalidation);
        let mut guard = self.lock();
        let state = &mut *guard;
        if will_end {
            state.in_flight.start(&self.solo, invalidation.key, span);
        }
        let outcome = state.queue.hit(span, reason, &self.outlet);
        drop(guard);
        if outcome == Outcome::Missed {
            return;
        }
        self.count(match reason {
            Reason::Unmapped => Tally::Unmapped,
            Reason::Replaced => Tally::Replaced,
        });
        if outcome == Outcome::Queued {
            self.outlet.wake();
        }
    }

    #[inline(never)]
    fn count_filtered(&self, span: Span) {
        if self.lock().queue.is_watched(span) {
            self.count(Tally::Filtered);
        }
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
    #[inline(always)]
    pub(crate) fn end_alone(&self, key: usize) -> bool {
        let was_alone = self.solo.end(key);
        if was_alone {
            self.ended.wake_all();
        }
        was_alone
    }
}
