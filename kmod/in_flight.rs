// SPDX-License-Identifier: GPL-2.0

//! The invalidations that have started and not yet ended.
//!
//! The kernel tells us of an invalidation before it replaces the pages. A caller that pinned in
//! between would hold the old page, and nothing would tell it:
//!
//! ```text
//! invalidating thread             caller
//! -------------------             ------
//! start: region is pending
//!                                 read: region is quiet again
//!                                 pin: gets the old page
//! zap the page
//! end
//! ```
//!
//! So `read` and REGISTER take a [`Ticket`] as they leave a region quiet, and sleep while
//! [`InFlight::blocks`] it. Later invalidations need no wait: they make the region pending.

use crate::span::Span;
use core::{
    ops::DerefMut,
    sync::atomic::{fence, AtomicUsize, Ordering},
};

/// A moment in the order in which invalidations started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(u64);

/// One invalidation under way.
#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    key: usize,
    span: Span,
    ticket: Ticket,
}

/// The key of one invalidation, which is kept outside the spinlock so that its end need not take
/// that. Most invalidations run alone, and get this place. Only the lock's holder fills it.
pub(crate) struct Solo(AtomicUsize);

impl Solo {
    /// No invalidation has this key, since a key is an address.
    const VACANT: usize = 0;

    pub(crate) fn new() -> Self {
        Self(AtomicUsize::new(Self::VACANT))
    }

    /// If it is, whatever its last invalidation did to the pages has happened.
    #[inline]
    fn is_vacant(&self) -> bool {
        self.0.load(Ordering::Acquire) == Self::VACANT
    }

    /// Records an end, unless that invalidation is in the table. Returns whether it did.
    #[inline]
    pub(crate) fn end(&self, key: usize) -> bool {
        let is_here = self.0.load(Ordering::Relaxed) == key;
        if is_here {
            self.0.store(Self::VACANT, Ordering::Release);
            // A sleeper joins its queue, has a barrier, and then looks here. So either it sees
            // this store, or our caller sees it in the queue.
            fence(Ordering::SeqCst);
        }
        is_here
    }
}

/// A table of fixed size, since the notifier cannot allocate.
pub(crate) struct InFlight<S> {
    /// The rest of the invalidation whose key is in the [`Solo`], which each call must be given.
    solo: Slot,
    /// Those that started beside it.
    slots: S,
    /// How many of the leading slots are in use.
    used: usize,
    /// How many invalidations found the table full.
    overflowed: usize,
    /// Stands for all of those: it covers their spans, and has the oldest ticket.
    merged: Slot,
    newest: Ticket,
}

impl<S: DerefMut<Target = [Slot]>> InFlight<S> {
    pub(crate) fn new(slots: S) -> Self {
        Self {
            solo: Slot::default(),
            slots,
            used: 0,
            overflowed: 0,
            merged: Slot::default(),
            newest: Ticket::default(),
        }
    }

    /// Records a start. `key` is unique among the invalidations under way.
    #[inline]
    pub(crate) fn start(&mut self, solo: &Solo, key: usize, span: Span) {
        self.newest.0 = self.newest.0.wrapping_add(1);
        if solo.is_vacant() {
            (self.solo.span, self.solo.ticket) = (span, self.newest);
            solo.0.store(key, Ordering::Relaxed);
        } else {
            self.start_in_table(key, span);
        }
    }

    #[cold]
    fn start_in_table(&mut self, key: usize, span: Span) {
        let ticket = self.newest;
        if let Some(slot) = self.slots.get_mut(self.used) {
            *slot = Slot { key, span, ticket };
            self.used += 1;
            return;
        }
        if self.overflowed == 0 {
            self.merged = Slot { key, span, ticket };
        }
        self.merged.span = self.merged.span.hull(span);
        self.overflowed = self.overflowed.saturating_add(1);
    }

    /// Records the end of an invalidation that [`Solo::end`] did not know.
    pub(crate) fn end(&mut self, key: usize) {
        if let Some([older @ .., last]) = self.slots.get_mut(..self.used) {
            if last.key == key {
                self.used -= 1;
                return;
            }
            if let Some(slot) = older.iter_mut().find(|slot| slot.key == key) {
                *slot = *last;
                self.used -= 1;
                return;
            }
        }
        self.overflowed = self.overflowed.saturating_sub(1);
    }

    /// The ticket to wait on, if any invalidation of `span` is under way now.
    #[inline]
    pub(crate) fn ticket_for(&self, solo: &Solo, span: Span) -> Option<Ticket> {
        let is_quiet = solo.is_vacant() && self.used | self.overflowed == 0;
        (!is_quiet && self.blocks(solo, span, self.newest)).then_some(self.newest)
    }

    /// Whether an invalidation of `span` that had started by `ticket` may still be under way.
    #[cold]
    pub(crate) fn blocks(&self, solo: &Solo, span: Span, ticket: Ticket) -> bool {
        let blocks = |slot: &Slot| slot.ticket <= ticket && slot.span.overlaps(span);
        (!solo.is_vacant() && blocks(&self.solo))
            || self.slots.iter().take(self.used).any(blocks)
            || (self.overflowed > 0 && blocks(&self.merged))
    }
}
