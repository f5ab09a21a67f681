// SPDX-License-Identifier: GPL-2.0

//! What a registered range remembers between two reads, and the event that this becomes.

use crate::{
    blame::Blame,
    doubt::{Check, Notes, Verdict, Witness},
    filter::{Reason, Threat, REASON_SHIFT},
    span::Span,
    sys::Tables,
    uapi,
};

const ONE_SHOT: u8 = uapi::REGISTER_FLAG_ONE_SHOT as u8;
const CERTAIN: u8 = uapi::REGISTER_FLAG_CERTAIN as u8;
const SIGNAL: u8 = uapi::REGISTER_FLAG_SIGNAL as u8;
/// Either asks for the blame.
const BLAME: u8 = uapi::REGISTER_FLAG_CAUSE as u8 | SIGNAL;

/// `hint` holds [`Notes`].
const NOTED: u8 = 1 << 0;
/// A strike was a [`Threat::ToHugetlb`].
const PROTECTED: u8 = 1 << 1;
/// The notes do not cover every strike.
const INCOMPLETE: u8 = 1 << 2;
/// There has been no strike since a `read` began to compare them.
const CHECKING: u8 = 1 << 3;

#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    /// The part that was struck, if `is_exact`.
    hint: Span,
    /// Whether there was just one strike since the last read, and we know its place.
    is_exact: bool,
    /// [`Reason`] bits of those strikes. None are set in a quiet region.
    reasons: u8,
    /// What is known of them, in the four bits above. It counts only in a certain region.
    doubts: u8,
    blame: Blame,
    /// The flags that it was registered with.
    pub(crate) flags: u8,
}

impl Region {
    pub(crate) fn quiet(flags: u8) -> Self {
        Self {
            flags,
            ..Self::default()
        }
    }

    /// Blames the calling task for the strike of `part` that it is making, if the region asks for that.
    #[inline]
    pub(crate) fn accuse(&mut self, tables: Tables<'_>, reason: Reason, part: Span) {
        if self.flags & BLAME != 0 {
            self.add_blame(tables, reason, part.first);
        }
    }

    #[cold]
    #[inline(never)]
    fn add_blame(&mut self, tables: Tables<'_>, reason: Reason, address: usize) {
        let next = Blame::of(tables, reason, address, self.flags & SIGNAL != 0);
        self.blame = self.blame.and(next);
    }

    /// Adds a strike of exactly `part`, and takes no notes.
    #[inline]
    pub(crate) fn strike(&mut self, reason: Reason, part: Span) {
        self.is_exact = self.reasons == 0;
        if self.is_exact {
            self.hint = part;
        }
        self.reasons |= reason as u8;
    }

    /// Adds a strike of `part` of `whole` that may leave its pages as they are.
    #[inline]
    pub(crate) fn threaten(&mut self, whole: Span, part: Span, how: Threat, by: &mut Witness<'_>) {
        if self.flags & CERTAIN == 0 || self.reasons & Reason::Unmapped as u8 != 0 {
            return self.strike(Reason::Replaced, part);
        }
        self.take_notes(whole, part, how, by);
    }

    /// A frame of its own would take the notifier's stack past 512 bytes.
    #[inline(always)]
    fn take_notes(&mut self, whole: Span, part: Span, how: Threat, witness: &mut Witness<'_>) {
        let mut notes = self.notes();
        let doubts = match how {
            Threat::ToHugetlb => PROTECTED,
            Threat::ToFrames if witness.note(&mut notes, whole, part) => 0,
            Threat::ToFrames | Threat::Unprovable => INCOMPLETE,
        };
        (self.hint, self.is_exact) = (notes.packed(), false);
        self.doubts = (self.doubts | doubts | NOTED) & !CHECKING;
        self.reasons |= Reason::Replaced as u8;
    }

    fn notes(&self) -> Notes {
        if self.doubts & NOTED == 0 {
            return Notes::default();
        }
        Notes::unpacked(self.hint)
    }

