// SPDX-License-Identifier: GPL-2.0

//! Every region of one open file, the queue of the pending ones, and the counter.
//!
//! A strike runs in whatever task is changing the pages, which may be reclaim or another user's
//! process. So it marks only a bounded number of regions, and notes the rest in the [`Log`]. The
//! owner's `read` marks those, a bounded number for each hold of the spinlock.

use crate::{
    doubt::{Check, Verdict},
    filter::Reason,
    forest::{Block, Forest, Found, Refusal, Scratch, Swept},
    log::{Log, Note, Position},
    region::{Inval, Region},
    settings::Limits,
    span::Span,
    sys::{Outlet, Result},
};

/// What one invalidation did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Outcome {
    Missed,
    /// It struck only regions that were pending already, or that the log is yet to be searched for.
    Merged,
    /// It made more of them pending.
    Queued,
    /// It did that to a file that had nothing to read.
    Readable,
}

/// Names one [`Check`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Case {
    cookie: u64,
    serial: u64,
}

pub(crate) struct Regions {
    forest: Forest<Region>,
    scratch: Scratch,
    log: Log,
    limits: Limits,
    counter: u64,
    /// Whether the counter has moved since the last LAST that was handed out.
    owes_last: bool,
    /// How many checks have begun. Only the latest counts.
    checks: u64,
}

impl Regions {
    pub(crate) fn new(limits: Limits) -> Result<Self> {
        Ok(Self {
            forest: Forest::new(),
            scratch: Scratch::new()?,
            log: Log::new(limits.notes)?,
            limits,
            counter: 0,
            owes_last: false,
            checks: 0,
        })
    }

    /// Whether most of its memory is unused, so that [`Self::sweep`] is due.
    #[inline]
    pub(crate) fn is_sparse(&self) -> bool {
        self.forest.is_sparse()
    }

    pub(crate) fn sweep(&mut self) -> Swept<Region> {
        self.forest.sweep()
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
        flags: u8,
    ) -> core::result::Result<(), Refusal> {
        self.forest.insert(cookie, span, Region::quiet(flags))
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

    /// Sees to it that every region that overlaps `span` gets an event, and publishes the counter.
    /// It shows at most `most` of them to `mark`.
    #[inline(always)]
    pub(crate) fn strike(
        &mut self,
        span: Span,
        reason: Reason,
        most: usize,
        outlet: &Outlet,
        mark: impl FnMut(Span, &mut Region),
    ) -> Outcome {
        let scratch = &mut self.scratch;
        match self.forest.queue_overlaps(span, most, scratch, mark) {
            Found::None => Outcome::Missed,
            Found::All { queued: 0 } => Outcome::Merged,
            Found::All { queued } => self.advance(queued, outlet),
            Found::TooMany { queued } => self.note(span, reason as u8, queued, outlet),
        }
    }

    pub(crate) fn strike_everything(&mut self, outlet: &Outlet) -> Outcome {
        let (first, last) = (0, usize::MAX - 1);
        let reasons = Reason::Unmapped as u8 | Reason::Replaced as u8;
        self.note(Span { first, last }, reasons, 1, outlet)
    }

    #[cold]
    fn note(&mut self, span: Span, reasons: u8, queued: usize, outlet: &Outlet) -> Outcome {
        let is_news = queued > 0 || self.log.oldest().is_none();
        self.log.push(Note { span, reasons });
        // The ABI promises a gain of at least one for each event, so that a client can bound its
        // drain by the counter. A note can stand for every region of the file.
        match self.advance(self.limits.regions, outlet) {
            Outcome::Queued if !is_news => Outcome::Merged,
            outcome => outcome,
        }
    }

    #[inline]
    fn advance(&mut self, events: usize, outlet: &Outlet) -> Outcome {
        self.counter = self.counter.wrapping_add(events as u64);
        outlet.publish(self.counter);
        if core::mem::replace(&mut self.owes_last, true) {
            return Outcome::Queued;
        }
        Outcome::Readable
    }

    pub(crate) fn is_log_full(&self) -> bool {
        self.log.is_full()
    }

    /// What a `read` that starts now must finish of the log.
    #[inline]
    pub(crate) fn log_end(&self) -> Position {
        self.log.end()
    }

    /// The note to work on, if the log has not reached `goal` or if nothing else is pending. Later
    /// notes can wait, or a flood of them would starve the reader.
    #[inline]
    pub(crate) fn due_note(&self, goal: Position) -> Option<Note> {
        let is_due = |_: &Note| !self.log.has_reached(goal) || self.pending() == 0;
        self.log.oldest().filter(is_due)
    }

    /// Does one hold's worth of the oldest note.
    #[cold]
    pub(crate) fn mark_from_log(&mut self, Note { span, reasons }: Note) {
        for _ in 0..self.limits.log_marks {
            let Some(mut entry) = self.forest.first_from(span, self.log.cursor) else {
                return self.log.finish_oldest();
            };
            entry.value().strike_somewhere(reasons);
            entry.push_back();
            self.log.cursor = entry.rank().next();
        }
    }

    /// Whether the oldest event must wait for a comparison.
    #[inline]
    pub(crate) fn is_in_doubt(&mut self) -> bool {
        let front = self.forest.front();
        front.is_some_and(|mut entry| entry.value().is_in_doubt())
    }

    pub(crate) fn begin_check(&mut self) -> Option<(Case, Check)> {
        let mut entry = self.forest.front()?;
        self.checks = self.checks.wrapping_add(1);
        let (cookie, serial, whole) = (entry.key(), self.checks, entry.span());
        Some((Case { cookie, serial }, entry.value().begin_check(whole)))
    }

    /// What a check's verdict means for the oldest event, if it still applies to that.
    pub(crate) fn end_check(&mut self, case: Case, verdict: Verdict) -> Option<Verdict> {
        let mut entry = self.forest.front()?;
        let (cookie, serial) = (entry.key(), self.checks);
        (case == Case { cookie, serial }).then(|| entry.value().end_check(verdict))?
    }

    /// Takes the oldest event, which leaves its region quiet, or ends it.
    #[inline]
    pub(crate) fn pop(&mut self, verdict: Verdict) -> Option<Inval> {
        let mut entry = self.forest.pop_front()?;
        let (cookie, span) = (entry.key(), entry.span());
        let inval = entry.value().take(cookie, span, verdict);
        if inval.is_the_last() {
            self.remove(inval.cookie);
        }
        Some(inval)
    }

    /// Puts back an event that could not be delivered, merged with any newer strike. The caller must
    /// have kept REGISTER and UNREGISTER away since [`Self::pop`].
    pub(crate) fn unpop(&mut self, inval: &Inval) {
        if inval.is_the_last() {
            // Its cookie and its node are both still free.
            let _ = self.insert(inval.cookie, inval.span, inval.flags);
        }
        if let Some(mut entry) = self.forest.get(inval.cookie) {
            entry.value().restore(inval);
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
