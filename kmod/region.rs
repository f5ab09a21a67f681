// SPDX-License-Identifier: GPL-2.0

//! What a registered range remembers between two reads, and the event that this becomes.

use crate::{
    cause::{Cause, Origin},
    deferred::Starts,
    filter::{Reason, Threat},
    frames::{Comparison, Outcome, Recorder, Snapshot},
    span::Span,
    sys::PageTables,
    uapi::{self, EVENT_FLAG_HINT as HINT},
};

const ONE_SHOT: u8 = uapi::REGISTER_FLAG_ONE_SHOT as u8;
const CERTAIN: u8 = uapi::REGISTER_FLAG_CERTAIN as u8;
const SIGNAL: u8 = uapi::REGISTER_FLAG_SIGNAL as u8;
/// Either asks for the cause.
const CAUSE: u8 = uapi::REGISTER_FLAG_CAUSE as u8 | SIGNAL;

const REASONS: u32 = Reason::Unmapped as u32 | Reason::Replaced as u32;
/// `words` holds [`Starts`]. It takes the bit of a flag that an event gets only as it is read.
const DEFERRED: u32 = uapi::EVENT_FLAG_ENDED;

/// `words` holds a [`Snapshot`].
const RECORDED: u8 = 1 << 0;
/// An invalidation was a [`Threat::ToHugetlb`].
const PROTECTED: u8 = 1 << 1;
/// The snapshot does not cover every invalidation.
const INCOMPLETE: u8 = 1 << 2;
/// There has been no invalidation since a `read` began to compare it.
const COMPARING: u8 = 1 << 3;

/// It is packed to fit beside the id of its group, which saves 8 bytes in each node.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub(crate) struct Region {
    /// The flags that it was registered with.
    flags: u8,
    /// The state of its snapshot, in the four bits above. It counts only in a certain region.
    frames: u8,
    /// The flags of its next event so far, and [`DEFERRED`]. A quiet region has no reasons.
    event: u32,
    /// The first and last address of its hint, or what [`RECORDED`] or [`DEFERRED`] says.
    words: [usize; 2],
}

impl Region {
    pub(crate) fn quiet(flags: u8) -> Self {
        Self {
            flags,
            ..Self::default()
        }
    }

    /// Adds an invalidation of exactly `part`, and takes no snapshot.
    #[inline]
    pub(crate) fn mark(&mut self, reason: Reason, part: Span) {
        if self.event == 0 {
            (self.event, self.words) = (HINT | reason as u32, [part.first, part.last]);
        } else {
            self.event = (self.event & !HINT) | reason as u32;
        }
    }

    /// Adds an invalidation of `part` of `whole` that may leave its pages as they are.
    ///
    /// It is inlined to save a stack frame, since reclaim calls the notifier from deep in its own stack.
    #[inline(always)]
    pub(crate) fn mark_and_record(
        &mut self,
        whole: Span,
        part: Span,
        how: Threat,
        by: &Recorder<'_>,
    ) {
        if self.flags & CERTAIN == 0 || self.event & (Reason::Unmapped as u32 | DEFERRED) != 0 {
            return self.mark(Reason::Replaced, part);
        }
        let mut snapshot = self.snapshot();
        let state = match how {
            Threat::ToHugetlb => PROTECTED,
            Threat::ToFrames if by.record(&mut snapshot, whole, part) => 0,
            Threat::ToFrames | Threat::Unprovable => INCOMPLETE,
        };
        self.words = snapshot.packed();
        self.frames = (self.frames | state | RECORDED) & !COMPARING;
        self.event = (self.event & !HINT) | Reason::Replaced as u32;
    }

    /// Adds invalidations with these [`Reason`] bits, of which nothing else is known.
    pub(crate) fn mark_without_detail(&mut self, reasons: u32) {
        self.event = (self.event & (REASONS | DEFERRED)) | reasons | Cause::UNKNOWN.0;
        self.frames |= INCOMPLETE;
    }

    /// Adds the cause of the invalidation that has just marked the region `whole`, if the region asks for that.
    #[inline]
    pub(crate) fn note_cause(&mut self, origin: Origin<'_>, whole: Span) {
        if self.flags & CAUSE != 0 {
            self.add_cause(origin.tables, origin.span, origin.reason, whole.first);
        }
    }

    /// A whole [`Origin`] would be written to the stack for every region.
    #[cold]
    #[inline(never)]
    fn add_cause(&mut self, tables: PageTables<'_>, span: Span, reason: Reason, start: usize) {
        let origin = Origin {
            tables,
            span,
            reason,
        };
        let next = Cause::of(origin, start.max(span.first), self.flags & SIGNAL != 0);
        self.event = (self.event & !Cause::BITS) | Cause(self.event & Cause::BITS).and(next).0;
    }

