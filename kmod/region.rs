// SPDX-License-Identifier: GPL-2.0

//! What a registered range remembers between two reads, and the event that this becomes.

use crate::{filter::REASON_SHIFT, span::Span, uapi};

#[derive(Clone, Copy, Default)]
pub(crate) struct Region {
    /// The part that was hit, if `is_exact`.
    hint: Span,
    /// Whether there was just one hit since the last read, and we know its place.
    is_exact: bool,
    /// [`crate::filter::Reason`] bits of those hits. None are set in a quiet region.
    reasons: u8,
    /// Whether it leaves as its event is read.
    pub(crate) is_one_shot: bool,
}

impl Region {
    pub(crate) fn quiet(is_one_shot: bool) -> Self {
        Self {
            is_one_shot,
            ..Self::default()
        }
    }

    /// Adds hits with these reasons, which are exactly `part` if that is known.
    #[inline]
    pub(crate) fn hit(&mut self, reasons: u8, part: Option<Span>) {
        self.is_exact = self.reasons == 0 && part.is_some();
        self.hint = part.unwrap_or(self.hint);
        self.reasons |= reasons;
    }

    /// Adds the hits of an event that was taken, and could not be delivered.
    pub(crate) fn restore(&mut self, taken: Self) {
        // A one-shot region heard of no hits while it was away.
        let is_exact = taken.is_exact && !taken.is_one_shot;
        self.hit(taken.reasons, is_exact.then_some(taken.hint));
    }
}

/// A region's event on its way to the reader.
pub(crate) struct Inval {
    pub(crate) cookie: u64,
    /// The whole region.
    pub(crate) span: Span,
    pub(crate) region: Region,
}

impl Inval {
    #[inline]
    pub(crate) fn event(&self, features: u32) -> uapi::Event {
        let Region {
            hint,
            is_exact,
            reasons,
            is_one_shot,
        } = self.region;
        let (span, mut flags) = if is_exact {
            (hint, uapi::EVENT_FLAG_HINT)
        } else {
            (self.span, 0)
        };
        if features & uapi::FEATURE_REASONS != 0 {
            flags |= u32::from(reasons) << REASON_SHIFT;
        }
        if is_one_shot {
            flags |= uapi::EVENT_FLAG_ENDED;
        }
        uapi::Event {
            kind: uapi::EVENT_TYPE_INVAL,
            flags,
            hint_start: span.first as u64,
            hint_end: span.end() as u64,
            user_cookie_counter: self.cookie,
        }
    }
}
