// SPDX-License-Identifier: GPL-2.0

//! The regions, the queue of the pending ones, and the counter.
//!
//! A hit runs in whatever task is changing the pages, which may be reclaim or another user's
//! process. So it marks only a bounded number of regions, and notes the rest in the [`Log`]. The
//! owner's `read` marks those, a bounded number for each hold of the spinlock.

use crate::{
    filter::Reason,
    log::{Log, Note, Position},
    region::{Inval, Region},
    settings::Limits,
    span::Span,
    sys::{
        forest::{Block, Forest, Found, Refusal},
        Outlet, Result,
    },
};

/// What one invalidation did.
#[derive(PartialEq, Eq)]
pub(crate) enum Outcome {
    Missed,
    /// It hit only regions that were pending already.
    Merged,
    /// It moved the counter.
    Queued,
}

/// Every region of one open file.
pub(crate) struct Queue {
    forest: Forest<Region>,
    log: Log,
    limits: Limits,
    counter: u64,
    /// Whether the counter has moved since the last LAST that was handed out.
    owes_last: bool,
}

impl Queue {
    pub(crate) fn new(limits: Limits) -> Result<Self> {
        Ok(Self {
            forest: Forest::new(),
            log: Log::new(limits.notes)?,
            limits,
            counter: 0,
            owes_last: false,
        })
    }

    pub(crate) fn grow(&mut self, block: Block<Region>) {
        self.forest.grow(block);
    }

    pub(crate) fn is_full(&self) -> bool {
        self.len() >= self.limits.regions
    }

    #[cold]
    pub(crate) fn contains(&mut self, cookie: u64) -> bool {
        self.forest.get(cookie).is_some()
    }

    #[inline(always)]
    pub(crate) fn insert(
        &mut self,
        cookie: u64,
        span: Span,
        is_one_shot: bool,
    ) -> core::result::Result<(), Refusal> {
        self.forest.insert(cookie, span, Region::quiet(is_one_shot))
    }

    /// Removes a region, with its pending event. Returns whether there was one.
    #[inline]
    pub(crate) fn remove(&mut self, cookie: u64) -> bool {
        self.forest.remove(cookie)
    }

    /// Takes all the regions out, for the caller to free outside the lock.
    pub(crate) fn take_all(&mut self) -> Forest<Region> {
        core::mem::replace(&mut self.forest, Forest::new())
    }

    pub(crate) fn is_watched(&self, span: Span) -> bool {
        self.forest.overlaps(span)
    }

    /// Sees to it that every region that overlaps `span` gets an event, and publishes the counter.
    #[inline(always)]
    pub(crate) fn hit(&mut self, span: Span, reason: Reason, outlet: &Outlet) -> Outcome {
        let reasons = reason as u8;
        let mark = |whole, region: &mut Region| region.hit(reasons, Some(span.clip(whole)));
        let events = match self
            .forest
            .queue_overlaps(span, self.limits.hit_marks, mark)
        {
            Found::None => return Outcome::Missed,
            Found::All { queued: 0 } => return Outcome::Merged,
            Found::All { queued } => queued,
            Found::TooMany => {
                self.log.push(Note { span, reasons });
                // The ABI promises a gain of at least one for each event, so that a client can bound
                // its drain by the counter. A note can stand for every region of the file.
                self.limits.regions
            }
        };
        self.counter = self.counter.wrapping_add(events as u64);
        self.owes_last = true;
        outlet.publish(self.counter);
        Outcome::Queued
    }

    /// What a `read` that starts now must finish of the log.
    #[inline]
    pub(crate) fn log_end(&self) -> Position {
        self.log.end()
    }

    /// Does one hold's worth of the log, if it has not reached `goal` or if nothing else is pending.
    /// Returns whether it did. Later notes can wait, or a flood of them would starve the reader.
    #[inline]
    pub(crate) fn work_on_log(&mut self, goal: Position) -> bool {
        let is_due = |_: &Note| !self.log.has_reached(goal) || self.pending() == 0;
        let due = self.log.oldest().filter(is_due);
        if let Some(note) = due {
            self.mark_from_log(note);
        }
        due.is_some()
    }

    #[cold]
    fn mark_from_log(&mut self, Note { span, reasons }: Note) {
        for _ in 0..self.limits.log_marks {
            let Some(mut entry) = self.forest.first_from(span, self.log.cursor) else {
                return self.log.finish_oldest();
            };
            entry.value().hit(reasons, None);
            entry.push_back();
            self.log.cursor = entry.rank().next();
        }
    }

    /// Takes the oldest event, which leaves its region quiet, or ends it.
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Inval> {
        let mut entry = self.forest.pop_front()?;
        let (cookie, span, region) = (entry.key(), entry.span(), *entry.value());
        *entry.value() = Region::quiet(region.is_one_shot);
        if region.is_one_shot {
            self.remove(cookie);
        }
        Some(Inval {
            cookie,
            span,
            region,
        })
    }

    /// Puts back an event that could not be delivered, merged with any newer hit. The caller must
    /// have kept REGISTER and UNREGISTER away since [`Self::pop`].
    pub(crate) fn unpop(&mut self, inval: &Inval) {
        if inval.region.is_one_shot {
            // Its cookie and its node are both still free.
            let _ = self.insert(inval.cookie, inval.span, true);
        }
        if let Some(mut entry) = self.forest.get(inval.cookie) {
            entry.value().restore(inval.region);
            entry.move_to_front();
        }
    }

    /// Takes the counter for a LAST, if nothing is left to report and one is owed.
    #[inline]
    pub(crate) fn take_last(&mut self) -> Option<u64> {
        let is_empty = self.pending() == 0 && self.log.oldest().is_none();
        (is_empty && core::mem::take(&mut self.owes_last)).then_some(self.counter)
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
