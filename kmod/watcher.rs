// SPDX-License-Identifier: GPL-2.0

//! The half of an open file that its owner and the MMU notifier share. The file has one, which the
//! notifier can keep for a moment after the file has closed.

use crate::{
    cpus::{Cpus, Meter},
    forest::Refusal,
    in_flight::{InFlight, Slot, Solo, Ticket},
    regions::Regions,
    request::Request,
    settings::Limits,
    span::Span,
    sys::{
        self, Arc, Error, Outlet, Result, Sleep, Slice, SpinGuard, SpinLock, Subscription,
        WaitQueue,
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
    pub(crate) regions: Regions,
    pub(crate) in_flight: InFlight<Slice<Slot>>,
    /// Made at the first REGISTER: `open` runs under a mutex that all misc devices share.
    pub(crate) subscription: Option<Subscription>,
    /// Whether the notifier has ended that. The log then has a note that covers every region, which
    /// nobody may work on until there is a new subscription.
    pub(crate) is_deaf: bool,
    pub(crate) features: u32,
    /// Set by an exchange, a REGISTER or a `read`, which hold the mutex for that.
    pub(crate) are_features_fixed: bool,
    /// How many of the file's descriptors have been closed, with [`uapi::FEATURE_CLOSES`].
    closes: u64,
}

pub(crate) struct Watcher {
    state: SpinLock<State>,
    pub(crate) solo: Solo,
    pub(crate) limits: Limits,
    /// Whether its address space had [`Limits::free_files`] others when it was opened.
    pub(crate) is_surplus: bool,
    /// Whether REGISTER and UNREGISTER must take the mutex. They must until the file has its
    /// subscription, and while a `read` has an event out that it may have to put back.
    needs_mutex: AtomicBool,
    /// Whether its regions may ask for notes or for blame. That is settled before it subscribes.
    pub(crate) is_curious: AtomicBool,
    pub(crate) outlet: Arc<Outlet>,
    /// Woken when an invalidation ends.
    pub(crate) ended: WaitQueue,
    pub(crate) tallies: Tallies,
    pub(crate) cpus: Arc<Cpus>,
    /// How often other processes' own calls have come to it on a CPU that was over its budget.
    pub(crate) late_calls: Meter,
    /// The CPU that opened it.
    home: usize,
}

impl Watcher {
    pub(crate) fn new(
        outlet: Arc<Outlet>,
        limits: Limits,
        is_surplus: bool,
        cpus: Arc<Cpus>,
    ) -> Result<Arc<Self>> {
        let state = SpinLock::new(State {
            regions: Regions::new(limits)?,
            in_flight: InFlight::new(sys::defaults(limits.in_flight_slots)?),
            subscription: None,
            is_deaf: false,
            features: 0,
            are_features_fixed: false,
            closes: 0,
        })?;
        sys::shared(Self {
            state,
            solo: Solo::new(),
            limits,
            is_surplus,
            needs_mutex: AtomicBool::new(true),
            is_curious: AtomicBool::new(false),
            outlet,
            ended: WaitQueue::new()?,
            tallies: Tallies::default(),
            cpus,
            late_calls: Meter::default(),
            home: sys::this_cpu(),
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
        let (span, flags) = request.check(state.features)?;
        let regions = &mut state.regions;
        if let Some(old_cookie) = request.old_cookie {
            regions.remove(old_cookie);
        }
        if regions.is_full() && !regions.contains(request.cookie) {
            return Err(Error::ENOSPC);
        }
        match regions.insert(request.cookie, span, flags) {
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
        let is_over = || {
            let state = self.lock();
            state.is_deaf || !state.in_flight.blocks(&self.solo, span, ticket)
        };
        self.ended.wait_until(Sleep::Killable, is_over)
    }

    #[inline]
    pub(crate) fn count(&self, tally: Tally) {
        self.tallies.add(tally);
        self.cpus.count(self.home, tally);
    }

    pub(crate) fn note_close(&self) {
        let mut state = self.lock();
        if state.features & uapi::FEATURE_CLOSES != 0 {
            state.closes = state.closes.wrapping_add(1);
            self.outlet.publish_closes(state.closes);
        }
    }

    pub(crate) fn is_readable(&self) -> bool {
        self.lock().regions.is_readable()
    }
}