    /// Adds strikes with these reasons, of which nothing else is known.
    pub(crate) fn strike_somewhere(&mut self, reasons: u8) {
        self.is_exact = false;
        self.reasons |= reasons;
        self.doubts |= INCOMPLETE;
        self.blame = Blame::UNKNOWN;
    }

    /// Adds the strikes of an event that was taken, and could not be delivered.
    pub(crate) fn restore(&mut self, taken: &Inval) {
        // A one-shot region heard of no strikes while it was away.
        let was_exact = taken.findings & uapi::EVENT_FLAG_HINT != 0;
        let is_exact = self.reasons == 0 && was_exact && taken.flags & ONE_SHOT == 0;
        *self = Self {
            hint: taken.hint,
            is_exact,
            reasons: self.reasons | taken.reasons,
            doubts: INCOMPLETE,
            blame: Blame::UNKNOWN,
            flags: self.flags,
        };
    }

    /// Whether its event must wait for a comparison.
    #[inline]
    pub(crate) fn is_in_doubt(&self) -> bool {
        self.doubts & NOTED != 0 && self.reasons == Reason::Replaced as u8
    }

    pub(crate) fn begin_check(&mut self, whole: Span) -> Check {
        self.doubts |= CHECKING;
        Check {
            whole,
            notes: self.notes(),
            was_protected: self.doubts & PROTECTED != 0,
        }
    }

    /// What `verdict` means for the region, unless it has been struck since that check began.
    pub(crate) fn end_check(&self, verdict: Verdict) -> Option<Verdict> {
        let is_void = verdict == Verdict::Same && self.doubts & INCOMPLETE != 0;
        (self.doubts & CHECKING != 0).then_some(if is_void { Verdict::Unknown } else { verdict })
    }

    /// Takes its event, and leaves it quiet.
    #[inline]
    pub(crate) fn take(&mut self, cookie: u64, span: Span, verdict: Verdict) -> Inval {
        let (hint, mut findings) = if self.is_exact {
            (self.hint, uapi::EVENT_FLAG_HINT)
        } else {
            (span, 0)
        };
        if self.flags & ONE_SHOT != 0 && verdict != Verdict::Same {
            findings |= uapi::EVENT_FLAG_ENDED;
        }
        if self.flags & CERTAIN != 0 {
            let is_gone = self.reasons & Reason::Unmapped as u8 != 0;
            findings |= match verdict {
                Verdict::Same => uapi::EVENT_FLAG_KEPT,
                Verdict::Changed => uapi::EVENT_FLAG_CHANGED,
                _ if is_gone && self.doubts & INCOMPLETE == 0 => uapi::EVENT_FLAG_CHANGED,
                Verdict::Unknown => 0,
            };
        }
        if self.flags & BLAME != 0 {
            findings |= core::mem::take(&mut self.blame).0;
        }
        let (reasons, flags) = (self.reasons, self.flags);
        (self.reasons, self.doubts) = (0, 0);
        Inval {
            cookie,
            span,
            hint,
            findings,
            reasons,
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
    /// The event's flags, but for its reasons.
    findings: u32,
    reasons: u8,
    /// The region's flags.
    pub(crate) flags: u8,
}

impl Inval {
    /// Whether the region leaves with it.
    #[inline]
    pub(crate) fn is_the_last(&self) -> bool {
        self.findings & uapi::EVENT_FLAG_ENDED != 0
    }

    #[inline]
    pub(crate) fn event(&self, features: u32) -> uapi::Event {
        let mut flags = self.findings;
        if features & uapi::FEATURE_REASONS != 0 {
            flags |= u32::from(self.reasons) << REASON_SHIFT;
        }
        uapi::Event {
            kind: uapi::EVENT_TYPE_INVAL,
            flags,
            hint_start: self.hint.first as u64,
            hint_end: self.hint.end() as u64,
            user_cookie_counter: self.cookie,
        }
    }
}