    /// Stores deferred invalidations that overlap it, in place of its hint or its snapshot.
    pub(crate) fn defer(&mut self, starts: Starts) {
        let all = self.take_deferred().min(starts);
        self.words = [all.unmapped, all.replaced];
        (self.event, self.frames) = ((self.event & !HINT) | DEFERRED, INCOMPLETE);
    }

    pub(crate) fn deferred(&self) -> Option<Starts> {
        let [unmapped, replaced] = self.words;
        (self.event & DEFERRED != 0).then_some(Starts { unmapped, replaced })
    }

    pub(crate) fn take_deferred(&mut self) -> Starts {
        let starts = self.deferred();
        self.event &= !DEFERRED;
        starts.unwrap_or(Starts::NONE)
    }

    /// Adds the invalidations of an event that was taken, and could not be delivered.
    pub(crate) fn restore(&mut self, taken: &Inval) {
        // A one-shot region heard of no invalidations while it was away.
        let has_hint = self.event == 0 && taken.event & HINT != 0 && taken.flags & ONE_SHOT == 0;
        self.frames = 0;
        self.mark_without_detail(taken.event & REASONS);
        if has_hint {
            (self.event, self.words) = (self.event | HINT, [taken.hint.first, taken.hint.last]);
        }
    }

    fn snapshot(&self) -> Snapshot {
        if self.frames & RECORDED == 0 {
            return Snapshot::default();
        }
        Snapshot::unpacked(self.words)
    }

    /// Whether its event must wait for a comparison.
    #[inline]
    pub(crate) fn needs_comparison(&self) -> bool {
        self.frames & RECORDED != 0 && self.event & REASONS == Reason::Replaced as u32
    }

    pub(crate) fn begin_comparison(&mut self, whole: Span) -> Comparison {
        self.frames |= COMPARING;
        Comparison {
            whole,
            snapshot: self.snapshot(),
            was_protected: self.frames & PROTECTED != 0,
        }
    }

    /// What `outcome` means for the region, unless it has been invalidated since the comparison began.
    pub(crate) fn end_comparison(&self, outcome: Outcome) -> Option<Outcome> {
        let is_void = outcome == Outcome::Same && self.frames & INCOMPLETE != 0;
        (self.frames & COMPARING != 0).then_some(if is_void { Outcome::Unknown } else { outcome })
    }

    /// Takes its event, and leaves it quiet.
    #[inline]
    pub(crate) fn take(&mut self, cookie: u64, span: Span, outcome: Outcome) -> Inval {
        let (flags, mut event, [first, last]) = (self.flags, self.event & !DEFERRED, self.words);
        let hint = if event & HINT != 0 {
            Span { first, last }
        } else {
            span
        };
        if flags & ONE_SHOT != 0 && outcome != Outcome::Same {
            event |= uapi::EVENT_FLAG_ENDED;
        }
        if flags & CERTAIN != 0 {
            let is_gone = event & Reason::Unmapped as u32 != 0 && self.frames & INCOMPLETE == 0;
            event |= match outcome {
                Outcome::Same => uapi::EVENT_FLAG_KEPT,
                Outcome::Changed => uapi::EVENT_FLAG_CHANGED,
                Outcome::Unknown if is_gone => uapi::EVENT_FLAG_CHANGED,
                Outcome::Unknown => 0,
            };
        }
        if flags & CAUSE == 0 {
            event &= !Cause::BITS;
        }
        (self.event, self.frames) = (self.event & DEFERRED, 0);
        Inval {
            cookie,
            span,
            hint,
            event,
            flags,
        }
    }
}

/// A region's event on its way to the reader.
pub(crate) struct Inval {
    pub(crate) cookie: u64,
    /// The whole region.
    pub(crate) span: Span,
    hint: Span,
    /// The event's flags.
    event: u32,
    /// The region's flags.
    pub(crate) flags: u8,
}

impl Inval {
    /// Whether the region leaves with it.
    #[inline]
    pub(crate) fn ends_region(&self) -> bool {
        self.event & uapi::EVENT_FLAG_ENDED != 0
    }

    #[inline]
    pub(crate) fn event(&self, features: u32) -> uapi::Event {
        let has_reasons = features & uapi::FEATURE_REASONS != 0;
        uapi::Event {
            kind: uapi::EVENT_TYPE_INVAL,
            flags: self.event & if has_reasons { !0 } else { !REASONS },
            hint_start: self.hint.first as u64,
            hint_end: self.hint.end() as u64,
            user_cookie_counter: self.cookie,
        }
    }
}
