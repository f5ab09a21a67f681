// SPDX-License-Identifier: GPL-2.0

//! What a registered range remembers between two reads, and the event that this becomes.

use crate::{filter::REASON_SHIFT, span::Span, uapi};

/// What the hits since the last read add up to.
#[derive(Clone, Copy, Default)]
pub(crate) struct Hits {
    /// [`crate::filter::Reason`] bits. None are set in a quiet region.
    pub(crate) reasons: u8,
    /// The part that was hit, if there was just one hit.
    pub(crate) only: Option<Span>,
}

impl Hits {
    pub(crate) fn merge(self, other: Self) -> Self {
        match self.reasons {
            0 => other,
            reasons => Self {
                reasons: reasons | other.reasons,
                only: None,
            },
        }
    }
}

/// A region's event on its way to the reader.
pub(crate) struct Inval {
    pub(crate) cookie: u64,
    /// The whole region.
    pub(crate) span: Span,
    pub(crate) hits: Hits,
}

impl Inval {
    pub(crate) fn event(&self, features: u32) -> uapi::Event {
        let (span, mut flags) = match self.hits.only {
            Some(hint) => (hint, uapi::EVENT_FLAG_HINT),
            None => (self.span, 0),
        };
        if features & uapi::FEATURE_REASONS != 0 {
            flags |= u32::from(self.hits.reasons) << REASON_SHIFT;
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
