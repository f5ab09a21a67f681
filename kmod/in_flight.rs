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
use core::ops::DerefMut;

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

/// A table of fixed size, since the notifier cannot allocate.
pub(crate) struct InFlight<S> {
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
            slots,
            used: 0,
            overflowed: 0,
            merged: Slot::default(),
            newest: Ticket::default(),
        }
    }

    /// Records a start. `key` is unique among the invalidations under way.
    pub(crate) fn start(&mut self, key: usize, span: Span) {
        self.newest.0 = self.newest.0.wrapping_add(1);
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

    /// Records the end of the invalidation that started with `key`.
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
    pub(crate) fn ticket_for(&self, span: Span) -> Option<Ticket> {
        self.blocks(span, self.newest).then_some(self.newest)
    }

    /// Whether an invalidation of `span` that had started by `ticket` may still be under way.
    pub(crate) fn blocks(&self, span: Span, ticket: Ticket) -> bool {
        let blocks = |slot: &Slot| slot.ticket <= ticket && slot.span.overlaps(span);
        self.slots.iter().take(self.used).any(blocks)
            || (self.overflowed > 0 && blocks(&self.merged))
    }
}
