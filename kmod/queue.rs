// SPDX-License-Identifier: GPL-2.0

//! The regions by address, the queue of the pending ones, and the counter.
//!
//! A hit visits only the regions whose event it would change. Quiet regions, and those hit once,
//! are in the [`ARMED`] tree. After a second hit the event is the whole region, and only a new
//! reason can alter it, so the region is parked in the tree whose index is its reason bits. A
//! region is thus visited at most three times between reads, however often it is hit.

use crate::{
    filter::Reason,
    region::{Hits, Inval},
    span::Span,
    sys::{
        forest::{Detached, Entry, Forest, Vacancy},
        Outlet,
    },
};

const ARMED: u8 = 0;
const BOTH_REASONS: u8 = Reason::Unmapped as u8 | Reason::Replaced as u8;

/// Adds `hits` to a region, and moves it to the tree that this calls for.
fn record(entry: &mut Entry<'_, Hits>, hits: Hits) {
    let hits = entry.value().merge(hits);
    *entry.value() = hits;
    if hits.only.is_none() {
        entry.move_to(hits.reasons);
    }
}

/// What one invalidation did.
#[derive(PartialEq, Eq)]
pub(crate) enum Outcome {
    Missed,
    /// It hit only regions that were pending already.
    Merged,
    /// It made a quiet region pending.
    Queued,
}

/// Every region of one open file.
pub(crate) struct Queue {
    forest: Forest<Hits>,
    counter: u64,
    /// Whether the counter has moved since the last LAST that was handed out.
    owes_last: bool,
}

impl Queue {
    pub(crate) fn new() -> Self {
        Self {
            forest: Forest::new(),
            counter: 0,
            owes_last: false,
        }
    }

    /// The place for a new, quiet region, unless `cookie` is in use.
    #[inline]
    pub(crate) fn vacancy(&mut self, cookie: u64) -> Option<Vacancy<'_, Hits>> {
        self.forest.vacancy(cookie)
    }

    /// Removes a region, with its pending event. The caller frees it outside the lock.
    #[inline]
    pub(crate) fn remove(&mut self, cookie: u64) -> Option<Detached<Hits>> {
        self.forest.remove(cookie)
    }

    pub(crate) fn is_watched(&mut self, span: Span) -> bool {
        (ARMED..=BOTH_REASONS).any(|tree| self.forest.overlaps(tree, span))
    }

    /// Makes every region that overlaps `span` pending, and publishes the counter.
    #[inline]
    pub(crate) fn hit(&mut self, span: Span, reason: Reason, outlet: &Outlet) -> Outcome {
        let reasons = reason as u8;
        let before = self.counter;
        let mut overlapped = false;
        if self.forest.queued() > 0 {
            overlapped = self.hit_parked(span, reasons);
        }
        self.forest.visit(ARMED, span, |mut entry| {
            overlapped = true;
            let only = Some(span.clip(entry.span()));
            record(&mut entry, Hits { reasons, only });
            if entry.push_back() {
                self.counter = self.counter.wrapping_add(1);
            }
        });
        if self.counter != before {
            self.owes_last = true;
            outlet.publish(self.counter);
            Outcome::Queued
        } else if overlapped {
            Outcome::Merged
        } else {
            Outcome::Missed
        }
    }

    /// Adds the reason to the parked regions that lack it. Returns whether any parked one overlaps.
    fn hit_parked(&mut self, span: Span, reasons: u8) -> bool {
        let only = None;
        self.forest
            .visit(BOTH_REASONS ^ reasons, span, |mut entry| {
                record(&mut entry, Hits { reasons, only });
            });
        self.forest.overlaps(reasons, span) || self.forest.overlaps(BOTH_REASONS, span)
    }

    /// Takes the oldest event, which leaves its region quiet.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Inval> {
        let mut entry = self.forest.pop_front()?;
        entry.move_to(ARMED);
        Some(Inval {
            cookie: entry.key(),
            span: entry.span(),
            hits: core::mem::take(entry.value()),
        })
    }

    /// Puts back an event that could not be delivered, merged with any newer hit.
    pub(crate) fn unpop(&mut self, inval: &Inval) {
        if let Some(mut entry) = self.forest.get(inval.cookie) {
            record(&mut entry, inval.hits);
            entry.move_to_front();
        }
    }

    /// Takes the counter for a LAST, if the queue is empty and one is owed.
    pub(crate) fn take_last(&mut self) -> Option<u64> {
        (self.pending() == 0 && core::mem::take(&mut self.owes_last)).then_some(self.counter)
    }

    /// Owes a LAST again, after a read that could not copy out what it took.
    pub(crate) fn owe_last(&mut self) {
        self.owes_last = true;
    }

    /// Whatever is pending has a LAST owed behind it.
    pub(crate) fn is_readable(&self) -> bool {
        self.owes_last
    }

    pub(crate) fn len(&self) -> usize {
        self.forest.len()
    }

    pub(crate) fn pending(&self) -> usize {
        self.forest.queued()
    }

    pub(crate) fn counter(&self) -> u64 {
        self.counter
    }
}
